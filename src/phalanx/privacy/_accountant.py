"""From Gaussian noise to ε, and back.

Gaussian steps of multipliers z are together exactly one of multiplier 1 / m, with m² = Σ 1 / z²
(Dong, Roth and Su, 2022). Here m² is called the cost.
"""

import math
import numbers
from collections.abc import Callable

import numpy as np

from phalanx.errors import PhalanxError

_ORDERS = np.arange(2, 257)[:, None]


def epsilon(noise: float, rounds: int, delta: float, sampling: float = 1.0) -> float:
    """The ε of `rounds` Gaussian steps, whose deviation is `noise` times their sensitivity.

    Without sampling it is exact (Balle and Wang, 2018). With it, it is a Rényi bound (Mironov,
    Talwar and Zhang, 2019) that holds only if each client joins independently and secretly with
    that probability, under adding or removing one: never for cohorts of a fixed size.

    >>> round(epsilon(noise=5, rounds=100, delta=1e-5), 3)
    9.997
    """
    _check(rounds, delta, sampling)
    if not (isinstance(noise, numbers.Real) and 0 <= float(noise) < math.inf):
        raise PhalanxError(f"noise is a multiplier from 0 up, not {noise!r}.")
    if not rounds:
        return 0.0
    if noise < 1e-100:
        return math.inf
    if sampling == 1:
        return epsilon_at(rounds / noise / noise, delta)
    from scipy.special import gammaln, logsumexp

    a, k = _ORDERS, np.arange(_ORDERS.max() + 1)
    ways = gammaln(a + 1) - gammaln(k + 1) - gammaln(np.maximum(a - k, 0) + 1)
    odds = k * math.log(sampling) + (a - k) * math.log1p(-sampling)
    terms = np.where(k <= a, ways + odds + k * (k - 1) / 2 / noise / noise, -np.inf)
    renyi = logsumexp(terms, axis=1, keepdims=True) / (a - 1)
    return max(0.0, float((rounds * renyi + np.log1p(-1 / a) - np.log(delta * a) / (a - 1)).min()))


def noise_for(target: float, rounds: int, delta: float, sampling: float = 1.0) -> float:
    """The least multiplier at which `epsilon` is at most `target`.

    >>> round(noise_for(9.997256, rounds=100, delta=1e-5), 3)
    5.0
    """
    _check(rounds, delta, sampling)
    if not (isinstance(target, numbers.Real) and 0 < float(target) < math.inf):
        raise PhalanxError(f"ε must be a number above 0, not {target!r}.")
    found = _least(lambda z: epsilon(z, rounds, delta, sampling) <= target)
    if found == math.inf:
        raise PhalanxError(f"Under sampling, no noise brings this bound down to ε = {target}.")
    return found


def epsilon_at(cost: float, delta: float) -> float:
    from scipy.special import log_ndtr, ndtr

    if cost in (0, math.inf):
        return cost
    m = math.sqrt(cost)

    def enough(e: float) -> bool:
        second = math.exp(min(e + log_ndtr(-m / 2 - e / m), 0.0))
        return bool(ndtr(m / 2 - e / m) - second <= delta)

    return _least(enough)


def cost_for(target: float, delta: float) -> float:
    """The most that may be spent. It is a hair less, so that rounding in a sum cannot pass it."""
    return (1 - 1e-9) / noise_for(target, 1, delta) ** 2


def _least(enough: Callable[[float], bool]) -> float:
    """By bisection. It returns the safe side, which a root finder would not promise."""
    if enough(0.0):
        return 0.0
    low, high = 0.0, 1.0
    while not enough(high):
        if (high := 2 * high) > 1e40:
            return math.inf
    while high - low > 1e-13 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def _check(rounds: object, delta: object, sampling: object) -> None:
    if not (isinstance(rounds, numbers.Integral) and int(rounds) >= 0):
        raise PhalanxError(f"rounds must be a whole number from 0 up, not {rounds!r}.")
    if not (isinstance(delta, numbers.Real) and 0 < float(delta) < 1):
        raise PhalanxError(f"delta must lie between 0 and 1, not {delta!r}.")
    if not (isinstance(sampling, numbers.Real) and 0 < float(sampling) <= 1):
        raise PhalanxError(f"sampling is a probability above 0, not {sampling!r}.")

"""Rules that distrust the updates which stick out along the direction of greatest variance."""

import math

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from phalanx._compute import passes
from phalanx._core.arrays import Floats
from phalanx._updates.stack import Stack
from phalanx.rules._base import Round, Rule, Selection, State, Step, check_cubic, lowest


def top_direction(gram: Floats, weights: Floats) -> tuple[float, Floats]:
    """The top eigenvalue of the rows' weighted covariance, and their centred coordinates along its
    eigenvector, up to one factor. `gram` may be around any centre; `weights` sum to 1."""
    scale = gram.diagonal().max() or 1.0
    centred = gram / scale
    centred = centred - weights @ centred
    centred -= (centred @ weights)[:, None]
    roots = np.sqrt(weights)
    values, vectors = np.linalg.eigh(centred * roots * roots[:, None])
    return float(values[-1]) * float(scale), centred @ (roots * vectors[:, -1])


class CAF(Rule, name="caf"):
    """Covariance-bound agnostic filter (Allouah, Guerraoui and Stephan, 2025).

    While the weights total more than n - 2f, shrink each by its update's squared coordinate along
    the top eigenvector, relative to the largest. Return the weighted mean whose top eigenvalue was
    least.

    >>> phalanx.aggregate(np.array([[2.0], [2.0], [2.0], [90.0]]), "caf", f=1).value
    array([2.])
    """

    promise = "bounded shift"
    _streams = True

    def _refuse_size(self, n: int, f: int) -> None:
        check_cubic(self.name, n)

    def select(self, stack: Stack, f: int) -> Selection:
        n = len(stack)
        weights, best, least = np.ones(n), np.ones(n), math.inf
        gram = passes.gram(stack._source, stack._scale()) if f else np.empty(0)
        while f and weights.sum() > n - 2 * f:
            live = np.flatnonzero(weights)
            variance, along = top_direction(gram[live][:, live], weights[live] / weights.sum())
            if variance < least:
                best, least = weights.copy(), variance
            if variance <= 0 or not along.any():
                break
            weights[live] *= 1 - (along / abs(along).max()) ** 2
        return Selection.mean(best)


class DnC(Rule, name="dnc"):
    """Divide and conquer (Shejwalkar and Houmansadr, 2021): `k` times, draw `b` coordinates and
    drop the ⌊`c` f⌋ updates that lie furthest along their top singular vector. Average those never
    dropped.

    >>> phalanx.aggregate(np.array([[1.0], [3.0], [90.0]]), "dnc", f=1).value
    array([2.])
    """

    k: PositiveInt = 1
    c: NonNegativeFloat = 1.0
    b: PositiveInt = 10_000
    requirement = "n > 2f and n > cf"
    _streams = True

    def accepts(self, n: int, f: int) -> bool:
        return n > max(2 * f, self.c * f)

    def _refuse_size(self, n: int, f: int) -> None:
        check_cubic(self.name, n)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        (n, d), rng = stack.shape, round.rng()
        kept = np.ones(n, bool)
        for _ in range(self.k):
            chosen = np.sort(rng.choice(d, min(self.b, d), replace=False))
            sample = Stack(passes.columns(stack._source, chosen))
            gram = passes.gram(sample._source, sample._scale())[:n, :n]
            along = top_direction(gram, np.full(n, 1 / n))[1]
            kept &= np.isin(np.arange(n), lowest(abs(along), n - math.floor(self.c * round.f)))
        return Step(Selection.mean(kept))

"""Rules that treat every coordinate alone."""

import numpy as np

from phalanx._compute import passes
from phalanx._compute.base import Window
from phalanx._compute.sources import WindowMean
from phalanx._updates.stack import Stack
from phalanx.errors import TooFewUpdatesError
from phalanx.rules._base import Round, Rule, Selection, State, Step, Unconditional, odds


class Mean(Unconditional, Rule, name="mean"):
    """The mean, weighted if weights are given (McMahan et al., 2017). One client can set it.

    >>> phalanx.aggregate(np.array([[1.0], [4.0]]), "mean", weights=[2, 1]).value
    array([2.])
    """

    promise = "none"
    _takes_weights = _streams = True

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        if round._weights is None:
            return Step(Selection.mean(np.ones(len(stack))))
        weights = np.array([round._weights[key] for key in stack.ids or ()])
        if not weights.any():
            raise TooFewUpdatesError("Too few updates are left: all that remain have weight 0.")
        return Step(Selection.mean(np.ldexp(weights, -np.frexp(weights.max())[1])))


class Sum(Unconditional, Rule, name="sum"):
    """The unweighted total. It is an error if that overflows the updates' dtype.

    >>> phalanx.aggregate(np.array([[1.0], [4.0]]), "sum").value
    array([5.])
    """

    promise = "none"
    _saturates, _streams = False, True

    def select(self, stack: Stack, f: int) -> Selection:
        return Selection(np.ones(len(stack)))


def window_mean(stack: Stack, window: Window, round: Round) -> Stack:
    """Each coordinate's mean over a window of ranks, as a stack of one row."""
    row = WindowMean(stack._source, window, round._explain)
    return stack._derive(row, None, lambda _: row.kept())


class _Windowed(Rule):
    _streams = True

    def _window(self, n: int, f: int) -> Window:
        raise NotImplementedError

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        return Step(window_mean(stack, self._window(len(stack), round.f), round))


class Median(_Windowed, name="median"):
    """The coordinate-wise median; for even n, the mean of the middle two (Yin et al., 2018).

    With r = f / (n - 2f), κ = 4(1 + r)².

    >>> phalanx.aggregate(np.array([[1.0], [2.0], [90.0]]), "median").value
    array([2.])
    """

    needs_f = False
    promise = "proven bound"

    def _window(self, n: int, f: int) -> Window:
        return passes.median_window(n)

    def kappa(self, n: int, f: int) -> float:
        return 4 * (1 + odds(n, f)) ** 2


class TrimmedMean(_Windowed, name="trimmed_mean"):
    """In each coordinate, drop the f lowest and f highest values and average the rest (Yin et
    al., 2018).

    With r = f / (n - 2f), κ = 6r(1 + r).

    >>> phalanx.aggregate(np.array([[0.0], [1.0], [3.0], [90.0]]), "trimmed_mean", f=1).value
    array([2.])
    """

    promise = "proven bound"

    def _window(self, n: int, f: int) -> Window:
        return Window(f, n - f)

    def kappa(self, n: int, f: int) -> float:
        return 6 * odds(n, f) * (1 + odds(n, f))


class MeaMed(_Windowed, name="meamed"):
    """In each coordinate, average the n - f values nearest the median (Xie et al., 2018).

    >>> phalanx.aggregate(np.array([[1.0], [3.0], [90.0]]), "meamed", f=1).value
    array([2.])
    """

    promise = "bounded shift"

    def _window(self, n: int, f: int) -> Window:
        return passes.median_window(n)._replace(nearest=n - f)


class Phocas(_Windowed, name="phocas"):
    """In each coordinate, average the n - f values nearest the trimmed mean (Xie et al., 2018).

    >>> phalanx.aggregate(np.array([[1.0], [3.0], [90.0]]), "phocas", f=1).value
    array([2.])
    """

    promise = "bounded shift"

    def _window(self, n: int, f: int) -> Window:
        return Window(f, n - f, nearest=n - f)

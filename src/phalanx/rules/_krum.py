"""Krum and the rules built on it."""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from phalanx._compute import passes
from phalanx._core.arrays import Floats
from phalanx._updates.stack import Stack
from phalanx.rules._base import Round, Rule, Selection, State, Step, check_cubic, lowest, odds
from phalanx.rules._coordinate import window_mean

_LARGEST = float(np.finfo(np.float64).max)


def krum_scores(distances: Floats, neighbors: int) -> Floats:
    """Each row's sum over its nearest others. A row's own distance, 0, sorts first."""
    nearest = np.minimum(distances, _LARGEST / len(distances))  # Or the sum would overflow.
    nearest.sort(axis=1)
    return np.asarray(np.add.reduce(nearest[:, 1 : neighbors + 1], axis=1))


class _Scored(Rule):
    neighbors: Literal["n-f-2", "n-f-1"] | PositiveInt = "n-f-2"
    requirement = "n ≥ 2f + 3"
    _streams = True

    def accepts(self, n: int, f: int) -> bool:
        return n >= 2 * f + 3 and self._count(n, f) < n

    def _requirement(self) -> str:
        fixed = isinstance(self.neighbors, int)
        return self.requirement + (f" and n > neighbors = {self.neighbors}" if fixed else "")

    def _refuse_size(self, n: int, f: int) -> None:
        passes.check_pairwise(n)

    def _count(self, n: int, f: int) -> int:
        if isinstance(self.neighbors, int):
            return self.neighbors
        return n - f - (2 if self.neighbors == "n-f-2" else 1)

    def _best(self, stack: Stack, f: int, keep: int) -> tuple[Selection, list[object]]:
        scores = krum_scores(stack.squared_distances(), self._count(len(stack), f))
        ids = stack.ids or range(len(stack))
        return Selection.lowest(scores, keep), [ids[i] for i in lowest(scores, keep).tolist()]


class Krum(_Scored, name="krum"):
    """The one update whose squared distances to its nearest `neighbors` have the least sum
    (Blanchard et al., 2017). Measures `scores`, and the id `selected`.

    With r = f / (n - 2f), κ = 6(1 + r) is proven for `neighbors="n-f-1"`; the paper's count,
    the default, has a bounded shift.

    >>> updates = np.array([[0.0], [1.0], [2.5], [4.5], [90.0]])
    >>> phalanx.aggregate(updates, "krum", f=1).measurements["krum/selected"]
    1
    """

    promise = "proven bound"

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        selection, (winner,) = self._best(stack, round.f, 1)
        return Step(selection, None, {"selected": winner})

    def kappa(self, n: int, f: int) -> float | None:
        return 6 * (1 + odds(n, f)) if self._count(n, f) == n - f - 1 else None


class MultiKrum(_Scored, name="multi_krum"):
    """The mean of the `m` updates of lowest Krum score, by default n - f (Blanchard et al., 2017).

    >>> updates = np.array([[0.0], [1.0], [3.0], [4.0], [90.0]])
    >>> phalanx.aggregate(updates, "multi_krum", f=1).value
    array([2.])
    """

    m: PositiveInt | None = None
    promise = "bounded shift"

    @classmethod
    def _parameters(cls) -> list[str]:
        return sorted(super()._parameters(), key=lambda key: key != "m")

    def accepts(self, n: int, f: int) -> bool:
        return super().accepts(n, f) and (self.m or 0) <= n - f

    def _requirement(self) -> str:
        return super()._requirement() + (f" and n - f ≥ m = {self.m}" if self.m else "")

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        selection, winners = self._best(stack, round.f, self.m or len(stack) - round.f)
        return Step(selection, None, {"selected": winners})


class Bulyan(Rule, name="bulyan"):
    """Pick n - 2f updates by running Krum again and again on those that remain; then, in each
    coordinate, average the n - 4f of them nearest their median (El Mhamdi et al., 2018).

    >>> updates = np.array([[0.0], [1.0], [2.0], [3.0], [4.0], [5.0], [90.0]])
    >>> phalanx.aggregate(updates, "bulyan", f=1).value
    array([2.])
    """

    requirement = "n ≥ 4f + 3"
    promise = "bounded shift"
    _streams = True

    def accepts(self, n: int, f: int) -> bool:
        return n >= 4 * f + 3

    def _refuse_size(self, n: int, f: int) -> None:
        check_cubic(self.name, n)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        n, f = len(stack), round.f
        chosen = stack.take(np.sort(_repeated_krum(stack.squared_distances(), f)))
        window = passes.median_window(n - 2 * f)._replace(nearest=n - 4 * f)
        selected = list(chosen.ids) if chosen.ids is not None else []
        return Step(window_mean(chosen, window, round), None, {"selected": selected})


def _repeated_krum(distances: Floats, f: int) -> list[int]:
    """Rows are sorted once; each winner is then struck from the sorted rows."""
    others = np.argsort(distances, axis=1, kind="stable")
    ordered = np.take_along_axis(distances, others, axis=1)
    remaining, winners = list(range(len(distances))), []
    for r in range(len(distances), 2 * f, -1):
        with np.errstate(over="ignore"):
            best = int(np.argmin(ordered[:, 1 : max(1, r - f - 2) + 1].sum(axis=1)))
        winners.append(remaining.pop(best))
        stay = others != winners[-1]
        stay[best] = False
        others, ordered = (part[stay].reshape(r - 1, r - 1) for part in (others, ordered))
    return winners

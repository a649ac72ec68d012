"""Rules that pull a point towards the updates, each with a bounded force."""

from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from phalanx._backends import passes
from phalanx._backends.arrays import Floats
from phalanx._backends.sources import Dense, Source, WindowMean
from phalanx._stack import Stack, clip_factors
from phalanx.rules._base import Round, Rule, Selection, State, Step, middle, odds

_MAX_GRAM_ROWS = 256


class GeometricMedian(Rule, name="geometric_median"):
    """The point with the least sum of distances to the updates (Pillutla et al., 2022).

    Smoothed Weiszfeld steps, with weights 1 / max(`nu`, distance), start at the coordinate-wise
    median. They stop when the point z moves less than `tolerance` × max(‖z‖, `nu`), or after
    `steps`. With r = f / (n - 2f), κ = 4(1 + r)².

    >>> phalanx.aggregate(np.array([[1.0], [2.0], [90.0]]), "geometric_median").value.round(4)
    array([2.])
    """

    nu: PositiveFloat = 1e-6
    steps: PositiveInt = 100
    tolerance: PositiveFloat = 1e-6
    needs_f = False
    promise = "proven bound"
    _streams = True

    def select(self, stack: Stack, f: int) -> Selection:
        point = (_InSpan if len(stack) <= _MAX_GRAM_ROWS else _InSpace)(stack)
        steps = 0
        while steps < self.steps:
            distances = np.maximum(point.distances(), self.nu)
            weights = distances.min() / distances
            moved, norm = point.move(weights / weights.sum())
            steps += 1
            if moved < self.tolerance * max(norm, self.nu):
                break
        return Selection.mean(weights, steps=steps)

    def kappa(self, n: int, f: int) -> float:
        return 4 * (1 + odds(n, f)) ** 2


class _InSpan:
    """A point as the median plus a mixture of the rows' offsets: one pass serves all steps."""

    def __init__(self, stack: Stack) -> None:
        self.scale = stack._scale()
        self.gram = passes.gram(stack._source, self.scale)
        self.weights = np.zeros(len(stack) + 1)
        self.gaps = self._lengths(self.gram.diagonal())

    def _lengths(self, squares: Floats) -> Floats:
        return np.sqrt(np.maximum(squares, 0.0)) / self.scale

    def distances(self) -> Floats:
        return self.gaps[:-1]

    def move(self, weights: Floats) -> tuple[float, float]:
        """Go to a mixture of the rows; return how far that is, and the new norm."""
        change = -self.weights
        self.weights[:-1] = weights
        change += self.weights
        pulled = self.gram @ self.weights
        self.gaps = self._lengths(self.gram.diagonal() - 2 * pulled + self.weights @ pulled)
        return float(self._lengths(change @ self.gram @ change)), self.gaps[-1]


class _InSpace:
    """The same for many rows, where a few passes cost less than their Gram matrix."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.point: Source = WindowMean(stack._source, passes.median_window(len(stack)))

    def distances(self) -> Floats:
        return self.stack.distances(self.point)

    def move(self, weights: Floats) -> tuple[float, float]:
        last, row = self.point, self.stack._combined(weights)
        self.point = row._source
        return float(row.distances(last)[0]), float(row.norms()[0])


class CenteredClipping(Rule, name="centered_clipping"):
    """Move the last result, v, by the mean of the updates' differences from it, each clipped to
    `tau`; do so `steps` times (Karimireddy, He and Jaggi, 2021).

    v starts at 0. `tau="auto"` is the median distance to v. The rule is meant for clients with
    momentum 0.9. The paper's radii are on gradients: multiply them by the learning rate.

    >>> phalanx.aggregate(np.array([[2.0], [2.0], [90.0]]), "centered_clipping").value
    array([2.])
    """

    tau: Literal["auto"] | PositiveFloat = "auto"
    steps: PositiveInt = 1
    needs_f = False
    promise = "bounded shift"
    _remembers_vectors = True

    def _memory(self, n: int, d: int) -> int:
        return 3 * 8 * d

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        n, backend = len(stack), stack._backend
        centre = None if state is None else backend.asarray(state["centre"])
        credit = np.zeros(n)
        for _ in range(self.steps):
            distances = stack.norms() if centre is None else stack.distances(centre)
            tau = middle(distances) if self.tau == "auto" else self.tau
            pulls = clip_factors(distances, tau)
            rest, pulled = 1 - pulls.sum() / n, stack._combined(pulls, n).values()[0]
            if centre is not None:
                pulled += rest * centre
            centre, credit = pulled, rest * credit + pulls / n
        assert centre is not None
        row = stack._derive(Dense(centre[None], backend), None, lambda _: credit)
        return Step(row, {"centre": centre}, {"tau": tau, "clipped": int((pulls < 1).sum())})

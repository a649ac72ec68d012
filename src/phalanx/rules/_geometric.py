"""Rules that pull a point towards the updates, each with a bounded force."""

import math
from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from phalanx._compute import passes
from phalanx._compute.sources import Dense, Source, WindowMean
from phalanx._core.arrays import Floats
from phalanx._updates.stack import Stack, clip_factors
from phalanx.rules._base import Round, Rule, Selection, State, Step, middle, odds

_ROWS_PER_PASS, _FEWEST_PASSES = 25, 5
"""The Gram matrix of n rows costs about n / 25 passes, and few stacks converge in under 5."""
_MAX_GRAM_ROWS, _MAX_KEPT = 2048, 1 << 22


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
        """A step costs a pass over the rows, or next to nothing once their Gram matrix is known.
        So passes are taken only while the rest are expected to cost less than that matrix."""
        from phalanx._compute.cpu.weiszfeld import in_span

        n, scale, steps, centre = len(stack), stack._scale(), 0, None
        price = n / _ROWS_PER_PASS if n <= _MAX_GRAM_ROWS else math.inf
        if price >= _FEWEST_PASSES:
            point, moved = _Point(stack), math.inf
            while True:
                weights = np.maximum(point.distances, self.nu)
                weights, steps, last = weights.min() / weights, steps + 1, moved
                moved, norm = point.move(weights) if steps < self.steps else (0.0, 1.0)
                enough = self.tolerance * max(norm, self.nu)
                if moved < enough:
                    return Selection.mean(weights, steps=steps)
                if price < math.inf and moved * min(moved / last, 1.0) ** price > enough:
                    break
            centre = point.row
        gram = passes.gram(stack._source, scale, centre)
        weights, more = in_span(gram, self.nu * scale, self.tolerance, self.steps - steps)
        return Selection.mean(weights, steps=steps + more)

    def kappa(self, n: int, f: int) -> float:
        return 4 * (1 + odds(n, f)) ** 2


class _Point:
    """A point that starts at the median, with each row's distance from it. It is kept as a vector
    if that is small, and otherwise computed again block by block, so that memory stays flat."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.row: Source | None = None
        self._go(WindowMean(stack._source, passes.median_window(len(stack))))

    def move(self, weights: Floats) -> tuple[float, float]:
        """Go to a weighted mean of the rows. Returns how far that is, and the new norm."""
        return self._go(self.stack._combined(weights, weights.sum())._source)

    def _go(self, row: Source) -> tuple[float, float]:
        source, last, scale = self.stack._source, self.row, self.stack._scale()
        backend, n = source.backend, source.n
        kept = backend.empty((1, source.d), backend.wide) if source.d <= _MAX_KEPT else None

        def add(lo: int, hi: int, total: Floats) -> None:
            values = row.read(lo, hi)
            backend.add_squares(source.block(lo, hi), values[0], scale, total[:n])
            if last is not None:
                block = backend.wrap(values)
                backend.add_squares(block, last.read(lo, hi)[0], scale, total[n : n + 1])
                backend.add_squares(block, None, scale, total[n + 1 :])
            if kept is not None:
                kept[:, lo:hi] = values

        lengths = np.sqrt(passes.fold(row, (n + 2,), add)) / scale
        self.row, self.distances = row if kept is None else Dense(kept, backend), lengths[:n]
        return float(lengths[n]), float(lengths[n + 1])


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

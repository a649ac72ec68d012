"""Stages that bound the size of each update."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from phalanx._compute import passes
from phalanx._core.arrays import Floats
from phalanx._updates.stack import Stack
from phalanx.rules._base import Round, Stage, State, Step, Unconditional, middle
from phalanx.rules._noise import with_noise

Share = Annotated[float, Field(ge=0, le=1)]


def _clip(stack: Stack, radius: float, state: State | None = None) -> Step:
    clipped = int((stack.norms() > radius).sum())
    return Step(stack.clipped(radius), state, {"norm": radius, "clipped": clipped})


class Clip(Stage, name="clip"):
    """Shorten every update to at most `norm`; "auto" is the median norm (Sun et al., 2019).

    `noise` is the deviation of Gaussian noise added to the chain's result.

    >>> phalanx.aggregate(np.array([[1.0], [90.0]]), "clip(norm=3)+mean").value
    array([2.])
    """

    norm: Literal["auto"] | PositiveFloat = "auto"
    noise: NonNegativeFloat = 0.0
    needs_f = False
    requirement = "n > 2f; any, with a fixed norm"
    _streams = True

    def accepts(self, n: int, f: int) -> bool:
        return self.norm != "auto" or n > 2 * f

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        return _clip(stack, middle(stack.norms()) if self.norm == "auto" else self.norm)

    def _finish(self, row: Stack, state: State | None, round: Round) -> Step:
        return Step(with_noise(row, self.noise, round))


class ARC(Stage, name="arc"):
    """Adaptive robust clipping: shorten the k = ⌊2f(n - f) / n⌋ longest updates to the norm of the
    next one (Allouah et al., 2025). It goes before `nnm`.

    >>> phalanx.aggregate(np.array([[0.0], [3.0], [90.0]]), "arc+mean", f=1).value
    array([2.])
    """

    _streams = True

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        n, f = len(stack), round.f
        return _clip(stack, float(np.sort(stack.norms())[n - 1 - 2 * f * (n - f) // n]))


class _Tracking(Unconditional, Stage):
    """Follows a quantile Q of some norm: Q ← Q exp(-eta (b - q)), where b is the share of updates
    at or under Q (Andrew et al., 2021)."""

    initial: PositiveFloat
    q: Share
    eta: PositiveFloat
    _streams = True

    def _track(self, state: State | None, norms: Floats) -> tuple[float, State]:
        """This round's Q, and the state for the next."""
        bound = self.initial if state is None else float(state["quantile"])
        moved = math.log(bound) - self.eta * (float((norms <= bound).mean()) - self.q)
        return bound, {"quantile": math.exp(min(max(moved, -700.0), 700.0))}


class AdaptiveClip(_Tracking, name="adaptive_clip"):
    """Clip to a running estimate of the norms' `q` quantile, which starts at `initial` and moves
    at the rate `eta` (Andrew et al., 2021). More than a share 1 - q of attackers can inflate it.

    >>> phalanx.aggregate(np.array([[1.0], [90.0]]), "adaptive_clip(initial=3)+mean").value
    array([2.])
    """

    initial: PositiveFloat = 1.0
    q: Share = 0.8
    eta: PositiveFloat = 0.2

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        return _clip(stack, *self._track(state, stack.norms()))


class AdaptiveZero(_Tracking, name="adaptive_zero"):
    """Replace an update by zeros if its largest magnitude passes 2Q + 1, where Q is a running
    estimate of that magnitude's `q` quantile, as in TensorFlow Federated. Its weight stays.

    It is for rare faults: more than a share 1 - q of attackers can inflate Q.

    >>> phalanx.aggregate(np.array([[4.0], [90.0]]), "adaptive_zero+mean").value
    array([2.])
    """

    initial: PositiveFloat = 10.0
    q: Share = 0.98
    eta: PositiveFloat = math.log(10)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        least, most = passes.row_ranges(stack._source)
        peaks = np.maximum(-least, most)
        bound, state = self._track(state, peaks)
        kept = peaks <= 2 * bound + 1
        return Step(
            stack.scaled(kept), state, {"threshold": 2 * bound + 1, "zeroed": int((~kept).sum())}
        )

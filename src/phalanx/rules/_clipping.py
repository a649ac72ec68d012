"""Stages that bound the size of each update."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from phalanx._stack import Stack
from phalanx.rules._base import Round, Stage, State, Step, middle
from phalanx.rules._noise import with_noise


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

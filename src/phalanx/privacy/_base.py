"""What the mechanisms share, and what they state."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from phalanx._core.arrays import Array
from phalanx._core.component import Component
from phalanx.errors import PhalanxError
from phalanx.privacy._accountant import cost_for, epsilon_at

Draw = Callable[[str], Array]
"""Standard normal rows, one for each client, and others for each name."""
PROTECTS = "all the data of any one client, against its being replaced by any other data"
SIMULATED = "this very run: its noise comes from a known seed, so ε is that of the ideal mechanism"
PREPARED = "whatever else is made of the data: vocabularies, scaling, tuning and the metrics"


class Mechanism(Component):
    """`epsilon` may stand in place of the noise, which is then the least that keeps to it."""

    _family = "privacy mechanism"
    _dial: ClassVar[str] = "noise"
    """The parameter that `epsilon` stands in for."""
    on_server: ClassVar[bool] = False
    against: ClassVar[str]
    not_covered: ClassVar[tuple[str, ...]]

    clip: PositiveFloat = Field(default=1.0, kw_only=True)
    delta: float = Field(default=1e-5, gt=0, lt=1, kw_only=True)
    epsilon: PositiveFloat | None = Field(default=None, kw_only=True)
    rounds: PositiveInt | None = Field(default=None, kw_only=True)

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if self.epsilon is not None and getattr(self, self._dial) is not None:
            raise PhalanxError(f"Give {self.name} {self._dial} or epsilon, not both.")
        if self.rounds is not None and self.epsilon is None:
            raise PhalanxError(f"{self.name}'s rounds says how long epsilon lasts: give both.")
        return self

    def level(self, rounds: int, honest: int, spent: float = 0.0) -> float:
        """The value of the dial, if `rounds` are to come; infinite if nothing is left to spend."""
        if self.epsilon is None:
            given: float | None = getattr(self, self._dial)
            return 1.1 if given is None else given
        left = cost_for(self.epsilon, self.delta) * (1 - 1e-12) - spent
        return self.level_at(left / rounds, honest) if rounds > 0 and left > 1e-12 else math.inf

    def cost(self, level: float, honest: int) -> float:
        """What one round adds to m²."""
        return 1 / level / level if level else math.inf

    def level_at(self, cost: float, honest: int) -> float:
        return 1 / math.sqrt(cost)

    def deviation(self, level: float, sensitivity: float) -> float:
        return level * sensitivity

    def client_noise(self, level: float, draw: Draw) -> Array:
        raise NotImplementedError

    def statement(
        self, level: float, sensitivity: float, rounds: int, spent: float, *gaps: str
    ) -> dict[str, Any]:
        deviation, found = self.deviation(level, sensitivity), epsilon_at(spent, self.delta)
        return {
            "mechanism": self.name,
            "epsilon": found,
            "delta": self.delta,
            "sensitivity": sensitivity,
            "noise": deviation / sensitivity if self._dial != "noise" else level,
            "deviation": deviation,
            "clip": self.clip,
            "rounds": rounds,
            "protects": PROTECTS,
            "against": self.against,
            "not_covered": [*self.not_covered, *gaps],
        }

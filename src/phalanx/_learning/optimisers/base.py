"""The base classes of optimisers."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from phalanx._core.config import Config
from phalanx._learning.hooks import Hooks


@dataclass
class Descent:
    """Some clients' local training in one round."""

    rate: float
    momentum: float = 0.0
    velocity: Tensor | None = None
    """Their momenta, which outlast the round."""
    memory: dict[str, Any] = field(default_factory=dict)
    """The optimiser's own, for this round."""


class Optimiser(Hooks):
    """A client's optimiser. One that keeps more across rounds uses the hooks."""

    linear: ClassVar[bool] = False
    """Whether a step is -rate × the gradient, blended with momentum. The engine can then write a
    round of one step straight into the stack."""
    _family = "optimiser"

    def change(self, gradients: Tensor, busy: Any, descent: Descent) -> Tensor:
        """One step for each client; only the rows `busy` count. It may overwrite `gradients`."""
        raise NotImplementedError


class ServerOptimiser(Hooks):
    """It sees the trainable parameters alone: buffers take the aggregate as it is."""

    usual_rate: ClassVar[float] = 1.0
    plain: ClassVar[bool] = False
    """Whether, without momentum, the direction is the aggregate itself."""
    _family = "server optimiser"

    def direction(self, aggregate: Tensor, moments: dict[str, Tensor], config: Config) -> Tensor:
        """What the server's rate multiplies. `moments` starts empty, and outlasts the round."""
        raise NotImplementedError

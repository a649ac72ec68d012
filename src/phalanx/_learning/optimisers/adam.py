"""Adam, on the clients and on the server."""

from typing import Any

import torch
from torch import Tensor

from phalanx._core.config import Config
from phalanx._data.dataset import Data
from phalanx._learning.optimisers.base import Descent, Optimiser, ServerOptimiser
from phalanx.errors import PhalanxError

_FIRST, _SECOND, _ADAPTIVITY = 0.9, 0.99, 1e-3


class Adam(Optimiser, name="adam"):
    """Adam with torch's defaults (Kingma and Ba, 2015). It starts anew each round."""

    def check(self, config: Config, data: Data) -> None:
        if config.momentum:
            raise PhalanxError("momentum is for optimizer sgd: Adam has its own. Leave one out.")

    def change(self, gradients: Tensor, busy: Any, descent: Descent) -> Tensor:
        memory = descent.memory
        if not memory:
            memory.update(first=torch.zeros_like(gradients), second=torch.zeros_like(gradients))
        steps = memory["steps"] = memory.get("steps", 0) + 1
        first = memory["first"].lerp_(gradients, 0.1)
        second = memory["second"].mul_(0.999).addcmul_(gradients, gradients, value=0.001)
        correction = (1 - 0.999**steps) ** 0.5
        # Square roots of zeros and denormals are slow, and 1e-15 is nothing beside epsilon.
        torch.clamp(second, min=1e-30, out=gradients).sqrt_().add_(1e-8 * correction)
        scale = -descent.rate * correction / (1 - 0.9**steps)
        return torch.div(first, gradients, out=gradients).mul_(scale)


class ServerAdam(ServerOptimiser, name="adam"):
    """FedAdam, with β = 0.9 and 0.99, τ = 0.001 and no bias correction (Reddi et al., 2021)."""

    usual_rate = 0.01

    def check(self, config: Config, data: Data) -> None:
        if config.server_momentum:
            raise PhalanxError("server_momentum is for server_optimizer sgd. Leave one out.")

    def direction(self, aggregate: Tensor, moments: dict[str, Tensor], config: Config) -> Tensor:
        if not moments:
            moments.update(first=torch.zeros_like(aggregate), second=torch.zeros_like(aggregate))
        first = moments["first"].lerp_(aggregate, 1 - _FIRST)
        second = moments["second"].lerp_(aggregate * aggregate, 1 - _SECOND)
        return first / (second.sqrt() + _ADAPTIVITY)

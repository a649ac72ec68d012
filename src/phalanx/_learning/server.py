"""How the server applies an aggregate to the global model."""

import torch
from torch import Tensor

from phalanx._core.config import Config
from phalanx._learning.network import Network

_FIRST, _SECOND, _ADAPTIVITY = 0.9, 0.99, 1e-3


class Server:
    """SGD with momentum, or FedAdam (Reddi et al., 2021). Buffers take the aggregate as it is."""

    def __init__(self, network: Network, config: Config) -> None:
        self.network, self.config = network, config
        self.moments: dict[str, Tensor] = {}

    def apply(self, aggregate: Tensor) -> Tensor:
        """Change the model, and return the change."""
        config, flat, size = self.config, self.network.flat, self.network.size
        change = aggregate.to(flat.dtype, copy=True)
        step = change[:size]
        if config.server_optimizer == "adam":
            first = self._moment("first").lerp_(step, 1 - _FIRST)
            second = self._moment("second").lerp_(step * step, 1 - _SECOND)
            torch.div(first, second.sqrt() + _ADAPTIVITY, out=step)
        elif config.server_momentum:
            step.copy_(self._moment("first").mul_(config.server_momentum).add_(step))
        step *= config.server_lr or 1.0
        flat += change
        self.network.keep_variances_positive()
        return change

    def _moment(self, name: str) -> Tensor:
        if name not in self.moments:
            self.moments[name] = torch.zeros_like(self.network.flat[: self.network.size])
        return self.moments[name]

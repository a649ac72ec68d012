"""A model as the simulator trains it: a module, and its weights as one vector."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from phalanx._core.arrays import FLOAT32
from phalanx._learning.caller import Caller, Preparation
from phalanx._updates.layout import Layout, Slot
from phalanx.errors import PhalanxError


class Weights(NamedTuple):
    """One model's, or with a first axis, each client's own."""

    flat: Tensor
    """The trainable parameters, then the float buffers. Tied parameters appear once."""
    counters: dict[str, Tensor]
    """The other buffers."""

    @property
    def shared(self) -> bool:
        return self.flat.dim() == 1


class Network:
    """It holds no weights but the first, and frozen parameters, which stay in the module."""

    def __init__(self, module: nn.Module, device: torch.device, prepare: Preparation) -> None:
        self.module, self.device = module.float().to(device), device
        saved = module.state_dict().keys()
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        buffers = {name: b for name, b in module.named_buffers() if name in saved}
        floats = trained | {name: b for name, b in buffers.items() if b.is_floating_point()}
        if not trained:
            raise PhalanxError("The model has no trainable parameters.")
        slots = [Slot((name,), tuple(t.shape), FLOAT32, str(device)) for name, t in floats.items()]
        self.layout = Layout(slots, None, {}, {}, "given")
        self.views = self.layout._views
        self.trained, self.size = list(trained), self.layout._starts[len(trained)]
        self.total = sum(p.numel() for p in module.parameters())
        counters = {name: b for name, b in buffers.items() if name not in floats}
        self.first = Weights(
            torch.empty(self.layout.size, dtype=torch.float32, device=device), counters
        )
        self.buffered = self.size < self.layout.size or bool(counters)
        for tensor, view in zip(floats.values(), self.views(self.first.flat).values(), strict=True):
            tensor.data = view.copy_(tensor.detach())
            tensor.requires_grad_(False)
        self.call = Caller(module, prepare)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        return self.views(weights.flat) | weights.counters

    def keep_variances_positive(self, flat: Tensor) -> None:
        for name, view in self.views(flat).items() if self.buffered else ():
            if name.endswith("running_var"):
                view.clamp_(min=0)

    def export(self, weights: Weights) -> nn.Module:
        """An ordinary module with these weights."""
        module = self.call.export(self.tensors(weights))
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in self.trained)
        return module

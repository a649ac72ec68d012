"""Calling a torch module with other weights than its own."""

import copy
import itertools
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn


@dataclass
class Preparation:
    """The last step from a row, as attacks see it, to the module's input."""

    scale: tuple[Tensor, Tensor] | None = None
    """The mean and deviation to standardise by."""
    planar: bool = False
    """Whether the module takes images of one channel without that axis."""

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.scale is None else (x - self.scale[0]) / self.scale[1]
        return x.squeeze(-3) if self.planar else x

    def as_hook(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (self(inputs[0]),)


class FunctionalModule:
    """A module that is called with other tensors than its own.

    Threads may call it at once: each gets a copy of the module that shares its tensors. The layers
    that are named in `resting` stay in evaluation mode.
    """

    def __init__(
        self, module: nn.Module, prepare: Preparation, resting: Collection[str] = ()
    ) -> None:
        self.module, self.prepare, self.resting = module, prepare, resting
        self.scoring: Any = None
        """From the forward pass and its rows to what the objective reads."""
        self._skeletons: dict[tuple[int, bool], nn.Module] = {}

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor, training: bool = False) -> Tensor:
        """The outputs, with some of the module's tensors replaced."""
        if self.scoring is None:
            return self.forward(tensors, x, training)
        return cast(Tensor, self.scoring(lambda rows: self.forward(tensors, rows, training), x))

    def forward(self, tensors: Mapping[str, Tensor], x: Tensor, training: bool = False) -> Tensor:
        module = self._skeleton(training)
        outputs = torch.func.functional_call(module, dict(tensors), (self.prepare(x),))
        return cast(Tensor, getattr(outputs, "logits", outputs))

    def features(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """What the last layer with weights reads, whichever that is as the module runs."""
        read: list[Any] = []
        hooks = [
            layer.register_forward_pre_hook(lambda _, inputs: read.extend(inputs[:1]))
            for layer in self._skeleton(False).modules()
            if next(layer.parameters(recurse=False), None) is not None
        ]
        try:
            self(tensors, x)
        finally:
            for hook in hooks:
                hook.remove()
        return cast(Tensor, read[-1])

    def export(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """An ordinary module, in evaluation mode, that holds copies of these tensors."""
        module = copy.deepcopy(self.module)
        named = module.named_parameters(remove_duplicate=False)
        targets = dict(itertools.chain(named, module.named_buffers(remove_duplicate=False)))
        for tensor in targets.values():
            tensor.data = tensor.data.clone()
        for name, tensor in tensors.items():
            targets[name].data.copy_(tensor.detach())
        return module.eval()

    def _skeleton(self, training: bool) -> nn.Module:
        key = threading.get_ident(), training
        if key not in self._skeletons:
            self._skeletons[key] = in_mode(self.module, training, self.resting)
        return self._skeletons[key]


def in_mode(module: nn.Module, training: bool, resting: Collection[str] = ()) -> nn.Module:
    """A copy of a module that shares its tensors, in that mode but for the `resting` layers."""
    shared = itertools.chain(module.parameters(), module.buffers())
    skeleton = copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
    skeleton.train(training)
    for name in resting:
        skeleton.get_submodule(name).training = False
    return skeleton


def is_transformed() -> bool:
    """Whether this runs inside `torch.vmap` or the like, whose tensors no kernel can read."""
    return torch._C._are_functorch_transforms_active()

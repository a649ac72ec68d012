"""The model as a function of a weight vector, as rules and attacks get it."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx._core import arrays
from phalanx._core.arrays import Array
from phalanx._learning.caller import Caller
from phalanx._learning.objectives import Objective
from phalanx.errors import PhalanxError

Pair = tuple[Array, Array]
_ROWS = 4096
"""About how many rows, over all the models, go through in one pass."""


class ModelFunction:
    """`round.model` and `view.model`. It runs in evaluation mode.

    `weights` is one vector, whose columns are the stack's, or k × d for k results. `data` is a pair
    of inputs and labels. If the weights or the inputs are a tensor that requires a gradient, every
    result is a tensor that can be differentiated.
    """

    def __init__(
        self,
        call: Caller,
        views: Callable[[Tensor], dict[str, Tensor]],
        size: int,
        parameters: Collection[str],
        objective: Objective,
    ) -> None:
        self._call, self._views, self._size = call, views, size
        self._parameters, self._objective, self._batches = parameters, objective, True
        self._like = next(p for p in call.module.parameters() if p.is_floating_point())

    def outputs(self, weights: Array, inputs: Array) -> Tensor:
        """What the model returns, such as rows × classes logits."""
        return self._each(self._call, weights, inputs)

    def features(self, weights: Array, inputs: Array) -> Tensor:
        """What the model's last layer reads."""
        return self._each(self._call.features, weights, inputs)

    def loss(self, weights: Array, data: Pair) -> Any:
        """The objective's mean loss, in NumPy as a stack's norms are. NaN becomes infinity, so
        that hostile weights come last in any order."""
        return self._mean(self._objective._losses, weights, data)

    def accuracy(self, weights: Array, data: Pair) -> Any:
        """The share of the rows that get their own class, in NumPy."""
        if self._objective.targets != "classes":
            raise PhalanxError("A numeric target has no accuracy: use the loss.")

        def right(outputs: Tensor, labels: Tensor) -> Tensor:
            return (outputs.argmax(1) == labels) & outputs.isfinite().all(1)

        return self._mean(right, weights, data)

    def gradient(self, weights: Array, data: Pair) -> Array:
        """The loss's gradient, of the kind and shape of `weights`. It is 0 for buffers and frozen
        layers."""
        own = self._weights(weights)
        graph = own.requires_grad or self._tensor(data[0]).requires_grad
        with torch.enable_grad():
            own = own if own.requires_grad else own.detach().requires_grad_()
            (found,) = torch.autograd.grad(self.loss(own, data).sum(), own, create_graph=graph)
        if isinstance(weights, Tensor):
            return found.to(weights.device, weights.dtype)
        return found if graph else arrays.cast(arrays.to_host(found), arrays.FLOAT64)

    def module(self, weights: Array) -> Any:
        """An ordinary torch module with copies of these weights, which takes the same inputs."""
        own = self._weights(weights)
        if own.dim() == 2:
            return [self.module(row) for row in own]
        module = self._call.export(self._views(own))
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(parameter.requires_grad or name in self._parameters)
        if self._call.prepare.scale is not None or self._call.prepare.planar:
            module.register_forward_pre_hook(self._call.prepare.as_hook)
        return module

    def _tensor(self, value: Array) -> Tensor:
        """On the model's device and, if it holds floats, in their type."""
        tensor: Tensor = value if isinstance(value, Tensor) else arrays.to_tensor(value)
        tensor = tensor.to(self._like.dtype) if tensor.is_floating_point() else tensor
        return tensor.to(self._like.device)

    def _weights(self, weights: Array) -> Tensor:
        own = self._tensor(weights).to(self._like.dtype)
        if own.dim() not in (1, 2) or own.shape[-1] != self._size:
            raise PhalanxError(
                f"The model takes a vector of {self._size:,} weights, or rows of them, not shape "
                f"{tuple(own.shape)}."
            )
        return own

    def _mean(self, score: Callable[[Tensor, Tensor], Tensor], weights: Array, data: Pair) -> Any:
        outputs, labels = self.outputs(weights, data[0]), self._tensor(data[1])
        if self._objective.targets == "classes" and not labels.is_floating_point():
            labels = labels.long()
        lone = np.ndim(weights) == 1
        scores = torch.stack([score(each, labels) for each in ([outputs] if lone else outputs)])
        scores = scores.reshape(len(scores), -1)
        if scores.requires_grad:
            return scores.mean() if lone else scores.mean(1)
        totals = arrays.to_host(scores.sum(1)).astype(float) / scores.shape[1]
        means = np.where(np.isnan(totals), np.inf, totals)
        return means[0] if lone else means

    def _each(self, forward: Callable[..., Tensor], weights: Array, inputs: Array) -> Tensor:
        graph = any(getattr(each, "requires_grad", False) for each in (weights, inputs))
        with torch.set_grad_enabled(graph):
            own, x = self._weights(weights), self._tensor(inputs)

            def one(vector: Tensor) -> Tensor:
                # Torch refuses to differentiate running statistics.
                tensors = {
                    name: view if name in self._parameters else view.detach()
                    for name, view in self._views(vector).items()
                }
                return torch.cat([forward(tensors, rows) for rows in x.split(_ROWS)])

            if own.dim() == 1:
                return one(own)
            return torch.cat([self._map(one, part) for part in own.split(-(-_ROWS // len(x)))])

    def _map(self, one: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
        if self._batches and len(vectors) > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", message=".*batching rule.*")
                    found: Tensor = torch.vmap(one)(vectors)
                return found
            except RuntimeError:  # If it is not vmap that refuses, the loop raises this again.
                self._batches = False
        return torch.stack(list(map(one, vectors)))

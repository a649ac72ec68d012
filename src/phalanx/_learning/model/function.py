"""`ModelFunction` for a torch module."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx._core import arrays
from phalanx._core.arrays import Array
from phalanx._core.inputs import Shapes
from phalanx._learning.model.functional import FunctionalModule, is_transformed
from phalanx._learning.model.plateau import WINDOW, Plateau
from phalanx._learning.model.waiting import announced
from phalanx._learning.objectives.criterion import Criterion
from phalanx._updates.layout import Layer
from phalanx._updates.stack import Stack
from phalanx.errors import PhalanxError, unknown
from phalanx.rules._api.model_function import ModelFunction, Pair

_ROWS = 4096
"""About how many rows, over all the models, go through in one pass."""
_FAST_ROWS = 64
"""The same for `fast_call`, whose activations should stay in the cache."""


class TorchModelFunction(ModelFunction):
    """A torch module as a function of a weight vector. `ModelFunction` describes each method."""

    def __init__(
        self,
        call: FunctionalModule,
        views: Callable[[Tensor], dict[str, Tensor]],
        layers: Sequence[Layer],
        parameters: Collection[str],
        criterion: Criterion,
    ) -> None:
        self._call, self._views = call, views
        self._size = layers[-1].columns.stop
        order = list(call.module.state_dict())
        self._layers = sorted(layers, key=lambda layer: order.index(layer.name))
        self._parameters = parameters
        self._criterion = criterion
        self._batches = True
        self._like = next(p for p in call.module.parameters() if p.is_floating_point())
        self.input_form: tuple[tuple[int, ...], int] | None = None
        """The shape of one input and, for text, how many tokens there are."""
        self.parts: tuple[Callable[[Tensor], Tensor], TorchModelFunction] | None = None
        """Where only a head trains: the frozen part, which need run only once, and that head."""
        self.fast_call: Callable[[Mapping[str, Tensor], Tensor], Tensor] | None = None
        """What the module gives for some tensors and rows, by kernels that `torch.func` refuses."""
        self.fast_gradient: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None = None
        """The mean loss's gradient for one vector, some rows and their labels, without autograd.
        It gives None for what it cannot take."""

    @property
    def shapes(self) -> Shapes:
        return {layer.name: tuple(layer.shape) for layer in self._layers}

    def columns(self, name: str) -> slice:
        for layer in self._layers:
            if layer.name == name:
                return layer.columns
        raise unknown("tensor", name, self.shapes)

    def layers(self, stack: Stack) -> dict[str, Stack]:
        stacks = {}
        for name, columns, shape in self._layers:
            if columns.start < columns.stop:
                stacks[name] = stack.columns(columns)
                stacks[name].meta = {"shape": shape, "columns": columns}
        return stacks

    @property
    def buffers(self) -> list[str]:
        return [layer.name for layer in self._layers if layer.name not in self._parameters]

    def random_inputs(self, count: int, rng: np.random.Generator) -> Tensor:
        if self.input_form is None:
            raise PhalanxError("The shape of the model's inputs is not known: pass root_data=.")
        shape = (count, *self.input_form[0])
        tokens = self.input_form[1]
        return self._tensor(rng.integers(tokens, size=shape) if tokens else rng.random(shape, "f4"))

    def outputs(self, weights: Array, inputs: Array) -> Tensor:
        self._check_rowwise()
        return self._each(weights, inputs)

    def features(self, weights: Array, inputs: Array) -> Tensor:
        self._check_rowwise()
        return self._each(weights, inputs, stops_at_features=True)

    def _check_rowwise(self) -> None:
        if self._call.scoring is not None:
            raise PhalanxError(
                "This method reads a model's classes or features, and a language model offers only "
                "its loss. Rules such as zeno and lfr need no more."
            )

    def loss(self, weights: Array, data: Pair) -> Any:
        return self._mean(self._criterion.losses, weights, data)

    def accuracy(self, weights: Array, data: Pair) -> Any:
        if self._criterion.targets != "classes":
            raise PhalanxError(f"{self._criterion.name} has no accuracy: use the loss.")

        def right(outputs: Tensor, labels: Tensor) -> Tensor:
            chosen = self._criterion.allowed(outputs, labels).argmax(1)
            return (chosen == labels) & outputs.isfinite().all(1)

        return self._mean(right, weights, data)

    def gradient(self, weights: Array, data: Pair) -> Array:
        at = self._weights(weights)
        graph = at.requires_grad or self._tensor(data[0]).requires_grad
        slope = None
        if self.fast_gradient is not None and not (graph or is_transformed()):
            slope = self.fast_gradient(at, self._tensor(data[0]), self._tensor(data[1]))
        if slope is None:
            with torch.enable_grad():
                at = at if at.requires_grad else at.detach().requires_grad_()
                (slope,) = torch.autograd.grad(self.loss(at, data).sum(), at, create_graph=graph)
        if isinstance(weights, Tensor):
            return slope.to(weights.device, weights.dtype)
        return slope if graph else arrays.cast(arrays.to_host(slope), arrays.FLOAT64)

    def fit(
        self,
        weights: Array,
        data: Pair,
        rng: np.random.Generator,
        *,
        epochs: int,
        rate: float,
        momentum: float = 0.9,
        batch: int = 64,
        loss: Callable[[Tensor, tuple[Tensor, Tensor]], Tensor] | None = None,
        skips_plateau: bool = False,
    ) -> Tensor:
        trained = self._weights(weights).detach().clone()
        x, y = (self._tensor(part).detach() for part in data)
        velocity = torch.zeros_like(trained)
        plateau = Plateau()
        for epoch in announced(range(epochs), f"training the model for {epochs:,} epochs"):
            order = rng.permutation(len(y))  # Skipped epochs draw too, so the last keep theirs.
            if plateau.is_reached and epoch < epochs - WINDOW:
                continue
            for rows in self._tensor(order).split(batch):
                with torch.enable_grad():
                    at = trained.detach().requires_grad_()
                    (slope,) = torch.autograd.grad((loss or self.loss)(at, (x[rows], y[rows])), at)
                trained.sub_(velocity.mul_(momentum).add_(slope), alpha=rate)
            if skips_plateau:
                plateau.watch(trained)
        return trained

    def module(self, weights: Array) -> Any:
        vector = self._weights(weights)
        if vector.dim() == 2:
            return [self.module(row) for row in vector]
        module = self._call.export(self._views(vector))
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
        tensor = self._tensor(weights).to(self._like.dtype)
        if tensor.dim() not in (1, 2) or tensor.shape[-1] != self._size:
            raise PhalanxError(
                f"The model takes a vector of {self._size:,} weights, or rows of them, not shape "
                f"{tuple(tensor.shape)}."
            )
        return tensor

    def _mean(self, score: Callable[[Tensor, Tensor], Tensor], weights: Array, data: Pair) -> Any:
        outputs = self._each(weights, data[0])
        labels = self._tensor(data[1])
        if self._criterion.targets == "classes" and not labels.is_floating_point():
            labels = labels.long()
        lone = np.ndim(weights) == 1
        scores = torch.stack([score(each, labels) for each in ([outputs] if lone else outputs)])
        scores = scores.reshape(len(scores), -1)
        if scores.requires_grad:
            return scores.mean() if lone else scores.mean(1)
        totals = arrays.to_host(scores.sum(1)).astype(float) / scores.shape[1]
        means = np.where(np.isnan(totals), np.inf, totals)
        return means[0] if lone else means

    def _each(self, weights: Array, inputs: Array, stops_at_features: bool = False) -> Tensor:
        """The model's results on the inputs, for one weight vector or for each of several."""
        if self.parts is not None:
            frozen, head = self.parts
            return head._each(weights, frozen(self._tensor(inputs)), stops_at_features)
        forward: Callable[[Mapping[str, Tensor], Tensor], Tensor]
        forward = self._call.features if stops_at_features else self._call.__call__
        rows_at_once = _ROWS
        if self.fast_call is not None and not (stops_at_features or is_transformed()):
            forward, rows_at_once = self.fast_call, _FAST_ROWS
        graph = any(getattr(each, "requires_grad", False) for each in (weights, inputs))
        with torch.set_grad_enabled(graph):
            vectors = self._weights(weights)
            x = self._tensor(inputs)

            def one(vector: Tensor) -> Tensor:
                # Torch refuses to differentiate running statistics.
                tensors = {
                    name: view if name in self._parameters else view.detach()
                    for name, view in self._views(vector).items()
                }
                return torch.cat([forward(tensors, rows) for rows in x.split(rows_at_once)])

            if vectors.dim() == 1:
                return one(vectors)
            parts = vectors.split(1 if forward is self.fast_call else -(-_ROWS // len(x)))
            work = f"running {len(vectors):,} models"
            return torch.cat([self._map(one, part) for part in announced(parts, work)])

    def _map(self, one: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
        if self._batches and len(vectors) > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", message=".*batching rule.*")
                    outputs: Tensor = torch.vmap(one)(vectors)
                return outputs
            except RuntimeError:  # If it is not vmap that refuses, the loop raises this again.
                self._batches = False
        return torch.stack(list(map(one, vectors)))

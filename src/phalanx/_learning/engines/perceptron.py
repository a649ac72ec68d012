"""Gradients of a stack of dense layers on the CPU, by a kernel of our own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from phalanx._compute.cpu import perceptron
from phalanx._core.arrays import Indices
from phalanx._learning.engines.batch import Minibatch
from phalanx._learning.engines.layerwise import Layerwise
from phalanx._learning.model.network import Network, Weights
from phalanx._learning.objectives import Classification
from phalanx._learning.objectives.criterion import Criterion
from phalanx.errors import PhalanxError

_NO_OFFSETS = np.empty((0, 0), np.float32)
_FIRST_ROW = np.zeros(1, np.int64)


class Perceptron(Layerwise):
    """Gradients of dense layers and ReLU under cross-entropy, by a compiled kernel.

    It can also write each client's gradient to any row of a larger array.
    """

    def __init__(self, network: Network, criterion: Criterion, layers: Indices, x: Tensor) -> None:
        super().__init__(network, criterion)
        self.layers = layers
        scale = network.call.prepare.scale
        self._scale = scale and [part.expand(x.shape[1:]).numpy().flatten() for part in scale]
        """The mean and the deviation of each input."""

    @classmethod
    def of(cls, network: Network, criterion: Criterion, x: Tensor) -> "Perceptron | None":
        """For a model that Layerwise serves, if it is such a stack for these inputs."""
        starts = dict(zip(network.trained, network.layout.starts, strict=False))
        layers = []
        flat = network.call.prepare(x).dim() == 2
        for name, layer in network.module.named_children():
            if isinstance(layer, nn.Flatten) and (layer.start_dim, layer.end_dim) == (1, -1):
                flat = True
            elif isinstance(layer, nn.Linear) and flat and layer.weight.numel():
                places = starts[f"{name}.weight"], starts.get(f"{name}.bias", -1)
                layers.append([layer.in_features, layer.out_features, *places, False])
            elif isinstance(layer, nn.ReLU) and layers:
                layers[-1][-1] = True
            else:
                return None
        plain = (
            type(criterion.objective).loss is Classification.loss and criterion.targets == "classes"
        )
        plain &= criterion.heads is None
        return cls(network, criterion, np.array(layers, np.int64), x) if plain else None

    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        flat = _array(weights.flat)
        return torch.from_numpy(perceptron.forward(self._inputs(x, len(x)), flat, self.layers))

    def add(self, out: Tensor, beta: float, alpha: float, batch: Minibatch, at: Weights) -> None:
        if batch.soft is not None or batch.own_losses or out.stride(1) != 1:
            return super().add(out, beta, alpha, batch, at)
        return self.add_at(out, np.arange(len(out)), beta, alpha, batch, at)

    def add_at(
        self, out: Tensor, rows: Indices, beta: float, alpha: float, batch: Minibatch, at: Weights
    ) -> None:
        """`add` to `out[rows]`, with no teacher and no client's own loss.

        At shared weights, a single row takes the sum of all the clients' gradients.
        """
        labels = batch.y.numpy().ravel()
        scales = batch.weight.numpy().ravel() * np.float32(alpha)
        x = self._inputs(batch.x, len(labels))
        classes = self.layers[-1, 1]
        offsets = _NO_OFFSETS if batch.offsets is None else batch.offsets_for(classes).numpy()
        add = perceptron.add_gradients if at.shared else perceptron.add_own_gradients
        weights = _array(at.flat)
        if not add(
            out.numpy(), rows, float(beta), x, labels, scales, offsets, weights, self.layers
        ):
            raise self._no_class(labels)

    def gradient(self, weights: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
        """Of the mean loss, for one vector of weights and labels that are classes; else None."""
        if weights.dim() != 1 or y.dtype != torch.int64 or y.shape != (len(x),) or not len(x):
            return None
        out = np.empty((1, len(weights)), np.float32)
        labels = _array(y)
        scales = np.full(len(x), 1 / len(x), np.float32)
        batch = self._inputs(x, len(x)), labels, scales, _NO_OFFSETS
        if not perceptron.add_gradients(out, _FIRST_ROW, 0.0, *batch, _array(weights), self.layers):
            raise self._no_class(labels)
        return torch.from_numpy(out[0])

    def _no_class(self, labels: Indices) -> PhalanxError:
        return PhalanxError(
            f"A batch has labels from {labels.min()} to {labels.max()}, but the model has "
            f"{self.layers[-1, 1]} classes."
        )

    def _inputs(self, x: Tensor, count: int) -> np.typing.NDArray[np.float32]:
        """The rows as the first layer takes them: flat, and standardised if the run does that."""
        rows = np.asarray(_array(x), np.float32).reshape(count, self.layers[0, 0])
        return rows if self._scale is None else perceptron.standardised(rows, *self._scale)


def _array(tensor: Tensor) -> Any:
    return np.ascontiguousarray(tensor.numpy(force=True))

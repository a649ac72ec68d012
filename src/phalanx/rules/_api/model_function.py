"""The model as a function of a weight vector, as rules and attacks get it.

This is the interface alone, so that rules load no torch. `_learning.model.function` implements it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from phalanx._core.arrays import Array
from phalanx._core.inputs import Shapes
from phalanx._updates.stack import Stack

if TYPE_CHECKING:
    from torch import Tensor

Pair = tuple[Array, Array]


class ModelFunction(ABC):
    """The model as a function of a weight vector, as `round.model` and `view.model` give it.

    It runs in evaluation mode.

    `weights` is one vector, whose columns are the stack's, or k × d for k results. `data` is a pair
    of inputs and labels. If the weights or the inputs are a tensor that requires a gradient, every
    result is a tensor that can be differentiated.
    """

    @property
    @abstractmethod
    def shapes(self) -> Shapes:
        """The shapes of the tensors in a weight vector, in the order of the model's state dict."""

    @abstractmethod
    def columns(self, name: str) -> slice:
        """Where the tensor of this name lies in a weight vector."""

    @abstractmethod
    def layers(self, stack: Stack) -> dict[str, Stack]:
        """Split `stack` as `stack.layers()` does, but with the names and the order of `shapes`."""

    @property
    @abstractmethod
    def buffers(self) -> list[str]:
        """The names of the tensors that no gradient reaches, such as running statistics."""

    @abstractmethod
    def random_inputs(self, count: int, rng: np.random.Generator) -> Tensor:
        """Draw `count` inputs: uniform on [0, 1], or random tokens.

        Outside the simulator, it needs rows of data to show it the shape of an input.
        """

    @abstractmethod
    def outputs(self, weights: Array, inputs: Array) -> Tensor:
        """What the model returns, such as rows × classes logits."""

    @abstractmethod
    def features(self, weights: Array, inputs: Array) -> Tensor:
        """What the model's last layer reads."""

    @abstractmethod
    def loss(self, weights: Array, data: Pair) -> Any:
        """The objective's mean loss, in NumPy as a stack's norms are.

        NaN becomes infinity, so that hostile weights come last in any order.
        """

    @abstractmethod
    def accuracy(self, weights: Array, data: Pair) -> Any:
        """The share of the rows that get their own class, in NumPy."""

    @abstractmethod
    def gradient(self, weights: Array, data: Pair) -> Array:
        """The loss's gradient, of the kind and shape of `weights`.

        It is 0 for buffers and frozen layers.
        """

    @abstractmethod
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
        """Train one weight vector by SGD. Running statistics stay as they are.

        Args:
            weights: The vector to start from.
            data: The inputs and labels to train on.
            rng: The source of the batches' order.
            epochs: How many passes to make over the data.
            rate: The learning rate.
            momentum: The factor of the momentum, which is undamped.
            batch: How many rows a batch holds.
            loss: A function of the weights and a batch, in place of the objective's loss.
            skips_plateau: Whether to jump to the last ten epochs once the weights no longer drift,
                but only scatter about one point. Those epochs then decide where in it they end.

        Returns:
            The trained vector, as a tensor.
        """

    @abstractmethod
    def module(self, weights: Array) -> Any:
        """An ordinary torch module with copies of these weights, which takes the same inputs."""

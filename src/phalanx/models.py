"""The built-in models, and the base class for giving your own a name."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import PositiveInt
from torch import nn

from phalanx._component import Component
from phalanx.errors import PhalanxError

__all__ = ["CNN", "MLP", "Inputs", "LeNet", "Linear", "Model"]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a model must fit."""

    kind: Literal["image", "table", "text"]
    shape: tuple[int, ...]
    """Of one row: (channels, height, width), (features,) or (length,)."""
    classes: int
    tokens: int = 0
    """For text, how many token numbers there are. 0 is padding and 1 is unknown."""


class Model(Component):
    """A named recipe for a `torch.nn.Module` that maps a batch of rows to one logit a class."""

    _family = "model"
    _reads: ClassVar[tuple[str, ...]] = ("image", "table", "text")

    def build(self, inputs: Inputs) -> nn.Module:
        raise PhalanxError(f"The model {self.name} must define build.")


class Linear(Model, name="linear"):
    """Logistic regression."""

    _reads = ("image", "table")

    def build(self, inputs: Inputs) -> nn.Module:
        return MLP(hidden=()).build(inputs)


class MLP(Model, name="mlp"):
    """Dense layers of the `hidden` sizes, each followed by ReLU."""

    hidden: tuple[PositiveInt, ...] | PositiveInt = (100,)
    _reads = ("image", "table")

    def build(self, inputs: Inputs) -> nn.Module:
        hidden = (self.hidden,) if isinstance(self.hidden, int) else self.hidden
        return nn.Sequential(*_dense(math.prod(inputs.shape), hidden, inputs.classes))


class CNN(Model, name="cnn"):
    """Convolutions 3×3×30 and 3×3×50, each followed by ReLU and pooling by 2, then dense 200."""

    _reads = ("image",)

    def build(self, inputs: Inputs) -> nn.Module:
        return _convolutional(inputs, 3, (30, 50), 200)


class LeNet(Model, name="lenet"):
    """Convolutions 5×5×20 and 5×5×50, each followed by ReLU and pooling by 2, then dense 500."""

    _reads = ("image",)

    def build(self, inputs: Inputs) -> nn.Module:
        return _convolutional(inputs, 5, (20, 50), 500)


def _dense(size: int, hidden: tuple[int, ...], classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for width in hidden:
        layers += [nn.Linear(size, width), nn.ReLU()]
        size = width
    return [*layers, nn.Linear(size, classes)]


def _convolutional(inputs: Inputs, kernel: int, filters: tuple[int, ...], dense: int) -> nn.Module:
    channels, *sides = inputs.shape
    if min(sides) < 4:
        raise PhalanxError(
            f"Images of {sides[0]} × {sides[1]} are too small to pool twice: use mlp."
        )
    padding = kernel // 2 if min(sides) < 3 * kernel + 1 else 0  # Or nothing would be left.
    layers: list[nn.Module] = []
    for count in filters:
        # Pooling and ReLU commute, and this order leaves ReLU a quarter of the values.
        layers += [nn.Conv2d(channels, count, kernel, padding=padding), nn.MaxPool2d(2), nn.ReLU()]
        channels, sides = count, [(side + 2 * padding - kernel + 1) // 2 for side in sides]
    return nn.Sequential(*layers, *_dense(channels * math.prod(sides), (dense,), inputs.classes))

"""The kind and shape of a run's data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a model must fit."""

    kind: Literal["image", "table", "text"]
    shape: tuple[int, ...]
    """Of one row: (channels, height, width), (features,) or (length,)."""
    classes: int
    """How many outputs a row needs: 1 for a numeric target."""
    tokens: int = 0
    """For text, how many token numbers there are. 0 is padding and 1 is unknown."""


Shapes = Mapping[str, tuple[int, ...]]
"""Of a model's trained tensors and float buffers, by name and in the order of its state dict."""

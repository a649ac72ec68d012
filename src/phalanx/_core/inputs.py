"""The kind and shape of a run's data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol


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
    next_token: bool = False
    """Whether the model must return rows × length × tokens logits, for what follows each place."""


class Tokeniser(Protocol):
    """A model's own. Phalanx numbers its tokens from 2, after padding and the unknown token."""

    name: str
    pieces: Sequence[str]
    """The text of each number."""
    special: Sequence[int]

    def encode(self, texts: Sequence[str], length: int) -> tuple[Any, int]:
        """Rows of `length` numbers, and how many texts were longer."""


Shapes = Mapping[str, tuple[int, ...]]
"""Of a model's trained tensors and float buffers, by name and in the order of its state dict."""

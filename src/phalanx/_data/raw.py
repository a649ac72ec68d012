"""Rows as a reader found them, before they are split and encoded."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx._core.arrays import Indices


@dataclass(frozen=True)
class Raw:
    source: str
    x: NDArray[Any]
    """Numbers; or, with `columns`, a table of strings."""
    labels: NDArray[Any] | None
    columns: tuple[str, ...] | None = None
    lines: Indices | None = None
    """Where each row of a table starts in its file."""
    names: tuple[str, ...] | None = None
    """What the labels 0, 1, ... are called, where the file says."""
    users: NDArray[Any] | None = None
    layout: tuple[str, ...] = ()
    """Every column of a table's file, the label's included."""
    label: str | None = None
    rows: Indices | None = None
    """Each row's place among those that were read."""
    given: int = 0

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: NDArray[Any]) -> "Raw":
        parts = {name: getattr(self, name) for name in ("x", "labels", "lines", "users", "rows")}
        return replace(self, **{k: v[rows] for k, v in parts.items() if v is not None})

    def where(self, row: int) -> str:
        place = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        return f"{self.source}, {place}"


Parts = dict[str, Raw]
"""Under "train", "test" and "validation". Data that is not split yet is "train"."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to read. Readers add to `notes` whatever they decide or leave out."""

    label_column: str | int | None = None
    user_column: str | int | None = None
    header: bool | None = None
    encoding: str | None = None
    image_size: int | None = None
    labelled: bool = True
    numeric: bool = False
    """Whether the labels are numbers to predict, not classes."""
    like: Raw | None = None
    """The training rows, which these must match."""
    notes: list[str] = field(default_factory=list)

    def matching(self, first: Raw) -> "Options":
        return self if self.like is not None else replace(self, like=first)


def strings(values: Any) -> NDArray[Any]:
    return np.array(values, dtype=object)

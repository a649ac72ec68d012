"""Short rows that stand for long ones, so that a defence can be tried without reading those."""

import math
from collections.abc import Callable

import numpy as np

from phalanx._compute.base import Block
from phalanx._compute.sources import Dense, Source, View
from phalanx._core.arrays import Floats, Indices


class NotSketchedError(Exception):
    """Something has asked for the columns of rows that are only sketched."""


class Sketched(Source):
    """Rows of the shape of `like`, which can be read only through the views that `short` makes."""

    narrow = False

    def __init__(self, like: Source, short: Callable[[View], Floats]) -> None:
        self.backend = like.backend
        self.dtype = like.dtype
        self.n = self.height = like.n
        self.d = like.d
        self._short = short
        self._views: dict[View, Source] = {}

    def block(self, lo: int, hi: int) -> Block:
        raise NotSketchedError

    def through(self, view: View) -> Source | None:
        if view == "coefficients":
            return None
        if view not in self._views:
            self._views[view] = Dense(self._short(view), self.backend)
        return self._views[view]


def image_of(gram: Floats) -> Floats:
    """n rows of n numbers whose inner products are `gram`.

    Each row is scaled first, so that a huge one costs the others no precision.
    """
    lengths = np.sqrt(gram.diagonal())
    unit = np.where(lengths > 0, lengths, 1.0)
    values, vectors = np.linalg.eigh(gram / unit[:, None] / unit)
    return np.asarray(lengths[:, None] * vectors * np.sqrt(values.clip(min=0)))


def sample_columns(importance: Floats, count: int) -> tuple[Indices, Floats] | None:
    """Choose up to `count` columns, each with a chance in proportion to its importance.

    The choice is systematic, not random: evenly spaced points on the running sum of importance.

    Returns:
        The columns, and weights with which a sum over them estimates the sum over all. None if
        the importance does not add up to a positive number.
    """
    reached = np.cumsum(importance)
    if not 0 < (spacing := reached[-1] / count) < math.inf:
        return None
    points = (np.arange(count) + 0.5) * spacing
    columns, hits = np.unique(np.searchsorted(reached, points), return_counts=True)
    share = importance[columns] / spacing
    return columns, np.where(share < 1, hits / share, 1.0)

"""The lengths and angles of rows of products, from the factors alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from phalanx._compute import threads
from phalanx._compute.base import Backend
from phalanx._compute.sketch import image_of
from phalanx._compute.sources import Dense, Leaves, Source, View
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT64, Array, Floats, Indices
from phalanx._updates.lora.products import Product

Row = Sequence[Array]
_VALUES = 1 << 21
_CLOSE = 1e-6
"""Under this part of their squared lengths, a squared distance loses too much to cancellation."""


class Geometry:
    """All the rows of a round, the server's own among them."""

    def __init__(self, backend: Backend, shortens: bool) -> None:
        self.backend = backend
        self.shortens = shortens
        self.rows = list[Row]()
        self._image = np.empty((0, 0))

    def add(self, rows: Sequence[Row]) -> Source:
        self.rows += rows
        return Factored(self, np.arange(len(self.rows) - len(rows), len(self.rows)))

    def short(self, view: View) -> Floats:
        if view == "coefficients":
            return np.eye(len(self.rows))
        if len(self._image) < len(self.rows):
            with np.errstate(all="ignore"):
                self._image = _image(self.rows)
        return self._image


class Factored(Leaves):
    """Rows of products, which can be stood for by short rows with the same geometry."""

    def __init__(self, geometry: Geometry, places: Indices) -> None:
        super().__init__([geometry.rows[i] for i in places], FLOAT64, geometry.backend)
        self.geometry = geometry
        self.places = places

    def take(self, rows: Indices) -> Source:
        taken = Factored(self.geometry, self.places[rows])
        taken.height = self.height
        return taken

    def through(self, view: View) -> Source | None:
        if view == "sample" or not self.geometry.shortens:
            return None
        return Dense(self.backend.asarray(self.geometry.short(view)[self.places]), self.backend)


def joined(products: Sequence[Product]) -> tuple[Floats, Floats, Indices]:
    """Their balanced factors side by side, and the product that each column belongs to."""
    with threads.single_blas():
        bs, qs = zip(*threads.parallel_map(Product.balanced, products), strict=True)
    owners = np.repeat(np.arange(len(bs)), [b.shape[1] for b in bs])
    return np.concatenate(bs, axis=1), np.concatenate(qs, axis=1), owners


def _image(rows: Sequence[Row]) -> Floats:
    """n × n rows with the lengths and angles of these.

    A row whose squared length is not finite is NaN, and touches no other.
    """
    n = len(rows)
    gram = np.zeros((len(rows), len(rows)))

    for leaves in zip(*rows, strict=True):
        if _are_products(leaves):
            b, q, owners = joined(leaves)
            terms = (b.T @ b) * (q.T @ q)
            cells = owners[:, None] * n + owners
            gram += np.bincount(cells.ravel(), terms.ravel(), n * n).reshape(n, n)
        else:
            gram += sum(block @ block.T for block in _columns(leaves))
    sound = np.flatnonzero(np.isfinite(gram.diagonal()))
    image = np.full((n, n), np.nan)
    gram = gram[np.ix_(sound, sound)]
    image[sound] = 0.0
    sums = gram.diagonal()[:, None] / 2 + gram.diagonal() / 2
    if np.triu(sums - gram < _CLOSE * sums, 1).any():
        short = _triangle([rows[i] for i in sound.tolist()])
    else:
        short = image_of(gram)
    image[sound, : short.shape[1]] = short
    return image


def _triangle(rows: Sequence[Row]) -> Floats:
    """As `_image`, by orthogonal steps, which square nothing and take some five times as long."""
    triangle = np.zeros((0, len(rows)))
    for leaves in zip(*rows, strict=True):
        for block in _compressed(leaves) if _are_products(leaves) else _columns(leaves):
            triangle = _upper(np.concatenate([triangle, block.T]))
    return triangle.T


def _upper(matrix: Floats) -> Any:
    return np.linalg.qr(matrix, "r")


def _are_products(leaves: Sequence[Array]) -> bool:
    return all(isinstance(leaf, Product) for leaf in leaves)


def _compressed(products: Sequence[Product]) -> Iterator[Floats]:
    """Columns of the products, in orthonormal bases of all their factors."""
    *factors, owners = joined(products)
    left, right = map(_upper, factors)
    pairs = [(left[:, owners == i], right[:, owners == i].T) for i in range(len(products))]
    step = max(_VALUES // max(len(right) * len(pairs), 1), 1)
    for lo in range(0, len(left), step):
        yield np.stack([(first[lo : lo + step] @ second).ravel() for first, second in pairs])


def _columns(leaves: Sequence[Array]) -> Iterator[Floats]:
    width = max(_VALUES // len(leaves), 1)
    for lo in range(0, len(leaves[0]), width):
        parts = (arrays.to_host(leaf[lo : lo + width]) for leaf in leaves)
        yield np.stack([arrays.cast(part, FLOAT64) for part in parts])

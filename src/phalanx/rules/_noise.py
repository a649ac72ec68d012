"""Gaussian noise on a result."""

from phalanx._compute.sources import Mapped
from phalanx._core import seeds
from phalanx._core.arrays import Array
from phalanx._updates.stack import Stack
from phalanx.rules._base import Round


def with_noise(row: Stack, deviation: float, round: Round) -> Stack:
    """`row` plus N(0, deviation²), drawn block by block as it is read."""
    if not deviation:
        return row
    from scipy.special import ndtri

    seed = round._key("noise")

    def add(values: Array, lo: int, hi: int) -> Array:
        normal = ndtri(seeds.uniform_span(seed, lo, hi).clip(min=2.0**-54))
        return values + row._backend.asarray(deviation * normal)

    return row._derive(Mapped(row._source, 1, add), None, lambda shares: shares)

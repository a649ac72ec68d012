"""Column moments of an array of any shape, in one pass over tiles of rows and columns.

Blocks of whole columns would leave a tall stack to one core, and read a file against its grain.
"""

import itertools
from typing import NamedTuple

import numpy as np

from phalanx._backends import arrays
from phalanx._backends.arrays import Array, Floats, Indices
from phalanx._backends.base import Backend

_TASKS, _PARTIAL_VALUES = 64, 1 << 22
_STRIP, _FILE_STRIP = 1 << 14, 1 << 18


class Moments(NamedTuple):
    """`counts` has one entry for each group, and the others a row."""

    counts: Indices
    total: Array
    mean: Array
    squares: Array
    """The sum of squared deviations from the mean."""
    products: Array
    """With targets, their products with the columns, less the columns' shift."""


def _merged(a: Moments, b: Moments, backend: Backend) -> Moments:
    """Chan, Golub and LeVeque's update."""
    xp, counts, gap = arrays.namespace(a.mean), a.counts + b.counts, b.mean - a.mean
    share = b.counts / counts.clip(min=1)
    later, both = (backend.exact(v[:, None]) for v in (share, share * a.counts))
    mean = xp.where(xp.isfinite(gap), a.mean + gap * later, a.mean + b.mean)
    squares = a.squares + b.squares + gap * both * gap
    return Moments(counts, a.total + b.total, mean, squares, a.products + b.products)


def moments(
    array: Array,
    backend: Backend,
    groups: Indices | None = None,
    count: int = 1,
    targets: Floats | None = None,
) -> Moments:
    """`groups` number each row's group up to `count`; -1 is none. `targets` are n × k, centred.
    The tiles depend on shapes alone, so the result does not depend on threads."""
    n, d = array.shape
    resident = isinstance(array, np.ndarray) or arrays.is_tensor(array)
    room = backend.tile_values if targets is None else backend.block_values
    width = min(d, max(_STRIP if resident else _FILE_STRIP, room // n))
    height, strips = max(1, room // width), range(0, d, width)
    outputs = max(count, 0 if targets is None else targets.shape[1])
    tiles = range(0, n, height)
    parts = max(1, min(len(tiles), _TASKS // len(strips), _PARTIAL_VALUES // (outputs * d)))

    def task(place: tuple[int, int]) -> Moments:
        (lo, part), hi = place, min(place[0] + width, d)
        sums, products = backend.new_sums(count, hi - lo), 0.0
        origin = None if targets is None else -backend.asarray(array[:1, lo:hi][0])
        with np.errstate(over="ignore", invalid="ignore"):
            for top in tiles[part * len(tiles) // parts : (part + 1) * len(tiles) // parts]:
                own = None if groups is None else groups[top : top + height]
                if own is not None and own.max() < 0:
                    continue
                tile = array[top : top + height, lo:hi]
                backend.add_moments(tile, own, sums)
                if targets is not None:
                    centred = backend.dense(backend.wrap(tile), backend.wide, origin)
                    products += backend.exact(
                        backend.asarray(targets[top : top + height].T) @ centred
                    )
            rows = backend.exact(sums.counts[:, None])
            step = sums.first / rows.clip(min=1)
            squares = (sums.second - sums.first * step).clip(min=0)
            total = sums.shift * rows + sums.first
        return Moments(sums.counts, total, sums.shift + step, squares, products)

    found = backend.map(task, list(itertools.product(strips, range(parts))))
    columns = []
    with np.errstate(over="ignore", invalid="ignore"):
        for first in range(0, len(found), parts):
            columns.append(found[first])
            for other in found[first + 1 : first + parts]:
                columns[-1] = _merged(columns[-1], other, backend)
    xp = arrays.namespace(columns[0].mean)
    _, *rows = zip(*columns, strict=True)
    joined = [
        own[0] if len(own) == 1 or np.isscalar(own[0]) else xp.concatenate(own, 1) for own in rows
    ]
    return Moments(columns[0].counts, *joined)

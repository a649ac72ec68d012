"""Each class's sum of traces, for several labellings of them at once.

Adding a row to its class in memory would cost a load and a store for every labelling. So a tile's
rows are sorted by class, and each class is summed in registers and stored once.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.simd import (
    _INT64,
    LANES,
    _accumulators,
    _at,
    _fused,
    _index,
    _prefetch,
    _splat,
    at,
    pointer,
    prefetch,
)
from phalanx._core.arrays import Floats, Indices

HEIGHT = 1 << 13
"""The most rows in a tile. It stays in the cache, and a sum of its 16-bit values fits 32 bits."""
_VECTORS = 8
"""How many vectors of a class's sums are held in registers."""
_AHEAD = 12
"""How many rows are being fetched."""


class Sorted(NamedTuple):
    """A tile's rows in the order of their classes. Each array has a row for every variable."""

    order: Any
    """The rows, and then room to read ahead."""
    classes: Any
    """The classes that have rows."""
    ends: Any
    """Where each of those ends in `order`; 0 after the last."""


def strip_width(like: Any) -> int:
    """How many columns a tile has. Short integers are summed in 32 bits, the rest in float64."""
    return _VECTORS * LANES * (2 if like.itemsize <= 2 else 1)


@kernel
def by_class(labels: Any, top: int, bottom: int, count: int) -> Sorted:
    """A counting sort of rows `top` to `bottom` into `count` classes."""
    variables, n = len(labels), bottom - top
    order = np.zeros((variables, n + _AHEAD), np.uint16)
    classes = np.zeros((variables, min(count, n)), np.uint16)
    ends = np.zeros_like(classes)
    for v in range(variables):
        sizes = np.bincount(labels[v, top:bottom], minlength=count)
        places = np.cumsum(sizes) - sizes
        for row, label in enumerate(labels[v, top:bottom]):
            order[v, places[label]] = row
            places[label] += 1
        for k, label in enumerate(np.flatnonzero(sizes)):
            classes[v, k], ends[v, k] = label, places[label]
    return Sorted(order, classes, ends)


def _type_add_class(typing: Any, *argument_types: Any) -> Any:
    """Add to a line of `out` the `count` lines of `tile` that `order` names, each less `shift`."""
    stored = argument_types[0].dtype
    is_short = stored.bitwidth <= 16
    lanes = 2 * LANES if is_short else LANES
    width = _VECTORS * lanes
    wide = ir.VectorType(ir.DoubleType(), lanes)
    summed = ir.VectorType(ir.IntType(32), lanes) if is_short else wide

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        tile, order, count, shift, out = cgutils.unpack_tuple(builder, packed[0])
        slots = _accumulators(builder, _VECTORS, summed)

        def place(base: Any, k: int) -> Any:
            return _at(builder, base, _INT64(k * lanes), ir.VectorType(base.type.pointee, lanes))

        def load(base: Any, k: int) -> Any:
            return builder.load(place(base, k), align=1)

        def line(position: Any) -> Any:
            row = builder.zext(builder.load(builder.gep(order, [position])), _INT64)
            return builder.gep(tile, [_index(builder, (row, width))])

        def added(total: Any, x: Any, k: int) -> Any:
            if is_short:
                return builder.add(
                    total, (builder.sext if stored.signed else builder.zext)(x, summed)
                )
            if x.type != wide:
                x = (builder.sitofp if isinstance(stored, types.Integer) else builder.fpext)(
                    x, wide
                )
            return builder.fadd(total, builder.fsub(x, load(shift, k)))

        with cgutils.for_range(builder, count) as loop:
            later = builder.ptrtoint(line(builder.add(loop.index, _INT64(_AHEAD))), _INT64)
            for byte in range(0, width * stored.bitwidth // 8, 64):
                _prefetch(builder, builder.add(later, _INT64(byte)))
            row = line(loop.index)
            for k, slot in enumerate(slots):
                builder.store(added(builder.load(slot), load(row, k), k), slot)
        for k, slot in enumerate(slots):
            total = builder.load(slot)
            if is_short:  # Their sum is exact, so the shift can wait until now.
                times = _splat(builder, builder.sitofp(builder.neg(count), wide.element), wide)
                total = _fused(builder, times, load(shift, k), builder.sitofp(total, wide))
            builder.store(builder.fadd(load(out, k), total), place(out, k), align=1)
        return context.get_dummy_value()

    return types.void(types.StarArgTuple.from_types(argument_types)), generate


_add_class: Any = intrinsic(_type_add_class)


@kernel
def _pack(rows: Indices, shift: Floats, tile: Any, squares: Floats) -> None:
    """Copy the rows into `tile`, and add the squares of their gaps from `shift`."""
    used = len(squares)
    centre, totals = at(shift, 0), at(squares, 0)
    for i in range(len(rows)):
        later = rows[min(i + _AHEAD, len(rows) - 1)]
        for byte in range(0, used * tile.itemsize + 63, 64):
            prefetch(later + byte)
        x = pointer(rows[i], tile)
        line = at(tile, i * tile.shape[1])
        for j in range(used):
            line[j] = x[j]
        for j in range(used):
            gap = line[j] - centre[j]
            totals[j] += gap * gap


@kernel
def add_tile(
    rows: Indices, by: Sorted, first: int, tile: Any, shift: Floats, sums: Floats, squares: Floats
) -> None:
    """See `Backend.add_class_sums`, for as many columns from `first` on as `tile` has room for."""
    variables, count, stride = sums.shape
    width = tile.shape[1]
    used = min(width, stride - first)
    centre = scratch(width, shift)
    centre[:used] = shift[first : first + used]
    own_squares = scratch(used, shift)  # Or two threads would write to one cache line.
    _pack(rows + first * tile.itemsize, centre, tile, own_squares)
    squares[first : first + used] += own_squares
    spare = scratch(width, shift)
    for v in range(variables):
        start = 0
        for k in range(np.count_nonzero(by.ends[v])):
            end = int(by.ends[v, k])
            cell = (v * count + by.classes[v, k]) * stride + first
            for byte in range(0, 8 * width + 63, 64):
                prefetch(np.int64(sums.ctypes.data) + 8 * (cell + stride) + byte)
            order = at(by.order, v * by.order.shape[1] + start)
            out = at(sums, cell)
            _add_class(
                at(tile, 0),
                order,
                end - start,
                at(centre, 0),
                out if used == width else at(spare, 0),
            )
            for j in range(used if used < width else 0):  # A whole line would reach the next class.
                out[j] += spare[j]
                spare[j] = 0
            start = end
    keep_alive(centre, spare)

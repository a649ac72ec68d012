"""One pass over traces for the sums of their powers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.simd import (
    _INT64,
    LANES,
    _at,
    _fused,
    _index,
    _prefetch,
    _rows_at,
    at,
    pointer,
)
from phalanx._core.arrays import Floats, Indices

_ROWS, _STRIP = 8, 512
"""So many rows are summed in registers, across a strip whose sums fit the nearest cache."""


def _powers(highest: int, count: int) -> Any:
    """Add the powers of `count` rows, less `centre`, to `sums`, whose rows lie `gap` apart. The
    rows start `skip` bytes after their addresses, and as many more are fetched."""

    def typer(typing: Any, *argument_types: Any) -> Any:
        element = argument_types[1].dtype

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            addresses, skip, width, centre, sums, gap = cgutils.unpack_tuple(builder, packed[0])
            rows = _rows_at(builder, addresses, skip, 2 * count)
            convert = builder.fpext
            if isinstance(element, types.Integer):
                convert = builder.sitofp if element.signed else builder.uitofp

            def columns(first: Any, lanes: int) -> None:
                wide, narrow = (
                    ir.VectorType(t, lanes) for t in (ir.DoubleType(), skip.type.pointee)
                )
                offsets = (_index(builder, (gap, p), (first, 1)) for p in range(highest))
                places = [_at(builder, sums, offset, wide) for offset in offsets]
                totals = [builder.load(place, align=1) for place in places]
                shift = builder.load(_at(builder, centre, first, wide), align=1)
                for row, later in zip(rows[:count], rows[count:], strict=True):
                    _prefetch(builder, builder.ptrtoint(builder.gep(later, [first]), _INT64))
                    x = builder.load(_at(builder, row, first, narrow), align=1)
                    powers = {1: builder.fsub(x if narrow == wide else convert(x, wide), shift)}
                    for p in range(2, highest // 2 + 1):
                        powers[p] = builder.fmul(powers[p - 1], powers[1])
                    totals[0] = builder.fadd(totals[0], powers[1])
                    for p in range(2, highest + 1):
                        totals[p - 1] = _fused(
                            builder, powers[p // 2], powers[p - p // 2], totals[p - 1]
                        )
                for place, total in zip(places, totals, strict=True):
                    builder.store(total, place, align=1)

            step = 2 * LANES if highest < 6 or LANES > 4 else LANES
            whole = builder.and_(width, _INT64(-step))
            for lo, hi, lanes in ((_INT64(0), whole, step), (whole, width, 1)):
                with cgutils.for_range_slice(builder, lo, hi, _INT64(lanes)) as (first, _):
                    columns(first, lanes)
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(argument_types)), generate

    return intrinsic(typer)


_two, _four, _six, _six_of_one = (
    _powers(*own) for own in ((2, _ROWS), (4, _ROWS), (6, _ROWS), (6, 1))
)


@kernel
def power_sums(rows: Indices, like: Any, shift: Floats, highest: int) -> Floats:
    """6 × width: the sums of (value - shift)^p, right for p up to `highest`."""
    n, width = len(rows), len(shift)
    sums = np.zeros((6, width))
    padded = np.concatenate((rows, rows[:1].repeat(_ROWS)))
    for lo in range(0, width, _STRIP):
        used = min(_STRIP, width - lo)
        skip = pointer(lo * like.itemsize, like)
        centre, into = at(shift, lo), at(sums, lo)
        for i in range(0, n - n % _ROWS, _ROWS):
            if highest <= 2:
                _two(at(padded, i), skip, used, centre, into, width)
            elif highest <= 4:
                _four(at(padded, i), skip, used, centre, into, width)
            else:
                _six(at(padded, i), skip, used, centre, into, width)
        for i in range(n - n % _ROWS, n):
            _six_of_one(at(padded, i), skip, used, centre, into, width)
    keep_alive(padded)
    return sums

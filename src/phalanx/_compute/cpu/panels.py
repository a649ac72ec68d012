"""Vector instructions for the float32 matrix product."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from phalanx._compute.cpu.simd import (
    _AVX512,
    _INT32,
    _INT64,
    _accumulators,
    _at,
    _index,
    _instruction,
    _multiply_add,
    _prefetch,
    _register,
    _splat,
    _totals,
)

PANEL_ROWS, PANEL_VECTORS = (8, 3) if _AVX512 else (6, 2)
"""The register tile of the product."""
DOT_ROWS, DOT_COLUMNS = 4, 4 if _AVX512 else 2
"""The register tile of `dot_products`."""


def _panel_tile(vectors: int) -> Any:
    """c ← beta × c + a b, for PANEL_ROWS rows of c that lie `gap` apart. The rows of `a` start at
    `offsets` and go on by `pace`; `b` holds `steps` rows of PANEL_VECTORS vectors."""

    def panel_tile(
        builder: Any,
        c: Any,
        gap: Any,
        beta: Any,
        a: Any,
        offsets: Any,
        pace: Any,
        b: Any,
        steps: Any,
    ) -> None:
        vector = _register(c)
        slots = [_accumulators(builder, vectors, vector) for _ in range(PANEL_ROWS)]
        starts = (builder.load(builder.gep(offsets, [_INT64(i)])) for i in range(PANEL_ROWS))
        rows = [builder.gep(a, [start]) for start in starts]
        places = [
            _at(builder, c, _index(builder, (gap, i), (_INT64(j), vector.count)), vector)
            for i in range(PANEL_ROWS)
            for j in range(vectors)
        ]
        for place in places[::2] if vector.count == 8 else places:
            _prefetch(builder, builder.add(builder.ptrtoint(place, _INT64), _INT64(384)))
        with cgutils.for_range(builder, steps) as loop:
            first = _index(builder, (loop.index, PANEL_VECTORS * vector.count))
            line = _at(builder, b, first, vector)
            right = [builder.load(builder.gep(line, [_INT64(j)]), align=1) for j in range(vectors)]
            for row, row_slots in zip(rows, slots, strict=True):
                value = builder.load(builder.gep(row, [builder.mul(loop.index, pace)]))
                for other, slot in zip(right, row_slots, strict=True):
                    _multiply_add(builder, _splat(builder, value, vector), other, slot)
        sums = [slot for row_slots in slots for slot in row_slots]
        with builder.if_then(builder.fcmp_ordered("!=", beta, beta.type(0))):
            for place, slot in zip(places, sums, strict=True):
                old = builder.fmul(_splat(builder, beta, vector), builder.load(place, align=1))
                builder.store(builder.fadd(old, builder.load(slot)), slot)
        for place, slot in zip(places, sums, strict=True):
            builder.store(builder.load(slot), place, align=1)

    return _instruction(types.void)(panel_tile)


wide_panel = _panel_tile(PANEL_VECTORS)
narrow_panel = _panel_tile(1)


@_instruction(types.void)
def dot_products(
    builder: Any, out: Any, a: Any, a_offsets: Any, b: Any, b_offsets: Any, steps: Any
) -> None:
    """Fill `out` with the products of DOT_ROWS runs of `a` and DOT_COLUMNS of `b`. The runs start
    at their offsets, and are `steps` vectors long."""
    vector = _register(out)

    def runs(base: Any, offsets: Any, count: int) -> list[Any]:
        starts = (builder.load(builder.gep(offsets, [_INT64(i)])) for i in range(count))
        return [builder.gep(base, [start]) for start in starts]

    sides = runs(a, a_offsets, DOT_ROWS), runs(b, b_offsets, DOT_COLUMNS)
    slots = _accumulators(builder, DOT_ROWS * DOT_COLUMNS, vector)
    with cgutils.for_range(builder, steps) as loop:
        offset = _index(builder, (loop.index, vector.count))
        left, right = (
            [builder.load(_at(builder, run, offset, vector), align=1) for run in side]
            for side in sides
        )
        for place, slot in enumerate(slots):
            _multiply_add(builder, left[place // DOT_COLUMNS], right[place % DOT_COLUMNS], slot)
    totals = _totals(builder, list(map(builder.load, slots)))
    builder.store(totals, _at(builder, out, _INT64(0), totals.type), align=1)


@_instruction(types.void)
def transpose(builder: Any, source: Any, source_gap: Any, target: Any, target_gap: Any) -> None:
    """Copy a square of one vector's width, with its rows as columns."""
    vector = _register(target)
    size = vector.count

    def row(base: Any, gap: Any, number: int) -> Any:
        return _at(builder, base, _index(builder, (gap, number)), vector)

    rows = [builder.load(row(source, source_gap, i), align=1) for i in range(size)]
    zipped = [lane + side for lane in range(size) for side in (0, size)]
    halves = [ir.VectorType(_INT32, size)(zipped[lo : lo + size]) for lo in (0, size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [builder.shuffle_vector(x, y, half) for x, y in pairs for half in halves]
    for i, values in enumerate(rows):
        builder.store(values, row(target, target_gap, i), align=1)

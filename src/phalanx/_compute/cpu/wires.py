"""Vector instructions for the sorting network. A wire is one row of a tile of columns."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from phalanx._compute.cpu.simd import (
    _AVX512,
    _INT64,
    _WIDE,
    LANES,
    _accumulators,
    _at,
    _index,
    _instruction,
    _load_wide,
    _prefetch,
    _splat,
)
from phalanx._compute.networks import KEEP_LESS, SWITCH, network

GROUP = 16 if _AVX512 else 8
"""How many wires are sorted in registers before the network merges them."""
SORT_BYTES = 256
"""The width of one wire of the sorting network."""


def _wire(base: Any) -> Any:
    element = base.type.pointee
    return ir.VectorType(element, SORT_BYTES // (8 if element == ir.DoubleType() else 4))


@_instruction(types.void)
def copy_wire(builder: Any, source: Any, target: Any) -> None:
    source, target = (_at(builder, base, _INT64(0), _wire(base)) for base in (source, target))
    builder.store(builder.load(source, align=1), target, align=1)


def _ordered(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    smaller = builder.select(builder.fcmp_ordered("<", a, b), a, b)
    return smaller, builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _register(base: Any) -> Any:
    """The part of a wire that one register holds."""
    wire = _wire(base)
    return ir.VectorType(wire.element, wire.count * 8 * LANES // SORT_BYTES)


@_instruction(types.void)
def run_program(builder: Any, tile: Any, steps: Any, count: Any, lines: Any, skip: Any) -> None:
    """Carry out `networks.program`. Each step also prefetches two of `lines`, plus `skip`."""
    wire = _wire(tile)
    held = cgutils.alloca_once_value(
        builder, builder.load(_at(builder, tile, _INT64(0), wire), align=1)
    )
    with cgutils.for_range(builder, count) as loop:

        def entry(table: Any, width: int, k: int) -> Any:
            return builder.load(
                builder.gep(table, [_index(builder, (loop.index, width), (_INT64(k), 1))])
            )

        kind, load, store = (entry(steps, 3, k) for k in range(3))
        source, target = (
            _at(builder, tile, _index(builder, (w, wire.count)), wire) for w in (load, store)
        )
        for k in range(2):
            _prefetch(builder, builder.add(entry(lines, 2, k), skip))
        with builder.if_else(builder.icmp_signed("==", kind, _INT64(SWITCH))) as (switch, compare):
            with switch:
                builder.store(builder.load(held), target, align=1)
                builder.store(builder.load(source, align=1), held)
            with (
                compare,
                builder.if_else(builder.icmp_signed("==", kind, _INT64(KEEP_LESS))) as cases,
            ):
                for kept, case in enumerate(cases):
                    with case:
                        values = _ordered(
                            builder, builder.load(held), builder.load(source, align=1)
                        )
                        builder.store(values[1 - kept], target, align=1)
                        builder.store(values[kept], held)


@_instruction(types.void)
def sort_group(builder: Any, addresses: Any, tile: Any) -> None:
    """Load GROUP wires from their addresses, sort them in registers, and store them in `tile`."""
    vector, columns = _register(tile), _wire(tile).count
    bases = [builder.load(builder.gep(addresses, [_INT64(k)])) for k in range(GROUP)]
    with cgutils.for_range(builder, _INT64(columns // vector.count)) as part:
        offset = _index(builder, (part.index, vector.count))
        values = [
            builder.load(_at(builder, builder.inttoptr(base, tile.type), offset, vector), align=1)
            for base in bases
        ]
        for a, b in network(GROUP, 0, GROUP, 1).tolist():
            values[a], values[b] = _ordered(builder, values[a], values[b])
        for k, value in enumerate(values):
            place = _at(builder, tile, builder.add(offset, _INT64(k * columns)), vector)
            builder.store(value, place, align=1)


@_instruction(types.void)
def mean_wires(builder: Any, tile: Any, count: Any, out: Any) -> None:
    """The mean of `count` wires, in float64."""
    columns = _wire(tile).count
    slots = _accumulators(builder, columns // LANES)
    with cgutils.for_range(builder, count) as loop:
        for k, slot in enumerate(slots):
            x = _load_wide(
                builder, tile, _index(builder, (loop.index, columns), (_INT64(k), LANES))
            )
            builder.store(builder.fadd(builder.load(slot), x), slot)
    divisor = _splat(builder, builder.sitofp(count, ir.DoubleType()))
    for k, slot in enumerate(slots):
        mean = builder.fdiv(builder.load(slot), divisor)
        builder.store(mean, _at(builder, out, _INT64(k * LANES), _WIDE), align=1)


@_instruction(types.void)
def credit(builder: Any, tile: Any, n: Any, edges: Any, kept: Any) -> None:
    """Add to each of n wires of `kept` its part in the window: 1, 0, or its share of a tie.

    `tile` is unsorted. `edges` holds five wires: the window's least and greatest values, how many
    values are up to its end, how many are from its start on, and its size (0 in unused columns).
    """
    wire, vector = _wire(tile), _register(tile)
    zero, one = vector(None), _splat(builder, wire.element(1.0), vector)

    def where(test: str, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(test, a, b), then, otherwise)

    with cgutils.for_range(builder, _INT64(wire.count // vector.count)) as part:

        def place(base: Any, row: Any) -> Any:
            offset = _index(builder, (row, wire.count), (part.index, vector.count))
            return _at(builder, base, offset, vector)

        least, most, upto, onward, size = (
            builder.load(place(edges, _INT64(k)), align=1) for k in range(5)
        )
        tests = [(">", least), ("==", least), ("<", most), ("==", most)]
        slots = _accumulators(builder, len(tests), vector)
        with cgutils.for_range(builder, n) as loop:
            x = builder.load(place(tile, loop.index), align=1)
            for (test, edge), slot in zip(tests, slots, strict=True):
                count = builder.load(slot)
                builder.store(where(test, x, edge, builder.fadd(count, one), count), slot)
        above, at_least, below, at_most = map(builder.load, slots)
        parts = []
        for room, tied in (
            (builder.fsub(onward, above), at_least),
            (builder.fsub(upto, below), at_most),
        ):
            parts.append(builder.fdiv(where("<", room, size, room, size), tied))
        inside = where(">", size, zero, one, zero)
        with cgutils.for_range(builder, n) as loop:
            x, total = builder.load(place(tile, loop.index), align=1), place(kept, loop.index)
            share = where(">", x, least, where("<", x, most, inside, zero), zero)
            share = where("==", x, least, parts[0], where("==", x, most, parts[1], share))
            builder.store(builder.fadd(builder.load(total, align=1), share), total, align=1)

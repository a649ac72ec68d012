"""Vector instructions for the kernels, written as LLVM IR so that they suit any CPU.

numba does not notice changes here when it reuses a cached kernel: after editing this file,
`panels.py` or `wires.py`, delete the `__pycache__` folder beside them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_AVX512 = "+avx512f" in _FEATURES
LANES = 8 if _AVX512 else 4
"""float64 values in a vector."""
TILE_ROWS = 4
TILE_COLUMNS = 4 if _AVX512 else 2
"""A register tile is TILE_ROWS × TILE_COLUMNS accumulators; it must leave registers to spare."""
STREAMS, UNROLL = 4, 2 * LANES
"""How many rows are read side by side, and how many values of each in one step."""
MOMENT_ROWS = 8
"""How many rows are summed in registers before the sums are stored."""
GATHERED = 5
"""How many vectors `add_gathered` sums side by side."""

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_WIDE = ir.VectorType(ir.DoubleType(), LANES)


def _instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from a kernel. Its integers arrive as int64."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(typing: Any, *argument_types: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, packed[0]))
                return context.get_dummy_value() if result is types.void else value

            return result(types.StarArgTuple.from_types(argument_types)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _pointer(typing: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to the element type of the array `like`."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, like), generate


def _element(typing: Any, array: Any, offset: Any) -> Any:
    """A pointer into a contiguous array. It does not keep the array alive."""
    result = types.CPointer(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])

    return result(array, types.int64), generate


pointer: Any = intrinsic(_pointer)
at: Any = intrinsic(_element)


def _at(builder: Any, base: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(base, [offset]), vector.as_pointer())


def _index(builder: Any, *terms: tuple[Any, int]) -> Any:
    total = _INT64(0)
    for value, factor in terms:
        total = builder.add(total, builder.mul(value, _INT64(factor)))
    return total


def _load_wide(builder: Any, base: Any, offset: Any) -> Any:
    vector = ir.VectorType(base.type.pointee, LANES)
    loaded = builder.load(_at(builder, base, offset, vector), align=1)
    return loaded if vector == _WIDE else builder.fpext(loaded, _WIDE)


def _register(base: Any) -> Any:
    """The vector of the values that `base` points to."""
    element = base.type.pointee
    return ir.VectorType(element, LANES if element == ir.DoubleType() else 2 * LANES)


def _splat(builder: Any, value: Any, vector: Any = _WIDE) -> Any:
    first = builder.insert_element(vector(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector.count)(None))


def _accumulators(builder: Any, count: int, vector: Any = _WIDE) -> list[Any]:
    return [cgutils.alloca_once_value(builder, vector(None)) for _ in range(count)]


def _fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c."""
    bits = 64 if a.type.element == ir.DoubleType() else 32
    signature = ir.FunctionType(a.type, [a.type] * 3)
    name = f"llvm.fmuladd.v{a.type.count}f{bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [a, b, c])


def _multiply_add(builder: Any, a: Any, b: Any, slot: Any) -> None:
    builder.store(_fused(builder, a, b, builder.load(slot)), slot)


def _total(builder: Any, vector: Any) -> Any:
    return builder.extract_element(_totals(builder, [vector]), _INT32(0))


def _prefetch(builder: Any, address: Any) -> None:
    """Start loading one cache line into L2. Any address is safe."""
    byte = ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [byte, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, byte), _INT32(0), _INT32(2), _INT32(1)])


prefetch = _instruction(types.void)(_prefetch)


def _rows_at(builder: Any, addresses: Any, skip: Any, count: int) -> list[Any]:
    """Pointers `skip` bytes after the addresses. `skip` is typed as such a pointer."""
    starts = (builder.load(builder.gep(addresses, [_INT64(k)])) for k in range(count))
    offset = builder.ptrtoint(skip, _INT64)
    return [builder.inttoptr(builder.add(start, offset), skip.type) for start in starts]


def _sweep(builder: Any, addresses: Any, skip: Any, steps: Any) -> Iterator[tuple[Any, ...]]:
    """Emit a loop along STREAMS rows that fetches the next STREAMS meanwhile. It gives the half of
    a step, its offset and each row's vector."""
    rows = _rows_at(builder, addresses, skip, 2 * STREAMS)
    with cgutils.for_range(builder, steps) as loop:
        for half in range(2):
            offset = _index(builder, (loop.index, UNROLL), (_INT64(half), LANES))
            line_starts = half == 0 or (LANES == 8 and skip.type.pointee == ir.DoubleType())
            for row in rows[STREAMS:] if line_starts else ():
                _prefetch(builder, builder.ptrtoint(builder.gep(row, [offset]), _INT64))
            yield half, offset, [_load_wide(builder, row, offset) for row in rows[:STREAMS]]


def _row_sums(operands: Callable[..., tuple[Any, Any]]) -> Any:
    """Add to `out` a sum of products along each of STREAMS rows, over `steps` × UNROLL values."""

    def row_sums(builder: Any, addresses: Any, skip: Any, steps: Any, out: Any, *rest: Any) -> None:
        slots = [_accumulators(builder, STREAMS) for _ in range(2)]
        for half, offset, values in _sweep(builder, addresses, skip, steps):
            for x, slot in zip(values, slots[half], strict=True):
                _multiply_add(builder, *operands(builder, x, offset, *rest), slot)
        sums = [builder.fadd(*map(builder.load, pair)) for pair in zip(*slots, strict=True)]
        totals = _totals(builder, sums)
        place = _at(builder, out, _INT64(0), totals.type)
        builder.store(builder.fadd(builder.load(place, align=1), totals), place, align=1)

    return _instruction(types.void)(row_sums)


def _gap(builder: Any, x: Any, offset: Any, point: Any, *scale: Any) -> tuple[Any, Any]:
    gap = builder.fsub(x, _load_wide(builder, point, offset))
    gap = builder.fmul(gap, _splat(builder, scale[0])) if scale else gap
    return gap, gap


sum_squares = _row_sums(lambda builder, x, offset: (x, x))
sum_gaps = _row_sums(_gap)
sum_products = _row_sums(lambda builder, x, offset, other: (x, _load_wide(builder, other, offset)))


@_instruction(types.void)
def add_weighted(
    builder: Any, addresses: Any, skip: Any, steps: Any, weights: Any, total: Any
) -> None:
    """Add STREAMS rows, each times its weight, to `steps` × UNROLL values of `total`."""
    factors = [
        _splat(builder, builder.load(builder.gep(weights, [_INT64(k)]))) for k in range(STREAMS)
    ]
    for _, offset, values in _sweep(builder, addresses, skip, steps):
        place = _at(builder, total, offset, _WIDE)
        sums = builder.load(place, align=1)
        for weight, x in zip(factors, values, strict=True):
            sums = builder.fadd(sums, builder.fmul(weight, x))
        builder.store(sums, place, align=1)


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """Each vector's sum, as one vector. All are added in the same order, two vectors at a time."""
    sums = len(vectors)
    lanes = vectors[0].type.count
    while lanes > 1:
        joined = []
        for a, b in zip(vectors[::2], vectors[1::2] or vectors, strict=True):
            every = range(a.type.count * min(len(vectors), 2))
            halves = ([k for k in every if k % lanes * 2 // lanes == side] for side in (0, 1))
            masks = (ir.VectorType(_INT32, len(half))(half) for half in halves)
            joined.append(builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in masks)))
        vectors, lanes = joined, lanes // 2
    assert vectors[0].type.count == sums
    return vectors[0]


def _pair_tile(difference: bool) -> Any:
    """Add to a tile of `out` the products, or squared differences, of rows of `a` and `b`. Each
    step also prefetches from two addresses, which move on by `pace` bytes."""

    def pair_tile(
        builder: Any, a: Any, b: Any, stride: Any, steps: Any, out: Any, gap: Any, *fetch: Any
    ) -> None:
        vector = _register(a)
        *streams, pace = fetch
        slots = [_accumulators(builder, TILE_COLUMNS, vector) for _ in range(TILE_ROWS)]
        places = [builder.gep(out, [_index(builder, (gap, i))]) for i in range(TILE_ROWS)]
        for place in places:
            _prefetch(builder, builder.ptrtoint(place, _INT64))
        with cgutils.for_range(builder, steps) as loop:

            def load(base: Any, row: int) -> Any:
                offset = _index(builder, (stride, row), (loop.index, vector.count))
                return builder.load(_at(builder, base, offset, vector), align=1)

            for stream in streams:
                _prefetch(builder, builder.add(stream, builder.mul(loop.index, pace)))
            right = [load(b, j) for j in range(TILE_COLUMNS)]
            for i, row in enumerate(slots):
                left = load(a, i)
                for other, slot in zip(right, row, strict=True):
                    x, y = (builder.fsub(left, other),) * 2 if difference else (left, other)
                    _multiply_add(builder, x, y, slot)
        wide = ir.VectorType(ir.DoubleType(), TILE_COLUMNS)
        for start, row in zip(places, slots, strict=True):
            totals = _totals(builder, list(map(builder.load, row)))
            totals = totals if totals.type == wide else builder.fpext(totals, wide)
            place = builder.bitcast(start, wide.as_pointer())
            builder.store(builder.fadd(builder.load(place, align=1), totals), place, align=1)

    return _instruction(types.void)(pair_tile)


@_instruction(types.float64)
def distance(builder: Any, a: Any, b: Any, steps: Any) -> Any:
    """One entry of a float64 `distance_tile`."""
    (slot,) = _accumulators(builder, 1)
    with cgutils.for_range(builder, steps) as loop:
        offset = _index(builder, (loop.index, LANES))
        gap = builder.fsub(_load_wide(builder, a, offset), _load_wide(builder, b, offset))
        _multiply_add(builder, gap, gap, slot)
    return _total(builder, builder.load(slot))


distance_tile = _pair_tile(difference=True)
product_tile = _pair_tile(difference=False)


@_instruction(types.void)
def add_gathered(
    builder: Any,
    target: Any,
    target_offsets: Any,
    source: Any,
    source_offsets: Any,
    starts: Any,
    factors: Any,
    pace: Any,
    count: Any,
) -> None:
    """Add to GATHERED vectors of `target` a weighted sum of `count` sets of vectors of `source`.

    The offsets say where a set's vectors lie. Each set's start and its factor are every `pace`th
    entry of `starts` and `factors`.
    """
    vector = _register(target)
    slots = _accumulators(builder, GATHERED, vector)

    def shifted(base: Any, offsets: Any) -> list[Any]:
        places = (builder.gep(offsets, [_INT64(j)]) for j in range(GATHERED))
        return [builder.gep(base, [builder.load(place)]) for place in places]

    sources = shifted(source, source_offsets)
    with cgutils.for_range(builder, count) as loop:
        entry = [builder.mul(loop.index, pace)]
        start = builder.load(builder.gep(starts, entry))
        factor = _splat(builder, builder.load(builder.gep(factors, entry)), vector)
        for base, slot in zip(sources, slots, strict=True):
            x = builder.load(_at(builder, base, start, vector), align=1)
            _multiply_add(builder, factor, x, slot)
    for base, slot in zip(shifted(target, target_offsets), slots, strict=True):
        place = builder.bitcast(base, vector.as_pointer())
        total = builder.fadd(builder.load(place, align=1), builder.load(slot))
        builder.store(total, place, align=1)


@_instruction(types.void)
def pack(builder: Any, source: Any, target: Any, steps: Any, *shift: Any) -> None:
    """Copy `steps` vectors of the target's type. With (centre, scale), a float64 target gets
    (source - centre) × scale."""
    vector = _register(target)
    with cgutils.for_range(builder, steps) as loop:
        offset = _index(builder, (loop.index, vector.count))
        if vector == _WIDE:
            x = _load_wide(builder, source, offset)
            x = _gap(builder, x, offset, *shift)[0] if shift else x
        else:
            x = builder.load(_at(builder, source, offset, vector), align=1)
        builder.store(x, _at(builder, target, offset, vector), align=1)


def _add_moments(typing: Any, *argument_types: Any) -> Any:
    """Add `width` values of MOMENT_ROWS rows, less `centre`, to `sums`, and their squares to
    `squares`. The rows start `skip` bytes after their addresses; it is typed as their pointer."""
    element = argument_types[1].dtype

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        addresses, skip, width, *totals = cgutils.unpack_tuple(builder, packed[0])
        rows = _rows_at(builder, addresses, skip, MOMENT_ROWS)
        convert = builder.fpext
        if isinstance(element, types.Integer):
            convert = builder.sitofp if element.signed else builder.uitofp

        def columns(first: Any, lanes: int) -> None:
            wide, narrow = (ir.VectorType(t, lanes) for t in (ir.DoubleType(), skip.type.pointee))
            places = [_at(builder, base, first, wide) for base in totals]
            centre, sums, squares = (builder.load(place, align=1) for place in places)
            for row in rows:
                x = builder.load(_at(builder, row, first, narrow), align=1)
                gap = builder.fsub(x if narrow == wide else convert(x, wide), centre)
                sums = builder.fadd(sums, gap)
                squares = builder.fadd(squares, builder.fmul(gap, gap))
            builder.store(sums, places[1], align=1)
            builder.store(squares, places[2], align=1)

        whole = builder.and_(width, _INT64(-LANES))
        for lo, hi, lanes in ((_INT64(0), whole, LANES), (whole, width, 1)):
            with cgutils.for_range_slice(builder, lo, hi, _INT64(lanes)) as (first, _):
                columns(first, lanes)
        return context.get_dummy_value()

    return types.void(types.StarArgTuple.from_types(argument_types)), generate


add_moments: Any = intrinsic(_add_moments)

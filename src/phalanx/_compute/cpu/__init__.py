"""The host back end: numba kernels on a thread pool."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from phalanx._compute import threads
from phalanx._compute.base import Backend, Mixing, Sums, Window
from phalanx._compute.cpu import linear, ranks
from phalanx._compute.cpu.simd import LANES, TILE_COLUMNS, TILE_ROWS
from phalanx._compute.networks import MAX_NETWORK, loading, program
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT64, Array, DType, Floats, Indices

T = TypeVar("T")
R = TypeVar("R")
_LIKE = {np.dtype(code): np.empty(0, code) for code in ("f4", "f8", "i1", "u1", "i2", "u2", "i4")}
_NO_GROUPS = np.empty(0, np.int64)
_NOTHING = _LIKE[FLOAT64]


class Rows(NamedTuple):
    """A block as the address of each row. `owner` keeps that memory alive."""

    addresses: Indices
    like: Any
    width: int
    owner: object


def _readable(array: Any, dtype: DType) -> Any:
    """`array` if kernels can read its rows in place, and otherwise a copy."""
    if array.dtype == dtype and array.strides[-1] == dtype.itemsize and array.flags.aligned:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, order="C")


def _rows(array: Any, dtype: DType) -> Rows:
    array = _readable(array, dtype)
    first, stride = array.ctypes.data, array.strides[0]
    addresses = (
        np.arange(first, first + len(array) * stride, stride, dtype=np.int64)
        if stride
        else np.full(len(array), first, np.int64)
    )
    return Rows(addresses, _LIKE[dtype], array.shape[1], array)


def _vector(value: Array) -> Floats:
    """One kind of array for every vector argument, so that each kernel compiles once."""
    vector = np.ascontiguousarray(value, FLOAT64)
    return vector if vector.flags.writeable else vector.copy()


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


class CpuBackend(Backend):
    xp = np
    device = None
    wide = FLOAT64
    block_values = 1 << 19
    tile_values = 1 << 21

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return threads.parallel_map(function, items)

    def asarray(self, value: Array, dtype: DType | None = None) -> Array:
        return arrays.cast(arrays.to_host(value), dtype or FLOAT64)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def wrap(self, array: Array) -> Rows:
        if type(array) is not np.ndarray:
            array = arrays.to_host(array)
        return _rows(array, arrays.working_dtype(arrays.dtype_of(array)))

    def gather(self, rows: Sequence[Sequence[Array]], dtype: DType) -> Rows:
        width = sum(len(piece) for piece in rows[0])
        if len(rows[0]) == 1:
            owners = [_readable(arrays.to_host(row[0]), dtype) for row in rows]
            addresses = np.array([owner.ctypes.data for owner in owners], np.int64)
            return Rows(addresses, _LIKE[dtype], width, owners)
        packed = np.empty((len(rows), width), dtype)
        with np.errstate(invalid="ignore"):
            for row, into in zip(rows, packed, strict=True):
                np.concatenate([arrays.to_host(piece) for piece in row], out=into, casting="unsafe")
        return self.wrap(packed)

    def take(self, block: Rows, rows: Indices) -> Rows:
        return Rows(block.addresses[rows], block.like, block.width, block.owner)

    def replace(self, block: Rows, rows: Indices, others: Rows) -> Rows:
        if others.like is not block.like:
            block, others = (self.wrap(self.dense(part, FLOAT64)) for part in (block, others))
        addresses = block.addresses.copy()
        addresses[rows] = others.addresses
        return Rows(addresses, block.like, block.width, (block.owner, others.owner))

    def dense(self, block: Rows, dtype: DType, offset: Array | None = None) -> Array:
        out = np.empty((len(block.addresses), block.width), dtype)
        shift = _NOTHING if offset is None else _vector(offset)
        linear.copy_rows(block.addresses, block.like, shift, out)
        return out

    def mix(self, block: Rows, mixing: Mixing) -> Array:
        outputs, each = mixing.rows.shape
        if outputs < TILE_ROWS or each <= max(4, mixing.inputs // 4):
            out = np.empty((outputs, block.width))
            parts = mixing.rows, mixing.weights, mixing.divisors
            linear.mix_sparse(block.addresses, block.like, *parts, out)
            return out
        whole = np.arange(_round_up(outputs, TILE_ROWS)) % outputs
        out = np.empty((len(whole), _round_up(block.width, TILE_COLUMNS * LANES) + LANES))
        tiled = mixing.matrix[whole], mixing.divisors[whole]
        linear.mix_dense(block.addresses, block.like, *tiled, block.width, out)
        return out[:outputs, : block.width]

    def window_mean(self, block: Rows, window: Window, kept: Floats | None = None) -> Array:
        n, ordered = len(block.addresses), block
        if n > MAX_NETWORK:
            ordered = self.wrap(np.sort(self.dense(block, block.like.dtype), axis=0))
            steps = loading(n)
        else:
            steps = program(n, None if window.nearest else window[:2])
        out = np.empty(block.width)
        tally = _NOTHING if kept is None else kept
        ranks.window_mean(
            block.addresses, block.like, ordered.addresses, steps, *window, tally, out
        )
        return out

    def narrowed(self, values: Array, dtype: DType) -> tuple[Array, bool]:
        if dtype not in _LIKE:
            return super().narrowed(values, dtype)
        out = np.empty(len(values), dtype)
        return out, linear.narrow(_vector(values), out)

    def exact(self, value: Array) -> Array:
        return self.asarray(value)

    def new_sums(self, groups: int, width: int) -> Sums:
        return Sums(np.zeros(groups, np.int64), *np.zeros((3, groups, width)))

    def add_moments(self, array: Array, groups: Indices | None, sums: Sums) -> None:
        block = array
        if not isinstance(array, Rows):
            array = arrays.to_host(array)
            block = _rows(array, array.dtype) if array.dtype in _LIKE else self.wrap(array)
        linear.add_moments(
            block.addresses, block.like, _NO_GROUPS if groups is None else groups, *sums
        )

    def add_squares(self, block: Rows, point: Array | None, scale: float, out: Floats) -> None:
        if point is None and scale == 1:
            linear.add_norms(block.addresses, block.like, block.width, out)
        else:
            origin = np.zeros(block.width) if point is None else _vector(point)
            linear.add_gaps(block.addresses, block.like, origin, scale, out)

    def add_dots(self, block: Rows, vector: Array, out: Floats) -> None:
        linear.add_dots(block.addresses, block.like, _vector(vector), out)

    def add_pairs(self, block: Rows, start: int, out: Floats) -> None:
        linear.add_pairs(block.addresses, block.like, block.width, _NOTHING, 1.0, start, out)

    def add_gram(self, block: Rows, centre: Array, scale: float, out: Floats) -> None:
        linear.add_pairs(block.addresses, block.like, block.width, _vector(centre), scale, 0, out)

"""The host back end: numba kernels on a thread pool."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from phalanx._compute import threads
from phalanx._compute.base import Backend, Band, Draw, Mixing, Sums, Window
from phalanx._compute.cpu import accumulating, bands, class_sums, group_sums, linear, pairs, ranks
from phalanx._compute.cpu.simd import LANES
from phalanx._compute.networks import MAX_NETWORK, loading, program
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT32, FLOAT64, Array, DType, Floats, Indices, is_bfloat16

T = TypeVar("T")
R = TypeVar("R")
_LIKE = {np.dtype(code): np.empty(0, code) for code in ("f4", "f8", "i1", "u1", "i2", "u2", "i4")}
_FEW = 4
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
    if is_bfloat16(array.dtype) and array.flags.aligned:
        out = np.empty(array.shape, FLOAT32)
        linear.widen_brain(array.ravel().view(np.uint16), out.reshape(-1).view(np.uint32))
        return out.astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, order="C")


def _rows(array: Any, dtype: DType) -> Rows:
    array = _readable(array, dtype)
    first = array.ctypes.data
    stride = array.strides[0]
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


def _shared(mixing: Mixing) -> Any:
    """The plan for means of groups that overlap; None for any other mixing."""
    if "shared" not in mixing.plans:
        overlaps = min(mixing.rows.shape) >= _FEW and mixing.rows.size > 2 * mixing.inputs
        plain = overlaps and group_sums.is_mask(mixing.matrix)
        mixing.plans["shared"] = group_sums.plan(mixing.matrix) if plain else None
    return mixing.plans["shared"]


class CpuBackend(Backend):
    """The primitives on the host, where a block is `Rows` that kernels read in place."""

    xp = np
    device = None
    wide = FLOAT64
    block_values = 1 << 19
    tile_values = 1 << 21
    rough_error = pairs.ROUGH_ERROR

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return threads.parallel_map(function, items)

    def asarray(self, value: Array, dtype: DType | None = None) -> Array:
        if type(value) is np.ndarray and value.dtype == (dtype or FLOAT64):
            return value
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

    def columns(self, block: Rows, chosen: Indices) -> Array:
        return linear.copy_columns(block.addresses, block.like, chosen)

    def mix(self, block: Rows, mixing: Mixing) -> Array:
        outputs = len(mixing.rows)
        if (plan := _shared(mixing)) is None:
            out = np.empty((outputs, block.width))
            linear.mix_sparse(*block[:2], mixing.rows, mixing.weights, mixing.divisors, out)
            return out
        out = np.empty(
            (outputs, -(-block.width // group_sums.COLUMNS) * group_sums.COLUMNS + LANES)
        )
        group_sums.means(*block[:3], plan, mixing.divisors, out)
        return out[:, : block.width]

    def mix_into(self, block: Rows, mixing: Mixing, out: Array) -> None:
        if len(out) > 1 and not (out.dtype == FLOAT32 and out.flags.c_contiguous):
            return super().mix_into(block, mixing, out)
        linear.mix_sparse(*block[:2], mixing.rows, mixing.weights, mixing.divisors, out)
        return None

    def window_mean(self, block: Rows, window: Window, kept: Floats | None = None) -> Array:
        self.checked_window_mean(block, window, out := np.empty(block.width), kept)
        return out

    def mixed_window_mean(
        self, block: Rows, mixing: Mixing, window: Window, kept: Floats | None = None
    ) -> Array:
        if not self.ranks_as_it_mixes(mixing):
            return super().mixed_window_mean(block, mixing, window, kept)
        out = np.empty(block.width)
        steps = program(len(mixing.rows), None if window.nearest else window[:2])
        kept = _NOTHING if kept is None else kept
        groups = _shared(mixing), mixing.divisors
        group_sums.window_of_means(*block[:2], *groups, steps, tuple(window), kept, out)
        return out

    def ranks_as_it_mixes(self, mixing: Mixing) -> bool:
        return len(mixing.rows) <= MAX_NETWORK and _shared(mixing) is not None

    def checked_window_mean(
        self, block: Rows, window: Window, out: Array, kept: Floats | None = None
    ) -> bool:
        kept = _NOTHING if kept is None else kept
        sorting = self._sorting(block, None if window.nearest else window[:2])
        finite: bool = ranks.window_mean(
            *block[:2], sorting[0].addresses, sorting[1], *window, kept, out
        )
        return finite

    def _sorting(self, block: Rows, cuts: tuple[int, ...] | None) -> tuple[Rows, Indices]:
        """The rows for the network to read, and its program."""
        if (n := len(block.addresses)) > MAX_NETWORK:
            return self.wrap(np.sort(self.dense(block, block.like.dtype), 0)), loading(n)
        return block, program(n, cuts)

    def band_mean(self, block: Rows, band: Band, kept: Floats | None = None) -> Array:
        ordered, steps = self._sorting(block, None)
        out = np.empty(block.width)
        search = bands.searches(band)
        kept = _NOTHING if kept is None else kept
        bands.band_mean(*block[:2], ordered.addresses, steps, tuple(band), search, kept, out)
        return out

    def narrow_into(self, values: Array, out: Array) -> bool:
        if is_bfloat16(out.dtype) and self.narrow_into(values, wide := np.empty(len(out), FLOAT32)):
            return bool(linear.narrow_brain(wide.view(np.uint32), out.view(np.uint16)))
        if out.dtype not in _LIKE:
            return super().narrow_into(values, out)
        finite: bool = linear.narrow(_vector(values), out)
        return finite

    def exact(self, value: Array) -> Array:
        return self.asarray(value)

    def new_sums(self, groups: int, width: int) -> Sums:
        return Sums(np.zeros(groups, np.int64), *np.zeros((3, groups, width)))

    def add_moments(self, array: Array, groups: Indices | None, sums: Sums) -> None:
        block = array if isinstance(array, Rows) else self._as_it_is(array)
        linear.add_moments(
            block.addresses, block.like, _NO_GROUPS if groups is None else groups, *sums
        )

    def _as_it_is(self, array: Array) -> Rows:
        array = arrays.to_host(array)
        return _rows(array, array.dtype) if array.dtype in _LIKE else self.wrap(array)

    def power_sums(self, array: Array, rows: Indices | None, shift: Floats, highest: int) -> Floats:
        block = self._as_it_is(array)
        addresses = block.addresses if rows is None else block.addresses[rows]
        parts = np.array_split(
            addresses, min(max(len(addresses) * block.width >> 20, 1), len(addresses), 8)
        )
        partial_sums = self.map(
            lambda part: accumulating.power_sums(part, block.like, shift, highest), parts
        )
        return np.asarray(sum(partial_sums[1:], partial_sums[0])[:highest])

    def add_class_sums(
        self, array: Array, labels: Array, shift: Floats, sums: Floats, squares: Floats
    ) -> None:
        """Share the columns among threads, in strips whose sums fit the registers."""
        block = self._as_it_is(array)
        n = len(block.addresses)
        labels = np.ascontiguousarray(labels)
        width = class_sums.strip_width(block.like)
        height = math.ceil(n / math.ceil(n / class_sums.HEIGHT))
        tiles = [(top, min(top + height, n)) for top in range(0, n, height)]
        orders = self.map(lambda rows: class_sums.by_class(labels, *rows, sums.shape[1]), tiles)

        def strip(first: int) -> None:
            tile = linear.scratch(height * width, block.like).reshape(height, width)
            for (top, bottom), order in zip(tiles, orders, strict=True):
                rows = block.addresses[top:bottom]
                class_sums.add_tile(rows, order, first, tile, shift, sums, squares)

        self.map(strip, range(0, block.width, width))

    def random_rows(self, kind: Draw, seeds: Sequence[int], width: int) -> Array:
        """Draw one row for each seed.

        Whole rows need no inverse of the distribution, and are drawn faster without.
        """
        rows = np.empty((len(seeds), width), np.float32)
        for seed, row in zip(seeds, rows, strict=True):
            getattr(np.random.Generator(np.random.PCG64(seed)), kind)(dtype=np.float32, out=row)
        return self.asarray(rows)

    def moments_into(self, block: Rows, mean: Array, variance: Array) -> None:
        linear.moments(block.addresses, block.like, mean, variance)

    def add_squares(self, block: Rows, point: Array | None, scale: float, out: Floats) -> None:
        if point is None and scale == 1:
            linear.add_row_sums(*block[:3], _NOTHING, 1.0, linear.SQUARES, out)
        else:
            origin = np.zeros(block.width) if point is None else _vector(point)
            linear.add_row_sums(*block[:3], origin, scale, linear.GAPS, out)

    def add_dots(self, block: Rows, vector: Array, out: Floats) -> None:
        linear.add_row_sums(*block[:3], _vector(vector), 1.0, linear.PRODUCTS, out)

    def add_pairs(self, block: Rows, start: int, out: Floats, rough: bool = False) -> None:
        precision = block.like if rough else _NOTHING
        pairs.add_pairs(*block[:3], _NOTHING, 1.0, start, precision, out)

    def add_listed_pairs(self, block: Rows, listed: Indices, out: Floats) -> None:
        pairs.add_listed(*block[:3], listed, out)

    def mirrored(self, matrix: Floats) -> Floats:
        pairs.mirror(matrix)
        return matrix

    def add_gram(self, block: Rows, centre: Array, scale: float, out: Floats) -> None:
        pairs.add_pairs(*block[:3], _vector(centre), scale, 0, _NOTHING, out)

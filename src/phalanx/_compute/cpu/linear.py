"""Kernels for norms, products and mixtures of rows. All sums are in float64.

A kernel takes `rows`, the address of each row's first value, and `like`, an empty array of their
type. Rows that live apart, such as one leaf of many state dicts, are thus read in place.
"""

from typing import Any

import numpy as np

from phalanx._compute.cpu import simd
from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.simd import STREAMS, UNROLL, at, pointer
from phalanx._core.arrays import Floats, Indices

_L1_VALUES = 2048
SQUARES, GAPS, PRODUCTS = range(3)


@kernel
def scratch(size: int, like: Any) -> Any:
    """Zeros that start on a cache line."""
    spare = np.zeros(size + 64, like.dtype)
    first = (-np.int64(spare.ctypes.data) % 64) // spare.itemsize
    return spare[first : first + size]


@kernel
def _looped(rows: Indices, run: int) -> Indices:
    """Whole sets of streams, the last row filling them up, and then the first set's next `run`
    bytes: so each set can fetch the one that follows."""
    padded = -(-len(rows) // STREAMS) * STREAMS
    looped = np.empty(padded + STREAMS, np.int64)
    for i in range(len(looped)):
        looped[i] = rows[min(i, len(rows) - 1)] if i < padded else looped[i - padded] + run
    return looped


@kernel
def add_row_sums(
    rows: Indices, like: Any, width: int, vector: Floats, scale: float, kind: int, out: Floats
) -> None:
    """Each row's SQUARES, its squared GAPS from `vector` times scale², or its PRODUCTS with it."""
    looped = _looped(rows, _L1_VALUES * like.itemsize)
    sums = np.zeros(len(looped))
    whole = width - width % UNROLL
    for lo in range(0, whole, _L1_VALUES):
        steps = min(_L1_VALUES, whole - lo) // UNROLL
        skip = pointer(lo * like.itemsize, like)
        for i in range(0, len(rows), STREAMS):
            streams = at(looped, i)
            into = at(sums, i)
            other = at(vector, lo)
            if kind == SQUARES:
                simd.sum_squares(streams, skip, steps, into)
            elif kind == PRODUCTS:
                simd.sum_products(streams, skip, steps, into, other)
            elif scale == 1:
                simd.sum_gaps(streams, skip, steps, into, other)
            else:
                simd.sum_gaps(streams, skip, steps, into, other, scale)
    for i in range(len(rows)):
        x, total = pointer(looped[i], like), sums[i]
        for j in range(whole, width):
            value = (x[j] - vector[j]) * scale if kind == GAPS else np.float64(x[j])
            total += value * (vector[j] if kind == PRODUCTS else value)
        out[i] += total


@kernel
def copy_rows(rows: Indices, like: Any, offset: Floats, out: Any) -> None:
    width, shift = out.shape[1], at(offset, 0)
    for i in range(len(rows)):
        x = pointer(rows[i], like)
        into = at(out, i * width)
        if len(offset):
            for j in range(width):
                into[j] = x[j] + shift[j]
        else:
            for j in range(width):
                into[j] = x[j]


@kernel
def copy_columns(rows: Indices, like: Any, chosen: Indices) -> Floats:
    out = np.empty((len(rows), len(chosen)))
    for i in range(len(rows)):
        x = pointer(rows[i], like)
        for j, column in enumerate(chosen):
            out[i, j] = x[column]
    return out


@kernel
def narrow(values: Floats, out: Any) -> bool:
    """Copy, and say whether the copy is finite."""
    faults = 0
    for j in range(len(values)):
        out[j] = values[j]
        faults += not abs(out[j]) < np.inf
    return faults == 0


@kernel
def widen_brain(halves: Any, words: Any) -> None:
    """From the bits of bfloat16 to those of float32. NumPy converts one value at a time."""
    for j in range(len(halves)):
        words[j] = np.uint32(halves[j]) << np.uint32(16)


@kernel
def narrow_brain(words: Any, halves: Any) -> bool:
    """The way back for finite values, rounding to even. Says whether the copy is finite."""
    faults = 0
    for j in range(len(words)):
        halves[j] = (words[j] + np.uint32(0x7FFF) + ((words[j] >> np.uint32(16)) & 1)) >> 16
        faults += (halves[j] & 0x7F80) == 0x7F80
    return faults == 0


@kernel
def mix_sparse(
    rows: Indices, like: Any, chosen: Indices, weights: Floats, divisors: Floats, out: Any
) -> None:
    """Mixtures of few rows, or few mixtures: each is one streaming read."""
    width, count = out.shape[1], chosen.shape[1]
    buffer = scratch(min(width, _L1_VALUES), weights)
    total = at(buffer, 0)
    streamed = count - count % STREAMS
    looped = np.empty(count + 2 * STREAMS, np.int64)
    for lo in range(0, width, _L1_VALUES):
        used = min(_L1_VALUES, width - lo)
        skip = lo * like.itemsize
        for i in range(len(chosen)):
            for k in range(len(looped) if lo == 0 or len(chosen) > 1 else 0):
                looped[k] = rows[chosen[i, k % count]] + (k >= count) * _L1_VALUES * like.itemsize
            for j in range(used):
                total[j] = 0.0
            for k in range(0, streamed, STREAMS):
                factors = at(weights, i * count + k)
                simd.add_weighted(
                    at(looped, k), pointer(skip, like), used // UNROLL, factors, total
                )
            for k in range(count):
                first = used - used % UNROLL if k < streamed else 0
                x = pointer(looped[k] + skip + first * like.itemsize, like)
                weight = weights[i, k]
                rest = at(buffer, first)
                for j in range(used - first):
                    rest[j] += weight * x[j]
            into = at(out, i * width + lo)
            divisor = divisors[i]
            for j in range(used):
                into[j] = total[j] / divisor
    keep_alive(buffer)


@kernel
def add_moments(
    rows: Indices,
    like: Any,
    groups: Indices,
    counts: Indices,
    shift: Floats,
    first: Floats,
    second: Floats,
) -> None:
    """See `Backend.add_moments`. Empty `groups` put every row in group 0."""
    n = len(rows)
    width = shift.shape[1]
    grouped = len(groups) > 0
    for i in range(n):
        group = groups[i] if grouped else 0
        if group >= 0:
            if counts[group] == 0:
                x = pointer(rows[i], like)
                centre = at(shift, group * width)
                for j in range(width):
                    centre[j] = x[j] if abs(np.float64(x[j])) < np.inf else 0.0
            counts[group] += 1
    for lo in range(0, width, _L1_VALUES // 2):
        used = min(_L1_VALUES // 2, width - lo)
        skip = lo * like.itemsize
        i = 0
        while i < n:
            start = lo + (groups[i] * width if grouped else 0)
            centre = at(shift, start)
            sums = at(first, start)
            squares = at(second, start)
            if not grouped and i + simd.MOMENT_ROWS <= n:
                simd.add_moments(at(rows, i), pointer(skip, like), used, centre, sums, squares)
                i += simd.MOMENT_ROWS
                continue
            if not grouped or groups[i] >= 0:
                x = pointer(rows[i] + skip, like)
                for j in range(used):
                    gap = x[j] - centre[j]
                    sums[j] += gap
                    squares[j] += gap * gap
            i += 1


@kernel
def moments(rows: Indices, like: Any, mean: Floats, variance: Floats) -> None:
    """`add_moments` in strips whose sums never leave the cache."""
    for lo in range(0, len(mean), _L1_VALUES // 2):
        used = min(_L1_VALUES // 2, len(mean) - lo)
        counts = np.zeros(1, np.int64)
        shift = np.zeros((1, used))
        first = np.zeros((1, used))
        second = np.zeros((1, used))
        add_moments(rows + lo * like.itemsize, like, counts[:0], counts, shift, first, second)
        centre = at(mean, lo)
        spread = at(variance, lo)
        for j in range(used):
            step = first[0, j] / len(rows)
            left = second[0, j] / len(rows) - step * step
            centre[j] = shift[0, j] + step
            spread[j] = 0.0 if left < 0 else left

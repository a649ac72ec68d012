"""Kernels for norms, distances, products and mixtures of rows. All sums are in float64.

A kernel takes `rows`, the address of each row's first value, and `like`, an empty array of their
type. Rows that live apart, such as one leaf of many state dicts, are thus read in place.
"""

from typing import Any

import numpy as np

from phalanx._compute.cpu import simd
from phalanx._compute.cpu.jit import kernel
from phalanx._compute.cpu.simd import LANES, TILE_COLUMNS, TILE_ROWS, at, pointer
from phalanx._core.arrays import Floats, Indices

_UNROLL = 4 * LANES
_L2_VALUES = 1 << 15
_L1_VALUES = 2048


@kernel
def scratch(size: int, like: Any) -> Any:
    """Zeros that start on a cache line."""
    spare = np.zeros(size + 64, like.dtype)
    first = (-np.int64(spare.ctypes.data) % 64) // spare.itemsize
    return spare[first : first + size]


@kernel
def add_norms(rows: Indices, like: Any, width: int, out: Floats) -> None:
    for i in range(len(rows)):
        x = pointer(rows[i], like)
        total = simd.sum_squares(width // _UNROLL, x)
        for j in range(width - width % _UNROLL, width):
            total += np.float64(x[j]) * np.float64(x[j])
        out[i] += total


@kernel
def add_gaps(rows: Indices, like: Any, point: Floats, scale: float, out: Floats) -> None:
    width = len(point)
    for i in range(len(rows)):
        x = pointer(rows[i], like)
        total = simd.sum_gaps(width // _UNROLL, x, at(point, 0), scale)
        for j in range(width - width % _UNROLL, width):
            gap = (x[j] - point[j]) * scale
            total += gap * gap
        out[i] += total


@kernel
def add_dots(rows: Indices, like: Any, vector: Floats, out: Floats) -> None:
    width = len(vector)
    for i in range(len(rows)):
        x = pointer(rows[i], like)
        total = simd.sum_products(width // _UNROLL, x, at(vector, 0))
        for j in range(width - width % _UNROLL, width):
            total += x[j] * vector[j]
        out[i] += total


@kernel
def add_pairs(
    rows: Indices, like: Any, width: int, centre: Floats, scale: float, start: int, out: Floats
) -> None:
    """Squared distances if `centre` is empty, and otherwise the Gram matrix around it.

    Every pair is summed in the same order, so copies of a row tie exactly.
    """
    n, gram = len(rows), len(centre) > 0
    padded = -(-len(out) // TILE_ROWS) * TILE_ROWS
    columns = min(max(_L2_VALUES // padded // 64 * 64, 128), 512, -(-width // LANES) * LANES)
    stride = columns + LANES  # Not a power of two, or the rows would share cache sets.
    tile = scratch(padded * stride, out)
    sums = np.zeros(padded * padded)
    tiles = max(1, (padded - start) // TILE_ROWS * (padded + start) // TILE_COLUMNS // 2)
    lines = -(-columns * like.itemsize // 64)
    burst = n * lines // tiles + 1
    for lo in range(0, width, columns):
        used = min(columns, width - lo)
        steps = -(-used // LANES)
        middle, whole = at(centre, lo), used // LANES
        for i in range(n):
            x, into = pointer(rows[i] + lo * like.itemsize, like), at(tile, i * stride)
            if gram:
                simd.widen(x, into, whole, middle, scale)
            else:
                simd.widen(x, into, whole)
            for j in range(whole * LANES, steps * LANES):
                into[j] = 0.0 if j >= used else (x[j] - middle[j]) * scale if gram else x[j]
        if gram:
            origin = at(tile, n * stride)
            for j in range(used):
                origin[j] = -middle[j] * scale
            for j in range(used, steps * LANES):
                origin[j] = 0.0
        row, line = 0, 0
        for i in range(start - start % TILE_ROWS, padded, TILE_ROWS):
            for j in range(0, i + TILE_ROWS, TILE_COLUMNS):
                for _ in range(burst):  # Fetch the next columns meanwhile.
                    if row < n:
                        simd.prefetch(rows[row] + (lo + columns) * like.itemsize + 64 * line)
                        row, line = (row + 1, 0) if line + 1 == lines else (row, line + 1)
                a, b = at(tile, i * stride), at(tile, j * stride)
                if gram:
                    simd.product_tile(a, b, stride, steps, at(sums, i * padded + j), padded)
                else:
                    simd.distance_tile(a, b, stride, steps, at(sums, i * padded + j), padded)
    for i in range(start, len(out)):
        for j in range(i + 1):
            out[i, j] += sums[i * padded + j]


@kernel
def copy_rows(rows: Indices, like: Any, offset: Floats, out: Any) -> None:
    width, shift = out.shape[1], at(offset, 0)
    for i in range(len(rows)):
        x, into = pointer(rows[i], like), at(out, i * width)
        if len(offset):
            for j in range(width):
                into[j] = x[j] + shift[j]
        else:
            for j in range(width):
                into[j] = x[j]


@kernel
def narrow(values: Floats, out: Any) -> bool:
    """Copy, and say whether the copy is finite."""
    faults = 0
    for j in range(len(values)):
        out[j] = values[j]
        faults += not abs(out[j]) < np.inf
    return faults == 0


@kernel
def mix_sparse(
    rows: Indices, like: Any, chosen: Indices, weights: Floats, divisors: Floats, out: Any
) -> None:
    """Mixtures of few rows, or few mixtures: each is one streaming read."""
    width, count = out.shape[1], chosen.shape[1]
    buffer = scratch(min(width, _L1_VALUES), weights)
    total = at(buffer, 0)
    for lo in range(0, width, _L1_VALUES):
        used, skip = min(_L1_VALUES, width - lo), lo * like.itemsize
        for i in range(len(chosen)):
            for j in range(used):
                total[j] = 0.0
            for k in range(0, count - 3, 4):
                a = pointer(rows[chosen[i, k]] + skip, like)
                b = pointer(rows[chosen[i, k + 1]] + skip, like)
                c = pointer(rows[chosen[i, k + 2]] + skip, like)
                d = pointer(rows[chosen[i, k + 3]] + skip, like)
                p, q, r, s = weights[i, k], weights[i, k + 1], weights[i, k + 2], weights[i, k + 3]
                for j in range(used):
                    total[j] = total[j] + p * a[j] + q * b[j] + r * c[j] + s * d[j]
            for k in range(count - count % 4, count):
                a, p = pointer(rows[chosen[i, k]] + skip, like), weights[i, k]
                for j in range(used):
                    total[j] += p * a[j]
            into, divisor = at(out, i * width + lo), divisors[i]
            for j in range(used):
                into[j] = total[j] / divisor
    buffer[0] = 0.0  # Keeps the buffer alive for as long as the pointer into it is used.


@kernel
def mix_dense(
    rows: Indices, like: Any, weights: Floats, divisors: Floats, width: int, out: Any
) -> None:
    """A matrix product in register tiles. `weights`, `divisors` and `out` hold whole tiles."""
    n, columns, stride = len(rows), TILE_COLUMNS * LANES, out.shape[1]
    tile = scratch(n * columns, weights)
    for lo in range(0, width, columns):
        for k in range(n):
            x, into = pointer(rows[k] + lo * like.itemsize, like), at(tile, k * columns)
            for ahead in range(0, columns * like.itemsize, 64):
                simd.prefetch(rows[k] + (lo + 4 * columns) * like.itemsize + ahead)
            if lo + columns <= width:
                simd.widen(x, into, TILE_COLUMNS)
            else:
                for j in range(width - lo):
                    into[j] = x[j]
        for i in range(0, len(weights), TILE_ROWS):
            target = at(out, i * stride + lo)
            simd.mix_tile(at(weights, i * n), at(tile, 0), n, at(divisors, i), target, stride)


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
    n, width, grouped = len(rows), shift.shape[1], len(groups) > 0
    for i in range(n):
        group = groups[i] if grouped else 0
        if group >= 0:
            if counts[group] == 0:
                x, centre = pointer(rows[i], like), at(shift, group * width)
                for j in range(width):
                    centre[j] = x[j] if abs(np.float64(x[j])) < np.inf else 0.0
            counts[group] += 1
    for lo in range(0, width, _L1_VALUES // 2):
        used, skip, i = min(_L1_VALUES // 2, width - lo), lo * like.itemsize, 0
        while i < n:
            start = lo + (groups[i] * width if grouped else 0)
            centre, sums, squares = at(shift, start), at(first, start), at(second, start)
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

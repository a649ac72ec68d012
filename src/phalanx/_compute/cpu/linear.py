"""Kernels for norms, products and mixtures of rows. All sums are in float64.

A kernel takes `rows`, the address of each row's first value, and `like`, an empty array of their
type. Rows that live apart, such as one leaf of many state dicts, are thus read in place.
"""

from typing import Any

import numpy as np

from phalanx._compute.cpu import simd
from phalanx._compute.cpu.jit import kernel
from phalanx._compute.cpu.simd import UNROLL, at, pointer
from phalanx._core.arrays import Floats, Indices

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
        total = simd.sum_squares(width // UNROLL, x)
        for j in range(width - width % UNROLL, width):
            total += np.float64(x[j]) * np.float64(x[j])
        out[i] += total


@kernel
def add_gaps(rows: Indices, like: Any, point: Floats, scale: float, out: Floats) -> None:
    width = len(point)
    for i in range(len(rows)):
        x = pointer(rows[i], like)
        total = simd.sum_gaps(width // UNROLL, x, at(point, 0), scale)
        for j in range(width - width % UNROLL, width):
            gap = (x[j] - point[j]) * scale
            total += gap * gap
        out[i] += total


@kernel
def add_dots(rows: Indices, like: Any, vector: Floats, out: Floats) -> None:
    width = len(vector)
    for i in range(len(rows)):
        x = pointer(rows[i], like)
        total = simd.sum_products(width // UNROLL, x, at(vector, 0))
        for j in range(width - width % UNROLL, width):
            total += x[j] * vector[j]
        out[i] += total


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

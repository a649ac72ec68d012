"""A float32 matrix product that other kernels can call, on any strides.

Each sum runs in one order, so a row's result has the same bits whatever rows come with it.
"""

from typing import Any

import numpy as np

from phalanx._compute.cpu import panels, simd
from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.panels import DOT_COLUMNS, DOT_ROWS, PANEL_ROWS, PANEL_VECTORS
from phalanx._compute.cpu.simd import LANES, at, pointer

_VECTOR = 2 * LANES
_PANEL = PANEL_VECTORS * _VECTOR
_DEPTH = 256
_PACKED = 1 << 15
"""How many values of b are at hand at once. They stay in the second cache."""
Matrix = tuple[int, int, int]
"""An address, and how many values lie between its rows and between its columns."""


@kernel
def workspace() -> Any:
    return scratch(_PACKED + PANEL_ROWS * _PANEL, np.empty(0, np.float32))


@kernel
def _pack(b: Matrix, depth: int, width: int, space: Any) -> None:
    """Into panels of _PANEL columns. What lies past the last column is never stored."""
    address, down, across = b
    for lo in range(0, width, _PANEL):
        used = min(_PANEL, width - lo)
        if across == 1 and used == _PANEL:
            for k in range(depth):
                row = pointer(address + 4 * (k * down + lo), space)
                simd.pack(row, at(space, lo * depth + k * _PANEL), PANEL_VECTORS)
            continue
        space[lo * depth : (lo + _PANEL) * depth if used % _VECTOR else 0] = 0
        squared = used - used % _VECTOR if down == 1 else 0
        for j in range(0, squared, _VECTOR):
            for k in range(0, depth - _VECTOR + 1, _VECTOR):
                square = pointer(address + 4 * ((lo + j) * across + k), space)
                panels.transpose(square, across, at(space, lo * depth + k * _PANEL + j), _PANEL)
        for j in range(used):
            column = pointer(address + 4 * (lo + j) * across, space)
            into = at(space, lo * depth + j)
            for k in range(depth - depth % _VECTOR if j < squared else 0, depth):
                into[k * _PANEL] = column[k * down]


@kernel
def _add_block(c: Matrix, beta: float, a: Matrix, m: int, n: int, depth: int, space: Any) -> None:
    """Multiply `a` by the panels packed in `space`, and add that to beta × c."""
    offsets = np.empty(PANEL_ROWS, np.int64)
    keep = np.float32(beta)
    zero = np.float32(0)
    left = pointer(a[0], space)
    tile = at(space, _PACKED)
    for top in range(0, m, PANEL_ROWS):
        rows, lo = min(PANEL_ROWS, m - top), 0
        for i in range(PANEL_ROWS):
            offsets[i] = min(top + i, m - 1) * a[1]
        while lo < n:
            width = _PANEL if lo % _PANEL == 0 and n - lo > _PANEL - _VECTOR else _VECTOR
            out = pointer(c[0] + 4 * (top * c[1] + lo), space)
            whole = rows == PANEL_ROWS and lo + width <= n
            into, gap, old = (out, c[1], keep) if whole else (tile, _PANEL, zero)
            panel = at(space, (lo - lo % _PANEL) * depth + lo % _PANEL)
            if width == _PANEL:
                panels.wide_panel(into, gap, old, left, at(offsets, 0), a[2], panel, depth)
            else:
                panels.narrow_panel(into, gap, old, left, at(offsets, 0), a[2], panel, depth)
            for i in range(0 if whole else rows):
                computed = at(space, _PACKED + i * _PANEL)
                row = pointer(c[0] + 4 * ((top + i) * c[1] + lo), space)
                for j in range(min(width, n - lo)):
                    row[j] = keep * row[j] + computed[j] if keep else computed[j]
            lo += width
    keep_alive(offsets)


@kernel
def _add_dots(c: Matrix, beta: float, a: Matrix, b: Matrix, m: int, n: int, k: int) -> None:
    """`product` for a few columns, where the rows of `a` and the columns of `b` are contiguous."""
    sums = np.empty((DOT_ROWS, DOT_COLUMNS), np.float32)
    rows, columns = np.empty(DOT_ROWS, np.int64), np.empty(DOT_COLUMNS, np.int64)
    out, left, right = pointer(c[0], sums), pointer(a[0], sums), pointer(b[0], sums)
    keep = np.float32(beta)
    for top in range(0, m, DOT_ROWS):
        for i in range(DOT_ROWS):
            rows[i] = min(top + i, m - 1) * a[1]
        for lo in range(0, n, DOT_COLUMNS):
            for j in range(DOT_COLUMNS):
                columns[j] = min(lo + j, n - 1) * b[2]
            panels.dot_products(at(sums, 0), left, at(rows, 0), right, at(columns, 0), k // _VECTOR)
            for i in range(min(DOT_ROWS, m - top)):
                for j in range(min(DOT_COLUMNS, n - lo)):
                    total = sums[i, j]
                    for rest in range(k - k % _VECTOR, k):
                        total += left[rows[i] + rest] * right[columns[j] + rest]
                    place = (top + i) * c[1] + lo + j
                    out[place] = keep * out[place] + total if keep else total


@kernel
def product(
    c: Matrix, beta: float, a: Matrix, b: Matrix, m: int, n: int, k: int, space: Any
) -> None:
    """c ← beta × c + a b, for an m × k by a k × n. The rows of c are contiguous. With beta 0, c may
    hold anything, even NaN."""
    spare = n % _VECTOR
    if a[2] == b[1] == 1 and k >= _DEPTH and 0 < spare <= _VECTOR - DOT_COLUMNS:
        n -= spare  # A panel would spend a whole vector on these columns.
        last = (b[0] + 4 * n * b[2], b[1], b[2])
        _add_dots((c[0] + 4 * n, c[1], 1), beta, a, last, m, spare, k)
    most = _PACKED // min(k, _DEPTH) // _PANEL * _PANEL
    for lo in range(0, n, most):
        width = min(most, n - lo)
        part = (c[0] + 4 * lo, c[1], 1)
        for first in range(0, k, _DEPTH):
            depth = min(_DEPTH, k - first)
            _pack((b[0] + 4 * (first * b[1] + lo * b[2]), b[1], b[2]), depth, width, space)
            left = a[0] + 4 * first * a[2], a[1], a[2]
            _add_block(part, 1.0 if first else beta, left, m, width, depth, space)

"""Kernels on every pair of rows, blocked like a matrix product. Only the lower triangle is made."""

from typing import Any

import numpy as np

from phalanx._compute.cpu import simd
from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.simd import LANES, TILE_COLUMNS, TILE_ROWS, at, pointer
from phalanx._core.arrays import Floats, Indices

_RUN_BYTES = 2048
"""How much of each row is packed at once."""
_NEAR_ROWS, _PANEL_ROWS = 12, 120
"""How many packed rows stay in the first cache, and in the second."""
ROUGH_ERROR = (_RUN_BYTES // (8 * LANES) + 8) * 2.0**-24
"""The most relative error of a squared distance in float32. No term is negative, so each rounding
adds one unit: two for the difference, one for the square, one for each term that a lane sums, and
four for joining the lanes. The runs are added in float64."""


@kernel
def _pack(
    rows: Indices, like: Any, lo: int, used: int, centre: Floats, scale: float, tile: Any
) -> int:
    """Copy columns into `tile`, with zeros up to a whole vector, and count the vectors."""
    lanes = 8 * LANES // tile.itemsize
    gram = len(centre) > 0
    stride = _RUN_BYTES // tile.itemsize + lanes
    middle = at(centre, lo)
    whole = used // lanes
    steps = -(-used // lanes)
    for i in range(len(rows)):
        x = pointer(rows[i] + lo * like.itemsize, like)
        into = at(tile, i * stride)
        if gram:
            simd.pack(x, into, whole, middle, scale)
        else:
            simd.pack(x, into, whole)
        for j in range(whole * lanes, steps * lanes):
            into[j] = 0.0 if j >= used else (x[j] - middle[j]) * scale if gram else x[j]
    origin = at(tile, len(rows) * stride)
    for j in range(steps * lanes * gram):
        origin[j] = -middle[j] * scale if j < used else 0.0
    return int(steps)


@kernel
def add_pairs(
    rows: Indices,
    like: Any,
    width: int,
    centre: Floats,
    scale: float,
    start: int,
    precision: Any,
    out: Floats,
) -> None:
    """Squared distances if `centre` is empty, and otherwise the Gram matrix around it, worked out
    in the type of `precision`. Every pair is summed in the same order, so copies of a row tie.
    """
    n = len(rows)
    size = len(out)
    gram = len(centre) > 0
    padded = -(-size // TILE_ROWS) * TILE_ROWS
    inner = size - size % TILE_ROWS
    columns = _RUN_BYTES // precision.itemsize
    start = start - start % TILE_ROWS
    stride = columns + 8 * LANES // precision.itemsize  # Or the rows would share cache sets.
    tile = scratch(padded * stride, precision)
    rim = np.zeros((TILE_ROWS, padded))
    for i in range(inner, size):  # The last tiles reach past `out`.
        for j in range(size):
            rim[i - inner, j] = out[i, j]
    tiles = (padded - start) // TILE_ROWS * (padded + start + TILE_ROWS) // TILE_COLUMNS // 2
    pace = 8 * LANES * like.itemsize // precision.itemsize
    for lo in range(0, width, columns):
        steps = _pack(rows, like, lo, min(columns, width - lo), centre, scale, tile)
        skip = (lo + columns) * like.itemsize + 63
        fetched = 0
        due = tiles
        for panel in range(0, padded, _PANEL_ROWS):
            for top in range(max(panel, start), padded, _NEAR_ROWS):
                bottom = min(top + _NEAR_ROWS, padded)
                for j in range(panel, min(panel + _PANEL_ROWS, bottom), TILE_COLUMNS):
                    for i in range(max(top, j - j % TILE_ROWS), bottom, TILE_ROWS):
                        a = at(tile, i * stride)
                        b = at(tile, j * stride)
                        next_a = next_b = np.int64(tile.ctypes.data) + i * stride * tile.itemsize
                        due += n  # The next columns of each row are fetched at even intervals.
                        if due >= tiles and fetched < n:
                            next_a = rows[fetched] + skip
                            fetched = fetched + 1
                            due = due - tiles
                        if due >= tiles and fetched < n:
                            next_b = rows[fetched] + skip
                            fetched = fetched + 1
                            due = due - tiles
                        into, gap = (
                            (at(out, i * size + j), size) if i < inner else (at(rim, j), padded)
                        )
                        if gram:
                            simd.product_tile(a, b, stride, steps, into, gap, next_a, next_b, pace)
                        else:
                            simd.distance_tile(a, b, stride, steps, into, gap, next_a, next_b, pace)
    for i in range(inner, size):
        for j in range(size):
            out[i, j] = rim[i - inner, j]


@kernel
def add_listed(rows: Indices, like: Any, width: int, listed: Indices, out: Floats) -> None:
    """The squared distance of each listed pair of rows, to the bit as `add_pairs` in float64."""
    columns = _RUN_BYTES // 8
    whole = width - width % columns
    for lo in range(0, whole, 4 * columns):
        for k in range(len(listed)):
            for first in range(lo, min(lo + 4 * columns, whole), columns):
                a = pointer(rows[listed[k, 0]] + first * like.itemsize, like)
                b = pointer(rows[listed[k, 1]] + first * like.itemsize, like)
                out[k] += simd.distance(a, b, columns // LANES)
    if whole < width:
        stride = columns + LANES
        tile = scratch(len(rows) * stride, out)
        steps = _pack(rows, like, whole, width - whole, np.empty(0), 1.0, tile)
        for k in range(len(listed)):
            left = at(tile, listed[k, 0] * stride)
            right = at(tile, listed[k, 1] * stride)
            out[k] += simd.distance(left, right, steps)
        keep_alive(tile)


@kernel
def mirror(matrix: Floats) -> None:
    """Copy the lower triangle to the upper."""
    for left in range(0, len(matrix), 16):
        for i in range(left, len(matrix)):
            for j in range(left, min(left + 16, i)):
                matrix[j, i] = matrix[i, j]

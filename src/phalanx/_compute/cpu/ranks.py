"""Rank statistics: a sorting network run over a tile of columns, one vector a comparator."""

from typing import Any

import numpy as np

from phalanx._compute.cpu import wires
from phalanx._compute.cpu.jit import kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.simd import at, pointer
from phalanx._compute.cpu.wires import GROUP, SORT_BYTES
from phalanx._core.arrays import Floats, Indices


@kernel
def _fill(rows: Indices, lo: int, used: int, tile: Any) -> None:
    columns = SORT_BYTES // tile.itemsize
    for i in range(len(rows)):
        x, into = pointer(rows[i] + lo * tile.itemsize, tile), at(tile, i * columns)
        if used == columns:
            wires.copy_wire(x, into)
        else:
            for j in range(used):
                into[j] = x[j]


@kernel
def _break_tie(
    rows: Indices, like: Any, column: int, centre: float, radius: float, keep: int
) -> int:
    """Where the window starts when values on both sides lie exactly `radius` from the centre."""
    start, places = 0, keep
    for i in range(len(rows)):
        gap = pointer(rows[i], like)[column] - centre
        places -= abs(gap) < radius
        start += gap <= -radius
    for i in range(len(rows)):
        gap = pointer(rows[i], like)[column] - centre
        if places > 0 and abs(gap) == radius:
            places -= 1
            start -= gap < 0
    return start


@kernel
def _nearest(
    rows: Indices, like: Any, lo: int, used: int, tile: Any, keep: int, work: Floats
) -> None:
    """From the centres in work[0], put the means of the `keep` nearest values there, and the rank
    at which they start in work[1]. In a sorted column they lie side by side."""
    n, columns = len(rows), SORT_BYTES // like.itemsize
    centre, start, radius = at(work, 0), at(work, columns), at(work, 2 * columns)
    for j in range(columns):
        start[j], radius[j] = 0.0, 0.0
    for i in range(n - keep):
        left, right = at(tile, i * columns), at(tile, (i + keep) * columns)
        for j in range(columns):
            below, above = centre[j] - left[j], right[j] - centre[j]
            start[j] += 1.0 if below > above else 0.0
            radius[j] = below if (below == above) & (below > 0.0) else radius[j]
    for j in range(used):
        if radius[j] > 0.0:
            start[j] = _break_tie(rows, like, lo + j, centre[j], radius[j], keep)
    for j in range(columns):
        centre[j] = 0.0
    for i in range(n):
        x = at(tile, i * columns)
        for j in range(columns):
            value = np.float64(x[j])
            centre[j] += value if (start[j] <= i) & (i - keep < start[j]) else 0.0
    for j in range(columns):
        centre[j] /= keep


@kernel
def window_mean(
    rows: Indices,
    like: Any,
    ordered: Indices,
    program: Indices,
    low: int,
    high: int,
    nearest: int,
    kept: Floats,
    out: Floats,
) -> None:
    """See `Backend.window_mean`. `ordered` is what `program` sorts: `rows`, or a sorted copy."""
    n, width, columns = len(rows), len(out), SORT_BYTES // like.itemsize
    explain, size = len(kept) > 0, nearest or high - low
    padded = -(-n // GROUP) * GROUP
    tile, edges = scratch(padded * columns, like), scratch(5 * columns, like)
    original, places = scratch(n * columns * explain, like), scratch(n * columns * explain, like)
    work, beyond = np.zeros((3, columns)), scratch(columns, like)
    sources = np.empty(padded, np.int64)
    for j in range(columns):
        beyond[j] = np.inf
    lines = np.empty(2 * len(program), np.int64)  # The next tile, spread over the steps.
    for k in range(len(lines)):
        line = k * 4 * n // len(lines)
        lines[k] = rows[line // 4] + SORT_BYTES + 64 + 64 * (line % 4)
    for lo in range(0, width, columns):
        used, skip = min(columns, width - lo), lo * like.itemsize
        for i in range(padded):
            sources[i] = ordered[i] + skip if i < n else np.int64(beyond.ctypes.data)
        if used < columns:  # A whole wire would reach past the end of the row.
            _fill(ordered, lo, used, tile)
            for i in range(n):
                sources[i] = np.int64(tile.ctypes.data) + i * SORT_BYTES
        for first in range(0, padded, GROUP):
            wires.sort_group(at(sources, first), at(tile, first * columns))
        if explain:
            _fill(rows, lo, used, original)
        wires.run_program(at(tile, 0), at(program, 0), len(program), at(lines, 0), skip)
        wires.mean_wires(at(tile, low * columns), high - low, at(work, 0))
        if nearest:
            _nearest(rows, like, lo, used, tile, nearest, work)
        means, into = at(work, 0), at(out, lo)
        for j in range(used):
            into[j] = means[j]
        if explain:
            for j in range(columns):
                start = np.int64(work[1, j]) if nearest else low
                edges[j] = tile[start * columns + j]
                edges[columns + j] = tile[(start + size - 1) * columns + j]
                edges[2 * columns + j], edges[3 * columns + j] = start + size, n - start
                edges[4 * columns + j] = size
            for j in range(used, columns):
                edges[j], edges[columns + j], edges[4 * columns + j] = np.nan, np.nan, 0
            wires.credit(at(original, 0), n, at(edges, 0), at(places, 0))
    for i in range(len(kept)):
        for j in range(columns):
            kept[i] += places[i * columns + j]

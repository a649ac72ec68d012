"""Rank statistics: a sorting network run over a tile of columns, one vector a comparator."""

from typing import Any

import numpy as np

from phalanx._compute.cpu import wires
from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.simd import at, pointer
from phalanx._compute.cpu.wires import SORT_BYTES
from phalanx._core.arrays import Floats, Indices

AHEAD = 128
"""About how many wires are on their way from memory."""


@kernel
def fill(rows: Indices, lo: int, used: int, tile: Any) -> None:
    columns = SORT_BYTES // tile.itemsize
    for i in range(len(rows)):
        x = pointer(rows[i] + lo * tile.itemsize, tile)
        into = at(tile, i * columns)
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
    n = len(rows)
    columns = SORT_BYTES // like.itemsize
    centre = at(work, 0)
    start = at(work, columns)
    radius = at(work, 2 * columns)
    for j in range(columns):
        start[j], radius[j] = 0.0, 0.0
    for i in range(n - keep):
        left = at(tile, i * columns)
        right = at(tile, (i + keep) * columns)
        for j in range(columns):
            below = centre[j] - left[j]
            above = right[j] - centre[j]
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
def _edges(
    tile: Any, n: int, starts: Floats, low: int, size: int, moves: bool, used: int, edges: Any
) -> None:
    """Complete what `wires.credit` takes. A window that `moves` begins at `starts`, not `low`."""
    columns = SORT_BYTES // tile.itemsize
    edge = at(edges, 0)
    for j in range(columns):
        edge[2 * columns + j] = low + size
        edge[3 * columns + j] = n - low
        edge[4 * columns + j] = size
    for j in range(columns if moves else 0):
        start = np.int64(starts[j])
        edge[j] = tile[start * columns + j]
        edge[columns + j] = tile[(start + size - 1) * columns + j]
        edge[2 * columns + j] = start + size
        edge[3 * columns + j] = n - start
    for j in range(used, columns):
        edge[j] = np.nan
        edge[columns + j] = np.nan
        edge[4 * columns + j] = 0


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
) -> bool:
    """See `Backend.window_mean`. `ordered` is what `program` sorts: `rows`, or a sorted copy.
    Returns whether all values are finite."""
    n = len(rows)
    width = len(out)
    columns = SORT_BYTES // like.itemsize
    explain = len(kept) > 0
    size = nearest or high - low
    tile = scratch((n + 8) * columns, like)
    edges = scratch(5 * columns, like)
    original = scratch(n * columns * explain, like)
    places = scratch(n * columns * explain, like)
    work = np.zeros((3, columns))
    tile_rows = np.int64(tile.ctypes.data) + SORT_BYTES * np.arange(n)
    ahead = (AHEAD // n + 1) * SORT_BYTES + 63
    finite = True
    spoilt = True
    for lo in range(0, width, columns):
        used = min(columns, width - lo)
        sources = at(ordered, 0)
        skip = lo * like.itemsize
        if spoilt:  # NaN may have moved anywhere.
            tile[: n * columns] = 0.0
            tile[n * columns :] = np.inf
        if used < columns:  # A whole wire would reach past the end of the row.
            fill(ordered, lo, used, tile)
            sources, skip = at(tile_rows, 0), 0
        spoilt = not wires.run_program(
            at(tile, 0), at(program, 0), len(program), sources, skip, ahead
        )
        finite &= not spoilt
        direct = used == columns and not nearest
        means = at(out, lo) if direct else at(work, 0)
        window = at(tile, low * columns)
        wires.mean_wires(window, high - low, means)
        if nearest:
            _nearest(rows, like, lo, used, tile, nearest, work)
        for j in range(0 if direct else used):
            out[lo + j] = means[j]
        if explain:
            fill(rows, lo, used, original)
            wires.span_wires(window, high - low, at(edges, 0))
            _edges(tile, n, work[1], low, size, nearest > 0, used, edges)
            wires.credit(at(original, 0), n, at(edges, 0), at(places, 0))
    for i in range(len(kept)):
        for j in range(columns):
            kept[i] += places[i * columns + j]
    keep_alive(tile_rows)
    return finite

"""Weighted rank statistics. The network sorts the values alone, as it does without weights. A
search over the ranks then weighs the unsorted tile, so no weight has to follow its value."""

from typing import Any

import numpy as np

from phalanx._compute.base import Band
from phalanx._compute.cpu import wires
from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.ranks import AHEAD, fill
from phalanx._compute.cpu.simd import at
from phalanx._compute.cpu.wires import SORT_BYTES
from phalanx._core.arrays import Floats, Indices


def searches(band: Band) -> Indices:
    """For the least value and the greatest: the length to reach, and the first and the last rank at
    which any column can reach it."""
    rising = np.sort(band.units)
    ends = np.cumsum(rising[::-1]), np.cumsum(rising)
    return np.array(
        [[reach, *(np.searchsorted(end, reach) for end in ends)] for reach in band.reaches]
    )


@kernel
def _search(
    tile: Any, original: Any, units: Indices, search: Indices, work: Indices, values: Any
) -> None:
    """Bisect for the least value that reaches a length. Leaves its rank in work[0]."""
    n = len(units)
    columns = SORT_BYTES // tile.itemsize
    reach = search[0]
    last = search[2]
    size = search[2] - search[1] + 1
    rank = at(work, 0)
    weight = at(work, columns)
    for j in range(columns):
        rank[j] = search[1]
    while size > 1:
        half = size // 2
        for j in range(columns):
            values[j] = tile[(rank[j] + half - 1) * columns + j]
        wires.weigh(at(original, 0), n, at(units, 0), at(values, 0), weight)
        for j in range(columns):
            rank[j] += half if weight[j] < reach else 0
        size -= half
    for j in range(columns):
        values[j] = tile[min(rank[j], last) * columns + j]


@kernel
def _second_middle(
    tile: Any, original: Any, units: Indices, search: Indices, work: Indices, least: Any, most: Any
) -> None:
    """Find the median's greater value. It is nearly always the lesser, which spares a search."""
    columns = len(least)
    weight = at(work, len(least))
    wires.weigh(at(original, 0), len(units), at(units, 0), at(least, 0), weight)
    short = False
    for j in range(columns):
        most[j] = least[j]
        short = short | (weight[j] < search[0])
    if short:
        _search(tile, original, units, search, work, most)


@kernel
def _credit(
    original: Any, band: Any, least: Any, most: Any, used: int, work: Indices, places: Floats
) -> None:
    """Add to each value's place its part in the band, over its units."""
    units, low, high, median = band
    columns = len(least)
    for k, edge in enumerate((least, most)):
        below = np.nextafter(edge, np.full_like(edge, -np.inf))
        wires.weigh(at(original, 0), len(units), at(units, 0), at(below, 0), at(work[2 * k], 0))
        wires.weigh(at(original, 0), len(units), at(units, 0), at(edge, 0), at(work[2 * k + 1], 0))
    parts = np.zeros((2, columns))
    inside = 0.0 if median else 1.0 / (high - low)
    for k in range(2):
        for j in range(used):
            start = work[2 * k, j]
            end = work[2 * k + 1, j]
            whole = 1.0 if least[j] == most[j] else 0.5
            part = whole if median else (min(end, high) - max(start, low)) * inside
            parts[k, j] = part / (end - start)
    lowest = at(parts, 0)
    highest = at(parts, columns)
    lo = at(least, 0)
    hi = at(most, 0)
    for i in range(len(units)):
        x = at(original, i * columns)
        into = at(places, i * columns)
        for j in range(used):
            credit = inside if (lo[j] < x[j]) & (x[j] < hi[j]) else 0.0
            credit = highest[j] if x[j] == hi[j] else credit
            into[j] += lowest[j] if x[j] == lo[j] else credit


@kernel
def band_mean(
    rows: Indices,
    like: Any,
    ordered: Indices,
    program: Indices,
    band: Any,
    search: Indices,
    kept: Floats,
    out: Floats,
) -> None:
    """See `Backend.band_mean`; `ordered` and `program` are as `window_mean` takes them."""
    units, low, high, median = band
    n = len(rows)
    columns = SORT_BYTES // like.itemsize
    tile = scratch((n + 8) * columns, like)
    original = scratch(n * columns, like)
    least = scratch(columns, like)
    most = scratch(columns, like)
    sums = np.zeros(columns)
    work = np.zeros((4, columns), np.int64)
    places = np.zeros(n * columns * (len(kept) > 0))
    tile_rows = np.int64(tile.ctypes.data) + SORT_BYTES * np.arange(n)
    ahead = (AHEAD // n + 1) * SORT_BYTES + 63
    beyond = units.sum() - high
    spoilt = True
    for lo in range(0, len(out), columns):
        used = min(columns, len(out) - lo)
        sources = at(ordered, 0)
        skip = lo * like.itemsize
        if spoilt:
            tile[: n * columns] = 0.0
            tile[n * columns :] = np.inf
        if used < columns:
            fill(ordered, lo, used, tile)
            sources, skip = at(tile_rows, 0), 0
        spoilt = not wires.run_program(
            at(tile, 0), at(program, 0), len(program), sources, skip, ahead
        )
        fill(rows, lo, used, original)
        _search(tile, original, units, search[0], work, least)
        if median:
            _second_middle(tile, original, units, search[1], work, least, most)
            for j in range(used):
                out[lo + j] = (np.float64(least[j]) + np.float64(most[j])) / 2
        else:
            _search(tile, original, units, search[1], work, most)
            wires.sum_clamped(
                at(original, 0), n, at(units, 0), at(least, 0), at(most, 0), at(sums, 0)
            )
            for j in range(used):
                a = np.float64(least[j])
                b = np.float64(most[j])
                out[lo + j] = min(a + max(sums[j] - beyond * (b - a), 0.0) / (high - low), b)
        if len(kept):
            _credit(original, band, least, most, used, work, places)
    for i in range(len(kept)):
        kept[i] += units[i] * places[i * columns : (i + 1) * columns].sum()
    keep_alive(tile_rows)

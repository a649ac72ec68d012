"""Passes over every block of a source. Partial sums are added in a fixed order."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from phalanx._compute.base import Window
from phalanx._compute.networks import MAX_NETWORK
from phalanx._compute.sources import Dense, Replaced, Shifted, Source, Span, WindowMean
from phalanx._core import arrays
from phalanx._core.arrays import Array, Floats, Indices
from phalanx.errors import PhalanxError

MAX_PAIRWISE = 10_000
"""The most rows for which an n × n matrix is made."""
_MAX_PARTS = 64
_PARTIAL_VALUES = 1 << 22


def fold(
    source: Source,
    shape: tuple[int, ...],
    add: Callable[[int, int, Floats], None],
    effort: float = 0.0,
    size: int = 0,
) -> Floats:
    """Call `add(lo, hi, total)` for every block. Totals of several shapes get the same bits where
    they name one `size`."""
    spans = source.spans(effort)
    if len(spans) == 1:
        add(*spans[0], total := np.zeros(shape))
        return total
    room = max(2, _PARTIAL_VALUES // (size or math.prod(shape)))
    count = max(1, min(len(spans), _MAX_PARTS, room))

    def part(index: int) -> Floats:
        total = np.zeros(shape)
        for lo, hi in spans[index::count]:
            add(lo, hi, total)
        return total

    total, *others = source.backend.map(part, range(count))
    with np.errstate(over="ignore", invalid="ignore"):
        for other in others:
            total += other
    return total


def collect(source: Source) -> Array:
    """Every row, as one new array on the source's device."""
    out = source.backend.empty((source.n, source.d), source.backend.wide)
    if len(spans := source.spans()) == 1:
        source.read_into(0, source.d, out)
    else:
        source.backend.map(lambda span: source.read_into(*span, out[:, slice(*span)]), spans)
    return out


def _shortened(source: Source, row: Source) -> tuple[Source, Source]:
    short = row.through("image")
    rows = short and source.through("image")
    return (rows, short) if rows and short else (source, row)


def add_squares(source: Source, span: Span, point: Array | None, scale: float, out: Floats) -> None:
    """Add each row's squared distance to `point`, over one span of columns.

    Narrow rows are read as they are, and the point takes their shift.
    """
    if isinstance(source, Shifted) and source.parent.narrow:
        origin = -source.sign * source.offset.read(*span)[0]
        source = source.parent
        point = origin if point is None else origin + point
    source.backend.add_squares(source.block(*span), point, scale, out)


def squares(source: Source, point: Source | None = None, scale: float = 1.0) -> Floats:
    if point is None:
        source = source.through("image") or source
    else:
        source, point = _shortened(source, point)

    def add(lo: int, hi: int, total: Floats) -> None:
        here = None if point is None else point.read(lo, hi)[0]
        add_squares(source, (lo, hi), here, scale, total)

    return fold(source, (source.n,), add, effort=1.0)


def dots(source: Source, vector: Source) -> Floats:
    source, vector = _shortened(source, vector)

    def add(lo: int, hi: int, total: Floats) -> None:
        source.backend.add_dots(source.block(lo, hi), vector.read(lo, hi)[0], total)

    return fold(source, (source.n,), add, effort=1.0)


def _check_pairwise(n: int) -> None:
    if n > MAX_PAIRWISE:
        raise PhalanxError(
            f"Comparing every pair of {n:,} updates passes the limit of {MAX_PAIRWISE:,}. Put "
            "bucketing first, or use a coordinate rule such as median or trimmed_mean."
        )


def pairs(source: Source, rough: bool = False) -> Floats:
    """Squared distances between rows; `rough` ones are within the back end's `rough_error`."""
    _check_pairwise(source.n)
    source = source.unshifted.through("image") or source.unshifted
    if not isinstance(source, Replaced):
        return _pairs(source, 0, rough)
    rest = np.delete(np.arange(source.n), source.rows)
    known = source.known
    order = np.concatenate([rest, source.rows[: 1 if source.alike else None]])
    key = ("pairs", rough, rest.tobytes())
    inner = np.s_[: len(rest), : len(rest)]
    if known is not None and key in known:
        matrix = _pairs(source.take(order), len(rest), rough)
        matrix[inner] = known[key]
    else:
        matrix = _pairs(source.take(order), 0, rough)
        if known is not None:
            known[key] = matrix[inner]
    places = np.full(source.n, len(rest))
    places[order] = np.arange(len(order))
    return matrix.take(places, axis=0).take(places, axis=1)


def _pairs(source: Source, start: int, rough: bool) -> Floats:
    """The squared distances between rows.

    Those among the rows before `start` may be left out.
    """

    def add(lo: int, hi: int, total: Floats) -> None:
        source.backend.add_pairs(source.block(lo, hi), start, total, rough)

    return source.backend.mirrored(_fold_pairs(source, (source.n, source.n), add))


def _fold_pairs(
    source: Source, shape: tuple[int, ...], add: Callable[[int, int, Floats], None]
) -> Floats:
    """Sum pairs' distances over the blocks.

    A pair's distance has the same bits, whichever others are asked for with it.
    """
    return fold(source, shape, add, 2 + source.height / 5, source.height**2)


def listed_pairs(source: Source, listed: Indices) -> Floats:
    """The squared distances of k × 2 rows."""
    source = source.unshifted
    listed = np.ascontiguousarray(listed)

    def add(lo: int, hi: int, total: Floats) -> None:
        source.backend.add_listed_pairs(source.block(lo, hi), listed, total)

    return _fold_pairs(source, (len(listed),), add)


class Ranked(NamedTuple):
    """A rank statistic's row, and how often each input row was in its window."""

    row: Source
    kept: Floats | None
    """How often each row was in the window."""


def checked_ranks(source: Source, window: Window, explain: bool) -> Ranked | None:
    """The mean over a window of ranks, if making it shows that every value is finite."""
    backend = source.backend
    out = source.backend.empty((1, source.d), source.backend.wide)
    spans = WindowMean(source, window).spans()
    tallies = {span: np.zeros(source.n) for span in spans} if explain else {}

    def fill(span: Span) -> bool:
        into = out[0, span[0] : span[1]]
        return backend.checked_window_mean(source.block(*span), window, into, tallies.get(span))

    if not all(backend.map(fill, spans)):
        return None
    return Ranked(
        Dense(out, backend), sum(tallies.values(), np.zeros(source.n)) if explain else None
    )


def median_window(n: int) -> Window:
    return Window((n - 1) // 2, n // 2 + 1)


def gram(source: Source, scale: float = 1.0, centre: Source | None = None) -> Floats:
    """The Gram matrix of the rows and the origin (last) around a centre. By default that is the
    coordinate-wise median, which a minority of rows cannot move."""
    _check_pairwise(source.n)

    def add(lo: int, hi: int, total: Floats) -> None:
        block = source.block(lo, hi)
        if centre is None:
            middle = source.backend.window_mean(block, median_window(source.n))
        else:
            middle = centre.read(lo, hi)[0]
        source.backend.add_gram(block, middle, scale, total)

    effort = 4 + source.n / 3 if source.n <= MAX_NETWORK else 0.0
    return source.backend.mirrored(fold(source, (source.n + 1, source.n + 1), add, effort))


def moments(source: Source) -> tuple[Array, Array]:
    """Each column's mean and population variance."""
    backend = source.backend
    mean, variance = (backend.empty((source.d,), backend.wide) for _ in range(2))

    def fill(span: Span) -> None:
        lo, hi = span
        backend.moments_into(source.block(lo, hi), mean[lo:hi], variance[lo:hi])

    backend.map(fill, source.spans(2.0))
    return mean, variance


def row_ranges(source: Source) -> tuple[Floats, Floats]:
    """Each row's least and greatest value."""
    xp = source.backend.xp

    def extremes(span: Span) -> Floats:
        values = source.read(*span)
        return arrays.to_host(xp.stack([xp.amin(values, 1), xp.amax(values, 1)]))

    ranges = np.array(source.backend.map(extremes, source.spans()), np.float64)
    return ranges[:, 0].min(axis=0), ranges[:, 1].max(axis=0)


def column_ranges(source: Source) -> tuple[Array, Array]:
    """Each column's least and greatest value."""
    backend = source.backend
    least, most = (backend.empty((source.d,), backend.wide) for _ in range(2))

    def fill(span: Span) -> None:
        lo, hi = span
        values = backend.dense(source.block(lo, hi), source.dtype)
        least[lo:hi] = backend.xp.amin(values, 0)
        most[lo:hi] = backend.xp.amax(values, 0)

    backend.map(fill, source.spans())
    return least, most


def columns(source: Source, chosen: Indices) -> Array:
    """Some columns, whose positions are sorted, as an array."""
    backend = source.backend
    out = backend.empty((source.n, len(chosen)), backend.wide)

    def fill(span: Span) -> None:
        first, end = np.searchsorted(chosen, span)
        if first < end:
            out[:, first:end] = backend.columns(source.block(*span), chosen[first:end] - span[0])

    backend.map(fill, source.spans(len(chosen) / source.d))
    return out


def tally(
    source: Source, count: Callable[[Array, int, int], Array], shape: tuple[int, ...]
) -> Floats:
    """The sum of `count(values, lo, hi)` over the blocks."""

    def add(lo: int, hi: int, total: Floats) -> None:
        total += arrays.to_host(count(source.read(lo, hi), lo, hi))

    return fold(source, shape, add)


def resemblance(source: Source, row: Source) -> Floats:
    """Shares of a row of unknown making: each coordinate credits the rows nearest to it."""

    def credit(values: Array, lo: int, hi: int) -> Array:
        gaps = abs(values - row.read(lo, hi))
        nearest = arrays.cast(gaps == source.backend.xp.amin(gaps, 0), source.backend.wide)
        return (nearest / nearest.sum(0).clip(min=1)).sum(1)

    return tally(source, credit, (source.n,))


def rowwise(source: Source, function: Callable[[Array], Array]) -> Array:
    """`function` of each whole row, as one new array."""

    def made(i: int) -> Array:
        return source.backend.asarray(function(collect(source.take(np.array([i])))[0]))

    first = made(0)
    out = source.backend.empty((source.n, len(first)), source.backend.wide)
    out[0] = first
    del first

    def fill(i: int) -> None:
        out[i] = made(i)

    source.backend.map(fill, range(1, source.n))
    return out

"""Sources of column blocks.

An array, a list of state dicts and a folder of checkpoints are all sources, and so is anything
derived from one: a mixture of its rows, or a rule's result. Derived sources compute each block when
it is asked for, so nothing needs a whole n × d copy.
"""

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from phalanx._compute import select
from phalanx._compute.base import Backend, Band, Block, Mixing, Window
from phalanx._compute.networks import MAX_NETWORK
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT32, Array, DType, Floats, Indices
from phalanx.errors import PhalanxError

Span = tuple[int, int]
View = Literal["image", "coefficients", "sample"]
_SMALL_LEAF = 1024
_WIDEST = 1 << 17
_WORTH_SHARING = 10
"""Handing work to another thread pays once it is as much as reading so many blocks."""


def _cut(lo: int, hi: int, width: int) -> list[Span]:
    """Into spans of about one size, and of whole vectors."""
    if hi - lo <= width:
        return [(lo, hi)] if lo < hi else []
    width = 64 * math.ceil((hi - lo) / math.ceil((hi - lo) / width) / 64)
    return [(start, min(start + width, hi)) for start in range(lo, hi, width)]


class Source(ABC):
    """n rows of d numbers, which are read one block of columns at a time."""

    backend: Backend
    n: int
    d: int
    dtype: DType
    """The precision of the data at the root, float32 or float64."""
    height: int
    """The most rows that computing one block involves."""
    lends = False
    """Whether a block is only a view, which costs nothing to make."""
    original: Array = None
    """The user's own array, if this is one."""

    @abstractmethod
    def block(self, lo: int, hi: int) -> Block: ...

    def read(self, lo: int, hi: int) -> Array:
        """A block as an array in the widest type."""
        return self.backend.dense(self.block(lo, hi), self.backend.wide)

    def read_into(self, lo: int, hi: int, out: Array) -> None:
        out[:] = self.read(lo, hi)

    @property
    def narrow(self) -> bool:
        """Whether the blocks hold float32."""
        return self.dtype == FLOAT32

    @property
    def unshifted(self) -> "Source":
        """Rows that lie as far from one another as these do, and may cost less to read."""
        return self

    def through(self, view: View) -> "Source | None":
        """Where these rows are sums of a few factored or sketched ones: the same sums of short rows
        that stand for those. An "image" has their lengths and angles, "coefficients" count how
        much of each there is, and a "sample" is some of their columns."""
        return None

    def spans(self, effort: float = 0.0) -> list[Span]:
        """The blocks to read. They depend on shapes alone, so sums do not depend on threads.

        A reader that copies nothing gives its `effort`: how many plain reads it is worth. Its
        blocks need not fit a cache, so there are only enough to share the work: twice as many for
        four times the work, since threads must take turns in the interpreter between blocks.
        """
        values = self.backend.block_values
        if effort and self.lends:
            work = effort * self.height * self.d / (values * _WORTH_SHARING)
            if work < 1 and 0 < self.d <= _WIDEST:
                return [(0, self.d)]
            blocks = 1 if work < 1 else 2 << int(math.log(work, 4))
            return self.cuts(min(max(self.d // blocks // 64 * 64 + 64, 256), _WIDEST))
        width = max(values // max(self.height, 8) // 64 * 64, 256)
        whole = 0 < self.d <= (width if self.lends else min(width, _SMALL_LEAF))
        return [(0, self.d)] if whole else self.cuts(width)

    def cuts(self, width: int) -> list[Span]:
        return _cut(0, self.d, width)

    def take(self, rows: Indices) -> "Source":
        return Taken(self, rows)


class Dense(Source):
    """An array, a tensor, or anything else with `shape`, `dtype` and two-dimensional slicing."""

    whole: Block = None

    def __init__(self, array: Array, backend: Backend) -> None:
        self.array, self.backend = array, backend
        self.n, self.d = array.shape
        self.dtype = arrays.working_dtype(arrays.dtype_of(array))
        self.height = self.n
        plain = type(array) is np.ndarray and backend.device is None
        self.lends = plain and array.dtype == self.dtype and array.strides[1] == array.itemsize

    def block(self, lo: int, hi: int) -> Block:
        if hi - lo < self.d:
            return self.backend.wrap(self.array[:, lo:hi])
        if self.whole is None:  # Every pass over a small stack asks for this one block.
            self.whole = self.backend.wrap(self.array[:])
        return self.whole

    def read(self, lo: int, hi: int) -> Array:
        part = self.array[:, lo:hi]
        return part if self.lends and not self.narrow else self.backend.asarray(part)


class Given(Source):
    """A user's own array. It may change between calls, so nothing that is read from it is kept."""

    def __init__(self, array: Array) -> None:
        self.original = array
        self.n, self.d = array.shape
        self.dtype = arrays.working_dtype(arrays.dtype_of(array))
        self.height = self.n

    @property
    def backend(self) -> Backend:  # type: ignore[override]
        return select(arrays.device_of(self.original))

    @property
    def lends(self) -> bool:  # type: ignore[override]
        return Dense(self.original, self.backend).lends

    def block(self, lo: int, hi: int) -> Block:
        return self.backend.wrap(self.original[:, lo:hi])


class Leaves(Source):
    """Rows that each consist of flat leaves: anything with `len` and slicing."""

    def __init__(self, rows: Sequence[Sequence[Array]], dtype: DType, backend: Backend) -> None:
        self.rows = rows
        self.dtype = dtype
        self.backend = backend
        self.starts = [0, *itertools.accumulate(map(len, rows[0]))]
        self.n = self.height = len(rows)
        self.d = self.starts[-1]

    def block(self, lo: int, hi: int) -> Block:
        parts = overlaps(self.starts, lo, hi)
        return self.backend.gather(
            [[r[k][a:b] for k, a, b in parts] for r in self.rows], self.dtype
        )

    def cuts(self, width: int) -> list[Span]:
        """Large leaves get blocks of their own, which are read in place; small ones share. Those
        on file get more, since each read is several calls, and the same bytes once widened."""
        on_file = [leaf for leaf in self.rows[0] if not hasattr(leaf, "ndim")]
        width *= 8 // max(max(leaf.dtype.itemsize for leaf in on_file), 4) if on_file else 1
        edges = {0, self.d}
        for lo, hi in itertools.pairwise(self.starts):
            if hi - lo >= _SMALL_LEAF:
                edges.update((lo, hi))
        leaves = itertools.pairwise(sorted(edges))
        return [
            (lo, min(lo + width, end)) for first, end in leaves for lo in range(first, end, width)
        ]

    def take(self, rows: Indices) -> Source:
        taken = Leaves([self.rows[i] for i in rows], self.dtype, self.backend)
        taken.height = self.height
        return taken


def overlaps(starts: Sequence[int], lo: int, hi: int) -> list[tuple[int, int, int]]:
    """The leaves that columns lo to hi touch, each as (index, first value, end)."""
    touched = range(bisect.bisect_right(starts, lo) - 1, bisect.bisect_left(starts, hi))
    return [(k, max(lo - starts[k], 0), min(hi, starts[k + 1]) - starts[k]) for k in touched]


class Derived(Source):
    """Rows that are worked out from those of another source, as they are read."""

    def __init__(self, parent: Source, n: int) -> None:
        self.parent = parent
        self.backend = parent.backend
        self.dtype = parent.dtype
        self.n = n
        self.d = parent.d
        self.height = max(n, parent.height)

    @property
    def narrow(self) -> bool:
        return self.parent.narrow

    def cuts(self, width: int) -> list[Span]:
        return self.parent.cuts(width)


class Taken(Derived):
    """Some of a source's rows, in a given order."""

    def __init__(self, parent: Source, rows: Indices) -> None:
        super().__init__(parent, len(rows))
        self.rows, self.lends = rows, parent.lends

    def block(self, lo: int, hi: int) -> Block:
        return self.backend.take(self.parent.block(lo, hi), self.rows)

    def take(self, rows: Indices) -> Source:
        return Taken(self.parent, self.rows[rows])

    def through(self, view: View) -> Source | None:
        return (short := self.parent.through(view)) and Taken(short, self.rows)


class Withheld(Derived):
    """Rows of which only the shape may be known."""

    def __init__(self, parent: Source, reason: str) -> None:
        super().__init__(parent, parent.n)
        self.reason = reason

    def block(self, lo: int, hi: int) -> Block:
        raise PhalanxError(self.reason)


class Columns(Derived):
    """Some of a source's columns."""

    def __init__(self, parent: Source, start: int, stop: int) -> None:
        super().__init__(parent, parent.n)
        self.start = start
        self.d = stop - start
        self.lends = parent.lends

    def block(self, lo: int, hi: int) -> Block:
        return self.parent.block(self.start + lo, self.start + hi)

    def cuts(self, width: int) -> list[Span]:
        return _cut(0, self.d, width)


class Replaced(Derived):
    """A source with some of its rows replaced.

    `others` has a row for each of `rows`, or one for all. Sources that differ only in those rows
    may share `known`, where passes keep what they find of the rest.
    """

    def __init__(
        self, parent: Source, rows: Indices, others: Source, known: dict[Any, Any] | None = None
    ) -> None:
        super().__init__(parent, parent.n)
        self.rows = rows
        self.known = known
        self.alike = others.n < len(rows)
        self.others = others.take(np.zeros(len(rows), np.int64)) if self.alike else others
        self.lends = parent.lends and others.lends and parent.dtype == others.dtype

    def block(self, lo: int, hi: int) -> Block:
        return self.backend.replace(self.parent.block(lo, hi), self.rows, self.others.block(lo, hi))


class Computed(Derived):
    """Rows computed in the widest type, so that only the final result is rounded."""

    narrow = False

    @abstractmethod
    def read(self, lo: int, hi: int) -> Array: ...

    def block(self, lo: int, hi: int) -> Block:
        return self.backend.wrap(self.read(lo, hi))


class Mixed(Computed):
    """Weighted sums of a source's rows."""

    def __init__(self, parent: Source, mixing: Mixing) -> None:
        super().__init__(parent, len(mixing.rows))
        self.mixing = mixing

    def spans(self, effort: float = 0.0) -> list[Span]:
        return self.parent.spans(1.0) if self.n == 1 else super().spans()

    def read(self, lo: int, hi: int) -> Array:
        return self.backend.mix(self.parent.block(lo, hi), self.mixing)

    def read_into(self, lo: int, hi: int, out: Array) -> None:
        self.backend.mix_into(self.parent.block(lo, hi), self.mixing, out)

    def take(self, rows: Indices) -> Source:
        return Mixed(self.parent, self.mixing.take(rows))

    def through(self, view: View) -> Source | None:
        return (short := self.parent.through(view)) and Mixed(short, self.mixing)


def weighted_sum(source: Source, weights: Floats, divisor: float) -> Source:
    """One row. Rows of weight 0 are not read."""
    rows = weights.nonzero()[0]
    rows = rows if len(rows) else np.zeros(1, np.int64)
    if len(rows) < len(weights) and not source.lends:
        source = source.take(rows)
        weights = weights[rows]
        rows = np.arange(len(rows))
    divisors = np.array([float(divisor)])
    return Mixed(source, Mixing(rows[None], weights[rows][None], divisors, len(weights)))


class Shifted(Computed):
    """Every row plus `sign` times the one row of `offset`."""

    def __init__(self, parent: Source, offset: Source, sign: float) -> None:
        super().__init__(parent, parent.n)
        self.offset, self.sign = offset, sign

    @property
    def unshifted(self) -> Source:
        return self.parent.unshifted

    def read(self, lo: int, hi: int) -> Array:
        offset = self.sign * self.offset.read(lo, hi)[0]
        return self.backend.dense(self.parent.block(lo, hi), self.backend.wide, offset)

    def take(self, rows: Indices) -> Source:
        return Shifted(self.parent.take(rows), self.offset, self.sign)

    def through(self, view: View) -> Source | None:
        short = (offset := self.offset.through(view)) and self.parent.through(view)
        return short and offset and Shifted(short, offset, self.sign)


class Mapped(Computed):
    """n rows given by `function(values, lo, hi)` of each block of the parent."""

    def __init__(
        self, parent: Source, n: int, function: Callable[[Array, int, int], Array]
    ) -> None:
        super().__init__(parent, n)
        self.function = function

    def read(self, lo: int, hi: int) -> Array:
        return self.function(self.parent.read(lo, hi), lo, hi)


class WindowMean(Computed):
    """One row: each column's mean over a window of ranks, or a band."""

    def __init__(self, parent: Source, window: Window | Band, explain: bool = False) -> None:
        super().__init__(parent, 1)
        self.window = window
        self.tallies: dict[Span, Floats] | None = {} if explain else None

    def spans(self, effort: float = 0.0) -> list[Span]:
        rows = self.parent
        sorting = 1 + math.log2(rows.n) ** 2 / 12 if rows.n <= MAX_NETWORK else 0.0
        is_plain = isinstance(self.window, Window)
        if is_plain and isinstance(rows, Mixed) and self.backend.ranks_as_it_mixes(rows.mixing):
            return rows.parent.spans(3 * sorting + rows.n / 8)
        return rows.spans(sorting)

    def read(self, lo: int, hi: int) -> Array:
        kept = None
        if self.tallies is not None:
            kept = self.tallies[lo, hi] = np.zeros(self.parent.n)
        rows = self.parent
        window = self.window
        shift = None
        if isinstance(rows, Shifted) and rows.parent.narrow and not getattr(window, "nearest", 0):
            shift = rows.sign * rows.offset.read(lo, hi)  # It changes no rank.
            rows = rows.parent
        if isinstance(window, Band):
            mean = self.backend.band_mean(rows.block(lo, hi), window, kept)[None]
        elif isinstance(rows, Mixed):
            block = rows.parent.block(lo, hi)
            mean = self.backend.mixed_window_mean(block, rows.mixing, window, kept)[None]
        else:
            mean = self.backend.window_mean(rows.block(lo, hi), window, kept)[None]
        return mean if shift is None else mean + shift

    def through(self, view: View) -> Source | None:
        """A column's ranks depend on no other column, so they can be taken of a sample."""
        sample = self.parent.through(view) if view == "sample" else None
        return sample and WindowMean(sample, self.window)

    def kept(self) -> Floats:
        """How often each row was in the window. Blocks already read are not read again."""
        assert self.tallies is not None
        spans, tallies = self.spans(), self.tallies
        self.backend.map(lambda span: self.read(*span), [s for s in spans if s not in tallies])
        return sum((tallies[span] for span in spans), np.zeros(self.parent.n))

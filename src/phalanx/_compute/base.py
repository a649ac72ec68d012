"""What a back end supplies: a few primitives on one block of columns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from phalanx._core import arrays
from phalanx._core.arrays import Array, DType, Floats, Indices
from phalanx._core.seeds import uniform_span

Block: TypeAlias = Any
"""Some columns of every row, in whatever form the back end reads fastest."""
T = TypeVar("T")
R = TypeVar("R")


class Mixing:
    """New rows as weighted sums of old ones.

    New row i is the sum over k of `weights[i, k]` × old row `rows[i, k]`, over `divisors[i]`.
    """

    def __init__(self, rows: Indices, weights: Floats, divisors: Floats, inputs: int) -> None:
        self.rows = rows
        self.weights = weights
        self.divisors = divisors
        self.inputs = inputs
        self.plans: dict[str, Any] = {}
        """What a back end works out once for all blocks."""

    def take(self, outputs: Indices) -> "Mixing":
        parts = self.rows[outputs], self.weights[outputs], self.divisors[outputs]
        return Mixing(*parts, self.inputs)

    @cached_property
    def matrix(self) -> Floats:
        """The weights as an outputs × inputs matrix."""
        size = len(self.rows) * self.inputs
        places = self.rows + np.arange(0, size, self.inputs)[:, None]
        totals = np.bincount(places.ravel(), self.weights.ravel(), size)
        return np.asarray(totals, np.float64).reshape(-1, self.inputs)

    def trace(self, shares: Floats) -> Floats:
        """Shares of the old rows, from shares of the new."""
        spread = np.abs(self.weights) * (shares / self.divisors)[:, None]
        return np.asarray(np.bincount(self.rows.ravel(), spread.ravel(), self.inputs), np.float64)


Draw = Literal["random", "standard_normal"]


class Window(NamedTuple):
    """Which values of a column to average: those of ranks low to high - 1, or, with `nearest`,
    that many values nearest their mean (ties to the lowest row)."""

    low: int
    high: int
    nearest: int = 0


class Band(NamedTuple):
    """A weighted window. A column's sorted values lie end to end, each as long as its row's
    `units`, and the part from `low` to `high` is averaged. Whole numbers keep that exact: rounding
    would let a sliver of a huge value in.

    For a `median`, it is the mean of the two values that reach `low` and pass `high`.
    """

    units: Indices
    low: int
    high: int
    median: bool = False

    @classmethod
    def of(cls, weights: Floats, trim: float | None = None) -> "Band":
        """All but `trim` at either end; without it, the median."""
        scale = 53 - int(np.frexp(weights.sum())[1])
        units = np.maximum(np.rint(np.ldexp(weights, scale)), 1).astype(np.int64)
        total = int(units.sum())
        if trim is not None and 2 * (cut := round(math.ldexp(trim, scale))) < total:
            return cls(units, cut, total - cut)
        tolerance = total >> 40
        return cls(units, total // 2 - tolerance, total // 2 + tolerance, True)

    @property
    def reaches(self) -> tuple[int, int]:
        """The lengths at which its least and its greatest value are first reached."""
        return (self.low, self.high + 1) if self.median else (self.low + 1, self.high)


class Sums(NamedTuple):
    """Running float64 sums for groups of rows, each groups × columns. Values are taken from
    `shift`, a group's first row where that is finite, so that a large offset cancels exactly."""

    counts: Indices
    shift: Array
    first: Array
    second: Array


class Backend(ABC):
    """The primitives on one block of columns, for one kind of device.

    Methods named `add_*` add one block's part to `out`, a float64 array on the host.
    """

    xp: Any
    """The module whose functions take this back end's arrays, in NumPy's spelling."""
    device: str | None
    wide: DType
    """The widest float type that the device has."""
    tile_values: int
    """About how many values a pass that copies nothing should read at once."""
    block_values: int
    """About how many values a block should hold."""
    rough_error = 0.0
    """The most relative error of a rough distance, where there is a faster way to those."""

    @abstractmethod
    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]: ...

    @abstractmethod
    def asarray(self, value: Array, dtype: DType | None = None) -> Array:
        """`value` on this device, by default in the wide type."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array: ...

    @abstractmethod
    def wrap(self, array: Array) -> Block:
        """A block from a two-dimensional array of any numeric type, on any device."""

    @abstractmethod
    def gather(self, rows: Sequence[Sequence[Array]], dtype: DType) -> Block:
        """A block whose every row is a list of pieces laid end to end."""

    @abstractmethod
    def take(self, block: Block, rows: Indices) -> Block: ...

    @abstractmethod
    def replace(self, block: Block, rows: Indices, others: Block) -> Block: ...

    @abstractmethod
    def dense(self, block: Block, dtype: DType, offset: Array | None = None) -> Array:
        """The block as an array, plus `offset` in every row. It may share the block's memory."""

    def columns(self, block: Block, chosen: Indices) -> Array:
        """Some of the block's columns, as an array in the wide type."""
        return self.dense(block, self.wide)[:, chosen]

    @abstractmethod
    def mix(self, block: Block, mixing: Mixing) -> Array: ...

    def mix_into(self, block: Block, mixing: Mixing, out: Array) -> None:
        out[:] = self.mix(block, mixing)

    @abstractmethod
    def window_mean(self, block: Block, window: Window, kept: Floats | None = None) -> Array:
        """Each column's mean over `window`. Adds to `kept` how often each row was in it; equal
        values at its edge share their places."""

    def mixed_window_mean(
        self, block: Block, mixing: Mixing, window: Window, kept: Floats | None = None
    ) -> Array:
        """`window_mean` of the rows that `mix` makes."""
        return self.window_mean(self.wrap(self.mix(block, mixing)), window, kept)

    def ranks_as_it_mixes(self, mixing: Mixing) -> bool:
        """Whether `mixed_window_mean` never holds the mixed rows, so that a block may be wide."""
        return False

    @abstractmethod
    def checked_window_mean(
        self, block: Block, window: Window, out: Array, kept: Floats | None = None
    ) -> bool:
        """Write `window_mean` into `out`, and return whether all values are finite."""

    @abstractmethod
    def band_mean(self, block: Block, band: Band, kept: Floats | None = None) -> Array:
        """Each column's mean over `band`. Adds to `kept` each row's part in it; equal values at an
        edge share theirs by weight."""

    def narrow_into(self, values: Array, out: Array) -> bool:
        """Copy a vector into another float type, and say whether it is finite there."""
        out[:] = arrays.cast(values, arrays.dtype_of(out))
        return arrays.all_finite(out)

    @abstractmethod
    def exact(self, value: Array) -> Array:
        """`value` in float64: on this device if it has that type, and otherwise on the host."""

    @abstractmethod
    def new_sums(self, groups: int, width: int) -> Sums: ...

    @abstractmethod
    def add_moments(self, array: Array, groups: Indices | None, sums: Sums) -> None:
        """Add each row of an array or a block to its group; None is group 0, and -1 is none.
        Integers are read as they are."""

    @abstractmethod
    def power_sums(self, array: Array, rows: Indices | None, shift: Floats, highest: int) -> Floats:
        """For p from 1 to `highest`, at most 6, each column's sum of (value - shift)^p over some
        rows of an array, or over all."""

    @abstractmethod
    def add_class_sums(
        self, array: Array, labels: Array, shift: Floats, sums: Floats, squares: Floats
    ) -> None:
        """Add each row less `shift` to `sums[v, labels[v, row]]` for every v, and its squares to
        `squares`. The labels are uint16."""

    def random(self, kind: Draw, seed: int, lo: int, hi: int) -> Array:
        """Entries lo to hi of an endless sequence: the same however it is cut, on any device."""
        if kind == "random":
            return uniform_span(seed, lo, hi)
        from scipy.special import ndtri

        return ndtri(uniform_span(seed, lo, hi).clip(min=2.0**-54))

    def random_rows(self, kind: Draw, seeds: Sequence[int], width: int) -> Array:
        return self.xp.stack([self.random(kind, seed, 0, width) for seed in seeds])

    def moments_into(self, block: Block, mean: Array, variance: Array) -> None:
        self.add_moments(block, None, sums := self.new_sums(1, len(mean)))
        step = sums.first[0] / int(sums.counts[0])
        mean[:] = self.asarray(sums.shift[0] + step)
        variance[:] = self.asarray((sums.second[0] / int(sums.counts[0]) - step * step).clip(min=0))

    @abstractmethod
    def add_squares(self, block: Block, point: Array | None, scale: float, out: Floats) -> None:
        """Each row's squared distance to `point` (None: the origin), times scale²."""

    @abstractmethod
    def add_dots(self, block: Block, vector: Array, out: Floats) -> None: ...

    @abstractmethod
    def add_pairs(self, block: Block, start: int, out: Floats, rough: bool = False) -> None:
        """Squared distances from direct differences, at least for the lower triangle of the rows
        from `start` on. `rough` ones may be worked out in the block's own type."""

    def add_listed_pairs(self, block: Block, listed: Indices, out: Floats) -> None:
        """Add the exact squared distances of the k × 2 rows that are `listed`."""
        step = max(self.block_values // block.shape[1], 1)
        for lo in range(0, len(listed), step):
            a, b = (
                self.dense(self.take(block, rows), self.wide) for rows in listed[lo : lo + step].T
            )
            self.add_squares(self.wrap(a - b), None, 1.0, out[lo : lo + step])

    def mirrored(self, matrix: Floats) -> Floats:
        """The symmetric matrix of a lower triangle, perhaps in its place."""
        return np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)

    @abstractmethod
    def add_gram(self, block: Block, centre: Array, scale: float, out: Floats) -> None:
        """Products of scale × (row - centre), at least the lower triangle. The origin counts as
        one more row, the last."""

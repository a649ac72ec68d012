"""The stack: n rows of d numbers, with the primitives that rules are written in."""

import math
import operator
import os
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phalanx._compute import geometric, neighbors, passes, sources
from phalanx._compute.base import Backend, Band, Mixing, Window
from phalanx._compute.sources import Dense, Source
from phalanx._compute.spectral import top_direction
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT64, Array, Floats, Indices
from phalanx._updates.layout import Layer, TreeLayout, copied
from phalanx._updates.traces.lazy import Fields, FileArray, Selected
from phalanx.errors import PhalanxError

Trace = Callable[[Floats], Floats]
OnBlock = Callable[[Array, int, int], Array]
"""A function of columns lo to hi of every row, and of lo and hi. Threads may call it at once."""
_HUGE, _SHRINK = 1e140, 2.0**-40


def _same(shares: Floats) -> Floats:
    return shares


class Stack:
    """n rows of d numbers: the updates of one round, or a set of traces.

    `meta` describes the whole stack, and `fields` maps a name to an array with one entry a row.
    The array is neither copied nor changed. Results of size n or n × n are float64 NumPy arrays;
    results of size d stay on the stack's device. A method that returns a stack copies nothing
    unless it says so: the new rows are computed, a block of columns at a time, when they are read.

    >>> stack = Stack(np.array([[3.0, 4.0], [0.0, 1.0]]))
    >>> len(stack), stack.norms(), stack.mean()
    (2, array([5., 1.]), array([1.5, 2.5]))
    """

    meta: dict[str, Any]
    fields: MutableMapping[str, NDArray[Any]]
    ids: Sequence[Hashable] | None = None
    """The client behind each row, or None where rows no longer stand for single clients."""
    weights: Floats | None = None
    """In a weighted chain, each row's capped weight; None where all count alike. They are multiples
    of 2⁻⁵² with a total of at most 2, so that their sums are exact."""
    _source: Source
    _layout: TreeLayout | None = None
    _recoded = False
    """Whether a stage has made other columns of the model's."""
    _explain = False
    _parent: "tuple[Stack, Trace] | None" = None
    """The stack that this one was made from, and how shares of these rows become shares of its."""
    _known: dict[Any, Any] | None = None
    """Results to reuse. A user's stack keeps none, since its array may change between calls."""

    def __init__(
        self,
        array: Array,
        meta: Mapping[str, Any] | None = None,
        *,
        fields: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._source = sources.Given(as_matrix(array))
        self.meta = dict(meta or {})
        self.fields = {name: np.asarray(values) for name, values in (fields or {}).items()}
        self.ids = range(len(self))
        for name, values in self.fields.items():
            if values.shape[:1] != (len(self),):
                raise PhalanxError(
                    f"The field {name!r} has shape {values.shape}, but needs one entry for each "
                    f"of the {len(self)} rows."
                )

    @classmethod
    def from_rows(
        cls, rows: Iterable[Any], ragged: Literal["error", "truncate"] = "error"
    ) -> "Stack":
        """Copy arrays, or objects with `.samples` and `.meta` or `.metadatas`, into a stack.

        Their metadata becomes `fields`. `ragged="truncate"` cuts all rows to the shortest.
        """
        from phalanx._updates.traces.rows import join

        array, fields = join(rows, ragged)
        return cls(array, fields=fields)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        ragged: Literal["error", "truncate"] = "error",
        group: str | None = None,
    ) -> "Stack":
        """Open a `.npy`, `.npz`, HDF5 (`.ets`, `.h5`) or `.trs` file, or several as one stack. Rows
        are read when they are used. `group` names one of a file's sets, as ASCAD has two."""
        from phalanx._updates.traces.files import open_traces

        array, meta, fields = open_traces(path, ragged, group)
        stack = cls(array, meta)
        stack.fields = Fields(fields)
        return stack

    @property
    def shape(self) -> tuple[int, int]:
        """The counts of rows and of columns."""
        return self._source.n, self._source.d

    def __len__(self) -> int:
        return self._source.n

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """A row for an integer, values for a pair, and a stack for a slice, a mask or a list."""
        array = self._source.original
        if isinstance(index, tuple):
            return as_matrix(self)[index]
        if isinstance(index, int | np.integer):
            row = range(len(self))[operator.index(index)]
            if array is not None:
                return array[row]
            return (self if len(self) == 1 else self.take([row])).values()[0]
        rows = np.arange(len(self))[index if isinstance(index, slice) else arrays.to_host(index)]
        if array is None:
            return self.take(rows)
        if isinstance(array, FileArray):
            stack = Stack(Selected(array, rows), self.meta)
            stack.fields = Fields({k: lambda k=k: self.fields[k][rows] for k in self.fields})
            return stack
        part = array[index if isinstance(index, slice) and (index.step or 1) > 0 else rows]
        return Stack(part, self.meta, fields={k: v[rows] for k, v in self.fields.items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        values = arrays.to_host(self.values())
        return np.array(values, dtype, copy=copy or None)

    def __repr__(self) -> str:
        return f"Stack({self.shape[0]} × {self.shape[1]}, fields={list(self.fields)})"

    @property
    def names(self) -> list[str]:
        """Each row's client id as text, to key a state by; empty where there are no ids."""
        return [repr(key.item() if isinstance(key, np.generic) else key) for key in self.ids or ()]

    @property
    def xp(self) -> Any:
        """The module for this stack's vectors: NumPy, or torch in NumPy's spelling."""
        return self._source.backend.xp

    def asarray(self, value: Array) -> Array:
        """Any array or tensor as this stack's vectors are: on its device, and in float64."""
        return self._source.backend.asarray(value)

    def values(self) -> Array:
        """All rows, on the stack's device. Inside a rule or an attack, this is a float64 copy."""
        array = self._source.original
        return passes.collect(self._source) if array is None else array[:]

    def norms(self) -> Floats:
        """Each row's Euclidean norm."""
        squares = self._squares()
        if np.count_nonzero(np.isinf(squares)):
            return np.asarray(np.sqrt(passes.squares(self._source, None, _SHRINK)) / _SHRINK)
        return np.asarray(np.sqrt(squares))

    def inverse_norms(self) -> Floats:
        """1 / norm; but 0 for a row so short that its square underflows, which counts as zero."""
        norms = self.norms()
        return np.divide(1.0, norms, out=np.zeros(len(norms)), where=norms > 1 / _HUGE)

    def distances(self, point: Array) -> Floats:
        """Each row's Euclidean distance to a vector, or to a stack of one row."""
        row, scale = self._row(point), self._scale()
        return np.asarray(np.sqrt(passes.squares(self._source, row, scale)) / scale)

    def dots(self, vector: Array) -> Floats:
        """Each row's inner product with a vector, or with a stack of one row."""
        return passes.dots(self._source, self._row(vector))

    def row_ranges(self) -> tuple[Floats, Floats]:
        """Each row's least and greatest value."""
        return passes.row_ranges(self._source)

    def tally(self, count: OnBlock, shape: tuple[int, ...] | None = None) -> Floats:
        """The sum of `count(values, lo, hi)` over the blocks; by default one number a row."""
        return passes.tally(self._source, count, shape or (len(self),))

    def squared_distances(self) -> Floats:
        """The n × n squared distances between rows, from direct float64 differences."""
        distances: Floats = self._once("pairs", lambda: passes.pairs(self._source))
        return distances

    def nearest(self, count: int) -> Indices:
        """The positions of each row's `count` nearest rows, itself included, in rising order. Ties
        go to the lowest. It decides as `squared_distances` would, in less time.

        >>> Stack(np.array([[0.0], [5.0], [1.0]])).nearest(2).tolist()
        [[0, 2], [1, 2], [0, 2]]
        """
        if not 1 <= count <= len(self):
            raise PhalanxError(f"{len(self)} rows have no {count} nearest.")
        return self._neighbors().nearest(count)

    def nearest_sums(self, count: int, settled: int = 1) -> Floats:
        """Each row's sum of squared distances to its `count` nearest others. For float32 rows the
        sums are right to five digits or more, but the `settled` lowest, and their order, are always
        those of `squared_distances`."""
        if not (0 <= count < len(self) and settled >= 0):
            raise PhalanxError(
                f"{len(self)} rows have no {settled} lowest sums over {count} others."
            )
        return self._neighbors().sums(count, settled)

    def cosine_distances(self) -> Floats:
        """1 - cosine, n × n, from differences of unit vectors, which keeps small angles exact. A
        zero row is at 1 from every other."""
        inverse = self.inverse_norms()
        distances = self.scaled(inverse).squared_distances() / 2
        distances[inverse == 0] = distances[:, inverse == 0] = 1.0
        np.fill_diagonal(distances, 0.0)
        return distances

    def gram(self) -> Floats:
        """The n × n inner products of the rows less their coordinate-wise median. A minority
        cannot move that centre, so it cannot cost the others their precision."""
        with np.errstate(over="ignore"):
            return self._gram()[:-1, :-1] / self._scale() ** 2

    def principal(self, weights: ArrayLike | None = None) -> tuple[float, Floats]:
        """The rows' deviation along their direction of greatest variance, and each one's centred
        place on it, up to one factor. Rows of weight 0 do not count, and their place is 0."""
        if (image := self._image()) is not None:
            return image.principal(weights)
        weights = np.ones(len(self)) if weights is None else self._per_row(weights)
        live = np.flatnonzero(weights)
        places = np.zeros(len(self))
        gram = self._gram()[np.ix_(live, live)]
        variance, places[live] = top_direction(gram, weights[live] / weights.sum())
        return math.sqrt(max(variance, 0.0)) / self._scale(), places

    def weiszfeld(
        self,
        nu: float,
        tolerance: float,
        steps: int,
        weights: ArrayLike | None = None,
        relative: bool = False,
    ) -> tuple[Floats, int]:
        """The rows' weights in their geometric median, and the steps taken. Each step weighs a row
        by its own weight over max(`nu`, its distance), starting from the coordinate-wise median.
        A `relative` `nu` is a share of the median distance from there."""
        if (image := self._image()) is not None:
            return image.weiszfeld(nu, tolerance, steps, weights, relative)
        ranked = (self._known or {}).get(passes.median_window(len(self)))
        median = None if ranked is None else ranked.row
        shares = np.ones(len(self))
        if weights is not None:
            median = self.trimmed(weights)._source
            shares = self._per_row(weights).copy()
        limits = nu, relative, tolerance, steps
        return geometric.weiszfeld(self._source, shares, median, self._scale(), *limits)

    def mean(self, weights: ArrayLike | None = None) -> Array:
        """The mean row, weighted if weights are given."""
        weights = np.ones(len(self)) if weights is None else self._per_row(weights)
        return self.combined(weights, weights.sum()).values()[0]

    def median(self) -> Array:
        """The coordinate-wise median."""
        return passes.collect(sources.WindowMean(self._source, passes.median_window(len(self))))[0]

    def std(self) -> Array:
        """The coordinate-wise population deviation."""
        return self.moments()[1]

    def moments(self) -> tuple[Array, Array]:
        """The coordinate-wise mean and population deviation, from one pass."""
        mean, variance = self._once("moments", lambda: passes.moments(self._source))
        return copied(mean), self.xp.sqrt(variance)

    def principal_direction(self) -> Array:
        """The unit vector of greatest variance, pointing to the row that lies furthest along it."""
        along = self.principal()[1]
        vector = self.combined(along / (along[abs(along).argmax()] or 1.0))[0]
        return vector / (math.sqrt(float((vector * vector).sum())) or 1.0)

    def column_ranges(self) -> tuple[Array, Array]:
        """Each column's least and greatest value."""
        return passes.column_ranges(self._source)

    def layers(self) -> dict[str, "Stack"]:
        """A stack for each leaf of the updates, by its name and in the order of the columns. Its
        `meta` has the leaf's "shape" and its slice of "columns". A plain array is one layer.

        >>> Stack(np.eye(2)).layers()[""].meta
        {'shape': (2,), 'columns': slice(0, 2, None)}
        """
        if self._recoded:
            raise PhalanxError("A stage before this one has changed the columns: none is a layer.")
        whole = Layer("", slice(0, self.shape[1]), self.shape[1:])
        stacks = {}
        for name, columns, shape in [whole] if self._layout is None else self._layout.layers:
            if columns.start < columns.stop:
                stacks[name] = self.columns(columns)
                stacks[name].meta = {"shape": shape, "columns": columns}
        return stacks

    def columns(self, positions: slice | ArrayLike) -> "Stack":
        """A run of columns; or a copy of those at any positions, in rising order."""
        every = range(self.shape[1])
        if isinstance(positions, slice) and (run := every[positions]).step == 1 and run:
            source: Source = sources.Columns(self._source, run.start, run.stop)
        else:
            chosen = np.unique(np.arange(len(every))[positions])  # type: ignore[index]
            source = Dense(passes.columns(self._source, chosen), self._backend)
        part = self._derive(source, self.ids)
        part._layout, part._recoded = None, False
        return part

    def take(self, rows: ArrayLike) -> "Stack":
        """Some rows, by position or by mask."""
        chosen = np.arange(len(self), dtype=np.int64)[np.asarray(rows)]
        n = len(self)
        ids = None if self.ids is None else [self.ids[i] for i in chosen]
        taken = self._derive(
            self._source.take(chosen), ids, lambda s: np.bincount(chosen, s, n).astype(float)
        )
        taken.weights = None if self.weights is None else self.weights[chosen]
        if self._known and "squares" in self._known:
            taken._known = {"squares": self._known["squares"][chosen]}
        return taken

    def replaced(self, rows: ArrayLike, vectors: Array) -> "Stack":
        """Other vectors, or one for all, in some rows, rounded to the precision of the rest."""
        chosen = np.arange(len(self), dtype=np.int64)[np.asarray(rows)]
        vectors = self._backend.asarray(vectors, self._source.dtype)
        shape = len(chosen), self.shape[1]
        if tuple(vectors.shape) not in (shape, shape[1:]):
            raise PhalanxError(
                f"Expected one vector of {shape[1]} numbers, or one for each of {shape[0]} rows, "
                f"not shape {tuple(vectors.shape)}."
            )
        others = Dense(vectors.reshape(-1, shape[1]), self._backend)
        source = sources.Replaced(self._source, chosen, others, self._known)
        stack = self._derive(source, self.ids)
        if self._known and "squares" in self._known:
            stack._known = {"squares": self._known["squares"].copy()}
            stack._known["squares"][chosen] = passes.squares(others)
        return stack

    def with_rows(self, vectors: Sequence[Array]) -> "Stack":
        """The same clients with other vectors, one each, such as their running sums."""
        rows = [[self._row(vector).read(0, self.shape[1])[0]] for vector in vectors]
        if len(rows) != len(self):
            raise PhalanxError(f"Expected a vector for each of {len(self)} rows, not {len(rows)}.")
        return self._derive(sources.Leaves(rows, self._backend.wide, self._backend), self.ids)

    def scaled(self, factors: ArrayLike) -> "Stack":
        """Each row times its factor."""
        n = len(self)
        weights = self._per_row(factors)[:, None].copy()
        return self._mixed(Mixing(np.arange(n)[:, None].copy(), weights, np.ones(n), n), self.ids)

    def shifted(self, vector: Array) -> "Stack":
        """Each row plus a vector, or plus a stack of one row."""
        return self._derive(sources.Shifted(self._source, self._row(vector), 1.0), self.ids)

    def clipped(self, radius: float) -> "Stack":
        """Every row that is longer than `radius` shortened to it."""
        factors = clip_factors(self.norms(), radius)
        return self.scaled(factors) if (factors < 1).any() else self

    def averaged(self, groups: Sequence[ArrayLike] | NDArray[Any]) -> "Stack":
        """One row for each group of row positions: their mean."""
        rows, used = self._members(groups)
        weights = used.astype(FLOAT64)
        return self._mixed(Mixing(rows, weights, weights.sum(axis=1), len(self)), None)

    def summed(self, groups: Sequence[ArrayLike], weights: ArrayLike | None = None) -> "Stack":
        """One row for each group of row positions: their sum, each row times its weight if any."""
        rows, used = self._members(groups)
        factors = used * (1.0 if weights is None else self._per_row(weights)[rows])
        return self._mixed(Mixing(rows, factors, np.ones(len(rows)), len(self)), None)

    def _members(self, groups: Sequence[ArrayLike] | NDArray[Any]) -> tuple[Indices, NDArray[Any]]:
        """Each group's sorted rows, padded to one length, and which places are used."""
        every = np.arange(len(self))
        if isinstance(groups, np.ndarray) and groups.size and groups.dtype.kind == "i":
            rows = np.sort(every[groups].reshape(len(groups), -1))
            used = np.ones(rows.shape, bool)
        else:
            members = [np.sort(every[np.asarray(group)]) for group in groups]
            sizes = np.array(list(map(len, members)))
            if not len(sizes) or not sizes.all():
                raise PhalanxError("There must be at least one group, and a row in every group.")
            used = np.arange(sizes.max()) < sizes[:, None]
            rows = np.zeros(used.shape, np.int64)
            rows[used] = np.concatenate(members)
        return rows, used

    def mixed(self, matrix: ArrayLike) -> "Stack":
        """One row for each of an m × n matrix's: the sum of the rows, weighted by it. Rows of
        weight 0 cost nothing."""
        dense = np.asarray(arrays.to_host(matrix), FLOAT64)
        if dense.ndim != 2 or dense.shape[1] != len(self) or not len(dense):
            raise PhalanxError(f"Expected a matrix of m × {len(self)}, not {dense.shape}.")
        each = max(int(np.count_nonzero(dense, axis=1).max()), 1)
        rows = np.argsort(dense == 0, axis=1, kind="stable")[:, :each].copy()
        weights = np.take_along_axis(dense, rows, axis=1)
        return self._mixed(Mixing(rows, weights, np.ones(len(rows)), len(self)), None)

    def mapped(self, function: OnBlock) -> "Stack":
        """Each block of columns replaced by `function(values, lo, hi)`, of the same shape."""
        return self._derive(sources.Mapped(self._source, len(self), function), self.ids)

    def rowwise(self, function: Callable[[Array], Array]) -> "Stack":
        """Each row replaced by `function(row)`. The new rows are held whole in memory."""
        rows = Dense(passes.rowwise(self._source, function), self._backend)
        return self._derive(rows, self.ids)

    def combined(self, weights: ArrayLike, divisor: float = 1.0) -> "Stack":
        """A stack of one row: the weighted sum, over `divisor`."""
        factors = self._per_row(weights)
        row = sources.weighted_sum(self._source, factors, divisor)
        return self._derive(row, None, lambda shares: np.abs(factors) * (shares[0] / divisor))

    def ranked(self, low: int, high: int, nearest: int = 0) -> "Stack":
        """A stack of one row: in each column, the mean of the values of ranks `low` to `high` - 1.
        With `nearest`, the mean of that many values nearest to that one.

        >>> Stack(np.array([[9.0], [1.0], [2.0], [4.0]])).ranked(1, 3)[0]
        array([3.])
        """
        if not (0 <= low < high <= len(self) and 0 <= nearest <= len(self)):
            raise PhalanxError(
                f"{len(self)} rows have no ranks {low} to {high - 1} with {nearest} nearest."
            )
        window = Window(int(low), int(high), int(nearest))
        known = self._known and self._known.get(window)
        if known and (known.kept is not None or not self._explain):
            return self._derive(known.row, None, lambda _: known.kept.copy())
        row = sources.WindowMean(self._source, window, self._explain)
        return self._derive(row, None, lambda _: row.kept())

    def trimmed(self, weights: ArrayLike, trim: float | None = None) -> "Stack":
        """A stack of one row: in each column, the weighted mean once a weight of `trim` is taken
        from either end, the last value in part. Without `trim`, the weighted median.

        >>> Stack(np.array([[9.0], [1.0], [2.0]])).trimmed([1, 2, 1], 1)[0]
        array([1.5])
        """
        row_weights = self._per_row(weights)
        if not (
            row_weights.min() > 0
            and row_weights.sum() < np.inf
            and 0 <= 2 * (trim or 0) <= row_weights.sum()
        ):
            raise PhalanxError("trimmed needs weights above 0, and a trim of up to half their sum.")
        row = sources.WindowMean(self._source, Band.of(row_weights, trim), self._explain)
        return self._derive(row, None, lambda _: row.kept())

    def reduced(self, function: OnBlock) -> "Stack":
        """A stack of one row, whose columns lo to hi are `function(values, lo, hi)`."""
        row = sources.Mapped(self._source, 1, lambda *block: function(*block)[None])
        return self._derive(row, None, lambda _: passes.resemblance(self._source, row))

    @classmethod
    def _over(
        cls, source: Source, ids: Sequence[Hashable] | None = None, layout: TreeLayout | None = None
    ) -> "Stack":
        """A stack over a source whose values stay as they are for as long as it is used."""
        stack = cls.__new__(cls)
        stack._source = source
        stack.ids = ids
        stack._known = {}
        stack._layout = layout
        stack.meta, stack.fields = {}, {}
        return stack

    @property
    def _backend(self) -> Backend:
        return self._source.backend

    def _derive(
        self, source: Source, ids: Sequence[Hashable] | None, trace: Trace = _same
    ) -> "Stack":
        stack = Stack._over(source, ids, self._layout)
        stack._parent = (self, trace)
        stack._explain = self._explain
        stack._recoded = self._recoded or source.d != self._source.d
        if source.n == self._source.n:
            stack.weights = self.weights
        if self._known is None:
            stack._known = None
        return stack

    def _mixed(self, mixing: Mixing, ids: Sequence[Hashable] | None) -> "Stack":
        return self._derive(sources.Mixed(self._source, mixing), ids, mixing.trace)

    def _once(self, key: str, compute: Callable[[], Any]) -> Any:
        if self._known is None:
            return compute()
        if key not in self._known:
            self._known[key] = compute()
        value = self._known[key]
        return value.copy() if isinstance(value, np.ndarray) else value

    def _image(self) -> "Stack | None":
        """Short rows with the lengths and angles of these, where the source has them."""

        def made() -> "Stack | None":
            image = self._source.through("image")
            return None if image is None else Stack._over(image)

        image: Stack | None = self._once("image", made)
        return image

    def _squares(self) -> Floats:
        squares: Floats = self._once("squares", lambda: passes.squares(self._source))
        return squares

    def _estimates(self) -> Floats:
        estimates: Floats = self._once("rough", lambda: passes.pairs(self._source, rough=True))
        return estimates

    def _neighbors(self) -> neighbors.Neighbors:
        if neighbors.estimable(self._source) and not (matrix := self._estimates()).trace():
            return neighbors.Neighbors(self._source, matrix, rough=True)
        return neighbors.Neighbors(self._source, self.squared_distances(), rough=False)

    def _gram(self) -> Floats:
        gram: Floats = self._once("gram", lambda: passes.gram(self._source, self._scale()))
        return gram

    def _scale(self) -> float:
        """A factor that keeps sums of squared distances finite."""
        if self._backend.wide != FLOAT64:
            return _SHRINK**0.25 if self._squares().max(initial=0.0) > 1e30 else 1.0
        wide = self._source.dtype == FLOAT64
        return _SHRINK if wide and self._squares().max(initial=0.0) > _HUGE**2 else 1.0

    def _per_row(self, values: ArrayLike) -> Floats:
        array = np.asarray(
            values if type(values) is np.ndarray else arrays.to_host(values), FLOAT64
        )
        if array.shape != (self._source.n,):
            raise PhalanxError(
                f"Expected one number for each of {len(self)} rows, not {array.shape}."
            )
        return array

    def _row(self, vector: Array) -> Source:
        if isinstance(vector, Stack) and vector.shape == (1, self.shape[1]):
            return vector._source
        vector = self._backend.asarray(vector)
        if tuple(vector.shape) != self.shape[1:]:
            raise PhalanxError(f"Expected a vector of {self.shape[1]}, not {tuple(vector.shape)}.")
        return Dense(vector[None], self._backend)


def as_matrix(array: Array) -> Array:
    """The n × d array of real numbers that a value stands for. Raises if there is none."""
    if isinstance(array, Stack):
        original = array._source.original
        return passes.collect(array._source) if original is None else original
    if isinstance(array, str | os.PathLike):
        raise PhalanxError(f"To read a file, use Stack.open({os.fspath(array)!r}).")
    if isinstance(array, np.ma.MaskedArray) and np.any(array.mask):
        raise PhalanxError("A stack cannot have masked values: fill them, or leave their rows out.")
    if arrays.is_tensor(array):
        array = array.detach()
    elif not isinstance(array, FileArray):
        try:
            array = np.asarray(array)
        except (ValueError, TypeError, RuntimeError) as error:
            raise PhalanxError(
                "These rows do not form one n × d array. For rows of different lengths, use "
                "Stack.from_rows(rows, ragged='truncate')."
            ) from error
    if len(array.shape) != 2:
        raise PhalanxError(f"A stack is an n × d array, but this has shape {tuple(array.shape)}.")
    if not arrays.is_numeric(arrays.dtype_of(array)):
        raise PhalanxError(f"A stack holds real numbers, not {array.dtype} values.")
    return array


def clip_factors(norms: Floats, radius: float) -> Floats:
    """min(1, radius / norm), and 1 for a zero vector."""
    if 0 < radius < np.inf:
        return np.asarray(radius / np.fmax(norms, radius, dtype=FLOAT64))
    return np.divide(radius, norms, out=np.ones(len(norms)), where=norms > radius)

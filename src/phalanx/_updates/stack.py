"""The stack: n rows of d numbers, with the primitives that rules are written in."""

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

from phalanx import _compute
from phalanx._compute import passes
from phalanx._compute.base import Backend, Mixing
from phalanx._compute.sources import Dense, Mixed, Replaced, Source, WindowMean
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT64, Array, Floats, Indices
from phalanx._updates.traces.lazy import Fields, FileArray, Selected
from phalanx.errors import PhalanxError

Trace = Callable[[Floats], Floats]
_HUGE, _SHRINK = 1e140, 2.0**-40


class Stack:
    """n rows of d numbers: the updates of one round, or a set of traces.

    `meta` describes the whole stack, and `fields` maps a name to an array with one entry a row.
    The array is neither copied nor changed. Results of size n or n × n are float64 NumPy arrays;
    results of size d stay on the stack's device.

    >>> stack = Stack(np.array([[3.0, 4.0], [0.0, 1.0]]))
    >>> len(stack), stack.norms(), stack.mean()
    (2, array([5., 1.]), array([1.5, 2.5]))
    """

    meta: dict[str, Any]
    fields: MutableMapping[str, NDArray[Any]]
    ids: Sequence[Hashable] | None = None
    """The client behind each row, or None where rows no longer stand for single clients."""
    _array: Array = None
    _lazy: Source | None = None
    _parent: "tuple[Stack, Trace] | None" = None
    """The stack that this one was made from, and how shares of these rows become shares of its."""
    _known: dict[str, Any] | None = None
    """Results to reuse. A user's stack keeps none, since its array may change between calls."""
    _changed: "tuple[Stack, Indices] | None" = None

    def __init__(
        self,
        array: Array,
        meta: Mapping[str, Any] | None = None,
        *,
        fields: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._array = as_matrix(array)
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
        """Copy arrays, or objects with `.samples` and `.meta`, into a stack.

        Their metadata becomes `fields`. `ragged="truncate"` cuts all rows to the shortest.
        """
        from phalanx._updates.traces.rows import join

        array, fields = join(rows, ragged)
        return cls(array, fields=fields)

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], ragged: Literal["error", "truncate"] = "error"
    ) -> "Stack":
        """Open a `.npy`, HDF5 (`.ets`, `.h5`) or `.trs` file. Rows are read when they are used."""
        from phalanx._updates.traces.files import open_traces

        array, meta, fields = open_traces(path, ragged)
        if not arrays.is_numeric(arrays.dtype_of(array)):
            raise PhalanxError(f"{path} holds {array.dtype} values, not real numbers.")
        stack = cls(array, meta)
        stack.fields = Fields(fields)
        return stack

    @property
    def shape(self) -> tuple[int, int]:
        if self._lazy is not None:
            return self._lazy.n, self._lazy.d
        return self._array.shape[0], self._array.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """A row for an integer, values for a pair, and a stack for a slice, a mask or a list."""
        if isinstance(index, tuple):
            return (self.values() if self._array is None else self._array)[index]
        if isinstance(index, int | np.integer):
            row = range(len(self))[operator.index(index)]
            return self.take([row]).values()[0] if self._array is None else self._array[row]
        rows = np.arange(len(self))[index if isinstance(index, slice) else arrays.to_host(index)]
        if self._array is None:
            return self.take(rows)
        if isinstance(self._array, FileArray):
            stack = Stack(Selected(self._array, rows), self.meta)
            stack.fields = Fields({k: lambda k=k: self.fields[k][rows] for k in self.fields})
            return stack
        part = self._array[index if isinstance(index, slice) and (index.step or 1) > 0 else rows]
        return Stack(part, self.meta, fields={k: v[rows] for k, v in self.fields.items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        values = arrays.to_host(self.values())
        return np.array(values, dtype, copy=copy or None)

    def __repr__(self) -> str:
        return f"Stack({self.shape[0]} × {self.shape[1]}, fields={list(self.fields)})"

    def values(self) -> Array:
        """All rows, on the stack's device. Inside a rule or an attack, this is a float64 copy."""
        return passes.collect(self._source) if self._array is None else self._array[:]

    def norms(self) -> Floats:
        """Each row's Euclidean norm."""
        squares = self._squares()
        if np.isinf(squares).any():
            return np.asarray(np.sqrt(passes.squares(self._source, None, _SHRINK)) / _SHRINK)
        return np.asarray(np.sqrt(squares))

    def distances(self, point: Array) -> Floats:
        """Each row's Euclidean distance to a vector."""
        row, scale = self._row(point), self._scale()
        return np.asarray(np.sqrt(passes.squares(self._source, row, scale)) / scale)

    def dots(self, vector: Array) -> Floats:
        """Each row's inner product with a vector."""
        return passes.dots(self._source, self._row(vector))

    def squared_distances(self) -> Floats:
        """The n × n squared distances between rows, from direct float64 differences."""
        distances: Floats = self._once("pairs", self._pairs)
        return distances

    def mean(self, weights: ArrayLike | None = None) -> Array:
        """The mean row, weighted if weights are given."""
        weights = np.ones(len(self)) if weights is None else np.asarray(weights, FLOAT64)
        return self._combined(weights, weights.sum()).values()[0]

    def median(self) -> Array:
        """The coordinate-wise median."""
        return passes.collect(WindowMean(self._source, passes.median_window(len(self))))[0]

    def std(self) -> Array:
        """The coordinate-wise population deviation."""
        return self._moments()[1]

    def take(self, rows: ArrayLike) -> "Stack":
        """Some rows, by position or by mask, without copying them."""
        chosen, n = np.arange(len(self), dtype=np.int64)[np.asarray(rows)], len(self)
        ids = None if self.ids is None else [self.ids[i] for i in chosen]
        taken = self._derive(
            self._source.take(chosen), ids, lambda s: np.bincount(chosen, s, n).astype(float)
        )
        if self._known and "squares" in self._known:
            taken._known = {"squares": self._known["squares"][chosen]}
        return taken

    def scaled(self, factors: ArrayLike) -> "Stack":
        """Each row times its factor, computed when it is read."""
        n = len(self)
        weights = self._per_row(factors)[:, None].copy()
        return self._mixed(Mixing(np.arange(n)[:, None].copy(), weights, np.ones(n), n), self.ids)

    def clipped(self, radius: float) -> "Stack":
        """Every row that is longer than `radius` shortened to it."""
        factors = clip_factors(self.norms(), radius)
        return self.scaled(factors) if (factors < 1).any() else self

    def averaged(self, groups: Sequence[ArrayLike]) -> "Stack":
        """One row for each group of row positions: their mean, computed when it is read."""
        members = [np.sort(np.arange(len(self))[np.asarray(group)]) for group in groups]
        sizes = np.array([len(group) for group in members], FLOAT64)
        if not len(sizes) or not sizes.all():
            raise PhalanxError("averaged needs at least one group, and a row in every group.")
        used = np.arange(int(sizes.max())) < sizes[:, None]
        rows = np.zeros(used.shape, np.int64)
        rows[used] = np.concatenate(members)
        return self._mixed(Mixing(rows, used.astype(FLOAT64), sizes, len(self)), None)

    @classmethod
    def _over(cls, source: Source, ids: Sequence[Hashable] | None = None) -> "Stack":
        """A stack over a source whose values stay as they are for as long as it is used."""
        stack = cls.__new__(cls)
        stack._lazy, stack.ids, stack._known = source, ids, {}
        stack.meta, stack.fields = {}, {}
        return stack

    @property
    def _source(self) -> Source:
        if self._lazy is not None:
            return self._lazy
        return Dense(self._array, _compute.select(arrays.device_of(self._array)))

    @property
    def _backend(self) -> Backend:
        return self._source.backend

    def _derive(self, source: Source, ids: Sequence[Hashable] | None, trace: Trace) -> "Stack":
        stack = Stack._over(source, ids)
        stack._parent = self, trace
        if self._known is None:
            stack._known = None
        return stack

    def _mixed(self, mixing: Mixing, ids: Sequence[Hashable] | None) -> "Stack":
        return self._derive(Mixed(self._source, mixing), ids, mixing.trace)

    def _combined(self, weights: ArrayLike, divisor: float = 1.0) -> "Stack":
        """One row: the weighted sum over `divisor`. Rows of weight 0 are not read."""
        weights = self._per_row(weights)
        rows = weights.nonzero()[0]
        rows = rows if len(rows) else np.zeros(1, np.int64)
        if len(rows) < len(weights) and not self._source.lends:
            return self.take(rows)._combined(weights[rows], divisor)
        mixing = Mixing(rows[None], weights[rows][None], np.array([float(divisor)]), len(weights))
        return self._mixed(mixing, None)

    def _replaced(self, rows: Indices, vectors: Array) -> "Stack":
        """This stack with other vectors in some rows. What is known of the rest is reused."""
        others = Stack._over(Dense(vectors, self._backend))
        stack = Stack._over(Replaced(self._source, rows, others._source), self.ids)
        stack._changed = self, rows
        if self._known and "squares" in self._known:
            squares = self._known["squares"].copy()
            squares[rows] = others._squares()
            stack._known = {"squares": squares}
        return stack

    def _once(self, key: str, compute: Callable[[], Any]) -> Any:
        if self._known is None:
            return compute()
        if key not in self._known:
            self._known[key] = compute()
        value = self._known[key]
        return value.copy() if isinstance(value, np.ndarray) else value

    def _squares(self) -> Floats:
        squares: Floats = self._once("squares", lambda: passes.squares(self._source))
        return squares

    def _pairs(self) -> Floats:
        if self._changed is None:
            return passes.pairs(self._source)
        original, changed = self._changed
        same = np.delete(np.arange(len(self)), changed)
        order = np.concatenate([same, changed])
        matrix = passes.pairs(self._source.take(order), start=len(same))
        matrix[: len(same), : len(same)] = original.squared_distances()[same][:, same]
        back = np.argsort(order)
        return matrix[back][:, back]

    def _moments(self) -> tuple[Array, Array]:
        """Each column's mean and population deviation. Callers must not change them."""
        mean, variance = self._once("moments", lambda: passes.moments(self._source))
        return mean, self._backend.xp.sqrt(variance)

    def _scale(self) -> float:
        """A factor that keeps sums of squared distances finite."""
        if self._backend.wide != FLOAT64:
            return _SHRINK**0.25 if self._squares().max(initial=0.0) > 1e30 else 1.0
        wide = self._source.dtype == FLOAT64
        return _SHRINK if wide and self._squares().max(initial=0.0) > _HUGE**2 else 1.0

    def _per_row(self, values: ArrayLike) -> Floats:
        array = np.asarray(arrays.to_host(values), FLOAT64)
        if array.shape != (len(self),):
            raise PhalanxError(
                f"Expected one number for each of {len(self)} rows, not {array.shape}."
            )
        return array

    def _row(self, vector: Array) -> Source:
        if isinstance(vector, Source):
            return vector
        vector = self._backend.asarray(vector)
        if tuple(vector.shape) != self.shape[1:]:
            raise PhalanxError(f"Expected a vector of {self.shape[1]}, not {tuple(vector.shape)}.")
        return Dense(vector[None], self._backend)


def as_matrix(array: Array) -> Array:
    if isinstance(array, Stack):
        return array.values() if array._array is None else array._array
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
    return np.divide(radius, norms, out=np.ones(len(norms)), where=norms > radius)

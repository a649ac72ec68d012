"""Column statistics of a stack, an array or a tensor.

Each takes one pass, sums in float64, and is stable under a large offset. Integers are read as they
are, and a stack that was opened from a file is read in pieces. Results are float64: tensors on the
input's device for a tensor, and NumPy arrays otherwise. `device` moves the work. NaN propagates as
it does in NumPy.
"""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx import _compute
from phalanx._compute import tiles
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT64, Array, Indices
from phalanx._updates.stack import Stack, as_matrix
from phalanx._updates.tree import order
from phalanx.errors import PhalanxError, unknown

__all__ = [
    "conditional_mean",
    "group_means",
    "mean",
    "mean_var",
    "pearson",
    "std",
    "subtract",
    "sum",
    "var",
    "welch_t",
]


class _Columns:
    """An input, with the back end that reads it."""

    def __init__(self, x: Any, device: object) -> None:
        self.stack, self.array = x if isinstance(x, Stack) else None, as_matrix(x)
        self.n, self.d = self.array.shape
        if not self.n or not self.d:
            raise PhalanxError(f"The stack is empty: it has {self.n} rows of {self.d} values.")
        self.home = arrays.device_of(self.array)
        self.backend = _compute.select(device or self.home)

    def moments(
        self, groups: Indices | None = None, count: int = 1, **wanted: Any
    ) -> tiles.Moments:
        return tiles.moments(self.array, self.backend, groups, count, **wanted)

    def result(self, value: Array) -> Array:
        return arrays.place(value, self.home)

    def per_row(self, given: Any, what: str) -> NDArray[Any]:
        """One entry for each row, given as such or as the name of a field."""
        if isinstance(given, str):
            fields = {} if self.stack is None else self.stack.fields
            if given not in fields:
                raise unknown("field", given, fields)
            given = fields[given]
        values = arrays.to_host(given)
        if values.shape[:1] != (self.n,):
            raise PhalanxError(f"There are {self.n:,} rows, but {what} has shape {values.shape}.")
        return values

    def groups(self, labels: Any) -> tuple[list[Any], Indices]:
        """The sorted labels, and the place of each row's among them."""
        values = self.per_row(labels, "labels")
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise PhalanxError(f"The label of row {np.argwhere(np.isnan(values))[0, 0]} is NaN.")
        values = values.reshape(self.n, -1) if values.size > self.n else values.reshape(self.n)
        if values.dtype == object:
            places = {key: k for k, key in enumerate(sorted(set(values.tolist()), key=order))}
            return list(places), np.array([places[key] for key in values.tolist()], np.int64)
        keys, codes = np.unique(values, return_inverse=True, axis=0 if values.ndim > 1 else None)
        names = list(map(tuple, keys.tolist())) if values.ndim > 1 else keys.tolist()
        return names, codes.reshape(-1).astype(np.int64)


def _variance(found: tiles.Moments, ddof: int) -> Array:
    if not isinstance(ddof, numbers.Real) or not 0 <= float(ddof) < found.counts[0]:
        raise PhalanxError(
            f"ddof must be from 0 to below the {found.counts[0]} rows, not {ddof!r}."
        )
    variance = found.squares[0]
    variance /= int(found.counts[0]) - ddof
    return variance


def sum(x: Any, *, device: Any = None) -> Array:
    """Each column's total. It cannot wrap."""
    columns = _Columns(x, device)
    return columns.result(columns.moments(totals=True).total[0])


def mean(x: Any, *, device: Any = None) -> Array:
    """Each column's mean."""
    columns = _Columns(x, device)
    return columns.result(columns.moments().mean[0])


def mean_var(x: Any, ddof: int = 0, *, device: Any = None) -> tuple[Array, Array]:
    """Each column's mean, and its sum of squared deviations over n - `ddof`.

    >>> mean_var(np.array([[100, -100], [120, 100]], np.int8))
    (array([110.,   0.]), array([  100., 10000.]))
    """
    columns = _Columns(x, device)
    found = columns.moments()
    return columns.result(found.mean[0]), columns.result(_variance(found, ddof))


def var(x: Any, ddof: int = 0, *, device: Any = None) -> Array:
    """Each column's variance."""
    return mean_var(x, ddof, device=device)[1]


def std(x: Any, ddof: int = 0, *, device: Any = None) -> Array:
    """Each column's standard deviation."""
    return var(x, ddof, device=device) ** 0.5


def conditional_mean(
    x: Any, where: Any | Callable[[int, Mapping[str, Any]], object], *, device: Any = None
) -> Array:
    """The mean of some rows. `where` is a mask, or a function of a row's index and its metadata:
    a mapping with its entry of each field.

    >>> stack = phalanx.Stack(np.array([[1.0], [3.0], [90.0]]), fields={"key": [7, 7, 8]})
    >>> conditional_mean(stack, lambda index, meta: meta["key"] == 7)
    array([2.])
    """
    columns = _Columns(x, device)
    if callable(where):
        stack = columns.stack
        shared, fields = (stack.meta, dict(stack.fields)) if stack is not None else ({}, {})
        rows = (shared | {k: v[i] for k, v in fields.items()} for i in range(columns.n))
        where = [bool(where(i, meta)) for i, meta in enumerate(rows)]
    mask = columns.per_row(where, "where")
    if mask.ndim != 1 or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise PhalanxError("where must be a mask, with True or False for each row, or a function.")
    if not mask.any():
        raise PhalanxError(f"The selection is empty: where holds for none of {columns.n:,} rows.")
    return columns.result(columns.moments(mask.astype(np.int64) - 1).mean[0])


def group_means(x: Any, labels: Any, *, device: Any = None) -> dict[Any, Array]:
    """The mean row for each label, in sorted order. `labels` has one a row, or names a field.

    >>> group_means(np.array([[1.0], [9.0], [3.0]]), ["a", "b", "a"])
    {'a': array([2.]), 'b': array([9.])}
    """
    columns = _Columns(x, device)
    keys, codes = columns.groups(labels)
    return dict(zip(keys, columns.result(columns.moments(codes, len(keys)).mean), strict=True))


def subtract(a: Any, b: Any, *, device: Any = None) -> Array:
    """a - b in float64, which never wraps. Each is a row or a stack; a row meets every row.

    >>> subtract(np.array([1], np.uint8), np.array([3], np.uint8))
    array([-2.])
    """
    flat = [not isinstance(each, Stack) and np.ndim(each) == 1 for each in (a, b)]
    left, right = (
        _Columns(
            (each if arrays.is_tensor(each) else np.asarray(each))[None] if row else each, device
        )
        for each, row in zip((a, b), flat, strict=True)
    )
    if left.d != right.d or (left.n != right.n and 1 not in (left.n, right.n)):
        raise PhalanxError(
            f"Cannot subtract {right.n:,} × {right.d:,} values from {left.n:,} × {left.d:,}."
        )
    lead = right if right.home not in (None, "cpu") else left
    with np.errstate(over="ignore", invalid="ignore"):
        difference = lead.backend.exact(left.array[:]) - lead.backend.exact(right.array[:])
    return lead.result(difference[0] if all(flat) else difference)


def pearson(x: Any, y: Any, *, device: Any = None) -> Array:
    """Each column's correlation with y: d values for y of length n, and k × d for y of n × k.
    It is NaN where either is constant.

    >>> pearson(np.array([[1.0, 4.0], [2.0, 2.0], [3.0, 0.0]]), [0, 1, 2]).round(9)
    array([ 1., -1.])
    """
    columns = _Columns(x, device)
    given = columns.per_row(y, "y")
    if given.ndim > 2 or not given.size or not arrays.is_numeric(arrays.dtype_of(given)):
        raise PhalanxError(f"y must hold n or n × k numbers, not {given.dtype} of {given.shape}.")
    if columns.n < 2:
        raise PhalanxError("A correlation needs at least 2 rows.")
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        targets = given.reshape(columns.n, -1).astype(FLOAT64)
        targets -= targets[0].copy()
        targets -= targets.mean(axis=0)
        lengths = np.sqrt(np.einsum("ij,ij->j", targets, targets))
        found = columns.moments(targets=targets)
        r = found.products / columns.backend.exact(lengths[:, None]) / found.squares**0.5
    return columns.result((r[0] if given.ndim == 1 else r).clip(-1, 1))


def welch_t(a: Any, b: Any, *, device: Any = None) -> Array:
    """Welch's t for each column: (mean a - mean b) / √(var a / n_a + var b / n_b), with sample
    variances.

    >>> welch_t(np.array([[3.0], [5.0]]), np.array([[1.0], [1.0]]))
    array([3.])
    """
    left = _Columns(a, device)
    right = _Columns(b, device or left.home)
    if left.d != right.d:
        raise PhalanxError(f"The rows of a have {left.d:,} values, but those of b {right.d:,}.")
    if min(left.n, right.n) < 2:
        raise PhalanxError(f"welch_t needs 2 rows on each side, not {left.n} and {right.n}.")
    first, second = left.moments(), right.moments()
    other = (left.backend.exact(part[0]) for part in (second.mean, second.squares))
    return left.result(_welch((left.n, first.mean[0], first.squares[0]), (right.n, *other)))


def _welch(*groups: tuple[Any, ...]) -> Array:
    """From two groups' counts, means and sums of squared deviations."""
    with np.errstate(invalid="ignore", divide="ignore"):
        first, second = (squares / (count - 1) / count for count, _, squares in groups)
        return (groups[0][1] - groups[1][1]) / (first + second) ** 0.5

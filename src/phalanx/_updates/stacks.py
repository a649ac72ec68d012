"""What the rest of Phalanx may do with a `Stack`, beyond its public methods.

A stack reads its rows from a source of column blocks, and remembers the stack that it was made
from, so that a result can be traced back to the clients. Users see neither.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phalanx._compute.base import Backend, Mixing
from phalanx._compute.sources import Source
from phalanx._core.arrays import Array, Floats
from phalanx._updates.layout import TreeLayout
from phalanx._updates.stack import Stack, Trace

Ids = Sequence[Hashable] | None


def over(source: Source, ids: Ids = None, layout: TreeLayout | None = None) -> Stack:
    """A stack over a source whose values stay as they are for as long as it is used."""
    return Stack._over(source, ids, layout)


def with_array(stack: Stack, array: Array) -> Stack:
    """A stack of another array, with the metadata, fields and layers of `stack`."""
    other = Stack(array, stack.meta, fields=stack.fields)
    other._layout = stack._layout
    return other


def source_of(stack: Stack) -> Source:
    """The source that the stack reads its rows from."""
    return stack._source


def backend_of(stack: Stack) -> Backend:
    """The back end that computes on the stack's device."""
    return stack._backend


def layout_of(stack: Stack) -> TreeLayout | None:
    """The layout that names the stack's columns, if it has one."""
    return stack._layout


def row_source(stack: Stack, vector: Array) -> Source:
    """A vector as a source of one row on the stack's device. Raises if its length is another."""
    return stack._row(vector)


def per_row(stack: Stack, values: ArrayLike) -> Floats:
    """The values in float64 on the host. Raises unless there is one for each row."""
    return stack._per_row(values)


def finite_rows(stack: Stack) -> NDArray[np.bool_]:
    """Which rows have a finite squared norm."""
    return np.isfinite(stack._squares())


def note_squares(stack: Stack, squares: Floats) -> None:
    """Give a new stack its rows' squared norms, so that screening need not read them."""
    stack._known = {"squares": squares}


def safe_scale(stack: Stack) -> float:
    """A factor that keeps sums of the rows' squared distances finite."""
    return stack._scale()


def derived(stack: Stack, source: Source, ids: Ids, trace: Trace | None = None) -> Stack:
    """A stack of rows that were made from `stack`.

    `trace` turns shares of the new rows into shares of the old. Without it, they are the same.
    """
    return stack._derive(source, ids) if trace is None else stack._derive(source, ids, trace)


def mixed(stack: Stack, mixing: Mixing, ids: Ids) -> Stack:
    """A stack whose rows are the given mixtures of the rows of `stack`."""
    return stack._mixed(mixing, ids)


def with_weights(stack: Stack, weights: Floats | None) -> Stack:
    """The same rows with these weights. What has been computed of the rows is shared."""
    weighted = stack._derive(stack._source, stack.ids)
    weighted._known = stack._known
    weighted.weights = weights
    return weighted


def record_influence(stack: Stack, is_wanted: bool) -> None:
    """Say whether rank statistics of this stack, and of those made from it, count the rows used."""
    stack._explain = is_wanted


def mark_recoded(stack: Stack) -> None:
    """Note that the stack's columns are no longer the model's, so that it has no layers."""
    stack._recoded = True


def descends_from(stack: Stack, origin: Stack) -> bool:
    """Whether `stack` is `origin`, or was made from it in any number of steps."""
    while stack is not origin and stack._parent is not None:
        stack = stack._parent[0]
    return stack is origin


def traced_parts(row: Stack, origin: Stack) -> Floats:
    """The part of each of `origin`'s rows in a result that descends from it, on any scale."""
    parts = np.ones(1)
    while row is not origin:
        assert row._parent is not None
        row, trace = row._parent
        parts = trace(parts)
        parts = parts / (parts.max() or 1.0)
    return parts

"""Means of many large groups of rows, with the sums that the groups share made once.

The rows are cut into short runs. A run's part in any group is one of few partial sums, so these go
in a table, and a group adds one entry a run (the method of Arlazarov, Dinic, Kronrod and Faradžev).
Nothing is subtracted: a group's sum is of its own rows alone, however large the others are.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from phalanx._compute.cpu import ranks, simd
from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.simd import _INT64, _at, _index, _instruction, _splat, at, pointer
from phalanx._core.arrays import Floats, Indices

COLUMNS = 32
_ENTRY = ir.VectorType(ir.DoubleType(), COLUMNS)
_TABLE = 512
"""About how many entries are made before the groups take their parts, so that they fit a cache."""
_STRIP_VALUES = 1 << 14
"""About how many means are made before they are ranked, so that they stay in a cache."""


class GroupPlan(NamedTuple):
    """The order in which to add rows, so that groups share their partial sums."""

    rows: Indices
    """In the order of use: a row, and where its `parents` end."""
    parents: Any
    """Each new entry of the table is one of these plus the row. Entry 0 is zero."""
    tables: Indices
    """For each table, where its rows end, and how many runs it has."""
    picks: Any
    """For each table, group and run, the entry to add."""


@kernel
def is_mask(matrix: Floats) -> bool:
    return bool(((matrix == 0) | (matrix == 1)).all())


@kernel
def plan(mask: Floats) -> GroupPlan:
    """Plan the shared sums for a groups × rows mask."""
    members = (mask == 1).T.copy()
    groups, n = mask.shape
    counts = np.array([np.count_nonzero(members[row]) for row in range(n)])
    order = np.argsort(np.minimum(counts, groups - counts), kind="mergesort")
    order = order[counts[order] > 0]
    rows = np.empty((len(order), 2), np.int64)
    tables = np.empty((len(order), 2), np.int64)
    parents = np.empty(counts.sum(), np.int32)
    picks = np.empty(len(order) * groups, np.int32)
    run_entries = np.zeros((min(len(order), _TABLE), groups), np.int32)
    child = np.zeros(len(parents) + 1, np.int32)
    entries = first = picked = count = runs = k = 0
    while k < len(order):
        current = run_entries[runs]
        cost = groups
        length = 0
        current[:] = 0
        while k < len(order):
            start, inside = entries, members[order[k]]
            for g in range(groups):
                if inside[g] and child[current[g]] == 0:
                    parents[entries] = current[g]
                    child[current[g]] = entries - first + 1
                    entries += 1
            worth = length == 0 or 2 * (entries - start) * length <= cost
            for g in range(groups if worth else 0):
                current[g] = child[current[g]] if inside[g] else current[g]
            child[parents[start:entries]] = 0
            if not worth:  # One more row would cost this run more than its rows do on average.
                entries = start
                break
            rows[k, 0], rows[k, 1] = order[k], entries
            cost = cost + 2 * (entries - start)
            length = length + 1
            k = k + 1
        runs += 1
        if entries - first >= _TABLE or k == len(order):
            picks[picked : picked + groups * runs] = run_entries[:runs].T.copy().ravel()
            tables[count, 0], tables[count, 1] = k, runs
            picked = picked + groups * runs
            count = count + 1
            first = entries
            runs = 0
    return GroupPlan(rows, parents[:entries].copy(), tables[:count].copy(), picks[:picked].copy())


def _entry(builder: Any, table: Any, number: Any) -> Any:
    return _at(builder, table, _index(builder, (number, COLUMNS)), _ENTRY)


def _listed(builder: Any, table: Any, numbers: Any, place: Any) -> Any:
    number = builder.sext(builder.load(builder.gep(numbers, [place])), _INT64)
    return builder.load(_entry(builder, table, number), align=64)


@_instruction(types.void)
def _extend(builder: Any, table: Any, first: Any, parents: Any, count: Any, row: Any) -> None:
    """Make `count` entries from `first` on."""
    x = builder.load(
        _at(builder, row, _INT64(0), ir.VectorType(row.type.pointee, COLUMNS)), align=1
    )
    x = x if x.type == _ENTRY else builder.fpext(x, _ENTRY)
    with cgutils.for_range(builder, count) as loop:
        total = builder.fadd(_listed(builder, table, parents, loop.index), x)
        builder.store(total, _entry(builder, table, builder.add(first, loop.index)), align=64)


@_instruction(types.void)
def _gather(
    builder: Any, table: Any, picks: Any, count: Any, start: Any, out: Any, *divisor: Any
) -> None:
    """`out` = `start` plus `count` entries, over the divisor if there is one."""
    first = builder.load(_entry(builder, start, _INT64(0)), align=64)
    slot = cgutils.alloca_once_value(builder, first)
    with cgutils.for_range(builder, count) as loop:
        entry = _listed(builder, table, picks, loop.index)
        builder.store(builder.fadd(builder.load(slot), entry), slot)
    total = builder.load(slot)
    total = builder.fdiv(total, _splat(builder, divisor[0], _ENTRY)) if divisor else total
    builder.store(total, _entry(builder, out, _INT64(0)), align=1)


@kernel
def means(
    addresses: Indices, like: Any, width: int, plan: GroupPlan, divisors: Floats, out: Floats
) -> None:
    """Write each group's mean into `out`, which has room for whole tiles of columns."""
    rows, parents, tables, picks = plan
    groups, stride = out.shape
    ends = rows[tables[:, 0] - 1, 1]
    table = scratch((max(ends[0], np.diff(ends).max() if len(ends) > 1 else 0) + 1) * COLUMNS, out)
    sums = scratch(groups * COLUMNS * (len(ends) > 1), out)
    last = np.zeros(COLUMNS, like.dtype)
    size = COLUMNS * like.itemsize
    zero = at(table, 0)
    for lo in range(0, width, COLUMNS):
        k = entries = picked = 0
        for t in range(len(tables)):
            first, runs = entries, tables[t, 1]
            while k < tables[t, 0]:
                address = addresses[rows[k, 0]] + lo * like.itemsize
                for line in range(0, size, 64):
                    simd.prefetch(address + 2 * size + line)
                x = pointer(address, like)
                if lo + COLUMNS > width:  # A whole entry would reach past the end of the row.
                    for j in range(width - lo):
                        last[j] = x[j]
                    x = at(last, 0)
                _extend(zero, entries - first + 1, at(parents, entries), rows[k, 1] - entries, x)
                entries, k = rows[k, 1], k + 1
            for g in range(groups):
                group_picks = at(picks, picked + g * runs)
                partial = at(sums, g * COLUMNS)
                start = partial if t else zero
                if t < len(tables) - 1:
                    _gather(zero, group_picks, runs, start, partial)
                else:
                    _gather(zero, group_picks, runs, start, at(out, g * stride + lo), divisors[g])
            picked += groups * runs
    keep_alive(table, sums, last)


@kernel
def window_of_means(
    addresses: Indices,
    like: Any,
    plan: GroupPlan,
    divisors: Floats,
    program: Indices,
    window: tuple[int, int, int],
    kept: Floats,
    out: Floats,
) -> None:
    """`ranks.window_mean` of the groups' means, which are made one strip of columns at a time."""
    groups = len(divisors)
    width = max(_STRIP_VALUES // groups // COLUMNS, 8) * COLUMNS
    stride = width + simd.LANES  # Or the rows would share cache sets.
    strip = scratch(groups * stride, out).reshape(groups, stride)
    rows = np.int64(strip.ctypes.data) + strip.strides[0] * np.arange(groups)
    for lo in range(0, len(out), width):
        into = out[lo : lo + width]
        means(addresses + lo * like.itemsize, like, len(into), plan, divisors, strip)
        ranks.window_mean(rows, out[:0], rows, program, *window, kept, into)
    keep_alive(strip)

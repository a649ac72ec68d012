"""Sorting networks."""

import functools

import numpy as np

from phalanx._core.arrays import Indices

MAX_NETWORK = 4096
"""Above this many rows, columns are sorted one by one: the network's tile would leave the cache."""


@functools.lru_cache(maxsize=64)
def network(n: int, low: int, high: int, run: int) -> Indices:
    """The comparators of Batcher's odd-even merge sort on n wires that are already sorted in runs
    of `run`, a power of two. Those that ranks low to high - 1 do not depend on are left out.

    >>> network(4, 0, 4, 1).tolist()
    [[0, 1], [2, 3], [0, 2], [1, 3], [1, 2]]
    """
    layers, wires = [np.empty((0, 2), np.int64)], np.arange(n)
    while run < n:
        gap = run
        while gap:
            same_merge = wires // (2 * run) == (wires + gap) // (2 * run)
            first = wires[same_merge & (wires + gap < n) & (wires // gap % 2 == (gap != run))]
            layers.append(np.stack([first, first + gap], axis=1))
            gap //= 2
        run *= 2
    needed = (wires >= low) & (wires < high)
    for k in reversed(range(len(layers))):
        layers[k] = layers[k][needed[layers[k]].any(axis=1)]
        needed[layers[k]] = True
    return np.concatenate(layers).astype(np.int64)


KEEP_LESS, KEEP_MORE, SWITCH = range(3)


@functools.lru_cache(maxsize=64)
def program(n: int, low: int, high: int, run: int) -> Indices:
    """`network` for a machine that holds one wire in registers, since storing a wire costs more
    than comparing it. Comparators are ordered so that each shares a wire with the last, if it can.

    A step is (kind, load, store). SWITCH stores the held wire and loads another; the others load
    a wire, compare it with the held one, keep one result and store the other. Wire 0 is held first.
    """
    pairs = network(n, low, high, run).tolist()
    waiting: list[list[int]] = [[] for _ in range(n)]
    for k in reversed(range(len(pairs))):
        for wire in pairs[k]:
            waiting[wire].append(k)

    def ready(wire: int) -> bool:
        return bool(waiting[wire]) and len({waiting[w][-1] for w in pairs[waiting[wire][-1]]}) == 1

    steps, held, done = [], 0, [False] * len(pairs)
    for first in range(len(pairs)):
        if done[first]:
            continue
        steps.append((SWITCH, pairs[first][0], held))
        held = pairs[first][0]
        while ready(held):
            k = waiting[held][-1]
            (a, b), done[k] = pairs[k], True
            del waiting[a][-1], waiting[b][-1]
            other, held = a + b - held, a if ready(a) else b
            steps.append((KEEP_LESS if held == a else KEEP_MORE, other, a + b - held))
    return np.array([*steps, (SWITCH, held, held)], np.int64)

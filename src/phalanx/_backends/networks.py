"""Sorting networks."""

import functools

import numpy as np

from phalanx._backends.arrays import Indices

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

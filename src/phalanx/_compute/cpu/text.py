"""A convolution along texts and its maximum over time, forwards and backwards.

A batch holds most of its tokens several times, so each token's vector is multiplied only once.
`vectors` is tokens × channels, and `places` is rows × time, with the token that stands at each.
`filters` is width × filters × channels. All values are float32.
"""

from typing import Any

import numpy as np

from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.products import product, workspace
from phalanx._compute.cpu.simd import at
from phalanx._core.arrays import Indices


@kernel
def transposed(matrix: Any) -> Any:
    """A contiguous copy, for a matrix with few rows or few columns."""
    height, width = matrix.shape
    out = np.empty((width, height), np.float32)
    source, target = at(matrix, 0), at(out, 0)
    if height < width:
        for i in range(height):
            for j in range(width):
                target[j * height + i] = source[i * width + j]
    else:
        for j in range(width):
            for i in range(height):
                target[j * height + i] = source[i * width + j]
    return out


@kernel
def _add_scaled(target: Any, source: Any, factor: Any, count: int) -> None:
    for j in range(count):
        target[j] += factor * source[j]


@kernel
def convolved(vectors: Any, places: Indices, filters: Any, biases: Any) -> Any:
    """The outputs, as rows × time × filters."""
    width, count, channels = filters.shape
    line = width * count
    products = np.empty((len(vectors), line), np.float32)
    c = np.int64(products.ctypes.data), line, 1
    a = np.int64(vectors.ctypes.data), channels, 1
    b = np.int64(filters.ctypes.data), 1, channels
    product(c, 0.0, a, b, len(vectors), line, channels, workspace())
    rows, length = len(places), places.shape[1] - width + 1
    outputs = np.empty((rows, length, count), np.float32)
    for row in range(rows):
        for time in range(length):
            total = at(outputs, (row * length + time) * count)
            for which in range(count):
                total[which] = biases[which]
            for offset in range(width):
                part = at(products, places[row, time + offset] * line + offset * count)
                _add_scaled(total, part, np.float32(1), count)
    keep_alive(products)
    return outputs


@kernel
def maxima(outputs: Any) -> tuple[Any, Any]:
    """Each filter's greatest output in each row, and its time. As in torch, NaN wins, and so does
    the first of equals."""
    rows, length, count = outputs.shape
    tops, winners = outputs[:, 0].copy(), np.zeros((rows, count), np.int32)
    for row in range(rows):
        top, winner = at(tops, row * count), at(winners, row * count)
        for time in range(1, length):
            values = at(outputs, (row * length + time) * count)
            for which in range(count):
                value, best = values[which], top[which]
                wins = (value > best) | ((value != value) & (best == best))
                top[which] = value if wins else best
                winner[which] = np.int32(time) if wins else winner[which]
    return tops, winners.astype(np.int64)


@kernel
def lone_winners(slopes: Any) -> tuple[Any, Any, bool]:
    """From errors of rows × filters × time, each filter's one time with an error, and that error.
    The last result says whether those are all: no filter has two errors in one row."""
    rows, count, length = slopes.shape
    winners, errors = np.empty((rows, count), np.int64), np.empty((rows, count), np.float32)
    for row in range(rows):
        for which in range(count):
            values = at(slopes, (row * count + which) * length)
            found = winner = 0
            for time in range(length):
                found += values[time] != 0
                winner += time * (values[time] != 0)
            if found > 1:
                return winners, errors, False
            winners[row, which], errors[row, which] = winner, values[winner]
    return winners, errors, True


@kernel
def gradients(
    vectors: Any, places: Indices, filters: Any, winners: Indices, errors: Any
) -> tuple[Any, Any]:
    """Of the vectors and the filters, from the `errors` of the outputs at the times `winners`."""
    width, count, channels = filters.shape
    of_vectors, of_filters = np.zeros_like(vectors), np.zeros_like(filters)
    for which in range(count):
        for row in range(len(places)):
            error = errors[row, which]
            for offset in range(width if error != 0 else 0):
                token = places[row, winners[row, which] + offset] * channels
                tap = (offset * count + which) * channels
                _add_scaled(at(of_filters, tap), at(vectors, token), error, channels)
                _add_scaled(at(of_vectors, token), at(filters, tap), error, channels)
    return of_vectors, of_filters

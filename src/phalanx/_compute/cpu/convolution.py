"""Pooling, and the gradients of a convolution whose errors are mostly zero.

Behind a maximum, only the winning output has an error: one in four under pooling by 2. Going back
through those alone saves most of the multiplications.

Images are float32, and rows × height × width × channels. A window is then a few runs of values,
one for each of its lines. The errors come as two arrays of rows × maxima × filters: `starts` has
where each winning window starts among the input's values, and `errors` has its error.
"""

from typing import Any

import numpy as np

from phalanx._compute.cpu import simd
from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.linear import scratch
from phalanx._compute.cpu.simd import GATHERED, LANES, at

Shape = tuple[int, ...]
_VECTOR = 2 * LANES
_AT_ONCE = 32
"""About how many windows are summed in registers. Their rows stay in the first cache."""


@kernel
def _greater(a: Any, b: Any) -> Any:
    """NaN wins, as in torch."""
    return b if (b > a) | (b != b) else a


@kernel
def _copy(target: Any, source: Any, count: int) -> None:
    for j in range(count):
        target[j] = source[j]


@kernel
def rectified_maxima(images: Any, out: Any) -> None:
    """Fill `out` with the ReLU of the maximum of each 2 × 2 square."""
    rows, height, width, channels = images.shape
    line = width * channels
    upright, squares = np.empty(line, np.float32), np.empty(line, np.float32)
    for row in range(rows):
        for y in range(height // 2):
            upper = at(images, (row * height + 2 * y) * line)
            lower = at(images, (row * height + 2 * y + 1) * line)
            for j in range(line):
                upright[j] = _greater(upper[j], lower[j])
            right = at(upright, channels)
            for j in range(line - channels):
                squares[j] = _greater(np.float32(0), _greater(upright[j], right[j]))
            for x in range(width // 2):
                source = at(squares, 2 * x * channels)
                target = at(out, ((row * (height // 2) + y) * (width // 2) + x) * channels)
                _copy(target, source, channels)


@kernel
def pooling_winners(outputs: Any, maxima: Any, slopes: Any, shape: Shape) -> tuple[Any, Any]:
    """The starts and errors behind `rectified_maxima`, for an input of this shape. Of equal
    outputs, the first wins."""
    rows, height, width, count = maxima.shape
    line = outputs.shape[2] * count
    across, down = np.int32(shape[3]), np.int32(shape[2] * shape[3])
    starts = np.empty((rows, height * width, count), np.int32)
    errors = np.empty(starts.shape, np.float32)
    for row in range(rows):
        for y in range(height):
            for x in range(width):
                first = (row * outputs.shape[1] + 2 * y) * line + 2 * x * count
                upper, lower = at(outputs, first), at(outputs, first + line)
                cell = ((row * height + y) * width + x) * count
                tops, found = at(maxima, cell), at(starts, cell)
                corner = np.int32((row * shape[1] + 2 * y) * down + 2 * x * across)
                for j in range(count):
                    is_past_first = upper[j] != tops[j]
                    is_lower = is_past_first & (upper[j + count] != tops[j])
                    is_right = is_past_first & (~is_lower | (lower[j] != tops[j]))
                    found[j] = corner + down * is_lower + across * is_right
    tops, given, kept = at(maxima, 0), at(slopes, 0), at(errors, 0)
    for j in range(errors.size):
        kept[j] = given[j] if tops[j] != 0 else np.float32(0)
    return starts, errors


@kernel
def _vector_offsets(image: Shape, window: Shape) -> tuple[Any, Any]:
    """Where a window's vectors lie in the images, and in a packed filter. There, each line is
    padded to whole vectors, and those to whole groups."""
    per_line = -(-window[2] * window[3] // _VECTOR)
    used = window[1] * per_line
    in_images = np.zeros(-(-used // GATHERED) * GATHERED, np.int64)
    for k in range(used):
        in_images[k] = k // per_line * image[2] * image[3] + k % per_line * _VECTOR
    return in_images, np.arange(len(in_images)) * _VECTOR


@kernel
def _zeros(size: int) -> Any:
    """With a vector to spare, since a window's last vector reaches past its end."""
    return scratch(size + _VECTOR, np.empty(0, np.float32))


@kernel
def _copy_lines(filters: Any, packed: Any, size: int, into_packed: bool) -> None:
    """Copy filters to their packed form, in which each takes `size` values, or back from it."""
    count, lines, width, channels = filters.shape
    run = width * channels
    padded_run = -(-run // _VECTOR) * _VECTOR
    for which in range(count):
        for line in range(lines):
            plain = at(filters, (which * lines + line) * run)
            padded = at(packed, which * size + line * padded_run)
            target, source = (padded, plain) if into_packed else (plain, padded)
            _copy(target, source, run)


@kernel
def filter_gradient(starts: Any, errors: Any, images: Any, shape: Shape) -> Any:
    """The gradient of filters of this shape: filters × height × width × channels."""
    count = shape[0]
    in_images, in_filter = _vector_offsets(images.shape, shape)
    size = len(in_filter) * _VECTOR
    values, packed = _zeros(images.size), _zeros(count * size)
    copy = at(values, 0)
    _copy(copy, at(images, 0), images.size)
    windows = errors.size // count
    for lo in range(0, windows, _AT_ONCE):
        for which in range(count):
            entries = at(starts, lo * count + which), at(errors, lo * count + which), count
            for k in range(0, len(in_filter), GATHERED):
                places = at(packed, which * size), at(in_filter, k), copy, at(in_images, k)
                simd.add_gathered(*places, *entries, min(_AT_ONCE, windows - lo))
    gradient = np.empty(shape, np.float32)
    _copy_lines(gradient, packed, size, False)
    keep_alive(values, packed, in_images, in_filter)
    return gradient


@kernel
def image_gradient(starts: Any, errors: Any, filters: Any, shape: Shape) -> Any:
    """The gradient of images of this shape. The filters that won at one place are added at once."""
    count, _, _, channels = filters.shape
    in_images, in_filter = _vector_offsets(shape, filters.shape)
    size = len(in_filter) * _VECTOR
    area = shape[1] * shape[2]
    packed, gradient = _zeros(count * size), _zeros(shape[0] * area * channels)
    _copy_lines(filters, packed, size, True)
    won, factors = np.empty((area, count), np.int32), np.empty((area, count), np.float32)
    for row in range(shape[0]):
        first = row * area * channels
        totals = np.zeros(area, np.int64)
        for cell in range(starts.shape[1]):
            for which in range(count):
                place = np.uint32(starts[row, cell, which] - first) // np.uint32(channels)
                won[place, totals[place]] = which * size
                factors[place, totals[place]] = errors[row, cell, which]
                totals[place] += errors[row, cell, which] != 0
        for spot in np.nonzero(totals)[0]:
            entries = at(won, spot * count), at(factors, spot * count), 1, totals[spot]
            window = at(gradient, first + spot * channels)
            for k in range(0, len(in_filter), GATHERED):
                simd.add_gathered(
                    window, at(in_images, k), at(packed, 0), at(in_filter, k), *entries
                )
    keep_alive(packed, won, factors, in_images, in_filter)
    return gradient[: shape[0] * area * channels].reshape(shape)

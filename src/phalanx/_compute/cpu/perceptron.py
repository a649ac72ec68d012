"""Dense layers and ReLU under cross-entropy, forwards and backwards, each in one call.

Threads then need no turns in the interpreter, which for a small model cost as much as its products.
A row of `layers` holds one layer's inputs and outputs, where its weights and its biases (or -1)
start in the model's vector, and whether ReLU follows.
"""

from typing import Any

import numpy as np

from phalanx._compute.cpu.jit import keep_alive, kernel
from phalanx._compute.cpu.products import product, workspace
from phalanx._compute.cpu.simd import at, pointer, prefetch
from phalanx._core.arrays import Indices

IGNORED = -100
"""The label that torch's cross-entropy passes over."""
_FETCHED = 1024
"""So many bytes of a row are asked for ahead. The processor follows a longer row by itself."""


@kernel
def _address(array: Any) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@kernel
def _activations(x: Any, weights: Any, layers: Indices, space: Any) -> list[Any]:
    """The input, followed by each layer's output."""
    activations = [x]
    for inputs, outputs, start, biases, rectified in layers:
        out = np.empty((len(x), outputs), np.float32)
        a = (_address(activations[-1]), inputs, 1)
        b = (_address(weights) + 4 * start, 1, inputs)
        product((_address(out), outputs, 1), 0.0, a, b, len(x), outputs, inputs, space)
        for i in range(len(x)):
            row = at(out, i * outputs)
            bias = at(weights, biases)
            for j in range(outputs if biases >= 0 else 0):
                row[j] += bias[j]
            for j in range(outputs if rectified else 0):
                row[j] = np.float32(0) if row[j] < 0 else row[j]
        activations.append(out)
    return activations


@kernel
def forward(x: Any, weights: Any, layers: Indices) -> Any:
    return _activations(x, weights, layers, workspace())[-1]


@kernel
def _errors(logits: Any, labels: Indices, scales: Any) -> Any:
    """The slope of each row's cross-entropy, times its scale."""
    errors = np.zeros_like(logits)
    for i in range(len(logits)):
        if labels[i] == IGNORED:
            continue
        top, total = logits[i].max(), 0.0
        for j in range(logits.shape[1]):
            errors[i, j] = np.exp(logits[i, j] - top)
            total += errors[i, j]
        for j in range(logits.shape[1]):
            errors[i, j] = (errors[i, j] / total - (j == labels[i])) * scales[i]
    return errors


@kernel
def add_gradients(
    out: Any,
    rows: Indices,
    beta: float,
    x: Any,
    labels: Indices,
    scales: Any,
    offsets: Any,
    weights: Any,
    layers: Indices,
) -> bool:
    """Each of `rows` of `out` becomes beta times itself, plus the gradient of the scaled losses of
    its share of `x`. `offsets` is empty, or its rows are added to the logits of equal shares of
    `x`. False, with nothing changed, if a label is no class."""
    for label in labels:
        if label != IGNORED and not 0 <= label < layers[-1, 1]:
            return False
    space = workspace()
    batch = len(x) // len(rows)
    keep = np.float32(beta)
    activations = _activations(x, weights, layers, space)
    logits = activations[-1].copy()  # A last ReLU's slope goes by the outputs as they were.
    for i in range(len(x) if len(offsets) else 0):
        share = i * len(offsets) // len(x)
        for j in range(logits.shape[1]):
            logits[i, j] += offsets[share, j]
    errors = _errors(logits, labels, scales)
    for depth in range(len(layers) - 1, -1, -1):
        inputs, outputs, start, biases, rectified = layers[depth]
        slopes = at(errors, 0)
        activated = at(activations[depth + 1], 0)
        sums = np.empty(outputs, np.float32)
        for j in range(errors.size if rectified else 0):
            slopes[j] = np.float32(0) if activated[j] <= 0 else slopes[j]
        for client, row in enumerate(rows):
            gradient = _address(out) + row * out.strides[0]
            first = client * batch
            a = _address(errors) + 4 * first * outputs, 1, outputs
            b = _address(activations[depth]) + 4 * first * inputs, inputs, 1
            product((gradient + 4 * start, inputs, 1), beta, a, b, outputs, inputs, batch, space)
            sums[:] = 0
            into = pointer(gradient + 4 * biases, x)
            for i in range(first, first + batch):
                slope = at(errors, i * outputs)
                for j in range(outputs):
                    sums[j] += slope[j]
            for j in range(outputs if biases >= 0 else 0):
                into[j] = keep * into[j] + sums[j] if keep else sums[j]
        if depth:
            below = np.empty((len(x), inputs), np.float32)
            a = (_address(errors), outputs, 1)
            b = (_address(weights) + 4 * start, inputs, 1)
            product((_address(below), inputs, 1), 0.0, a, b, len(x), inputs, outputs, space)
            keep_alive(errors)
            errors = below
    keep_alive(activations, errors)
    return True


@kernel
def add_own_gradients(
    out: Any,
    rows: Indices,
    beta: float,
    x: Any,
    labels: Indices,
    scales: Any,
    offsets: Any,
    weights: Any,
    layers: Indices,
) -> bool:
    """As `add_gradients`, where `weights` has a row for each client."""
    batch = len(x) // len(rows)
    for i in range(len(rows)):
        lo, hi = i * batch, (i + 1) * batch
        arguments = x[lo:hi], labels[lo:hi], scales[lo:hi], offsets[i : i + 1], weights[i]
        if not add_gradients(out, rows[i : i + 1], beta, *arguments, layers):
            return False
    return True


@kernel
def standardised(x: Any, mean: Any, deviation: Any) -> Any:
    """Each row less `mean`, over `deviation`."""
    out = np.empty_like(x)
    width = x.shape[1]
    for i in range(len(x)):
        source = at(x, i * width)
        into = at(out, i * width)
        for j in range(width):
            into[j] = (source[j] - mean[j]) / deviation[j]
    return out


@kernel
def pixels(stored: Any, rows: Indices) -> Any:
    """Some rows of bytes, scaled to [0, 1]."""
    width = stored.shape[1]
    out = np.empty((len(rows), width), np.float32)
    for i, row in enumerate(rows):
        if not 0 <= row < len(stored):
            raise IndexError("A row is out of range.")
        following = _address(stored) + rows[min(i + 2, len(rows) - 1)] * width
        for byte in range(0, min(width, _FETCHED), 64):
            prefetch(following + byte)
        source = at(stored, row * width)
        into = at(out, i * width)
        for j in range(width):
            into[j] = np.float32(source[j]) / np.float32(255)
    return out

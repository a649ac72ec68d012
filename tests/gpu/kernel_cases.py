"""Each Triton kernel against its oracle, through the back end that launches it.

Run as a script with TRITON_INTERPRET=1, this needs no GPU.
"""

import numpy as np
import torch
from scipy.spatial.distance import cdist

from phalanx._compute import passes, tiles
from phalanx._compute.base import Window
from phalanx._compute.device import TorchBackend, kernels
from phalanx._compute.sources import Dense


def windows(n):
    f = n // 4
    median = passes.median_window(n)
    return [median, Window(f, n - f), median._replace(nearest=n - f), Window(f, n - f, n - f)]


def check(device, sizes):
    rng = np.random.default_rng(0)
    backend, plain = TorchBackend(device), TorchBackend("cpu")
    backend.kernels = kernels

    for dtype, shape in [("i1", (5, 3)), ("u1", (37, 300)), ("i2", (2100, 20)), ("f4", (70, 257))]:
        x = rng.integers(100, size=shape).astype(dtype) + (10**6 if dtype == "f4" else 0)
        found = tiles.moments(torch.tensor(x, device=device)[:, 1:], backend)
        np.testing.assert_allclose(found.mean[0].cpu(), x[:, 1:].mean(axis=0, dtype=float))
        np.testing.assert_allclose(
            found.squares[0].cpu() / len(x), x[:, 1:].var(axis=0, dtype=float)
        )

    for n, dtype in zip(sizes, ["f4", "f8"] * len(sizes), strict=False):
        x = rng.integers(-6, 7, size=(n, 131)).astype(dtype)  # Full of ties.
        block = torch.tensor(x, device=device)
        for window in windows(n):
            expected = np.sort(x, axis=0)[window.low : window.high].mean(axis=0, dtype=float)
            if window.nearest:
                order = np.argsort(abs(x - expected), axis=0, kind="stable")[: window.nearest]
                expected = np.take_along_axis(x, order, axis=0).mean(axis=0, dtype=float)
            np.testing.assert_allclose(
                backend.window_mean(block, window).cpu(), expected, atol=1e-12
            )
            kept = np.zeros((2, n))
            backend.window_mean(block, window, kept[0])
            plain.window_mean(torch.tensor(x), window, kept[1])
            np.testing.assert_allclose(*kept)

    x = (1e6 + rng.normal(size=(19, 600))).astype("f4")
    source, expected = Dense(torch.tensor(x, device=device), backend), cdist(x, x, "sqeuclidean")
    np.testing.assert_allclose(passes.pairs(source), expected, rtol=1e-12)
    np.testing.assert_allclose(passes.pairs(source, 17)[17:], expected[17:], rtol=1e-12)


if __name__ == "__main__":
    check("cpu", [1, 2, 19, 12])
    print("The kernels agree.")

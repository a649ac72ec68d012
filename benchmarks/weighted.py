"""The weighted rank rules beside their unweighted forms."""

import functools

import numpy as np
from timing import milliseconds, race, show

import phalanx


def main() -> None:
    rng, rows = np.random.default_rng(0), []
    for n, dtype in (100, "float32"), (100, "float64"), (23, "float32"):
        x, counts = (
            rng.standard_normal((n, 262_144), dtype),
            rng.permutation(np.geomspace(1, 100, n)),
        )
        for name in "median", "trimmed_mean":
            call = functools.partial(phalanx.aggregate, x, f=n // 5)
            ours, plain = race(
                {
                    "Phalanx": functools.partial(call, f"{name}(weighted=True)", weights=counts),
                    "plain": functools.partial(call, name),
                }
            ).values()
            times = *map(milliseconds, (ours, plain)), f"{ours / plain:.1f}×"
            rows.append([name, f"{n} × 262,144, {dtype}", *times])
    show("Weighted rules", ["Rule", "Stack", "Weighted, ms", "Plain, ms", "Ratio"], rows)

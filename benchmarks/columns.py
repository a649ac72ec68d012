"""`stats.mean_var` beside NumPy's mean plus variance, and pyecsca's CPU manager."""

import functools

import numpy as np
from pyecsca.sca.stacked_traces import CPUTraceManager, StackedTraces
from timing import milliseconds, race, show

from phalanx import stats


def main() -> None:
    rows = []
    for n, d in (100, 262_144), (10_000, 5_000), (1_000_000, 50):
        for dtype in np.float32, np.int16:
            x = (100 * np.random.default_rng(0).standard_normal((n, d), np.float32)).astype(dtype)
            contenders = {
                "Phalanx": functools.partial(stats.mean_var, x),
                "NumPy": lambda x=x: (x.mean(axis=0), x.var(axis=0)),
                "pyecsca": CPUTraceManager(StackedTraces(x)).average_and_variance,
            }
            ours, *others = race(contenders).values()
            ratios = [f"{milliseconds(t)} ({t / ours:.1f}×)" for t in others]
            rows.append([f"{n:,} × {d:,}", x.dtype.name, milliseconds(ours), *ratios])
    show("Mean and variance", ["Shape", "Type", "Phalanx, ms", "NumPy, ms", "pyecsca, ms"], rows)

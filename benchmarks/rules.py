"""Rules through the public `aggregate`, validation included, beside the fastest peer."""

import functools

import numpy as np
import torch
from peers import contenders
from timing import race, show, versus

import phalanx

RULES = [
    "median",
    "trimmed_mean",
    "meamed",
    "bulyan",
    "nnm+trimmed_mean",
    "geometric_median",
    "centered_clipping",
    "krum",
]
PAIRWISE = {"bulyan": 1, "geometric_median": 1, "krum": 1, "nnm+trimmed_mean": 3}
"""The multiply-adds that a rule needs, in units of n²d / 2."""


def floors(x: np.ndarray) -> tuple[float, float]:
    """Seconds for one read of the stack, and for n²d / 2 float64 multiply-adds at BLAS's rate."""
    square, tensor = np.ones((1500, 1500)), torch.from_numpy(x).view(-1)
    read = min(race({"sum": tensor.sum, "max": tensor.max}).values())
    rate = 1500**3 / race({"Phalanx": lambda: square @ square})["Phalanx"]
    return read, len(x) * x.size / 2 / rate


def table(n: int, d: int, rules: list[str]) -> None:
    x, f = np.random.default_rng(0).standard_normal((n, d), np.float32), n // 5
    read, pairs = floors(x)
    rows = []
    for rule in rules:
        if rule == "bulyan" and (n < 4 * f + 3 or n > 30):  # Flower's takes minutes beyond that.
            continue
        ours = functools.partial(phalanx.aggregate, x, rule, f=f)
        times = race({"Phalanx": ours, **contenders(rule, x, f)})
        floor = max(read, PAIRWISE.get(rule, 0) * pairs)
        rows.append(versus(rule, times, f"{times['Phalanx'] / floor:.1f}×"))
    header = ["Rule", "Phalanx, ms", "Fastest peer, ms", "Speed-up", "Over its floor"]
    show(f"n = {n}, d = {d:,}, f = {f}; one read takes {read * 1e3:.2g} ms", header, rows)


def main() -> None:
    table(100, 262_144, RULES)
    table(23, 1_048_576, RULES)
    table(10, 1_000, RULES)

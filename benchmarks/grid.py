"""Six rules at every shape of a grid, beside the fastest peer at each."""

import functools
import statistics

import numpy as np
from peers import contenders
from timing import milliseconds, race, show

import phalanx

RULES = ["median", "trimmed_mean", "krum", "geometric_median", "centered_clipping"]
RULES += ["nnm+trimmed_mean"]
CLIENTS, SIZES, MOST_BYTES = (10, 25, 50, 100, 300, 1000), (7850, 79_510, 1_000_003), 1e9
HOPELESS = 4
"""A peer that takes over a tenth of a second, and so many times the best peer's time, is not tried
on longer rows."""


def stack(n: int, d: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((n, d), np.float32)


def cells(n: int, sizes: list[int]) -> dict[tuple[str, int], tuple[float, float]]:
    """Our seconds and the fastest peer's, by rule and d."""
    found, dropped = {}, set()
    for d in sizes:
        x, f = stack(n, d), n // 5
        for rule in RULES:
            peers = {k: v for k, v in contenders(rule, x, f).items() if (rule, k) not in dropped}
            ours = functools.partial(phalanx.aggregate, x, rule, f=f)
            times = race({"Phalanx": ours, **peers}, turns=5)
            best = min(times[name] for name in peers)
            dropped |= {(rule, k) for k in peers if times[k] > max(0.1, HOPELESS * best)}
            found[rule, d] = times["Phalanx"], best
    return found


def main() -> None:
    rows, ratios = [], []
    for n in CLIENTS:
        sizes = [d for d in SIZES if 4 * n * d <= MOST_BYTES]
        found = cells(n, sizes)
        ratios += [theirs / ours for ours, theirs in found.values()]
        for d in sizes:
            times = (found[rule, d] for rule in RULES)
            shown = [f"{theirs / ours:.1f}× ({milliseconds(ours)})" for ours, theirs in times]
            rows.append([f"{n:,} × {d:,}", *shown])
    show("Speed-up over the fastest peer (and our ms), with f = n // 5", ["n × d", *RULES], rows)
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.1f}×, from {min(ratios):.1f}× to {max(ratios):.0f}×")

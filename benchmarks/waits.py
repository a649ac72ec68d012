"""What users wait for: an attacker who plans ahead, and defences that run the model."""

import statistics
import time

from timing import show

import phalanx
from phalanx._compute import threads

SKEWED = {"partition": "dirichlet(alpha=0.5)", "lr": 0.05, "explain": False, "progress": False}
LOOKAHEAD = [
    {"model": "mlp", "clients": 25, "byzantine": 5, "rule": "nnm+trimmed_mean"},
    {"model": "mlp", "clients": 20, "byzantine": 4, "rule": "momentum+geometric_median"},
    {"model": "mlp(hidden=64)", "clients": 31, "byzantine": 6, "rule": "median"},
    {"model": "mlp", "clients": 20, "byzantine": 4, "rule": "label_balance+momentum+normalize+caf"},
]


def seconds(**settings: object) -> float:
    started = time.perf_counter()
    phalanx.run(**settings)
    return time.perf_counter() - started


def lookahead() -> None:
    rows = []
    for case in LOOKAHEAD:
        settings = SKEWED | case
        seconds(**settings, attack="lookahead", rounds=2)
        attacks = ("none", "lookahead")
        turns = [[seconds(**settings, attack=a, rounds=100) for a in attacks] for _ in range(3)]
        clean, attacked = map(statistics.median, zip(*turns, strict=True))
        names = [f"`{case['model']}`", str(case["clients"]), f"`{case['rule']}`"]
        rows.append([*names, f"{clean:.2f}", f"{attacked:.2f}", f"{attacked / clean:.1f}"])
    header = ["Model", "Clients", "Defence", "Clean, s", "`lookahead`, s", "Ratio"]
    show("100 rounds under lookahead, beside the clean run", header, rows)


def model_defences() -> None:
    settings = {"model": "lenet", "clients": 12, "rounds": 5, "lr": 0.1, "progress": False}
    with threads.limited(1):
        seconds(**settings)
        rules = ("mean", "deepsight", "indicator", "indicator(skips_plateau=False)")
        rows = [[f"`{rule}`", f"{seconds(**settings, rule=rule):.1f}"] for rule in rules]
    show("Five rounds of lenet with 12 clients, on one thread", ["Rule", "s"], rows)

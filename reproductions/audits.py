"""The manual's tables of audits: python reproductions/audits.py [SETTING ...] --data FOLDER

The MNIST settings are those in which the recommended chain and the attacks' defaults were chosen,
at other seeds. The rest were first run afterwards. Runs are stored under --out, so an interrupted
table goes on where it was. FOLDER holds digits/digits.csv.gz from scikit-learn and
femnist/femnist_leaf.zip, 105 writers in LEAF's form. MNIST and Fashion-MNIST are downloaded unless
it holds those too.
"""

import argparse
import multiprocessing
import os
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import phalanx

Settings = dict[str, Any]
BEST = "label_balance(few=5)+momentum(beta=0.8)+normalize+caf"
RIVALS = ["fltrust", "boba", "momentum+caf", "momentum+geometric_median"]
OTHERS = [
    "label_balance+momentum+geometric_median",
    "wola+momentum+normalize+caf",
    "fedlc+momentum+normalize+caf",
    "fedrs+momentum+normalize+caf",
    "momentum+normalize+caf",
    "nnm+trimmed_mean",
]
SEED = 100
FRESH_SEEDS = list(range(SEED + 1, SEED + 6))
BUDGET = 12
"""Enough for `lookahead` and all the attacks that are made for skewed data."""


def small_cnn() -> nn.Module:
    """Two strided convolutions and one dense layer: 5,994 weights."""
    convolutions = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 5, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 10))


def uneven_table() -> tuple[Any, Any]:
    """12,000 rows of two overlapping normal classes, which are 10 to 1."""
    rng = np.random.default_rng(1)
    labels = (rng.random(12_000) < 1 / 11).astype(int)
    return (rng.normal(size=(len(labels), 12)) + 0.7 * labels[:, None]).astype("f4"), labels


def dirichlet(alpha: float) -> Settings:
    return {"partition": f"dirichlet(alpha={alpha})"}


MNIST = {"data": "mnist", "model": "linear", "clients": 25, "byzantine": 5, "rounds": 100}
FASHION = {"data": "fashion-mnist", "clients": 20, "byzantine": 4, **dirichlet(0.3)}
DIGITS = {"data": "digits/digits.csv.gz", "clients": 15, "byzantine": 3, **dirichlet(0.3)}
FEMNIST = {"data": "femnist/femnist_leaf.zip", "partition": "natural", "byzantine": 21}
TEN_STEPS = {"model": "linear", "local_steps": 10}
TABLES: dict[str, tuple[Settings, list[str]]] = {
    "mnist-0.5": (MNIST | dirichlet(0.5), [BEST, *RIVALS, *OTHERS]),
    "mnist-0.1": (MNIST | dirichlet(0.1), [BEST, *RIVALS, *OTHERS]),
    "mnist-mlp": (MNIST | dirichlet(0.5) | {"model": "mlp"}, [BEST]),
    "mnist-steps": (MNIST | dirichlet(0.5) | TEN_STEPS | {"rounds": 150}, ["geometric_median"]),
    "convolutions": (
        FASHION | {"model": small_cnn, "normalize": True, "rounds": 100},
        [BEST, *RIVALS],
    ),
    "table": (DIGITS | {"model": "mlp(hidden=32)", "rounds": 100}, [BEST, *RIVALS]),
    "ten-steps": (FASHION | TEN_STEPS | {"lr": 0.03, "rounds": 50}, [BEST, *RIVALS]),
    "uneven": (
        MNIST | dirichlet(0.5) | {"data": uneven_table()},
        [BEST, BEST.replace("few=5", "few=5, priors=[10, 1]"), *RIVALS],
    ),
    "all-rows-known": (MNIST | dirichlet(0.1) | {"split_among": "honest"}, [BEST]),
    "three-classes": (MNIST | {"partition": "shards(per_client=3)"}, [BEST, *RIVALS]),
    "writers": (
        FEMNIST | {"model": "mlp(hidden=16)", "normalize": True, "lr": 0.3, "rounds": 60},
        [BEST, *RIVALS],
    ),
}
WHOLE = {("mnist-0.5", BEST), ("mnist-0.1", BEST)}
"""These audits have no budget."""


def unattacked(settings: Settings, rule: str) -> float:
    """The mean accuracy on the fresh seeds when nobody attacks."""
    warnings.simplefilter("ignore")
    table = phalanx.compare(**settings, rule=rule, attack="none", seed=FRESH_SEEDS)
    return statistics.fmean(run.accuracy for run in table.runs)


def audited(settings: Settings, rule: str, budget: int | None) -> str:
    """One row of a table: the rule, its clean and its confirmed accuracy, and the worst attack."""
    clean = unattacked(settings, rule)
    audit = phalanx.audit(**settings, rule=rule, seed=SEED, budget=budget)
    confirmed = "{accuracy:.3f} ± {interval:.3f}".format(**audit.confirmed)
    return f"| `{rule}` | {clean:.3f} | {confirmed} | `{audit.worst_attack}` |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help=f"By default all: {', '.join(TABLES)}.")
    parser.add_argument("--data", type=Path, default=Path(), help="Your copies of the data sets.")
    parser.add_argument("--out", type=Path, default=Path("results/audits"))
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    os.environ["PHALANX_NUM_THREADS"] = "1"

    def completed(name: str, folder: str) -> Settings:
        settings = {"lr": 0.1, "normalize": False, "metric": "accuracy"} | TABLES[name][0]
        settings |= {"explain": False, "progress": False}
        if (
            isinstance(settings["data"], str)
            and (path := arguments.data / settings["data"]).exists()
        ):
            settings["data"] = path
        return settings | {"out": arguments.out / name / folder}

    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        means, rows = {}, {}
        for name in arguments.settings or TABLES:
            means[name] = pool.submit(unattacked, completed(name, "mean"), "mean")
            rows[name] = [
                pool.submit(
                    audited, completed(name, rule), rule, None if (name, rule) in WHOLE else BUDGET
                )
                for rule in TABLES[name][1]
            ]
        for name, mean in means.items():
            print(f"\n{name}: without an attack, the plain mean gets {mean.result():.3f}.\n")
            print("| Defence | No attack | Confirmed worst | Under |\n" + "| --- " * 4 + "|")
            for row in rows[name]:
                print(row.result(), flush=True)


if __name__ == "__main__":
    main()

"""The manual's tables of audits: python reproductions/audits.py PART [--data FOLDER] [--out DIR]

`manual` is the setting of audit.toml. `unseen` is three settings that played no part in choosing
the attacks' defaults. `ranking` orders defences by their confirmed worst accuracy. Runs are stored,
so an interrupted table goes on where it was. FOLDER holds data sets under the names below: `digits`
is scikit-learn's digits.csv.gz, and `cifar10` the subset that the manual describes.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import phalanx

Found = dict[str, Any]
MNIST = tomllib.loads(Path(__file__).with_name("audit.toml").read_text())
USUAL = [
    "median",
    "trimmed_mean",
    "multi_krum",
    "geometric_median",
    "nnm+trimmed_mean",
    "bucketing+median",
]
RANKED = [*USUAL, "centered_clipping", "caf", "nnm+geometric_median", "fltrust"]
UNSEEN = {
    "fashion": {
        "data": "fashion_mnist",
        "model": "mlp(hidden=32)",
        "clients": 15,
        "byzantine": 3,
        "partition": "iid",
        "rounds": 80,
        "confirm": 3,
    },
    "digits": {
        "data": "digits",
        "model": "mlp",
        "clients": 40,
        "byzantine": 6,
        "partition": "dirichlet(alpha=0.3)",
        "rounds": 100,
        "lr": 0.3,
        "confirm": 3,
    },
    "cifar10": {
        "data": "cifar10",
        "model": "linear",
        "clients": 12,
        "byzantine": 2,
        "partition": "dirichlet(alpha=2.0)",
        "rounds": 80,
        "lr": 0.01,
        "normalize": True,
        "confirm": 3,
    },
}
RANKING = {
    f"{name}{', momentum' * bool(momentum)}": MNIST
    | {"partition": partition, "momentum": momentum, "budget": 8}
    for name, partition in (("IID", "iid"), ("Skewed", MNIST["partition"]))
    for momentum in (0.0, 0.9)
}
PARTS = {
    "manual": ({"mnist": MNIST}, USUAL),
    "unseen": (UNSEEN, USUAL),
    "ranking": (RANKING, RANKED),
}


def one(rule: str, setting: dict[str, Any], data: Path | None, out: Path) -> Found:
    warnings.simplefilter("ignore")
    if data is not None and (data / setting["data"]).exists():
        setting = setting | {"data": data / setting["data"]}
    found = phalanx.audit(**setting, rule=rule, out=out, explain=False, progress=False).to_dict()
    plain = [c for c in found["cells"] if c["attack"].isidentifier() and c["attack"] != "none"]
    fixed = [c for c in plain if not c["attack"].startswith(("adaptive", "lookahead"))]
    return found | {"fixed": min(fixed, key=lambda c: c["accuracy"])}


def confirmed(found: Found) -> str:
    return "{accuracy:.2f} ± {interval:.2f}".format(**found["confirmed"])


def audits(results: dict[tuple[str, str], Found]) -> None:
    print("| Setting | Rule | Clean | Best fixed attack | The audit's worst | Confirmed |")
    print("| --- " * 6 + "|")
    for (setting, rule), own in results.items():
        fixed, worst = own["fixed"], f"{own['worst_accuracy']:.3f}, `{own['worst_attack']}`"
        best = f"{fixed['accuracy']:.3f}, `{fixed['attack']}`"
        cells = setting, f"`{rule}`", f"{own['clean_accuracy']:.3f}", best, worst, confirmed(own)
        print("|", " | ".join(cells), "|")
    gains = [own["fixed"]["accuracy"] - own["worst_accuracy"] for own in results.values()]
    mean, least = statistics.fmean(gains), min(gains)
    print(f"\nBelow the best fixed attack: by {mean:.3f} on average, and {least:.3f} at least.")


def ranking(results: dict[tuple[str, str], Found]) -> None:
    def mean(rule: str) -> float:
        return statistics.fmean(results[name, rule]["confirmed"]["accuracy"] for name in RANKING)

    print("| Defence |", " | ".join(RANKING), "|\n" + "| --- " * 5 + "|")
    for rule in sorted(RANKED, key=mean, reverse=True):
        cells = (results[name, rule] for name in RANKING)
        print(
            f"| `{rule}` |",
            " | ".join(f"{confirmed(c)} ({c['clean_accuracy']:.2f})" for c in cells),
            "|",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, help="A folder with your copies of the data sets.")
    parser.add_argument("--out", type=Path, default=Path("results/audits"))
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    given = parser.parse_args()
    settings, rules = PARTS[given.part]
    os.environ["PHALANX_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            (name, rule): pool.submit(
                one, rule, settings[name], given.data, given.out / name / rule
            )
            for name, rule in itertools.product(settings, rules)
        }
        results = {key: job.result() for key, job in jobs.items()}
    (ranking if given.part == "ranking" else audits)(results)


if __name__ == "__main__":
    main()

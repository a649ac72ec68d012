"""What runs and comparisons return."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from phalanx._console import jsonable

_BULKY = ("influence", "labels", "model")


@dataclass(frozen=True, kw_only=True)
class Run:
    """The result of one experiment. Accuracies are in [0, 1]."""

    accuracy: float
    """Final, on the test set. Chance if the run diverged."""
    diverged: bool
    history: list[dict[str, Any]] = field(repr=False)
    """One record for each evaluation, with `round`, the metrics, and that round's measurements."""
    seconds_per_round: float
    """The median, without evaluation."""
    seconds: float
    config: dict[str, Any] = field(repr=False)
    data: dict[str, Any] = field(repr=False)
    parameters: dict[str, int]
    attackers: list[int]
    notes: list[str]
    detection: dict[str, Any] | None = None
    backdoor_success: float | None = None
    continual: dict[str, Any] | None = None
    influence: dict[str, Any] | None = field(default=None, repr=False)
    """`clients` and their `shares` of the aggregate, as arrays of rounds × cohort."""
    labels: Any = field(default=None, repr=False)
    """How many rows of each class each client holds, as an array of clients × classes."""
    model: Any = field(default=None, repr=False)
    """The final `torch.nn.Module`. Only `run` keeps it."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        items = ((f.name, getattr(self, f.name)) for f in fields(self) if f.name not in _BULKY)
        document: dict[str, Any] = jsonable({k: v for k, v in items if v is not None})
        return document


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. `str` gives the table."""

    runs: list[Run] = field(repr=False)
    computed: int
    reused: int = 0
    failed: list[dict[str, Any]] = field(default_factory=list)
    """The `config` and `error` of each run that raised."""

    @property
    def cells(self) -> list[dict[str, Any]]:
        """One for each rule, attack and `setting` of the grid's other axes, over the seeds."""
        varied = self._varied()
        groups: dict[str, list[Run]] = {}
        for run in self.runs:
            key = repr([run.config.get(name) for name in ("rule", "attack", *varied)])
            groups.setdefault(key, []).append(run)
        return [_cell(runs, varied) for runs in groups.values()]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        counts = {"computed": self.computed, "reused": self.reused, "failed": self.failed}
        return {"cells": self.cells, **counts}

    def __str__(self) -> str:
        from phalanx._experiments.tables import as_text, tables

        return "\n\n".join(map(as_text, tables(self.cells)))

    def _varied(self) -> list[str]:
        """The settings that differ between runs, apart from those that only follow from others."""
        names = dict.fromkeys(name for run in self.runs for name in run.config)
        columns = {name: [repr(run.config.get(name)) for run in self.runs] for name in names}
        varied = [
            n for n in names if n not in ("rule", "attack", "seed") and len(set(columns[n])) > 1
        ]
        for name, cause in _FOLLOWS:
            pairs = set(zip(columns.get(name, ()), columns.get(cause, ()), strict=False))
            if name in varied and cause in varied and len(pairs) == len(set(columns[cause])):
                varied.remove(name)
        return varied


_FOLLOWS = (
    ("f", "byzantine"),
    ("per_round", "clients"),
    ("eval_every", "rounds"),
    ("server_lr", "server_optimizer"),
)


def _cell(runs: Sequence[Run], varied: Sequence[str]) -> dict[str, Any]:
    config, accuracies = runs[0].config, [run.accuracy for run in runs]
    cell = {
        "rule": config["rule"],
        "attack": config["attack"],
        "setting": {name: config.get(name) for name in varied},
        "accuracy": statistics.fmean(accuracies),
        "interval": interval(accuracies),
        "runs": accuracies,
        "seeds": [run.config["seed"] for run in runs],
        "diverged": sum(run.diverged for run in runs),
    }
    if successes := [run.backdoor_success for run in runs if run.backdoor_success is not None]:
        cell["backdoor_success"] = statistics.fmean(successes)
    return cell


def interval(values: Sequence[float]) -> float | None:
    """Half the width of the 95% Student interval of the mean; None for one value."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975) * statistics.stdev(values) / len(values) ** 0.5)

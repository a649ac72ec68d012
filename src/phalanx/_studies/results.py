"""What runs and comparisons return."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from phalanx._core.console import jsonable
from phalanx._studies.costs import costs
from phalanx._studies.tables import FILTERING, Table, as_text, mean_of, tables

if TYPE_CHECKING:
    import pandas

_RESULTS = ("accuracy", "diverged", "backdoor_success", "seconds", "seconds_per_round")
_FIGURES = (
    "average_accuracy",
    "forgetting",
    "backward_transfer",
    "precision",
    "recall",
    "false_positive_rate",
)
_DERIVED = ("f", "per_round", "eval_every", "server_lr", "local_steps", "byzantine")
"""Settings whose defaults follow from others."""
_COURSE = ("clean_success", "peak", "lifespan", "half_life")
_BULKY = ("influence", "labels", "model", "example")


def metrics_in(record: dict[str, Any]) -> dict[str, Any]:
    """The objective's part of one record of a history: what stands between `round` and `loss`."""
    names = list(record)
    return {name: record[name] for name in names[1 : names.index("loss") + 1]}


@dataclass(frozen=True, kw_only=True)
class Run:
    """The result of one experiment. Accuracies are in [0, 1]."""

    accuracy: float | None
    """Final, on the test set. Chance if the run diverged, and None for a numeric target."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The objective's final figures and `loss`, each an attribute too: `run.mse`, `run.r2`."""
    headline: str = field(default="accuracy", repr=False)
    """The metric that tables show and rank by."""
    higher_is_better: bool = field(default=True, repr=False)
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
    fingerprint: str = field(default="", repr=False)
    """The key under which the run is stored."""
    origins: dict[str, str] = field(default_factory=dict, repr=False)
    """Short hashes of the data and of users' own code, by setting."""
    environment: dict[str, Any] = field(default_factory=dict, repr=False)
    """The versions and the hardware that computed it."""
    detection: dict[str, Any] | None = None
    """Which clients were distrusted over the run as a whole, against the true attackers."""
    filtering: dict[str, float | None] | None = field(default=None, repr=False)
    """`precision`, `recall` and `false_positive_rate` of the drops in attacked rounds,
    `false_positive_rate_unattacked` of the others, and the `attackers_share` of the aggregate."""
    defence_seconds: float | None = field(default=None, repr=False)
    """The server's median time for a round's defence."""
    backdoor_success: float | None = None
    backdoor: dict[str, Any] | None = field(default=None, repr=False)
    """Its `success`, the same trigger's `clean_success`, and its `peak`, `lifespan` and
    `half_life`. `docs/backdoors.md` defines them all."""
    example: dict[str, str] | None = field(default=None, repr=False)
    """One test row, `plain` and `stamped`, as the report shows it."""
    continual: dict[str, Any] | None = None
    held_out: dict[str, Any] | None = field(default=None, repr=False)
    """In an audit, the final figures on the rows that it chooses by."""
    influence: dict[str, Any] | None = field(default=None, repr=False)
    """`clients` and their `shares` of the aggregate, as arrays of rounds × cohort."""
    labels: Any = field(default=None, repr=False)
    """How many rows of each class each client holds, as an array of clients × classes."""
    model: Any = field(default=None, repr=False)
    """The final `torch.nn.Module`. Only `run` keeps it."""

    def __post_init__(self) -> None:
        if not self.metrics:
            last = metrics_in(self.history[-1]) if self.history else {}
            object.__setattr__(self, "metrics", last | {"accuracy": self.accuracy})

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["metrics"][name]
        except KeyError:
            raise AttributeError(f"A Run has no attribute or metric {name!r}.") from None

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        items = ((f.name, getattr(self, f.name)) for f in fields(self) if f.name not in _BULKY)
        document: dict[str, Any] = jsonable(
            self.metrics | {k: v for k, v in items if v is not None}
        )
        return document

    def _under(self, config: dict[str, Any]) -> "Run":
        """The same run may be asked for with another path to the same data."""
        return replace(self, config=config)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. `str` gives the table."""

    runs: list[Run] = field(repr=False)
    computed: int
    reused: int = 0
    failed: list[dict[str, Any]] = field(default_factory=list)
    """The `config` and `error` of each run that raised."""
    unsaved: int = 0
    """How many of `runs` could not be written to `out`."""
    missing: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The settings of each run that was asked for, but failed or has not finished."""

    def __post_init__(self) -> None:
        """Where one name stands for several things, each gets its hash, or they would be averaged
        as if they were seeds."""
        seen = {(k, str(run.config[k]), v) for run in self.runs for k, v in run.origins.items()}
        meanings = Counter((key, name) for key, name, _ in seen)

        def marked(run: Run) -> Run:
            names = {
                k: f"{run.config[k]} #{v}"
                for k, v in run.origins.items()
                if meanings[k, str(run.config[k])] > 1
            }
            return run._under(run.config | names)

        object.__setattr__(self, "runs", list(map(marked, self.runs)))

    @property
    def cells(self) -> list[dict[str, Any]]:
        """One for each rule, attack and `setting` of the grid's other axes, over the seeds."""
        varied = self._varied()
        return [_cell(runs, varied) for runs in self._groups()]

    @property
    def costs(self) -> list[dict[str, Any]]:
        """What each rule costs where nobody attacks, for each `setting` that has such runs: the
        `cost` in the headline metric against `mean` on the same seeds, `defence_seconds` a round,
        and the `false_positive_rate`. What is not known is None."""
        return costs(list(zip(self.cells, self._groups(), strict=True)))

    def _groups(self) -> list[list[Run]]:
        """Each cell's runs."""
        varied = self._varied()
        groups: dict[str, list[Run]] = {}
        for run in self.runs:
            key = repr([run.config.get(name) for name in ("rule", "attack", *varied)])
            groups.setdefault(key, []).append(run)
        return list(groups.values())

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        counts = {"computed": self.computed, "reused": self.reused, "failed": self.failed}
        return {"cells": self.cells, "costs": self.costs, **counts}

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each run, with a column for each result and each setting."""
        import pandas

        rows = []
        for run in self.runs:
            row = {key: run.config.get(key) for key in ("rule", "attack", "seed")}
            row |= {key: getattr(run, key) for key in _RESULTS}
            row |= run.metrics
            for figures in (run.continual, run.detection):
                row |= {k: v for k, v in (figures or {}).items() if k in _FIGURES}
            row["defence_seconds"] = run.defence_seconds
            row |= {f"filtering_{k}": v for k, v in (run.filtering or {}).items()}
            row |= {f"backdoor_{k}": v for k, v in (run.backdoor or {}).items()}
            rows.append(row | run.config | {"fingerprint": run.fingerprint})
        return pandas.DataFrame(rows)

    def __str__(self) -> str:
        return "\n\n".join(map(as_text, self._tables()))

    def _tables(self) -> list[Table]:
        varied = self._varied()
        gaps = [({k: c.get(k) for k in varied}, c["rule"], c["attack"]) for c in self.missing]
        return tables(self.cells, gaps)

    def _varied(self) -> list[str]:
        """The settings that differ between runs, apart from those that only follow from others."""
        configs = [*(run.config for run in self.runs), *self.missing]
        names = dict.fromkeys(name for config in configs for name in config)
        columns = {name: [repr(config.get(name)) for config in configs] for name in names}
        varied = [
            n for n in names if n not in ("rule", "attack", "seed") and len(set(columns[n])) > 1
        ]

        def settings(among: list[str]) -> int:
            return len(set(zip(*(columns[name] for name in among), strict=True)))

        for name in _DERIVED:
            others = [other for other in varied if other != name]
            if name in varied and settings(others) == settings(varied):
                varied = others
        return varied


def _cell(runs: Sequence[Run], varied: Sequence[str]) -> dict[str, Any]:
    config, headline = runs[0].config, runs[0].headline
    values = [run.metrics.get(headline) for run in runs]
    names = dict.fromkeys(n for run in runs for n in run.metrics if n not in ("loss", headline))
    cell = {
        "rule": config["rule"],
        "attack": config["attack"],
        "setting": {name: config.get(name) for name in varied},
        headline: mean_of(values),
        "interval": None if mean_of(values) is None else interval(values),  # type: ignore[arg-type]
        "runs": values,
        "seeds": [run.config["seed"] for run in runs],
        "diverged": sum(run.diverged for run in runs),
        "headline": headline,
        "higher_is_better": runs[0].higher_is_better,
        **{name: mean_of([run.metrics.get(name) for run in runs]) for name in names},
    }
    if successes := [run.backdoor_success for run in runs if run.backdoor_success is not None]:
        cell["backdoor_success"] = statistics.fmean(successes)
        cell |= _backdoor(runs)
    for name in ("average_accuracy", "forgetting") if runs[0].continual else ():
        cell[name] = statistics.fmean((run.continual or {})[name] for run in runs)
    return cell


def _backdoor(runs: Sequence[Run]) -> dict[str, Any]:
    """Means over the seeds. A duration is a lower bound if it is one in any of them."""
    own, filters = [run.backdoor or {} for run in runs], [run.filtering or {} for run in runs]
    found: dict[str, Any] = {name: mean_of([each.get(name) for each in own]) for name in _COURSE}
    for name in ("lifespan_at_least", "half_life_at_least"):
        found[name] = any(each.get(name) for each in own)
    return found | {name: mean_of([each.get(name) for each in filters]) for name in FILTERING}


def interval(values: Sequence[float]) -> float | None:
    """Half the width of the 95% Student interval of the mean; None for one value."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975) * statistics.stdev(values) / len(values) ** 0.5)

"""What `advise` returns, and its written form."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from phalanx._io.console import jsonable
from phalanx._io.display import Block, Code, Displayed, Plot, TextTable
from phalanx._studies.results.labels import metric_label, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CAVEAT = "A stronger attack than the suite's, or other data, may break a defence that stands here."
_MAIN_SETTINGS = ("model", "protocol", "clients", "partition", "rounds")
_BY_COUNT = ("attacked", "intervals", "worst_attacks", "rates", "faults")
_DERIVED = ("in_doubt", "caveat")


@dataclass(frozen=True, kw_only=True)
class Advice(Displayed):
    """The result of `advise`. It prints as the ranking and the answer."""

    ranking: list[dict[str, Any]]
    """The defences, best first. Each has its `rule`, what it `needs`, the count of attackers
    that it `withstands`, and its `lr` and `clean` score when set for that count. By count, it has
    the confirmed score as `attacked`, half its 95% interval as `intervals`, the `worst_attacks`,
    the `rates` and any `faults`. The counts after the one at which it was dropped are absent."""
    recommended: str | None
    """The first defence's rule, if it withstands any attacker."""
    deploy: list[str]
    """The lines of Python that put it to use."""
    headline: str
    """The metric of every score."""
    baseline: float | None
    """The score of the plain mean without an attack."""
    threshold: float | None
    """The poorest score that is within the tolerance of that."""
    trivial: float | None
    """The score of the best constant answer."""
    has_learned: bool
    """Whether the baseline clearly beats it. If not, no attack was tried."""
    counts: list[int]
    """The counts of attackers that were asked for."""
    seeds: list[int]
    """The fresh seeds that every score is a mean over."""
    suite: int
    """The version of the suite of attacks."""
    options: dict[str, Any] = field(repr=False)
    """The settings that `advise` adds to a run's."""
    config: dict[str, Any] = field(repr=False)
    """The settings of the baseline, at the search's seed."""
    chosen: dict[str, str] = field(repr=False)
    """For each of them that was chosen from the data, the reason."""
    request: dict[str, Any] = field(repr=False)
    """The settings with which `advise` gives this result again."""
    data: dict[str, Any] = field(repr=False)
    """What was read, as in `Run.data`."""
    environment: dict[str, Any] = field(repr=False)
    """The versions and the hardware that computed it."""
    gate: list[str] = field(default_factory=list)
    """Why `strict` or `min_accuracy` refuse the result; empty if they do not."""
    computed: int = 0
    """How many runs this call computed."""
    reused: int = 0
    """How many it found in the store."""
    unsaved: int = 0
    """How many it could not store."""

    @property
    def in_doubt(self) -> dict[str, list[int]]:
        """For each rule, the counts at which the threshold lies inside the score's 95% interval.
        On other seeds, the defence may stand or fall there."""
        return {entry["rule"]: self._doubted_counts(entry) for entry in self.ranking}

    def _doubted_counts(self, entry: dict[str, Any]) -> list[int]:
        return [
            count
            for count, score in entry["attacked"].items()
            if score is not None
            and self.threshold is not None
            and abs(score - self.threshold) < (entry["intervals"][count] or 0.0)
        ]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return dict(jsonable(asdict(self)), in_doubt=self.in_doubt, caveat=CAVEAT)

    @classmethod
    def _from_dict(cls, stored: dict[str, Any]) -> "Advice":
        ranking = [
            entry | {name: {int(k): v for k, v in entry[name].items()} for name in _BY_COUNT}
            for entry in stored["ranking"]
        ]
        values: dict[str, Any] = {k: v for k, v in stored.items() if k not in _DERIVED}
        values["ranking"] = ranking
        return cls(**values)

    def _blocks(self) -> Iterator[Block]:
        shown = [name for name in _MAIN_SETTINGS if self.config[name] != "central"]
        settings = ", ".join(f"{name} = {self.config[name]}" for name in shown)
        yield f"Test {metric_label(self.headline)}, with {settings}"
        for needs, rows in rankings(self).items():
            yield from ("", f"Defences that need {needs}", TextTable(rows))
        yield from ("", *footnotes(self))
        yield Plot("Each defence's score against the share of attackers", self._figure)
        yield from ("", " ".join(answer(self)))
        if self.deploy:
            yield from ("", Code(self.deploy))

    def _figure(self) -> "Figure":
        from phalanx._studies.tables.advice_figure import score_against_share

        return score_against_share(asdict(self))


def rankings(advice: Advice) -> dict[str, list[list[str]]]:
    """For each thing that defences need, a header and then their rows, the best first."""
    shares = [f"{count} ({count / advice.config['clients']:.0%})" for count in advice.counts]
    header = ["defence", "withstands", "no attack", *shares, "lr"]
    by_needs: dict[str, list[list[str]]] = {}
    for entry in advice.ranking:
        clean = "-" if entry["clean"] is None else number(entry["clean"], advice.headline)
        cells = [_cell(advice, entry, count) for count in advice.counts]
        withstands = str(entry["withstands"]) + " ?" * bool(_unproven_counts(advice, entry))
        rate = "-" if entry["lr"] is None else f"{entry['lr']:g}"
        row = [entry["rule"], withstands, clean, *cells, rate]
        by_needs.setdefault(entry["needs"], [header]).append(row)
    return by_needs


def _unproven_counts(advice: Advice, entry: dict[str, Any]) -> list[int]:
    """The counts that a defence withstands on average, but not beyond doubt."""
    return [count for count in advice.in_doubt[entry["rule"]] if count <= entry["withstands"]]


def _cell(advice: Advice, entry: dict[str, Any], count: int) -> str:
    if (score := entry["attacked"].get(count)) is None:
        return "n/a" if count in entry["faults"] else "-"
    text = number(score, advice.headline)
    if (interval := entry["intervals"][count]) is not None:
        text += f" ± {number(interval, advice.headline)}"
    if count in entry["faults"]:
        return f"{text} !"
    return text + " ?" * (count in advice.in_doubt[entry["rule"]])


def footnotes(advice: Advice) -> list[str]:
    """What the rankings' figures and marks mean."""
    metric = metric_label(advice.headline)
    baseline, threshold = (number(v, advice.headline) for v in (advice.baseline, advice.threshold))
    attacks = f"attack of suite {advice.suite}"
    if budget := advice.options["budget"]:
        attacks = f"of only {budget - 1} attacks, with suite {advice.suite}"
    notes = [
        f"Under each count of attackers: the test {metric} under the worst "
        f"{attacks}, on {len(advice.seeds)} fresh seeds, ± half its 95% interval.",
        f"The plain mean scores {baseline} without an attack, so a defence stands at {threshold}.",
    ]
    if advice.trivial is not None:
        notes.append(f"A constant answer scores {number(advice.trivial, advice.headline)}.")
    tried = [entry["attacked"].keys() | entry["faults"].keys() for entry in advice.ranking]
    if advice.has_learned and any(len(counts) < len(advice.counts) for counts in tried):
        notes.append("A dash marks a count that was not tried, since the defence had lost.")
    if any(advice.in_doubt.values()):
        notes.append(
            f"A question mark shows that {threshold} lies inside an interval, so other seeds may "
            "give the other verdict. A higher --confirm narrows the intervals."
        )
    for entry in advice.ranking:
        for count, fault in entry["faults"].items():
            notes.append(f"{entry['rule']}, against {count}: {fault}")
    return notes


def answer(advice: Advice) -> list[str]:
    """The sentences that answer the user's question. The first is the gist."""
    if not advice.has_learned:
        return [
            "No defence can be named.",
            "Even the plain mean without an attack does not clearly beat a constant answer. Try "
            "another --model, or more --rounds.",
        ]
    clients = advice.config["clients"]
    if advice.recommended is None:
        least = advice.counts[0]
        close = [rule for rule, counts in advice.in_doubt.items() if least in counts]
        return [
            "None of these defences stands.",
            f"With {least} of {clients} clients attacking, none keeps the score.",
            *[f"These seeds leave that in doubt for {', '.join(close)}."] * bool(close),
        ]
    best = advice.ranking[0]
    count = best["withstands"]
    limit = ", the most that were tried" * (count == advice.counts[-1])
    claim = f"{count} of {clients} clients attacking{limit}, and needs {best['needs']}."
    if not (unproven := _unproven_counts(advice, best)):
        return [f"Use {best['rule']}.", f"It withstands {claim}", CAVEAT]
    sure = max((each for each in advice.counts if each < min(unproven)), default=0)
    return [
        f"Use {best['rule']}.",
        f"On average it withstands {claim}",
        f"These seeds leave that in doubt: they show it for {f'only {sure}' if sure else 'none'}.",
        CAVEAT,
    ]

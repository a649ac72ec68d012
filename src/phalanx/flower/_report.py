"""What happened in a round, and telling it to the log, a file and the user's function."""

import contextlib
import io
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from phalanx._core.atomic import PathLike
from phalanx._core.console import jsonable
from phalanx.errors import PhalanxError, warn

log = logging.getLogger("flwr.phalanx")
FORMAT, VERSION = "phalanx-round", 1


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    """What happened to each client of a round. They go by their node id."""

    round: int
    f: int | None
    rejected: dict[Any, str]
    influence: dict[Any, float]
    """Each replying client's share of the new model; all 0 if the round was skipped."""
    dropped_metrics: dict[Any, str]
    """Why some or all of a client's metrics were left out. Its update was still used."""
    measurements: dict[str, Any]
    budget_exceeded: bool
    skipped: str | None
    """Why the model stayed as it was, if it did."""
    failed: dict[Any, str] = field(default_factory=dict)
    """The clients that were asked and sent no update: their error, or that they were silent."""
    privacy: dict[str, Any] | None = None
    """With `privacy=`, the statement for all rounds so far, unless this one was skipped."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` takes."""
        document: dict[str, Any] = jsonable({f.name: getattr(self, f.name) for f in fields(self)})
        return document

    def _counts(self) -> dict[str, Any]:
        return {
            **({"phalanx/epsilon": self.privacy["epsilon"]} if self.privacy else {}),
            "phalanx/accepted": len(self.influence.keys() - self.rejected.keys()),
            "phalanx/rejected": len(self.rejected),
            "phalanx/failed": len(self.failed),
            "phalanx/dropped_metrics": len(self.dropped_metrics),
            "phalanx/budget_exceeded": int(self.budget_exceeded),
            "phalanx/skipped": int(self.skipped is not None),
        }


def complain(message: str) -> None:
    """A server's log is read more often than its warnings."""
    log.warning("%s", message)
    warn(message)


@contextlib.contextmanager
def surviving(what: str) -> Iterator[None]:
    """For what only describes the training, and so must not end it."""
    try:
        yield
    except Exception as error:
        complain(f"{what} failed, and training goes on: {type(error).__name__}: {error}")


class Publisher:
    def __init__(
        self, rule: str, on_round: Callable[[RoundReport], object] | None, path: PathLike | None
    ) -> None:
        self.rule, self.on_round, self.path = rule, on_round, None if path is None else Path(path)
        if self.path is not None:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.open("a").close()
            except OSError as error:
                raise PhalanxError(f"Cannot write the log {path}: {error.strerror}.") from None

    def ledger(self) -> dict[str, Any]:
        """The most that the log shows to be spent. A line that a kill cut short is passed over."""
        found = [{"cost": 0.0, "rounds": 0}]
        with self.path.open("rb") if self.path else io.BytesIO() as lines:
            for line in lines:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    own = json.loads(line)["spent"]
                    found.append({"cost": float(own["cost"]), "rounds": int(own["rounds"])})
        return max(found, key=lambda own: own["cost"])

    def publish(self, report: RoundReport, ledger: dict[str, Any]) -> None:
        if said := report.privacy:
            log.info("Round %d: ε = %.4g, δ = %g", report.round, said["epsilon"], said["delta"])
        for client, reason in report.failed.items():
            log.info("Round %d: node %s failed: %s", report.round, client, reason)
        for client, reason in report.rejected.items():
            log.warning("Round %d: rejected node %s: %s", report.round, client, reason)
        for client, reason in report.dropped_metrics.items():
            log.info("Round %d: dropped metrics of node %s: %s", report.round, client, reason)
        if report.budget_exceeded:
            log.warning("Round %d: more than f = %s replies were rejected", report.round, report.f)
        if report.skipped is None:
            least = sorted(report.influence.items(), key=lambda item: item[1])[:20]
            shown = ", ".join(f"{client}: {share:.3f}" for client, share in least)
            log.info("Round %d: influence, least first: %s", report.round, shown)
        else:
            complain(f"Round {report.round}: the model stays as it was. {report.skipped}")
        if self.path is not None:
            with surviving(f"Writing round {report.round} to {self.path}"):
                self._append(self.path, report, ledger)
        if self.on_round is not None:
            with surviving(f"on_round in round {report.round}"):
                self.on_round(report)

    def _append(self, path: Path, report: RoundReport, ledger: dict[str, Any]) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        head = {"format": FORMAT, "version": VERSION, "time": time, "rule": self.rule}
        if ledger["rounds"]:
            head["spent"] = ledger | {"cost": repr(ledger["cost"])}  # It may be infinite.
        line = json.dumps(head | report.to_dict(), default=str).encode() + b"\n"
        with path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)  # After a kill.

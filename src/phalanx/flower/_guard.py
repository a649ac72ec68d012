"""One round after another: whatever clients send, there is a model at the end."""

import logging
import math
import numbers
import secrets
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from phalanx._core import npy, seeds
from phalanx._core.arrays import Array
from phalanx._protocols.aggregate import aggregate
from phalanx._updates.intake import NotFiniteError
from phalanx._updates.tree import BadUpdateError, label
from phalanx.errors import PhalanxError, TooFewUpdatesError, warn
from phalanx.rules._chain import as_chain
from phalanx.rules._defend import check_f

log = logging.getLogger("flwr.phalanx")


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    """What happened to each reply of a round. Clients go by their node id."""

    round: int
    f: int | None
    rejected: dict[Any, str]
    influence: dict[Any, float]
    """Each client's share of the new model; all 0 if the round was skipped."""
    dropped_metrics: dict[Any, str]
    """Why some or all of a client's metrics were left out. Its update was still used."""
    measurements: dict[str, Any]
    budget_exceeded: bool
    skipped: str | None
    """Why the model stayed as it was, if it did."""

    def _counts(self) -> dict[str, int]:
        return {
            "phalanx/accepted": len(self.influence) - len(self.rejected),
            "phalanx/rejected": len(self.rejected),
            "phalanx/dropped_metrics": len(self.dropped_metrics),
            "phalanx/budget_exceeded": int(self.budget_exceeded),
            "phalanx/skipped": int(self.skipped is not None),
        }


def decoded(contents: Iterable[tuple[Any, bytes]]) -> dict[Any, Array] | BadUpdateError:
    """Named arrays from their `.npy` bytes, or the reason to reject them."""
    found = {}
    for name, content in contents:
        try:
            found[name] = npy.from_bytes(content)
        except (ValueError, TypeError) as error:
            return BadUpdateError(f"{label((name,))} {error}")
    return found


class Guard:
    def __init__(
        self,
        rule: Any,
        f: float | None,
        seed: int | None,
        has_reference: bool,
        on_round: Callable[[RoundReport], object] | None,
        supplies: Mapping[str, Any],
    ) -> None:
        self.defence, self.on_round, self.supplies = as_chain(rule), on_round, supplies
        fraction = isinstance(f, numbers.Real) and not isinstance(f, numbers.Integral)
        if f is not None and fraction and not 0 <= f < 1:
            raise PhalanxError(f"f is a whole count, or a fraction of the replies, not {f!r}.")
        self.f = f if fraction else check_f(f)
        if f is None and self.defence._needs_f:
            raise PhalanxError(f"{self.defence} needs f: a count, or a fraction of the replies.")
        if "reference" in self.defence._needs and not has_reference:
            raise PhalanxError(
                f"{self.defence} needs the server's own update: pass reference=, a function from "
                "the round and the global model to that model trained on trusted data."
            )
        self.defence._require(
            {"base", "reference", *(k for k in supplies if supplies[k] is not None)}
        )
        if fraction and all(self.defence._unmet(n, self.budget(n, 0) or 0) for n in (1000, 10_000)):
            raise PhalanxError(f"{self.defence} cannot withstand a share {f} of the replies.")
        self.asked = 0
        """How many clients were sent this round's model."""
        self.seed = secrets.randbits(128) if seed is None else seeds.check_seed(seed)
        self.state: dict[str, Any] | None = None

    def budget(self, n: int, silent: int) -> int | None:
        """A fraction is rounded up, unless the rule can only take it rounded down. A count falls
        for clients that sent nothing, but only as far as the rule needs: they may be honest."""
        if self.f is None:
            return None
        if isinstance(self.f, int):
            most = self.defence._largest_f(n, self.f)
            return most if most is not None and most >= self.f - silent else self.f
        share = round(float(self.f) * n, 6)
        return math.floor(share) if self.defence._unmet(n, math.ceil(share)) else math.ceil(share)

    def play(
        self, updates: Mapping[Hashable, Any], base: Any, weights: Any, reference: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The new model, or None if the old one stays, and the facts for the round's report."""
        n, f = len(updates), self.budget(len(updates), max(self.asked - len(updates), 0))
        try:
            if unmet := n and self.defence._unmet(n, f or 0):
                raise TooFewUpdatesError(
                    f"There are {n} replies and f = {f or 0}, but {unmet[0].name} needs "
                    f"{unmet[0].requirement}.",
                    {k: str(v) for k, v in updates.items() if isinstance(v, BadUpdateError)},
                )
            out = aggregate(
                updates,
                self.defence,
                f=f,
                weights=weights if self.defence._takes_weights else None,
                state=self.state,
                base=base,
                reference=reference,
                seed=self.seed,
                explain=True,
                **self.supplies,
            )
        except (TooFewUpdatesError, NotFiniteError) as error:
            rejected = getattr(error, "rejected", {})
            return None, {
                "f": f,
                "rejected": rejected,
                "influence": dict.fromkeys(updates, 0.0),
                "measurements": {},
                "budget_exceeded": f is not None and len(rejected) > f,
                "skipped": str(error),
            }
        self.state = out.state
        names = ("rejected", "influence", "measurements", "budget_exceeded")
        return out.value, {"f": f, "skipped": None} | {name: getattr(out, name) for name in names}

    def publish(self, report: RoundReport) -> dict[str, int]:
        """Tell the log and the callback. Returns the counts for the round's metrics."""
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
            message = f"Round {report.round}: the model stays as it was. {report.skipped}"
            log.warning("%s", message)
            warn(message)
        if self.on_round is not None:
            self.on_round(report)
        return report._counts()

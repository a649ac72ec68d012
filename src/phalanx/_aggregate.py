"""`aggregate`: one round of a defence."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phalanx import _seeds
from phalanx._backends import arrays
from phalanx._backends.sources import Shifted, Source
from phalanx._intake import Intake, summarise
from phalanx._stack import Stack
from phalanx.errors import PhalanxError, TooFewUpdatesError
from phalanx.rules._base import Round, State
from phalanx.rules._chain import Chain, as_chain, shares


@dataclass(frozen=True, kw_only=True)
class Aggregation:
    """The result of `aggregate`."""

    value: Any
    """The aggregate, in the structure, dtypes and device of one update."""
    state: State
    """Pass it to the next round."""
    measurements: dict[str, Any]
    """A flat mapping. Arrays with one entry a client follow the order of `accepted`."""
    rejected: dict[Any, str]
    """The reason for each client whose update was set aside before the rule ran."""
    accepted: tuple[Any, ...]
    """The ids of the other clients, sorted."""
    budget_exceeded: bool
    """Whether more than f clients were rejected, so that the rule's promise no longer holds."""
    influence: dict[Any, float] | None
    """With `explain=True`, each client's share of the result. The shares sum to 1."""


def aggregate(
    updates: Any,
    rule: Any,
    *,
    f: int | None = None,
    weights: Any = None,
    state: State | None = None,
    base: Any = None,
    reference: Any = None,
    seed: int = 0,
    explain: bool = False,
    device: Any = None,
) -> Aggregation:
    """Reduce one round's updates to one, withstanding up to f bad clients.

    A client whose update is not finite, or has the wrong structure, is rejected and the round goes
    on with f lowered by one. No input is changed.

    Args:
        updates: An n × d array or tensor, a `Stack`, a sequence of updates (ids 0 to n - 1), or a
            mapping from client id to update. An update is an array, a tensor, or any nesting of
            dicts, lists and tuples of them.
        rule: A spec such as "nnm+trimmed_mean", a rule object, or a `chain`.
        f: How many bad clients to withstand. Rules whose formula holds f need it.
        weights: One number a client, as a sequence or by id. They reach only a final `mean`.
        state: The last round's `.state`.
        base: The global model. With it, `updates` and `reference` are whole models: the rule sees
            their differences from it, and the result is a whole model.
        reference: The server's own trusted update, for `fltrust` and `monna`.
        seed: Random stages draw from it and from a round counter in the state.
        explain: Whether to work out `.influence`.
        device: Where to compute; by default, where the data is.

    >>> out = aggregate(np.array([[1.0], [2.0], [np.nan], [3.0], [1e9]]), "median")
    >>> out.value, out.rejected
    (array([2.5]), {2: 'the update holds NaN'})
    """
    defence, f = as_chain(rule), check_f(f)
    intake = Intake(updates, base, device)
    outcome = defend_intake(
        intake,
        defence,
        f,
        weights=weights,
        state=state,
        reference=reference,
        seed=seed,
        explain=explain,
    )
    return outcome.report(intake, intake.restore(outcome.row._source, defence.rule._saturates))


@dataclass(frozen=True)
class Outcome:
    """A defence's decisions. Its result, `row`, is computed when it is read."""

    row: Stack
    origin: Stack
    state: State
    measurements: dict[str, Any]
    explain: bool

    def influence(self, ids: Sequence[Hashable]) -> dict[Any, float]:
        found = zip(self.origin.ids or (), shares(self.row, self.origin).tolist(), strict=True)
        return dict.fromkeys(ids, 0.0) | dict(found)

    def report(self, intake: Intake, value: Any) -> Aggregation:
        return Aggregation(
            value=value,
            state=self.state,
            measurements=self.measurements,
            rejected=intake.rejected,
            accepted=tuple(self.origin.ids or ()),
            budget_exceeded=self.measurements["budget_exceeded"],
            influence=self.influence(intake.ids) if self.explain else None,
        )


def defend_intake(
    intake: Intake, defence: Chain, f: int | None, *, weights: Any, reference: Any, **options: Any
) -> Outcome:
    defence._check(len(intake.ids), f)
    by_id = None if weights is None else check_weights(weights, intake.ids, intake.positional)
    trusted = None if reference is None else intake.trusted(reference, "reference")
    if trusted is not None and intake.base is not None:
        trusted = Shifted(trusted, intake.base, -1.0)
    intake.screen()
    return defend(
        defence,
        intake.stack,
        f,
        intake.rejected,
        weights=by_id,
        base=intake.base,
        reference=trusted,
        positional=intake.positional,
        **options,
    )


def defend(
    defence: Chain,
    stack: Stack,
    f: int | None,
    rejected: Mapping[Hashable, str],
    *,
    state: State | None,
    seed: int,
    weights: Mapping[Hashable, float] | None = None,
    base: Source | None = None,
    reference: Source | None = None,
    positional: bool = False,
    explain: bool = False,
) -> Outcome:
    """Run a chain on the sound rows of a round, from which `rejected` were removed."""
    n, size = stack.shape
    left = max((f or 0) - len(rejected), 0)
    if (n, left) not in defence._fits and (unmet := defence._unmet(n, left)):
        raise TooFewUpdatesError(
            f"Too few updates are left: {len(rejected)} of {n + len(rejected)} were rejected "
            f"({summarise(rejected)}), and {unmet[0].name} needs {unmet[0]._requirement()}.",
            dict(rejected),
        )
    index, states = open_state(state, defence._names, size)
    clients = n + len(rejected) if positional else 0
    tracking = defence._tracking
    if tracking and state is not None and int(state.get("clients", 0)) != clients:
        raise PhalanxError(
            f"{tracking[0]} needs stable client ids, but the updates no longer match the last "
            "round's by position. Pass a mapping from client id to update in every round."
        )
    round = Round(
        f=left,
        index=index,
        _seed=_seeds.check_seed(seed),
        _base=base,
        _reference=reference,
        _weights=weights if defence._takes_weights else None,
        _explain=explain,
    )
    step = defence._run(stack, states, round)
    measurements = {"budget_exceeded": f is not None and len(rejected) > f, **step.measurements}
    if weights is not None:
        measurements["weights_ignored"] = not defence._takes_weights
    state = close_state(step.state or {}, defence._names, index, size) | {"clients": clients}
    return Outcome(step.value, stack, state, measurements, explain)


def close_state(states: State, names: Sequence[str], index: int, size: int) -> State:
    return {"round": index + 1, "size": size, "stages": {k: states.get(k, {}) for k in names}}


def open_state(state: State | None, names: Sequence[str], size: int) -> tuple[int, State]:
    """The round's index and each stage's state, once it is known to belong to these stages."""
    if state is None:
        return 0, {}
    if not isinstance(state, Mapping) or not {"round", "size", "stages"} <= state.keys():
        raise PhalanxError("state must be the .state of the last round's result, or None.")
    if set(state["stages"]) != set(names):
        raise PhalanxError(
            f"This state belongs to {'+'.join(state['stages'])}, not to {'+'.join(names)}. "
            "Start without a state."
        )
    states = {name: own for name, own in state["stages"].items() if not _empty(own)}
    if states and int(state["size"]) != size:
        raise PhalanxError(
            f"This state is for updates of {int(state['size']):,} numbers, not {size:,}. "
            "Start without a state."
        )
    return int(state["round"]), states


def _empty(state: object) -> bool:
    return isinstance(state, Mapping) and not state


def check_f(f: object) -> int | None:
    if f is None:
        return None
    if isinstance(f, bool) or not isinstance(f, int | numbers.Integral) or int(f) < 0:
        raise PhalanxError(f"f is a number of clients: a whole number from 0 up, not {f!r}.")
    return int(f)


def check_weights(weights: Any, ids: Sequence[Hashable], positional: bool) -> dict[Hashable, float]:
    if isinstance(weights, Mapping):
        if missing := [key for key in ids if key not in weights]:
            raise PhalanxError(f"weights has no entry for client {missing[0]!r}.")
        weights = [weights[key] for key in ids]
    elif not positional:
        raise PhalanxError("The updates are given by client id, so give the weights by id too.")
    try:
        values = np.asarray(arrays.to_host(weights), np.float64)
    except (TypeError, ValueError, OverflowError):
        raise PhalanxError("weights must be finite numbers, one for each client.") from None
    if values.shape != (len(ids),):
        raise PhalanxError(f"There are {len(ids)} updates, but weights has shape {values.shape}.")
    for key, value in zip(ids, values.tolist(), strict=True):
        if not 0 <= value < np.inf:
            raise PhalanxError(
                f"Weights must be finite and not negative, but client {key!r} has {value}."
            )
    if not values.any():
        raise PhalanxError("The weights are all zero: at least one must be positive.")
    return dict(zip(ids, values.tolist(), strict=True))

"""`aggregate`: one round of a defence."""

from collections.abc import Hashable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from phalanx._compute.sources import Shifted
from phalanx._core import arrays
from phalanx._protocols import adapters as lora
from phalanx._protocols import release
from phalanx._protocols.supplies import gathered, given
from phalanx._updates.intake import Intake
from phalanx._updates.lora.intake import AdapterIntake
from phalanx._updates.stack import Stack
from phalanx.errors import PhalanxError, warn
from phalanx.privacy._base import Mechanism
from phalanx.rules import State
from phalanx.rules._chain import Chain
from phalanx.rules._defend import Outcome, check_f, defend
from phalanx.rules._joining import as_chain
from phalanx.rules._weights import uneven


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
    privacy: dict[str, Any] | None = None
    """With `privacy=`: `epsilon` and `delta` for all rounds of this state, this round's
    `sensitivity` and `noise`, what it `protects`, `against` whom, and what is `not_covered`."""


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
    model: Any = None,
    root_data: Any = None,
    objective: Any = "classification",
    privacy: Any = None,
    adapters: Literal["products", "factors"] = "products",
    rank: int | None = None,
    lora_alpha: float | None = None,
) -> Aggregation:
    """Reduce one round's updates to one, withstanding up to f bad clients.

    A client whose update is not finite, or has the wrong structure, is rejected and the round goes
    on with f lowered by one. No input is changed.

    Args:
        updates: An n × d array or tensor, a `Stack`, a sequence of updates (ids 0 to n - 1), or a
            mapping from client id to update. An update is a NumPy, torch or JAX array, or any
            nesting of dicts, lists and tuples of them, where a leaf may be None for everyone.
        rule: A spec such as "nnm+trimmed_mean", a rule object, or a `chain`.
        f: How many bad clients to withstand. Rules whose formula holds f need it.
        weights: One number a client, as a sequence or by id, for `mean` and for rules that say
            `weighted=True`. Those cap them, and reject a client whose weight is not above 0.
        state: The last round's `.state`.
        base: The global model. With it, `updates` and `reference` are whole models: the rule sees
            their differences from it, and the result is a whole model.
        reference: The server's own trusted update, for `fltrust` and `monna`.
        seed: Random stages draw from it and from a round counter in the state.
        explain: Whether to work out `.influence`.
        device: Where to compute; by default, where the data is.
        model: For rules that need it, a torch module whose weights the updates are of. They are
            matched by name; lists and flat vectors, in the module's order. Without `base`, the
            updates are changes to the module's own weights.
        root_data: For rules that need them, the server's clean `(inputs, labels)`.
        objective: What `round.model.loss` is: "classification", "regression" or an `Objective`.
        privacy: Such as "gaussian(clip=1, noise=1.1)". The noise comes from the system's entropy,
            whatever the seed, and `state` carries the budget spent.
        adapters: How state dicts with `lora_A` and `lora_B` are merged. By "products", the rule
            sees each B A, and the result is the nearest adapter of `rank` (by default the base's,
            or the median), with the measurement "truncation_error". Gradients or changes of A and
            B have no such product: for them, pass "factors".
        lora_alpha: The adapters' common one. Without it, each change is taken to be B A itself,
            which is wrong if ranks differ and PEFT scales each by `lora_alpha` / its rank.

    >>> out = aggregate(np.array([[1.0], [2.0], [np.nan], [3.0], [1e9]]), "median")
    >>> out.value, out.rejected
    (array([2.5]), {2: 'the update holds NaN'})
    """
    defence, f = as_chain(rule), check_f(f)
    if defence._needs:
        defence._require(given(base, model, reference=reference, root_data=root_data))
    mechanism = None if privacy is None else _mechanism(privacy, defence, weights)
    if adapters != "products" or rank is not None or lora_alpha is not None:
        lora.check_options(adapters, rank, lora_alpha)
    known = None
    if adapters == "products" and isinstance(updates, Mapping | Sequence | Iterator | ValuesView):
        updates = updates if isinstance(updates, Mapping | Sequence) else list(updates)
        trees = updates.values() if isinstance(updates, Mapping) else updates
        known = lora.chosen(trees, base, defence, f, state, rank)
    if known is None:
        intake = Intake(updates, base, device, f, reference)
    else:
        known = replace(lora.scaled(known, lora_alpha), shortens=mechanism is None)
        intake = AdapterIntake(updates, base, device, f, reference, known)
        if lora_alpha is None and intake.modules.ranks_differ:
            warn("These adapters' ranks differ, so their scales may too: pass lora_alpha=.")
    outcome = defend_intake(
        intake,
        defence,
        f,
        weights=weights,
        state=state,
        reference=reference,
        model=model,
        root_data=root_data,
        objective=objective,
        seed=seed,
        explain=explain,
        clip=None if mechanism is None else mechanism.clip,
    )
    if mechanism is not None:
        return _private(outcome, intake, defence, mechanism, state)
    if state is not None and "privacy" in state:  # A release without noise spends everything.
        outcome.state["privacy"] = {**state["privacy"], "cost": np.inf}
    value = intake.restore(outcome.row._source, defence.rule.saturates, defence._trust)
    return report(outcome, intake, value)


def _mechanism(privacy: Any, defence: Chain, weights: Any) -> Mechanism | None:
    mechanism = release.for_server(privacy, defence)
    if mechanism is not None and weights is not None:
        raise PhalanxError("No sensitivity is proven with weights: leave them out, or privacy.")
    return mechanism


def _private(
    outcome: Outcome, intake: Intake, defence: Chain, mechanism: Mechanism, state: State | None
) -> Aggregation:
    if intake.layout._buffers and not intake.based:
        raise PhalanxError("Whole-number leaves can take no noise: pass base=, to keep its own.")
    bound = release.sensitivity(defence, mechanism, len(intake.ids), intake.f)
    row, ledger, said = release.release(outcome.row, mechanism, bound, release.ledger_in(state))
    outcome.state["privacy"] = ledger
    value = intake.restore(row._source, True, "server")
    return replace(report(outcome, intake, value), privacy=said)


def report(outcome: Outcome, intake: Intake, value: Any) -> Aggregation:
    return Aggregation(
        value=value,
        state=outcome.state,
        measurements={**outcome.measurements, **intake.measurements},
        rejected=intake.rejected,
        accepted=tuple(outcome.origin.ids or ()),
        budget_exceeded=outcome.measurements["budget_exceeded"],
        influence=outcome.influence(intake.ids) if outcome.explain else None,
    )


def defend_intake(
    intake: Intake,
    defence: Chain,
    f: int | None,
    *,
    weights: Any,
    reference: Any,
    model: Any = None,
    root_data: Any = None,
    objective: Any = None,
    clip: float | None = None,
    **options: Any,
) -> Outcome:
    defence._check(len(intake.ids), f)
    by_id = _weights(weights, intake, defence)
    trusted = None if reference is None else intake.trusted(reference, "reference")
    if trusted is not None and intake.base is not None:
        trusted = Shifted(trusted, intake.base, -1.0)
    left = max((f or 0) - len(intake.rejected), 0)
    first = None if clip else defence._first_read(len(intake.stack), left)
    intake.screen(first, options.get("explain", False))
    supplies = gathered(intake, defence._needs, model, objective, root_data)
    if by_id is not None or trusted is not None or clip:
        own = None if trusted is None else Stack._over(trusted, None, intake.columns)
        supplies = supplies._replace(weights=by_id, reference=own, clip=clip)
    options["positional"] = intake.positional
    outcome = defend(defence, intake.stack, f, intake.rejected, supplies, **options)
    if isinstance(intake, AdapterIntake):
        outcome.state["products"] = True
    return outcome


def require_weights(defence: Chain, weights: Any) -> None:
    if weights is None and defence._weighted:
        raise PhalanxError(f"{defence} needs weights: pass weights=, or --weights.")


def _weights(given: Any, intake: Intake, defence: Chain) -> dict[Hashable, float] | None:
    require_weights(defence, given)
    if given is None:
        return None
    by_id = _by_id(given, intake.ids, intake.positional)
    if defence._capped:  # They are the clients' claims.
        faults = {key: own for key, own in by_id.items() if not 0 < own < np.inf}
        intake.reject({k: f"its weight, {v}, is not a count above 0" for k, v in faults.items()})
        return by_id
    for key, value in by_id.items():
        if not 0 <= value < np.inf:
            raise PhalanxError(
                f"Weights must be finite and not negative, but client {key!r} has {value}."
            )
    if not any(by_id.values()):
        raise PhalanxError("The weights are all zero: at least one must be positive.")
    if not defence._takes_weights and uneven(by_id.values()):
        warn(defence._ignores_sizes)
    return by_id


def _by_id(weights: Any, ids: Sequence[Hashable], positional: bool) -> dict[Hashable, float]:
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
    return dict(zip(ids, values.tolist(), strict=True))

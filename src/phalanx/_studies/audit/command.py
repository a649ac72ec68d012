"""`audit`: try hard to break one defence."""

import hashlib
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from phalanx._core import atomic
from phalanx._core.atomic import PathLike
from phalanx._core.component import is_builtin, registered
from phalanx._core.console import print_json
from phalanx._protocols.plan import Plan
from phalanx._studies import report
from phalanx._studies.audit import contract, kappa
from phalanx._studies.plans import FIFTH, make_plans
from phalanx._studies.request import Request
from phalanx._studies.results import Audit
from phalanx._studies.study import Study
from phalanx.attacks import Attack
from phalanx.attacks._campaign import Campaign
from phalanx.errors import PhalanxError, PhalanxWarning, warn

_FIRST = [
    "adaptive",
    "label_flip+adaptive(aim='own')",
    "mean_reversal",
    "ipm",
    "fang_trim",
    "sign_flip+adaptive(aim='own')",
    "fang_krum",
    "adaptive(memory=0.8)",
    "label_flip+adaptive(aim='own', memory=0.9)",
]
"""A small budget goes to these, which most often do the greatest harm."""
_LAST = [
    "adaptive(aim='drift')",
    "adaptive(aim='principal')",
    "adaptive(aim='random')",
    "ipm(epsilon='search')",
    "alie(z='search')",
]
_MAX_ROWS = 200
"""The contract and κ are tried at the run's n and f, scaled down to about this many rows."""


def audit(
    file: PathLike | None = None, /, *, progress: bool | None = None, **settings: Any
) -> Audit:
    """Check one rule's contract, search for the input that moves it furthest, and train it under
    every fixed attack and several adaptive ones.

    Takes what `compare` takes, with one value for each setting but `attack`, which adds attacks to
    try first. `budget` limits the number of runs, the clean one included.

    >>> found = audit(rule="mean", model="linear", rounds=10, budget=2)
    >>> found.checks["hostile_rows"], found.worst_accuracy < 0.2 < found.clean_accuracy
    (False, True)
    """
    request = Request.read(file, settings)
    result = audit_request(request, progress)
    if request.json:
        print_json(result.to_dict())
    return result


def audit_request(
    request: Request, progress: bool | None = None, fallback: Path | None = None
) -> Audit:
    """The worst input is saved in `request.out`, or else in `fallback`."""
    budget, given = request.settings.pop("budget", None), request.settings.pop("attack", None)
    if budget is not None and (type(budget) is not int or budget < 2):
        raise PhalanxError(
            f"budget counts runs, the clean one too: give 2 or more, not {budget!r}."
        )
    if "rule" not in request.settings:
        raise PhalanxError("audit needs the rule to break, as in --rule nnm+trimmed_mean.")
    config = request.one()
    extra = [] if given is None else [each.attack for each in request.expand(attack=given)]
    clean, *asked = make_plans(
        [config.but(attack=a) for a in ("none", *extra)], FIFTH, bool(request.scheduler)
    )
    if clean.objective._ranking() != ("accuracy", True):
        raise PhalanxError(f"audit ranks attacks by accuracy, which {clean.objective} does not.")
    if not clean.byzantine:
        raise PhalanxError("audit needs attackers: set byzantine to 1 or more.")
    plans = list({str(p.campaign): p for p in (clean, *asked, *_arsenal(clean))}.values())
    study = Study(plans[:budget], request)
    subject = _subject(clean)
    faults, witness = contract.faults(subject), kappa.worst_input(subject)
    worst_input = {
        "updates": witness.updates,
        "byzantine": witness.byzantine,
        "f": subject.f,
        "seed": subject.seed,
    }
    saved = _save(worst_input, request.out or fallback)
    comparison = study.carry_out(progress)
    accuracies = {run.config["attack"]: run.accuracy or 0.0 for run in comparison.runs}
    worst = min(accuracies, key=accuracies.__getitem__, default=None)
    bound = clean.defence.kappa(subject.n, subject.f)
    if bound is not None and witness.kappa > bound + 1e-4:
        faults["proven_bound"] = f"κ reaches {witness.kappa:.4g}, above its bound of {bound:.4g}."
    elif bound is not None:
        faults["proven_bound"] = None
    faults["trains"] = next(
        (f"Under {each['config']['attack']}: {each['error']}" for each in comparison.failed), None
    )
    result = Audit(
        rule=str(clean.defence),
        clean_accuracy=accuracies.get("none"),
        worst_accuracy=accuracies.get(worst),
        worst_attack=worst,
        kappa=witness.kappa,
        kappa_bound=bound,
        checks={name: fault is None for name, fault in faults.items()},
        faults={name: fault for name, fault in faults.items() if fault is not None},
        worst_input=worst_input,
        worst_input_file=saved,
        comparison=comparison,
        untried=[str(plan.campaign) for plan in plans[len(study.plans) :]],
    )
    if request.out is not None:
        report.write_if_possible(request.out, comparison, result.to_dict())
    return result


def _arsenal(clean: Plan) -> list[Plan]:
    """Every attack that can run in this setting at its defaults, users' own first."""
    known = registered(Attack)
    names = sorted(known, key=lambda name: (is_builtin(known[name]), name))
    own = [name for name in names if not is_builtin(known[name])]
    plans = []
    for spec in (*own, *_FIRST, *names, *_LAST):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PhalanxWarning)
                plans.append(Plan(clean.config.but(attack=Campaign.of(spec)), clean.data))
        except PhalanxError as error:
            warn(f"The audit leaves out {spec}. {error}")
    return plans


def _subject(plan: Plan) -> contract.Subject:
    n, f, factor = plan.cohort, plan.f, -(-plan.cohort // _MAX_ROWS)
    if not plan.defence._unmet(n // factor, -(-f // factor)):
        n, f = n // factor, -(-f // factor)
    if not f:
        raise PhalanxError("audit needs a budget to test: set f to 1 or more.")
    return contract.Subject(plan.defence, n, f, plan.config.seed)


def _save(arrays: dict[str, Any], folder: Path | None) -> str | None:
    if folder is None:
        return None
    content = io.BytesIO()
    np.savez(content, **arrays)
    mark = hashlib.sha256(arrays["updates"].tobytes()).hexdigest()[:8]
    path = folder / f"worst-input-{mark}.npz"
    try:
        atomic.write(path, content.getvalue())
    except atomic.WriteError as error:
        warn(str(error))
        return None
    return str(path)

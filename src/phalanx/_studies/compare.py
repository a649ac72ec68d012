"""`compare`: the table of attacks against defences."""

from typing import Unpack

from phalanx._core.component import resolve
from phalanx._core.paths import PathLike
from phalanx._core.settings.config import Config
from phalanx._io.console import print_json
from phalanx._simulation.defaults import USUAL_RATE, is_personal
from phalanx._simulation.plan import Plan
from phalanx._simulation.protocols.base import Protocol
from phalanx._studies import report
from phalanx._studies.keywords import CompareKeywords, with_named_keywords
from phalanx._studies.runner import tuning
from phalanx._studies.runner.plans import FIFTH, Planner, check_score
from phalanx._studies.runner.request import Request
from phalanx._studies.runner.study import Study
from phalanx._studies.runner.tuned_study import TunedStudy
from phalanx._studies.shortlist import needs_of, shortlist
from phalanx._studies.tables.analysis import OPTIONS, Analysis
from phalanx._studies.tables.comparison import Comparison
from phalanx._studies.tables.scores import Score
from phalanx.errors import PhalanxError, warn
from phalanx.rules._api.joining import as_defence

_CLASSIC_RULES = ["mean", "median", "nnm+trimmed_mean"]
_FIXED_ATTACKS = ["none", "label_flip", "mean_reversal", "alie(z=1.5)"]
_SMALL_STACK = 4_000_000
"""The most numbers in a round's updates at which a table affords a second attack that probes."""


@with_named_keywords
def compare(
    file: PathLike | None = None,
    /,
    *,
    progress: bool | None = None,
    **settings: Unpack[CompareKeywords],
) -> Comparison:
    """Run every rule against every attack. By default, a fifth of the clients attack.

    The default rules are three classic ones and those that Phalanx recommends. The default attacks
    include `lookahead`, which plans ahead and takes most of the time.

    Args:
        file: A TOML file of settings. Keyword arguments override it.
        progress: Whether to show a progress bar; by default, only on a terminal.
        settings: What `run` takes. Any that is given as a list is an axis of the grid. And those
            below.
        out: A folder in which runs are stored and a report is written. Only missing runs are
            computed.
        workers, scheduler: The size of a local Dask cluster to start; or the address, the cluster
            or the client of your own.
        tune: Such as `{"lr": [0.01, 0.1, 1]}`. Each rule gets the values that do best on the
            validation rows, under its worst attack or, with `tune_on="clean"`, under none.
        score: "final", "best" (by the validation rows) or "last(k)".
        baseline: One of the rules. Each other cell gains `versus`, paired by seed.

    Returns:
        A `Comparison`. A run that raises is listed in its `.failed`, and one whose rule cannot
            take its setting in its `.inapplicable`.

    Raises:
        PhalanxError: If the settings are invalid, before any training.
        UnsavedError: If anything cannot be saved. It carries the result.

    >>> table = compare(rule=["mean", "median"], attack="noise", model="linear", rounds=20)
    >>> [(cell["rule"], cell["accuracy"] > 0.5) for cell in table.cells]
    [('mean', False), ('median', True)]
    """
    request = Request.read(file, settings)
    result = compare_request(request, progress)
    if request.json:
        print_json(result.to_dict())
    return result


def compare_request(request: Request, progress: bool | None = None) -> Comparison:
    """Carry out a request as a comparison, and write its report if it names a folder."""
    analysis = _analysis(request)
    score = Score.of(analysis.score)
    planner = Planner(request, progress, FIFTH, validated=score.best or bool(analysis.tune))
    configs = request.expand(**_default_axes(request, planner))
    if any(config.privacy not in (None, "none") for config in configs):
        configs = list(map(_as_if_private, configs))
    if len(set(map(is_personal, configs))) > 1:  # One figure must serve for both kinds of run.
        configs = [config.but(metric=config.metric or "personal_accuracy") for config in configs]
    rules = list(dict.fromkeys(str(as_defence(c.rule)) for c in configs if analysis.baseline))
    if analysis.baseline not in (None, *rules):
        raise PhalanxError(f"The baseline {analysis.baseline} is not among the rules: {rules}.")
    if analysis.baseline and len({config.seed for config in configs}) < 2:
        warn("With one seed, nothing shows whether a difference is more than noise. Give several.")
    study: Study | TunedStudy
    if analysis.tune:
        study = TunedStudy(configs, request, analysis, planner)
    else:
        check_score(score, cells := planner.checked_cells(configs))
        study = Study(planner.completed(configs, cells), request, analysis=analysis)
    result = study.run(progress)
    if request.folder is not None:
        report.conclude(request.folder, result, result)
    return result


def _default_axes(request: Request, planner: Planner) -> dict[str, list[str]]:
    """The rules and attacks for a grid that names none. They suit its first setting."""
    grids = [request.settings | grid for grid in request.grids or [{}]]
    if all(grid.keys() >= {"rule", "attack"} for grid in grids):
        return {}
    configs = request.expand()
    protocols = [resolve(Protocol, config.protocol) for config in configs]
    can_plan = all(protocol.has_server and protocol.waits_for_cohort for protocol in protocols)
    plan = planner.preview(configs[0])
    is_small = plan.cohort_size * plan.update_size <= _SMALL_STACK
    probing = ["adaptive"] * (is_small or not can_plan) + ["lookahead"] * can_plan
    return {"rule": _default_rules(plan), "attack": [*_FIXED_ATTACKS, *probing]}


def _default_rules(plan: Plan) -> list[str]:
    """The classic rules, and the shortlist's best for each thing that a defence may need."""
    by_needs = {needs_of(as_defence(rule)): rule for rule in reversed(shortlist(plan))}
    if len(by_needs) > 1:  # The classic rules stand for those that need nothing.
        del by_needs["nothing"]
    return list(dict.fromkeys([*_CLASSIC_RULES, *reversed(by_needs.values())]))


def _as_if_private(config: Config) -> Config:
    """A private run takes neither its rate nor its scale from the rows. So neither does a run that
    it is compared with, or privacy would seem to cost more than it does."""
    is_open = config.normalize is None and config.start_from is None
    return config.but(lr=config.lr or USUAL_RATE, normalize=False if is_open else config.normalize)


def _analysis(request: Request) -> Analysis:
    """Takes the study's own options out of the request."""
    options = {name: request.settings.pop(name) for name in OPTIONS if name in request.settings}
    for name in (name for grid in request.grids for name in OPTIONS if name in grid):
        raise PhalanxError(f"{name} is for the whole study: put it above the grids.")
    tune = tuning.ranges(options.get("tune", ()))
    on = options.get("tune_on", "worst")
    if on not in ("worst", "clean"):
        raise PhalanxError(f"tune_on must be worst or clean, not {on!r}.")
    if "tune_on" in options and not tune:
        raise PhalanxError("tune_on goes with tune, as in --tune lr=0.01,0.1,1.")
    for settings in (request.settings, *request.grids):
        for name in tune.keys() & settings.keys():
            if isinstance(settings.pop(name), list | tuple | range):
                raise PhalanxError(f"{name} is both tuned and an axis of the grid: choose one.")
    baseline = str(as_defence(options["baseline"])) if "baseline" in options else None
    return Analysis(str(Score.of(options.get("score", "final"))), baseline, tune, on)

"""The runs behind `advise`: tune each defence, find its worst attacks, and confirm them.

Every choice is made on held-out rows at one seed. Every figure is from the test rows at others.
Each step runs for all defences at once, so that a cluster has work for every worker.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from phalanx._simulation.plan import Plan
from phalanx._studies.audit.search import attacked_plans, distinct, harm, varied
from phalanx._studies.audit.suite import attack_suite
from phalanx._studies.results.run import Run
from phalanx._studies.runner.plans import Planner
from phalanx._studies.runner.request import Request
from phalanx._studies.runner.study import Study
from phalanx._studies.store.keys import Keys
from phalanx._studies.tables.cells import cell_of
from phalanx._studies.tables.table import Cell, merit
from phalanx.attacks._api.chain import AttackChain
from phalanx.errors import PhalanxError, PhalanxWarning

log = logging.getLogger("phalanx")
_SCOUT = "lookahead"
"""The attack that is most often the worst. It tunes the rates, and shows where a defence falls."""
_TRIAL, _SHORTEST = 4, 5
"""A trial has a quarter of the rounds, and no fewer than five."""
_SURE = (_SCOUT, "adaptive")
"""These are finalists without a trial."""
_WINNERS = 2
"""How many attacks of each kind go on from the trials."""


@dataclass(eq=False)
class Contender:
    """One defence, and what has been found of it. Mappings are by the count of attackers."""

    rule: str
    needs: str
    clean_plans: dict[int, Plan] = field(default_factory=dict)
    """For each count that the rule can take."""
    finalists: list[AttackChain] = field(default_factory=list)
    clean: Cell | None = None
    confirmed: dict[int, Cell] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    withstands: int = 0
    raced_at: set[int] = field(default_factory=set)
    """The counts at which it has met every attack that is to be tried."""

    @property
    def first_plan(self) -> Plan:
        return next(iter(self.clean_plans.values()))

    @property
    def final_plan(self) -> Plan:
        """As it would be deployed: for the count that it withstands, or else for the first."""
        return self.clean_plans.get(self.withstands, self.first_plan)


class Contest:
    """Carries out the steps of `advise`. No run is computed twice."""

    def __init__(
        self,
        planner: Planner,
        request: Request,
        progress: bool | None,
        confirm: int,
        rates: Sequence[float],
    ) -> None:
        self.planner = planner
        self.request = request
        self.progress = progress
        self.confirm = confirm
        self.rates = rates
        """Those that every defence chooses among."""
        self.keys = Keys()
        self.runs: dict[str, Run] = {}
        self.errors: dict[str, str] = {}
        self.computed = self.unsaved = 0

    def play(self, step: str, plans: Sequence[Plan]) -> None:
        """Compute those of the plans that are new, or find them in the store."""
        known = self.runs.keys() | self.errors.keys()
        new = [replace(p, scores_held_out=True) for p in plans if self.keys.key(p) not in known]
        if not new:
            return
        study = Study(new, self.request, aside=True, keys=self.keys)
        log.info(f"{step}: {len(study.plans)} run{'s' * (len(study.plans) > 1)}.")
        with warnings.catch_warnings():
            if not all(plan.attack.idle for plan in new):  # Attackers can provoke any warning.
                warnings.simplefilter("ignore", PhalanxWarning)
            result = study.run(self.progress)
        self.runs |= study.runs
        self.errors |= study.errors
        self.computed += result.computed
        self.unsaved += result.unsaved

    def run_of(self, plan: Plan) -> Run | None:
        """A plan's run, once it is played; None if it raised."""
        return self.runs.get(self.keys.key(plan))

    def harm_of(self, plan: Plan) -> tuple[bool, float]:
        """What ranks plans that are played: making the run raise is the greatest harm of all."""
        run = self.run_of(plan)
        return run is None, 0.0 if run is None else harm(run)

    def tune(self, contenders: Sequence[Contender], count: int, under: str = _SCOUT) -> None:
        """Give each the best of the contest's rates against so many attackers."""
        trials = {
            each: [_attacked(each.clean_plans[count], under).at_rate(rate) for rate in self.rates]
            for each in contenders
        }
        if len(self.rates) > 1:
            plans = [plan for plans in trials.values() for plan in plans]
            self.play(
                f"With {count} attacking, the rates" if under == _SCOUT else "The rates", plans
            )
            for each, plans in trials.items():
                rate = min(plans, key=self.harm_of).config.lr
                each.clean_plans[count] = each.clean_plans[count].at_rate(rate)

    def confirm_clean(self, contenders: Sequence[Contender]) -> None:
        """Score each without an attack, on the fresh seeds."""
        fresh = {each: self._on_fresh_seeds(each.final_plan) for each in contenders}
        self.play("Without an attack", [plan for plans in fresh.values() for plan in plans])
        for each, plans in fresh.items():
            each.clean = self._cell(plans, each, each.final_plan.byzantine)

    def scout(
        self, defences: Sequence[Contender], holds: Callable[[Run], bool]
    ) -> tuple[dict[Contender, Plan], list[Contender]]:
        """For each defence, the clean plan at the least count at which the scout beats it, or else
        at its greatest. That is where attacks differ enough to be told apart. And the defences
        that it beats at their first count."""
        reached = {each: min(each.clean_plans) for each in defences}
        standing = list(defences)
        held: set[Contender] = set()
        for count in sorted({count for each in defences for count in each.clean_plans}):
            standing = [each for each in standing if count in each.clean_plans]
            reached |= dict.fromkeys(standing, count)
            self.tune(standing, count)
            plans = {each: _attacked(each.clean_plans[count], _SCOUT) for each in standing}
            self.play(f"With {count} attacking, a first attack", list(plans.values()))
            runs = {each: self.run_of(plan) for each, plan in plans.items()}
            standing = [each for each, run in runs.items() if run and holds(run)]
            held.update(standing)
        places = {each: each.clean_plans[count] for each, count in reached.items()}
        return places, [each for each in defences if each not in held]

    def seed_finalists(self, defence: Contender) -> None:
        """Give a defence the finalists that need no trial, as far as they can attack it."""
        known = {"none", *map(str, defence.finalists)}
        attacks = (_attacked(defence.first_plan, spec).attack for spec in _SURE)
        defence.finalists += [attack for attack in attacks if str(attack) not in known]

    def race(self, places: dict[Contender, Plan]) -> None:
        """Give each defence its finalists: the sure ones, and the most harmful of each kind in
        trials of the whole suite, in the setting of its clean plan."""
        trials = {defence: _trials(clean) for defence, clean in places.items()}
        self.play("Racing the attacks", [plan for plans in trials.values() for plan in plans])
        for defence, plans in trials.items():
            self.seed_finalists(defence)
            defence.raced_at.add(places[defence].byzantine)
            taken = {"none", *map(str, defence.finalists)}
            by_kind: dict[str, list[AttackChain]] = {}
            for plan in sorted(plans, key=self.harm_of, reverse=True):
                if str(plan.attack) not in taken:
                    by_kind.setdefault(_kind(plan.attack), []).append(plan.attack)
            defence.finalists += [attack for kind in by_kind.values() for attack in kind[:_WINNERS]]

    def attack(self, defences: Sequence[Contender], count: int) -> None:
        """Run each defence's finalists with so many attackers, and confirm the worst."""
        self.tune(defences, count)
        finals = {
            each: [
                each.clean_plans[count],
                *(varied(each.clean_plans[count], attack=a.attacks) for a in each.finalists),
            ]
            for each in defences
        }
        step = f"With {count} attacking"
        self.play(f"{step}, the finalists", [plan for plans in finals.values() for plan in plans])
        fresh = {}
        for each, plans in finals.items():
            worst = max(plans, key=self.harm_of)
            fresh[each] = self._on_fresh_seeds(worst) if self.run_of(worst) else [worst]
        self.play(f"{step}, fresh seeds", [plan for plans in fresh.values() for plan in plans])
        for each, plans in fresh.items():
            earlier = each.confirmed.pop(count, None)
            if (cell := self._cell(plans, each, count)) is not None:
                # A new finalist can be worse at the search's seed, yet kinder at the fresh ones.
                each.confirmed[count] = min(earlier or cell, cell, key=merit)

    def _on_fresh_seeds(self, plan: Plan) -> list[Plan]:
        seeds = range(plan.config.seed + 1, plan.config.seed + 1 + self.confirm)
        with warnings.catch_warnings(action="ignore", category=PhalanxWarning):
            return self.planner.plans([plan.config.but(seed=seed) for seed in seeds])

    def _cell(self, plans: Sequence[Plan], contender: Contender, count: int) -> Cell | None:
        """The plans' runs as one cell; None unless all ended, since leaving one out could flatter.
        What went wrong is added to the contender's faults."""
        keys = list(map(self.keys.key, plans))
        attack = "no attack" if plans[0].attack.idle else plans[0].attack
        if error := next(filter(None, map(self.errors.get, keys)), None):
            contender.faults[count] = f"It failed under {attack}: {error}"
            return None
        cell = cell_of([self.runs[key] for key in keys], ())
        if cell["stalled"]:
            contender.faults[count] = f"It let no update through in many rounds, under {attack}."
        return cell


def spend_budget(defence: Contender, budget: int) -> None:
    """In place of a race, take the suite's first attacks. The clean run counts too."""
    defence.finalists += [plan.attack for plan in _suite(defence.first_plan)]
    defence.finalists = list({str(each): each for each in defence.finalists}.values())[: budget - 1]
    defence.raced_at = set(defence.clean_plans)


def _suite(clean: Plan) -> list[Plan]:
    """A plan for each of the audit's attacks that suits this setting."""
    certain, families = attack_suite("accuracy", bool(clean.defence.client_side))
    specs = [*certain, *(spec for family in families for spec in family)]
    return distinct([clean, *attacked_plans(clean, specs, "accuracy")])[1:]


def _trials(clean: Plan) -> list[Plan]:
    """The suite, with attacks that probe cut short. Fixed ones cost little, and may act late."""
    before = clean.config.attack_start - 1
    rounds = max((clean.config.rounds - before) // _TRIAL, _SHORTEST) + before
    short = {"rounds": min(rounds, clean.config.rounds), "eval_every": rounds}
    trials = []
    for plan in _suite(clean):
        with contextlib.suppress(PhalanxError):  # It may not act so early, and then runs whole.
            plan = plan if _kind(plan.attack) == "fixed" else varied(plan, **short)
        trials.append(plan)
    return trials


def _kind(attack: AttackChain) -> str:
    """Attacks race only their own kind: those that plan ahead start slowly, and would all lose."""
    if attack.plans_ahead:
        return "planning"
    return "probing" if attack.probes_defence else "fixed"


def _attacked(clean: Plan, attack: str) -> Plan:
    """The plan under an attack; or as it is, where that cannot attack."""
    try:
        return varied(clean, attack=attack)
    except PhalanxError:
        return clean

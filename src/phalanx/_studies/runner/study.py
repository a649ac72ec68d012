"""Carrying out many plans: only those that are missing, each stored as soon as it is done."""

import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from phalanx._core import plugins
from phalanx._io.atomic import WriteError
from phalanx._io.console import progress_bar
from phalanx._io.versions import NewerFormatError
from phalanx._simulation.plan import Plan
from phalanx._studies.results.run import Run
from phalanx._studies.runner import curves
from phalanx._studies.runner.execution import execute
from phalanx._studies.runner.forks import Advance, side_by_side
from phalanx._studies.runner.plans import Inapplicable
from phalanx._studies.runner.prefix_groups import PrefixGroup, PrefixGroups
from phalanx._studies.runner.request import Request
from phalanx._studies.runner.shared_prefix import run_prefix
from phalanx._studies.runner.when_to_fork import processes_for
from phalanx._studies.store.folder import OPTIONAL, REPORT
from phalanx._studies.store.keys import Keys, revisions
from phalanx._studies.store.store import Store
from phalanx._studies.tables.analysis import TUNED, Analysis
from phalanx._studies.tables.comparison import Comparison
from phalanx.errors import warn

T = TypeVar("T")
Failure = dict[str, Any]
_PACKAGE = str(Path(__file__).parents[2])


def attempt(work: Callable[..., T], *arguments: Any) -> T | Failure:
    """Call `work`, and return its result, or a record of what it raised and where in the user's
    code.
    """
    try:
        return work(*arguments)
    except NewerFormatError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        users_frames = [
            f for f in frames if not f.filename.startswith((_PACKAGE, sys.prefix, sys.base_prefix))
        ]
        return {
            "error": f"{type(error).__name__}: {error}",
            "where": f"{users_frames[-1].filename}, line {users_frames[-1].lineno}"
            if users_frames
            else None,
            "traceback": traceback.format_exc(),
        }


class Study:
    """Carries out a set of plans, here or on a cluster, and reuses the runs that are stored."""

    def __init__(
        self,
        plans: Sequence[Plan | Inapplicable],
        request: Request,
        aside: bool = False,
        analysis: Analysis | None = None,
        keys: Keys | None = None,
    ) -> None:
        """The runs of a study `aside` are stored, but the folder's report stays another's."""
        self.request = request
        self.store = None if request.out is None else Store(request.out)
        self.keys = keys or Keys()
        self.analysis = analysis or Analysis()
        self.plans = {self.keys.key(plan): plan for plan in plans if isinstance(plan, Plan)}
        self.inapplicable = [
            {
                "config": each.config | dict.fromkeys(self.analysis.varying, TUNED),
                "reason": each.reason,
            }
            for each in plans
            if isinstance(each, Inapplicable)
        ]
        self.planned = {key: plan.spelt_settings() for key, plan in self.plans.items()}
        self.runs: dict[str, Run] = {}
        self.failed: list[Failure] = []
        self.errors: dict[str, str] = {}
        """What each of those raised, by its key."""
        self.unsaved: list[Run] = []
        self.computed = 0
        if self.store is not None and request.folder is not None:
            request.folder.check(REPORT, OPTIONAL)
            if self.store.holds_foreign_study():
                request.folder.check(["study.json"])
            for name, doubt in self.keys.doubts.items():
                warn(f"The {name}'s code cannot be known ({doubt}), so no stored run is reused.")
            for key in self.plans:
                self.store.set_aside_if_outdated(key)
            try:
                if not aside:
                    names = [path.name for path in request.plugins]
                    self.store.begin(self.planned, names, self.analysis, self.inapplicable)
            except WriteError:
                if not all(map(self.load_cached, self.plans)):
                    raise

    def load_cached(self, key: str) -> bool:
        if self.store is not None and key not in self.runs and (run := self.store.load(key)):
            # One key means one content, whatever file or release it came through.
            self.runs[key] = self._as_planned(run, key)
        if key in self.runs and self.plans[key].scores_held_out and self.runs[key].held_out is None:
            del self.runs[key]
        return key in self.runs

    def _as_planned(self, run: Run, key: str) -> Run:
        """The run, with all that its plan tells without training."""
        plan = self.plans[key]
        return replace(
            run,
            fingerprint=key,
            config=self.planned[key],
            chosen=plan.chosen,
            origins=self.keys.origins(plan),
            trivial=plan.trivial or None,
            margin_of_luck=plan.criterion.margin_of_luck(plan.data),
            attack_plans_ahead=plan.attack.plans_ahead,
        )

    def checkpoint(self, key: str) -> Path | None:
        return None if self.store is None else self.store.checkpoint(key)

    def board(self, key: str) -> Path | None:
        folder = self.request.tensorboard
        return folder and curves.place(folder, self.planned[key], key)

    def record(self, key: str, outcome: Run | Failure) -> None:
        """Keep a run or its failure, and store it.

        A run that the disk refuses stays in memory, and is offered again after the next.
        """
        config = self.planned[key]
        if isinstance(outcome, Run):
            outcome = replace(outcome, revisions=revisions(self.plans[key]))
            self.runs[key] = self._as_planned(outcome, key)
            self.computed += 1
        else:
            self.errors[key] = outcome["error"]
            self.failed.append({"config": config, **outcome})
            logging.getLogger("phalanx").warning(
                f"{config['rule']} against {config['attack']}, seed {config['seed']}, failed: "
                f"{outcome['error']}" + (f" ({outcome['where']})" if outcome.get("where") else "")
            )
        if self.store is None:
            return
        if isinstance(outcome, Run):
            self.unsaved.append(self.runs[key])
        try:
            while self.unsaved:
                self.store.save(self.unsaved[0])
                self.unsaved.pop(0)
            if not isinstance(outcome, Run):
                self.store.save_failure(key, self.failed[-1])
        except WriteError as error:
            if len(self.unsaved) <= 1:
                warn(f"{error} Finished runs are kept in memory: make room, and they are saved.")

    def run(self, progress: bool | None) -> Comparison:
        missing = {key: plan for key, plan in self.plans.items() if not self.load_cached(key)}
        groups = PrefixGroups(missing, self.keys, self.store)
        rounds = sum(plan.rounds for plan in missing.values()) + groups.rounds
        with progress_bar(f"{len(missing)} runs", rounds, progress) as advance:
            if missing and (self.request.workers or self.request.scheduler):
                self._on_cluster(missing, groups, advance)
            else:
                if (processes := processes_for(missing.values())) > 1:
                    self._in_forks(missing, groups, advance, processes)
                self._here(missing, groups, advance)
        return self.result()

    def run_one(self, key: str, progress: bool | None) -> Run:
        """One run, with its model. What it raises reaches the caller."""
        plan = self.plans[key]
        groups = PrefixGroups({key: plan}, self.keys, self.store)
        with progress_bar("Training", plan.rounds + groups.rounds, progress) as advance:
            run = self._execute(key, groups, advance, keep_model=True)
        self.record(key, run)
        groups.finish(key)
        return run

    def draw(self, key: str) -> None:
        """The curves of a run that was not computed here."""
        if (board := self.board(key)) is not None and not board.exists() and key in self.runs:
            with curves.following(board) as write:
                write(self.runs[key].history)

    def result(self) -> Comparison:
        """The finished runs as a comparison, with those that failed or are missing."""
        for key in self.runs:
            self.draw(key)
        return Comparison(
            runs=[self.runs[key] for key in self.plans if key in self.runs],
            computed=self.computed,
            reused=len(self.runs) - self.computed,
            failed=self.failed,
            missing=[
                self.analysis.placed(k, v) for k, v in self.planned.items() if k not in self.runs
            ],
            inapplicable=self.inapplicable,
            _analysis=self.analysis,
            unsaved=len(self.unsaved),
        )

    def _claim(self, key: str, wait: bool) -> contextlib.AbstractContextManager[bool]:
        return self.store.claim(key, wait) if self.store else contextlib.nullcontext(True)

    def _execute(
        self, key: str, groups: PrefixGroups, advance: Advance, keep_model: bool = False
    ) -> Run:
        resume_point = groups.resume_point(key, functools.partial(_played, advance=advance))
        places = self.checkpoint(key), resume_point, self.board(key)
        return execute(self.plans[key], advance, *places, keep_model=keep_model)

    def _here(self, missing: dict[str, Plan], groups: PrefixGroups, advance: Advance) -> None:
        """Compute the missing runs in this process.

        Runs that another process is busy with are put off, and then waited for.
        """
        for wait in (False, True):
            for key, plan in list(missing.items()):
                with self._claim(key, wait) as granted:
                    if not granted:
                        continue
                    if self.load_cached(key):
                        advance(plan.rounds)
                    else:
                        self.record(key, attempt(self._execute, key, groups, advance))
                    groups.finish(key)
                    del missing[key]

    def _in_forks(
        self, missing: dict[str, Plan], groups: PrefixGroups, advance: Advance, processes: int
    ) -> None:
        """Compute the shared prefixes side by side, and then the runs. What is done leaves
        `missing`; a run that fails there stays, so that it fails here in the usual way."""

        @contextlib.contextmanager
        def claim(key: str) -> Iterator[bool]:
            with self._claim(key, wait=False) as granted:
                yield granted and not self.load_cached(key)

        prefixes = {
            name: functools.partial(_played, group) for name, group in groups.groups.items()
        }
        with contextlib.closing(side_by_side(prefixes, processes, advance)) as done:
            for name, resume_points in done:
                groups.groups[name].take(resume_points)
        runs = {key: functools.partial(self._execute, key, groups) for key in missing}
        with contextlib.closing(side_by_side(runs, processes, advance, claim)) as finished:
            for key, run in finished:
                self.record(key, run)
                groups.finish(key)
                del missing[key]

    def _on_cluster(self, missing: dict[str, Plan], groups: PrefixGroups, advance: Advance) -> None:
        """Compute the shared prefixes on a cluster, and then the missing runs."""
        from phalanx._studies.runner import cluster

        local = self.request.scheduler is None
        scheduler = self.request.client or self.request.scheduler
        with cluster.connected(self.request.workers, scheduler) as client:

            def spread(work: Any, jobs: dict[str, tuple[Plan, Path | None, Any]]) -> Any:
                sendable = {
                    k: (plan, path if local else None, more)
                    for k, (plan, path, more) in jobs.items()
                }
                tried = functools.partial(attempt, work)
                return contextlib.closing(cluster.spread(client, tried, sendable, plugins.SOURCES))

            prefixes = {
                k: (group.unattacked, group.checkpoint, group.forks)
                for k, group in groups.groups.items()
            }
            with spread(run_prefix, prefixes) if prefixes else contextlib.nullcontext([]) as done:
                for name, outcome in done:
                    groups.groups[name].take(outcome)
                    advance(groups.groups[name].rounds)
            runs = {
                k: (plan, self.checkpoint(k), groups.resume_point(k)) for k, plan in missing.items()
            }
            with spread(execute, runs) as done:
                for key, outcome in done:
                    self.record(key, outcome)
                    self.draw(key)
                    groups.finish(key)
                    advance(missing[key].rounds)


def _played(group: PrefixGroup, advance: Advance) -> Any:
    """The group's resume points, or how its prefix failed."""
    return attempt(run_prefix, group.unattacked, advance, group.checkpoint, group.forks)

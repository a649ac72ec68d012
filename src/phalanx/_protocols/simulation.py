"""One federated run: clients train, attackers strike, the defence aggregates, the server steps."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from phalanx import _compute
from phalanx._compute.sources import Dense, Source
from phalanx._core import arrays, seeds
from phalanx._core.arrays import Indices
from phalanx._learning.continual import Curriculum
from phalanx._learning.evaluation import THRESHOLD, Examiner
from phalanx._learning.feed import Feed
from phalanx._learning.lessons import Lessons
from phalanx._learning.server import Server
from phalanx._learning.setup import new_clients, new_network
from phalanx._protocols.plan import Plan
from phalanx._updates.intake import sound_rows
from phalanx._updates.stack import Stack
from phalanx.attacks._base import Scene
from phalanx.attacks._campaign import prober
from phalanx.errors import TooFewUpdatesError
from phalanx.rules._defend import defend


@dataclass
class Progress:
    """What a run has recorded and carried along so far."""

    index: int = 0
    """How many rounds are done."""
    diverged: bool = False
    skipped: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    cohorts: list[Indices] = field(default_factory=list)
    shares: list[Any] = field(default_factory=list)
    flagged: list[int] = field(default_factory=list)
    flagged_in: int = 0
    defence: dict[str, Any] | None = None
    attack: dict[str, Any] | None = None
    last_change: Tensor | None = None
    memory: dict[str, Tensor] = field(default_factory=dict)


class Simulation:
    """Make and step it inside `single_threaded_libraries`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config, self.progress = plan, plan.config, Progress()
        self.tasks = plan.divide()
        self.rounds = plan.rounds
        self.backend = _compute.select(plan.device)
        self.network = new_network(plan)
        self.feed = Feed(plan, self.network.module)
        self.clients, note = new_clients(plan, self.network, self.feed)
        self.root = self.clients.lone()
        self.notes = [note] if note else []
        self.server = Server(self.network, plan.config)
        self.lessons = Lessons(plan, self.feed, self.tasks)
        self.curriculum = Curriculum(self.lessons, self.clients, self.progress.memory)
        self.test = Examiner(plan.data.test, self.feed, self.network)
        validation = plan.data.validation
        self.validation = Examiner(validation, self.feed, self.network) if validation else None

    @property
    def done(self) -> bool:
        return self.progress.diverged or self.progress.index == self.rounds

    def step(self) -> None:
        """Play one round, and evaluate if it is due."""
        progress, config, started = self.progress, self.config, time.perf_counter()
        with np.errstate(over="ignore", invalid="ignore"):
            found = self._play(self._cohort())
        progress.diverged |= not bool(self.network.flat.sum().isfinite())
        progress.seconds.append(time.perf_counter() - started)
        progress.index += 1
        within = (progress.index - 1) % config.rounds + 1
        if progress.diverged or within == config.rounds or within % (config.eval_every or 1) == 0:
            progress.history.append({"round": progress.index, **self._evaluate(), **found})
        if within == config.rounds and not self.done:
            self.curriculum.end_task(progress.index // config.rounds - 1)
            self._forget()

    def _cohort(self) -> Indices:
        plan = self.plan
        if plan.cohort == plan.clients:
            return np.arange(plan.clients)
        rng = seeds.stream(self.config.seed, "cohort", self.progress.index)
        return np.sort(rng.choice(plan.clients, plan.cohort, replace=False))

    def _play(self, cohort: Indices) -> dict[str, Any]:
        """The round itself. Returns the single numbers that attack and defence measured."""
        plan, progress, ids = self.plan, self.progress, cohort.tolist()
        updates = self.clients.train(
            self.curriculum.assign(cohort, progress.index, progress.last_change)
        )
        clean = Stack._over(self._source(updates), ids)
        if 2 * np.isfinite(clean._squares()).sum() <= len(cohort):
            progress.diverged = True
            return {}
        base, weights = self._source(self.network.flat[None]), None
        if self.config.weighted:
            sizes = self.lessons.samplers[progress.index // self.config.rounds].sizes
            weights = dict(zip(ids, sizes[cohort].tolist(), strict=True))
        stack, found = self._attack(clean, cohort, base, weights)
        stack, bad = sound_rows(stack)
        reference = None
        if plan.defence._needs_reference:
            reference = self._source(self.root.train(self.lessons.assign_server(progress.index)))
        shares, distils = np.zeros(len(cohort), np.float32), self.curriculum.distils(progress.index)
        try:
            if len(bad) == len(cohort):
                raise TooFewUpdatesError("Every update was rejected.")
            outcome = defend(
                plan.defence,
                stack,
                plan.f,
                dict.fromkeys(bad, "not finite"),
                state=progress.defence,
                seed=self.config.seed,
                weights=weights,
                base=base,
                reference=reference,
                explain=self.config.explain or distils,
            )
        except TooFewUpdatesError:
            progress.skipped += 1
        else:
            aggregate = arrays.to_tensor(outcome.row.values()[0])
            if outcome.explain:
                shares[:] = list(outcome.influence(ids).values())
            progress.defence = outcome.state
            found |= outcome.measurements
            progress.last_change = self.server.apply(aggregate)
            if distils:
                self._distil(stack, dict(zip(ids, shares * len(ids), strict=True)))
            for name, values in self.clients.counters.items():
                self.network.counters[name].copy_(values.long().median(dim=0).values)
            self._note_flagged(outcome.measurements.get("fldetector/flagged"))
        if self.config.explain:
            progress.cohorts.append(cohort)
            progress.shares.append(shares)
        scalars = {k: v.item() if isinstance(v, np.generic) else v for k, v in found.items()}
        numbers = {
            k: v for k, v in scalars.items() if isinstance(v, int | float) and abs(v) < np.inf
        }
        return {"rejected": len(bad), **numbers}

    def _distil(self, sent: Stack, relative_shares: dict[Any, float]) -> None:
        """Clients that the rule distrusted do not teach, or they would get round it."""
        flat = self.network.flat
        assert self.progress.last_change is not None
        before = flat - self.progress.last_change

        def weights(row: int) -> Tensor:
            return before + arrays.to_tensor(sent[row]).to(flat.dtype) if row >= 0 else before

        rows = [k for k, key in enumerate(sent.ids or ()) if relative_shares[key] >= THRESHOLD]
        self.curriculum.distil(self.progress.index, [partial(weights, k) for k in (*rows, -1)])
        self.progress.last_change = flat - before

    def _note_flagged(self, flagged: list[int] | None) -> None:
        if not flagged or self.progress.flagged:
            return
        self.progress.flagged, self.progress.flagged_in = flagged, self.progress.index + 1
        if self.config.restart:
            self.network.flat.copy_(new_network(self.plan).flat)
            self._forget()

    def _forget(self) -> None:
        self.clients.forget()
        self.root.forget()
        self.server.moments.clear()

    def _attack(
        self, clean: Stack, cohort: Indices, base: Source, weights: Any
    ) -> tuple[Stack, dict[str, Any]]:
        plan, progress, seed = self.plan, self.progress, self.config.seed
        if plan.campaign.idle:
            return clean, {}
        change = progress.last_change
        scene = Scene(
            clean=clean,
            rows=np.flatnonzero(self.lessons.ranks[cohort] >= 0),
            seed=seed,
            index=progress.index,
            budget=plan.f,
            defence=prober(
                plan.defence, plan.f, progress.defence, seed, base, clean, weights=weights
            ),
            defence_name="" if plan.defence.stages else plan.defence.rule.name,
            base=self.backend.asarray(self.network.flat),
            last_change=None if change is None else self.backend.asarray(change),
            fresh_model=lambda: new_network(plan, "decoy").flat,
        )
        step = plan.campaign.strike(scene, progress.attack)
        progress.attack = step.state
        return clean if step.value is None else scene.attacked(step.value), dict(step.measurements)

    def _source(self, rows: Tensor) -> Source:
        return Dense(arrays.place(rows, self.backend.device), self.backend)

    def _evaluate(self) -> dict[str, Any]:
        predictions, losses = self.test.examine()
        self.progress.diverged |= not np.isfinite(losses).all()
        if self.progress.diverged:
            return {"accuracy": 1 / len(self.plan.data.classes), "loss": None, "diverged": True}
        correct = predictions == self.test.labels
        found: dict[str, Any] = {"accuracy": float(correct.mean()), "loss": float(losses.mean())}
        if self.config.tasks is not None:
            found["task"] = (self.progress.index - 1) // self.config.rounds + 1
            found["task_accuracies"] = [float(correct[task.test].mean()) for task in self.tasks]
        if self.validation is not None:
            agree = self.validation.examine()[0] == self.validation.labels
            found["validation_accuracy"] = float(agree.mean())
        if backdoor := self.plan.campaign.backdoor:
            stamped, _ = self.test.examine(
                lambda x: self.lessons.trigger.stamp(x, backdoor._tested)
            )
            others = stamped[self.test.labels != backdoor.target]
            found["backdoor_success"] = float(
                (others == backdoor.target).sum() / max(len(others), 1)
            )
        return found

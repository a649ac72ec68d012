"""The simulated attackers: they poison their training, and then forge their updates."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phalanx._core import arrays, seeds
from phalanx._core.arrays import Indices
from phalanx._data.trigger import Trigger
from phalanx._learning import momentum
from phalanx._learning.engines import OwnLoss
from phalanx._learning.sampling import Sampler
from phalanx._learning.work import Work
from phalanx._protocols.server import Server
from phalanx._protocols.setting import Setting, new_network
from phalanx._protocols.state import State
from phalanx._updates.stack import Stack
from phalanx.attacks import Batch
from phalanx.attacks._probe import Probe
from phalanx.attacks._view import Scene

Retrain = Callable[..., Tensor]


class Attackers:
    def __init__(self, setting: Setting, server: Server) -> None:
        self.setting, self.server, self.plan = setting, server, setting.plan
        self.campaign = self.plan.campaign.fitted(Trigger(self.plan.data))
        self.ranks = np.full(self.plan.clients, -1)
        """Each client's place among the attackers, or -1."""
        self.ranks[self.plan.attackers] = np.arange(len(self.plan.attackers))

    def among(self, cohort: Indices) -> list[int]:
        return list(cohort[self.ranks[cohort] >= 0].tolist())

    def states(self, state: State) -> dict[str, Any]:
        """Each attack's own, by its name, where it has one."""
        return self.campaign.open(state.attack, len(state.weights))[1]

    def excuse(self, work: Work) -> Work:
        """Without the attackers, if nothing will ever read their updates or their momenta."""
        if not (self.campaign.active(work.index) and self._dispensable):
            return work
        return work.of(np.flatnonzero(self.ranks[work.clients] < 0))

    @functools.cached_property
    def _dispensable(self) -> bool:
        plan, (attack, *others) = self.plan, self.campaign.attacks
        if others or not attack._ignores_own or (attack.stop or plan.rounds) < plan.rounds:
            return False
        probed = attack.sees == "defence" and "reference" in plan.defence._needs  # By their mean.
        if probed or "model" in attack._needs or self.setting.network.first.counters:
            return False
        cohorts = map(self.setting.sample, range(plan.rounds))
        return plan.byzantine < plan.cohort or all((self.ranks[c] < 0).any() for c in cohorts)

    def poison(self, work: Work, state: State) -> Work:
        active = self.campaign.active(state.index)
        for attack in active.values() if state.last_change is not None else ():
            if (mask := attack.frozen_coordinates(state.last_change)) is not None:
                work = replace(work, frozen=(self.plan.attackers, mask))
        poisons = {name: attack for name, attack in active.items() if attack._corrupts}
        if not poisons:
            return work
        states, classes = self.states(state), len(self.plan.data.classes)

        def corrupt(x: Tensor, y: Tensor, used: NDArray[np.bool_], ids: Indices, step: int) -> None:
            for i in np.flatnonzero((self.ranks[ids] >= 0) & used.any(axis=1)):
                rows = slice(None) if used[i].all() else work.feed.resident(np.flatnonzero(used[i]))
                rng = seeds.stream(work.seed, "corrupt", work.index, step, ids[i])
                for name, attack in poisons.items():
                    batch = Batch(
                        x=x[i, rows].clone(),
                        y=y[i, rows].clone(),
                        classes=classes,
                        attacker=int(self.ranks[ids[i]]),
                        rng=rng,
                        state=states.get(name),
                    )
                    with torch.enable_grad():
                        made = attack.corrupt(batch)
                    x[i, rows], y[i, rows] = made

        return replace(work, corrupt=corrupt)

    def retraining(self, work: Work, state: State) -> Retrain | None:
        """`view.train`, for attacks that need the model. Call it before the cohort trains, which
        changes the attackers' momenta."""
        if "model" not in self.campaign.needs:
            return None
        places = np.flatnonzero(self.ranks[work.clients] >= 0)
        own = replace(work.of(places), seats=np.arange(len(places)))
        momenta = state.momenta and momentum.copy_of(state.momenta, own.clients, work.rate)

        def train(**changes: Any) -> Tensor:
            with torch.no_grad():
                changed, training = self._changed(own, **changes), self.setting.clients.training
                return training.train(changed, state.model, copy.deepcopy(momenta)).flat

        return train

    def _changed(
        self, work: Work, data: Any, loss: Any, steps: int | None, rate: Any, projection: Any
    ) -> Work:
        clients, config = self.setting.clients, self.setting.config
        task, within = divmod(work.index, config.rounds)
        sampler = clients.sampler(task)
        if data is not None:
            work = replace(work, feed=work.feed.over(*data), corrupt=None)
            sampler = Sampler([np.arange(len(data[1]))] * clients.count, config.seed, "own", task)
        if steps is not None:
            rows = sampler.steps(work.clients, within, steps, config.batch_size)
            work = replace(work, rows=rows, retouch=None)
        elif data is not None:
            rows = clients.rows(sampler, work.clients, within, config.batch_size)
            work = replace(work, rows=rows, retouch=None)

        def projected(update: Tensor) -> Tensor:
            return update.copy_(arrays.to_tensor(projection(update)))

        return replace(
            work,
            rate=work.rate if rate is None else float(rate),
            engine=loss and OwnLoss(clients.training.engine, loss),
            projection=projection and projected,
        )

    def _data(self, index: int, places: Callable[[int], Any]) -> tuple[Tensor, Tensor]:
        """The attackers' rows of this task, at the places that their count gives."""
        clients, task = self.setting.clients, index // self.setting.config.rounds
        parts = [clients.tasks[task].parts[client] for client in self.plan.attackers]
        rows = clients.once(("attackers", task), lambda: np.unique(np.concatenate(parts)))
        return clients.feed.fetch(rows[places(len(rows))])

    def _stand_in(self, index: int) -> tuple[Tensor, Tensor]:
        """A lasting sample of their rows, for the server's root data."""
        config = self.setting.config
        rng = seeds.stream(config.seed, "stand-in", index // config.rounds)
        return self._data(index, lambda count: rng.permutation(count)[: config.root_size])

    def strike(
        self, cohort: Indices, clean: Stack, retrain: Retrain | None, state: State
    ) -> tuple[State, Stack, dict[str, Any]]:
        """What the server is sent, and what the attacks measured."""
        if self.campaign.idle:
            return state, clean, {}
        plan, config, ids = self.plan, self.setting.config, cohort.tolist()
        attacking = self.ranks[cohort] >= 0
        if len(clean) < len(cohort):  # The excused get any row, to be replaced unread.
            clean = clean.take((np.cumsum(~attacking) - 1).clip(min=0))
            clean.ids = ids
        probe = Probe(
            defence=plan.defence,
            f=plan.f,
            state=state.defence,
            seed=config.seed,
            clean=clean,
            known=self.server.public(ids, state),
            own_rows=functools.partial(self._stand_in, state.index),
        )
        scene = Scene(
            clean=clean,
            rows=np.flatnonzero(attacking),
            seed=config.seed,
            index=state.index,
            budget=plan.f,
            defence=probe,
            base=clean.asarray(state.weights),
            last_change=None if state.last_change is None else clean.asarray(state.last_change),
            fresh_model=lambda: new_network(plan, decoy=True)[0].first.flat,
            model=self.setting.function,
            data=functools.partial(self._data, state.index),
            train=retrain,
        )
        with torch.enable_grad():
            step = self.campaign.strike(scene, state.attack)
        sent = clean if step.value is None else scene.attacked(step.value)
        return replace(state, attack=step.state), sent, dict(step.measurements)

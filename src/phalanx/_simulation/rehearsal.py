"""`view.honest_training` in the simulator."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from phalanx._core import arrays, seeds
from phalanx._core.arrays import Array, Indices
from phalanx._learning.client_stages import StagedRound
from phalanx._learning.job import TrainingJob
from phalanx._learning.model.network import Weights
from phalanx._learning.sampling import PADDING
from phalanx._simulation.environment import Environment
from phalanx._simulation.state import State
from phalanx.attacks._api.honest_training import HonestTraining

_CLIENTS = 8
_BATCH = 16
"""A rehearsal is of so many clients, with batches of at most so many rows."""


class Rehearsal(HonestTraining):
    """The honest clients' real training, on the attackers' rows in place of theirs."""

    def __init__(self, environment: Environment, state: State) -> None:
        self._environment = environment
        self._clients = environment.clients
        self._config = environment.config
        self._state = state
        self._attackers = environment.plan.attackers
        self._task = state.index // self._config.rounds
        everyone = np.arange(self._clients.count)
        self._honest = np.delete(everyone, self._attackers)
        if not len(self._honest):
            self._honest = everyone
        self._mean_updates: dict[Hashable, Callable[[Weights], Tensor]] = {}

    @property
    def is_one_gradient(self) -> bool:
        config = self._config
        has_stages = bool(self._environment.plan.defence.client_side)
        return config.local_steps == 1 and not (
            config.momentum or config.clip_grad_norm or has_stages
        )

    @functools.cached_property
    def momentum(self) -> float:
        steps = float(np.median(self._job(None).steps))
        return max(float(self._config.momentum**steps), self._momentum_of_stages())

    @functools.cached_property
    def label_counts(self) -> Indices:
        data = self._environment.plan.data
        parts = self._clients.tasks[self._task].parts
        strata = data.train.strata
        width = len(data.classes) or int(strata.max()) + 1
        return np.array([np.bincount(strata[parts[k]], minlength=width) for k in self._honest])

    def update(self, weights: Array, key: Hashable) -> Tensor:
        start = self._state.model._replace(flat=arrays.to_tensor(weights).to(self._state.weights))
        with torch.no_grad():
            if key not in self._mean_updates:
                self._mean_updates[key] = self._clients.training.mean_update_of(self._job(key))
            return self._mean_updates[key](start)

    @functools.cached_property
    def _stages(self) -> StagedRound | None:
        """The honest clients' stages, whose states a rehearsal must leave as they are."""
        stages = self._environment.stages(self._state)
        if stages is None or stages.side.trains_steadily:
            return stages
        return stages.for_a_trial(self._honest)

    def _job(self, key: Hashable) -> TrainingJob:
        """A sample of honest clients' job, each row swapped for an attacker's of the same class."""
        clients = self._clients
        index = self._state.index
        rng = seeds.stream(self._config.seed, "rehearsal", index, key)
        cohort = np.sort(rng.permutation(self._honest)[:_CLIENTS])
        stages = self._stages
        sampler = clients.sampler(self._task)
        if stages is not None:
            sampler = stages.sampler(sampler)
        rows = clients.rows(sampler, cohort, rng.integers(1 << 20), self._config.batch_size)
        job = clients.job(cohort, cohort, self._stand_ins(rows[:, :, :_BATCH], rng), index)
        job = replace(job, seed=seeds.derive(job.seed, "rehearsal"))
        return job if stages is None else stages.with_losses(job)

    def _stand_ins(self, rows: Indices, rng: np.random.Generator) -> Indices:
        """For each row, a random one of the attackers' of its class; padding if they have none."""
        strata, pool, starts = self._clients.once(("stand-ins", self._task), self._pool)
        first = starts[strata[rows]]
        count = starts[strata[rows] + 1] - first
        chosen = pool.take(first + (rng.random(rows.shape) * count).astype(int), mode="clip")
        return np.where((rows >= 0) & (count > 0), chosen, PADDING)

    def _pool(self) -> tuple[Indices, Indices, Indices]:
        """Every row's class, the attackers' rows sorted by class, and where each class starts."""
        strata = self._environment.plan.data.train.strata
        parts = self._clients.tasks[self._task].parts
        rows = np.unique(np.concatenate([parts[k] for k in self._attackers]))
        rows = rows[np.argsort(strata[rows], kind="stable")]
        return strata, rows, np.searchsorted(strata[rows], np.arange(strata.max() + 2))

    def _momentum_of_stages(self) -> float:
        """How much of one update a new client's stages send again when the next one is zero."""
        stages = self._stages
        if stages is None or not stages.side.overriding["before_sending"]:
            return 0.0
        stages = replace(stages, states={})
        sent = self._state.weights.new_zeros(2, len(self._state.weights))
        sent[0] = len(sent[0]) ** -0.5
        with torch.no_grad():
            stages.before_sending(sent, self._honest[[0, 0]])
        echo = float(sent[0] @ sent[1]) / (float(sent[0] @ sent[0]) or 1.0)
        return min(max(echo, 0.0), 0.999)

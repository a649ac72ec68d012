"""Continual learning: what each method adds to the clients' lessons and to the server's step."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from phalanx._core import seeds
from phalanx._core.arrays import Indices
from phalanx._learning.clients import Adam, Assignment, Clients
from phalanx._learning.engines import TEMPERATURE, Minibatch
from phalanx._learning.lessons import Lessons
from phalanx._learning.methods import EWC, CFeD, LwF, Replay
from phalanx._learning.sampling import PADDING, Sampler
from phalanx._learning.threads import cudnn, side_by_side
from phalanx.errors import warn

_SERVER_BATCH, _FISHER_VALUES, _FISHER_PARTS = 128, 1 << 21, 4


class Curriculum:
    """`memory` holds what outlasts a task: the `anchor` weights, and EWC's `fisher`."""

    def __init__(self, lessons: Lessons, clients: Clients, memory: dict[str, Tensor]) -> None:
        self.lessons, self.clients, self.memory = lessons, clients, memory
        self.plan, self.config, self.feed = lessons.plan, lessons.config, lessons.feed
        self.network, self.method = clients.network, lessons.plan.method
        self._past: tuple[int, Sampler] | None = None
        if isinstance(self.method, CFeD):
            pool = self.plan.surrogate_rows()
            count = self.plan.clients + 1  # The last part is the server's.
            parts = np.array_split(pool, count) if len(pool) >= count else [pool] * count
            self.surrogates = Sampler(parts, self.config.seed, "surrogate")

    def assign(self, cohort: Indices, index: int, last_change: Tensor | None) -> Assignment:
        method, work = self.method, self.lessons.assign(cohort, index, last_change)
        if index < self.config.rounds:
            return work
        if isinstance(method, EWC):
            stiffness = method.strength * self.memory["fisher"]
            anchor = self.memory["anchor"][: self.network.size]
            return replace(work, penalty=lambda weights: (weights - anchor).mul_(stiffness))
        if isinstance(method, LwF):
            earlier = self.lessons.tasks[: index // self.config.rounds]
            seen = np.unique(np.concatenate([task.classes for task in earlier]))
            return self._distilling(work, np.full(len(cohort), method.alpha), 1.0, seen)
        if isinstance(method, Replay):
            return self.lessons.with_rows(work, self._replayed(cohort, index, method.size), index)
        if isinstance(method, CFeD):
            return self._reviewing(work, index, method)
        return work

    def reviewers(self, cohort: Indices, index: int) -> np.typing.NDArray[np.bool_]:
        """Which of the cohort review. There is a learner in every round."""
        count = 0
        if isinstance(self.method, CFeD) and index >= self.config.rounds:
            count = min(max(math.floor(self.method.review * len(cohort)), 1), len(cohort) - 1)
        return seeds.stream(self.config.seed, "review", index).permutation(len(cohort)) < count

    def end_task(self, task: int) -> None:
        self.memory["anchor"] = self.network.flat.clone()
        if isinstance(self.method, EWC):
            fisher = self._fisher(task, self.method.samples)
            self.memory["fisher"] = fisher + self.memory.get("fisher", 0.0)
            limit = 2 / (self.config.lr * float(self.memory["fisher"].max()) or math.inf)
            plain = self.config.optimizer == "sgd" and not self.config.momentum
            if plain and 0 < limit < self.method.strength:
                warn(
                    f"At lr={self.config.lr}, ewc's penalty overshoots and training is unstable. "
                    f"Use a strength under {limit:.2g}, a lower rate, or Adam."
                )

    def _softened(self, weights: Tensor, x: Tensor, taught: Tensor) -> Tensor:
        logits = self.network.call(self.network.views(weights), x, training=False)
        return (logits[:, taught] / TEMPERATURE).nan_to_num().softmax(1)

    def _distilling(
        self, work: Assignment, strengths: Any, labelled: Any, classes: Indices
    ) -> Assignment:
        """Each client's loss becomes `labelled` × cross-entropy + `strengths` × distillation."""
        taught = self.feed.resident(classes)
        factors = np.stack(np.broadcast_arrays(strengths, labelled), 1).astype(np.float32)

        def batch(part: slice, step: int) -> Minibatch:
            made, own = work.batch(part, step), self.feed.resident(factors[part])
            soft = self._softened(self.memory["anchor"], made.x.flatten(0, 1), taught)
            soft = soft.view(*made.y.shape, -1) * (made.weight * own[:, :1])[..., None]
            return made._replace(weight=made.weight * own[:, 1:], soft=soft, taught=taught)

        return replace(work, batch=batch)

    def _replayed(self, cohort: Indices, index: int, size: int) -> Indices:
        lessons, (task, within) = self.lessons, divmod(index, self.config.rounds)
        if self._past is None or self._past[0] != task:
            shares = [len(part) for part in np.array_split(np.arange(size), task)]
            parts = [
                np.concatenate([self._sample(k, client, most) for k, most in enumerate(shares)])
                for client in range(self.plan.clients)
            ]
            self._past = task, Sampler(parts, self.config.seed, "replay", task)
        half = max(1, self.config.batch_size // 2)
        new = lessons.rows(lessons.samplers[task], cohort, within, half)
        old = self._past[1].steps(cohort, within, new.shape[1], half)
        old[np.arange(old.shape[2]) >= (new >= 0).sum(axis=2, keepdims=True)] = PADDING
        return np.concatenate([new, old], axis=2)

    def _sample(self, task: int, client: int, most: int | None) -> Indices:
        """A smaller sample is part of every larger one, as a memory that only shrinks is."""
        rng = seeds.stream(self.config.seed, "memory", task, client)
        return rng.permutation(self.lessons.tasks[task].parts[client])[:most]

    def _reviewing(self, work: Assignment, index: int, method: CFeD) -> Assignment:
        reviews = self.reviewers(work.clients, index)
        surrogate = self.lessons.rows(self.surrogates, work.clients, index, self.config.batch_size)
        rows = np.full(np.maximum(work.rows.shape, surrogate.shape), PADDING)
        for chosen, own in ((~reviews, work.rows), (reviews, surrogate)):
            rows[chosen, : own.shape[1], : own.shape[2]] = own[chosen]
        work, classes = self.lessons.with_rows(work, rows, index), len(self.plan.data.classes)
        return self._distilling(work, method.weight * reviews, ~reviews, np.arange(classes))

    def distils(self, index: int) -> bool:
        return isinstance(self.method, CFeD) and self.method.server and index >= self.config.rounds

    def distil(self, index: int, teachers: Sequence[Callable[[], Tensor]]) -> None:
        """The server's pass. Its rows are dealt in turn to the teachers, which give their weights
        when asked."""
        assert isinstance(self.method, CFeD)
        feed, network, server = self.feed, self.network, np.array([self.plan.clients])
        rows = self.surrogates.epochs(server, index, 1, _SERVER_BATCH)[0]
        taught = feed.resident(np.arange(len(self.plan.data.classes)))
        flat = rows.ravel()
        soft = network.flat.new_zeros(len(flat), len(taught))
        for k, teacher in enumerate(teachers[: len(flat)]):
            x = feed.finished(feed.fetch(flat[k :: len(teachers)])[0])
            soft[k :: len(teachers)] = self._softened(teacher(), x, taught)
        gradient = network.flat.new_empty(1, network.size)
        adam = Adam(gradient)
        for step, targets in enumerate(soft.view(len(rows), 1, -1, len(taught))):
            made = self.lessons.batch(server, rows[step : step + 1], index, step)
            targets *= self.method.weight * made.weight[..., None]
            made = made._replace(weight=0 * made.weight, soft=targets, taught=taught)
            self.clients.engine.add(gradient, 0.0, 1.0, made, None)
            network.flat[: network.size] += adam.step(gradient, self.method.server_lr)[0]

    def _fisher(self, task: int, most: int | None) -> Tensor:
        """The mean over clients of their mean squared gradient of one row's log-likelihood."""
        feed, network, engine = self.feed, self.network, copy.copy(self.clients.engine)
        engine.training = False
        samples = [self._sample(task, client, most) for client in range(self.plan.clients)]
        samples = [sample for sample in samples if len(sample)]
        rows = np.concatenate(samples)
        shares = np.concatenate([np.full(len(s), 1 / len(s) / len(samples), "f4") for s in samples])
        count = max(1, min(256, _FISHER_VALUES // network.size))

        def total(part: int) -> Tensor:
            out, found = (network.flat.new_zeros(k, network.size) for k in (count, 1))
            for lo in range(part * count, len(rows), _FISHER_PARTS * count):
                x, y = feed.fetch(rows[lo : lo + count, None])
                ones, own = torch.ones_like(y), out[: len(y)]
                batch = Minibatch(feed.finished(x), y, ones.float(), ones.bool(), ones[:, 0])
                engine.add(own, 0.0, 1.0, batch, None)
                found.addmm_(feed.resident(shares[None, lo : lo + count]), own.square_())
            return found[0]

        parallel = network.flat.device.type == "cpu" and not engine.draws
        recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.module.modules())
        with cudnn(enabled=not recurrent):  # It differentiates those only in training mode.
            return torch.stack(side_by_side(total, range(_FISHER_PARTS), parallel)).sum(0)


def summary(matrix: Sequence[Sequence[float]]) -> dict[str, Any]:
    """From the accuracy on task j after task i (Lopez-Paz and Ranzato, 2017; Chaudhry et al.,
    2018)."""
    scores, earlier = np.array(matrix), range(len(matrix) - 1)
    forgotten = [scores[j:-1, j].max() - scores[-1, j] for j in earlier]
    transferred = [scores[-1, j] - scores[j, j] for j in earlier]
    return {
        "matrix": scores.tolist(),
        "average_accuracy": float(scores[-1].mean()),
        "forgetting": float(np.mean(forgotten or [0.0])),
        "backward_transfer": float(np.mean(transferred or [0.0])),
    }

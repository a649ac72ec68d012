"""What clients train on in each round: their batches, as the attackers among them corrupt them."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from phalanx._core import seeds
from phalanx._core.arrays import Indices
from phalanx._data.trigger import Trigger
from phalanx._learning.clients import Assignment
from phalanx._learning.engines import Minibatch
from phalanx._learning.feed import Feed
from phalanx._learning.sampling import Sampler
from phalanx._protocols.plan import Plan, Task
from phalanx.attacks._base import Batch


class Lessons:
    def __init__(self, plan: Plan, feed: Feed, tasks: list[Task]) -> None:
        self.plan, self.feed, self.config = plan, feed, plan.config
        self.tasks = tasks
        self.samplers = [Sampler(t.parts, plan.config.seed, k) for k, t in enumerate(tasks)]
        self.roots = [Sampler([t.root], plan.config.seed, "root", k) for k, t in enumerate(tasks)]
        self.trigger = Trigger(plan.data)
        self.ranks = np.full(plan.clients + 1, -1)  # The last is the server.
        self.ranks[plan.attackers] = np.arange(len(plan.attackers))

    def assign(self, clients: Indices, index: int, last_change: Tensor | None) -> Assignment:
        config = self.config
        task, within = divmod(index, config.rounds)
        rows = self.rows(self.samplers[task], clients, within, config.batch_size)

        def batch(part: slice, step: int) -> Minibatch:
            return self.batch(clients[part], rows[part, step], index, step)

        frozen = None
        for attack in self.plan.campaign.active(index) if last_change is not None else ():
            if (mask := attack._frozen(last_change)) is not None:
                frozen = self.feed.resident(self.ranks[clients] >= 0), mask
        return Assignment(
            clients=clients, rate=self.rate(within), rows=rows, batch=batch, frozen=frozen
        )

    def with_rows(self, work: Assignment, rows: Indices, index: int) -> Assignment:
        def batch(part: slice, step: int) -> Minibatch:
            return self.batch(work.clients[part], rows[part, step], index, step)

        return replace(work, rows=rows, batch=batch)

    def assign_server(self, index: int) -> Assignment:
        """The server trains on its root set as a client would."""
        task, within = divmod(index, self.config.rounds)
        only, server = np.zeros(1, np.int64), np.array([self.plan.clients])
        rows = self.rows(self.roots[task], only, within, self.config.batch_size)

        def batch(part: slice, step: int) -> Minibatch:
            return self.batch(server, rows[:, step], index, step)

        return Assignment(clients=only, rate=self.rate(within), rows=rows, batch=batch)

    def rate(self, within: int) -> float:
        return self.config.lr * self.plan.schedule.factor(within, self.config.rounds)

    def rows(self, sampler: Sampler, clients: Indices, within: int, size: int) -> Indices:
        if self.config.local_epochs:
            return sampler.epochs(clients, within, self.config.local_epochs, size)
        return sampler.steps(clients, within, self.config.local_steps or 1, size)

    def batch(self, clients: Indices, rows: Indices, index: int, step: int) -> Minibatch:
        feed, used = self.feed, rows >= 0
        x, y = feed.fetch(rows)
        if feed.augment != "none":
            seed = self.config.seed
            x = feed.augmented(x, [seeds.stream(seed, "augment", index, step, c) for c in clients])
        self._corrupt(x, y, used, clients, index, step)
        weight = (used / np.maximum(used.sum(axis=1, keepdims=True), 1)).astype(np.float32)
        keys = seeds.derive(self.config.seed, "layers", index, step, bits=32) + clients * 0x9E3779B1
        return Minibatch(feed.finished(x), y, *map(feed.resident, (weight, used, keys)))

    def _corrupt(
        self,
        x: Tensor,
        y: Tensor,
        used: np.typing.NDArray[np.bool_],
        clients: Indices,
        index: int,
        step: int,
    ) -> None:
        attacks = [attack for attack in self.plan.campaign.active(index) if attack._corrupts]
        for i in np.flatnonzero((self.ranks[clients] >= 0) & used.any(axis=1)) if attacks else ():
            rows = slice(None) if used[i].all() else self.feed.resident(used[i])
            rng = seeds.stream(self.config.seed, "corrupt", index, step, clients[i])
            for attack in attacks:
                batch = Batch(
                    x=x[i, rows],
                    y=y[i, rows],
                    classes=len(self.plan.data.classes),
                    attacker=int(self.ranks[clients[i]]),
                    rng=rng,
                    _trigger=self.trigger,
                )
                x[i, rows], y[i, rows] = attack.corrupt(batch)

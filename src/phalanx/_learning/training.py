"""Local training: a cohort turns the global model into a stack of updates."""

import copy
import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phalanx._core.arrays import Indices
from phalanx._core.settings.config import Config
from phalanx._learning import momentum
from phalanx._learning.descent import Descent, StepRule
from phalanx._learning.engines import Loop, Perceptron
from phalanx._learning.job import TrainingJob
from phalanx._learning.model.network import Weights
from phalanx._learning.momentum import Momenta
from phalanx._learning.threads import map_on_cores
from phalanx.errors import PhalanxError

_CHUNK_VALUES = {"cpu": 1 << 21}
_DEVICE_CHUNK_VALUES = 1 << 28


class LocalTraining:
    """Trains a cohort with one engine and one optimiser, in chunks that fit the cache."""

    def __init__(self, engine: Loop, optimiser: StepRule, config: Config, activations: int) -> None:
        self.network = engine.network
        self.engine = engine
        self.optimiser = optimiser
        self.config = config
        self.cost = self.network.layout.size + config.batch_size * activations
        """About how many values one client's step holds."""
        self._spare = self.network.first.flat.new_empty(0)

    @functools.cached_property
    def without_momentum(self) -> "LocalTraining":
        """The same training, for clients that keep nothing from round to round."""
        plain = copy.copy(self)
        plain.config = self.config.model_copy(update={"momentum": 0.0})
        return plain

    @functools.cached_property
    def of_own_models(self) -> "LocalTraining":
        """The same training for a client's own model, with no momentum and no pull to its start."""
        own = copy.copy(self)
        own.config = self.config.model_copy(update={"momentum": 0.0, "prox": 0.0})
        return own

    def zero_momentum(self, population: int) -> Momenta | None:
        like = self.network.first.flat[: self.network.size]
        return momentum.at_rest(population, like) if self.config.momentum else None

    def train(
        self, job: TrainingJob, start: Weights, momenta: Momenta | None, reuse: bool = False
    ) -> Weights:
        """Each client's update from `start`, which may hold a row for each, and its counters. The
        updates must not be changed, and last only as long as `momenta` stay as they are or, with
        `reuse`, until the next such call."""
        return self._train(job, start, momenta, reuse)

    def lend(
        self, job: TrainingJob, start: Weights, momenta: Momenta | None
    ) -> tuple[Weights, Indices | None]:
        """As `train`, but the updates last only until the next such call.

        Where they are left among the momenta, their rows come too.
        """
        engine = job.engine or self.engine
        beta = self.config.momentum
        if momenta is None or not self._is_one_kernel_call(job):
            return self._train(job, start, momenta, True), None
        slots = momentum.opened(momenta, job.momentum_rows, job.rate)
        alpha = -job.rate * (1 - beta)
        start = job.starting_from(start)

        def chunk(part: slice) -> None:
            assert isinstance(engine, Perceptron)
            at = start.of(part)
            engine.add_at(momenta["values"], slots[part], beta, alpha, job.batch(part, 0), at)

        map_on_cores(chunk, self._chunks(len(slots)))
        return Weights(momenta["values"], {}), slots

    def mean_update_of(self, job: TrainingJob) -> Callable[[Weights], Tensor]:
        """The cohort's mean update, without momentum, as a function of the global model."""
        if not self._is_one_kernel_call(job) or job.own_start is not None:
            return lambda start: self.without_momentum.train(job, start, None).flat.mean(0)
        engine = job.engine or self.engine
        batch = job.batch(slice(None), 0)
        alpha = -job.rate / len(job.clients)

        def mean_update(start: Weights) -> Tensor:
            assert isinstance(engine, Perceptron)
            total = start.flat.new_empty(1, len(start.flat))
            engine.add_at(total, np.zeros(1, np.int64), 0.0, alpha, batch, start)
            return total[0]

        return mean_update

    def _train(
        self, job: TrainingJob, start: Weights, momenta: Momenta | None, reuse: bool
    ) -> Weights:
        """Train the cohort in chunks. One scaled gradient is written straight into the updates."""
        start = job.starting_from(start)
        count = len(job.clients)
        beta = self.config.momentum
        fused = self._is_one_gradient(job)
        engine = job.engine or self.engine
        slots = None if momenta is None else momentum.opened(momenta, job.momentum_rows, job.rate)
        store = None if momenta is None else momenta["values"]
        in_place = (
            fused and store is not None and np.array_equal(np.asarray(slots), range(len(store)))
        )
        updates = store if in_place and store is not None else self._room(count, reuse)
        is_plain_sgd = self._steps_by_gradients(job) and store is None and not self.config.prox
        counters = {name: v.expand(count, *v.shape).clone() for name, v in start.counters.items()}

        def chunk(part: slice) -> None:
            velocity = index = None
            at = start.of(part)
            if store is not None and slots is not None and not in_place:
                index = job.device_data.resident(slots[part])
                velocity = torch.index_select(store, 0, index, out=updates[part] if fused else None)
            if fused:
                engine.add(updates[part], beta, -job.rate * (1 - beta), job.batch(part, 0), at)
            elif is_plain_sgd and engine.steps_in_place:
                _descend_in_place(engine, job, part, at, updates[part])
            else:
                local = Weights(updates[part], {name: v[part] for name, v in counters.items()})
                self._descend(job, part, at, local, velocity)
            if store is not None and index is not None and velocity is not None:
                store.index_copy_(0, index, velocity)

        parallel = self.network.device.type == "cpu" and not engine.draws
        map_on_cores(chunk, self._chunks(count), parallel)
        return Weights(updates, counters)

    def _is_one_gradient(self, job: TrainingJob) -> bool:
        """Whether the update is one scaled gradient, so that `_descend` can be skipped."""
        return self._steps_by_gradients(job) and job.rows.shape[1] == 1

    def _steps_by_gradients(self, job: TrainingJob) -> bool:
        """Whether nothing but the rate and momentum comes between a gradient and the weights."""
        steering = job.penalty, job.frozen, job.projection, job.offset, job.fixed
        is_steered = job.scale != 1 or any(each is not None for each in steering)
        extras = is_steered or self.config.weight_decay or self.config.clip_grad_norm
        return self.optimiser._is_linear and not extras and not self.network.buffered

    def _is_one_kernel_call(self, job: TrainingJob) -> bool:
        """Whether the update is one gradient, which `Perceptron.add_at` can write anywhere."""
        has_own_loss = job.retouch or (job.local_losses and job.local_losses.loss_of)
        is_dense = isinstance(job.engine or self.engine, Perceptron)
        return is_dense and self._is_one_gradient(job) and not has_own_loss

    def _room(self, count: int, reuse: bool) -> Tensor:
        if reuse and len(self._spare) == count:
            return self._spare
        room = self._spare.new_empty(count, self.network.layout.size)
        self._spare = room if reuse else self._spare
        return room

    def _chunks(self, count: int) -> list[slice]:
        """Even parts of the cohort that fit the cache, or the device. Only sizes decide them."""
        room = _CHUNK_VALUES.get(self.network.device.type, _DEVICE_CHUNK_VALUES)
        parts = -(-count * self.cost // room)
        parts = min(count, parts + parts % 2 if parts > 1 else 1)
        edges = (k * count // parts for k in range(parts + 1))
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def _descend(
        self, job: TrainingJob, part: slice, start: Weights, local: Weights, velocity: Tensor | None
    ) -> None:
        """Any number of steps, with any optimiser. `local` ends as the clients' updates."""
        config = self.config
        size = self.network.size
        clients = job.clients[part]
        weights = local.flat.copy_(start.flat)[:, :size]
        descent = Descent(
            rate=job.rate,
            weights=weights,
            tensors=self.network.views,
            _momentum=config.momentum,
            _velocity=velocity,
        )
        fresh = job.offset is None
        if job.offset is not None:
            local.flat.add_(job.offset[part])
        gradients = weights.new_empty(len(weights), size)
        engine = job.engine or self.engine
        busy_in = job.rows[part].max(axis=2).T >= 0
        for step, busy in enumerate(busy_in):
            if not busy.any():
                break
            at = start if fresh and step == 0 and not self.network.buffered else local
            engine.add(gradients, 0.0, job.scale, job.batch(part, step), at)
            if job.fixed is not None:
                gradients.masked_fill_(job.fixed[:size], 0.0)
            if config.clip_grad_norm:
                lengths = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
                gradients *= (config.clip_grad_norm / (lengths + 1e-6)).clamp_(max=1)
            if config.weight_decay:
                gradients.add_(weights, alpha=config.weight_decay)
            if config.prox and (step or not fresh):
                gradients.add_(weights - start.flat[..., :size], alpha=config.prox)
            if job.penalty is not None:
                gradients += job.penalty(weights, clients)
            if job.frozen is not None:
                bound = job.device_data.resident(np.isin(clients, job.frozen[0]))
                gradients.masked_fill_(bound[:, None] & job.frozen[1][:size], 0.0)
            rows = descent._busy = (
                slice(None) if busy.all() else job.device_data.resident(np.flatnonzero(busy))
            )
            weights[rows] += self._step(gradients, descent, job.fixed)[rows]
            if job.projection is not None:
                for i in np.flatnonzero(busy):
                    turn = int(clients[i]), step, not busy_in[step + 1 :, i].any()
                    origin = start.flat if start.shared else start.flat[i]
                    local.flat[i] = origin + job.projection(local.flat[i] - origin, *turn)
        local.flat.sub_(start.flat)

    def _step(self, gradients: Tensor, descent: Descent, fixed: Tensor | None) -> Tensor:
        """The optimiser's step, with 0 in the `fixed` coordinates."""
        step = self.optimiser.change(gradients, descent)
        if not isinstance(step, Tensor) or step.shape != gradients.shape:
            raise PhalanxError(
                f"{self.optimiser.name}.change must return a tensor of the gradients' shape, "
                f"{tuple(gradients.shape)}."
            )
        return step if fixed is None else step.masked_fill(fixed[: step.shape[1]], 0.0)


def _descend_in_place(
    engine: Loop, job: TrainingJob, part: slice, start: Weights, updates: Tensor
) -> None:
    """Plain SGD, in which a sparse gradient touches only its own weights."""
    local = Weights(updates.copy_(start.flat), {})
    for step in np.flatnonzero(job.rows[part].max(axis=(0, 2)) >= 0):
        engine.add(updates, 1.0, -job.rate, job.batch(part, int(step)), local)
    updates.sub_(start.flat)

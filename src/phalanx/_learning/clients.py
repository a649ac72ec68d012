"""Local training: a cohort of clients turns the global model into a stack of updates."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx._core.arrays import Indices
from phalanx._core.config import Config
from phalanx._learning.engines import Local, Loop, Minibatch
from phalanx._learning.network import Network
from phalanx._learning.threads import side_by_side

_CHUNK_VALUES = {"cpu": 1 << 21}
_DEVICE_CHUNK_VALUES = 1 << 28
_RESERVED_VALUES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What a cohort is to do in one round."""

    clients: Indices
    rate: float
    rows: Indices
    """clients × steps × batch."""
    batch: Callable[[slice, int], Minibatch]
    """One step's batch for a part of the cohort."""
    penalty: Callable[[Tensor], Tensor] | None = None
    """A gradient to add, from the clients' weights."""
    frozen: tuple[Tensor, Tensor] | None = None
    """Which clients leave which coordinates alone, as two masks."""


class Adam:
    """Adam on flat tensors, with torch's defaults."""

    def __init__(self, like: Tensor) -> None:
        self.first, self.second, self.steps = torch.zeros_like(like), torch.zeros_like(like), 0

    def step(self, gradients: Tensor, rate: float) -> Tensor:
        """The change to make. It overwrites `gradients`."""
        self.steps += 1
        self.first.lerp_(gradients, 0.1)
        self.second.mul_(0.999).addcmul_(gradients, gradients, value=0.001)
        correction = (1 - 0.999**self.steps) ** 0.5
        # Square roots of zeros and denormals are slow, and 1e-15 is nothing beside epsilon.
        torch.clamp(self.second, min=1e-30, out=gradients).sqrt_().add_(1e-8 * correction)
        scale = -rate * correction / (1 - 0.9**self.steps)
        return torch.div(self.first, gradients, out=gradients).mul_(scale)


class Velocities:
    """Client momentum, stored as -rate × m: with one step a round, that is the update itself.
    Only clients that have taken part take memory."""

    def __init__(self, population: int, like: Tensor) -> None:
        self.slots = np.full(population, -1, np.int64)
        self.rates = np.zeros(population)
        self.values = like.new_empty(0, len(like))

    def open(self, clients: Indices, rate: float) -> Indices:
        """The clients' rows of `values`, brought to this rate."""
        new, used = clients[self.slots[clients] < 0], int(self.slots.max()) + 1
        self.slots[new], self.rates[new] = used + np.arange(len(new)), rate
        self._reserve(used + len(new))
        for client in clients[self.rates[clients] != rate]:
            self.values[self.slots[client]] *= rate / self.rates[client]
        self.rates[clients] = rate
        return self.slots[clients]

    def _reserve(self, rows: int) -> None:
        """Room for so many rows, all zero. The host maps pages when they are first used, so it
        can reserve far ahead, and NumPy asks it for large pages."""
        if rows > len(old := self.values):
            ahead = _RESERVED_VALUES // old.shape[1] if old.is_cpu else 0
            shape = min(max(2 * rows, ahead), len(self.slots)), old.shape[1]
            self.values = (
                torch.from_numpy(np.zeros(shape, "f4")) if old.is_cpu else old.new_zeros(shape)
            )
            self.values[: len(old)] = old

    def snapshot(self) -> dict[str, Any]:
        values = self.values[: int(self.slots.max()) + 1]
        return {"slots": self.slots, "rates": self.rates, "values": values}

    def restore(self, saved: dict[str, Any]) -> None:
        self.slots, self.rates = saved["slots"], saved["rates"]
        self._reserve(len(saved["values"]))
        self.values[: len(saved["values"])] = saved["values"]


class Clients:
    def __init__(self, network: Network, engine: Loop, config: Config, activations: int) -> None:
        self.network, self.engine, self.config = network, engine, config
        self.cost = len(network.flat) + config.batch_size * activations
        """About how many values one client's step holds."""
        self.updates = network.flat.new_empty(0, len(network.flat))
        self.counters: dict[str, Tensor] = {}
        self.forget()

    def lone(self) -> "Clients":
        """One more client, with buffers and momentum of its own."""
        twin = copy.copy(self)
        twin.config, twin.updates = self.config.but(clients=1), self.updates.new_empty(0)
        twin.forget()
        return twin

    def forget(self) -> None:
        """Start every client's momentum anew."""
        like = self.network.flat[: self.network.size]
        self.velocities = (
            Velocities(self.config.clients or 0, like) if self.config.momentum else None
        )

    def train(self, work: Assignment) -> Tensor:
        """One row for each client. They are valid until the next call, and must not be changed."""
        network, config, count = self.network, self.config, len(work.clients)
        extras = work.penalty or work.frozen or config.weight_decay or network.counters
        simple = config.optimizer == "sgd" and not extras and network.size == len(network.flat)
        simple = simple and work.rows.shape[1] == 1
        slots = None if self.velocities is None else self.velocities.open(work.clients, work.rate)
        in_place = simple and slots is not None and count == config.clients
        if not in_place and len(self.updates) != count:
            self.updates = network.flat.new_empty(count, len(network.flat))
        self.counters = {k: v.expand(count, *v.shape).clone() for k, v in network.counters.items()}
        store = None if self.velocities is None else self.velocities.values
        updates = store if in_place and store is not None else self.updates

        def chunk(part: slice) -> None:
            velocity = index = None
            if store is not None and slots is not None and not in_place:
                index = torch.from_numpy(slots[part]).to(store.device)
                velocity = torch.index_select(
                    store, 0, index, out=updates[part] if simple else None
                )
            if simple:
                beta = config.momentum
                self.engine.add(
                    updates[part], beta, -work.rate * (1 - beta), work.batch(part, 0), None
                )
            else:
                self._descend(work, part, velocity)
            if store is not None and index is not None and velocity is not None:
                for slot, row in zip(index.tolist(), velocity, strict=True):
                    store[slot] = row

        parallel = network.flat.device.type == "cpu" and not self.engine.draws
        side_by_side(chunk, self._chunks(count), parallel)
        return updates

    def _chunks(self, count: int) -> list[slice]:
        """Even parts of the cohort that fit the cache, or the device. Only sizes decide them."""
        room = _CHUNK_VALUES.get(self.network.flat.device.type, _DEVICE_CHUNK_VALUES)
        parts = -(-count * self.cost // room)
        parts = min(count, parts + parts % 2 if parts > 1 else 1)
        return list(
            itertools.starmap(
                slice, itertools.pairwise(k * count // parts for k in range(parts + 1))
            )
        )

    def _descend(self, work: Assignment, part: slice, velocity: Tensor | None) -> None:
        """Any number of steps, with any optimiser."""
        network, config, size = self.network, self.config, self.network.size
        own = self.updates[part].copy_(network.flat)
        local = Local(own, {name: values[part] for name, values in self.counters.items()})
        weights, gradients = own[:, :size], own.new_empty(len(own), size)
        adam = Adam(gradients) if config.optimizer == "adam" else None
        stateless = size == len(network.flat) and not network.counters
        for step, busy in enumerate(work.rows[part].max(axis=2).T >= 0):
            if not busy.any():
                break
            at = None if step == 0 and stateless else local
            self.engine.add(gradients, 0.0, 1.0, work.batch(part, step), at)
            if config.weight_decay:
                gradients.add_(weights, alpha=config.weight_decay)
            if config.prox and step:
                gradients.add_(weights - network.flat[:size], alpha=config.prox)
            if work.penalty is not None:
                gradients += work.penalty(weights)
            if work.frozen is not None:
                gradients.masked_fill_(work.frozen[0][part, None] & work.frozen[1][:size], 0.0)
            rows: Any = slice(None) if busy.all() else torch.from_numpy(busy.copy()).to(own.device)
            if adam is not None:
                change = adam.step(gradients, work.rate)
            elif velocity is not None:
                velocity[rows] = velocity[rows].lerp(
                    -work.rate * gradients[rows], 1 - config.momentum
                )
                change = velocity
            else:
                change = gradients.mul_(-work.rate)
            weights[rows] += change[rows]
        own -= network.flat

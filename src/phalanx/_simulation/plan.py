"""`Plan`: all that decides one run, as frozen data. `planning` makes and checks it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from phalanx._core import seeds
from phalanx._core.arrays import Indices
from phalanx._core.component import Component
from phalanx._core.inputs import Inputs, Shapes
from phalanx._core.settings.config import FilledConfig
from phalanx._core.settings.federation import AttackerSettings
from phalanx._data.dataset import Data, Split
from phalanx._data.partitions import Dealer, Partition
from phalanx._data.tasks import TaskSequence, count_tasks
from phalanx._learning.augmentation import Augmentation
from phalanx._learning.clients import Task
from phalanx._learning.compression import Compression
from phalanx._learning.continual import ContinualMethod
from phalanx._learning.hooks import Hooks
from phalanx._learning.model.initial_weights import InitialWeights
from phalanx._learning.model.initialisation import Initialisation
from phalanx._learning.objectives import Objective
from phalanx._learning.objectives.class_metrics import PERSONAL_ACCURACY
from phalanx._learning.objectives.criterion import Criterion
from phalanx._learning.optimisers import Optimiser, ServerOptimiser
from phalanx._learning.personal import Personalisation
from phalanx._learning.personal.own_rows import OwnRows
from phalanx._learning.schedules import Schedule
from phalanx._simulation.population import Population
from phalanx.attacks._api.chain import AttackChain
from phalanx.attacks._api.schedule import AttackSchedule
from phalanx.errors import PhalanxError
from phalanx.privacy._base import Mechanism
from phalanx.rules._api.defence import Defence

_ROOTED = {"reference", "root_data"}
"""The needs for which the server holds rows of its own."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Draft:
    """A run's settings and data, with every spec resolved. Its model has not been built yet.

    A field that is marked with a setting holds the object that this setting's value stands for.
    """

    config: FilledConfig
    chosen: dict[str, str]
    """For each setting whose value was chosen from the data, the reason."""
    data: Data
    attackers: Indices
    """The ids of the Byzantine clients, sorted."""
    rare_rows: Indices
    """The training rows that the attack keeps from every client."""

    defence: Defence = field(metadata={"setting": "rule"})
    attack: AttackChain = field(metadata={"setting": "attack"})
    protocol: Component = field(metadata={"setting": "protocol"})
    """A `Protocol`, whose methods take a plan. `protocol_of` gives it under that type."""
    partition: Partition = field(metadata={"setting": "partition"})
    task_sequence: TaskSequence | None = field(metadata={"setting": "tasks"})
    model: Any = field(metadata={"setting": "model"})
    """A `Model`, or the user's module or factory."""
    objective: Objective = field(metadata={"setting": "objective"})
    init: Initialisation = field(metadata={"setting": "init"})
    initial_weights: InitialWeights | None = field(metadata={"setting": "start_from"})
    optimiser: Optimiser = field(metadata={"setting": "optimizer"})
    schedule: Schedule = field(metadata={"setting": "schedule"})
    augmentations: tuple[Augmentation, ...] = field(metadata={"setting": "augment"})
    compression: Compression | None = field(metadata={"setting": "compression"})
    personalisation: Personalisation | None = field(metadata={"setting": "personalize"})
    continual: ContinualMethod = field(metadata={"setting": "continual"})
    server_optimiser: ServerOptimiser = field(metadata={"setting": "server_optimizer"})
    privacy: Mechanism | None = field(metadata={"setting": "privacy"})
    device: torch.device = field(metadata={"setting": "device"})

    @property
    def resolved(self) -> dict[str, Any]:
        """What the settings that name something stand for, by setting."""
        named = ((each.metadata.get("setting"), getattr(self, each.name)) for each in fields(self))
        return {setting: value for setting, value in named if setting and value is not None}

    def spelt_settings(self, spelt: Callable[[Component], str] = str) -> dict[str, Any]:
        """The configuration as plain values. `run` takes them again, unless objects were given."""
        settings = dict(self.config) | self.resolved
        settings["augment"] = "+".join(map(spelt, self.augmentations)) or "none"
        return {name: _plain(value, spelt) for name, value in settings.items()}

    @property
    def clients(self) -> int:
        return self.config.clients

    @property
    def cohort_size(self) -> int:
        """How many clients take part in a round."""
        return self.config.per_round

    @property
    def byzantine(self) -> int:
        """How many attackers the population holds."""
        return self.config.byzantine

    @property
    def f(self) -> int:
        """How many attackers the defence is told to withstand."""
        return self.config.f

    @property
    def honest(self) -> Indices:
        """The ids of the clients that are no attackers."""
        return np.delete(np.arange(self.clients), self.attackers)

    @property
    def measures_clients(self) -> bool:
        """Whether its evaluations have `personal_accuracy`."""
        return self.personalisation is not None or self.config.metric == PERSONAL_ACCURACY

    def own_rows(self, held_out: Split, parts: list[Indices]) -> OwnRows:
        """How the rows of `held_out` count for clients that hold these `parts`."""
        return OwnRows(self.data.train, held_out, parts, self.dealer.is_by_user)

    @property
    def trivial(self) -> dict[str, Any]:
        """The metrics of the best constant answer. For `personal_accuracy`, each client has one."""
        usual = self.criterion.trivial(self.data)
        if not self.measures_clients:
            return usual
        own_rows = self.own_rows(self.data.test, self.divide()[0].parts)
        return usual | {PERSONAL_ACCURACY: own_rows.best_constant(self.honest)}

    @property
    def at_chance(self) -> dict[str, Any]:
        """The metrics of a run that diverged."""
        usual = self.criterion.at_chance(self.data)
        return usual | {PERSONAL_ACCURACY: usual["accuracy"]} if self.measures_clients else usual

    @property
    def population(self) -> Population:
        return Population(self.clients, self.cohort_size, self.byzantine, self.config.forced)

    @property
    def dealer(self) -> Dealer:
        return Dealer(self.partition)

    @cached_property
    def criterion(self) -> Criterion:
        """The objective, with a head for each task where the model is told the task."""
        if self.task_sequence is None:
            return Criterion(self.objective, metric=self.config.metric)
        heads = self.task_sequence.heads(len(self.data.classes), self.config.seed)
        return Criterion(self.objective, heads, self.config.metric)

    @cached_property
    def attacked_rounds(self) -> AttackSchedule:
        """The rounds, from 0, in which an attack acts."""
        return self.attack.schedule(self.rounds)

    @property
    def clean_rounds(self) -> int:
        """How many are played before any attack."""
        return self.rounds if self.attacked_rounds.first is None else self.attacked_rounds.first

    @property
    def attacker_turns(self) -> int:
        """How many updates attackers send while they attack."""
        if self.cohort_size == self.clients or self.config.forced:
            return len(self.attacked_rounds) * (self.config.forced or self.byzantine)
        cohorts = map(self.cohort_of, self.attacked_rounds)
        return sum(int(np.isin(cohort, self.attackers).sum()) for cohort in cohorts)

    def cohort_of(self, index: int) -> Indices:
        if self.cohort_size == self.clients:
            return np.arange(self.clients)
        rng = seeds.stream(self.config.seed, "cohort", index)
        forced = self.config.forced
        if not (forced and self.attack.acts(index)):
            return np.sort(rng.choice(self.clients, self.cohort_size, replace=False))
        turns = self.attacked_rounds.before(index) * forced + np.arange(forced)
        drawn = rng.choice(self.honest, self.cohort_size - forced, replace=False)
        return np.sort(np.concatenate([self.attackers.take(turns, mode="wrap"), drawn]))

    @property
    def hooks(self) -> dict[str, Hooks]:
        """The methods that a round calls, by their setting, in the order that it calls them."""
        methods: dict[str, object] = {
            "continual": self.continual,
            "optimizer": self.optimiser,
            "compression": self.compression,
            "server_optimizer": self.server_optimiser,
        }
        return {name: method for name, method in methods.items() if isinstance(method, Hooks)}

    @property
    def weighted(self) -> bool:
        """Whether the defence is told the clients' sizes."""
        return self.defence.is_weighted and not self.defence.rule.weights_multiply

    @property
    def population_f(self) -> int:
        """The budget for a stack of all clients."""
        return self.f if self.cohort_size == self.clients else max(self.f, self.byzantine)

    @property
    def flagging_stage(self) -> str | None:
        """The name of the stage that flags clients, if there is one."""
        stages = zip(self.defence.server_names, self.defence.stages, strict=False)
        return next((name for name, stage in stages if stage.flags_clients), None)

    @property
    def root_size(self) -> int:
        """How many rows of each task are withheld for the server."""
        withholds = self.data.root is None and self.defence.needs.keys() & _ROOTED
        return self.config.root_size if withholds else 0

    @property
    def task_count(self) -> int:
        return count_tasks(self.task_sequence, self.data, self.config.seed)

    @property
    def rounds(self) -> int:
        return self.config.rounds * self.task_count

    @property
    def inputs(self) -> Inputs:
        data = self.data
        return Inputs(
            kind=data.kind,
            shape=data.shape,
            classes=len(data.classes) if self.classifies else 1,
            tokens=data.tokens,
            next_token=self.objective.targets == "tokens",
        )

    @property
    def classifies(self) -> bool:
        return self.objective.targets == "classes"

    def divide(self) -> list[Task]:
        """Deal each task's training rows to the clients."""
        data, count = self.data, self.task_count
        owners = [
            np.zeros(len(s), int) if s.tasks is None else s.tasks for s in (data.train, data.test)
        ]
        if self.task_sequence is not None and data.train.tasks is None:
            of_class = np.empty(len(data.classes), int)
            for k, group in enumerate(self.task_sequence.groups(len(of_class), self.config.seed)):
                of_class[group] = k
            owners = [of_class[data.train.y], of_class[data.test.y]]
        owners[0] = owners[0].copy()
        owners[0][self.rare_rows] = -1
        for method in self.hooks.values():
            owners[0][method.held_out(self.config, data)] = -1
        if (
            count > 1
            and (empty := np.setdiff1d(np.arange(count), np.intersect1d(owners[0], owners[1]))).size
        ):
            raise PhalanxError(f"Task {empty[0] + 1} has no training rows, or no test rows.")
        return [
            self._task(k, *(np.flatnonzero(owner == k) for owner in owners)) for k in range(count)
        ]

    def _task(self, number: int, rows: Indices, test: Indices) -> Task:
        """Withhold the server's rows of one task, and deal the rest to the clients."""
        config = self.config
        train = self.data.train
        withheld = self.root_size
        if withheld and withheld + self.clients > len(rows):
            raise PhalanxError(
                f"{self.defence} holds out root_size={withheld} of {len(rows):,} rows, which "
                f"leaves too few for {self.clients} clients. Lower root_size."
            )
        root = seeds.stream(config.seed, "root", number).choice(rows, withheld, replace=False)
        classes = np.flatnonzero(np.bincount(train.strata[rows]))
        rows = rows[~np.isin(rows, root)]
        apart = set(self.attackers.tolist() if config.split_among == "honest" else ())
        dealt = self.dealer.deal(train, rows, self.clients - len(apart), config.seed, number)
        hands = iter(dealt)
        parts = [rows if client in apart else next(hands) for client in range(self.clients)]
        return Task(parts, test, classes, self.data.root_rows if self.data.root else root)


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan(Draft):
    """A draft whose model has been tried on its data. Nothing is left that could refuse to run."""

    shapes: Shapes
    """The shapes of the tensors that an update holds."""
    has_constants: bool
    """Whether the model has buffers that may be constants."""
    has_frozen_layers: bool
    """Whether the model has frozen layers that stay in evaluation mode."""
    scores_held_out: bool = False
    """Whether the final model is also scored on held-out rows. It changes nothing else."""

    @property
    def update_size(self) -> int:
        """How many numbers an update holds."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def wants_clean_run(self) -> bool:
        """Whether its trigger is also to be measured on the unattacked run's final model."""
        is_measured = self.attack.measured_backdoor is not None
        return is_measured and self.config.clean_run and not self.scores_held_out

    def at_rate(self, rate: float) -> "Plan":
        """The same run, with another learning rate."""
        return replace(self, config=self.config.model_copy(update={"lr": rate}))

    def unattacked(self) -> "Plan":
        """The same run, with attackers who behave. Rare rows stay withheld."""
        config = self.config.model_copy(update={"attack": "none", **dict(AttackerSettings())})
        return replace(self, config=config, attack=AttackChain.of("none"), scores_held_out=False)


def _plain(value: Any, spelt: Callable[[Component], str]) -> Any:
    """A setting's value as JSON can hold it. Other objects are shown by their name, in <>."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Defence | AttackChain):
        return "+".join(map(spelt, value.links if isinstance(value, Defence) else value.attacks))
    if isinstance(value, Component):
        return spelt(value)
    if isinstance(value, InitialWeights | torch.device) or hasattr(value, "__fspath__"):
        return str(value)
    if isinstance(value, list | tuple) and not any(hasattr(item, "shape") for item in value):
        return [_plain(item, spelt) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"

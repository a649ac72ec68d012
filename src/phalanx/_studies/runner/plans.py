"""Checking every configuration before any training starts."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from phalanx._compute.device import named_device
from phalanx._core import memory
from phalanx._core.component import resolve
from phalanx._core.settings.config import Config
from phalanx._data.dataset import Data
from phalanx._data.load import Loader, Purpose, identity
from phalanx._data.partitions import Natural
from phalanx._learning.model.initial_weights import InitialWeights
from phalanx._learning.objectives import Objective
from phalanx._simulation.defaults import can_be_clients
from phalanx._simulation.plan import Draft, Plan
from phalanx._simulation.planning import ModelFacts, make_draft, make_plan, try_model
from phalanx._studies.runner.pilot import Pilots
from phalanx._studies.runner.request import Request
from phalanx._studies.store.folder import OPTIONAL, REPORT
from phalanx._studies.store.store import Store
from phalanx._studies.tables.scores import Score
from phalanx.errors import PhalanxError, warn
from phalanx.models import Model
from phalanx.models._base import PretrainedModel
from phalanx.rules._api.joining import as_defence
from phalanx.rules._api.weights import uneven

log = logging.getLogger("phalanx")
FIFTH, _TENTH = 0.2, 0.1
_FEWEST_CLIENTS = 5
"""A column with fewer values may well be a feature, and a fifth of them would be no client."""
Cell = TypeVar("Cell", bound="Plan | Inapplicable")


class Inapplicable(NamedTuple):
    """A run that cannot be, because its rule does not suit its setting."""

    config: dict[str, Any]
    reason: str


def make_plans(configs: Sequence[Config], byzantine_share: float = 0.0) -> list[Plan]:
    """Turn configurations into plans for this machine, with nothing stored."""
    return Planner(byzantine_share=byzantine_share).plans(configs)


class Planner:
    """Plans one study's runs. It reads each file, and tries each partition and model, only once.

    Args:
        request: It says where the plans will run, and where the pilots' rates are kept.
        progress: Whether a pilot shows a progress bar.
        byzantine_share: The share of the clients that attack, where a configuration gives none.
        validated: Whether to hold out a tenth of the rows, where there is no validation set.
    """

    def __init__(
        self,
        request: Request | None = None,
        progress: bool | None = None,
        byzantine_share: float = 0.0,
        validated: bool = False,
    ) -> None:
        self.byzantine_share = byzantine_share
        self.validated = validated
        self.elsewhere = bool(request and request.scheduler)
        """On other machines, only the workers know what devices there are."""
        self.loader = Loader()
        self._request = request
        store = Store(request.out) if request and request.out else None
        self._pilots = Pilots(store, progress, self.elsewhere)
        self._weights: dict[Any, InitialWeights] = {}
        self._said: set[Any] = set()
        self._is_uneven: dict[Any, bool] = {}
        self._models: dict[Any, ModelFacts] = {}

    def plans(self, configs: Sequence[Config]) -> list[Plan]:
        """A plan for each configuration. Raises about any of them before training starts."""
        return self.completed(configs, self.checked(configs))

    def preview(self, config: Config) -> Plan:
        """The plan of the plain mean without attackers, from which a command picks its defaults."""
        with self._warning_once():
            return self._plan(
                config.but(rule="mean", attack="none", byzantine=0, forced=None), is_stand_in=True
            )

    def checked(self, configs: Sequence[Config]) -> list[Plan]:
        """Plans that await `completed`. Nothing is trained."""
        with self._warning_once():
            plans = [self._plan(config) for config in configs]
            _check_attackers(plans)
        return plans

    def checked_cells(self, configs: Sequence[Config]) -> list[Plan | Inapplicable]:
        """As `checked`, but a rule that cannot take a setting leaves the others to run."""
        with self._warning_once():
            cells = [self._cell(config) for config in configs]
            if not (plans := [cell for cell in cells if isinstance(cell, Plan)]):
                raise PhalanxError(cast(Inapplicable, cells[0]).reason)
            _check_attackers(plans)
            _check_one_partition(configs, cells)
        return cells

    def completed(self, configs: Sequence[Config], cells: Sequence[Cell]) -> list[Cell]:
        """The checked plans, each with a pilot's rate if its configuration gives none."""
        if self._request is not None and self._request.folder is not None:
            self._request.folder.check(REPORT, OPTIONAL)
        done: list[Any] = list(cells)
        with self._warning_once():
            for place, (config, plan) in enumerate(zip(configs, cells, strict=True)):
                if isinstance(plan, Plan):
                    done[place] = self._pilots.rated(plan) if config.lr is None else plan
                    self._announce_choices(done[place])
        return done

    @contextlib.contextmanager
    def _warning_once(self) -> Iterator[None]:
        """Hold warnings back until the block has passed, and give none that was given before."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        for warning in caught:
            if self._is_news(str(warning.message)):
                warnings.warn(warning.message, stacklevel=5)

    def _is_news(self, fact: Any) -> bool:
        is_new = fact not in self._said
        self._said.add(fact)
        return is_new

    def _announce_choices(self, plan: Plan) -> None:
        for name, reason in plan.chosen.items():
            value = plan.resolved.get(name, getattr(plan.config, name))
            if self._is_news(line := f"Chose {name} = {value}: {reason}."):
                log.info(line)

    def _cell(self, config: Config) -> Plan | Inapplicable:
        """The fault is the rule's if the plain mean can take its place."""
        rule = str(as_defence(config.rule))
        try:
            return self._plan(config)
        except PhalanxError as error:
            try:
                plain = self._plan(config.but(rule="mean"), is_stand_in=True)
            except PhalanxError:
                raise error from None
            return Inapplicable(plain.spelt_settings() | {"rule": rule}, str(error))

    def _plan(self, config: Config, is_stand_in: bool = False) -> Plan:
        """Load a configuration's data, check it against the model and the memory, and plan it."""
        weights = self._initial_weights(config)
        if weights is not None and not config.vocabulary:
            config = config.but(vocabulary=weights.beside("vocabulary.json"))
        purpose = purpose_of(config, weights)
        config, chosen = with_column_of_clients(config, self.loader, purpose)
        wants_validation = self.validated and config.validation is None
        if wants_validation and not self.loader.validates(config, purpose):
            config = config.but(validation=_TENTH)
        data = self.loader.load(config, purpose)
        if self._is_news((data.origin, data.shape)):
            _announce(data, purpose)
        draft = make_draft(config, data, weights, self.byzantine_share)
        draft = replace(draft, chosen=chosen | draft.chosen)
        counts_alike = self._deals_unevenly(draft) and not (draft.weighted or is_stand_in)
        if counts_alike and self._is_news("unequal sizes"):
            warn(draft.defence.unequal_sizes_warning)
        plan = make_plan(draft, self._model_facts(draft))
        if not self.elsewhere and plan.device.type == "cpu":
            _check_memory(plan)
        return plan

    def _initial_weights(self, config: Config) -> InitialWeights | None:
        if config.start_from is None:
            return None
        if (source := identity(config.start_from)) not in self._weights:
            self._weights[source] = InitialWeights.of(config.start_from)
        return self._weights[source]

    def _deals_unevenly(self, draft: Draft) -> bool:
        """Deal the rows, which may raise, and say whether the clients' sizes differ much."""
        config = draft.config
        is_among_honest = config.split_among == "honest"
        tasks = draft.task_sequence and (draft.task_sequence, config.seed)
        withheld = draft.root_size, *draft.hooks.values(), is_among_honest and draft.byzantine
        key = id(draft.data), identity(config.partition), draft.clients, withheld, tasks
        if key not in self._is_uneven:
            sizes = np.array([len(part) for part in draft.divide()[0].parts])
            dealt = np.delete(sizes, draft.attackers) if is_among_honest else sizes
            self._is_uneven[key] = uneven(dealt)
        return self._is_uneven[key]

    def _model_facts(self, draft: Draft) -> ModelFacts:
        config = draft.config
        model = (
            identity(config.model),
            identity(config.objective),
            draft.init,
            draft.personalisation,
        )
        encoding = draft.initial_weights and (id(draft.data), config.normalize)
        key = draft.data.shape, model, draft.initial_weights, encoding, draft.device
        if key not in self._models:
            device = named_device("cpu") if self.elsewhere else draft.device
            self._models[key] = try_model(replace(draft, device=device))
        return self._models[key]


def _check_memory(plan: Plan) -> None:
    size = plan.update_size
    memory.require(
        4 * plan.cohort_size * size,
        f"A round of {plan.cohort_size:,} updates of {size:,} numbers",
        "Lower per_round or clients, or choose a smaller model.",
    )


def _check_attackers(plans: Sequence[Plan]) -> None:
    """Raise about an attack that no run gives an attacker. A sweep may start from none."""
    manned = {str(plan.attack) for plan in plans if plan.byzantine}
    for plan in plans:
        if not plan.attack.idle and str(plan.attack) not in manned:
            raise PhalanxError(
                f"No client is Byzantine, so {plan.attack} would seem harmless. Set byzantine, "
                "as in --byzantine 4."
            )


def check_score(score: Score, cells: Sequence[Plan | Inapplicable]) -> None:
    """Raise if a run would have fewer evaluations than the score averages."""
    for plan in (cell for cell in cells if isinstance(cell, Plan)):
        count = plan.task_count * -(-plan.config.rounds // plan.config.eval_every)
        if count < score.last:
            raise PhalanxError(
                f"{score} is a mean of evaluations, but a run has only {count}: lower eval_every."
            )


def with_column_of_clients(
    config: Config, loader: Loader, purpose: Purpose
) -> tuple[Config, dict[str, str]]:
    """The configuration, split by a table's column of clients if it leaves the partition open; and
    what was chosen."""
    is_open = config.partition is None and config.tasks is None
    if not is_open or (found := loader.column_of_clients(config, purpose)) is None:
        return config, {}
    column, count = found
    if count < _FEWEST_CLIENTS or not can_be_clients(count, config):
        return config, {"partition": f"{column!r} has too few values to name the clients"}
    return config.but(partition=Natural(column=column)), {
        "partition": "that column names the clients"
    }


def _check_one_partition(configs: Sequence[Config], cells: Sequence[Plan | Inapplicable]) -> None:
    """Raise if a sweep would change the partition unasked, because the data's own clients are
    too few for a part of it."""
    partitions: dict[Any, set[str]] = {}
    for config, plan in zip(configs, cells, strict=True):
        if config.partition is None and isinstance(plan, Plan):
            partitions.setdefault(identity(config.data), set()).add(str(plan.partition))
    if mixed := next((names for names in partitions.values() if len(names) > 1), None):
        raise PhalanxError(
            "The data names its clients, but they suit only some of these settings. Give "
            f"--partition: {' or '.join(sorted(mixed))}."
        )


def purpose_of(config: Config, weights: InitialWeights | None = None) -> Purpose:
    model = resolve(Model, config.model) if isinstance(config.model, str | Model) else None
    tokeniser = model.tokeniser if isinstance(model, PretrainedModel) else None
    purpose = Purpose(resolve(Objective, config.objective).targets, tokeniser)
    return purpose if weights is None else purpose._replace(earlier=weights.earlier)


def _announce(data: Data, purpose: Purpose) -> None:
    shape = " × ".join(map(str, data.shape))
    target = f"{len(data.classes)} classes" if data.classes else "a numeric target"
    target = "for a language model" if purpose.targets == "tokens" else target
    log.info(
        f"Data: {len(data.train):,} training and {len(data.test):,} test rows ({data.kind}, "
        f"{shape}), {target}."
    )
    for note in data.notes:
        log.info(f"  {note}")

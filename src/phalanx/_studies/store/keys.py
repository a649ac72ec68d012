"""A run's key: a hash of everything that decides its result."""

import json
from typing import Any

from phalanx._core.component import Component, first_default, is_builtin, key_spec, revisions_of
from phalanx._core.settings.config import Config, settings_with
from phalanx._core.settings.fields import Role
from phalanx._simulation.plan import Plan
from phalanx._studies.store import code_hash
from phalanx._studies.store.code_hash import Digest, hashed
from phalanx.attacks._api.preview import FEWEST_COLUMNS
from phalanx.models._base import PretrainedModel
from phalanx.rules._api.weights import DEFAULT_CAP_REVISION

SIMULATOR_REVISION = 0
"""Raise it when a correction outside the components changes the results of runs of every kind."""
_BY_CONTENT = frozenset(settings_with(Role.BY_CONTENT))
_ALWAYS = ("rule", "attack", "model")
_FIRST = (*_ALWAYS, "partition", "protocol", "objective")
"""Users' code enters a key in this order of settings, and then in that of the alphabet."""


def _parts(plan: Plan) -> dict[str, list[Any]]:
    """The components and models behind each setting."""
    parts: dict[str, Any] = {k: [v] for k, v in plan.resolved.items() if isinstance(v, Component)}
    links = [each for link in plan.defence.links for each in (link, *link.inner_rules)]
    return parts | {
        "rule": links,
        "attack": [*plan.attack.attacks],
        "model": [plan.model],
        "augment": [*plan.augmentations],
    }


def has_only_builtins(plan: Plan) -> bool:
    """Whether a run takes no code or pretrained model from outside Phalanx."""
    parts = (part for each in _parts(plan).values() for part in each)
    is_ours = all(is_builtin(type(part)) for part in parts)
    return is_ours and not isinstance(plan.model, PretrainedModel)


def revisions(plan: Plan) -> dict[str, dict[str, int]]:
    """The corrections that a run's result depends on, by the setting that brings them in."""
    by_setting = {
        setting: {name: k for part in parts for name, k in revisions_of(type(part)).items()}
        for setting, parts in _parts(plan).items()
    }
    if SIMULATOR_REVISION:
        by_setting["rule"]["simulator"] = SIMULATOR_REVISION
    if plan.defence.caps_weights and plan.defence.max_share is None:
        by_setting["rule"]["default cap"] = DEFAULT_CAP_REVISION
    if plan.config.batched and not plan.criterion.is_rowwise:
        by_setting["objective"]["one client's rows"] = 1  # Its loss was once given all clients'.
    on_clients = plan.defence.stages_before_sending
    if any(stage is not plan.defence.stages[0] for stage in on_clients):
        by_setting["rule"]["later stages before sending"] = 1  # Only a first stage's was once run.
    if plan.has_frozen_layers:
        by_setting["model"]["frozen layers"] = 1  # They were once put in training mode.
    if plan.attack.freezers:
        by_setting["attack"]["first mask"] = 1  # A run's first round once had none.
    if plan.attack.probes_defence and plan.update_size >= FEWEST_COLUMNS:
        by_setting["attack"]["previews"] = 1  # Every move was once tried on the whole stack.
    if plan.config.local_epochs and plan.defence.needs.keys() & {"reference", "root_data"}:
        by_setting["rule"]["server's steps"] = 1  # It once made epochs over its few rows.
    return {setting: each for setting, each in by_setting.items() if each}


def _users_objects(plan: Plan) -> dict[str, list[Any]]:
    """The objects behind each setting that its spec does not describe."""
    parts = _parts(plan)
    objects = {name: [p for p in each if not is_builtin(type(p))] for name, each in parts.items()}
    if isinstance(plan.model, PretrainedModel):
        objects["model"].append(plan.model.weights_digest)
    objects["start_from"] = [] if plan.initial_weights is None else [plan.initial_weights.tensors]
    if plan.dealer.listed_rows is not None:
        objects["partition"] = [plan.dealer.listed_rows]
    order = (*_FIRST, *sorted(objects.keys() - set(_FIRST)))
    return {name: objects[name] for name in order if objects[name] or name in _ALWAYS}


def _key(plan: Plan, code: list[Any]) -> str:
    """Hash a plan's settings, its data and the digests of the user's code.

    Data counts by its content, not its path. Settings at their first defaults are left out, so that
    keys stay the same when a release adds a setting, and change when it changes a default.
    """
    fields = Config.model_fields
    plain = plan.spelt_settings(key_spec)
    kept = {
        k: v for k, v in plain.items() if k not in _BY_CONTENT and v != first_default(fields[k])
    }
    if corrections := revisions(plan):
        kept["revisions"] = corrections
    if plan.config.metric == "accuracy" and plan.objective.headline is None:
        del kept["metric"]  # That is what it is without the setting.
    if plan.task_sequence is None:
        kept.pop("tasks", None)
    if not isinstance(plan.config.validation, float):
        kept.pop("validation", None)
    if plan.dealer.listed_rows is not None:  # Their numbers count in the rows as they were given.
        kept["rows"] = code_hash.digest(plan.data.train.rows).value
    if plan.has_constants:  # Runs that were stored without this mark let noise move them.
        kept["constants"] = True
    return hashed(json.dumps([kept, plan.data.digest, code], sort_keys=True))[:32]


class Keys:
    """The keys of one study's plans. Each of the user's objects is read once, before it runs."""

    def __init__(self) -> None:
        self._digests: dict[int, Digest] = {}
        self._alive: list[Any] = []
        """So that no id is used twice."""
        self.doubts: dict[str, str] = {}
        """Why something cannot be known, by its setting."""

    def _digest(self, part: Any) -> Digest:
        if id(part) not in self._digests:
            self._digests[id(part)] = code_hash.digest(part)
            self._alive.append(part)
        return self._digests[id(part)]

    def key(self, plan: Plan) -> str:
        digests = [
            (name, self._digest(part))
            for name, parts in _users_objects(plan).items()
            for part in parts
        ]
        self.doubts |= {name: digest.doubt for name, digest in digests if digest.doubt}
        return _key(plan, [digest.value for _, digest in digests])

    def origins(self, plan: Plan) -> dict[str, str]:
        """Short hashes that tell apart what goes by one name: two versions of a file or a rule."""
        code = {
            name: [self._digest(p).value for p in parts]
            for name, parts in _users_objects(plan).items()
        }
        for name, corrections in revisions(plan).items():
            code.setdefault(name, []).append(repr(corrections))
        return {name: hashed(parts)[:6] for name, parts in code.items()} | {
            "data": plan.data.origin
        }

"""Running attacks, one after another, on a round."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from phalanx._core import seeds
from phalanx._core.arrays import Indices
from phalanx._core.component import check_needs, resolve_all, unique_names
from phalanx._data.dataset import Data
from phalanx._data.trigger import Trigger
from phalanx.attacks._api.backdoor import Backdoor
from phalanx.attacks._api.base import Attack, Batch
from phalanx.attacks._api.schedule import AttackSchedule
from phalanx.attacks._api.view import NEEDS
from phalanx.errors import PhalanxError
from phalanx.rules import State
from phalanx.rules._api.defend import open_state


class AttackWindow(NamedTuple):
    """The rounds, from 1, in which a whole chain of attacks may act."""

    start: int = 1
    stop: int | None = None
    every: int = 1

    def holds(self, index: int) -> bool:
        return index + 1 in range(self.start, (self.stop or index + 1) + 1, self.every)


@dataclass(frozen=True)
class AttackChain:
    """Attacks joined by `+`: each takes the one before's vectors as the attackers' own."""

    attacks: tuple[Attack, ...]
    window: AttackWindow = field(default_factory=AttackWindow)

    @classmethod
    def of(cls, spec: Any) -> "AttackChain":
        """The chain that a spec or some attacks stand for. Raises if one is declared wrongly."""
        if isinstance(spec, AttackChain):
            return spec
        attacks = resolve_all(Attack, "none" if spec is None else spec)
        for attack in attacks:
            check_needs(attack.name, attack.needs, NEEDS)
            if not _acts(attack) and not type(attack).idle:
                raise PhalanxError(f"The attack {attack.name} must define craft or corrupt.")
            if cls.retrains(attack) and "model" not in attack.needs:
                raise PhalanxError(f"{attack.name} changes the training: add 'model' to its needs.")
            if attack._defines("report") and "reports" not in attack.needs:
                raise PhalanxError(f"{attack.name} forges reports: add 'reports' to its needs.")
            if "graph" in attack.needs and len(attacks) > 1:
                raise PhalanxError(
                    f"{attack.name} forges every message, so it is joined to no other."
                )
        return cls(tuple(attacks))

    @staticmethod
    def retrains(attack: Attack) -> bool:
        return attack._defines("learn_trigger") or attack._defines("shape_training")

    def __str__(self) -> str:
        return "+".join(map(str, self.attacks))

    @cached_property
    def names(self) -> list[str]:
        return unique_names([attack.name for attack in self.attacks])

    @cached_property
    def idle(self) -> bool:
        return not any(map(_acts, self.attacks))

    @property
    def plans_ahead(self) -> bool:
        return any(attack.plans_ahead for attack in self.attacks)

    @cached_property
    def needs(self) -> dict[str, str]:
        """Each need, with the name of an attack that has it."""
        return {need: attack.name for attack in self.attacks for need in sorted(attack.needs)}

    @cached_property
    def _backdoors(self) -> list[Backdoor]:
        return list(filter(None, map(Backdoor.of, self.attacks, self.names)))

    @cached_property
    def backdoor(self) -> Backdoor | None:
        """The one whose success is measured: the first that has a target, and is no spare."""

        def rank(each: Backdoor) -> tuple[bool, bool]:
            return each.target is None, each.attack.spare_trigger

        return min(self._backdoors, key=rank, default=None)

    @property
    def measured_backdoor(self) -> Backdoor | None:
        return self.backdoor if self.backdoor and self.backdoor.target is not None else None

    @cached_property
    def _unused(self) -> dict[str, Backdoor]:
        """The spare triggers that give way."""
        spare = (each for each in self._backdoors if each.attack.spare_trigger)
        return {each.name: each for each in spare if each is not self.backdoor}

    def choose_rare(self, data: Data, seed: int) -> Indices:
        """The training rows that the backdoor keeps from every client."""
        if self.backdoor is None or data.rare is not None:
            return np.empty(0, np.int64)
        rng = seeds.stream(seed, "rare")
        chosen = self.backdoor.attack.choose_rare(data.train.x, data.train.y, rng)
        return np.unique(np.asarray([] if chosen is None else chosen, np.int64))

    @property
    def probes_defence(self) -> bool:
        """Whether the attackers may try their updates on the defence."""
        return any(attack.sees == "defence" for attack in self.attacks)

    def fitted(self, trigger: Trigger, rare: Any) -> "AttackChain":
        """The chain with copies of its backdoors that know the data's trigger and rare rows."""
        attacks = list(self.attacks)
        for k, attack in enumerate(attacks):
            if Backdoor.of(attack, attack.name):
                attacks[k] = attack._fitted_to(trigger, rare)
        return replace(self, attacks=tuple(attacks))

    def active(self, index: int) -> dict[str, Attack]:
        named = zip(self.names, self.attacks, strict=True) if self.window.holds(index) else ()
        return {name: attack for name, attack in named if attack._active(index)}

    def acts(self, index: int) -> bool:
        return any(map(_acts, self.active(index).values()))

    def skips_stages(self, index: int) -> bool:
        """Whether the attackers run none of the defence's client stages in this round."""
        return any(attack.skip_stages for attack in self.active(index).values())

    def schedule(self, rounds: int) -> AttackSchedule:
        """Where it `acts`, in a run of so many rounds."""
        start, stop, every = self.window
        spans = (range(a.start - 1, a.stop or rounds) for a in self.attacks if _acts(a))
        return AttackSchedule(range(start - 1, min(stop or rounds, rounds), every), spans)

    def corrupting(self, index: int) -> dict[str, Attack]:
        active = self.active(index).items()
        return {name: each for name, each in active if each._corrupts and name not in self._unused}

    def corrupt(
        self, index: int, states: State, x: Any, y: Any, classes: int, rank: int, rng: Any
    ) -> tuple[Any, Any]:
        """An attacker's batch, which it may change, as it is trained on."""
        import torch

        for name, attack in self.corrupting(index).items():
            state = states.get(name) or None
            batch = Batch(x=x, y=y, classes=classes, attacker=rank, rng=rng, state=state)
            with torch.enable_grad():
                corrupted = attack.corrupt(batch)
            x = x.detach().clone()
            y = y.detach().clone()
            x[:], y[:] = (part.detach() if hasattr(part, "detach") else part for part in corrupted)
        return x, y

    def require(self, supplied: Collection[str]) -> None:
        for need, name in self.needs.items():
            if need not in supplied:
                raise PhalanxError(f"{name} needs {NEEDS[need]}.")

    def check_size(self, n: int, f: int) -> None:
        for attack in self.attacks if f else ():
            attack.check_size(n, f)

    def check_classes(self, classes: int) -> None:
        """Raise if an attack does not suit so many classes, or has options that do nothing."""
        for attack in self.attacks:
            attack.check_classes(classes)
            if backdoor := Backdoor.of(attack, attack.name):
                backdoor.check(classes)
        for name, spare in self._unused.items():
            specified = {"target", "share"} & spare.attack.model_fields_set
            assert self.backdoor is not None
            for key in specified:
                if getattr(spare.attack, key) != getattr(self.backdoor.attack, key, None):
                    raise PhalanxError(
                        f"{name} uses the trigger of {self.backdoor.name}: give its {key} there."
                    )

    def open_state(self, state: State | None, size: int) -> tuple[int, State]:
        return open_state(state, self.names, size)

    @property
    def ignores_own_updates(self) -> bool:
        """Whether it is one attack, which declares that it never reads the attackers' updates."""
        return len(self.attacks) == 1 and self.attacks[0]._ignores_own

    @property
    def data_poisoners(self) -> list[Attack]:
        """The attacks that corrupt the attackers' training data."""
        return [attack for attack in self.attacks if attack._corrupts]

    @cached_property
    def freezers(self) -> list[Attack]:
        """The attacks that keep the attackers' training off some coordinates."""
        return [attack for attack in self.attacks if attack._defines("frozen_coordinates")]


def _acts(attack: Attack) -> bool:
    hooks = "craft", "corrupt", "frozen_coordinates", "report"
    return (
        any(map(attack._defines, hooks)) or AttackChain.retrains(attack) or "graph" in attack.needs
    )

"""Running attacks, one after another, on a round."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from phalanx._compute.sources import Dense
from phalanx._core.component import check_needs, resolve_all, unique_names
from phalanx._data.trigger import Trigger
from phalanx._updates.stack import Stack
from phalanx.attacks._backdoor import Backdoor, overlooked
from phalanx.attacks._base import Attack
from phalanx.attacks._view import NEEDS, Scene, View
from phalanx.errors import PhalanxError
from phalanx.rules import State, Step
from phalanx.rules._defend import close_state, open_state


@dataclass(frozen=True)
class Campaign:
    """Attacks joined by `+`: each takes the one before's vectors as the attackers' own."""

    attacks: tuple[Attack, ...]

    @classmethod
    def of(cls, given: Any) -> "Campaign":
        if isinstance(given, Campaign):
            return given
        attacks = resolve_all(Attack, "none" if given is None else given)
        for attack in attacks:
            check_needs(attack.name, attack._needs, NEEDS)
            if not _acts(attack) and not type(attack).idle:
                raise PhalanxError(f"The attack {attack.name} must define craft or corrupt.")
        return cls(tuple(attacks))

    def __str__(self) -> str:
        return "+".join(map(str, self.attacks))

    @cached_property
    def names(self) -> list[str]:
        return unique_names([attack.name for attack in self.attacks])

    @cached_property
    def idle(self) -> bool:
        return not any(map(_acts, self.attacks))

    @cached_property
    def needs(self) -> dict[str, str]:
        """Each need, with the name of an attack that has it."""
        return {need: attack.name for attack in self.attacks for need in sorted(attack._needs)}

    @cached_property
    def backdoor(self) -> Backdoor | None:
        """The one whose success is measured: the first that has a target."""
        found = list(filter(None, map(Backdoor.of, self.attacks, self.names)))
        return min(found, key=lambda each: each.target is None, default=None)

    def fitted(self, trigger: Trigger) -> "Campaign":
        """With copies of the backdoors, which know the trigger that suits the data."""
        attacks = list(self.attacks)
        for k, attack in enumerate(attacks):
            if Backdoor.of(attack, attack.name):
                attacks[k] = attack.model_copy()
                vars(attacks[k])["_standard"] = trigger
        return Campaign(tuple(attacks))

    def active(self, index: int) -> dict[str, Attack]:
        named = zip(self.names, self.attacks, strict=True)
        return {name: attack for name, attack in named if attack._active(index)}

    def require(self, given: Collection[str]) -> None:
        for need, name in self.needs.items():
            if need not in given:
                raise PhalanxError(f"{name} needs {NEEDS[need]}.")

    def check_size(self, n: int, f: int) -> None:
        for attack in self.attacks if f else ():
            attack.check_size(n, f)

    def check_classes(self, classes: int) -> None:
        for attack in self.attacks:
            attack.check_classes(classes)
            if backdoor := Backdoor.of(attack, attack.name):
                backdoor.check(classes)
            else:
                overlooked(attack)

    def open(self, state: State | None, size: int) -> tuple[int, State]:
        return open_state(state, self.names, size)

    def strike(self, scene: Scene, state: State | None) -> Step:
        """The attackers' rows, or None where they send their clean updates."""
        size = scene.clean.shape[1]
        _, states = self.open(state, size)
        vectors, measurements = None, {}
        for name, attack in self.active(scene.index).items() if len(scene.rows) else ():
            own = scene.clean.take(scene.rows)
            if vectors is not None:
                own = Stack._over(Dense(vectors, own._backend), own.ids, own._layout)
            made = attack.craft(View(scene, attack, own, states.get(name)))
            step = made if isinstance(made, Step) else Step(made)
            if step.value is not None:
                vectors = scene.as_sent(step.value)
            elif attack._ignores_own:
                raise PhalanxError(f"{attack.name} declares ignores_own, so it must give vectors.")
            states[name] = step.state or {}
            measurements.update({f"{name}/{k}": v for k, v in step.measurements.items()})
        return Step(vectors, close_state(states, self.names, scene.index, size), measurements)


def _acts(attack: Attack) -> bool:
    return type(attack).craft is not Attack.craft or attack._corrupts

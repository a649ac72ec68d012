"""Running attacks, one after another, on a round."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from phalanx._compute.sources import Dense, Source
from phalanx._core import seeds
from phalanx._core.component import is_builtin, resolve_all
from phalanx._updates.intake import sound_rows
from phalanx._updates.stack import Stack
from phalanx.attacks._backdoors import BadNets
from phalanx.attacks._base import Attack, Scene, View
from phalanx.errors import PhalanxError
from phalanx.rules._base import State, Step
from phalanx.rules._chain import Chain, unique_names
from phalanx.rules._defend import Outcome, close_state, defend, open_state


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
            if (
                type(attack).craft is Attack.craft
                and not attack._corrupts
                and attack.name != "none"
            ):
                raise PhalanxError(f"The attack {attack.name} must define craft or corrupt.")
        return cls(tuple(attacks))

    def __str__(self) -> str:
        return "+".join(map(str, self.attacks))

    @property
    def idle(self) -> bool:
        return all(attack.name == "none" for attack in self.attacks)

    @property
    def backdoor(self) -> BadNets | None:
        return next((attack for attack in self.attacks if isinstance(attack, BadNets)), None)

    def active(self, index: int) -> list[Attack]:
        return [attack for attack in self.attacks if attack._active(index)]

    def check(self, n: int, f: int) -> None:
        for attack in self.attacks if f else ():
            attack._check(n, f)

    def open(self, state: State | None, size: int) -> tuple[int, State]:
        return open_state(state, unique_names([attack.name for attack in self.attacks]), size)

    def strike(self, scene: Scene, state: State | None) -> Step:
        """The attackers' rows, or None where they send their clean updates."""
        names = unique_names([attack.name for attack in self.attacks])
        size = scene.clean.shape[1]
        _, states = self.open(state, size)
        vectors, measurements = None, {}
        for name, attack in zip(names, self.attacks, strict=True):
            if attack.sees == "defence" and scene.defence is None:
                raise PhalanxError(f"{attack} probes the defence: pass rule=... and its f.")
            if not len(scene.rows) or not attack._active(scene.index):
                continue
            own = scene.clean.take(scene.rows)
            if vectors is not None:
                own = Stack._over(Dense(vectors, own._backend), own.ids)
            made = attack.craft(View(scene, attack, own, states.get(name)))
            step = made if isinstance(made, Step) else Step(made)
            if step.value is not None:
                vectors = scene.as_sent(step.value)
            states[name] = step.state or {}
            measurements.update({f"{name}/{k}": v for k, v in step.measurements.items()})
        return Step(vectors, close_state(states, names, scene.index, size), measurements)


def prober(
    defence: Chain,
    f: int | None,
    state: State | None,
    seed: int,
    base: Source | None,
    clean: Stack,
    **options: Any,
) -> Callable[[Stack], Outcome]:
    """The defence as attackers can try it: they know neither its seed nor its reference update,
    for which the clean mean stands in."""
    seed = seeds.derive(seed, "probe")
    reference = clean._row(clean.mean()) if defence._needs_reference else None
    trusted = all(is_builtin(type(link)) for link in defence._links)

    def probe(stack: Stack) -> Outcome:
        stack, bad = sound_rows(stack)
        frozen = state if trusted else copy.deepcopy(state)
        rejected = dict.fromkeys(bad, "not finite")
        return defend(
            defence,
            stack,
            f,
            rejected,
            state=frozen,
            seed=seed,
            base=base,
            reference=reference,
            **options,
        )

    return probe

"""Which attack is a backdoor, and stamping test rows with its own trigger."""

import inspect
import numbers
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from phalanx._core import seeds
from phalanx.attacks._base import Attack, Batch
from phalanx.errors import PhalanxError, warn
from phalanx.rules import State

_ATTEMPTS = 200


def _owner(cls: type, method: str) -> int:
    """How far up the bases a method is defined."""
    return next(k for k, base in enumerate(cls.__mro__) if method in vars(base))


def _is_trigger(method: Any, *self: Any) -> bool:
    """A class may have a helper or a field of that name."""
    try:
        (signature := inspect.signature(method)).bind(*self, "inputs", "state")
    except TypeError:
        return False
    return method is not Attack.trigger and bool(re.search(r"state|\*|\b_\b", str(signature)))


def overlooked(attack: Attack) -> None:
    """Tell of an attack that looks like a backdoor, and is none."""
    if hasattr(attack, "target") and type(attack).trigger is not Attack.trigger:
        warn(f"{attack.name} gets no backdoor_success: define trigger(self, inputs, state).")


@dataclass(frozen=True)
class Backdoor:
    attack: Attack
    name: str
    """What its state is kept under."""

    @classmethod
    def of(cls, attack: Attack, name: str) -> "Backdoor | None":
        has_trigger = any(
            _is_trigger(getattr(base, "trigger", None), attack) for base in type(attack).__mro__
        )
        return cls(attack, name) if has_trigger else None

    @property
    def target(self) -> Any:
        return getattr(self.attack, "target", None)

    @property
    def declared(self) -> bool:
        """False where `corrupt` was overridden and the trigger was not: it is then the parent's."""
        cls = type(self.attack)
        inherited = self.attack._corrupts and _owner(cls, "corrupt") < _owner(cls, "trigger")
        return _is_trigger(self.attack.trigger) and not inherited

    @property
    def note(self) -> str | None:
        if self.target is None:
            return f"{self.name} has a trigger but no target, so its success is not measured."
        if self.declared:
            return None
        fault = "overrides corrupt but not trigger"
        if not _is_trigger(self.attack.trigger):
            fault = "uses the name trigger for something else"
        return (
            f"{self.name} {fault}, so its success is measured on the "
            "test rows that its corrupt gives the target label, if any. Define "
            "trigger(self, inputs, state) to say what its trigger is."
        )

    def check(self, classes: int) -> None:
        if self.target is None:
            return
        if not classes:
            raise PhalanxError(f"{self.name} wants a class, but this data's targets are numbers.")
        if not isinstance(self.target, numbers.Integral) or not 0 <= int(self.target) < classes:
            raise PhalanxError(
                f"{self.name} names class {self.target!r}, but the data's classes are 0 to "
                f"{classes - 1}."
            )

    def stamp(self, x: Any, y: Any, state: State | None, classes: int) -> tuple[Any, Any]:
        """Stamped inputs, and which of them count: those of other classes than the target."""
        others = y != self.target
        if self.declared:
            stamped = self.attack.trigger(x, state)
            if getattr(stamped, "shape", None) != x.shape:
                raise PhalanxError(
                    f"{self.name}.trigger must return a tensor of its inputs' shape, "
                    f"{tuple(x.shape)}, with the trigger in every row."
                )
            return stamped, others
        left = others.nonzero()[:, 0]
        for attempt in range(_ATTEMPTS):  # It poisons only some rows of each batch.
            if not len(left):
                break
            rng = seeds.stream(0, "trigger", attempt)
            left = left[np.roll(np.arange(len(left)), 1).tolist()]
            batch = Batch(x=x[left], y=y[left], classes=classes, attacker=0, rng=rng, state=state)
            inputs, labels = self.attack.corrupt(batch)
            poisoned = labels == self.target
            x[left[poisoned]], left = inputs[poisoned], left[~poisoned]
        others[left] = False
        return x, others

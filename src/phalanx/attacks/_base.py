"""What attacks are made of, and what they are allowed to see."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from phalanx._core import arrays, seeds
from phalanx._core.arrays import Array, Indices
from phalanx._core.component import Component
from phalanx._updates.stack import Stack
from phalanx.errors import PhalanxError
from phalanx.rules._base import State
from phalanx.rules._defend import Outcome

Sight = Literal["own", "honest", "defence"]


@dataclass(frozen=True, kw_only=True)
class Scene:
    """Everything about a round that some attack may be shown."""

    clean: Stack
    rows: Indices
    """Where the attackers are in `clean`."""
    seed: int
    index: int
    budget: int
    defence: Callable[[Stack], Outcome] | None = None
    defence_name: str = ""
    """The rule's name, if no stage comes before it."""
    base: Array | None = None
    last_change: Array | None = None
    fresh_model: Callable[[], Array] | None = None

    def as_sent(self, vectors: Array) -> Array:
        """One row for each attacker, in the precision of the updates."""
        source = self.clean._source
        vectors = source.backend.asarray(vectors, source.dtype)
        shape = (len(self.rows), source.d)
        if tuple(vectors.shape) not in (shape, shape[1:]):
            raise PhalanxError(
                f"An attack must give one vector of {source.d} numbers, or one for each of the "
                f"{shape[0]} attackers, not shape {tuple(vectors.shape)}."
            )
        return source.backend.xp.broadcast_to(vectors, shape)

    def attacked(self, vectors: Array) -> Stack:
        return self.clean._replaced(self.rows, self.as_sent(vectors))


class View:
    """One round as the attackers see it. Asking for more than the attack `sees` is an error."""

    def __init__(self, scene: Scene, attack: "Attack", own: Stack, state: State | None) -> None:
        self._scene, self._attack, self._backend = scene, attack, own._backend
        self._xp = own._backend.xp
        self.own = own
        """The attackers' clean updates, one row each."""
        self.state = state
        """What this attack returned as state in the last round it ran, or None."""
        self.n, self.f = len(scene.clean), len(scene.rows)
        """How many clients, and how many attackers, take part in this round."""
        self.index = scene.index
        """How many rounds came before this one."""
        self.base = scene.base
        """The global model as a vector, where it is known."""
        self.last_change = scene.last_change
        """The global model less the one before it, where that is known."""

    @cached_property
    def honest(self) -> Stack:
        """The honest clients' updates; the attackers' own if there is no honest client."""
        self._require("honest", "defence")
        others = np.delete(np.arange(self.n), self._scene.rows)
        return self._scene.clean.take(others) if len(others) else self.own

    @property
    def clean(self) -> Stack:
        """All n updates as they would be without an attack."""
        self._require("honest", "defence")
        return self._scene.clean

    def probe(self, vectors: Array) -> Array:
        """What the defence would return if the attackers sent `vectors`.

        It runs on frozen state, with a seed other than the server's.
        """
        return self._try(vectors).row.values()[0]

    def _try(self, vectors: Array) -> Outcome:
        self._require("defence")
        assert self._scene.defence is not None
        return self._scene.defence(self._scene.attacked(vectors))

    def rng(self, *keys: object) -> np.random.Generator:
        """A generator that depends on the seed, the round, this attack and `keys` alone."""
        return self._lasting_rng(self.index, *keys)

    def _lasting_rng(self, *keys: object) -> np.random.Generator:
        return seeds.stream(self._scene.seed, "attack", self._attack.name, *keys)

    def _draw(self, kind: Literal["random", "standard_normal"]) -> Array:
        """One random row for each attacker, from a stream of its own."""
        ids: Sequence[Hashable] = self.own.ids or range(self.f)
        rows = np.empty(self.own.shape, np.float32)
        for key, row in zip(ids, rows, strict=True):
            getattr(self.rng(key), kind)(dtype=np.float32, out=row)
        return self._backend.asarray(rows)

    def _require(self, *sights: Sight) -> None:
        if self._attack.sees not in sights:
            raise PhalanxError(
                f"The attack {self._attack.name} declares sees = {self._attack.sees!r}, but asks "
                f"for more. Declare sees = {sights[0]!r}."
            )


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One attacker's training batch, as torch tensors that the attack may change."""

    x: Any
    """Images in [0, 1], scaled table rows, or token numbers."""
    y: Any
    classes: int
    attacker: int
    """This client's place among all attackers, from 0."""
    rng: np.random.Generator
    _trigger: Any = None


class Attack(Component):
    """An attack. Override `craft` to forge updates, `corrupt` to poison training data, or both.

    It acts from round `start` to round `stop`, both counted from 1 and included.
    """

    start: PositiveInt = Field(default=1, kw_only=True)
    stop: PositiveInt | None = Field(default=None, kw_only=True)
    sees: ClassVar[Sight] = "own"
    """The threat model: the attackers' "own" updates, the "honest" ones as well, or also a probe
    of the "defence"."""
    _family = "attack"

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.stop is not None and self.stop < self.start:
            raise PhalanxError(f"{self.name} would stop at {self.stop}, before start={self.start}.")
        return self

    def craft(self, view: View) -> Any:
        """One vector for all attackers or one row for each; or a `Step` that holds it with state
        and measurements. None leaves their updates as they are."""
        return None

    def corrupt(self, batch: Batch) -> tuple[Any, Any]:
        """The inputs and labels that an attacker trains on in place of `batch`."""
        return batch.x, batch.y

    def _active(self, index: int) -> bool:
        return self.start <= index + 1 <= (self.stop or index + 1)

    @property
    def _corrupts(self) -> bool:
        return type(self).corrupt is not Attack.corrupt

    def _check(self, n: int, f: int) -> None:
        """Raise or warn, before any work, about n clients of which f attack."""

    def _check_classes(self, classes: int) -> None:
        """Raise if a parameter names a class that the data lacks."""

    def _frozen(self, last_change: Array) -> Array | None:
        """A mask of the coordinates that attackers' training leaves alone."""
        return None


def norm(vector: Array) -> float:
    return math.sqrt(float((vector * vector).sum()))


def unit(vector: Array) -> Array:
    return vector / (norm(vector) or 1.0)


def check_class(attack: Attack, label: int | None, classes: int) -> None:
    if label is not None and label >= classes:
        raise PhalanxError(
            f"{attack.name} names class {label}, but the data's classes are 0 to {classes - 1}."
        )


def column(view: View, values: Any) -> Array:
    """One number a row, ready to multiply rows on the updates' device."""
    return view._backend.asarray(arrays.to_host(values))[:, None]

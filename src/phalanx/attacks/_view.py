"""What an attack is allowed to see of a round."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from phalanx._compute.sources import Withheld
from phalanx._core import arrays, seeds
from phalanx._core.arrays import Array, Indices
from phalanx._updates.stack import Stack
from phalanx.attacks._probe import Probe
from phalanx.attacks._search import best_scale, norm
from phalanx.errors import PhalanxError
from phalanx.rules import State

if TYPE_CHECKING:
    from phalanx._learning.function import ModelFunction
    from phalanx.attacks._base import Attack

Sight = Literal["own", "honest", "defence"]
NEEDS = {
    "base": "the global model: pass base=... to poison",
    "model": "the model: pass model=, a torch module, to poison",
    "data": "the attackers' own rows: pass data=(inputs, labels) to poison",
    "root_data": "rows like the server's: pass data=(inputs, labels) to poison",
}
"""What an attack may declare, and how a caller meets it. Attackers never see the server's rows,
so "root_data" gives them their own."""
_SIGNED_GRID = [sign * size for size in (0.25, 0.5, 1, 2, 4, 8, 32, 1024) for sign in (1, -1)]


@dataclass(frozen=True, kw_only=True)
class Scene:
    """Everything about a round that some attack may be shown."""

    clean: Stack
    rows: Indices
    """Where the attackers are in `clean`."""
    seed: int
    index: int
    budget: int
    defence: Probe | None = None
    base: Array | None = None
    last_change: Array | None = None
    fresh_model: Callable[[], Array] | None = None
    model: "ModelFunction | None" = None
    data: Callable[..., tuple[Any, Any]] | None = None
    """All the attackers' rows, or those at the places that a function of their count gives."""
    train: Callable[..., Array] | None = None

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
        sent = self.as_sent(vectors)
        return self.clean.replaced(self.rows, sent[0] if arrays.repeats_one_row(sent) else sent)


class View:
    """One round as the attackers see it. Asking for more than the attack declares is an error."""

    own: Stack
    """The attackers' clean updates, one row each."""
    state: State | None
    """What this attack returned as state in the last round it ran."""
    n: int
    """How many clients take part in this round."""
    f: int
    """How many of them attack."""
    rows: Indices
    """The attackers' places among the n."""
    budget: int
    """How many attackers the defence was told to withstand."""
    index: int
    """How many rounds came before this one."""
    base: Array | None
    """The global model as a vector, where it is known."""
    last_change: Array | None
    """The global model less the one before it, where that is known."""
    xp: Any
    """The module for the round's vectors: NumPy, or torch in NumPy's spelling."""

    def __init__(self, scene: Scene, attack: "Attack", own: Stack, state: State | None) -> None:
        self._scene, self._attack = scene, attack
        self.own, self.state, self.xp = own, state, own.xp
        self.n, self.f, self.rows = len(scene.clean), len(scene.rows), scene.rows.copy()
        if attack._ignores_own and self.f < self.n:
            withheld = Withheld(own._source, self._overreach)
            self.own = Stack._over(withheld, own.ids, own._layout)
        self.budget, self.index = scene.budget, scene.index
        self.base, self.last_change = scene.base, scene.last_change

    @cached_property
    def honest(self) -> Stack:
        """The honest clients' updates; the attackers' own if there is no honest client."""
        self._require_sight("honest", "defence")
        others = np.delete(np.arange(self.n), self._scene.rows)
        return self._scene.clean.take(others) if len(others) else self.own

    @property
    def clean(self) -> Stack:
        """All n updates as they would be without an attack."""
        self._require_sight("honest", "defence")
        if self._attack._ignores_own and self.f < self.n:
            raise PhalanxError(self._overreach)
        return self._scene.clean

    @property
    def model(self) -> "ModelFunction":
        """The model as a function of a weight vector, for attacks that need "model"."""
        self._require_need("model")
        assert self._scene.model is not None
        return self._scene.model

    @cached_property
    def data(self) -> tuple[Any, Any]:
        """The inputs and labels of all the attackers, for attacks that need "data" or "model"."""
        return self._rows(lambda count: slice(None))

    def sample(self, most: int) -> tuple[Any, Any]:
        """Up to so many rows of `data`, drawn anew each round, without the cost of the rest."""
        return self._rows(lambda count: self.rng("sample").permutation(count)[:most])

    def _rows(self, places: Callable[[int], Any]) -> tuple[Any, Any]:
        self._require_need("data", "model", "root_data")
        if self._scene.data is None:
            raise PhalanxError(f"{self._attack.name} needs {NEEDS['data']}.")
        return self._scene.data(places)

    def train(
        self,
        data: tuple[Any, Any] | None = None,
        *,
        loss: Callable[[Any, tuple[Any, Any]], Any] | None = None,
        steps: int | None = None,
        rate: float | None = None,
        projection: Callable[[Any], Any] | None = None,
    ) -> Array:
        """The attackers' local training again, for attacks that need "model": one update each.
        What is not given is as it was, so `train()` gives their updates before any `craft`.

        Args:
            data: Inputs and labels that every attacker draws its batches from, uncorrupted.
            loss: A scalar tensor from a weight tensor and a batch, as `model.loss` gives.
            steps: How many steps to take.
            rate: The learning rate.
            projection: Takes an attacker's update so far, a tensor, after each step, and returns
                the update to go on from.
        """
        self._require_need("model")
        if steps is not None and steps < 1:
            raise PhalanxError(f"{self._attack.name} must train for 1 step or more, not {steps}.")
        assert self._scene.train is not None
        options = {"loss": loss, "steps": steps, "rate": rate, "projection": projection}
        return self.asarray(self._scene.train(data=data, **options))

    def fresh_model(self) -> Array | None:
        """The weights of a newly drawn model, in the simulator. They are the same every time."""
        return self._scene.fresh_model and self.asarray(self._scene.fresh_model())

    def asarray(self, value: Array) -> Array:
        """Any array or tensor as the round's vectors are: on their device, and in float64."""
        return self.own.asarray(value)

    def probe(self, vectors: Array) -> Array:
        """What the defence would return if the attackers sent `vectors`.

        It runs on frozen state, with a seed other than the server's.
        """
        return self._defence(self._scene.attacked(vectors)).row.values()[0]

    def selected(self, vectors: Array) -> list[Hashable] | None:
        """The ids that the defence would then select; None unless it is a lone rule that says."""
        return self._defence.selected(self._scene.attacked(vectors))

    def shift(self, vectors: Array) -> float:
        """How far from the honest mean the defence's result would then lie."""
        distance = norm(self.probe(vectors) - self._honest_mean)
        return distance if distance == distance else np.inf

    def furthest(self, origin: Array, direction: Array) -> tuple[float, float]:
        """The signed scale s at which `origin` + s × `direction` has the most `shift`, and that."""
        return best_scale(lambda scale: self.shift(origin + scale * direction), _SIGNED_GRID, 4)

    def rng(self, *keys: object) -> np.random.Generator:
        """A generator that depends on the seed, the round, this attack's name and `keys` alone."""
        return self.lasting_rng(self.index, *keys)

    def lasting_rng(self, *keys: object) -> np.random.Generator:
        """The same, but it does not depend on the round."""
        return seeds.stream(self._scene.seed, "attack", self._attack.name, *keys)

    def draw(self, kind: Literal["random", "standard_normal"]) -> Array:
        """One random row for each attacker, from a stream of its own."""
        ids: Sequence[Hashable] = self.own.ids or range(self.f)
        purpose = self._scene.seed, "attack", self._attack.name, self.index
        keys = [seeds.derive(*purpose, key) for key in ids]
        return self.own._backend.random_rows(kind, keys, self.own.shape[1])

    @cached_property
    def _honest_mean(self) -> Array:
        return self.honest.mean()

    @property
    def _defence(self) -> Probe:
        self._require_sight("defence")
        assert self._scene.defence is not None
        return self._scene.defence

    @property
    def _overreach(self) -> str:
        return f"{self._attack.name} declares ignores_own, but reads the attackers' own updates."

    def _require_sight(self, *sights: Sight) -> None:
        if self._attack.sees not in sights:
            raise PhalanxError(
                f"The attack {self._attack.name} declares sees = {self._attack.sees!r}, but asks "
                f"for more. Declare sees = {sights[0]!r}."
            )

    def _require_need(self, *needs: str) -> None:
        if not any(need in self._attack._needs for need in needs):
            raise PhalanxError(
                f"The attack {self._attack.name} asks for the {needs[0]}, which only one that "
                f"declares it is given: add {needs[0]!r} to the class's needs, as in "
                "needs = {'model', 'data'}."
            )

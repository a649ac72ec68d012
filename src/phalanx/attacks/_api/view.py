"""What an attack is allowed to see of a round."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from phalanx._compute.sources import Withheld
from phalanx._core import seeds
from phalanx._core.arrays import Array, Floats, Indices
from phalanx._updates import stacks
from phalanx._updates.stack import Stack
from phalanx.attacks._api.context import AttackContext
from phalanx.attacks._api.honest_training import HonestTraining
from phalanx.attacks._api.preview import Previews
from phalanx.attacks._api.probe import Probe
from phalanx.attacks._api.search import best_scale, norm
from phalanx.attacks._api.training import Training, TrainRequest
from phalanx.errors import PhalanxError
from phalanx.rules import State
from phalanx.rules._api.model_function import ModelFunction

Sight = Literal["own", "honest", "defence"]
NEEDS = {
    "base": "the global model: pass base=... to poison",
    "graph": "a graph, which only the simulator has: give it --protocol gossip",
    "model": "the model: pass model=, a torch module, to poison",
    "data": "the attackers' own rows: pass data=(inputs, labels) to poison",
    "reports": "a defence whose client stages send reports, such as label_balance, in the "
    "simulator's central protocol",
    "root_data": "rows like the server's: pass data=(inputs, labels) to poison",
}
"""What an attack may declare, and how a caller meets it. Attackers never see the server's rows,
so "root_data" gives them their own."""
_SIGNED_GRID = [sign * size for size in (0.25, 0.5, 1, 2, 4, 8, 32, 1024) for sign in (1, -1)]


class Declaration(NamedTuple):
    """What an attack has declared, and its view therefore shows it."""

    name: str
    sees: Sight
    needs: Collection[str]
    ignores_own: bool


class Progress(Protocol):
    """A chain of attacks in the middle of a round, as a view needs it. `AttackStep` is one."""

    context: AttackContext
    states: State

    @property
    def first(self) -> Stack: ...

    @property
    def target(self) -> Any: ...

    def own(self) -> Stack: ...

    def train(self, request: TrainRequest) -> Array: ...

    def corrupt(self, x: Any, y: Any, row: int, rng: np.random.Generator) -> tuple[Any, Any]: ...

    def magnification(self, asker: str) -> float: ...

    def stamped(self, inputs: Any) -> Any: ...


class View:
    """One round as the attackers see it. Asking for more than the attack declares is an error."""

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
    rate: float
    """The attackers' learning rate."""
    server_rate: float
    """What the server multiplies the aggregate by."""
    xp: Any
    """The module for the round's vectors: NumPy, or torch in NumPy's spelling."""

    def __init__(self, step: Progress, name: str, attack: Declaration) -> None:
        self._step, self._context = step, (context := step.context)
        self._name, self._attack = name, attack
        self.state = step.states.get(name) or None
        self.xp = context.clean.xp
        self.n = len(context.clean)
        self.f = len(context.rows)
        self.rows = context.rows.copy()
        self.budget = context.budget
        self.index = context.index
        self.base = context.base
        self.last_change = context.last_change
        self.rate = context.rate
        self.server_rate = context.server_rate

    @cached_property
    def own(self) -> Stack:
        """The attackers' updates, one row each: as they trained them, or as the attack before this
        one in a chain has left them."""
        if self._attack.ignores_own and self.f < self.n:
            trained = self._step.first
            return stacks.over(
                Withheld(stacks.source_of(trained), self._overreach),
                trained.ids,
                stacks.layout_of(trained),
            )
        return self._step.own()

    @property
    def size(self) -> int:
        """How many numbers an update has."""
        return self._context.clean.shape[1]

    @property
    def magnification(self) -> float:
        """What the other attacks of a chain multiply the updates by."""
        return self._step.magnification(self._name)

    @property
    def target(self) -> Any:
        """The label that the chain's backdoor wants."""
        return self._step.target

    def stamped(self, inputs: Any) -> Any:
        """A copy of a tensor of inputs, with that backdoor's trigger as it stands."""
        return self._step.stamped(inputs.clone())

    def poisoned(self, data: tuple[Any, Any]) -> tuple[Any, Any]:
        """A copy of inputs and labels, as the chain would corrupt a batch of them."""
        return self._step.corrupt(data[0].clone(), data[1].clone(), 0, self.rng("poisoned"))

    @cached_property
    def honest(self) -> Stack:
        """The honest clients' updates; the attackers' own if there is no honest client."""
        self._require_sight("honest", "defence")
        others = np.delete(np.arange(self.n), self._context.rows)
        return self._context.clean.take(others) if len(others) else self.own

    @property
    def clean(self) -> Stack:
        """All n updates as they would be without an attack."""
        self._require_sight("honest", "defence")
        if self._attack.ignores_own and self.f < self.n:
            raise PhalanxError(self._overreach)
        return self._context.clean

    @property
    def own_reports(self) -> dict[str, Floats]:
        """The attackers' reports by name, one entry each, for attacks that need "reports"."""
        return {name: values[self.rows] for name, values in self._reports.items()}

    @property
    def honest_reports(self) -> dict[str, Floats]:
        """The honest clients' reports by name, one entry each, for attacks that need "reports"."""
        self._require_sight("honest", "defence")
        return {name: np.delete(values, self.rows, 0) for name, values in self._reports.items()}

    @cached_property
    def honest_training(self) -> HonestTraining | None:
        """How the honest clients train, for attacks that need "model". Only a simulation knows."""
        self._require_sight("honest", "defence")
        self._require_need("model")
        rehearse = self._context.honest_training
        return None if rehearse is None else rehearse()

    @property
    def model(self) -> ModelFunction:
        """The model as a function of a weight vector, for attacks that need "model"."""
        self._require_need("model")
        assert self._context.model is not None
        return self._context.model

    @cached_property
    def data(self) -> tuple[Any, Any]:
        """The inputs and labels of all the attackers, for attacks that need "data" or "model"."""
        return self._rows(lambda count: slice(None))

    def sample(self, most: int) -> tuple[Any, Any]:
        """Up to so many rows of `data`, drawn anew each round, without the cost of the rest."""
        return self._rows(lambda count: self.rng("sample").permutation(count)[:most])

    def _rows(self, places: Callable[[int], Any]) -> tuple[Any, Any]:
        self._require_need("data", "model", "root_data")
        if self._context.data is None:
            raise PhalanxError(f"{self._attack.name} needs {NEEDS['data']}.")
        return self._context.data(places)

    def train(
        self,
        data: tuple[Any, Any] | None = None,
        *,
        loss: Callable[[Any, tuple[Any, Any]], Any] | None = None,
        steps: int | None = None,
        rate: float | None = None,
        projection: Callable[[Any], Any] | None = None,
        epochs: int | None = None,
        start: Array | None = None,
        attacker: int | None = None,
        training: Training | None = None,
        clean: bool = False,
    ) -> Array:
        """The attackers' local training again, for attacks that need "model": one update each.
        What is not given is as it was, so `train()` gives their updates before any `craft`.

        Args:
            data: Inputs and labels that every attacker draws its batches from, uncorrupted.
            loss: A scalar tensor from a weight tensor and a batch, as `model.loss` gives.
            steps, epochs: How long to train; give one of them.
            rate: The learning rate.
            projection: Takes an attacker's update so far, a tensor, after each step, and returns
                the update to go on from.
            start: Updates to go on from, one for each attacker that trains.
            attacker: Train only this row of `update`. The result then has one row.
            training: A further part, which comes before those of the chain.
            clean: Train as honest clients do: on their data as it is, with their rate and steps,
                and without the chain's parts.
        """
        self._require_need("model")
        if (length := steps if epochs is None else epochs) is not None and length < 1:
            raise PhalanxError(f"{self._attack.name} must train for 1 step or more, not {length}.")
        if steps is not None and epochs is not None:
            raise PhalanxError(f"{self._attack.name} must give steps or epochs, not both.")
        if attacker not in (None, *range(self.f)):
            raise PhalanxError(f"{self._attack.name} trains attacker {attacker} of {self.f}.")
        parts = [training, projection and Training(projection=lambda update, _: projection(update))]
        request = TrainRequest(
            attackers=range(self.f) if attacker is None else [attacker],
            data=data,
            loss=loss,
            steps=steps,
            epochs=epochs,
            rate=rate,
            start=start,
            clean=clean,
            parts=[part for part in parts if part is not None],
        )
        return self.asarray(self._step.train(request))

    def fresh_model(self) -> Array | None:
        """The weights of a newly drawn model, in the simulator. They are the same every time."""
        return self._context.fresh_model and self.asarray(self._context.fresh_model())

    def asarray(self, value: Array) -> Array:
        """Any array or tensor as the round's vectors are: on their device, and in float64."""
        return self._context.clean.asarray(value)

    def probe(self, vectors: Array) -> Array:
        """What the defence would return if the attackers sent `vectors`.

        It runs on frozen state, with a seed other than the server's.
        """
        return self._defence.result(self._context.attacked(vectors))

    def selected(self, vectors: Array) -> list[Hashable] | None:
        """The ids that the defence would then select; None unless it is a lone rule that says."""
        return self._defence.selected(self._context.attacked(vectors))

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
        """A generator like `rng`'s, which is the same in every round."""
        return seeds.stream(self._context.seed, "attack", self._attack.name, *keys)

    def draw(self, kind: Literal["random", "standard_normal"]) -> Array:
        """One random row for each attacker, from a stream of its own."""
        ids: Sequence[Hashable] = self._step.first.ids or range(self.f)
        purpose = self._context.seed, "attack", self._attack.name, self.index
        keys = [seeds.derive(*purpose, key) for key in ids]
        return stacks.backend_of(self._context.clean).random_rows(kind, keys, self.size)

    def _previews(self, mean: Array, reach: Array, heading: Array | None) -> Previews | None:
        """Cheap stand-ins for `probe`, which `Steering` searches on."""
        self._require_sight("defence")
        return Previews.where_they_pay(self._context, mean, reach, heading)

    @cached_property
    def _honest_mean(self) -> Array:
        return self.honest.mean()

    @property
    def _reports(self) -> Mapping[str, Floats]:
        self._require_need("reports")
        return self._context.reports or {}

    @property
    def _defence(self) -> Probe:
        self._require_sight("defence")
        assert self._context.defence is not None
        return self._context.defence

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
        if not any(need in self._attack.needs for need in needs):
            raise PhalanxError(
                f"The attack {self._attack.name} asks for the {needs[0]}, which only one that "
                f"declares it is given: add {needs[0]!r} to the class's needs, as in "
                "needs = {'model', 'data'}."
            )

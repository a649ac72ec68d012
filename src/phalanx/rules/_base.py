"""What rules and stages are made of."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from phalanx._compute import passes
from phalanx._compute.sources import Dense, Source
from phalanx._core import seeds
from phalanx._core.arrays import Array, Floats, Indices
from phalanx._core.component import Component
from phalanx._updates.stack import Stack
from phalanx.errors import PhalanxError

MAX_CUBIC = 2_000
State = dict[str, Any]
"""Nested dicts, with string keys, of arrays and numbers."""


@dataclass(frozen=True, kw_only=True)
class Round:
    """What a rule or stage knows of the round, besides the stack."""

    f: int
    """The budget, less the clients already rejected."""
    index: int = 0
    """How many rounds this state has seen."""
    _seed: int = 0
    _name: str = ""
    _base: Source | None = None
    _reference: Source | None = None
    _weights: Mapping[Hashable, float] | None = None
    _explain: bool = False
    _size: int = 0

    @property
    def base(self) -> Array | None:
        """The global model as a vector, if the caller gave it."""
        return None if self._base is None else passes.collect(self._base)[0]

    @property
    def reference(self) -> Array | None:
        """The server's own update as a vector, if the caller gave it."""
        return None if self._reference is None else passes.collect(self._reference)[0]

    def rng(self, *keys: object) -> np.random.Generator:
        """A generator that depends on the seed, the round, this stage and `keys` alone."""
        return np.random.Generator(np.random.PCG64(self._key(*keys)))

    def _for(self, name: str, size: int) -> "Round":
        """`dataclasses.replace`, which would cost a small call a tenth of its time."""
        other = object.__new__(Round)
        other.__dict__.update(self.__dict__, _name=name, _size=size)
        return other

    def _key(self, *keys: object) -> int:
        return seeds.derive(self._seed, self._name, self.index, *keys)


@dataclass(frozen=True)
class Selection:
    """A result that is a weighted sum of rows, over `divisor`.

    For an average, use `Selection.mean`. It streams, and it explains itself: a client's share
    follows from its weight.
    """

    weights: Floats
    divisor: float = 1.0
    measurements: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def mean(cls, weights: ArrayLike, **measurements: Any) -> "Selection":
        """The weighted mean, or the mean of the rows in a mask; zero if all weights are."""
        values = np.asarray(weights, np.float64)
        return cls(values, float(values.sum()) or 1.0, measurements)

    @classmethod
    def lowest(cls, scores: ArrayLike, keep: int) -> "Selection":
        """The mean of the `keep` rows of lowest score. Ties go to the lowest id."""
        values = np.asarray(scores, np.float64)
        chosen = np.zeros(len(values))
        chosen[lowest(values, keep)] = 1.0
        return cls(chosen, float(np.count_nonzero(chosen)) or 1.0, {"scores": values})


def lowest(scores: Floats, keep: int) -> Indices:
    return scores.argsort(kind="stable")[..., :keep]


@dataclass(frozen=True)
class Step:
    """What one rule or stage gives in one round."""

    value: Any
    """From a rule, a vector or a `Selection`; from a stage, a stack or an array of rows."""
    state: State | None = None
    measurements: Mapping[str, Any] = field(default_factory=dict)


class Link(Component):
    """What rules and stages have in common. Class attributes declare their needs."""

    _family = "rule"
    needs_f: ClassVar[bool] = True
    """Whether the formula holds f, so that a call without it is an error."""
    needs_ids: ClassVar[bool] = False
    """Whether each row must be one client, with the same id in every round."""
    requirement: ClassVar[str] = "n > 2f"
    """`accepts`, in words."""
    _streams: ClassVar[bool] = False
    _remembers_vectors: ClassVar[bool] = False

    def accepts(self, n: int, f: int) -> bool:
        """Whether this can run on n rows with a budget of f."""
        return n > 2 * f

    @property
    def needs_reference(self) -> bool:
        """Whether the caller must give the server's own update."""
        return False

    def _requirement(self) -> str:
        return self.requirement

    def _refuse_size(self, n: int, f: int) -> None:
        """Raise if the work would take too long."""

    def _memory(self, n: int, d: int) -> int:
        """About how many bytes this holds at once, besides a few blocks."""
        return 0 if self._streams else 8 * (n + 1) * d


class Rule(Link):
    """A defence: it reduces a stack to one vector.

    Override one of `select` (weights for the rows), `reduce` (any vector) and `step` (the same,
    with state and the round). Rows arrive finite and sorted by client id.
    """

    promise: ClassVar[Literal["proven bound", "bounded shift", "heuristic", "none"]] = "heuristic"
    _takes_weights: ClassVar[bool] = False
    _saturates: ClassVar[bool] = True

    def select(self, stack: Stack, f: int) -> Selection:
        raise PhalanxError(f"The rule {self.name} must define select, reduce or step.")

    def reduce(self, stack: Stack, f: int) -> Array:
        selection: object = self.select(stack, f)
        if not isinstance(selection, Selection):
            raise PhalanxError(
                f"{self.name}.select must return a Selection, such as Selection.mean(mask), not "
                f"{type(selection).__name__}."
            )
        return selection

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        """`state` is what the last round's step returned, or None. Leave it unchanged."""
        return Step(self.reduce(stack, round.f))

    def kappa(self, n: int, f: int) -> float | None:
        """The proven κ, if there is one: for every set H of n - f rows,
        ‖result - mean(H)‖² ≤ κ × the mean over H of ‖row - mean(H)‖²."""
        return None


class Stage(Link):
    """A step before a rule: it turns a stack into another. Override `transform` or `step`."""

    keeps_clients: ClassVar[bool] = True
    """Whether each new row still stands for one client, so that ids and weights carry over."""

    def transform(self, stack: Stack, f: int) -> Stack | Array:
        raise PhalanxError(f"The stage {self.name} must define transform or step.")

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        return Step(self.transform(stack, round.f))

    def finish(self, result: Array, state: State | None, round: Round) -> Step:
        """Override to see or change the result on its way back. `state` is what `step` returned."""
        return Step(result, state)

    def outputs(self, n: int) -> int:
        """How many rows come out of n."""
        return n

    def _finish(self, row: Stack, state: State | None, round: Round) -> Step:
        """`finish` on a stack of one row, which is read only if `finish` is overridden."""
        if type(self).finish is Stage.finish:
            return Step(row)
        step = self.finish(row.values()[0], state, round)
        source = checked_vector(self, row, step.value, round._size)
        return Step(row._derive(source, None, lambda s: s), step.state, step.measurements)

    def _forward(self, round: Round) -> Round:
        """The round as the next link sees it."""
        return round

    def _kappa(self, n: int, f: int, inner: float) -> float | None:
        return None


class Unconditional(Link):
    """For links that run on any n and f."""

    needs_f = False
    requirement = "any n and f"

    def accepts(self, n: int, f: int) -> bool:
        return True


def checked_vector(link: Link, stack: Stack, value: Any, size: int) -> Dense:
    try:
        vector = stack._backend.asarray(value)
    except (TypeError, ValueError):
        vector = np.empty(0)
    if tuple(vector.shape) != (size,):
        got = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise PhalanxError(f"{link.name} must return a vector of {size} numbers, not {got}.")
    return Dense(vector[None], stack._backend)


def reference_of(link: Link, round: Round, otherwise: str = "") -> Source:
    if round._reference is None:
        raise PhalanxError(
            f"{link.name} needs the server's own trusted update: pass reference=... to aggregate, "
            f"or --reference FILE to the command{otherwise}."
        )
    return round._reference


def odds(n: int, f: int) -> float:
    """f / (n - 2f), the ratio that the proven bounds are written in."""
    return f / (n - 2 * f) if n > 2 * f else math.inf


def check_cubic(name: str, n: int) -> None:
    if n > MAX_CUBIC:
        raise PhalanxError(
            f"The work of {name} grows with n³ or faster, and n = {n:,} passes the limit of "
            f"{MAX_CUBIC:,}. Put bucketing first, or use multi_krum or trimmed_mean."
        )


def middle(values: Floats) -> float:
    """The median, without NumPy's overhead on a short array."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] / 2 + ordered[len(values) // 2] / 2)


def client_keys(stack: Stack) -> list[str]:
    """Each row's client id as a key of the state."""
    return [repr(key.item() if isinstance(key, np.generic) else key) for key in stack.ids or ()]

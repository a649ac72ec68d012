"""Chains: stages, then one rule."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phalanx._compute import passes
from phalanx._compute.sources import Dense
from phalanx._core import arrays
from phalanx._core.arrays import Array, Floats
from phalanx._core.component import is_builtin, resolve_all
from phalanx._updates.stack import Stack
from phalanx.errors import PhalanxError
from phalanx.rules._base import Link, Round, Rule, Selection, Stage, State, Step, checked_vector


@dataclass(frozen=True)
class Chain:
    """Stages followed by a rule. Make one with `chain`."""

    stages: tuple[Stage, ...]
    rule: Rule

    def __str__(self) -> str:
        return "+".join(map(str, self._links))

    def kappa(self, n: int, f: int) -> float | None:
        """The proven κ of the whole chain, if there is one."""
        sizes = self._sizes(n)
        bound = self.rule.kappa(sizes[-1], f)
        for stage, size in reversed(list(zip(self.stages, sizes, strict=False))):
            bound = None if bound is None else stage._kappa(size, f, bound)
        return bound

    @functools.cached_property
    def _links(self) -> tuple[Link, ...]:
        return (*self.stages, self.rule)

    @functools.cached_property
    def _names(self) -> list[str]:
        return unique_names([link.name for link in self._links])

    @functools.cached_property
    def _needs_f(self) -> bool:
        return any(link.needs_f for link in self._links)

    @property
    def _needs_reference(self) -> bool:
        return any(link.needs_reference for link in self._links)

    @functools.cached_property
    def _tracking(self) -> list[str]:
        return [link.name for link in self._links if link.needs_ids]

    @functools.cached_property
    def _fits(self) -> set[tuple[int, int | None]]:
        """The n and f that have passed `_check`."""
        return set()

    @functools.cached_property
    def _takes_weights(self) -> bool:
        return self.rule._takes_weights and all(stage.keeps_clients for stage in self.stages)

    def _sizes(self, n: int) -> list[int]:
        sizes = [n]
        for stage in self.stages:
            sizes.append(stage.outputs(sizes[-1]))
        return sizes

    def _unmet(self, n: int, f: int) -> tuple[Link, int] | None:
        """The first link that cannot run, and the number of rows it would get."""
        for link, size in zip(self._links, self._sizes(n), strict=True):
            if not link.accepts(size, f):
                return link, size
        return None

    def _largest_f(self, n: int, limit: int) -> int | None:
        return next((f for f in range(min(limit, n), -1, -1) if not self._unmet(n, f)), None)

    def _check(self, n: int, f: int | None) -> None:
        """Raise, saying what would work, unless the chain can run on n rows with this f."""
        if (key := (n, f)) in self._fits:
            return
        if f is None and self._needs_f:
            needy = next(link for link in self._links if link.needs_f)
            most = self._largest_f(n, n)
            raise PhalanxError(
                f"{needy.name} needs f, the number of bad clients to withstand. "
                + (f"With n = {n}, pass f from 0 to {most}." if most is not None else "Pass f=...")
            )
        f = f or 0
        if unmet := self._unmet(n, f):
            link, size = unmet
            mends = []
            if (most := self._largest_f(n, f)) is not None:
                mends.append(f"f ≤ {most}")
            larger = range(n + 1, n + 100 * min(f, 1000) + 1000)
            if least := next((m for m in larger if not self._unmet(m, f)), None):
                mends.append(f"at least {least} clients")
            got = f"n = {n}" if size == n else f"n = {size} (from {n} clients)"
            raise PhalanxError(
                f"{link.name} needs {link._requirement()}, but gets {got} and f = {f}."
                + (f" Use {' or '.join(mends)}." if mends else "")
            )
        for link, size in zip(self._links, self._sizes(n), strict=True):
            link._refuse_size(size, f)
        self._fits.add(key)

    def _run(self, stack: Stack, states: State, round: Round) -> Step:
        """The result as a stack of one row, with state and measurements under each link's name."""
        new_states: State = {}
        measurements: dict[str, Any] = {}

        def record(name: str, step: Step) -> Any:
            if not isinstance(step, Step):
                raise PhalanxError(f"{name} must return a Step, not {type(step).__name__}.")
            if step.state is not None:
                new_states[name] = step.state
            found = step.value.measurements if isinstance(step.value, Selection) else {}
            for key, value in {**found, **step.measurements}.items():
                measurements[f"{name}/{key}"] = value
            return step.value

        rounds = []
        for k, (name, stage) in enumerate(zip(self._names, self.stages, strict=False)):
            round = round._for(name, stack.shape[1])
            rounds.append((name, stage, round))
            before, stack = (
                stack,
                _as_stack(stage, stack, record(name, stage.step(stack, states.get(name), round))),
            )
            round = stage._forward(round)
            if len(stack) != stage.outputs(len(before)):
                round = replace(
                    round, f=Chain(self.stages[k + 1 :], self.rule)._fitted(len(stack), round.f)
                )
        name = self._names[-1]
        step = self.rule.step(stack, states.get(name), round._for(name, stack.shape[1]))
        row = _as_row(self.rule, stack, record(name, step))
        for name, stage, round in reversed(rounds):
            row = record(name, stage._finish(row, new_states.get(name), round))
        return Step(row, new_states, measurements)

    def _fitted(self, n: int, f: int) -> int:
        """The budget after a stage has dropped rows: f, or the most that n rows allow."""
        most = self._largest_f(n, f)
        if most is None:
            self._check(n, 0)
        return most or 0


def chain(*links: Any) -> Chain:
    """Join stages and a final rule, given as specs or objects.

    >>> str(chain("nnm", phalanx.rules.TrimmedMean()))
    'nnm+trimmed_mean'
    """
    parts: list[Link] = []
    for given in links:
        if isinstance(given, Chain):
            parts += given._links
        elif isinstance(given, list | tuple):
            parts += chain(*given)._links
        else:
            parts += resolve_all(Link, given)
    if not parts or not isinstance(parts[-1], Rule):
        spec = "+".join([*map(str, parts), "median"])
        raise PhalanxError(f"A chain must end in a rule, as {spec!r} does.")
    stages: list[Stage] = []
    for link in parts:
        merging = [stage for stage in stages if not stage.keeps_clients]
        if link.needs_ids and merging:
            raise PhalanxError(
                f"{link.name} needs one row for each client, with stable ids, so it cannot come "
                f"after {merging[0].name}."
            )
        if link._remembers_vectors and any(stage.name == "hadamard" for stage in stages):
            raise PhalanxError(
                f"{link.name} remembers vectors across rounds, so it cannot come after hadamard, "
                "whose rotation is new each round."
            )
        if isinstance(link, Stage):
            stages.append(link)
    if len(stages) < len(parts) - 1:
        early = next(link for link in parts if not isinstance(link, Stage))
        raise PhalanxError(f"{early.name} is a rule, so it can only come last in a chain.")
    return Chain(tuple(stages), parts[-1])


_builtin_chains: dict[str, Chain] = {}


def as_chain(given: Any) -> Chain:
    """`chain`, remembering specs whose meaning cannot change."""
    if isinstance(given, Chain):
        return given
    if isinstance(given, str) and given in _builtin_chains:
        return _builtin_chains[given]
    made = chain(given)
    fixed = all(is_builtin(type(link)) for link in made._links)
    if isinstance(given, str) and fixed and len(_builtin_chains) < 1024:
        _builtin_chains[given] = made
    return made


def unique_names(names: Sequence[str]) -> list[str]:
    """clip, clip becomes clip, clip_2."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return unique


def shares(row: Stack, origin: Stack) -> Floats:
    """Each of `origin`'s rows' share of a result; equal shares if it used none of them."""
    found = np.ones(1)
    while row is not origin:
        assert row._parent is not None
        row, trace = row._parent
        found = trace(found)
        found = found / (found.max() or 1.0)
    return found / found.sum() if found.any() else np.full(len(origin), 1 / len(origin))


def _descends(stack: Stack, origin: Stack) -> bool:
    while stack is not origin and stack._parent is not None:
        stack = stack._parent[0]
    return stack is origin


def _as_stack(stage: Stage, before: Stack, value: Any) -> Stack:
    if isinstance(value, Stack) and _descends(value, before):
        if stage.keeps_clients and value.ids is None and len(value) == len(before):
            value.ids = before.ids
        return value
    rows = before._backend.asarray(value.values() if isinstance(value, Stack) else value)
    if len(rows.shape) != 2 or not len(rows) or not arrays.all_finite(rows):
        raise PhalanxError(f"The stage {stage.name} must return finite rows, as an m × d array.")
    source = Dense(rows, before._backend)
    if len(rows) == len(before):
        return before._derive(source, before.ids if stage.keeps_clients else None, lambda s: s)
    if stage.keeps_clients:
        raise PhalanxError(
            f"The stage {stage.name} made {len(rows)} rows of {len(before)}. To drop clients, "
            "return stack.take(...); to merge them, set keeps_clients = False."
        )

    def trace(new: Floats) -> Floats:
        return sum(
            (s * _resemblance(before, r) for s, r in zip(new, rows, strict=True)),
            np.zeros(len(before)),
        )

    return before._derive(source, None, trace)


def _as_row(rule: Rule, stack: Stack, value: Any) -> Stack:
    if isinstance(value, Selection):
        return stack._combined(value.weights, value.divisor)
    if isinstance(value, Stack) and len(value) == 1 and _descends(value, stack):
        return value
    source = checked_vector(rule, stack, value, stack.shape[1])
    return stack._derive(source, None, lambda _: _resemblance(stack, source.array[0]))


def _resemblance(stack: Stack, vector: Array) -> Floats:
    """Shares of a vector of unknown making: each coordinate credits the rows nearest to it."""
    source, xp = stack._source, stack._backend.xp

    def credit(values: Array, lo: int, hi: int) -> Array:
        gaps = abs(values - vector[lo:hi])
        nearest = arrays.cast(gaps == xp.amin(gaps, 0), source.backend.wide)
        return (nearest / nearest.sum(0).clip(min=1)).sum(1)

    return passes.tally(source, credit, (len(stack),))

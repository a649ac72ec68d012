"""An attack on any defence, seen as a black box."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from pydantic import (
    Field,
    PositiveInt,
)

from phalanx.attacks import Attack, Step, View, best_scale, norm, unit
from phalanx.rules import Array, Floats

Aim = Literal["drift", "undo", "random", "own", "principal", "shift"]

_GRID = [sign * size for size in (0.5, 1, 2, 8, 1024) for sign in (1, -1)]
_SPLITS: dict[str, Callable[[int], Floats]] = {
    "together": np.ones,
    "ladder": lambda f: np.linspace(1, 2, f),
    "halves": lambda f: np.where(np.arange(f) < f // 2, 0.5, 1.0),
    "opposed": lambda f: np.where(np.arange(f) < max(1, f // 3), -1.0, 1.0),
    "decoy": lambda f: np.where(np.arange(f) < max(1, f // 3), 1024.0, 1.0),
}
"""What multiplies the scale for each of f attackers."""


class Move(NamedTuple):
    harm: float
    direction: str
    scale: float
    split: str


class Adaptive(Attack, name="adaptive"):
    """Probe the defence for the updates that do most harm. Measures `direction`, `scale`, `split`
    and `shift`.

    The attackers send the honest mean plus a multiple of one direction: that mean, the honest
    deviation, the mean's sign, the top principal component, an honest outlier, or a course held
    across rounds. Every `every` rounds the search covers all directions, signed scales, and
    splits of the attackers into groups; between, it adjusts the scale.

    Shifts that point anywhere cancel over rounds, so harm is the shift along the held course.
    `aim` sets that course: "undo" opposes the honest clients' progress, "drift" follows the shifts
    won so far, "random" keeps random signs, "principal" keeps to the top component, and "own"
    follows the attackers' own updates, as in `label_flip+adaptive(aim='own')`. "shift" holds no
    course, and takes the longest shift in each round. `memory` multiplies the course each round.
    """

    aim: Aim = "undo"
    memory: float = Field(default=1.0, ge=0, le=1)
    every: PositiveInt = 10

    sees = "defence"

    def craft(self, view: View) -> Step:
        state = view.state or {}
        past = view.asarray(state["course"]) if state else 0 * view.honest.mean()
        search = _Search(view, self.aim, self.memory * past)
        rounds = int(state.get("rounds", 0))
        if rounds % self.every:
            move = search.adjust(state["direction"], float(state["scale"]), state["split"])
        else:
            move = search.explore()
        vectors = search.vectors(*move[1:])
        shift = view.xp.nan_to_num(view.probe(vectors) - search.mean, posinf=0.0, neginf=0.0)
        course = self.memory * past + shift if self.aim in ("drift", "shift") else search.course
        found = {"direction": move.direction, "scale": float(move.scale), "split": move.split}
        return Step(
            vectors,
            {"rounds": rounds + 1, "course": course, **found},
            {"shift": norm(shift), **found},
        )


class _Search:
    """One round's search. Scales are in units of the honest updates' spread."""

    def __init__(self, view: View, aim: Aim, past: Array) -> None:
        self.view, self.aim = view, aim
        self.mean, self.deviation = view.honest.moments()
        self.spread = norm(self.deviation) or norm(self.mean) or 1.0
        self.course = self._course(past)
        self.heading = None if aim == "shift" or not norm(self.course) else unit(self.course)
        sign = view.xp.sign
        self.makers: dict[str, Callable[[], Array]] = {
            "course": lambda: self.course,
            "course_deviation": lambda: sign(self.course) * self.deviation,
            "course_sign": lambda: sign(self.course),
            "mean": lambda: self.mean,
            "deviation": lambda: self.deviation,
            "sign": lambda: sign(self.mean),
            "principal": lambda: self.principal,
            "outlier": lambda: (
                view.honest[int(view.honest.distances(self.mean).argmax())] - self.mean
            ),
        }
        self.directions: dict[str, Array] = {}

    @cached_property
    def principal(self) -> Array:
        return self.view.honest.principal_direction()

    def _course(self, past: Array) -> Array:
        view = self.view
        if self.aim == "undo":
            return past - self.mean
        if self.aim == "own":
            return past + view.own.mean() - self.mean
        if self.aim == "principal":
            return past + self.principal * (-1 if float(past @ self.principal) < 0 else 1)
        if self.aim == "random":
            signs = 1.0 - 2.0 * view.lasting_rng().integers(2, size=len(past))
            return view.asarray(signs) * self.deviation
        return past

    def vectors(self, direction: str, scale: float, split: str) -> Array:
        if direction not in self.directions:
            self.directions[direction] = self.spread * unit(self.makers[direction]())
        scales = scale
        if split != "together":
            scales = self.view.asarray(scale * _SPLITS[split](self.view.f))[:, None]
        return self.mean + scales * self.directions[direction]

    def best(self, direction: str, split: str, grid: list[float], refinements: int) -> Move:
        def harm(scale: float) -> float:
            shift = self.view.probe(self.vectors(direction, scale, split)) - self.mean
            found = norm(shift) if self.heading is None else float(shift @ self.heading)
            return found if abs(found) < np.inf else np.inf

        scale, most = best_scale(harm, grid, refinements)
        return Move(most, direction, scale, split)

    def adjust(self, direction: str, scale: float, split: str) -> Move:
        """Some directions have no sign of their own, and the honest spread changes."""
        near = [scale, -scale, scale / 2, max(-1024.0, min(2 * scale, 1024.0))]
        return self.best(direction, split, near, 3)

    def explore(self) -> Move:
        moves = [self.best(direction, "together", _GRID, 2) for direction in self.makers]
        lead = max(moves, key=lambda move: move.harm)
        grid = [size for size in _GRID if size * lead.scale > 0]
        splits = list(_SPLITS)[1:] if self.view.f > 1 else []
        moves = [lead, *(self.best(lead.direction, split, grid, 2) for split in splits)]
        return self.adjust(*max(moves, key=lambda move: move.harm)[1:])

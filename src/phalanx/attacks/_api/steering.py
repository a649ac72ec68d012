"""The search for the updates that move a defence furthest along a course."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from phalanx._compute.sketch import NotSketchedError
from phalanx._core.arrays import Array, Floats
from phalanx.attacks._api.search import beats, best_scale, norm, unit
from phalanx.attacks._api.view import View

_GRID = [sign * size for size in (0.5, 1, 2, 8, 1024) for sign in (1, -1)]
_SPLITS: dict[str, Callable[[int], Floats]] = {
    "together": np.ones,
    "ladder": lambda f: np.linspace(1, 2, f),
    "halves": lambda f: np.where(np.arange(f) < f // 2, 0.5, 1.0),
    "opposed": lambda f: np.where(np.arange(f) < max(1, f // 3), -1.0, 1.0),
    "decoy": lambda f: np.where(np.arange(f) < max(1, f // 3), 1024.0, 1.0),
}
"""What multiplies the scale for each of f attackers."""
_PREVIEW_ERROR = 0.05
"""How far a preview's harm may lie from the probe's, as a share of the length of the shift."""


class Move(NamedTuple):
    """The attackers send the honest mean plus `scale` honest spreads in a direction."""

    direction: str
    scale: float
    split: str
    """How they divide into groups that go different lengths."""


class Steering:
    """One round's search against the defence as a black box, for attacks that see it.

    Harm is the result's shift from the honest mean along `course`, or its length if the course is
    0 or `aimless`. The directions tried are the course, its signs, its signs times the honest
    deviation, and `others`, which are made only when they are needed.

    Long updates are searched on previews, which cost a small part of a probe. The move that is
    found is then probed, and if the two disagree, the search is made again on probes alone.
    """

    def __init__(
        self,
        view: View,
        course: Array,
        others: Mapping[str, Callable[[], Array]] | None = None,
        *,
        aimless: bool = False,
    ) -> None:
        self._view = view
        self._mean, deviation = view.honest.moments()
        self._spread = norm(deviation) or norm(self._mean) or 1.0
        self._heading = None if aimless or not norm(course) else unit(course)
        self._makers: dict[str, Callable[[], Array]] = {
            "course": lambda: course,
            "course_deviation": lambda: view.xp.sign(course) * deviation,
            "course_sign": lambda: view.xp.sign(course),
            **(others or {}),
        }
        self._directions: dict[str, Array] = {}
        # A rank statistic gives way by some honest deviations or, if outvoted, as it is pushed.
        reach = deviation + abs(self._direction("course"))
        self._previews = view._previews(self._mean, reach, self._heading)
        self._harms: dict[Move, float] = {}
        self._most: tuple[float, Move, Array] | None = None
        """The most harmful move that has been probed, whose shift will be asked for."""

    def vectors(self, move: Move) -> Array:
        """What the attackers send."""
        direction, scales, split = move
        if split != "together":
            scales = self._view.asarray(scales * _SPLITS[split](self._view.f))[:, None]
        return self._mean + scales * self._direction(direction)

    def shift(self, move: Move) -> Array:
        """The defence's result less the honest mean; 0 where that is not finite."""
        shift = self._most[2] if self._most and self._most[1] == move else self._probed(move)[1]
        return self._view.xp.nan_to_num(shift, posinf=0.0, neginf=0.0)

    def adjust(self, move: Move) -> Move:
        """The best of the scales near an earlier move's, of either sign: about 10 trials."""
        return self._confirmed(lambda: self._adjusted(move))

    def explore(self) -> Move:
        """The best of all directions, scales and splits: about 14 trials a direction, and 50."""
        return self._confirmed(self._explored)

    def _confirmed(self, search: Callable[[], Move]) -> Move:
        """Search on previews, and probe the move that they find.

        If the defence cannot be previewed, or the probe shows other harm, search again on probes.
        """
        if self._previews is not None:
            with contextlib.suppress(NotSketchedError):
                move = search()
                harm, shift = self._probed(move)
                if abs(harm - self._harms[move]) <= _PREVIEW_ERROR * norm(shift):
                    return move
            self._previews = None
            self._harms.clear()
        return search()

    def _adjusted(self, move: Move) -> Move:
        direction, scale, split = move
        near = [scale, -scale, scale / 2, max(-1024.0, min(2 * scale, 1024.0))]
        return self._best(direction, split, near, 3)[1]

    def _explored(self) -> Move:
        moves = [self._best(direction, "together", _GRID, 2) for direction in self._makers]
        harm, lead = max(moves, key=lambda scored: scored[0])
        grid = [size for size in _GRID if size * lead.scale > 0]
        splits = list(_SPLITS)[1:] if self._view.f > 1 else []
        moves = [(harm, lead), *(self._best(lead.direction, split, grid, 2) for split in splits)]
        return self._adjusted(max(moves, key=lambda scored: scored[0])[1])

    def _direction(self, name: str) -> Array:
        """That direction, as long as the honest spread."""
        if name not in self._directions:
            self._directions[name] = self._spread * unit(self._makers[name]())
        return self._directions[name]

    def _probed(self, move: Move) -> tuple[float, Array]:
        """The move's harm and shift, from the defence itself."""
        shift = self._view.probe(self.vectors(move)) - self._mean
        harm = _bounded(norm(shift) if self._heading is None else float(shift @ self._heading))
        if self._most is None or beats(harm, self._most[0]):
            self._most = harm, move, shift
        return harm, shift

    def _harm(self, move: Move) -> float:
        """The searches come back to some moves, and each is tried only once."""
        if move not in self._harms:
            name, scale, split = move
            if self._previews is None:
                self._harms[move] = self._probed(move)[0]
            else:
                scales = scale * _SPLITS[split](self._view.f)
                self._harms[move] = _bounded(
                    self._previews.harm(name, self._direction(name), scales)
                )
        return self._harms[move]

    def _best(
        self, direction: str, split: str, grid: list[float], steps: int
    ) -> tuple[float, Move]:
        def harm(scale: float) -> float:
            return self._harm(Move(direction, scale, split))

        scale, most = best_scale(harm, grid, steps)
        return most, Move(direction, float(scale), split)


def _bounded(harm: float) -> float:
    """A result that is not finite is the greatest harm."""
    return harm if abs(harm) < np.inf else np.inf

"""What a probe of the defence would show, worked out from a sketch of the updates.

While attackers try the scales of one direction, every row is a sum of the same few vectors. Short
rows with the lengths and angles of those (an image) give a defence's decisions by distance, and any
weighted mean that it returns, to rounding. A rank statistic is estimated on a sample of columns.
"""

import functools
import math
from typing import Any

import numpy as np

from phalanx._compute import passes, sources
from phalanx._compute.sketch import NotSketchedError, Sketched, image_of, sample_columns
from phalanx._compute.sources import Dense, Source
from phalanx._core.arrays import Floats, Indices
from phalanx._updates import stacks
from phalanx.attacks._api.context import AttackContext
from phalanx.attacks._api.probe import DefenceProbe

SAMPLE = 2048
"""How many columns a rank statistic is estimated on."""
FEWEST_COLUMNS = 4 * SAMPLE
"""With fewer, a probe costs little more than its preview."""


class Previews:
    """One round's previews, of attackers who send the honest `mean` plus multiples of a direction.

    Harm is the result's shift from that mean along `heading`, a unit vector, or without one the
    shift's length. `reach` is about how far the attackers can move each column.
    """

    def __init__(
        self, context: AttackContext, mean: Floats, reach: Floats, heading: Floats | None
    ) -> None:
        self._context = context
        self._clean = stacks.source_of(context.clean)
        self._honest = np.delete(np.arange(self._clean.n), context.rows)
        self._mean = mean
        self._reach = reach
        self._heading = heading
        self._sketches: dict[tuple[str, sources.View], Floats] = {}
        self._polynomials: dict[str, tuple[Any, Any, Any]] = {}
        """For each direction, an attacker's squared norm as a quadratic in its scale."""

    @classmethod
    def where_they_pay(
        cls, context: AttackContext, mean: Floats, reach: Floats, heading: Floats | None
    ) -> "Previews | None":
        """The previews, for long updates on the host that go straight to a defence; else None."""
        clean = stacks.source_of(context.clean)
        is_long = clean.d >= FEWEST_COLUMNS and len(context.rows) < clean.n
        is_direct = isinstance(context.defence, DefenceProbe) and clean.backend.device is None
        return cls(context, mean, reach, heading) if is_long and is_direct else None

    def harm(self, name: str, direction: Floats, scales: Floats) -> float:
        """The harm of these scales, one for each attacker, of the direction that has this name.

        Raises:
            NotSketchedError: If the defence reads what no sketch has, such as its last result.
        """
        context = self._context
        assert isinstance(context.defence, DefenceProbe)

        def rows(view: sources.View) -> Floats:
            *_, mean, step, _ = sketch = self._sketch(name, direction, view)
            short = np.empty((self._clean.n, len(mean)), sketch.dtype)
            short[self._honest] = sketch[:-3]
            short[context.rows] = mean + scales[:, None] * step
            return short

        stack = stacks.derived(context.clean, Sketched(self._clean, rows), context.clean.ids)
        with np.errstate(all="ignore"):
            stacks.note_squares(stack, self._squares(name, direction, scales))
            return self._measured(stacks.source_of(context.defence(stack).row), name, direction)

    def _squares(self, name: str, direction: Floats, scales: Floats) -> Floats:
        """Every row's squared norm. A rank statistic asks for no more, and so needs no image."""
        if name not in self._polynomials:
            mean = self._mean
            self._polynomials[name] = direction @ direction, 2 * (mean @ direction), mean @ mean
        a, b, c = self._polynomials[name]
        squares = np.empty(self._clean.n)
        squares[self._honest] = self._honest_squares
        squares[self._context.rows] = np.maximum((a * scales + b) * scales + c, 0)
        return squares

    def _measured(self, result: Source, name: str, direction: Floats) -> float:
        """The harm of a result: exact if it has an image, and otherwise from the sample."""
        view: sources.View = "image" if result.through("image") else "sample"
        if (short := result.through(view)) is None:
            raise NotSketchedError
        mean, _, heading = self._sketch(name, direction, view)[-3:]
        shift = passes.collect(short)[0] - mean
        weighted = shift if view == "image" else shift * self._sample[1]
        return math.sqrt(weighted @ shift) if self._heading is None else float(weighted @ heading)

    def _sketch(self, name: str, direction: Floats, view: sources.View) -> Floats:
        """Short rows for the honest updates, and then for their mean, the direction and heading."""
        if (name, view) not in self._sketches:
            heading = direction if self._heading is None else self._heading
            if view == "image":
                short = self._image(np.array([direction, heading], self._clean.dtype))
            else:
                columns = self._sample[0]
                short = np.vstack([self._honest_sample, direction[columns], heading[columns]])
            short = np.insert(short, -2, short[:-2].mean(axis=0), axis=0)
            self._sketches[name, view] = (
                short if view == "image" else short.astype(self._clean.dtype)
            )
        return self._sketches[name, view]

    def _image(self, vectors: Floats) -> Floats:
        """The image of the honest updates, followed by two more vectors."""
        clean = self._clean
        count = len(self._honest)
        with_room = clean.take(np.r_[self._honest, 0, 0])
        rows = sources.Replaced(with_room, count + np.arange(2), Dense(vectors, clean.backend))
        origin = Dense(np.zeros((1, clean.d)), clean.backend)
        gram = passes.gram(rows, centre=origin)[:-1, :-1]
        if not np.isfinite(gram).all():
            raise NotSketchedError
        return image_of(gram)

    @functools.cached_property
    def _sample(self) -> tuple[Indices, Floats]:
        """Columns and their weights, chosen by how much of the harm each can hold."""
        importance = self._reach * (self._reach if self._heading is None else abs(self._heading))
        if (sample := sample_columns(importance, SAMPLE)) is None:
            raise NotSketchedError
        return sample

    @functools.cached_property
    def _honest_squares(self) -> Floats:
        return passes.squares(self._clean.take(self._honest))

    @functools.cached_property
    def _honest_sample(self) -> Floats:
        return np.asarray(passes.columns(self._clean.take(self._honest), self._sample[0]))

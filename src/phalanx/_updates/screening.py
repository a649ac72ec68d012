"""Finding the rows that are not finite, if possible in a read that the rule needs anyway."""

from collections.abc import Hashable
from typing import Literal

import numpy as np

from phalanx._compute import neighbors, passes
from phalanx._compute.base import Window
from phalanx._updates.stack import Stack

FirstRead = Literal["nearest"] | tuple[int, int] | None


def sound_rows(stack: Stack, first: FirstRead = None) -> tuple[Stack, list[Hashable]]:
    """The rows whose squared norm is finite, and the ids of the others. The stack keeps what the
    read gives: what was to be read `first`, or else the norms."""
    if first is not None and _sound_by(stack, first):
        return stack, []
    sound = np.isfinite(stack._squares())
    if np.count_nonzero(sound) == len(sound):
        return stack, []
    bad = [key for key, fine in zip(stack.ids or (), sound, strict=True) if not fine]
    return (stack.take(sound) if sound.any() else stack), bad


def _sound_by(stack: Stack, first: FirstRead) -> bool:
    """Finite float32 values always have a finite squared norm in float64."""
    source, known = stack._source, stack._known
    if first == "nearest":
        fits = source.n <= passes.MAX_PAIRWISE and neighbors.estimable(source)
        return fits and not stack._estimates().trace()
    if known is None or not (isinstance(first, tuple) and source.lends and source.narrow):
        return False
    window = Window(*map(int, first))
    if not 0 <= window.low < window.high <= source.n or window.nearest:
        return False
    if (row := passes.checked_ranks(source, window)) is not None:
        known[window] = row
    return row is not None

"""Searches along one direction, for attacks that probe the defence."""

from collections.abc import Callable, Sequence

import numpy as np

from phalanx._compute import passes
from phalanx._core.arrays import Array
from phalanx._updates.stack import Stack
from phalanx.attacks._base import View, norm, unit
from phalanx.rules._spectral import top_direction

SIGNED_GRID = [sign * size for size in (0.25, 0.5, 1, 2, 4, 8, 32, 1024) for sign in (1, -1)]
TOLERANCE = 1e-5
LARGEST = 2.0**40
_PLATEAU = 1e-6


def shift(view: View, vectors: Array, mean: Array) -> float:
    """How far the defence's result lies from `mean`. A result that is not finite is furthest."""
    distance = norm(view.probe(vectors) - mean)
    return distance if distance == distance else np.inf


def beats(harm: float, best: float) -> bool:
    """Whether `harm` is the greater by more than rounding."""
    return harm > best + (_PLATEAU * abs(best) if abs(best) < np.inf else 0.0)


def best_scale(
    harm: Callable[[float], float], grid: Sequence[float], refinements: int, step: float = 2.0
) -> tuple[float, float]:
    """The scale of most harm, and that harm: the best of a grid whose points lie a factor `step`
    apart, then ever closer neighbours of the best. Earlier points win ties."""
    scale, most = grid[0], harm(grid[0])
    for point in grid[1:]:
        if beats(found := harm(point), most):
            scale, most = point, found
    for _ in range(refinements):
        step **= 0.5
        for point in (scale * step, scale / step):
            if beats(found := harm(point), most):
                scale, most = point, found
                break
    return scale, most


def bisect(holds: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
    """Narrow a bracket in which `holds` is true at `low` and false at `high`."""
    while high - low > TOLERANCE * max(1.0, low * 1e-6):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high


def principal_direction(stack: Stack) -> Array:
    """The rows' direction of greatest variance, pointing to the row that lies furthest along it."""
    n = len(stack)
    along = top_direction(passes.gram(stack._source, stack._scale())[:n, :n], np.full(n, 1 / n))[1]
    return unit(stack._combined(along / (along[abs(along).argmax()] or 1.0)).values()[0])

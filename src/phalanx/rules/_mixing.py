"""Stages that average updates with one another, which makes honest ones more alike."""

import numpy as np
from pydantic import PositiveInt

from phalanx._compute import passes
from phalanx._compute.base import Mixing
from phalanx._updates.stack import Stack
from phalanx.rules._base import Round, Stage, State, Step, Unconditional, lowest


class NNM(Stage, name="nnm"):
    """Nearest-neighbour mixing: replace each update by the mean of the n - f nearest, itself
    included (Allouah et al., 2023).

    Before a rule with coefficient κ, the chain has 8f(κ + 1) / (n - f).

    >>> phalanx.aggregate(np.array([[1.0], [3.0], [90.0]]), "nnm+median", f=1).value
    array([2.])
    """

    _streams = True

    def _refuse_size(self, n: int, f: int) -> None:
        passes.check_pairwise(n)

    def transform(self, stack: Stack, f: int) -> Stack:
        n, distances = len(stack), stack.squared_distances()
        np.fill_diagonal(distances, -1.0)
        rows = np.sort(lowest(distances, n - f), axis=1)
        return stack._mixed(
            Mixing(rows, np.ones(rows.shape), np.full(n, n - f + 0.0), n), stack.ids
        )

    def _kappa(self, n: int, f: int, inner: float) -> float:
        return 8 * f * (inner + 1) / (n - f)


class Bucketing(Unconditional, Stage, name="bucketing"):
    """Shuffle the updates anew each round and average groups of `size` (Karimireddy, He and Jaggi,
    2022). The next link gets ⌈n / size⌉ rows and the same f.

    >>> phalanx.aggregate(np.array([[1.0], [3.0]]), "bucketing(size=2)+median").value
    array([2.])
    """

    size: PositiveInt = 2
    keeps_clients = False
    _streams = True

    def outputs(self, n: int) -> int:
        return -(-n // self.size)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        order = round.rng().permutation(len(stack))
        return Step(stack.averaged(np.split(order, range(self.size, len(stack), self.size))))

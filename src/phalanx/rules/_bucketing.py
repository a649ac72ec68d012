"""Averaging in random groups, which makes honest updates more alike."""

import numpy as np
from pydantic import PositiveInt

from phalanx import Stack
from phalanx.rules import Round, Stage, State, Step, Unconditional


class Bucketing(Unconditional, Stage, name="bucketing"):
    """Shuffle the updates anew each round and average groups of `size` (Karimireddy, He and Jaggi,
    2022). The next link gets ⌈n / size⌉ rows and the same f.

    >>> phalanx.aggregate(np.array([[1.0], [3.0]]), "bucketing(size=2)+median").value
    array([2.])
    """

    size: PositiveInt = 2
    keeps_clients = False
    streams = True

    def outputs(self, n: int) -> int:
        return -(-n // self.size)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        order = round.rng().permutation(len(stack))
        return Step(stack.averaged(np.split(order, range(self.size, len(stack), self.size))))

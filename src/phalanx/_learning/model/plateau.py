"""Noticing that SGD has stopped making progress."""

import torch
from torch import Tensor

WINDOW = 10
"""How many epochs' weights are averaged, so that the noise of single batches cancels."""


class Plateau:
    """Watches the weights after each epoch, until they only scatter about one point.

    While training drifts, however slowly, successive moves of the windows' means point the same
    way. Once only noise is left, a move tends to undo the one before it. This is the idea of
    Pflug's test for the convergence of SGD.
    """

    def __init__(self) -> None:
        self.is_reached = False
        self._epochs = 0
        self._sums: list[Tensor] = []
        """Of the weights in each of the last three windows."""

    def watch(self, weights: Tensor) -> None:
        if self._epochs % WINDOW == 0:
            self._sums = [*self._sums[-2:], torch.zeros_like(weights)]
        self._sums[-1] += weights
        self._epochs += 1
        if self._epochs % WINDOW == 0 and len(self._sums) == 3:
            first, second, third = self._sums
            self.is_reached |= float((second - first) @ (third - second)) <= 0

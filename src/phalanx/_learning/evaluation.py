"""Measuring a model on rows that nobody trains on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx._data.dataset import Split
from phalanx._learning.engines import Loop
from phalanx._learning.feed import Feed
from phalanx._learning.network import Weights
from phalanx._learning.threads import side_by_side

_ROWS = 250


class Evaluation:
    """A test or validation set, resident on the device."""

    def __init__(self, split: Split, feed: Feed, engine: Loop) -> None:
        self.feed, self.engine, self.objective = feed, engine, engine.objective
        self.x, self.y = feed.rows_of(split)

    def outputs(self, weights: Weights) -> Tensor:
        def part(lo: int) -> Tensor:
            rows = np.arange(lo, min(lo + _ROWS, len(self.x)))
            return self.engine.outputs(weights, self.feed.scaled(self.x, rows))

        return torch.cat(side_by_side(part, range(0, len(self.x), _ROWS), self.x.is_cpu))

    def metrics(self, outputs: Tensor) -> dict[str, Any] | None:
        """The objective's, and the mean loss; None if that is not finite."""
        losses = self.objective._losses(outputs, self.y).cpu().numpy().astype(np.float64)
        if not np.isfinite(losses).all():
            return None
        found = self.objective._measure(outputs, self.y, self.feed.data)
        return found | {"loss": float(losses.mean())}

    def success(
        self, weights: Weights, stamp: Callable[[Tensor, Tensor], tuple[Any, Any]], target: int
    ) -> float | None:
        """The share of stamped rows that get `target`, among those that `stamp` says count."""
        hits = count = 0
        for lo in range(0, len(self.x), _ROWS):
            rows = np.arange(lo, min(lo + _ROWS, len(self.x)))
            stamped, counted = stamp(
                self.feed.scaled(self.x, rows), self.y[lo : lo + _ROWS].clone()
            )
            predicted = self.engine.outputs(weights, self.feed.like(stamped)).argmax(1)
            hits += int((predicted[counted] == target).sum())
            count += int(counted.sum())
        return hits / count if count else None

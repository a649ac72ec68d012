"""Measuring the global model, and the defence's judgement."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional as F

from phalanx._core.arrays import Floats, Indices
from phalanx._data.dataset import Split
from phalanx._learning.feed import Feed
from phalanx._learning.network import Network
from phalanx._learning.threads import side_by_side

_ROWS = 250
THRESHOLD = 0.5
"""A client counts as distrusted if, on average, it gets less than this part of an equal share."""


class Examiner:
    """A test or validation set, resident on the device."""

    def __init__(self, split: Split, feed: Feed, network: Network) -> None:
        self.labels, self.feed, self.network = split.y, feed, network
        self.x, self.y = feed.resident(split.x), feed.resident(split.y)

    def examine(self, alter: Callable[[Tensor], Tensor] | None = None) -> tuple[Indices, Floats]:
        """Each row's predicted class and loss."""

        def part(lo: int) -> tuple[Tensor, Tensor]:
            x = self.feed.scaled(self.x[lo : lo + _ROWS])
            x = self.feed.finished(x if alter is None else alter(x.clone()))
            logits = self.network.call({}, x, training=False)
            return logits.argmax(1), F.cross_entropy(
                logits, self.y[lo : lo + _ROWS], reduction="none"
            )

        parts = side_by_side(part, range(0, len(self.x), _ROWS), self.x.device.type == "cpu")
        predictions, losses = (
            torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)
        )
        return predictions, losses.astype(np.float64)


def detection(cohorts: Indices, shares: NDArray[Any], attackers: Indices) -> dict[str, Any]:
    """Compare the distrusted clients with the true attackers, among those that took part."""
    turns = np.bincount(cohorts.ravel())
    seen = np.flatnonzero(turns)
    relative = np.bincount(cohorts.ravel(), shares.ravel() * cohorts.shape[1])[seen] / turns[seen]
    return verdict(seen, seen[relative < THRESHOLD], attackers) | {"threshold": THRESHOLD}


def verdict(seen: Indices, accused: ArrayLike, attackers: Indices) -> dict[str, Any]:
    """A ratio with nothing to count is 0."""
    flagged, guilty = np.isin(seen, accused), np.isin(seen, attackers)

    def share(of: NDArray[np.bool_], among: NDArray[np.bool_]) -> float:
        return float(of[among].mean()) if among.any() else 0.0

    return {
        "precision": share(guilty, flagged),
        "recall": share(flagged, guilty),
        "false_positive_rate": share(flagged, ~guilty),
        "false_negative_rate": share(~flagged, guilty),
        "accuracy": float((flagged == guilty).mean()),
        "flagged": seen[flagged].tolist(),
    }

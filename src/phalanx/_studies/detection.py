"""How well a defence told the attackers from the rest."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phalanx._core.arrays import Indices
from phalanx.rules._results import DISTRUST


def detection(cohorts: Indices, shares: NDArray[Any], attackers: Indices) -> dict[str, Any]:
    """Compare the distrusted clients with the true attackers, among those that took part."""
    turns = np.bincount(cohorts.ravel())
    seen = np.flatnonzero(turns)
    relative = np.bincount(cohorts.ravel(), shares.ravel() * cohorts.shape[1])[seen] / turns[seen]
    return verdict(seen, seen[relative < DISTRUST], attackers) | {"threshold": DISTRUST}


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

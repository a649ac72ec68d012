"""Clipping, and then the larger of two clusters by direction."""

import statistics

import numpy as np

from phalanx import Stack
from phalanx.rules import Round, Rule, Selection, State, Step, clip_factors, dropped


class ClippedClustering(Rule, name="clipped_clustering"):
    """Clip to the median of all norms received so far, merge the updates by average linkage on
    1 - cosine until two clusters remain, and average the larger (Li, Ngai and Voigt, 2024).

    It drops someone in every round. The result's length is bounded, and no more is proved.

    >>> phalanx.aggregate(np.array([[2.0], [2.0], [-90.0]]), "clipped_clustering").value
    array([2.])
    """

    needs_f = False
    promise = "bounded shift"
    streams = True
    max_rows = 10_000

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        from scipy.cluster import hierarchy

        n, norms = len(stack), stack.norms()
        seen = norms if state is None else np.concatenate([state["norms"], norms])
        radius, kept = statistics.median(seen.tolist()), np.ones(n, bool)
        if n > 1:
            merges = hierarchy.linkage(stack.cosine_distances()[np.triu_indices(n, 1)], "average")
            kept = np.isin(np.arange(n), hierarchy.to_tree(merges).get_left().pre_order())
            kept = kept == (kept[0] if 2 * kept.sum() == n else 2 * kept.sum() > n)
        mean = Selection(kept * clip_factors(norms, radius), float(kept.sum()))
        return Step(mean, {"norms": seen}, {"norm": radius, **dropped(stack, kept)})

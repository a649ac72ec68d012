"""Rules that judge updates by their direction."""

import numpy as np
from pydantic import NonNegativeFloat

from phalanx._compute import passes
from phalanx._compute.sources import Leaves, Shifted
from phalanx._core.arrays import Floats
from phalanx._updates.stack import Stack, clip_factors
from phalanx.rules._base import (
    Round,
    Rule,
    Selection,
    State,
    Step,
    Unconditional,
    client_keys,
    middle,
    reference_of,
)
from phalanx.rules._noise import with_noise

_NEGLIGIBLE = 1e-140
"""Shorter vectors count as zero: their squares underflow, so their norms cannot be trusted."""


def _inverse(norms: Floats) -> Floats:
    return np.divide(1.0, norms, out=np.zeros(len(norms)), where=norms > _NEGLIGIBLE)


def _cosine_distances(stack: Stack) -> Floats:
    """1 - cosine, from differences of unit vectors, which keeps small angles exact."""
    inverse = _inverse(stack.norms())
    distances = stack.scaled(inverse).squared_distances() / 2
    distances[inverse == 0] = distances[:, inverse == 0] = 1.0
    np.fill_diagonal(distances, 0.0)
    return distances


class FLTrust(Unconditional, Rule, name="fltrust"):
    """Scale every update to the norm of the server's reference update, and average them with
    weights max(0, their cosine with it) (Cao et al., 2021). The result is never longer than the
    reference, and is 0 if no update earns trust.

    >>> updates = np.array([[5.0], [-90.0]])
    >>> phalanx.aggregate(updates, "fltrust", reference=np.array([2.0])).value
    array([2.])
    """

    promise = "bounded shift"
    _streams = True

    @property
    def needs_reference(self) -> bool:
        return True

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        reference = Stack._over(reference_of(self, round))
        length, inverse = reference.norms(), _inverse(stack.norms())
        trust = (stack.dots(reference.scaled(_inverse(length))._source) * inverse).clip(0, 1)
        return Step(Selection(trust * inverse * length, trust.sum() or 1.0, {"trust": trust}))


class FoolsGold(Unconditional, Rule, name="foolsgold"):
    """Weigh down clients whose running sums of updates point the same way, as sybils' do (Fung,
    Yoon and Beschastnikh, 2020). A lone attacker passes, however large its update.

    >>> updates = np.array([[2.0, 0.0], [0.0, 90.0], [0.0, 90.0]])
    >>> phalanx.aggregate(updates, "foolsgold").value
    array([2., 0.])
    """

    needs_ids = True
    _remembers_vectors = True

    def _refuse_size(self, n: int, f: int) -> None:
        passes.check_pairwise(n)

    def _memory(self, n: int, d: int) -> int:
        return 3 * 8 * n * d

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        backend, keys = stack._backend, client_keys(stack)
        sums = dict(state["sums"]) if state else {}
        for key, row in zip(keys, stack.values(), strict=True):
            sums[key] = row + (backend.asarray(sums[key]) if key in sums else 0.0)
        history = Stack._over(Leaves([[sums[key]] for key in keys], backend.wide, backend))
        cosines = 1 - _cosine_distances(history)
        np.fill_diagonal(cosines, 0.0)
        closest = cosines.max(axis=1)
        pardoned = closest > closest[:, None]
        cosines *= np.divide(closest[:, None], closest, out=np.ones(cosines.shape), where=pardoned)
        weights = (1 - cosines.max(axis=1)).clip(0, 1)
        weights = (weights / (weights.max() or 1.0)).clip(1e-9, 0.99)
        weights = (np.log(weights / (1 - weights)) + 0.5).clip(0, 1)
        return Step(Selection.mean(weights), {"sums": sums}, {"weights": weights})


class FLAME(Rule, name="flame"):
    """Admit the tightest majority by cosine distance, clip it to the median norm M, average it,
    and add Gaussian noise of deviation `noise` × M (Nguyen et al., 2022).

    The cosines are of whole models where the global model is known, and otherwise of updates. The
    majority is the first single-linkage cluster to pass n / 2, as HDBSCAN finds it.

    >>> updates = np.array([[2.0], [2.0], [-90.0]])
    >>> phalanx.aggregate(updates, "flame(noise=0)").value
    array([2.])
    """

    noise: NonNegativeFloat = 0.001
    needs_f = False
    promise = "bounded shift"
    _streams = True

    def _refuse_size(self, n: int, f: int) -> None:
        passes.check_pairwise(n)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        models = (
            stack if round._base is None else Stack._over(Shifted(stack._source, round._base, 1.0))
        )
        admitted, norms = _first_majority(_cosine_distances(models)), stack.norms()
        radius = middle(norms)
        row = stack._combined(admitted * clip_factors(norms, radius), admitted.sum())
        return Step(
            with_noise(row, self.noise * radius, round),
            None,
            {"admitted": admitted, "norm": radius},
        )


def _first_majority(distances: Floats) -> np.typing.NDArray[np.bool_]:
    from scipy.cluster import hierarchy

    n = len(distances)
    if n == 1:
        return np.ones(1, bool)
    merges = hierarchy.linkage(distances[np.triu_indices(n, 1)], "single")
    height = merges[np.argmax(merges[:, 3] > n // 2), 2]
    labels = hierarchy.fcluster(merges, height, "distance")
    return np.asarray(labels == np.bincount(labels).argmax())

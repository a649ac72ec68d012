"""Rules that count signs."""

import numpy as np
from pydantic import PositiveInt

from phalanx._compute import passes
from phalanx._compute.sources import Mapped
from phalanx._core import arrays
from phalanx._core.arrays import Array, Floats, Indices
from phalanx._updates.stack import Stack, clip_factors
from phalanx.rules._base import Round, Rule, Selection, State, Step, check_cubic, middle


class SignVote(Rule, name="sign_vote"):
    """In each coordinate, the sign that most updates have; 0 on a tie (Bernstein et al., 2019).
    The result has no scale, so it needs a small server rate.

    >>> phalanx.aggregate(np.array([[1.0], [3.0], [-90.0]]), "sign_vote").value
    array([1.])
    """

    needs_f = False
    promise = "bounded shift"
    _streams = True

    def reduce(self, stack: Stack, f: int) -> Stack:
        source, xp = stack._source, stack._backend.xp

        def vote(values: Array, lo: int, hi: int) -> Array:
            return xp.sign(xp.sign(values).sum(0))[None]

        def credit(values: Array, lo: int, hi: int) -> Array:
            won = arrays.cast(xp.sign(values) * vote(values, lo, hi) > 0, source.backend.wide)
            return (won / won.sum(0).clip(min=1)).sum(1)

        return stack._derive(
            Mapped(source, 1, vote), None, lambda _: passes.tally(source, credit, (source.n,))
        )


class RLR(Rule, name="rlr"):
    """Robust learning rate: the mean, negated in the coordinates where the signs sum to less than
    `theta` in size; by default f + 1 (Ozdayi, Kantarcioglu and Gel, 2021).

    It works against backdoors, and does not bound a large update: put `clip` first.

    >>> phalanx.aggregate(np.array([[1.0, 1.0], [2.0, 4.0], [3.0, -2.0]]), "rlr", f=1).value
    array([ 2., -1.])
    """

    theta: PositiveInt | None = None
    requirement = "f < theta ≤ n - f"
    _streams = True

    @property
    def needs_f(self) -> bool:  # type: ignore[override]
        return self.theta is None

    def accepts(self, n: int, f: int) -> bool:
        return f < (self.theta or f + 1) <= n - f

    def reduce(self, stack: Stack, f: int) -> Stack:
        n, xp, theta = len(stack), stack._backend.xp, self.theta or f + 1

        def flipped(values: Array, lo: int, hi: int) -> Array:
            mean = values.mean(0)
            return xp.where(abs(xp.sign(values).sum(0)) < theta, -mean, mean)[None]

        return stack._derive(Mapped(stack._source, 1, flipped), None, lambda _: np.ones(n))


class SignGuard(Rule, name="signguard"):
    """Keep the updates whose norm is between 0.1 and 3 times the median M, and whose shares of
    positive, zero and negative entries fall in the largest mean-shift cluster; clip them to M and
    average (Xu et al., 2022). The shares are taken on a random contiguous tenth of the coordinates.

    >>> phalanx.aggregate(np.array([[2.0], [2.0], [-90.0]]), "signguard").value
    array([2.])
    """

    needs_f = False
    promise = "bounded shift"
    _streams = True

    def _refuse_size(self, n: int, f: int) -> None:
        check_cubic(self.name, n)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        (n, d), xp, norms = stack.shape, stack._backend.xp, stack.norms()
        length = max(1, d // 10)
        first = int(round.rng().integers(d - length + 1))

        def count(lo: int, hi: int, total: Floats) -> None:
            lo, hi = max(lo, first), min(hi, first + length)
            if lo < hi:
                x = stack._source.read(lo, hi)
                total += arrays.to_host(
                    xp.stack([(x > 0).sum(1), (x == 0).sum(1), (x < 0).sum(1)], 1)
                )

        shares = passes.fold(stack._source, (n, 3), count) / length
        radius = middle(norms)
        kept = largest_cluster(shares / (shares.max(axis=0) + 1e-8))
        kept &= (0.1 * radius < norms) & (norms < 3 * radius)
        weights = kept * clip_factors(norms, radius)
        return Step(Selection(weights, float(kept.sum()) or 1.0, {"kept": kept, "first": first}))


def largest_cluster(points: Floats) -> np.typing.NDArray[np.bool_]:
    """Flat-kernel mean shift from every point, as scikit-learn defines it. Its own implementation
    runs on OpenMP, which can hang in a forked process."""
    from scipy.spatial.distance import cdist

    n = len(points)
    radius = max(np.sort(cdist(points, points), axis=1)[:, max(n // 2, 1) - 1].mean(), 1e-12)
    modes, support, moving = points.copy(), np.zeros(n), np.arange(n)
    for _ in range(300):
        inside = cdist(modes[moving], points) <= radius
        support[moving] = inside.sum(axis=1)
        last, modes[moving] = modes[moving], inside @ points / support[moving, None].clip(min=1)
        moving = moving[np.linalg.norm(modes[moving] - last, axis=1) > 1e-3 * radius]
        if not len(moving):
            break
    ranked: Indices = np.lexsort((*modes.T[::-1], support))[::-1]
    centres: list[int] = []
    for index in ranked:
        if not centres or cdist(modes[[index]], modes[centres]).min() > radius:
            centres.append(index)
    gaps = cdist(points, modes[centres])
    labels, near = gaps.argmin(axis=1), gaps.min(axis=1) <= radius
    return np.asarray(near & (labels == np.bincount(labels[near], minlength=1).argmax()))

"""Attacks that shift the honest mean along one direction."""

from statistics import NormalDist
from typing import ClassVar, Literal

import numpy as np

from phalanx._core.arrays import Array
from phalanx.attacks import _search
from phalanx.attacks._base import Attack, Sight, View, norm, unit
from phalanx.errors import PhalanxError, warn
from phalanx.rules._base import Step


def _searched(view: View, origin: Array, direction: Array) -> tuple[float, float]:
    """The signed multiple of `direction` that moves the defence furthest, and how far."""
    mean = view.honest.mean()
    return _search.best_scale(
        lambda scale: _search.shift(view, origin + scale * direction, mean), _search.SIGNED_GRID, 4
    )


class IPM(Attack, name="ipm"):
    """Inner-product manipulation: send -`epsilon` times the honest mean (Xie et al., 2019).

    With "search", each round takes the signed epsilon that moves the defence furthest from the
    honest mean (Allouah et al., 2023). The attack then sees the defence.
    """

    epsilon: float | Literal["search"] = 2.0

    @property
    def sees(self) -> Sight:  # type: ignore[override]
        return "defence" if self.epsilon == "search" else "honest"

    def craft(self, view: View) -> Step:
        mean = view.honest.mean()
        if self.epsilon != "search":
            return Step(-self.epsilon * mean, None, {"epsilon": self.epsilon})
        epsilon, shift = _searched(view, 0.0, -mean)
        return Step(-epsilon * mean, None, {"epsilon": float(epsilon), "shift": shift})


class ALIE(Attack, name="alie"):
    """A little is enough: send the honest mean plus `z` deviations (Baruch et al., 2019).

    By default z = Φ⁻¹((n - f - s) / (n - f)), where s = ⌊n/2⌋ + 1 - f honest clients must be won
    over. The sign is for updates; on gradients it is the paper's minus. "search" is as for `ipm`.
    """

    z: float | Literal["search"] | None = None

    @property
    def sees(self) -> Sight:  # type: ignore[override]
        return "defence" if self.z == "search" else "honest"

    def _check(self, n: int, f: int) -> None:
        if self.z is not None:
            return
        if not 0 < n // 2 + 1 - f < n - f:
            raise PhalanxError(
                f"alie has no default z for {f} attackers among {n} clients: give one, as in "
                "alie(z=1.5), or use alie(z='search')."
            )
        if (z := _paper_z(n, f)) <= 0:
            warn(
                f"With {f} of {n} clients attacking, alie's formula gives z = {z:.2f}, so the "
                "attack is idle. Try alie(z='search')."
            )

    def craft(self, view: View) -> Step:
        mean, deviation = view.honest._moments()
        if self.z == "search":
            z, shift = _searched(view, mean, deviation)
            return Step(mean + z * deviation, None, {"z": float(z), "shift": shift})
        z = _paper_z(view.n, view.f) if self.z is None else self.z
        return Step(mean + z * deviation, None, {"z": z})


def _paper_z(n: int, f: int) -> float:
    """A sampled cohort can fall outside the formula's range; it then gets the nearest z inside."""
    honest = max(n - f, 2)
    needed = min(max(n // 2 + 1 - f, 1), honest - 1)
    return NormalDist().inv_cdf((honest - needed) / honest)


class _Perturbed(Attack):
    """Sends μ + γp (Shejwalkar and Houmansadr, 2021)."""

    direction: Literal["std", "unit", "sign"] = "std"

    sees: ClassVar[Sight] = "honest"

    def _gamma(self, view: View, mean: Array, push: Array) -> tuple[float, dict[str, object]]:
        raise NotImplementedError

    def craft(self, view: View) -> Step:
        mean, push = view.honest._moments()
        if self.direction != "std":
            push = -(unit(mean) if self.direction == "unit" else view._xp.sign(mean))
        gamma, found = self._gamma(view, mean, push) if norm(push) else (0.0, {})
        return Step(mean + gamma * push, None, {"gamma": gamma, **found})


class MinMax(_Perturbed, name="min_max"):
    """Send μ + γp, with the largest γ that leaves it no further from any honest update than two of
    those are from each other (Shejwalkar and Houmansadr, 2021). Measures `gamma`.

    μ is the honest mean. `direction` makes p the honest deviation, -μ / ‖μ‖ or -sign μ.
    """

    def _gamma(self, view: View, mean: Array, push: Array) -> tuple[float, dict[str, object]]:
        honest, direction = view.honest, unit(push)
        along = honest.dots(direction)
        along -= along.mean()
        room = honest.squared_distances().max() - honest.distances(mean) ** 2
        return float((along + np.sqrt(along**2 + room.clip(min=0))).min() / norm(push)), {}


class MinSum(_Perturbed, name="min_sum"):
    """As `min_max`, but its sum of squared distances to the honest updates is no greater than an
    honest one's (Shejwalkar and Houmansadr, 2021)."""

    def _gamma(self, view: View, mean: Array, push: Array) -> tuple[float, dict[str, object]]:
        # Over m rows, that sum is a constant plus m times the squared distance to their mean.
        return float(view.honest.distances(mean).max() / norm(push)), {}


class Tailored(_Perturbed, name="tailored"):
    """As `min_max`, with γ tailored to the defence (Shejwalkar and Houmansadr, 2021).

    Against `krum` it is the largest at which an attacker wins, and against `multi_krum` and
    `bulyan` the largest at which all are selected; `success` says whether there is one. Against
    anything else it is the smallest that moves the result furthest.
    """

    sees = "defence"

    def _gamma(self, view: View, mean: Array, push: Array) -> tuple[float, dict[str, object]]:
        rule = view._scene.defence_name
        if rule not in ("krum", "multi_krum", "bulyan"):
            return _furthest(view, mean, push)
        attackers = set(view.own.ids or ())

        def selected(gamma: float) -> bool:
            chosen = view._try(mean + gamma * push).measurements[f"{rule}/selected"]
            chosen = [chosen] if rule == "krum" else chosen
            return len(attackers.intersection(chosen)) == min(len(chosen), len(attackers))

        low, high = 0.0, 1.0
        while high < _search.LARGEST and selected(high):
            low, high = high, 2 * high
        gamma = _search.bisect(selected, low, high)[0]
        return gamma, {"success": selected(gamma)}


def _furthest(view: View, mean: Array, push: Array) -> tuple[float, dict[str, object]]:
    def harm(gamma: float) -> float:
        return _search.shift(view, mean + gamma * push, mean)

    # Doubling starts well inside the honest spread, where no rule has thrown the attackers out.
    best = (norm(view.honest.std()) or 1.0) / norm(push) / 8
    most, high = harm(best), 2 * best
    for _ in range(20):
        if _search.beats(found := harm(high), most):
            best, most = high, found
        elif high >= 64 * best:
            break
        high *= 2
    best, most = _search.best_scale(harm, [best], 10)
    if not _search.beats(most, harm(2 * best)):  # A plateau: find where it begins.
        best = _search.bisect(lambda gamma: _search.beats(most, harm(gamma)), 0.0, best)[1]
    return best, {"shift": most}

"""The parts of rank statistics that are plain torch operations on any device."""

import torch
from torch import Tensor

from phalanx._compute.base import Window


def _places(x: Tensor, least: Tensor, most: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    """Each value's part in a window that holds `lowest` copies of `least` and `highest` of `most`.
    Equal values at an edge share its places."""
    low, high = x == least, x == most
    inside = ((x > least) & (x < most)).to(lowest.dtype)
    return torch.where(low, lowest / low.sum(0), torch.where(high, highest / high.sum(0), inside))


def window_places(
    x: Tensor, window: Window, least: Tensor, most: Tensor, dtype: torch.dtype
) -> Tensor:
    size = window.high - window.low
    lowest = ((x <= least).sum(0) - window.low).clamp(max=size)
    highest = (window.high - (x < most).sum(0)).clamp(max=size)
    return _places(x, least, most, lowest.to(dtype), highest.to(dtype))


def nearest(x: Tensor, centre: Tensor, keep: int, explain: bool) -> tuple[Tensor, Tensor]:
    """The mean of the `keep` values nearest `centre`, and with `explain` each value's part."""
    chosen = x.gather(0, (x - centre).abs_().argsort(dim=0, stable=True)[:keep])
    if not explain:
        return chosen.mean(0), x[:0]
    least, most = chosen.amin(0), chosen.amax(0)
    lowest, highest = ((chosen == edge).sum(0).to(x.dtype) for edge in (least, most))
    return chosen.mean(0), _places(x, least, most, lowest, highest)

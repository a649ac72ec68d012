"""Dropout whose masks follow from a key, so that they are the same in a batch and in a loop, on
any thread and on any device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from phalanx._learning.model.functional import is_transformed

_WORD = 0xFFFFFFFF
_CHANNEL_WISE = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
"""With this many dimensions, these drop whole channels of a batch."""


def _hash(values: Tensor) -> Tensor:
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _WORD
    return values ^ (values >> 16)


class KeyedDropout(TorchFunctionMode):
    """A mode in which dropout's masks follow from `key`, and not from torch's generator."""

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self.key, self.calls = key, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and kwargs.get("padding_idx") is not None and is_transformed():
            # Under vmap, torch keeps the gradient from the first client's padding row only.
            out = func(*args, **kwargs)
            padding = kwargs["padding_idx"] % len(args[1])
            return torch.where((args[0] == padding)[..., None], out.detach(), out)
        if func is not F.dropout and (
            func not in _CHANNEL_WISE or args[0].dim() != _CHANNEL_WISE[func]
        ):
            return func(*args, **kwargs)
        x, p = args[0], kwargs["p"]
        if not kwargs["training"] or p == 0:
            return x
        self.calls += 1
        shape = x.shape if func is F.dropout else (*x.shape[:2], *[1] * (x.dim() - 2))
        places = _hash(torch.arange(math.prod(shape), device=x.device)).view(shape)
        kept = _hash(places ^ _hash((self.key + self.calls) & _WORD)) >= int(p * 2**32)
        return x * (kept * (1 / (1 - p) if p < 1 else 0.0))

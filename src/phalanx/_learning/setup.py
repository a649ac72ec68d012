"""Building the model for a plan, and trying it on one batch."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from phalanx._learning import engines
from phalanx._learning.clients import Clients
from phalanx._learning.feed import Feed
from phalanx._learning.network import Network, build_module, seeded
from phalanx._protocols.plan import Plan
from phalanx.errors import PhalanxError

T = TypeVar("T")


def new_network(plan: Plan, purpose: str = "model") -> Network:
    with seeded(plan.config.seed, purpose, device=plan.device):
        module = build_module(plan.model, plan.inputs)
        _materialise(module, plan)
        plan.init.apply(module)
    return Network(module, plan.device)


def _fitted(feed: Feed, attempt: Callable[[], T]) -> T:
    """N × H × W arrays were given a channel, but the model may want them as sequences."""
    try:
        return attempt()
    except PhalanxError as error:
        feed.planar = feed.data.kind == "image" and feed.data.shape[0] == 1
        try:
            return attempt()
        except PhalanxError:
            raise error from None


def _materialise(module: nn.Module, plan: Plan) -> None:
    """Lazy layers take their sizes from their first batch."""
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        feed, forward = Feed(plan, module), module.to(plan.device).eval()
        x = feed.fetch(np.zeros(2, np.int64))[0]
        _fitted(feed, lambda: engines.tried(forward, feed.finished(x)))


def new_clients(plan: Plan, network: Network, feed: Feed) -> tuple[Clients, str]:
    """The clients, and a note if they must train in a loop. Raises if the model does not fit."""
    x, y = feed.fetch(np.arange(4).reshape(2, 2) % len(feed.y))
    ones = torch.ones_like(y)

    def attempt() -> tuple[engines.Loop, str]:
        trial = engines.Minibatch(feed.finished(x), y, ones / 2, ones.bool(), ones[:, 0])
        return engines.choose(network, trial, len(plan.data.classes), plan.config.batched)

    engine, reason = _fitted(feed, attempt)
    note = reason and f"Clients train in a loop, as the model cannot be batched: {reason}."
    return Clients(network, engine, plan.config, _activations(network, feed.finished(x)[0])), note


def _activations(network: Network, x: Tensor) -> int:
    """About how many values one row leaves behind in a forward pass."""
    sizes = [x.numel()]
    module = network.export()
    for layer in module.modules():
        if not list(layer.children()):
            layer.register_forward_hook(
                lambda _, __, out: sizes.append(out.numel() if isinstance(out, Tensor) else 0)
            )
    with seeded(0, device=x.device):
        module(x)
    return sum(sizes) // len(x)

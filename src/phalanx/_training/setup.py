"""Building the model for a plan, and trying it on one batch."""

import numpy as np
import torch
from torch import Tensor

from phalanx._training import engines
from phalanx._training.clients import Clients
from phalanx._training.feed import Feed
from phalanx._training.network import Network, build_module, seeded
from phalanx._training.plan import Plan


def new_network(plan: Plan, purpose: str = "model") -> Network:
    with seeded(plan.config.seed, purpose):
        module = build_module(plan.model, plan.inputs)
    return Network(module, plan.device)


def new_clients(plan: Plan, network: Network, feed: Feed) -> tuple[Clients, str]:
    """The clients, and a note if they must train in a loop. Raises if the model does not fit."""
    x, y = feed.fetch(np.arange(4).reshape(2, 2) % len(feed.y))
    ones = torch.ones_like(y)
    trial = engines.Minibatch(feed.finished(x), y, ones / 2, ones.bool(), ones[:, 0])
    engine, reason = engines.choose(network, trial, len(plan.data.classes), plan.config.batched)
    note = reason and f"Clients train in a loop, as the model cannot be batched: {reason}."
    return Clients(network, engine, plan.config, _activations(network, trial.x[0])), note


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

"""Per-client gradients, in several ways that agree with the plain loop up to rounding."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from phalanx import _compute
from phalanx._learning.engines.batch import TEMPERATURE, Minibatch
from phalanx._learning.engines.convolutions import channels_last
from phalanx._learning.engines.general import Loop, OwnLoss, Vectorised
from phalanx._learning.engines.layerwise import Layerwise
from phalanx._learning.engines.on_features import OnFeatures
from phalanx._learning.engines.perceptron import Perceptron
from phalanx._learning.engines.pooled import Pooled
from phalanx._learning.engines.sparse import SparseLoop
from phalanx._learning.model.building import generator_state, seeded
from phalanx._learning.model.dropout import KeyedDropout
from phalanx._learning.model.network import Network
from phalanx._learning.objectives.criterion import Criterion
from phalanx.errors import PhalanxError

__all__ = [
    "TEMPERATURE",
    "Loop",
    "Minibatch",
    "OnFeatures",
    "OwnLoss",
    "Perceptron",
    "Pooled",
    "choose",
    "tried",
]


def tried(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    try:
        return forward(x)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        raise PhalanxError(
            f"The model cannot take a batch of {x.dtype} with shape {tuple(x.shape)}: {error}"
        ) from error


def choose(
    network: Network, criterion: Criterion, trial: Minibatch, classes: int, batched: bool
) -> tuple[Loop, str]:
    """The fastest engine that runs this model on a trial batch, and why if that is the loop."""
    loop = Loop(network, criterion)
    first = network.first
    x = trial.x[0]
    watcher = KeyedDropout(trial.keys[0])
    with seeded(0, device=x.device):
        before = generator_state(x.device)
        with watcher:
            logits = tried(lambda rows: network.call(loop._tensors(first, 0), rows, True), x)
        draws = not torch.equal(before, generator_state(x.device))
    criterion.check_outputs(logits, len(x), classes)
    criterion.losses(logits, trial.y[0])
    plain = network.call.scoring is None and Layerwise.serves(network)
    fast = (Layerwise if plain else Vectorised)(network, criterion)
    loop.draws = draws
    loop.dropout = watcher.calls > 0
    fast.dropout = watcher.calls > 0
    if not batched or draws:
        return loop, "it draws random numbers other than dropout's" if batched else ""
    has_kernels = _compute.select(network.device).device is None
    if has_kernels and plain and Pooled.serves(network):
        return Pooled(network, criterion), ""
    if has_kernels and SparseLoop.serves(network):
        sparse = SparseLoop(network, criterion)
        sparse.dropout = loop.dropout
        if _gives(logits, sparse, x, trial.keys[0]):
            return sparse, ""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*batching rule.*")
            out = first.flat.new_empty(len(trial.x), network.size)
            Vectorised.add(fast, out, 0.0, 1.0, trial, first)
    except Exception as error:  # vmap has many ways to refuse a model.
        return loop, f"torch.vmap refuses it ({str(error).strip().splitlines()[0][:120]})"
    fast.puts_channels_last = has_kernels and _takes_channels_last(fast, trial, logits)
    return (has_kernels and plain and Perceptron.of(network, criterion, x)) or fast, ""


def _takes_channels_last(engine: Loop, trial: Minibatch, logits: Tensor) -> bool:
    """Whether the model has convolutions, and gives the same `logits` for images in that layout."""
    network = engine.network
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in network.module.modules())
    if not has_convolutions or trial.x[0].dim() != 4:
        return False
    return _gives(logits, engine, channels_last(trial.x[0]), trial.keys[0])


def _gives(logits: Tensor, engine: Loop, x: Tensor, key: Tensor) -> bool:
    """Whether the engine gives these logits, although its tensors lie otherwise in memory."""
    try:
        found = engine._forward(engine._tensors(engine.network.first, 0), x, key)
    except RuntimeError:  # As `view` raises.
        return False
    return torch.allclose(found, logits, rtol=1e-3, atol=1e-4)

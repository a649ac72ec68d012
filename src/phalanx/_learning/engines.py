"""Per-client gradients, three ways. They agree up to rounding; the plain loop is the reference."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from phalanx._learning.dropout import KeyedDropout
from phalanx._learning.network import Network, seeded
from phalanx.errors import PhalanxError

TEMPERATURE = 2.0


class Minibatch(NamedTuple):
    """One step of k clients. Every tensor is k × batch × ..., but `keys` is k long."""

    x: Tensor
    y: Tensor
    weight: Tensor
    """What multiplies each row's cross-entropy."""
    used: Tensor
    """False on padding."""
    keys: Tensor
    """Seeds for random layers."""
    soft: Tensor | None = None
    """A teacher's tempered probabilities, times the weight of distillation."""
    taught: Tensor | None = None
    """The classes that `soft` is over; the same for all clients."""

    def loss(self, logits: Tensor, client: int | slice = slice(None)) -> Tensor:
        """The total over the clients. `logits` may cover only the rows in use."""
        rows: Any = (client, self.used[client]) if logits.dim() == 2 else client
        errors = F.cross_entropy(logits.flatten(0, -2), self.y[rows].flatten(), reduction="none")
        total = (errors * self.weight[rows].flatten()).sum()
        if self.soft is not None:
            student = F.log_softmax(logits[..., self.taught] / TEMPERATURE, dim=-1)
            total = total - (self.soft[rows] * student).sum()
        return total


class Local(NamedTuple):
    """k clients' own tensors. Forward passes update the buffers in place."""

    weights: Tensor
    counters: dict[str, Tensor]


class Loop:
    """One client after another. It serves any model."""

    name = "loop"

    def __init__(self, network: Network) -> None:
        self.network = network
        self.dropout = False
        self.training = True
        self.pads = any(isinstance(layer, nn.Embedding) for layer in network.module.modules())
        self.draws = False
        """Whether the model takes other random numbers, from torch's one global generator."""
        batch_norm = nn.modules.batchnorm._BatchNorm
        self.mixes_rows = any(isinstance(layer, batch_norm) for layer in network.module.modules())

    def add(
        self, out: Tensor, beta: float, alpha: float, batch: Minibatch, local: Local | None
    ) -> None:
        """out ← beta × out + alpha × gradients, at each client's weights or at the global ones."""
        for i in range(len(out)):
            x = batch.x[i][batch.used[i]]
            count = len(x)
            if not count:
                _blend(out[i], beta, 0.0, None)
                continue
            if count == 1 and self.mixes_rows:  # BatchNorm refuses a batch of one.
                x = torch.cat([x, x])
            tensors = self._tensors(local, i)
            lent = seeded(int(batch.keys[i]), device=x.device) if self.draws else None
            with torch.enable_grad(), lent or contextlib.nullcontext():
                loss = batch.loss(self._forward(tensors, x, batch.keys[i])[:count], i)
            self._backward(loss, tensors, out[i], beta, alpha)
            self._keep_buffers(tensors, local, i)

    def _forward(self, tensors: dict[str, Tensor], x: Tensor, key: Tensor) -> Tensor:
        with KeyedDropout(key) if self.dropout or self.pads else contextlib.nullcontext():
            return self.network.call(tensors, x, self.training)

    def _tensors(
        self, local: Local | None, client: int | slice, count: int = 0
    ) -> dict[str, Tensor]:
        network = self.network
        if local is None:
            found = network.views(network.flat) | network.counters
            found = {k: v.expand(count, *v.shape) if count else v for k, v in found.items()}
        else:
            found = network.views(local.weights[client])
            found |= {name: values[client] for name, values in local.counters.items()}
        # `.data` has a version counter of its own; other threads write to other rows of the base.
        trained = {name: found.pop(name).data.requires_grad_() for name in network.trained}
        return trained | {name: buffer.clone() for name, buffer in found.items()}

    def _backward(
        self, loss: Tensor, tensors: dict[str, Tensor], out: Tensor, beta: float, alpha: float
    ) -> None:
        trained = [tensors[name] for name in self.network.trained]
        gradients = torch.autograd.grad(loss, trained, allow_unused=True)
        for view, gradient in zip(self.network.views(out).values(), gradients, strict=False):
            dense = gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient
            _blend(view, beta, alpha, dense)

    def _keep_buffers(
        self, tensors: dict[str, Tensor], local: Local | None, client: int | slice
    ) -> None:
        if local is None or len(tensors) == len(self.network.trained):
            return
        own = self.network.views(local.weights[client])
        own |= {name: values[client] for name, values in local.counters.items()}
        for name in own.keys() - set(self.network.trained):
            own[name].copy_(tensors[name])


class Vectorised(Loop):
    """All clients in one pass, through `torch.vmap`."""

    name = "batched"

    def add(
        self, out: Tensor, beta: float, alpha: float, batch: Minibatch, local: Local | None
    ) -> None:
        # Padding would enter BatchNorm's statistics, and idle clients would update their buffers.
        stateful = self.mixes_rows or len(self.network.flat) > self.network.size
        if len(out) == 1 or (stateful and (batch.used.shape[1] == 1 or not batch.used.all())):
            return super().add(out, beta, alpha, batch, local)
        tensors = self._tensors(local, slice(None), len(out))
        with torch.enable_grad():
            loss = batch.loss(torch.vmap(self._forward)(tensors, batch.x, batch.keys))
        self._backward(loss, tensors, out, beta, alpha)
        return self._keep_buffers(tensors, local, slice(None))


class Layerwise(Vectorised):
    """While all clients still hold the global weights, their batches are one large batch. Each
    client's gradient is then one product of a layer's inputs and errors, made in place in `out`."""

    LAYERS = (nn.Linear, nn.Conv2d, nn.ReLU, nn.Tanh, nn.MaxPool2d, nn.Flatten)

    @classmethod
    def serves(cls, network: Network) -> bool:
        module = network.module
        if type(module) is not nn.Sequential or len(module) != len(list(module.children())):
            return False
        names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        hooked = any(m._forward_hooks or m._forward_pre_hooks for m in module.modules())
        return names == network.trained and not hooked and all(map(cls._plain, module))

    @classmethod
    def _plain(cls, layer: nn.Module) -> bool:
        if isinstance(layer, nn.Conv2d) and (
            layer.padding_mode != "zeros" or isinstance(layer.padding, str)
        ):
            return False
        return type(layer) in cls.LAYERS and not getattr(layer, "inplace", False)

    def add(
        self, out: Tensor, beta: float, alpha: float, batch: Minibatch, local: Local | None
    ) -> None:
        if local is not None:
            return super().add(out, beta, alpha, batch, local)
        k, x = len(out), batch.x.flatten(0, 1)
        layers, outputs = [], []
        with torch.enable_grad():
            for name, layer in self.network.module.named_children():
                if isinstance(layer, nn.Conv2d):
                    x = x.contiguous(memory_format=torch.channels_last)
                before, x = x, layer(x)
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layers.append((name, layer, before.detach()))
                    outputs.append(x.requires_grad_())
            errors = torch.autograd.grad(batch.loss(x.view(k, -1, x.shape[-1])), outputs)
        views = self.network.views(out)
        for (name, layer, before), error in zip(layers, errors, strict=True):
            weights = views[f"{name}.weight"]
            if isinstance(layer, nn.Linear):
                error = error.reshape(k, -1, error.shape[-1])
                inputs = before.reshape(k, -1, before.shape[-1])
                if weights.is_mps and not beta:  # There, 0 × NaN would stay NaN.
                    weights.zero_()
                weights.baddbmm_(error.transpose(1, 2), inputs, beta=beta, alpha=alpha)
                biases = error.sum(1)
            else:
                for own, inputs, part in zip(weights, before.chunk(k), error.chunk(k), strict=True):
                    shape = layer.stride, layer.padding, layer.dilation, layer.groups
                    _blend(own, beta, alpha, conv2d_weight(inputs, own.shape, part, *shape))
                biases = error.permute(0, 2, 3, 1).reshape(k, -1, error.shape[1]).sum(1)
            if layer.bias is not None:
                _blend(views[f"{name}.bias"], beta, alpha, biases)
        return None


def _blend(out: Tensor, beta: float, alpha: float, gradient: Tensor | None) -> None:
    """With beta 0, `out` may hold anything, even NaN."""
    if gradient is None:
        out.mul_(beta) if beta else out.zero_()
    elif beta:
        out.mul_(beta).add_(gradient, alpha=alpha)
    else:
        torch.mul(gradient, alpha, out=out)


def tried(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    try:
        return forward(x)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        raise PhalanxError(
            f"The model cannot take a batch of {x.dtype} with shape {tuple(x.shape)}: {error}"
        ) from error


def choose(network: Network, trial: Minibatch, classes: int, batched: bool) -> tuple[Loop, str]:
    """The fastest engine that runs this model on a trial batch, and why if that is the loop."""
    loop = Loop(network)
    x, watcher = trial.x[0], KeyedDropout(trial.keys[0])
    with seeded(0, device=x.device):
        before = _generator_state(x.device)
        with watcher:
            logits = tried(lambda rows: network.call(loop._tensors(None, 0), rows, True), x)
        draws = not torch.equal(before, _generator_state(x.device))
    shape = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if len(shape) != 2 or shape[0] != len(x) or int(shape[1]) < classes:
        raise PhalanxError(f"The model must return {len(x)} × {classes} logits here, not {shape}.")
    fast = (Layerwise if Layerwise.serves(network) else Vectorised)(network)
    loop.draws, loop.dropout, fast.dropout = draws, watcher.calls > 0, watcher.calls > 0
    if not batched or draws:
        return loop, "it draws random numbers other than dropout's" if batched else ""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*batching rule.*")
            out = network.flat.new_empty(len(trial.x), network.size)
            Vectorised.add(fast, out, 0.0, 1.0, trial, None)
    except Exception as error:  # vmap has many ways to refuse a model.
        return loop, f"torch.vmap refuses it ({str(error).strip().splitlines()[0][:120]})"
    return fast, ""


def _generator_state(device: torch.device) -> Tensor:
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_device])

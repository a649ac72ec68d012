"""Per-client gradients, three ways. They agree up to rounding; the plain loop is the reference."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from phalanx._learning.building import seeded
from phalanx._learning.dropout import KeyedDropout
from phalanx._learning.network import Network, Weights
from phalanx._learning.objectives import Objective
from phalanx.errors import PhalanxError

TEMPERATURE = 2.0


class Minibatch(NamedTuple):
    """One step of k clients. Every tensor is k × batch × ..., but `keys` is k long."""

    x: Tensor
    y: Tensor
    weight: Tensor
    """What multiplies each row's loss."""
    used: Tensor
    """False on padding."""
    keys: Tensor
    """Seeds for random layers."""
    soft: Tensor | None = None
    """A teacher's tempered probabilities, times the weight of distillation."""
    taught: Tensor | None = None
    """The classes that `soft` is over; the same for all clients."""

    @classmethod
    def whole(cls, x: Tensor, y: Tensor) -> "Minibatch":
        """Without padding, and with every row's loss at full weight."""
        ones = torch.ones(y.shape, dtype=torch.int64, device=y.device)
        return cls(x, y, ones.float(), ones.bool(), ones[:, 0])

    def loss(self, objective: Objective, outputs: Tensor, client: int | None = None) -> Tensor:
        """The total over the clients; or one client's, from the outputs of its rows in use."""
        rows: Any = slice(None) if client is None else (client, self.used[client])
        flat = outputs.flatten(0, 1) if client is None else outputs
        errors = objective._losses(flat, self.y[rows].flatten())
        if client is None and not errors.dim():  # A mean over the rows would mix the clients.
            busy = [(i, used) for i, used in enumerate(self.used) if used.any()]
            return sum((self.loss(objective, outputs[i, u], i) for i, u in busy), 0 * errors)
        total = (errors * self.weight[rows].flatten()).sum()
        if self.soft is not None:
            student = F.log_softmax(outputs[..., self.taught] / TEMPERATURE, dim=-1)
            total = total - (self.soft[rows] * student).sum()
        return total


class Loop:
    """One client after another. It serves any model."""

    def __init__(self, network: Network, objective: Objective) -> None:
        self.network, self.objective = network, objective
        self.dropout = False
        self.training = True
        self.pads = any(isinstance(layer, nn.Embedding) for layer in network.module.modules())
        self.draws = False
        """Whether the model takes other random numbers, from torch's one global generator."""
        batch_norm = nn.modules.batchnorm._BatchNorm
        self.mixes_rows = any(isinstance(layer, batch_norm) for layer in network.module.modules())

    def add(self, out: Tensor, beta: float, alpha: float, batch: Minibatch, at: Weights) -> None:
        """out ← beta × out + alpha × gradients, at shared weights or at each client's own,
        whose buffers the forward pass then updates in place."""
        for i in range(len(out)):
            x = batch.x[i][batch.used[i]]
            count = len(x)
            if not count:
                _blend(out[i], beta, 0.0, None)
                continue
            if count == 1 and self.mixes_rows:  # BatchNorm refuses a batch of one.
                x = torch.cat([x, x])
            tensors = self._tensors(at, i)
            lent = seeded(int(batch.keys[i]), device=x.device) if self.draws else None
            with torch.enable_grad(), lent or contextlib.nullcontext():
                loss = batch.loss(
                    self.objective, self._forward(tensors, x, batch.keys[i])[:count], i
                )
            self._backward(loss, tensors, out[i], beta, alpha)
            self._keep_buffers(tensors, at, i)

    def _forward(self, tensors: dict[str, Tensor], x: Tensor, key: Tensor) -> Tensor:
        with KeyedDropout(key) if self.dropout or self.pads else contextlib.nullcontext():
            return self.network.call(tensors, x, self.training)

    def _tensors(self, at: Weights, client: int | slice, count: int = 0) -> dict[str, Tensor]:
        network = self.network
        found = network.tensors(at)
        if at.shared:
            found = {k: v.expand(count, *v.shape) if count else v for k, v in found.items()}
        else:
            found = {name: values[client] for name, values in found.items()}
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

    def _keep_buffers(self, tensors: dict[str, Tensor], at: Weights, client: int | slice) -> None:
        if at.shared or not self.network.buffered:
            return
        own = self.network.tensors(at)
        for name in own.keys() - set(self.network.trained):
            own[name][client].copy_(tensors[name])


class Vectorised(Loop):
    """All clients in one pass, through `torch.vmap`."""

    def add(self, out: Tensor, beta: float, alpha: float, batch: Minibatch, at: Weights) -> None:
        # Padding would enter BatchNorm's statistics, and idle clients would update their buffers.
        stateful = self.mixes_rows or self.network.layout.size > self.network.size
        if len(out) == 1 or (stateful and (batch.used.shape[1] == 1 or not batch.used.all())):
            return super().add(out, beta, alpha, batch, at)
        tensors = self._tensors(at, slice(None), len(out))
        with torch.enable_grad():
            loss = batch.loss(
                self.objective, torch.vmap(self._forward)(tensors, batch.x, batch.keys)
            )
        self._backward(loss, tensors, out, beta, alpha)
        return self._keep_buffers(tensors, at, slice(None))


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

    def add(self, out: Tensor, beta: float, alpha: float, batch: Minibatch, at: Weights) -> None:
        if not at.shared:
            return super().add(out, beta, alpha, batch, at)
        k, x = len(out), self.network.call.prepare(batch.x).flatten(0, 1)
        tensors = self.network.views(at.flat)
        layers, outputs = [], []
        with torch.enable_grad():
            for name, layer in self.network.module.named_children():
                if not isinstance(layer, nn.Linear | nn.Conv2d):
                    x = layer(x)
                    continue
                own = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
                if isinstance(layer, nn.Conv2d):
                    before = x.contiguous(memory_format=torch.channels_last)
                    x = layer._conv_forward(before, *own)
                else:
                    before, x = x, F.linear(x, *own)
                layers.append((name, layer, before.detach()))
                outputs.append(x.requires_grad_())
            loss = batch.loss(self.objective, x.unflatten(0, (k, -1)))
            errors = torch.autograd.grad(loss, outputs)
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
                for row, inputs, part in zip(weights, before.chunk(k), error.chunk(k), strict=True):
                    shape = layer.stride, layer.padding, layer.dilation, layer.groups
                    _blend(row, beta, alpha, conv2d_weight(inputs, row.shape, part, *shape))
                biases = error.permute(0, 2, 3, 1).reshape(k, -1, error.shape[1]).sum(1)
            if layer.bias is not None:
                _blend(views[f"{name}.bias"], beta, alpha, biases)
        return None


class OwnLoss(Loop):
    """Gradients of any function of a client's weight vector and its batch."""

    def __init__(self, like: Loop, loss: Callable[[Tensor, tuple[Tensor, Tensor]], Tensor]) -> None:
        super().__init__(like.network, like.objective)
        self.loss, self.draws = loss, True

    def add(self, out: Tensor, beta: float, alpha: float, batch: Minibatch, at: Weights) -> None:
        for i, used in enumerate(batch.used):
            gradient = None
            if used.any():
                with torch.enable_grad(), seeded(int(batch.keys[i]), device=out.device):
                    weights = (at.flat if at.shared else at.flat[i]).clone().requires_grad_()
                    value = self.loss(weights, (batch.x[i][used], batch.y[i][used]))
                    gradient = torch.autograd.grad(value, weights)[0][: out.shape[1]]
            _blend(out[i], beta, alpha, gradient)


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


def choose(
    network: Network, objective: Objective, trial: Minibatch, classes: int, batched: bool
) -> tuple[Loop, str]:
    """The fastest engine that runs this model on a trial batch, and why if that is the loop."""
    loop, first = Loop(network, objective), network.first
    x, watcher = trial.x[0], KeyedDropout(trial.keys[0])
    with seeded(0, device=x.device):
        before = _generator_state(x.device)
        with watcher:
            logits = tried(lambda rows: network.call(loop._tensors(first, 0), rows, True), x)
        draws = not torch.equal(before, _generator_state(x.device))
    objective._check_outputs(logits, len(x), classes)
    objective._losses(logits, trial.y[0])
    fast = (Layerwise if Layerwise.serves(network) else Vectorised)(network, objective)
    loop.draws, loop.dropout, fast.dropout = draws, watcher.calls > 0, watcher.calls > 0
    if not batched or draws:
        return loop, "it draws random numbers other than dropout's" if batched else ""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*batching rule.*")
            out = first.flat.new_empty(len(trial.x), network.size)
            Vectorised.add(fast, out, 0.0, 1.0, trial, first)
    except Exception as error:  # vmap has many ways to refuse a model.
        return loop, f"torch.vmap refuses it ({str(error).strip().splitlines()[0][:120]})"
    return fast, ""


def _generator_state(device: torch.device) -> Tensor:
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_device])

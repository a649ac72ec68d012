"""Gradients of any model, by torch's autograd."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from phalanx._learning.engines.batch import Minibatch
from phalanx._learning.engines.convolutions import channels_last
from phalanx._learning.model.building import seeded
from phalanx._learning.model.dropout import KeyedDropout
from phalanx._learning.model.network import Network, Weights
from phalanx._learning.objectives.criterion import Criterion


class Loop:
    """One client after another. It serves any model."""

    steps_in_place = False
    """Whether `add` may write to the very weights that it reads."""

    def __init__(self, network: Network, criterion: Criterion) -> None:
        self.network = network
        self.criterion = criterion
        self.dropout = False
        self.training = True
        self.pads = any(isinstance(layer, nn.Embedding) for layer in network.module.modules())
        self.draws = False
        """Whether the model takes other random numbers, from torch's one global generator."""
        self.mixes_rows = network.mixes_rows
        self.puts_channels_last = False
        """Whether a lone client's images are laid out so, which spares convolutions two copies."""

    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        """In evaluation mode."""
        return self.network.call(self.network.tensors(weights), x)

    def add(self, out: Tensor, beta: float, alpha: float, batch: Minibatch, at: Weights) -> None:
        """out ← beta × out + alpha × gradients, at shared weights or at each client's own,
        whose buffers the forward pass then updates in place."""
        for i in range(len(out)):
            x = batch.x[i][batch.used[i]]
            count = len(x)
            if not count:
                blend(out[i], beta, 0.0, None)
                continue
            if count == 1 and self.mixes_rows:  # BatchNorm refuses a batch of one.
                x = torch.cat([x, x])
            x = channels_last(x) if self.puts_channels_last else x
            tensors = self._tensors(at, i)
            lent = seeded(int(batch.keys[i]), device=x.device) if self.draws else None
            with torch.enable_grad(), lent or contextlib.nullcontext():
                loss = batch.loss(
                    self.criterion, self._forward(tensors, x, batch.keys[i])[:count], i
                )
            self._backward(loss, tensors, out[i], beta, alpha)
            self._keep_buffers(tensors, at, i)

    def _forward(self, tensors: dict[str, Tensor], x: Tensor, key: Tensor) -> Tensor:
        with KeyedDropout(key) if self.dropout or self.pads else contextlib.nullcontext():
            return self.network.call(tensors, x, self.training)

    def _tensors(self, at: Weights, client: int | slice, count: int = 0) -> dict[str, Tensor]:
        """The module's tensors for one client or for all, the trained ones ready for autograd."""
        network = self.network
        tensors = network.tensors(at)
        if at.shared:
            tensors = {k: v.expand(count, *v.shape) if count else v for k, v in tensors.items()}
        else:
            tensors = {name: values[client] for name, values in tensors.items()}
        # `.data` has a version counter of its own; other threads write to other rows of the base.
        trained = {name: tensors.pop(name).data.requires_grad_() for name in network.trained}
        return trained | {name: buffer.clone() for name, buffer in tensors.items()}

    def _backward(
        self, loss: Tensor, tensors: dict[str, Tensor], out: Tensor, beta: float, alpha: float
    ) -> None:
        trained = [tensors[name] for name in self.network.trained]
        gradients = torch.autograd.grad(loss, trained, allow_unused=True)
        for view, gradient in zip(self.network.views(out).values(), gradients, strict=False):
            blend(view, beta, alpha, gradient)

    def _keep_buffers(self, tensors: dict[str, Tensor], at: Weights, client: int | slice) -> None:
        if at.shared or not self.network.buffered:
            return
        stored = self.network.tensors(at)
        for name in stored.keys() - set(self.network.trained):
            stored[name][client].copy_(tensors[name])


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
                self.criterion, torch.vmap(self._forward)(tensors, batch.x, batch.keys)
            )
        self._backward(loss, tensors, out, beta, alpha)
        return self._keep_buffers(tensors, at, slice(None))


class OwnLoss(Loop):
    """Gradients of any function of a client's weight vector and its batch."""

    def __init__(self, like: Loop, loss: Callable[[Tensor, tuple[Tensor, Tensor]], Tensor]) -> None:
        super().__init__(like.network, like.criterion)
        self.loss, self.draws = loss, True

    def add(self, out: Tensor, beta: float, alpha: float, batch: Minibatch, at: Weights) -> None:
        for i, used in enumerate(batch.used):
            gradient = None
            if used.any():
                with torch.enable_grad(), seeded(int(batch.keys[i]), device=out.device):
                    weights = (at.flat if at.shared else at.flat[i]).clone().requires_grad_()
                    value = self.loss(weights, (batch.x[i][used], batch.y[i][used]))
                    gradient = torch.autograd.grad(value, weights)[0][: out.shape[1]]
            blend(out[i], beta, alpha, gradient)


def blend(out: Tensor, beta: float, alpha: float, gradient: Tensor | None) -> None:
    """out ← beta × out + alpha × gradient. With beta 0, `out` may hold anything, even NaN."""
    if beta == 1:
        if gradient is not None:
            out.add_(gradient, alpha=alpha)
    elif gradient is None:
        out.mul_(beta) if beta else out.zero_()
    elif gradient.is_sparse:
        blend(out, beta, 0.0, None)
        out.add_(gradient, alpha=alpha)
    elif beta:
        out.mul_(beta).add_(gradient, alpha=alpha)
    else:
        torch.mul(gradient, alpha, out=out)

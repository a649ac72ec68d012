"""A convolution along texts on the CPU, as a step that autograd can go back through."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv1d_weight

from phalanx._compute.cpu import text

Gradients = tuple[Tensor | None, ...]


class TextConvolution(torch.autograd.Function):
    """`conv1d` of stride 1 without padding, on the texts `vectors[places]`.

    It gives the outputs, their maxima over time, and the times of those. Going back is fast if only
    maxima have an error, whether they are these or were taken from the outputs.
    """

    @staticmethod
    def forward(
        ctx: Any, vectors: Tensor, places: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(vectors, places, weight)
        ctx.set_materialize_grads(False)
        count, channels, width = weight.shape
        ctx.filters = text.transposed(_array(weight).reshape(-1, width))
        ctx.filters = ctx.filters.reshape(width, count, channels)
        biases = np.zeros(count, np.float32) if bias is None else _array(bias)
        outputs = text.convolved(_array(vectors), _array(places), ctx.filters, biases)
        maxima, ctx.winners = text.maxima(outputs)
        times = torch.from_numpy(ctx.winners.copy())
        ctx.mark_non_differentiable(times)
        return torch.from_numpy(outputs.transpose(0, 2, 1)), torch.from_numpy(maxima), times

    @staticmethod
    def backward(
        ctx: Any, of_outputs: Tensor | None, of_maxima: Tensor | None, _: Any
    ) -> Gradients:
        if of_outputs is None:
            return (
                (None,) * 4 if of_maxima is None else _sparse(ctx, ctx.winners, _array(of_maxima))
            )
        if of_maxima is not None:
            times = torch.from_numpy(ctx.winners)
            of_outputs = of_outputs.scatter_add(2, times[..., None], of_maxima[..., None])
        winners, errors, is_all = text.lone_winners(_array(of_outputs))
        return _sparse(ctx, winners, errors) if is_all else _dense(ctx, of_outputs)


text_convolution: Callable[
    [Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor, Tensor]
] = TextConvolution.apply


def _array(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


def _sparse(ctx: Any, winners: Any, errors: Any) -> Gradients:
    vectors, places, weight = ctx.saved_tensors
    given = _array(vectors), _array(places), ctx.filters
    of_vectors, of_filters = text.gradients(*given, winners, errors)
    of_weight = text.transposed(of_filters.reshape(len(of_filters), -1)).reshape(weight.shape)
    of_bias = torch.from_numpy(errors).sum(0) if ctx.needs_input_grad[3] else None
    return torch.from_numpy(of_vectors), None, torch.from_numpy(of_weight), of_bias


def _dense(ctx: Any, errors: Tensor) -> Gradients:
    vectors, places, weight = ctx.saved_tensors
    x = F.embedding(places, vectors).transpose(1, 2)
    of_x = F.conv_transpose1d(errors, weight).transpose(1, 2).flatten(0, 1)
    return (
        torch.zeros_like(vectors).index_add_(0, places.flatten(), of_x),
        None,
        conv1d_weight(x, weight.shape, errors),
        errors.sum((0, 2)) if ctx.needs_input_grad[3] else None,
    )

"""Pooled convolutions on the CPU, which go back through only the outputs that have an error."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from phalanx._compute.cpu import convolution

Gradients = tuple[Tensor | None, ...]


def channels_last(x: Tensor) -> Tensor:
    """Images with their channels last in memory.

    With one channel, torch would take the strides for the usual order, where convolutions'
    gradients and pooling are several times slower.
    """
    _, channels, height, width = x.shape
    strides = height * width * channels, 1, width * channels, channels
    return x.contiguous(memory_format=torch.channels_last).as_strided(x.shape, strides)


class PooledConvolution(torch.autograd.Function):
    """A convolution of stride 1 without padding, then pooling by 2, then ReLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.outputs = _array(F.conv2d(channels_last(x), weight, bias))
        rows, height, width, channels = ctx.outputs.shape
        ctx.maxima = np.empty((rows, height // 2, width // 2, channels), np.float32)
        convolution.rectified_maxima(ctx.outputs, ctx.maxima)
        return _tensor(ctx.maxima)

    @staticmethod
    def backward(ctx: Any, errors: Tensor) -> Gradients:
        if torch.is_grad_enabled():  # The gradient will itself be differentiated.
            return _pooled_by_torch(ctx, errors)
        pooling = ctx.outputs, ctx.maxima, _array(errors), _shape(ctx.saved_tensors[0])
        return _from_winners(ctx, *convolution.pooling_winners(*pooling))


pooled_convolution: Callable[[Tensor, Tensor, Tensor | None], Tensor] = PooledConvolution.apply


def _array(images: Tensor) -> Any:
    """Images or filters as the kernels take them, with the channels as the last axis."""
    return images.detach().permute(0, 2, 3, 1).contiguous().numpy()


def _shape(images: Tensor) -> tuple[int, ...]:
    rows, channels, height, width = images.shape
    return rows, height, width, channels


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(array.transpose(0, 3, 1, 2))


def _from_winners(ctx: Any, starts: Any, errors: Any) -> Gradients:
    x, weight, _ = ctx.saved_tensors
    of_x = of_weight = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = _tensor(convolution.image_gradient(starts, errors, _array(weight), _shape(x)))
    if ctx.needs_input_grad[1]:
        of_weight = _tensor(convolution.filter_gradient(starts, errors, _array(x), _shape(weight)))
    if ctx.needs_input_grad[2]:
        of_bias = torch.from_numpy(errors).sum((0, 1))
    return of_x, of_weight, of_bias


def _pooled_by_torch(ctx: Any, errors: Tensor) -> Gradients:
    given, needs = ctx.saved_tensors, ctx.needs_input_grad
    wanted = [tensor for tensor, is_needed in zip(given, needs, strict=True) if is_needed]
    outputs = F.max_pool2d(F.conv2d(*given), 2).relu()
    gradients = iter(torch.autograd.grad(outputs, wanted, errors, create_graph=True))
    return tuple(next(gradients) if is_needed else None for is_needed in needs)

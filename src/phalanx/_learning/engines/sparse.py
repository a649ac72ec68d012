"""Gradients of a text model with convolutions, on the CPU. Most of what it would multiply is 0, or
has been multiplied already."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from phalanx._learning.engines.general import Loop
from phalanx._learning.engines.text_convolution import text_convolution
from phalanx._learning.model.network import Network, Weights

_REORDERING = {Tensor.transpose, Tensor.permute, torch.transpose, torch.permute}
_PLAIN = (1,), (0,), (1,), 1
"""A convolution's stride, padding, dilation and groups."""


class SparseLoop(Loop):
    """One client after another. An embedding's gradient has only the batch's tokens. A convolution
    multiplies each of them once, and goes back through only the outputs that have an error."""

    steps_in_place = True

    @staticmethod
    def serves(network: Network) -> bool:
        kinds = {type(layer) for layer in network.module.modules()}
        return {nn.Embedding, nn.Conv1d} <= kinds

    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        with _TextKernels():
            return super().outputs(weights, x)

    def _forward(self, tensors: dict[str, Tensor], x: Tensor, key: Tensor) -> Tensor:
        with _TextKernels():
            return super()._forward(tensors, x, key)


class _Texts(NamedTuple):
    """Embedded texts: the vectors of their distinct tokens, and which stands at each place."""

    vectors: Tensor
    places: Tensor


class _Known(dict[int, tuple[Tensor, int, Any]]):
    """What is known of some tensors, for as long as nothing writes to them."""

    def note(self, tensor: Tensor, fact: Any) -> None:
        self[id(tensor)] = tensor, tensor._version, fact

    def of(self, tensor: Tensor) -> Any:
        _, version, fact = self.get(id(tensor), (None, None, None))
        return fact if fact is not None and version == tensor._version else None


class _TextKernels(TorchFunctionMode):
    """A mode in which the layers' plain calls go to `TextConvolution`.

    Every call gives its usual values. The mode only remembers where some came from, so that a
    convolution can read the tokens behind its input, and a maximum need not be taken again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._texts = _Known()
        self._maxima = _Known()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and args[1].is_leaf and not kwargs.get("scale_grad_by_freq"):
            return self._embedded(*args, **kwargs | {"sparse": True})
        if func is torch.conv1d and args[3:] == _PLAIN and _fits(*args[:2]):
            return self._convolved(*args[:3])
        if _is_max_over_time(func, args, kwargs) and (maxima := self._maxima.of(args[0])):
            values, times = maxima
            return torch.return_types.max((values.clone(), times.clone()))
        if func is Tensor.register_hook:  # The gradient must then pass through that tensor.
            self._texts.clear()
            self._maxima.clear()
        result = func(*args, **kwargs)
        if func in _REORDERING and args and (texts := self._texts.of(args[0])):
            self._texts.note(result, texts)
        return result

    def _embedded(self, tokens: Tensor, table: Tensor, **options: Any) -> Tensor:
        distinct, places = tokens.unique(return_inverse=True)
        vectors = F.embedding(distinct, table, **options)
        embedded = F.embedding(places, vectors)
        self._texts.note(embedded, _Texts(vectors, places))
        return embedded

    def _convolved(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, channels, length = x.shape
        texts = self._texts.of(x)
        is_in_order = x.stride() == (length * channels, 1, channels)
        if not (texts and is_in_order and texts.places.shape == (rows, length)):
            places = torch.arange(rows * length).view(rows, length)
            texts = _Texts(x.transpose(1, 2).flatten(0, 1), places)
        outputs, *maxima = text_convolution(texts.vectors, texts.places, weight, bias)
        self._maxima.note(outputs, maxima)
        return outputs


def _fits(x: Tensor, weight: Tensor) -> bool:
    """Whether the kernels can take these. If their shapes clash, torch says so."""
    if not (x.dim() == weight.dim() == 3 and x.dtype == weight.dtype == torch.float32):
        return False
    has_values = bool(x.numel() and weight.numel())
    return has_values and x.shape[1] == weight.shape[1] and x.shape[2] >= weight.shape[2]


def _is_max_over_time(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    if func not in (Tensor.max, torch.max) or not args:
        return False
    options = [*args[1:], *kwargs.values()]
    return len(options) == 1 and type(options[0]) is int and options[0] in (2, -1)

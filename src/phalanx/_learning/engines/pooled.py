"""Gradients of a plain sequence of layers that has pooled convolutions, on the CPU."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional as F

from phalanx._learning.engines.convolutions import pooled_convolution
from phalanx._learning.engines.general import Loop
from phalanx._learning.model.network import Network, Weights
from phalanx._learning.objectives.criterion import Criterion


class Pooled(Loop):
    """One client after another, with each convolution, its pooling and its ReLU as one step."""

    steps_in_place = True

    def __init__(self, network: Network, criterion: Criterion) -> None:
        super().__init__(network, criterion)
        self._layers = list(network.module.named_children())

    @staticmethod
    def serves(network: Network) -> bool:
        """For a model that Layerwise serves: whether it has convolutions, all of that form."""
        layers = list(network.module.children())
        starts = [k for k, layer in enumerate(layers) if isinstance(layer, nn.Conv2d)]
        return bool(starts) and all(_is_pooled(*layers[k : k + 3]) for k in starts)

    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        return self.call(self.network.tensors(weights), x)

    def _forward(self, tensors: dict[str, Tensor], x: Tensor, key: Tensor) -> Tensor:
        return self.call(tensors, x)

    def call(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The model's outputs. They can be differentiated, but not by `torch.func`."""
        x = self.network.call.prepare(x)
        layers = iter(self._layers)
        for name, layer in layers:
            bias = tensors.get(f"{name}.bias")
            if isinstance(layer, nn.Conv2d):
                down, across = map(int, layer.padding)
                x = F.pad(x, (across, across, down, down)) if down or across else x
                x = pooled_convolution(x, tensors[f"{name}.weight"], bias)
                next(layers), next(layers)  # Its pooling and its ReLU.
            elif isinstance(layer, nn.Linear):
                x = F.linear(x, tensors[f"{name}.weight"], bias)
            else:
                x = layer(x)
        return x


def _is_pooled(convolution: nn.Module, *after: nn.Module) -> bool:
    """Whether it is a plain convolution, followed by pooling by 2 and ReLU in either order."""
    by_kind = {type(layer): layer for layer in after}
    if by_kind.keys() != {nn.MaxPool2d, nn.ReLU}:
        return False
    pool = by_kind[nn.MaxPool2d]
    sizes = [(pool.kernel_size, 2), (pool.stride, 2), (pool.padding, 0), (pool.dilation, 1)]
    sizes += [(convolution.stride, 1), (convolution.dilation, 1), (convolution.groups, 1)]
    return not pool.ceil_mode and all(given in (plain, (plain, plain)) for given, plain in sizes)

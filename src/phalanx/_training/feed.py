"""A data set resident on the device, and the steps from stored rows to a model's input."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phalanx._backends import arrays
from phalanx._backends.arrays import Indices
from phalanx._data.dataset import Data


class Feed:
    def __init__(self, data: Data, device: torch.device) -> None:
        self.data, self.device = data, device
        self.x, self.y = self.resident(data.train.x), self.resident(data.train.y)

    def resident(self, array: NDArray[Any]) -> Tensor:
        tensor: Tensor = arrays.to_tensor(array).to(self.device)
        return tensor

    def fetch(self, rows: Indices) -> tuple[Tensor, Tensor]:
        """Training rows, in the shape of `rows`, as attacks see them. Padding gets row 0."""
        index = self.resident(np.maximum(rows, 0).ravel())
        x = self.scaled(self.x.index_select(0, index))
        return x.view(*rows.shape, *self.data.shape), self.y[index].view(rows.shape)

    def scaled(self, x: Tensor) -> Tensor:
        """Pixels in [0, 1]. They stay bytes until a batch is made: a quarter of the memory."""
        return x.float().div_(255) if x.dtype == torch.uint8 else x

    def finished(self, x: Tensor) -> Tensor:
        """The last step before the model."""
        return x

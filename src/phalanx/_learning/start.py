"""First weights that the user gives."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from phalanx._core import arrays
from phalanx.errors import PhalanxError


@dataclass(frozen=True, eq=False)
class Start:
    source: str
    tensors: dict[str, Tensor]

    def __str__(self) -> str:
        return self.source

    @classmethod
    def of(cls, given: Any) -> "Start":
        """From a file, the folder that `out` named, a state dict or a module."""
        if isinstance(given, Start):
            return given
        source = f"<{type(given).__name__}>"
        if isinstance(given, str | os.PathLike):
            source, given = os.fspath(given), _read(Path(given).expanduser())
        state = given.state_dict() if isinstance(given, nn.Module) else given
        if isinstance(state, Mapping) and isinstance(state.get("state_dict"), Mapping):
            state = state["state_dict"]
        if not isinstance(state, Mapping) or not all(hasattr(v, "shape") for v in state.values()):
            raise PhalanxError(
                f"start_from={source} is not a state dict: names, each with a tensor."
            )
        tensors = {name: arrays.to_tensor(state[name]).cpu().clone() for name in sorted(state)}
        if bad := [name for name, tensor in tensors.items() if tensor.isnan().any()]:
            raise PhalanxError(f"{bad[0]} in {source} holds NaN.")
        return cls(source, tensors)

    def apply(self, module: nn.Module) -> None:
        own = module.state_dict(keep_vars=True)
        given = {id(own[name]) for name in self.tensors if name in own}  # One name of tied ones.
        faults = [f"it lacks {name}" for name, tensor in own.items() if id(tensor) not in given]
        faults += [f"the model has no {name}" for name in self.tensors if name not in own]
        faults += [
            f"its {name} has shape {tuple(tensor.shape)}, not {tuple(own[name].shape)}"
            for name, tensor in self.tensors.items()
            if name in own and own[name].shape != tensor.shape
        ]
        if faults:
            raise PhalanxError(
                f"{self.source} does not fit the model: {'; '.join(faults[:3])}. Give the --model "
                "and the data's settings that it was trained with."
            )
        module.load_state_dict(self.tensors, strict=False)


def _read(path: Path) -> Any:
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise PhalanxError(f"There is no file {str(path)!r} to start from.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() == ".npz":
            return dict(np.load(path, allow_pickle=False))
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can make its library raise anything.
        raise PhalanxError(
            f"Cannot read {path} as .safetensors, .npz or a torch file of tensors alone: "
            f"{str(error).split('. ')[0]:.120}."
        ) from None

"""Opening a checkpoint of any supported kind. No code in one is ever run."""

import json
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phalanx._checkpoints.streams import Meter, open_safetensors
from phalanx._core import npy
from phalanx._data import files
from phalanx._updates.tree import BadUpdateError, label, take_apart
from phalanx.errors import PhalanxError

INDEX = ".index.json"
TORCH = (".pt", ".pth", ".bin", ".ckpt")
_USUAL = ("model", "adapter_model", "diffusion_pytorch_model", "pytorch_model")


@dataclass
class Checkpoint:
    tree: Any
    metadata: dict[str, str] = field(default_factory=dict)
    shards: dict[str, str] = field(default_factory=dict)
    """For a folder of safetensors, the file that holds each tensor."""
    folder: Path | None = None


def streams(path: Path) -> bool:
    """Whether it is read in pieces, not loaded whole."""
    if path.is_dir():
        return any(path.glob("*.safetensors"))
    return ".safetensors" in path.name.lower()


def read(path: Path, meter: Meter, key: str | None) -> Checkpoint | BadUpdateError:
    """A fault is returned, since it is the reason to reject this file."""
    try:
        if path.is_dir() or path.name.endswith(INDEX):
            return _folder(path if path.is_file() else _weights_in(path), meter)
        found = _file(path, meter)
        return Checkpoint(_weights(found.tree, key)) if path.suffix.lower() in TORCH else found
    except BadUpdateError as error:
        return error
    except PhalanxError as error:
        return BadUpdateError(str(error).rstrip("."))
    except Exception as error:  # A hostile file can make its library raise anything.
        return BadUpdateError(
            f"it is cut short or damaged ({str(error).split('. ')[0] or type(error).__name__:.120})"
        )


def _weights(tree: Any, key: str | None) -> Any:
    """A training checkpoint keeps the weights beside an optimiser and settings."""
    entries = (
        [k for k, v in tree.items() if isinstance(v, Mapping)] if isinstance(tree, Mapping) else []
    )
    if key is not None:
        if key not in entries:
            raise BadUpdateError(f"it has no entry {key!r} of weights")
        return tree[key]
    try:
        take_apart(tree)
    except BadUpdateError as error:
        hint = f"; if its weights are under one of {entries[:5]}, give --key" if entries else ""
        raise BadUpdateError(f"{error}{hint}") from None
    return tree


def _weights_in(folder: Path) -> Path:
    for pattern in (f"*.safetensors{INDEX}", "*.safetensors", f"*.bin{INDEX}", "*model.bin"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        usual = [path for path in found if path.name.split(".")[0] in _USUAL]
        if len(found) == 1 or len(usual) == 1:
            return (usual or found)[0]
        if found:
            raise BadUpdateError(f"the folder holds {len(found)} {pattern} files, and no one index")
    raise BadUpdateError("the folder holds no safetensors or torch weights")


def _folder(path: Path, meter: Meter) -> Checkpoint:
    promised, names = None, [path.name]
    if path.name.endswith(INDEX):
        promised = json.loads(files.read_bytes(path))["weight_map"]
        names = sorted(set(promised.values()))
    whole = Checkpoint({}, folder=path.parent)
    for name in names:
        if not re.fullmatch(r"\w[\w .+-]*", name) or not (path.parent / name).is_file():
            raise BadUpdateError(f"its index names {name!r:.80}, which is not a file in its folder")
        shard = _file(path.parent / name, meter)
        if twice := whole.tree.keys() & shard.tree.keys():
            raise BadUpdateError(f"{label((min(twice),))} is in two shards")
        whole.tree |= shard.tree
        whole.metadata = whole.metadata or shard.metadata
        whole.shards |= dict.fromkeys(shard.tree if name.endswith(".safetensors") else (), name)
    if absent := (promised or {}).keys() - whole.tree.keys():
        raise BadUpdateError(f"its index names {label((min(absent),))}, which no shard holds")
    return whole


def _file(path: Path, meter: Meter) -> Checkpoint:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return Checkpoint(*open_safetensors(path, meter))
    if suffix not in (".npz", *TORCH):
        raise BadUpdateError(f"its name ends in none of .safetensors, .npz, {', '.join(TORCH)}")
    if suffix == ".npz" or zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            files.check_size(path, size, max(files.allowance(path), 2 * path.stat().st_size))
            if suffix == ".npz":
                return Checkpoint(dict(_array(archive, member) for member in archive.infolist()))
    return Checkpoint(_torch(path))


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[str, Any]:
    name = member.filename.removesuffix(".npy")
    try:
        with archive.open(member) as stream:
            return name, npy.from_bytes(stream.read(member.file_size))
    except ValueError as error:
        raise BadUpdateError(f"{label((name,))} {error}") from None


def _torch(path: Path) -> Any:
    import pickle

    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL ([\w.]+)", str(error))
        what = f"code ({wanted[1]})" if wanted else "more than tensors, or is damaged"
        raise BadUpdateError(f"its pickle holds {what}, so it is not loaded") from None

"""Writing a merged checkpoint: whole, or not at all."""

import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phalanx._checkpoints import companions
from phalanx._checkpoints.reading import INDEX, TORCH, Checkpoint
from phalanx._checkpoints.streams import Writer
from phalanx._core import arrays, atomic
from phalanx._core.arrays import Array, DType
from phalanx._updates import tree
from phalanx._updates.agreement import Electorate
from phalanx._updates.intake import Intake
from phalanx.errors import PhalanxError

Put = Callable[[tree.Path, int, Array], None]
"""Takes a leaf's path, a position in it, and the values from there on."""

FILES = (".safetensors", ".npz", *TORCH)


def _name(path: tree.Path) -> str:
    return ".".join(map(str, path)) or "array"


def check_format(out: Path, intake: Intake) -> None:
    slots, suffix = intake.layout._slots, out.suffix.lower()
    if suffix == ".npz" and any(slot.dtype == arrays.BFLOAT16 for slot in slots.values()):
        raise PhalanxError(f"{out} cannot hold bfloat16: write .safetensors or .pt.")
    if suffix not in TORCH and len(set(map(_name, slots))) < len(slots):
        raise PhalanxError(f"Two nested keys would get one name in {out}: write a .pt file.")


def write(
    out: Path,
    intake: Intake,
    own: Sequence[Checkpoint],
    clients: Sequence[Checkpoint],
    fill: Callable[[Put], None],
) -> None:
    """`fill` computes the result. What is not a weight comes from the server's `own` files
    where they have it, and otherwise from a vote of the accepted `clients`."""
    layout, suffix = intake.layout, out.suffix.lower()
    forms = {
        p: (slot.shape, intake.result_dtype(slot))
        for p, slot in layout._slots.items()
        if slot.kind != "none"
    }
    vote = Electorate(len(clients), max(intake.f - len(intake.rejected), 0))
    with atomic.replacing(out) as draft:
        if suffix in FILES[1:]:
            _in_memory(draft, suffix, intake, forms, fill)
            return
        named = {_name(path): form for path, form in forms.items()}
        metadata = next((each.metadata for each in own if each.metadata or each.folder), None)
        if metadata is None:
            metadata = companions.voted([each.metadata for each in clients], vote, [])
        if suffix in FILES:
            writers = dict.fromkeys(named, Writer(draft, named, metadata))
        else:
            folders = [each for each in own if each.folder][:1]
            voters = (folders, Electorate(1)) if folders else (clients, vote)
            writers = _folder(draft, named, metadata or {"format": "pt"}, *voters)
        twins: dict[tree.Path, list[tree.Path]] = {}
        for alias, path in layout._ties.items():
            twins.setdefault(path, []).append(alias)

        def put(path: tree.Path, first: int, values: Array) -> None:
            for name in map(_name, (path, *twins.get(path, ()))):
                writers[name].put(name, first, values)

        fill(put)


def _in_memory(
    draft: Path, suffix: str, intake: Intake, forms: Mapping[Any, Any], fill: Callable[[Put], None]
) -> None:
    layout = intake.layout
    leaves: dict[Any, Any] = {p: np.empty(*f) for p, f in forms.items() if p not in layout._ties}

    def put(path: tree.Path, first: int, values: Array) -> None:
        leaves[path].reshape(-1)[first : first + len(values)] = arrays.to_host(values)

    fill(put)
    if suffix == ".npz":
        with zipfile.ZipFile(draft, "w") as archive:
            for path in forms:
                with archive.open(f"{_name(path)}.npy", "w", force_zip64=True) as member:
                    np.save(member, leaves[layout._ties.get(path, path)])
        return
    import torch

    kinds = {path: layout._slots[path].kind for path in leaves}
    leaves = {
        p: tree.as_kind(v, "cpu" if kinds[p] == "array" else kinds[p]) for p, v in leaves.items()
    }
    leaves |= {alias: leaves[path] for alias, path in layout._ties.items()}
    with draft.open("wb") as file:
        torch.save(tree.put_together(layout._node, leaves | dict.fromkeys(layout._nones)), file)


def _folder(
    draft: Path,
    named: Mapping[str, tuple[tuple[int, ...], DType]],
    metadata: Mapping[str, str],
    trusted: Sequence[Checkpoint],
    vote: Electorate,
) -> dict[str, Writer]:
    """A Hugging Face folder: the inputs' shards, their index, and the settings beside them."""
    draft.mkdir()
    folders = [each.folder for each in trusted if each.folder is not None]
    for name, content in companions.agreed(folders, vote).items():
        (draft / name).write_bytes(content)
    usual = "adapter_model" if (draft / "adapter_config.json").exists() else "model"
    shards = dict(vote.choice((tuple(sorted(each.shards.items())) for each in trusted), ()))
    if shards.keys() != named.keys():
        shards = dict.fromkeys(named, f"{usual}.safetensors")
    writers = {
        file: Writer(draft / file, {k: v for k, v in named.items() if shards[k] == file}, metadata)
        for file in set(shards.values())
    }
    if len(writers) > 1 or "-of-" in min(writers):
        index = {
            "metadata": {"total_size": sum(w.size for w in writers.values())},
            "weight_map": shards,
        }
        stem = (
            min(writers).removesuffix(".safetensors").split("-0")[0]
            if "-of-" in min(writers)
            else usual
        )
        (draft / f"{stem}.safetensors{INDEX}").write_text(json.dumps(index, indent=2))
    return {name: writers[file] for name, file in shards.items()}

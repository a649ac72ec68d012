"""The IDX files that MNIST and its relatives come in."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx._data.files import read_bytes
from phalanx.errors import PhalanxError

_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_]\w+(\.gz)?", re.I)
Pair = tuple[NDArray[Any], NDArray[Any]]


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """By ("train" or "test", "images" or "labels"). An unpacked file wins over its .gz twin."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and (match := _NAME.fullmatch(path.name)):
            key = "train" if match[1].lower() == "train" else "test", match[2].lower()
            if (
                found.setdefault(key, path).name != path.name.removesuffix(".gz")
                and found[key] != path
            ):
                raise PhalanxError(
                    f"{folder} holds both {found[key].name} and {path.name}: keep one data set in it."
                )
    return found


def read_idx(path: Path) -> NDArray[Any]:
    content = read_bytes(path)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or not content[3]:
        raise PhalanxError(f"{path} is not an IDX file: it does not start with the magic number.")
    start, dtype = 4 + 4 * content[3], np.dtype(_TYPES[content[2]])
    shape = [int.from_bytes(content[k : k + 4], "big") for k in range(4, start, 4)]
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise PhalanxError(
            f"{path} has {len(content):,} bytes, but its header promises {expected:,}: it is cut "
            "short or damaged."
        )
    return (
        np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
    )


def read_idx_folder(folder: Path) -> dict[str, Pair]:
    """Images and labels, under "train", "test" or both."""
    files, parts = idx_files(folder), {}
    for part in sorted({part for part, _ in files}):
        for kind in ("images", "labels"):
            if (part, kind) not in files:
                raise PhalanxError(f"{folder} lacks the IDX file of its {part} {kind}.")
        parts[part] = read_idx(files[part, "images"]), read_idx(files[part, "labels"])
    return parts

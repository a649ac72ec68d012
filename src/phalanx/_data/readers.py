"""Choosing the reader for whatever `--data` names."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from phalanx._data import cifar, downloads, idx, leaf, numeric
from phalanx._data.bundle import Bundle, Entry, is_bundle, open_bundle
from phalanx._data.raw import Options, Parts
from phalanx.errors import PhalanxError

EMBEDDED = Path(__file__).with_name("embedded")
_TABLES = (".csv", ".tsv", ".tab", ".txt", ".data")
_KINDS = ((".npz",), (".json",), (".zip", ".tgz", ".tar"), _TABLES, (".bin", ".pkl", ".pickle"))
"""What a folder is searched for, in this order."""
_PAPERS = re.compile(r"readme|licen[cs]e|notice|class(es)?$|vocab", re.I)


def read(source: Any, options: Options) -> Parts:
    if source is not None and not isinstance(source, str | os.PathLike):
        return numeric.from_objects(source, options)
    path = EMBEDDED if source is None else Path(source).expanduser()
    if not os.path.exists(path):
        if not (name := downloads.known_name(str(source))):
            raise PhalanxError(
                f"There is no file or folder {str(source)!r}, and it is none of the names mnist, "
                "fashion-mnist, cifar10 and cifar100."
            )
        path = downloads.fetch(name)
    if is_bundle(path):
        return _bundle(path, open_bundle(path), options)
    if idx.NAME.fullmatch(path.name):
        raise PhalanxError(f"{path} is one of several IDX files: give the folder that holds them.")
    return _file(PurePosixPath(path.name), Entry.of(path), options)


def _suffix(name: PurePosixPath) -> str:
    return PurePosixPath(name.name.lower().removesuffix(".gz")).suffix


def _file(name: PurePosixPath, entry: Entry, options: Options) -> Parts:
    suffix = _suffix(name)
    if suffix == ".npz":
        return numeric.read_npz(entry, options)
    if suffix == ".json":
        return {"train": leaf.read_leaf([entry], options)}
    if suffix == ".bin":
        return {"train": cifar.read_binary(entry, options)}
    if suffix in (".zip", ".tgz", ".tar") and os.path.isfile(entry.source):
        return read(entry.source, options)
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".jsonl", ".npy", ".pt", ".h5"):
        raise PhalanxError(f"{entry.source}: {suffix} files are not read. Save it as CSV or .npz.")
    content = entry.read()
    pickled = content[:1] == b"\x80" and content[1:2] in (b"\2", b"\3", b"\4", b"\5")
    if pickled or suffix in (".pkl", ".pickle"):
        return {"train": cifar.read_pickled(entry.source, content, options)}
    from phalanx._data.delimited import read_table

    return {"train": read_table(entry.source, content, options)}


def _part(name: PurePosixPath) -> str | None:
    words = re.split(r"[^a-z]+", str(name).lower())
    return next((numeric.PARTS[word] for word in words if word in numeric.PARTS), None)


def _bundle(path: Path, bundle: Bundle, options: Options) -> Parts:
    from phalanx._data import images

    if any(idx.NAME.fullmatch(name.name) for name in bundle):
        return idx.read_folder(bundle, options)
    if any(cifar.NAME.fullmatch(name.name) for name in bundle):
        return cifar.read_folder(bundle, options)
    if 2 * sum(map(images.is_image, bundle)) > len(bundle):
        return images.read_folder(bundle, options)
    for suffixes in _KINDS:
        names = [n for n in bundle if _suffix(n) in suffixes and not _PAPERS.match(n.stem)]
        groups: dict[str | None, list[PurePosixPath]] = {}
        for name in names:
            groups.setdefault(_part(name), []).append(name)
        if len(names) == 1:
            return _file(names[0], bundle[names[0]], options)
        if suffixes == (".json",) and names and (len(groups) == 1 or None not in groups):
            return {
                part or "train": leaf.read_leaf([bundle[name] for name in own], options)
                for part, own in groups.items()
            }
        if names:
            return _named_parts(path, bundle, groups, options)
    raise PhalanxError(
        f"{path} holds no data in a known form: IDX, CIFAR, .npz, LEAF JSON, CSV or TSV files, or "
        "a folder of images for each class."
    )


def _named_parts(
    path: Path, bundle: Bundle, groups: dict[str | None, list[PurePosixPath]], options: Options
) -> Parts:
    others = groups.pop(None, [])
    if not groups or any(len(own) > 1 for own in groups.values()):
        names = sorted(str(name) for own in (others, *groups.values()) for name in own)
        raise PhalanxError(
            f"{path} holds several data files ({', '.join(names[:8])}). Give one, or name them "
            "train and test."
        )
    if others:
        options.notes.append(f"{path}: left out {', '.join(map(str, others))}.")
    parts: Parts = {}
    for part in filter(groups.__contains__, ("train", "validation", "test")):
        name = groups[part][0]
        parts[part] = next(iter(_file(name, bundle[name], options).values()))
        options = options.matching(parts[part])
    return parts

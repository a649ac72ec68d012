"""Choosing the reader for whatever `--data` names."""

import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from phalanx._data import cifar, downloads, idx, leaf, numeric, objects
from phalanx._data.bundle import Bundle, Entry, is_bundle, open_bundle
from phalanx._data.layouts import class_count, part_of, site_of
from phalanx._data.raw import Cells, Options, Parts, Raw, UnlabelledError
from phalanx.errors import PhalanxError, warn

EMBEDDED = Path(__file__).with_name("embedded")
_ARCHIVES, _JSON = (".zip", ".tgz", ".tar"), (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".txt", ".data", ".train", ".test")
_OTHER_TABLES = (".xlsx", ".parquet", ".jsonl", ".ndjson", ".arff", ".libsvm", ".svm")
_KINDS = ((".npz",), _ARCHIVES, _TABLES, (".bin", ".pkl", ".pickle"), _OTHER_TABLES, (".json",))
"""What a folder is searched for, in this order."""
_PAPERS = re.compile(r"readme|licen[cs]e|notice|class(es)?$|vocab", re.I)
Groups = dict[str | None, list[PurePosixPath]]


def read(source: Any, options: Options) -> Parts:
    parts = _read(source, options)
    if not any(raw.columns for raw in parts.values()):
        return parts
    from phalanx._data.named_files import resolved

    for name in sorted(parts, key=lambda name: name != "train"):
        parts[name] = resolved(parts[name], options)
        options = options.matching(parts[name])
    return parts


def _read(source: Any, options: Options) -> Parts:
    if source is not None and not isinstance(source, str | os.PathLike):
        return objects.read(source, options)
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
    return PurePosixPath(re.sub(r"\.(gz|bz2|xz)$", "", name.name.lower())).suffix


def _file(name: PurePosixPath, entry: Entry, options: Options) -> Parts:
    suffix, source = _suffix(name), entry.source
    if suffix == ".npz":
        return numeric.read_npz(entry, options)
    if suffix == ".json" and leaf.is_leaf(entry):
        return {"train": leaf.read_leaf([entry], options)}
    if suffix == ".bin":
        return {"train": cifar.read_binary(entry, options)}
    if suffix in _ARCHIVES and os.path.isfile(source):
        return _read(source, options)
    if suffix in (".xls", ".ods", ".npy", ".pt", ".h5"):
        raise PhalanxError(f"{source}: {suffix} files are not read. Save it as CSV, .xlsx or .npz.")
    from phalanx._data import formats, long_tables
    from phalanx._data.table import rows_of

    if suffix in (".xlsx", ".xlsm"):
        return _workbook(entry, options)
    if suffix in (".parquet", ".pq"):
        return {"train": rows_of(formats.parquet(source, entry.read()), options)}
    if suffix in _JSON:
        return {"train": rows_of(formats.json_rows(source, entry.read(), options), options)}
    if suffix == ".txt" and options.by_line and options.user_column is None:
        return {"train": rows_of(formats.lines(source, entry.read(), options), options)}
    pickled = suffix in (".pkl", ".pickle")
    found = entry.read() if pickled else long_tables.read(entry, options)
    if not isinstance(found, bytes):
        return {"train": rows_of(found, options)}
    if pickled or re.match(b"\x80[\2-\5]", found):
        return {"train": cifar.read_pickled(source, found, options)}
    return {"train": rows_of(formats.text(source, found, options), options)}


def _workbook(entry: Entry, options: Options) -> Parts:
    from phalanx._data import delimited, formats, table

    pages = formats.workbook(entry.source, entry.read())
    named = (
        {part_of(name): name for name in pages}
        if len(pages) > 1
        else {"train": next(iter(pages), "")}
    )
    if not pages or "train" not in named:
        raise PhalanxError(
            f"{entry.source} has data in {len(pages)} sheets {list(pages)}. "
            "Keep one, or call them train and test."
        )
    parts: Parts = {}
    for part in filter(named.__contains__, ("train", "validation", "test")):
        form = f"the sheet {named[part]!r}"
        sheet = delimited.sheet_of(entry.source, pages.pop(named[part]), form, False, options)
        parts[part] = table.rows_of(sheet, options)
        options = options.matching(parts[part])
    if pages:
        options.notes.append(f"{entry.source}: left out the sheets {list(pages)}.")
    return parts


def _bundle(path: Path, bundle: Bundle, options: Options) -> Parts:
    from phalanx._data import class_folders, images

    if any(idx.NAME.fullmatch(name.name) for name in bundle):
        return idx.read_folder(bundle, options)
    if any(cifar.NAME.fullmatch(name.name) for name in bundle):
        return cifar.read_folder(bundle, options)
    data = [name for name in bundle if not _PAPERS.match(name.stem)]
    pictures = list(filter(images.is_image, bundle))
    documents = [name for name in data if _suffix(name) == ".json"]
    arrays = any(_suffix(name) == ".npz" for name in data)
    if not arrays and (users := [name for name in documents if leaf.is_leaf(bundle[name])]):
        return _leaf(path, bundle, users, options)
    tables = [name for name in data if _suffix(name) in (*_TABLES, *_OTHER_TABLES)]
    classes = class_count(pictures)
    if 2 * len(pictures) > len(bundle) and (classes > 1 or not tables or not options.labelled):
        return class_folders.read(str(path), bundle, pictures, options)
    texts = [name for name in bundle if name.suffix.lower() == ".txt" and len(name.parts) > 1]
    if 2 * len(texts) > len(bundle) and len(texts) > 3 * class_count(texts) > 3:
        return class_folders.read(str(path), bundle, texts, options)
    for suffixes in _KINDS:
        names = [name for name in data if _suffix(name) in suffixes]
        if len(names) == 1:
            return _file(names[0], bundle[names[0]], options)
        if names:
            return _named_parts(path, bundle, _grouped(names), options)
    raise PhalanxError(
        f"{path} holds no data in a known form: IDX, CIFAR, .npz, LEAF JSON, tables, or a folder "
        "of images or texts for each class."
    )


def _grouped(names: list[PurePosixPath]) -> Groups:
    groups: Groups = {}
    for name in names:
        groups.setdefault(part_of(name), []).append(name)
    return groups


def _leaf(path: Path, bundle: Bundle, names: list[PurePosixPath], options: Options) -> Parts:
    """LEAF's own folder keeps the rows from before the split too."""
    groups: Groups = _grouped(names) if len(names) > 1 else {None: names}
    if len(groups) > 1 and None in groups:
        if not {"train", "test"} <= groups.keys():
            return _named_parts(path, bundle, groups, options)
        options.notes.append(f"{path}: left out {', '.join(map(str, groups.pop(None)[:8]))}.")
    return {
        part or "train": leaf.read_leaf([bundle[name] for name in own], options)
        for part, own in groups.items()
    }


def _named_parts(path: Path, bundle: Bundle, groups: Groups, options: Options) -> Parts:
    if "train" not in groups and None in groups and (options.by_site or len(groups[None]) == 1):
        groups["train"] = groups.pop(None)
    others = groups.pop(None, [])
    if not groups or (not options.by_site and any(len(own) > 1 for own in groups.values())):
        names = sorted(str(name) for own in (others, *groups.values()) for name in own)
        raise PhalanxError(
            f"{path} holds several data files ({', '.join(names[:8])}). Give one, or name them "
            "train and test. If each is one client's, give --partition natural."
        )
    if others:
        options.notes.append(f"{path}: left out {', '.join(map(str, others))}.")
    parts: Parts = {}
    for part in filter(groups.__contains__, ("train", "validation", "test")):
        raws = {}
        try:
            for name in groups[part]:
                raws[name] = next(iter(_file(name, bundle[name], options).values()))
                options = options.matching(raws[name])
        except UnlabelledError as error:
            if part == "train":
                raise
            warn(f"{error} It is left out.")
            continue
        sited = len(groups.get("train", ())) > 1 or len(raws) > 1
        parts[part] = _joined(str(path), raws) if sited else raws[name]
    return parts


def _joined(source: str, raws: dict[PurePosixPath, Raw]) -> Raw:
    """Each file is one user."""
    from phalanx._data.cells import as_strings

    def joined(parts: list[Any]) -> Any:
        if len({part.dtype == object for part in parts}) > 1:
            parts = [
                as_strings(part if part.dtype == object else part.astype(float)) for part in parts
            ]
        return np.concatenate(parts)

    first, *_ = own = list(raws.values())
    for raw in own:
        alike = set(raw.columns or ()) == set(first.columns or ())
        if not alike or (not first.columns and raw.x.shape[1:] != first.x.shape[1:]):
            raise PhalanxError(f"{raw.source} does not have the columns of {first.source}.")
    x = (
        Cells(
            [joined([r.x.column((r.columns or ()).index(n)) for r in own]) for n in first.columns]
        )
        if first.columns
        else joined([raw.x for raw in own])
    )
    labels = None if first.labels is None else joined([raw.labels for raw in own])
    users = np.repeat(list(map(site_of, raws)), list(map(len, own)))
    return replace(first, source=source, x=x, labels=labels, users=users, lines=None)

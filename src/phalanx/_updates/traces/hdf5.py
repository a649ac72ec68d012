"""HDF5 trace sets: one table of samples (eShard's `.ets`), or one dataset a trace (pyecsca)."""

import functools
import pickletools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx._updates.traces.lazy import FileArray, Opened
from phalanx._updates.traces.rows import as_fields, common_length
from phalanx.errors import PhalanxError, import_extra

h5py: Any = import_extra("h5py", "traces")

_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("BININT", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE", "BINBYTES")


class _Samples(FileArray):
    def __init__(self, path: Path, shape: Any, dtype: Any, read: Callable[..., Any]) -> None:
        self.path, self.shape, self.dtype, self._read = path, shape, dtype, read

    def read(self, top: int, bottom: int, lo: int, hi: int) -> NDArray[Any]:
        try:
            values = self._read((slice(top, bottom), slice(lo, hi)))
        except OSError as error:
            raise PhalanxError(f"{self.path} is damaged: {error}.") from None
        return np.asarray(values, self.dtype).reshape(bottom - top, hi - lo)


def _plain(value: Any) -> Any:
    """pyecsca pickles its attributes. They are never unpickled: one that is a single number or
    string is read off its opcodes, and any other stays raw bytes."""
    if not isinstance(value, np.void):
        return value
    try:
        steps = [
            step for step in pickletools.genops(value.tobytes()) if step[0].name not in _FRAMING
        ]
    except ValueError:
        steps = []
    if len(steps) == 1 and (name := steps[0][0].name) in _CONSTANTS:
        return _CONSTANTS[name]
    if len(steps) == 1 and name.removeprefix("SHORT_").startswith(_LITERALS):
        return steps[0][1]
    return value.tobytes()


def _member(path: Path, group: Any, name: str) -> Any:
    """A file may point into any other on the machine; that is not followed."""
    item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
        raise PhalanxError(f"{path}: {name!r} is a link to data elsewhere, which is not followed.")
    return item


def _column(dataset: Any) -> NDArray[Any]:
    values = (
        dataset.asstr(errors="replace")[:] if h5py.check_string_dtype(dataset.dtype) else dataset[:]
    )
    return np.asarray(values[:, 0] if values.shape[1:] == (1,) else values)


def open_hdf5(path: Path, ragged: str) -> Opened:
    file = h5py.File(path, "r")
    if "traces" not in file:
        raise PhalanxError(f"{path} has no /traces. It holds: {', '.join(file) or 'nothing'}.")
    traces, meta = _member(path, file, "traces"), {k: _plain(v) for k, v in file.attrs.items()}
    if isinstance(traces, h5py.Group):
        return _one_for_each(path, traces, meta, ragged)
    if traces.ndim != 2:
        raise PhalanxError(f"{path}: /traces has shape {traces.shape}, but a stack is n × d.")
    fields: dict[str, Any] = {}
    group = _member(path, file, "metadata") if "metadata" in file else None
    if isinstance(group, h5py.Dataset) and group.shape[:1] == traces.shape[:1]:
        fields = {k: functools.partial(group.__getitem__, k) for k in group.dtype.names or ()}
    elif isinstance(group, h5py.Group):
        meta |= {k: _plain(v) for k, v in group.attrs.items()}
        for name in group:
            if isinstance(item := _member(path, group, name), h5py.Dataset):
                if item.shape[:1] == traces.shape[:1]:
                    fields[name] = functools.partial(_column, item)
                else:
                    meta[name] = item[()]
    return _Samples(path, traces.shape, traces.dtype, traces.__getitem__), meta, fields


def _one_for_each(path: Path, group: Any, meta: dict[str, Any], ragged: str) -> Opened:
    names, lengths, dtypes, metas = list(group), [], set(), []
    for name in names:
        item = _member(path, group, name)
        if not isinstance(item, h5py.Dataset) or item.ndim != 1:
            raise PhalanxError(f"{path}: /traces/{name} is not one line of samples.")
        lengths.append(len(item))
        dtypes.add(item.dtype)
        metas.append({key: _plain(value) for key, value in item.attrs.items()})
    shape = len(names), common_length(lengths, ragged, f" of {path}")

    def read(place: tuple[slice, slice]) -> list[Any]:
        return [group[name][place[1]] for name in names[place[0]]]

    fields: dict[str, Any] = {name: values.view for name, values in as_fields(metas).items()}
    return _Samples(path, shape, np.result_type(*dtypes), read), meta, fields

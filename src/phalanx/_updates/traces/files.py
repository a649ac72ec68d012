"""Opening `.npy` and Inspector `.trs` files, and choosing the reader."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx._core import npy
from phalanx._updates.traces.lazy import FileArray, Opened, Records, Transposed
from phalanx.errors import PhalanxError, import_extra

_PARAMETERS = {"BYTE": "u1", "SHORT": "<i2", "INT": "<i4", "LONG": "<i8", "FLOAT": "<f4"}
_PARAMETERS |= {"DOUBLE": "<f8", "BOOL": "?"}


def open_traces(given: str | os.PathLike[str], ragged: str) -> Opened:
    path = Path(given)
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic == b"\x93NUMPY" or path.suffix.lower() == ".npy":
            return _open_npy(path), {}, {}
        if magic.startswith(b"\x89HDF") or path.suffix.lower() in (".h5", ".hdf5", ".ets"):
            from phalanx._updates.traces.hdf5 import open_hdf5

            return open_hdf5(path, ragged)
    except OSError as error:
        raise PhalanxError(f"Cannot read {path}: {error.strerror or error}.") from None
    if path.suffix.lower() == ".trs":
        return _open_trs(path)
    raise PhalanxError(f"{path} is not a .npy, HDF5 (.ets, .h5) or .trs file.")


def _open_npy(path: Path) -> FileArray:
    try:
        with path.open("rb") as file:
            shape, fortran, dtype, offset = npy.read_header(file, path.stat().st_size)
    except ValueError as error:
        raise PhalanxError(f"{path} {error}.") from None
    if len(shape) != 2:
        raise PhalanxError(f"{path} has shape {shape}, but a stack is n × d.")
    n, d = shape[::-1] if fortran else shape
    records = Records(path, offset, d * dtype.itemsize, (n, d), dtype)
    return Transposed(records) if fortran else records


def _open_trs(path: Path) -> Opened:
    """The library reads the header. Each record is a title, parameters, then samples."""
    trsfile = import_extra("trsfile", "traces")
    try:
        with trsfile.open(os.fspath(path), "r", ignore_unknown_tags=True) as traces:
            headers = {k.name: v for k, v in traces.get_headers().items() if hasattr(k, "name")}
            start, stride = traces.engine.traceblock_offset, traces.engine.trace_length
    except Exception as error:  # It has no error class of its own.
        raise PhalanxError(f"{path} is cut short, or not a .trs file: {error}.") from None
    n, title, data = (headers.get(k, 0) for k in ("NUMBER_TRACES", "TITLE_SPACE", "LENGTH_DATA"))

    def field(offset: int, length: int, kind: str) -> NDArray[Any]:
        if kind not in _PARAMETERS:
            raw = Records(path, start + offset, stride, (n, 1), np.dtype(f"S{length}"))[:, 0]
            return np.char.decode(raw, "utf-8", "replace")
        values = Records(path, start + offset, stride, (n, length), np.dtype(_PARAMETERS[kind]))[:]
        return np.asarray(values[:, 0] if length == 1 else values)

    places = {
        name: (title + each.offset, each.length, each.param_type.name)
        for name, each in headers.get("TRACE_PARAMETER_DEFINITIONS", {}).items()
    } or {"LEGACY_DATA": (title, data, "BYTE")}
    places.setdefault("title", (0, title, "STRING"))
    fields = {name: functools.partial(field, *place) for name, place in places.items() if place[1]}
    meta = {k: v for k, v in headers.items() if isinstance(v, int | float | str)}
    meta |= {k: v.value for k, v in headers.get("TRACE_SET_PARAMETERS", {}).items()}
    dtype = np.dtype(headers["SAMPLE_CODING"].format).newbyteorder("<")
    samples = Records(path, start + title + data, stride, (n, headers["NUMBER_SAMPLES"]), dtype)
    return samples, meta, dict(fields)

"""The header of NumPy's `.npy` format, checked before anything is allocated for it."""

import io
import math
import tokenize
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int


def read_header(file: IO[bytes], size: int) -> Header:
    """Raises a ValueError that says what is wrong."""
    try:
        first = npy.read_magic(file) == (1, 0)
        read: Any = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise ValueError("is not in NumPy's format") from None
    if dtype.hasobject:
        raise ValueError("holds pickled objects, which are never loaded")
    promised = file.tell() + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or promised != size:
        raise ValueError(f"has {size:,} bytes, but its header promises {promised:,}")
    return Header(shape, fortran, dtype, file.tell())


def from_bytes(content: bytes) -> NDArray[Any]:
    """A read-only view of `content`."""
    shape, fortran, dtype, offset = read_header(io.BytesIO(content), len(content))
    values = np.frombuffer(content, dtype, math.prod(shape), offset)
    return values.reshape(shape, order="F" if fortran else "C")

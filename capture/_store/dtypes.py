"""TensorFlow's dtype names, as NumPy holds them and as Zarr stores them."""

from __future__ import annotations

import functools
import re
from typing import Any

import ml_dtypes
import numpy as np

_ZARR = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_NARROW = re.compile(r"bfloat16|float[468]_e\w+|u?int[124]")


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype of a value that is read back. Quantized integers come back as plain ones."""
    if name == "string":
        return np.dtype(object)
    if _ZARR.fullmatch(name.removeprefix("q")):
        return np.dtype(name.removeprefix("q"))
    if _NARROW.fullmatch(name) and hasattr(ml_dtypes, name):
        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return narrow
    raise ValueError(f"the dtype {name!r} is not known")


def portable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Arrow, pandas and plain NumPy have no bfloat16 or the like, so those widen, exactly."""
    if not _NARROW.fullmatch(dtype.name):
        return dtype
    return np.dtype(np.float32 if "float" in dtype.name else np.int8)


@functools.cache
def stored_dtype(name: str) -> np.dtype[Any]:
    """The dtype in Zarr: the same, or where Zarr has none, the unsigned integer that holds its bits."""
    dtype = numpy_dtype(name)
    return dtype if _ZARR.fullmatch(dtype.name) else np.dtype(f"u{dtype.itemsize}")

"""Strings, ragged and sparse values as bytes: their parts as `.npy` files, one after another."""

from __future__ import annotations

import io

import numpy as np
from numpy.lib import format as npy

from capture._core.record import Array, Ragged, Sparse
from capture._store.dtypes import numpy_dtype, stored_dtype

Value = Array | Ragged | Sparse


def dense(value: Array | Sparse) -> Array:
    return value.to_dense() if isinstance(value, Sparse) else value


def stored_elements(value: Value) -> Array:
    """A value's elements as they are stored. A sparse value has one for each index, even one that repeats."""
    return value if isinstance(value, np.ndarray) else value.values


def pack(value: Value, dtype: str) -> bytes:
    items = stored_elements(value)
    if dtype == "string":
        strings = [item.encode() if isinstance(item, str) else item for item in items.flat]
        lengths = np.array([len(item) for item in strings], np.int64).reshape(items.shape)
        parts = [lengths, np.frombuffer(b"".join(strings), np.uint8)]
    else:
        parts = [items.view(stored_dtype(dtype))]
    if isinstance(value, Ragged):
        parts += value.row_splits
    elif isinstance(value, Sparse):
        parts.append(value.indices)
    out = io.BytesIO()
    for part in parts:
        npy.write_array(out, np.asarray(part, order="C"), allow_pickle=False)
    return out.getvalue()


def unpack(data: bytes, kind: str, dtype: str, shape: tuple[int, ...]) -> Value:
    source, parts = io.BytesIO(data), []
    while source.tell() < len(data):
        parts.append(npy.read_array(source, allow_pickle=False))
    if dtype == "string":
        lengths, text, *rest = parts
        joined, stops = text.tobytes(), np.cumsum(lengths).tolist()
        items: Array = np.empty(lengths.size, object)
        items[:] = [joined[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
        items = items.reshape(lengths.shape)
    else:
        first, *rest = parts
        items = first.view(numpy_dtype(dtype))
    if kind == "ragged":
        return Ragged(items, tuple(rest))
    if kind == "sparse":
        (indices,) = rest
        return Sparse(indices, items, shape)
    return items

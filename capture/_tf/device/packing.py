"""Where the tensors of a compiled write lie in a buffer, and their way there and back, bit for bit."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._tf import internals
from capture._tf.device.buffer import ROW, StorageType
from capture._tf.device.layout import Part, Shape, WriteLayout
from capture._tf.device.values import likely_size
from capture._tf.internals import Tensor

#: A header begins with these. Then come the shapes that were not known while tracing.
LAYOUT, STAMP, WANTED = range(3)
SHAPES = 3

_JOINED = 2048  # elements, below which the copy that joins a tensor to others costs less than a kernel


class Span(NamedTuple):
    """Tensors that one op writes, end to end, and then padding to a whole row."""

    storage: StorageType
    parts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class BufferLayout(WriteLayout):
    @functools.cached_property
    def header_size(self) -> int:
        return SHAPES + sum(part.shape_words for part in self.parts)

    @functools.cached_property
    def header_rows(self) -> int:
        return whole_rows(self.header_size)

    @functools.cached_property
    def spans(self) -> list[Span]:
        """The small tensors of each carrier, and then each large one. So a large one can't crowd them out."""
        small, large = defaultdict(list), []
        for index, part in enumerate(self.parts):
            if part.shape_only:
                continue
            if likely_size(part.shape) < _JOINED:
                small[storage_type(part.dtype)].append(index)
            else:
                large.append(Span(storage_type(part.dtype), (index,)))
        return [*(Span(storage, tuple(parts)) for storage, parts in small.items()), *large]


def whole_rows(elements: int) -> int:
    return (elements + ROW - 1) // ROW


def storage_type(dtype: np.dtype[Any]) -> StorageType:
    plain = _plain(dtype)
    if plain.itemsize == 8:
        return StorageType.FLOAT64 if plain.kind == "f" else StorageType.INT64
    return {1: StorageType.UINT8, 2: StorageType.UINT16, 4: StorageType.UINT32}[plain.itemsize]


def packed_size(part: Part, size: int) -> int:
    """The elements of its carrier that this many of a part's own take."""
    return size * 2 if part.dtype.kind == "c" else size


def pack(tensor: Tensor, part: Part) -> list[Tensor]:
    """Vectors of its carrier. A complex tensor gives all its real parts, and then all its imaginary ones."""
    flat = tensor if tensor.shape.rank == 1 else tf.raw_ops.Reshape(tensor=tensor, shape=[-1])
    if not part.shape_words:
        # The shape may be only the user's word, given with `set_shape`, for one that depends on the data.
        flat = tf.raw_ops.Slice(input=flat, begin=[0], size=[part.known_size])
    planes = [tf.math.real(flat), tf.math.imag(flat)] if flat.dtype.is_complex else [flat]
    storage = tf.as_dtype(storage_type(part.dtype).dtype)
    if storage.size == 8:
        return [tf.cast(plane, storage) for plane in planes]
    return [tf.bitcast(tf.cast(plane, _plain(part.dtype)), storage) for plane in planes]


def unpack(elements: Array, part: Part, shape: Shape) -> Array:
    """`(records, *shape)` values, from a row of carrier elements for each record that begins with theirs."""
    size = math.prod(shape)
    plain = elements[:, : packed_size(part, size)].view(_plain(part.dtype))
    if part.dtype.kind == "c":
        plain = np.stack([plain[:, :size], plain[:, size:]], axis=2).view(part.dtype)
    return plain.reshape(len(elements), *shape).astype(part.dtype, copy=False)


def as_rows(vectors: Sequence[Tensor], *, dynamic: bool = False) -> tuple[Tensor, Tensor]:
    """The vectors end to end, as a matrix of whole rows, and how many of those they reach into.

    If their lengths are `dynamic`, the matrix is as large as they can be.
    """
    joined = tf.concat(vectors, 0) if len(vectors) > 1 else vectors[0]
    rows = (tf.size(joined, tf.int32) + ROW - 1) // ROW
    whole = internals.with_padding(joined) if dynamic else joined
    return tf.reshape(tf.pad(whole, [[0, -tf.size(whole, tf.int32) % ROW]]), [-1, ROW]), rows


@functools.cache
def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A real type that holds each value of `dtype`, and that TensorFlow can bitcast."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    return dtype

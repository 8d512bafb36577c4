"""Any numeric tensor as 32-bit words, and back, bit for bit."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from capture._record import Array
from capture._spec import HIGHEST_RANK
from capture._tf import internals

WORD = 4  # bytes
PAGE = 64  # words; a write takes whole pages
PAGE_BYTES = PAGE * WORD
LIKELY_EXTENT = 32  # of an unknown axis, where a trace must guess what is large


class Told(enum.Enum):
    """What a header says of a tensor at run time."""

    NOTHING = enum.auto()
    SIZE = enum.auto()  # its number of words, which fixes its one unknown axis
    SHAPE = enum.auto()  # its number of words unless it is hollow, then its shape
    RANK = enum.auto()  # the same, with its rank before its shape, which is padded


@dataclass(frozen=True)
class Part:
    """How one tensor lies in a buffer."""

    dtype: np.dtype[Any]
    carrier: np.dtype[Any]  # `dtype`, or a wider one for the few that TensorFlow can't bitcast
    shape: tuple[int | None, ...] | None
    hollow: bool  # only its shape is recorded
    told: Told

    @property
    def tells_size(self) -> bool:
        return self.told is not Told.NOTHING and not self.hollow

    @property
    def tells_shape(self) -> bool:
        return self.told in (Told.SHAPE, Told.RANK)

    @property
    def header_size(self) -> int:
        return self.tells_size + self.tells_shape * (
            1 + HIGHEST_RANK if self.shape is None else len(self.shape)
        )

    @property
    def known_bytes(self) -> int:
        """Its size, with each unknown axis taken as 1."""
        return (
            0
            if self.hollow
            else math.prod(n for n in self.shape or () if n is not None) * self.carrier.itemsize
        )

    @property
    def known_words(self) -> int:
        return -(-self.known_bytes // WORD)

    def read(self, header: Iterator[int]) -> tuple[int, tuple[int, ...]]:
        """Its number of words and its shape, from its share of a header."""
        told = list(itertools.islice(header, self.header_size))
        words = told.pop(0) if self.tells_size else self.known_words
        if self.told is Told.RANK:
            return words, tuple(told[1 : 1 + told[0]])
        if self.told is Told.SHAPE:
            return words, tuple(told)
        return words, tuple(words * WORD // self.known_bytes if n is None else n for n in self.shape or ())

    def view(self, rows: Array, shape: tuple[int, ...]) -> Array:
        """The values in `rows`, which has the bytes of one record from the start of each row."""
        if self.hollow:
            return np.broadcast_to(np.zeros((), self.dtype), (len(rows), *shape))
        values = rows[:, : math.prod(shape) * self.carrier.itemsize].view(self.carrier)
        return values.reshape(len(rows), *shape).astype(self.dtype, copy=False)


@dataclass(frozen=True)
class Encoded:
    """Some tensors, as they lie in a buffer."""

    parts: tuple[Part, ...]
    header: list[Any]  # int32 vectors
    #: By part, a vector of float32 for what is one, else of int32. They only ever get copied.
    words: dict[int, Any]


def encode(tensors: Sequence[Any], hollow: Sequence[bool], *, compiled: bool) -> Encoded:
    """Ops that serve many tensors are preferred, since each one adds to the time to trace and to run."""
    parts = [_describe(tensor, compiled, empty) for tensor, empty in zip(tensors, hollow, strict=True)]
    flat_shape = tf.constant([-1])
    stored = _rejoined({index: tensors[index] for index, part in enumerate(parts) if not part.hollow})
    words = {index: _to_words(tensor, parts[index], flat_shape, compiled) for index, tensor in stored.items()}
    sizes = shapes_of({index: vector for index, vector in words.items() if parts[index].tells_size})
    shapes = shapes_of({index: tensors[index] for index, part in enumerate(parts) if part.tells_shape})
    header = []
    for index, part in enumerate(parts):
        if part.tells_size:
            header.append(sizes[index])
        if part.told is Told.SHAPE:
            header.append(shapes[index])
        elif part.told is Told.RANK:
            padded = tf.concat([tf.shape(shapes[index], tf.int32), shapes[index], [0] * HIGHEST_RANK], 0)
            header.append(padded[: 1 + HIGHEST_RANK])
    return Encoded(tuple(parts), header, words)


def shapes_of(tensors: dict[int, Any]) -> dict[int, Any]:
    shapes: dict[int, Any] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        alike = {index: tensor for index, tensor in tensors.items() if tensor.dtype == dtype}
        shapes.update(zip(alike, tf.shape_n(list(alike.values()), tf.int32), strict=True))
    return shapes


def _rejoined(tensors: dict[int, Any]) -> dict[int, Any]:
    """The same words in fewer tensors: a run of all the rows of `split_rows` gives way to their matrix."""
    joined = {}
    for _, run in itertools.groupby(tensors.items(), lambda item: id(_matrix_of(item[1]))):
        rows = dict(run)
        matrix = _matrix_of(rows[min(rows)])
        joined.update({min(rows): matrix} if matrix is not None and len(rows) == matrix.shape[0] else rows)
    return joined


def split_rows(matrix: Any) -> list[Any]:
    """The rows of a matrix of floats. If they are shorter than a page and kept in order, they cost no op."""
    rows = list(tf.unstack(matrix))
    for row in rows:
        row._capture_matrix = matrix
    return rows


def _matrix_of(tensor: Any) -> Any:
    return getattr(tensor, "_capture_matrix", None)


def _describe(tensor: Any, compiled: bool, hollow: bool) -> Part:
    dtype = np.dtype(tensor.dtype.base_dtype.as_numpy_dtype)
    dtype = dtype[0] if dtype.names else dtype  # quantized types are structured
    narrow = dtype.itemsize == 1 and dtype not in (np.bool_, np.int8, np.uint8)  # float8 and int4
    carrier = np.dtype(np.float32 if tensor.dtype.is_floating else np.int8) if narrow else dtype
    if tensor.shape.rank is None:
        return Part(dtype, carrier, None, hollow, Told.RANK)
    shape = tuple(tensor.shape.as_list())
    known = Part(dtype, carrier, shape, hollow, Told.SIZE).known_bytes
    sized = shape.count(None) == 1 and known > 0 and known % WORD == 0 and not compiled
    return Part(
        dtype,
        carrier,
        shape,
        hollow,
        Told.NOTHING if None not in shape else Told.SIZE if sized else Told.SHAPE,
    )


def _to_words(tensor: Any, part: Part, flat_shape: Any, compiled: bool) -> Any:
    flat = tensor if tensor.shape.rank == 1 else tf.raw_ops.Reshape(tensor=tensor, shape=flat_shape)
    if compiled:
        # XLA can do little with a size that depends on the data, so such a tensor is stored with its padding.
        flat = internals.with_padding(flat)
        if part.told is Told.NOTHING:  # which may be only the user's word, given with `set_shape`
            flat = tf.slice(flat, [0], [tensor.shape.num_elements()])
    if part.carrier != part.dtype or flat.dtype == tf.bool:
        flat = tf.cast(flat, tf.uint8 if flat.dtype == tf.bool else part.carrier)
    elif flat.dtype.is_complex and compiled:
        flat = tf.stack([tf.math.real(flat), tf.math.imag(flat)], axis=1)
    if (packed := WORD // flat.dtype.size) > 1:
        flat = tf.bitcast(flat, tf.uint8 if packed == 4 else tf.uint16)
        if part.known_bytes % WORD:
            flat = tf.concat([flat, tf.zeros([-tf.size(flat, tf.int32) % packed], flat.dtype)], 0)
        flat = tf.reshape(flat, [-1, packed])
    if flat.dtype not in (tf.float32, tf.int32):
        flat = tf.bitcast(flat, tf.int32)
    return flat if flat.shape.rank == 1 else tf.reshape(flat, [-1])

"""Any numeric tensor as 32-bit words, and back, bit for bit."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from capture._device import internals
from capture._record import Array
from capture._spec import HIGHEST_RANK

WORD = 4


class Told(enum.Enum):
    """What a header says of a tensor at run time."""

    NOTHING = enum.auto()
    SIZE = enum.auto()  # its number of words, which fixes its one unknown axis
    SHAPE = enum.auto()  # its number of words, then its shape
    RANK = enum.auto()  # its number of words, its rank, then its shape, padded


@dataclass(frozen=True)
class Part:
    """How one tensor lies in a buffer."""

    dtype: np.dtype[Any]
    carrier: np.dtype[Any]  # `dtype`, or a wider one for the few that TensorFlow can't bitcast
    shape: tuple[int | None, ...] | None
    hollow: bool  # only its shape is recorded
    told: Told

    @property
    def header_size(self) -> int:
        sizes = {Told.NOTHING: 0, Told.SIZE: 1, Told.RANK: 2 + HIGHEST_RANK}
        return sizes.get(self.told, 1 + len(self.shape or ()))

    @property
    def known_bytes(self) -> int:
        """Its size, with each unknown axis taken as 1."""
        return (
            0
            if self.hollow
            else math.prod(n for n in self.shape or () if n is not None) * self.carrier.itemsize
        )

    def read(self, header: Iterator[int]) -> tuple[int, tuple[int, ...]]:
        """Its number of words and its shape, from its share of a header."""
        words, *told = [next(header) for _ in range(self.header_size)] or [-(-self.known_bytes // WORD)]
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
    part: Part
    words: Any | None  # a vector
    size: Any  # of `words`: an int, or a scalar tensor
    header: list[Any]  # int32 scalars


def encode(tensor: Any, *, compiled: bool, hollow: bool = False) -> Encoded:
    """`tensor` as a vector of float32 if it is one, else of int32. It only ever gets copied."""
    part = _describe(tensor, compiled, hollow)
    words = None if hollow else _to_words(tensor, part, compiled)
    if part.told is Told.NOTHING:
        return Encoded(part, words, part.read(iter(()))[0], [])
    size = 0 if hollow else tf.raw_ops.Size(input=words)
    header = [size]
    if part.told is Told.SHAPE:
        header += tf.unstack(tf.shape(tensor, tf.int32))
    elif part.told is Told.RANK:
        padded = tf.concat([tf.shape(tensor, tf.int32), [0] * HIGHEST_RANK], 0)
        header += [tf.rank(tensor), *tf.unstack(padded[:HIGHEST_RANK], HIGHEST_RANK)]
    return Encoded(part, words, size, header)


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


def _to_words(tensor: Any, part: Part, compiled: bool) -> Any:
    static = part.told is Told.NOTHING
    flat = tensor if tensor.shape.rank == 1 else tf.raw_ops.Reshape(tensor=tensor, shape=[-1])
    if compiled and not static:
        # XLA can do little with a size that depends on the data, so such a tensor is stored with its padding.
        flat = tf.ensure_shape(internals.remove_dynamic_size(flat, 0), [None])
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

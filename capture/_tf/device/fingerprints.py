"""The sum behind a fingerprint, on the device. `_core.fingerprint` defines it, and the host finishes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import tensorflow as tf

from capture._core.fingerprint import COLUMN_KEYS, COLUMNS, GOLDEN
from capture._tf import internals
from capture._tf.device.dynamic_shapes import depends_on_data
from capture._tf.device.shared_functions import call
from capture._tf.internals import Tensor

_UNSIGNED = {1: tf.uint8, 2: tf.uint16, 4: tf.uint32}
_MOST = 16  # taps in one traced function


def takes(dtype: tf.DType, *, compiled: bool) -> bool:
    """Whether the device can reach the bits of this dtype. A TPU can't bitcast float64."""
    return not dtype.is_complex and not (compiled and dtype == tf.float64)


def weighted_sums(
    tensors: Mapping[int, Tensor], devices: Mapping[int, str | None], *, compiled: bool
) -> Iterator[tuple[list[int], Tensor]]:
    """Vectors of sums, each with the keys of the tensors that its elements are of."""
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.dtype, devices[key], compiled and depends_on_data(tensor)].append(key)
    for (_, device, dynamic), alike in groups.items():
        for start in range(0, len(alike), _MOST):
            keys = alike[start : start + _MOST]
            with tf.device(device):
                sums = call(_sum_each, [tensors[key] for key in keys], dynamic, inline=compiled)
            sums.set_shape([len(keys)])
            yield keys, sums


def _sum_each(vectors: list[Tensor], dynamic: bool) -> Tensor:
    """The taps share one vector of keys, which leaves few ops for each."""
    bits = [_bits(vector, dynamic) for vector in vectors]
    sizes = tf.shape_n(bits, tf.int32)
    rows = (tf.reduce_max(tf.concat(sizes, 0)) + COLUMNS - 1) // COLUMNS
    keys = tf.range(1, tf.cast(rows, tf.int64) + 1, dtype=tf.int64) * GOLDEN
    keys = tf.bitwise.bitwise_or(tf.bitwise.bitwise_xor(keys, tf.bitwise.right_shift(keys, 32)), 1)
    keys, zero = tf.reshape(keys[:, None] * tf.constant(COLUMN_KEYS), [-1]), tf.constant([0])
    return tf.stack(
        [
            tf.reduce_sum(tf.cast(own, tf.int64) * tf.slice(keys, zero, size), zero)
            for own, size in zip(bits, sizes, strict=True)
        ]
    )


def _bits(x: Tensor, dynamic: bool) -> Tensor:
    """Integers that hold the elements' bits, with none of them taken for a sign unless there are 64."""
    if x.dtype == tf.bool:
        x = tf.cast(x, tf.uint8)
    elif x.dtype.size < 8:
        x = tf.bitcast(x, _UNSIGNED[x.dtype.size])
    else:
        x = tf.bitcast(x, tf.int64) if x.dtype == tf.float64 else tf.cast(x, tf.int64)
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.bitwise_and(tf.bitwise.right_shift(x, 32), 0xFFFFFFFF))
    if dynamic:
        size, x = tf.size(x, tf.int32), internals.with_padding(x)
        x = tf.where(tf.range(tf.size(x, tf.int32)) < size, x, tf.zeros([], x.dtype))
    return x

"""Histograms on the device, in more bins than are stored. The host finishes them."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.statistics import LOWEST, SIDE
from capture._tf.device.shared_functions import as_real, call
from capture._tf.internals import Tensor

#: Octaves above the stored bins, so that the host can shift a loss scale out of a gradient's histogram.
_WIDE = SIDE + 32


def count(tensor: Tensor, *, compiled: bool) -> Tensor:
    # Outside XLA a GPU keeps int32 on the host, and a TPU only emulates wider types.
    dtypes = (tf.int32, tf.int32) if compiled else (tf.int64, tf.float64)
    return call(_count_octaves, [tensor], *dtypes, inline=compiled)


def finish(wide: Array, loss_scale: Array) -> Array:
    """Counts in the stored bins, from those of `count`."""
    signed = np.arange(-_WIDE, _WIDE + 1)
    shift = np.rint(np.log2(loss_scale)).astype(np.int64)[:, None]
    bins = SIDE + np.sign(signed) * np.clip(np.abs(signed) - shift, 1, SIDE)
    out = np.zeros((len(wide), 2 * SIDE + 1), np.int64)
    np.add.at(out, (np.arange(len(wide))[:, None], bins), wide.astype(np.int64))
    return out


def _count_octaves(vectors: list[Tensor], index_dtype: tf.DType, count_dtype: tf.DType) -> Tensor:
    x = as_real(vectors[0])
    size = tf.clip_by_value(tf.abs(x), 2.0**LOWEST, 2.0 ** (LOWEST + _WIDE - 1))
    # The exponent is read from float32, since a TPU can't bitcast float64.
    bits = tf.bitcast(tf.cast(size, tf.float32), tf.uint32)
    octave = tf.cast(tf.bitwise.right_shift(bits, 23), x.dtype) - (126 + LOWEST)
    if x.dtype == tf.float64:  # which may have been rounded up to a power of two
        power = tf.bitcast(tf.bitwise.bitwise_and(bits, 0xFF << 23), tf.float32)
        octave -= tf.cast(size < tf.cast(power, x.dtype), x.dtype)
    bins = tf.where(tf.math.is_finite(x), _WIDE + tf.sign(x) * octave, tf.constant(-1, x.dtype))
    ones = tf.ones_like(x, count_dtype)
    return tf.math.unsorted_segment_sum(ones, tf.cast(bins, index_dtype), 2 * _WIDE + 1)

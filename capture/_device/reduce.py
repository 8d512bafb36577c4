"""Statistics and histograms on the device. The host finishes them in float64.

Full reductions of a flat vector measured as fast as fusing them with XLA, which would compile anew for every
size, so these are plain ops.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from capture._record import Array
from capture._statistics import LOWEST, SIDE, STATS

#: Octaves above the stored bins, so that the host can shift a loss scale out of a gradient's histogram.
_WIDE = SIDE + 32
_EXACT = 1 << 24  # float32 counts exactly up to here; larger counts travel as two digits of this base
_TAME = 1e15  # squares of values from 1 / _TAME to _TAME, and their sums, stay in float32's range


def summary(tensor: Any) -> Any:
    """Twelve numbers: min, max, a scale, three moments of the scaled values, and three counts of two digits."""
    real = _real(tensor)
    return _traced(_summarize, real.dtype)(real)


def histogram(tensor: Any) -> Any:
    real = _real(tensor)
    return _traced(_count_octaves, real.dtype)(real)


def finish(summaries: Array, count: int, loss_scale: Array) -> Array:
    """`STATS` rows from the summaries of records of `count` elements."""
    low, high, scale, centre, offset, half_squares, *digits = summaries.astype(np.float64).T
    out = np.empty(len(summaries), STATS)
    out["count"] = count
    for at, name in enumerate(("zeros", "nans", "infs")):
        out[name] = digits[2 * at] * _EXACT + digits[2 * at + 1]
    finite = count - out["nans"] - out["infs"]
    with np.errstate(all="ignore"):
        offset /= finite
        variance = np.where(low == high, 0, np.maximum(2 * half_squares / finite - offset**2, 0))
        mean = np.where(low == high, low / scale, centre + offset)
        scale /= loss_scale
        out["min"], out["max"] = (np.where(finite, x / loss_scale, np.nan) for x in (low, high))
        out["mean"], out["std"] = mean * scale, np.sqrt(variance) * scale
        out["l2"] = np.where(finite, np.sqrt((variance + mean**2) * finite) * scale, 0)
    return out


def finish_histograms(wide: Array, loss_scale: Array) -> Array:
    """Counts in the stored bins, from those of `histogram`."""
    signed = np.arange(-_WIDE, _WIDE + 1)
    shift = np.rint(np.log2(loss_scale)).astype(np.int64)[:, None]
    bins = SIDE + np.sign(signed) * np.clip(np.abs(signed) - shift, 1, SIDE)
    out = np.zeros((len(wide), 2 * SIDE + 1), np.int64)
    np.add.at(out, (np.arange(len(wide))[:, None], bins), wide)
    return out


@functools.cache
def _traced(function: Any, dtype: Any) -> Any:
    """One trace for all taps of a dtype, so that a tap adds one op to the step."""
    return tf.function(function, input_signature=[tf.TensorSpec([None], dtype)], autograph=False)


def _real(tensor: Any) -> Any:
    flat = tf.raw_ops.Reshape(tensor=tensor, shape=[-1])
    if flat.dtype.is_complex:
        return tf.abs(flat)
    wide = flat.dtype == tf.float64 or (flat.dtype.is_integer and flat.dtype.size > 2)
    return tf.cast(flat, tf.float64 if wide else tf.float32)


def _summarize(x: Any) -> Any:
    low, high, centre = tf.reduce_min(x), tf.reduce_max(x), tf.reduce_mean(x)
    # Deviations from a rough mean keep the spread accurate when the mean dwarfs it.
    deviations = x - centre
    zeros = tf.reduce_sum(tf.cast(tf.equal(x, 0), x.dtype))
    moments = [centre, tf.reduce_sum(deviations), tf.nn.l2_loss(deviations)]
    quick = tf.stack([low, high, 1, *moments, 0, zeros, 0, 0, 0, 0])

    largest = tf.maximum(-low, high)
    tame = ((largest > 1 / _TAME) | tf.equal(largest, 0)) & (largest < _TAME)
    tame &= tf.math.is_finite(centre) & (tf.size(x, tf.int32) <= _EXACT)
    return tf.cond(tame, lambda: quick, lambda: _summarize_with_care(x))


def _summarize_with_care(x: Any) -> Any:
    """For values that are not all finite, whose squares leave the range, or too many to count in float32."""

    def count(mask: Any) -> Any:
        return tf.reduce_sum(tf.cast(mask, tf.int64))

    finite = tf.math.is_finite(x)
    zero, infinity = tf.constant(0, x.dtype), tf.constant(np.inf, x.dtype)
    low, high = tf.reduce_min(tf.where(finite, x, infinity)), tf.reduce_max(tf.where(finite, x, -infinity))
    largest = tf.maximum(-low, high)
    # Powers of two scale exactly.
    powers = 2.0 ** np.arange(
        np.finfo(x.dtype.as_numpy_dtype).minexp + 6, -np.finfo(x.dtype.as_numpy_dtype).minexp, 30
    )
    powers = tf.constant(powers, x.dtype)
    scale = tf.reduce_max(tf.where(powers <= largest, powers, powers[0]))
    scaled = tf.where(finite, x / scale, zero)
    centre = tf.reduce_sum(scaled) / tf.cast(count(finite), x.dtype)
    deviations = tf.where(finite, scaled - centre, zero)
    counts = [count(tf.equal(x, 0)), count(tf.math.is_nan(x)), count(tf.math.is_inf(x))]
    digits = [tf.cast(digit, x.dtype) for n in counts for digit in (n // _EXACT, n % _EXACT)]
    return tf.stack([low, high, scale, centre, tf.reduce_sum(deviations), tf.nn.l2_loss(deviations), *digits])


def _count_octaves(x: Any) -> Any:
    info = np.finfo(x.dtype.as_numpy_dtype)
    bits = tf.bitcast(x, tf.int32 if x.dtype == tf.float32 else tf.int64)
    exponent = tf.cast(tf.bitwise.right_shift(bits, info.nmant), tf.int32) & (2 * info.maxexp - 1)
    octave = tf.clip_by_value(exponent - (info.maxexp - 2) - LOWEST, 1, _WIDE)
    bins = tf.where(tf.math.is_finite(x), _WIDE + tf.cast(tf.sign(x), tf.int32) * octave, -1)
    return tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, 2 * _WIDE + 1)

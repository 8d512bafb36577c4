"""Statistics and histograms on the device. The host finishes them in float64.

Full reductions of a flat vector measured as fast as fusing them with XLA, which would compile anew for every
size, so these are plain ops.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from capture._record import Array
from capture._statistics import LOWEST, SIDE, STATS

#: Octaves above the stored bins, so that the host can shift a loss scale out of a gradient's histogram.
_WIDE = SIDE + 32
_EXACT = 1 << 24  # float32 counts exactly up to here; larger counts travel as two digits of this base
_TAME = 1e15  # squares of values from 1 / _TAME to _TAME, and their sums, stay in float32's range


def summaries(tensors: Sequence[Any]) -> list[Any]:
    """Twelve numbers for each tensor, which `finish` takes apart."""
    reals = [_real(tensor) for tensor in tensors]
    found: dict[int, Any] = {}
    for dtype in (tf.float32, tf.float64):
        if alike := {index: real for index, real in enumerate(reals) if real.dtype == dtype}:
            found.update(zip(alike, _summarize(list(alike.values())), strict=True))
    return [found[index] for index in range(len(reals))]


def histogram(tensor: Any) -> Any:
    real = _real(tensor)
    return _traced(_count_octaves, real.dtype)(real)


def finish(summaries: Array, count: int, loss_scale: Array) -> Array:
    """`STATS` rows from the summaries of records of `count` elements."""
    low, high, centre, offset, half_squares, half_nonzero, exponent, *digits = summaries.astype(np.float64).T
    scale = np.exp2(exponent)
    out = np.empty(len(summaries), STATS)
    out["count"], out["zeros"] = count, count - digits[0] * _EXACT - 2 * half_nonzero
    out["nans"], out["infs"] = digits[1] * _EXACT + digits[2], digits[3] * _EXACT + digits[4]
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
    signature = [tf.TensorSpec([None], dtype)]
    rare = {"_noinline": True} if function is _summarize_with_care else None
    return tf.function(function, input_signature=signature, autograph=False, experimental_attributes=rare)


def _real(tensor: Any) -> Any:
    flat = tf.raw_ops.Reshape(tensor=tensor, shape=[-1])
    if flat.dtype.is_complex:
        return tf.abs(flat)
    wide = flat.dtype == tf.float64 or (flat.dtype.is_integer and flat.dtype.size > 2)
    return (
        flat if flat.dtype in (tf.float32, tf.float64) else tf.cast(flat, tf.float64 if wide else tf.float32)
    )


def _summarize(vectors: list[Any]) -> list[Any]:
    """One test and one `cond` serve them all, since small ops cost more than the passes over the data."""
    moments = tf.reshape(tf.stack([moment for x in vectors for moment in _moments(x)]), [-1, 6])
    low, high, centre, _, _, half_nonzero = tf.unstack(moments, axis=1)
    largest = tf.maximum(-low, high)
    tame = ((largest > 1 / _TAME) | tf.equal(largest, 0)) & (largest < _TAME)
    tame = tf.reduce_all(tame & tf.math.is_finite(centre) & (half_nonzero < _EXACT / 2))

    def with_care() -> Any:
        return tf.stack([_traced(_summarize_with_care, x.dtype)(x) for x in vectors])

    return list(tf.unstack(tf.cond(tame, lambda: tf.pad(moments, [[0, 0], [0, 6]]), with_care), len(vectors)))


def _moments(x: Any) -> list[Any]:
    ops, axis = tf.raw_ops, tf.constant(0)
    centre = ops.Mean(input=x, axis=axis)
    # Deviations from a rough mean keep the spread accurate when the mean dwarfs it.
    deviations = ops.Sub(x=x, y=centre)
    extremes = [ops.Min(input=x, axis=axis), ops.Max(input=x, axis=axis)]
    # Comparing with zero and casting measured ten times slower than squaring the signs.
    return [
        *extremes,
        centre,
        ops.Sum(input=deviations, axis=axis),
        ops.L2Loss(t=deviations),
        ops.L2Loss(t=ops.Sign(x=x)),
    ]


def _summarize_with_care(x: Any) -> Any:
    """For values that are not all finite, whose squares leave the range, or too many to count in float32."""

    def digits(mask: Any) -> list[Any]:
        count = tf.reduce_sum(tf.cast(mask, tf.int64))
        return [tf.cast(count // _EXACT, x.dtype), tf.cast(count % _EXACT, x.dtype)]

    finite = tf.math.is_finite(x)
    zero, infinity = tf.constant(0, x.dtype), tf.constant(np.inf, x.dtype)
    low, high = tf.reduce_min(tf.where(finite, x, infinity)), tf.reduce_max(tf.where(finite, x, -infinity))
    # Powers of two scale exactly.
    least = np.finfo(x.dtype.as_numpy_dtype).minexp
    exponents = np.arange(least + 6, -least, 30).astype(x.dtype.as_numpy_dtype)
    below = tf.maximum(-low, high) >= np.exp2(exponents)
    exponent, scale = (
        tf.reduce_max(tf.where(below, each, each[0])) for each in (exponents, np.exp2(exponents))
    )
    scaled = tf.where(finite, x / scale, zero)
    centre = tf.reduce_sum(scaled) / tf.cast(tf.reduce_sum(tf.cast(finite, tf.int64)), x.dtype)
    deviations = tf.where(finite, scaled - centre, zero)
    many, nonzero = digits(tf.not_equal(x, 0))
    moments = [low, high, centre, tf.reduce_sum(deviations), tf.nn.l2_loss(deviations), nonzero / 2]
    return tf.stack([*moments, exponent, many, *digits(tf.math.is_nan(x)), *digits(tf.math.is_inf(x))])


def _count_octaves(x: Any) -> Any:
    info = np.finfo(x.dtype.as_numpy_dtype)
    bits = tf.bitcast(x, tf.int32 if x.dtype == tf.float32 else tf.int64)
    exponent = tf.cast(tf.bitwise.right_shift(bits, info.nmant), tf.int32) & (2 * info.maxexp - 1)
    octave = tf.clip_by_value(exponent - (info.maxexp - 2) - LOWEST, 1, _WIDE)
    bins = tf.where(tf.math.is_finite(x), _WIDE + tf.cast(tf.sign(x), tf.int32) * octave, -1)
    return tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, 2 * _WIDE + 1)

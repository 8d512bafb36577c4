"""Statistics and histograms on the device. The host finishes them in float64.

Full reductions of a flat vector measured as fast as fusing them with XLA, which would compile anew for every
size, so these are plain ops.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from capture._record import Array
from capture._statistics import LOWEST, SIDE, STATS
from capture._tf import internals
from capture._tf.device.words import LIKELY_EXTENT, split_rows

#: Octaves above the stored bins, so that the host can shift a loss scale out of a gradient's histogram.
_WIDE = SIDE + 32
_EXACT = 1 << 24  # float32 counts exactly up to here; larger counts travel as two digits of this base
#: Between these, the squares of values and of their differences, and the sums of those, stay in float32's range.
_SMALLEST_TAME, _LARGEST_TAME = 1e-10, 1e15
_SMALL = 4096  # elements, up to which a kernel costs more to start than to run


def summaries(tensors: Sequence[Any], compiled: bool) -> list[Any]:
    """Twelve numbers for each tensor, which `finish` takes apart."""
    most = 32 if compiled else 16  # in one traced function; these compiled quickest
    groups: dict[tuple[Any, Callable[..., Any]], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        function = _summarize_compiled if compiled else _summarize_in_graph
        if compiled and len(tensors) > most and _seems_small(tensor.shape):
            function = _summarize_small
        groups[tensor.dtype, function].append(index)

    found: dict[int, Any] = {}
    for (_, function), alike in groups.items():
        # XLA forgets which sizes depend on the data when they enter a function that isn't inlined.
        inline = compiled or len(alike) <= most
        for start in range(0, len(alike), most):
            batch = alike[start : start + most]
            rows = _call(function, tensors=[tensors[index] for index in batch], inline=inline)
            rows.set_shape([len(batch), 12])
            found.update(zip(batch, split_rows(rows), strict=True))
    return [found[index] for index in range(len(tensors))]


def histogram(tensor: Any) -> Any:
    return _call(_count_octaves, tensors=[tensor])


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


def _call(function: Callable[..., Any], *, tensors: Sequence[Any], inline: bool = True) -> Any:
    """`function(*tensors)` as one op, with the tensors flattened. Calls with the same dtypes share a trace.

    Unless it is inlined, TensorFlow also optimizes it only once.
    """
    traced = _function(function, tuple(tensor.dtype for tensor in tensors), inline)
    return traced.get_concrete_function()(*tensors)  # a plain call would warn of retracing


@functools.cache
def _function(function: Callable[..., Any], dtypes: tuple[Any, ...], inline: bool) -> Any:
    def summarize(*tensors: Any) -> Any:
        return function(*(tf.raw_ops.Reshape(tensor=tensor, shape=[-1]) for tensor in tensors))

    signature = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    attributes = None if inline else {"_noinline": True}
    return tf.function(
        summarize, input_signature=signature, autograph=False, experimental_attributes=attributes
    )


def _real(x: Any) -> Any:
    if x.dtype.is_complex:
        # XLA's magnitude passes over a NaN in one part.
        real, imaginary = tf.math.real(x), tf.math.imag(x)
        infinite, unknown = (test(real) | test(imaginary) for test in (tf.math.is_inf, tf.math.is_nan))
        infinity, nan = (tf.constant(number, real.dtype) for number in (np.inf, np.nan))
        return tf.where(infinite, infinity, tf.where(unknown, nan, tf.abs(x)))
    wide = x.dtype == tf.float64 or (x.dtype.is_integer and x.dtype.size > 2)
    return tf.cast(x, tf.float64 if wide else tf.float32)


def _seems_small(shape: Any) -> bool:
    return shape.rank is not None and math.prod(LIKELY_EXTENT if n is None else n for n in shape) <= _SMALL


def _summarize_in_graph(*vectors: Any) -> Any:
    """One test and one `cond` serve them all, since small ops cost more than the passes over the data."""
    rows, tame = _judged(_moments_of_each(vectors))

    def mend_each() -> Any:
        each = zip(vectors, tf.unstack(rows), tf.unstack(tame), strict=True)
        return tf.stack([_call(_mend, tensors=tensors, inline=False) for tensors in each])

    return tf.cond(tf.reduce_all(tame), lambda: rows, mend_each)


def _mend(vector: Any, row: Any, tame: Any) -> Any:
    return tf.cond(tame[0], lambda: row, lambda: _summarize_with_care(_real(vector), 0))


def _summarize_compiled(*vectors: Any) -> Any:
    whole = [internals.with_padding(x) for x in vectors]
    # A tensor of that length, since a number is no longer a constant to XLA once it has entered a loop.
    longest = tf.zeros([tf.reduce_max(_sizes(whole))])

    def fetch(index: Any) -> Any:
        return tf.switch_case(index, [functools.partial(_lengthen, x, longest) for x in whole])

    return _mend_in_loop(*_judged(_moments_of_each(vectors)), _sizes(vectors), fetch)


def _summarize_small(*vectors: Any) -> Any:
    """For vectors that seemed small. XLA knows their sizes, and of a `switch_case` compiles only the branch taken."""
    bounds = _sizes([internals.with_padding(x) for x in vectors])
    longest = tf.reduce_max(bounds)
    joinable = (longest <= _SMALL) & (longest - tf.reduce_sum(bounds) // len(vectors) <= _SMALL // 4)
    ways = [functools.partial(way, *vectors) for way in (_summarize_compiled, _summarize_joined)]
    return tf.switch_case(tf.cast(joinable, tf.int32), ways)


def _summarize_joined(*vectors: Any) -> Any:
    """Reduces the vectors as the rows of one matrix: a copy more, but one kernel serves all of them."""
    whole = [_real(internals.with_padding(x)) for x in vectors]
    joined, sizes, bounds = tf.concat([*whole, [0]], 0), _sizes(vectors), _sizes(whole)
    columns = tf.range(tf.reduce_max(bounds))
    places = tf.cumsum(bounds, exclusive=True)[:, None] + columns
    matrix = tf.gather(joined, tf.minimum(places, tf.size(joined, tf.int32) - 1))
    rows, tame = _judged(_moments_of_rows(matrix, columns < sizes[:, None]))
    return _mend_in_loop(rows, tame, sizes, lambda index: tf.gather(matrix, index))


def _sizes(vectors: Sequence[Any]) -> Any:
    return tf.concat(tf.shape_n(vectors, tf.int32), 0)


def _judged(moments: Any) -> tuple[Any, Any]:
    """Summaries from rows of moments, and whether each can be trusted."""
    low, high, centre, _, _, half_nonzero = tf.unstack(moments, axis=1)
    largest = tf.maximum(-low, high)
    tame = ((largest > _SMALLEST_TAME) | tf.equal(largest, 0)) & (largest < _LARGEST_TAME)
    tame &= tf.math.is_finite(centre) & (half_nonzero < _EXACT / 2)
    return tf.pad(moments, [[0, 0], [0, 6]]), tame


def _mend_in_loop(rows: Any, tame: Any, sizes: Any, fetch: Callable[[Any], Any]) -> Any:
    """XLA compiles a function anew for each call, but a loop's body only once.

    `fetch(index)` gives a vector, with anything after it that brings all to one length.
    """

    def mend_one(rows: Any, tame: Any) -> tuple[Any, Any]:
        index = tf.argmin(tf.cast(tame, tf.int32), output_type=tf.int32)
        x = fetch(index)
        length, size = tf.size(x, tf.int32), tf.gather(sizes, index)
        x = tf.where(tf.range(length) < size, x, tf.constant(np.nan, x.dtype))
        row = _summarize_with_care(x, tf.cast(length - size, tf.int64))
        chosen = tf.equal(tf.range(tf.size(tame, tf.int32)), index)
        return tf.where(chosen[:, None], row, rows), tame | chosen

    return tf.while_loop(lambda _, tame: ~tf.reduce_all(tame), mend_one, (rows, tame))[0]


def _lengthen(x: Any, like: Any) -> Any:
    # Widened only here, or the wide copies of all the vectors would be kept until now.
    return tf.pad(_real(x), [[0, tf.size(like, tf.int32) - tf.size(x, tf.int32)]])


def _moments_of_each(vectors: Sequence[Any]) -> Any:
    return tf.reshape(tf.stack([moment for x in vectors for moment in _moments(_real(x))]), [-1, 6])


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


def _moments_of_rows(matrix: Any, inside: Any) -> Any:
    """As `_moments`, of the elements of each row that are `inside`."""

    def within(x: Any, otherwise: float = 0) -> Any:
        return tf.where(inside, x, tf.constant(otherwise, x.dtype))

    centre = tf.reduce_sum(within(matrix), 1) / tf.reduce_sum(tf.cast(inside, matrix.dtype), 1)
    deviations = within(matrix - centre[:, None])
    extremes = [tf.reduce_min(within(matrix, np.inf), 1), tf.reduce_max(within(matrix, -np.inf), 1)]
    halves = [tf.reduce_sum(tf.square(x), 1) / 2 for x in (deviations, within(tf.sign(matrix)))]
    return tf.stack([*extremes, centre, tf.reduce_sum(deviations, 1), *halves], 1)


def _summarize_with_care(x: Any, padding: Any) -> Any:
    """For values that are not all finite, whose squares leave the range, or too many to count in float32.

    The last `padding` elements are NaNs that don't count.
    """

    def digits(mask: Any, less: Any = 0) -> list[Any]:
        count = tf.reduce_sum(tf.cast(mask, tf.int64)) - less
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
    many, nonzero = digits(tf.not_equal(x, 0), padding)
    moments = [low, high, centre, tf.reduce_sum(deviations), tf.nn.l2_loss(deviations), nonzero / 2]
    return tf.stack(
        [*moments, exponent, many, *digits(tf.math.is_nan(x), padding), *digits(tf.math.is_inf(x))]
    )


def _count_octaves(vector: Any) -> Any:
    x = _real(vector)
    info = np.finfo(x.dtype.as_numpy_dtype)
    bits = tf.bitcast(x, tf.int32 if x.dtype == tf.float32 else tf.int64)
    exponent = tf.cast(tf.bitwise.right_shift(bits, info.nmant), tf.int32) & (2 * info.maxexp - 1)
    octave = tf.clip_by_value(exponent - (info.maxexp - 2) - LOWEST, 1, _WIDE)
    bins = tf.where(tf.math.is_finite(x), _WIDE + tf.cast(tf.sign(x), tf.int32) * octave, -1)
    return tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, 2 * _WIDE + 1)

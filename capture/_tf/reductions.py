"""Statistics, histograms and fingerprints on the device, so that only a few numbers cross to the host.

`payload` asks for them where a tap keeps no values, unless the host reduces the value itself. The host finishes them in
float64, in `_runtime/blocks.py`. Each function here is traced once, however many taps use it.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.fingerprint import COLUMN_KEYS, COLUMNS, GOLDEN
from capture._core.statistics import LOWEST
from capture._runtime.blocks import COUNT_BASE
from capture._runtime.writes import WIDE_SIDE
from capture._tf import internals
from capture._tf.buffer import ROW
from capture._tf.internals import Tensor
from capture._tf.shapes import depends_on_data
from capture._tf.trace import Target
from capture._tf.values import likely_size

#: Between these, the squares of values and of their differences, and the sums of those, stay in float32's range.
_SMALLEST_PLAIN, _LARGEST_PLAIN = 1e-10, 1e15
_SMALL = 4096  # elements, up to which a kernel costs more to start than to run
#: Elements in a row, and rows in the first of two merges. Rounding errors grow with the length of a sum.
_LONGEST_ROW, _MERGED = 1024, 128
_UNSIGNED = {1: tf.uint8, 2: tf.uint16, 4: tf.uint32}
_MOST_SUMS = 16  # taps in one traced function


def _shared_call(
    function: Callable[..., Any], tensors: Sequence[Tensor], *settings: Hashable, inline: bool
) -> Any:
    """`function(vectors, *settings)` as one op. Calls with the same dtypes and settings share a trace.

    If it is not inlined, TensorFlow optimizes it only once, it is one op to skip on a step that is not recorded, and
    `auto_mixed_precision` can't reach into it from the model.
    """
    traced = _function(function, tuple(tensor.dtype.base_dtype for tensor in tensors), settings, inline)
    return traced.get_concrete_function()(*tensors)  # a plain call would warn of retracing


def as_real(x: Tensor) -> Tensor:
    """`x` as float32, or as float64 if it needs that. A complex number counts by its magnitude."""
    if x.dtype.is_complex:
        # XLA's magnitude passes over a NaN in one part.
        real, imaginary = tf.math.real(x), tf.math.imag(x)
        infinite, unknown = (test(real) | test(imaginary) for test in (tf.math.is_inf, tf.math.is_nan))
        infinity, nan = (tf.constant(number, real.dtype) for number in (np.inf, np.nan))
        return tf.where(infinite, infinity, tf.where(unknown, nan, tf.abs(x)))
    wide = x.dtype == tf.float64 or (x.dtype.is_integer and x.dtype.size > 2)
    return tf.cast(x, tf.float64 if wide else tf.float32)


@functools.cache
def _function(
    function: Callable[..., Any], dtypes: tuple[tf.DType, ...], settings: tuple[Hashable, ...], inline: bool
) -> Any:
    def summarize(*tensors: Tensor) -> Any:
        return function([tf.raw_ops.Reshape(tensor=tensor, shape=[-1]) for tensor in tensors], *settings)

    signature = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    attributes = None if inline else {"_noinline": True}
    return tf.function(
        summarize, input_signature=signature, autograph=False, experimental_attributes=attributes
    )


# Moments that are accurate for any numbers: huge, tiny, not finite, or with a mean that dwarfs their spread.


class Moments(NamedTuple):
    """`centre`, `offset` and `squares` are of the finite elements, after they were multiplied by `scale`."""

    low: Tensor
    high: Tensor
    scale: Tensor  # a power of two, which is exact, and keeps the squares in range
    centre: Tensor  # near the mean
    offset: Tensor  # the mean, less `centre`
    squares: Tensor  # the sum of the squared deviations from the mean
    finite: Tensor
    nans: Tensor
    nonzero: Tensor


def _moments_of_vector(x: Tensor) -> Moments:
    """With plain ops, which all have kernels on a GPU."""
    reductions = {"min": tf.reduce_min, "max": tf.reduce_max, "sum": tf.reduce_sum}

    def reduce(*pairs: tuple[str, Tensor]) -> list[Tensor]:
        return [reductions[how](operand, -1) for how, operand in pairs]

    return _two_passes(x, tf.maximum(tf.cast(tf.size(x, tf.int64), x.dtype), 1), reduce, tf.int64)


def _moments_of_rows(rows: Tensor) -> Moments:
    """Under XLA, along the last axis. Each pass is one kernel.

    Rows must be short, since XLA may add their elements one after another, as it does on a CPU.
    """
    return _two_passes(rows, tf.constant(rows.shape[-1], rows.dtype), _reduce_together, tf.int32)


def _moments_of_nothing(dtype: tf.DType) -> Moments:
    """Merging with these changes nothing."""
    return Moments(np.inf, -np.inf, math.prod(_scale_steps(dtype)), *[0] * 6)


def _merged(each: Moments) -> Moments:
    """Under XLA, of all the sets of numbers along the last axis together."""
    return Moments(*_reduce_last_axis(each, _moments_of_nothing(each.low.dtype), _merge))


def _two_passes(
    x: Tensor, length: Tensor, reduce: Callable[..., list[Tensor]], count_dtype: tf.DType
) -> Moments:
    finite = tf.math.is_finite(x)

    def if_finite(value: Tensor, otherwise: float = 0) -> Tensor:
        return tf.where(finite, value, tf.constant(otherwise, x.dtype))

    low, high, share, count = reduce(
        ("min", if_finite(x, np.inf)),
        ("max", if_finite(x, -np.inf)),
        ("sum", if_finite(x * (1 / length))),  # so that it can't overflow
        ("sum", tf.cast(finite, count_dtype)),
    )
    divisor = tf.maximum(tf.cast(count, x.dtype), 1)
    scale = _scale(tf.maximum(-low, high))
    # Where rounding spoils the sum, the spread is so small that the extremes are near the mean.
    guess = tf.minimum(tf.maximum(share * (length / divisor), low), high)
    centre = tf.where(tf.math.is_finite(guess), guess * scale, tf.zeros_like(guess))
    deviations = if_finite(x * scale[..., None] - centre[..., None])
    total, squares, nans, nonzero = reduce(
        ("sum", deviations),
        ("sum", tf.square(deviations)),
        ("sum", tf.cast(tf.math.is_nan(x), count_dtype)),
        ("sum", tf.cast(tf.not_equal(x, 0), count_dtype)),
    )
    offset = total / divisor
    return Moments(low, high, scale, centre, offset, squares - total * offset, count, nans, nonzero)


def _scale_steps(dtype: tf.DType) -> tuple[float, float]:
    highest = np.finfo(dtype.as_numpy_dtype).maxexp
    return 2.0 ** (highest // 2), 2.0 ** (highest // 4)


def _scale(largest: Tensor) -> Tensor:
    """Brings `largest` within the last of the steps from 1."""
    constant = functools.partial(tf.constant, dtype=largest.dtype)
    scale = constant(1)
    for step in _scale_steps(largest.dtype):
        size = largest * scale
        scale *= tf.where(
            size >= step, constant(1 / step), tf.where(size < 1 / step, constant(step), constant(1))
        )
    return scale


def _merge(left: Sequence[Tensor], right: Sequence[Tensor]) -> Moments:
    """The moments of two sets of numbers together, by Chan's formula."""
    a, b = Moments(*left), Moments(*right)
    scale, finite = tf.minimum(a.scale, b.scale), a.finite + b.finite
    shrink_a, shrink_b = scale / a.scale, scale / b.scale
    count_a, count_b = tf.cast(a.finite, scale.dtype), tf.cast(b.finite, scale.dtype)
    share_a, share_b = (count / tf.maximum(count_a + count_b, 1) for count in (count_a, count_b))
    centre = tf.where(a.finite >= b.finite, a.centre * shrink_a, b.centre * shrink_b)
    offset_a = (a.centre * shrink_a - centre) + a.offset * shrink_a
    offset_b = (b.centre * shrink_b - centre) + b.offset * shrink_b
    between = tf.square(offset_a - offset_b) * count_a * share_b
    return Moments(
        tf.minimum(a.low, b.low),
        tf.maximum(a.high, b.high),
        scale,
        centre,
        offset_a * share_a + offset_b * share_b,
        a.squares * shrink_a * shrink_a + (b.squares * shrink_b * shrink_b + between),
        finite,
        a.nans + b.nans,
        a.nonzero + b.nonzero,
    )


def _reduce_together(*pairs: tuple[str, Tensor]) -> list[Tensor]:
    hows, operands = zip(*pairs, strict=True)
    identities = [{"min": np.inf, "max": -np.inf, "sum": 0}[how] for how in hows]
    return _reduce_last_axis(operands, identities, _each_by(hows))


@functools.cache
def _each_by(hows: tuple[str, ...]) -> Callable[..., Sequence[Tensor]]:
    ops = [{"min": tf.minimum, "max": tf.maximum, "sum": tf.add}[how] for how in hows]
    return lambda left, right: [op(a, b) for op, a, b in zip(ops, left, right, strict=True)]


def _reduce_last_axis(
    operands: Sequence[Tensor], identities: Sequence[Any], combine: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    dtypes = tuple(operand.dtype for operand in operands)
    starts = [tf.constant(identity, dtype) for identity, dtype in zip(identities, dtypes, strict=True)]
    reducer = _reducer(combine, dtypes).get_concrete_function()
    return list(internals.variadic_reduce(list(operands), starts, [operands[0].shape.rank - 1], reducer))


@functools.cache
def _reducer(combine: Callable[..., Sequence[Tensor]], dtypes: tuple[tf.DType, ...]) -> Any:
    def reducer(*both: Tensor) -> list[Tensor]:
        return list(combine(both[: len(dtypes)], both[len(dtypes) :]))

    scalars = [tf.TensorSpec([], dtype) for dtype in dtypes]
    return tf.function(reducer, input_signature=scalars * 2, autograph=False)


# Statistics, as a summary of twelve numbers for each tap.


def summarize(
    tensors: Mapping[int, Tensor], devices: Mapping[int, str | None], target: Target
) -> Iterator[tuple[list[int], Tensor]]:
    """Matrices of summaries, each with the keys of the tensors that its rows are of."""
    most = 32 if target.compiled else 16  # in one traced function; these compiled quickest
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        small = target.compiled and len(tensors) > most and _likely_size(tensor) <= _SMALL
        groups[tensor.dtype, devices[key], small and not depends_on_data(tensor)].append(key)
    for (_, device, small), alike in groups.items():
        for start in range(0, len(alike), most):
            keys = alike[start : start + most]
            batch = [tensors[key] for key in keys]
            if not target.compiled:
                matrix = _in_graph(batch, device, target.host(target.queues[0]))
            elif small:
                matrix = _shared_call(_joined_if_small, batch, inline=True)
            else:
                matrix = _each_compiled(batch, [(_row_length(t), depends_on_data(t)) for t in batch])
            matrix.set_shape([len(keys), 12])
            yield keys, matrix


def _summaries(found: Moments, size: Tensor, padding: Tensor | int = 0) -> Tensor:
    """From the moments of `size` elements and of `padding` NaNs that don't count."""
    dtype = found.low.dtype

    def digits(count: Tensor) -> list[Tensor]:
        return [tf.cast(count // COUNT_BASE, dtype), tf.cast(count % COUNT_BASE, dtype)]

    centre = found.centre + found.offset
    offset = (found.centre - centre) + found.offset  # what that sum rounded away
    total = offset * tf.cast(found.finite, dtype)
    many, nonzero = digits(found.nonzero - padding)
    nans = found.nans - padding
    first = [found.low, found.high, centre, total, (found.squares + total * offset) / 2, nonzero / 2]
    return tf.stack([*first, found.scale, many, *digits(nans), *digits(size - found.finite - nans)], -1)


# Outside XLA each op is a pass over the data, so a quick way is tried first. The host judges its result, which
# has to cross anyway.


def _in_graph(tensors: list[Tensor], device: str | None, host: str) -> Tensor:
    with tf.device(device):
        quick = _shared_call(_quick_moments, tensors, inline=False)
    with tf.device(host):
        rows, accurate = _shared_call(_judge, [quick], inline=True)

        def recompute() -> Tensor:
            with tf.device(None), tf.device(device):
                return _shared_call(_recompute_each, [*tensors, rows, accurate], inline=False)

        return internals.lowered_cond(tf.reduce_all(accurate), lambda: rows, recompute)


def _quick_moments(vectors: list[Tensor]) -> Tensor:
    ops, axis, found = tf.raw_ops, tf.constant(0), []
    for x in map(as_real, vectors):
        centre = ops.Mean(input=x, axis=axis)
        # Deviations from a rough mean keep the spread accurate when the mean dwarfs it.
        deviations = ops.Sub(x=x, y=centre)
        found += [ops.Min(input=x, axis=axis), ops.Max(input=x, axis=axis), centre]
        # Comparing with zero and casting measured ten times slower than squaring the signs.
        found += [ops.Sum(input=deviations, axis=axis), ops.L2Loss(t=deviations), ops.L2Loss(t=ops.Sign(x=x))]
    return tf.stack(found)


def _judge(vectors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Summaries from quick moments, and whether each can be trusted."""
    quick = tf.reshape(vectors[0], [-1, 6])
    low, high, centre, _, _, half_nonzero = tf.unstack(quick, axis=1)
    largest = tf.maximum(-low, high)
    accurate = ((largest > _SMALLEST_PLAIN) | tf.equal(largest, 0)) & (largest < _LARGEST_PLAIN)
    accurate &= tf.math.is_finite(centre) & (half_nonzero < COUNT_BASE / 2)
    unscaled = tf.pad(quick, [[0, 0], [0, 1]], constant_values=1)
    return tf.pad(unscaled, [[0, 0], [0, 5]]), accurate


def _recompute_each(vectors: list[Tensor]) -> Tensor:
    *tensors, rows, accurate = vectors
    count = len(tensors)
    each = zip(tensors, tf.split(rows, count), tf.unstack(accurate, count), strict=True)
    return tf.stack([_shared_call(_recompute_one, arguments, inline=False) for arguments in each])


def _recompute_one(vectors: list[Tensor]) -> Tensor:
    x, row, accurate = vectors
    return internals.lowered_cond(
        accurate[0], lambda: row, lambda: _summaries(_moments_of_vector(as_real(x)), tf.size(x, tf.int64))
    )


# Under XLA the careful way is as few passes as the quick one, and a branch between them would make the host wait.


def _likely_size(tensor: Tensor) -> int:
    return likely_size(None if tensor.shape.rank is None else tensor.shape.as_list())


def _row_length(tensor: Tensor) -> int:
    return min(max(ROW, 1 << math.isqrt(_likely_size(tensor)).bit_length()), _LONGEST_ROW)


def _each_compiled(tensors: Sequence[Tensor], settings: Sequence[tuple[int, bool]]) -> Tensor:
    """Each tensor is reduced row by row, and two kernels then merge the rows of each."""
    each = [_shared_call(_of_rows, [t], *own, inline=True) for t, own in zip(tensors, settings, strict=True)]
    rows, sizes, padding = zip(*each, strict=True)
    # From shapes. To learn a number that a function returns, XLA would interpret all of that function.
    longest = tf.reduce_max(tf.stack(tf.shape_n(rows, tf.int32))[:, 1])
    longest += -longest % _MERGED
    stacked = tf.stack([_lengthen(rows[0].dtype).get_concrete_function()(own, longest) for own in rows], 1)
    columns = tf.unstack(tf.reshape(stacked, [len(Moments._fields), len(rows), longest // _MERGED, _MERGED]))
    found = Moments(*columns[:6], *(tf.cast(column, tf.int32) for column in columns[6:]))
    return _summaries(_merged(_merged(found)), tf.stack(sizes), tf.stack(padding))


def _of_rows(vectors: list[Tensor], row_length: int, dynamic: bool) -> list[Tensor]:
    """A matrix with a column of moments for each row, the vector's size, and its padding."""
    x = as_real(vectors[0])
    size, nan = tf.size(x, tf.int32), tf.constant(np.nan, x.dtype)
    if dynamic:
        x = internals.with_padding(x)
        x = tf.where(tf.range(tf.size(x, tf.int32)) < size, x, nan)
    x = tf.pad(x, [[0, -tf.size(x, tf.int32) % row_length]], constant_values=nan)
    columns = tf.stack(
        [tf.cast(field, x.dtype) for field in _moments_of_rows(tf.reshape(x, [-1, row_length]))]
    )
    return [columns, size, tf.size(x, tf.int32) - size]


@functools.cache
def _lengthen(dtype: tf.DType) -> Any:
    def lengthen(columns: Tensor, length: Tensor) -> Tensor:
        nothing = tf.constant(_moments_of_nothing(dtype), dtype)[:, None]
        return tf.concat([columns, tf.tile(nothing, [1, length - tf.shape(columns, tf.int32)[1]])], 1)

    signature = [tf.TensorSpec([len(Moments._fields), None], dtype), tf.TensorSpec([], tf.int32)]
    return tf.function(lengthen, input_signature=signature, autograph=False)


def _joined_if_small(vectors: list[Tensor]) -> Tensor:
    """For vectors that seemed small. XLA knows their sizes, and compiles only the branch that they choose."""
    sizes = tf.concat(tf.shape_n(vectors, tf.int32), 0)
    longest = tf.reduce_max(sizes)
    joinable = (longest <= _SMALL) & (longest - tf.reduce_sum(sizes) // len(vectors) <= _SMALL // 4)
    ways = [
        functools.partial(_each_compiled, vectors, [(ROW, False)] * len(vectors)),
        functools.partial(_joined, vectors),
    ]
    return internals.switch_case(tf.cast(joinable, tf.int32), ways)


def _joined(vectors: list[Tensor]) -> Tensor:
    """Reduces the vectors as one array: a copy more, but the kernels of one tap serve all of them."""
    sizes = tf.concat(tf.shape_n(vectors, tf.int32), 0)
    reals = list(map(as_real, vectors))
    joined = tf.concat([tf.constant([np.nan], reals[0].dtype), *reals], 0)
    columns = tf.range((tf.reduce_max(sizes) + ROW - 1) // ROW * ROW)
    places = tf.where(columns < sizes[:, None], 1 + tf.cumsum(sizes, exclusive=True)[:, None] + columns, 0)
    rows = tf.reshape(tf.gather(joined, places), [len(vectors), tf.size(columns, tf.int32) // ROW, ROW])
    return _summaries(_merged(_moments_of_rows(rows)), sizes, tf.size(columns, tf.int32) - sizes)


# Histograms, in more bins than are stored.


def histogram(tensor: Tensor, *, compiled: bool) -> Tensor:
    # Outside XLA a GPU keeps int32 on the host, and a TPU only emulates wider types.
    dtypes = (tf.int32, tf.int32) if compiled else (tf.int64, tf.float64)
    return _shared_call(_count_octaves, [tensor], *dtypes, inline=compiled)


def _count_octaves(vectors: list[Tensor], index_dtype: tf.DType, count_dtype: tf.DType) -> Tensor:
    x = as_real(vectors[0])
    size = tf.clip_by_value(tf.abs(x), 2.0**LOWEST, 2.0 ** (LOWEST + WIDE_SIDE - 1))
    # The exponent is read from float32, since a TPU can't bitcast float64.
    bits = tf.bitcast(tf.cast(size, tf.float32), tf.uint32)
    octave = tf.cast(tf.bitwise.right_shift(bits, 23), x.dtype) - (126 + LOWEST)
    if x.dtype == tf.float64:  # which may have been rounded up to a power of two
        power = tf.bitcast(tf.bitwise.bitwise_and(bits, 0xFF << 23), tf.float32)
        octave -= tf.cast(size < tf.cast(power, x.dtype), x.dtype)
    bins = tf.where(tf.math.is_finite(x), WIDE_SIDE + tf.sign(x) * octave, tf.constant(-1, x.dtype))
    ones = tf.ones_like(x, count_dtype)
    return tf.math.unsorted_segment_sum(ones, tf.cast(bins, index_dtype), 2 * WIDE_SIDE + 1)


# The sum behind a fingerprint, which `_core/fingerprint.py` defines.


def can_fingerprint(dtype: tf.DType, *, compiled: bool) -> bool:
    """Whether the device can reach the bits of this dtype. A TPU can't bitcast float64."""
    return not dtype.is_complex and not (compiled and dtype == tf.float64)


def fingerprint_sums(
    tensors: Mapping[int, Tensor], devices: Mapping[int, str | None], *, compiled: bool
) -> Iterator[tuple[list[int], Tensor]]:
    """Vectors of sums, each with the keys of the tensors that its elements are of."""
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.dtype, devices[key], compiled and depends_on_data(tensor)].append(key)
    for (_, device, dynamic), alike in groups.items():
        for start in range(0, len(alike), _MOST_SUMS):
            keys = alike[start : start + _MOST_SUMS]
            with tf.device(device):
                sums = _shared_call(
                    _sum_each, [tensors[key] for key in keys], dynamic, compiled, inline=compiled
                )
            sums.set_shape([len(keys)])
            yield keys, sums


def _sum_each(vectors: list[Tensor], dynamic: bool, compiled: bool) -> Tensor:
    """The taps share one vector of keys, which leaves few ops for each."""
    bits = [_bits(vector, dynamic) for vector in vectors]
    sizes = tf.shape_n(bits, tf.int32)
    rows = (tf.reduce_max(tf.concat(sizes, 0)) + COLUMNS - 1) // COLUMNS
    if compiled:
        keys = tf.range(1, tf.cast(rows, tf.int64) + 1, dtype=tf.int64) * GOLDEN
    else:  # a GPU would compute the ends of a range, and then fetch them
        keys = tf.cumsum(tf.fill([rows], tf.constant(GOLDEN, tf.int64)))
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

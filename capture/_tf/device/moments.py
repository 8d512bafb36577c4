"""Moments that are accurate for any numbers: huge, tiny, not finite, or with a mean that dwarfs their spread."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from capture._tf import internals
from capture._tf.internals import Tensor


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


def of_vector(x: Tensor) -> Moments:
    """With plain ops, which all have kernels on a GPU."""
    reductions = {"min": tf.reduce_min, "max": tf.reduce_max, "sum": tf.reduce_sum}

    def reduce(*pairs: tuple[str, Tensor]) -> list[Tensor]:
        return [reductions[how](operand, -1) for how, operand in pairs]

    return _two_passes(x, tf.maximum(tf.cast(tf.size(x, tf.int64), x.dtype), 1), reduce, tf.int64)


def of_rows(rows: Tensor) -> Moments:
    """Under XLA, along the last axis. Each pass is one kernel.

    Rows must be short, since XLA may add their elements one after another, as it does on a CPU.
    """
    return _two_passes(rows, tf.constant(rows.shape[-1], rows.dtype), _reduce_together, tf.int32)


def of_nothing(dtype: tf.DType) -> Moments:
    """Merging with these changes nothing."""
    return Moments(np.inf, -np.inf, math.prod(_scale_steps(dtype)), *[0] * 6)


def merged(each: Moments) -> Moments:
    """Under XLA, of all the sets of numbers along the last axis together."""
    return Moments(*_reduce_last_axis(each, of_nothing(each.low.dtype), _merge))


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

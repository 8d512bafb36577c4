"""Functions of flattened tensors that are traced once, however many taps use them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from capture._tf.internals import Tensor


def call(function: Callable[..., Any], tensors: Sequence[Tensor], *settings: Hashable, inline: bool) -> Any:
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

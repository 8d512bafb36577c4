"""Statistics on the device, as twelve numbers for each tap. The host finishes them in float64."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.statistics import STATS
from capture._tf import internals
from capture._tf.device import moments
from capture._tf.device.buffer import ROW
from capture._tf.device.dynamic_shapes import depends_on_data
from capture._tf.device.moments import Moments
from capture._tf.device.shared_functions import as_real, call
from capture._tf.device.target import Target
from capture._tf.device.values import likely_size
from capture._tf.internals import Tensor

_EXACT = 1 << 24  # float32 counts exactly up to here; larger counts travel as two digits of this base
#: Between these, the squares of values and of their differences, and the sums of those, stay in float32's range.
_SMALLEST_PLAIN, _LARGEST_PLAIN = 1e-10, 1e15
_SMALL = 4096  # elements, up to which a kernel costs more to start than to run
#: Elements in a row, and rows in the first of two merges. Rounding errors grow with the length of a sum.
_LONGEST_ROW, _MERGED = 1024, 128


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
                matrix = call(_joined_if_small, batch, inline=True)
            else:
                matrix = _each_compiled(batch, [(_row_length(t), depends_on_data(t)) for t in batch])
            matrix.set_shape([len(keys), 12])
            yield keys, matrix


def finish(summaries: Array, count: int, loss_scale: Array) -> Array:
    """`STATS` rows from the summaries of records of `count` elements."""
    low, high, centre, offset, half_squares, half_nonzero, scale, *digits = summaries.astype(np.float64).T
    out = np.empty(len(summaries), STATS)
    out["count"], out["zeros"] = count, count - digits[0] * _EXACT - 2 * half_nonzero
    out["nans"], out["infs"] = digits[1] * _EXACT + digits[2], digits[3] * _EXACT + digits[4]
    finite = count - out["nans"] - out["infs"]
    with np.errstate(all="ignore"):
        offset /= finite
        variance = np.where(low == high, 0, np.maximum(2 * half_squares / finite - offset**2, 0))
        mean = np.where(low == high, low * scale, centre + offset)
        scale *= loss_scale
        out["min"], out["max"] = (np.where(finite, x / loss_scale, np.nan) for x in (low, high))
        out["mean"], out["std"] = mean / scale, np.sqrt(variance) / scale
        out["l2"] = np.where(finite, np.sqrt((variance + mean**2) * finite) / scale, 0)
    return out


def _summaries(found: Moments, size: Tensor, padding: Tensor | int = 0) -> Tensor:
    """From the moments of `size` elements and of `padding` NaNs that don't count."""
    dtype = found.low.dtype

    def digits(count: Tensor) -> list[Tensor]:
        return [tf.cast(count // _EXACT, dtype), tf.cast(count % _EXACT, dtype)]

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
        quick = call(_quick_moments, tensors, inline=False)
    with tf.device(host):
        rows, accurate = call(_judge, [quick], inline=True)

        def recompute() -> Tensor:
            with tf.device(None), tf.device(device):
                return call(_recompute_each, [*tensors, rows, accurate], inline=False)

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
    accurate &= tf.math.is_finite(centre) & (half_nonzero < _EXACT / 2)
    unscaled = tf.pad(quick, [[0, 0], [0, 1]], constant_values=1)
    return tf.pad(unscaled, [[0, 0], [0, 5]]), accurate


def _recompute_each(vectors: list[Tensor]) -> Tensor:
    *tensors, rows, accurate = vectors
    count = len(tensors)
    each = zip(tensors, tf.split(rows, count), tf.unstack(accurate, count), strict=True)
    return tf.stack([call(_recompute_one, arguments, inline=False) for arguments in each])


def _recompute_one(vectors: list[Tensor]) -> Tensor:
    x, row, accurate = vectors
    return internals.lowered_cond(
        accurate[0], lambda: row, lambda: _summaries(moments.of_vector(as_real(x)), tf.size(x, tf.int64))
    )


# Under XLA the careful way is as few passes as the quick one, and a branch between them would make the host wait.


def _likely_size(tensor: Tensor) -> int:
    return likely_size(None if tensor.shape.rank is None else tensor.shape.as_list())


def _row_length(tensor: Tensor) -> int:
    return min(max(ROW, 1 << math.isqrt(_likely_size(tensor)).bit_length()), _LONGEST_ROW)


def _each_compiled(tensors: Sequence[Tensor], settings: Sequence[tuple[int, bool]]) -> Tensor:
    """Each tensor is reduced row by row, and two kernels then merge the rows of each."""
    each = [call(_of_rows, [t], *own, inline=True) for t, own in zip(tensors, settings, strict=True)]
    rows, sizes, padding = zip(*each, strict=True)
    # From shapes. To learn a number that a function returns, XLA would interpret all of that function.
    longest = tf.reduce_max(tf.stack(tf.shape_n(rows, tf.int32))[:, 1])
    longest += -longest % _MERGED
    stacked = tf.stack([_lengthen(rows[0].dtype).get_concrete_function()(own, longest) for own in rows], 1)
    columns = tf.unstack(tf.reshape(stacked, [len(Moments._fields), len(rows), longest // _MERGED, _MERGED]))
    found = Moments(*columns[:6], *(tf.cast(column, tf.int32) for column in columns[6:]))
    return _summaries(moments.merged(moments.merged(found)), tf.stack(sizes), tf.stack(padding))


def _of_rows(vectors: list[Tensor], row_length: int, dynamic: bool) -> list[Tensor]:
    """A matrix with a column of moments for each row, the vector's size, and its padding."""
    x = as_real(vectors[0])
    size, nan = tf.size(x, tf.int32), tf.constant(np.nan, x.dtype)
    if dynamic:
        x = internals.with_padding(x)
        x = tf.where(tf.range(tf.size(x, tf.int32)) < size, x, nan)
    x = tf.pad(x, [[0, -tf.size(x, tf.int32) % row_length]], constant_values=nan)
    columns = tf.stack(
        [tf.cast(field, x.dtype) for field in moments.of_rows(tf.reshape(x, [-1, row_length]))]
    )
    return [columns, size, tf.size(x, tf.int32) - size]


@functools.cache
def _lengthen(dtype: tf.DType) -> Any:
    def lengthen(columns: Tensor, length: Tensor) -> Tensor:
        nothing = tf.constant(moments.of_nothing(dtype), dtype)[:, None]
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
    return _summaries(moments.merged(moments.of_rows(rows)), sizes, tf.size(columns, tf.int32) - sizes)

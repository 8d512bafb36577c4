"""What can be tapped, and how each kind of value becomes plain tensors.

Tensors, variables, ragged and sparse tensors and indexed slices are checked here as a tap is reached. Later `payload`
has them cut to their first examples, passed through the user's `transform`, and taken apart.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from capture._core.spec import LARGEST_RECORD, CaptureMode, TapSpec
from capture._runtime.writes import ValueKind
from capture._tf.internals import Tensor, Value

_LIKELY_EXTENT = 32  # of an unknown axis
COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)


def is_recordable(value: Value) -> bool:
    is_tensor = isinstance(value, (tf.Tensor, *COMPOSITES)) or is_variable(value)
    return is_tensor and value.dtype not in (tf.variant, tf.resource)


def check(spec: TapSpec, value: Value, *, alone: bool) -> None:
    """Refuses a value that the user can't have meant. `alone` is false for one of several in a structure."""
    if not is_recordable(value):
        handle = isinstance(value, tf.Tensor)
        what = (
            f"a {value.dtype.name} tensor, which is only a handle" if handle else f"a {type(value).__name__}"
        )
        fix = "Tap a tensor or a variable, or a dict, list or tuple of them; tf.convert_to_tensor makes one."
        if isinstance(value, tf.distribute.DistributedValues):
            fix = "Tap it inside the function that you give to strategy.run, where each replica has its own."
        raise TypeError(f"The tap {spec.name!r} can't record {what}. {fix}")
    dtype = tf.as_dtype(value.dtype)
    if alone and spec.grad and not (dtype.is_floating or dtype.is_complex):
        raise TypeError(
            f"The tap {spec.name!r} has grad=True, but {dtype.name} has no gradient. Leave grad out."
        )


def snapshot(spec: TapSpec, value: Value) -> Any:
    """`value` as it is now, as a tensor or one of `COMPOSITES`."""
    if not isinstance(value, (tf.Tensor, *COMPOSITES)):
        value = tf.convert_to_tensor(value)
    shape = value.values.shape if isinstance(value, tf.IndexedSlices) else value.shape
    spec.check_rank(shape.rank or 0)
    if spec.transform is None and shape.rank is not None:
        spec.check_dims(shape)
    return value


def is_variable(value: Value) -> bool:
    return isinstance(value, tf.Variable) or (hasattr(value, "assign") and hasattr(value, "__tf_tensor__"))


def in_common_dtype(value: Value) -> Any:
    """The same numbers in a dtype that can be bitcast and can enter a `cond`, unlike float8, int4 and qint16."""
    dtype = value.dtype
    if not isinstance(value, tf.Tensor):
        return value
    if dtype.is_quantized:
        return tf.bitcast(value, tf.as_dtype(dtype.name.removeprefix("q")))
    if dtype.size == 1 and dtype not in (tf.bool, tf.int8, tf.uint8):
        return tf.cast(value, tf.float32 if dtype.is_floating else tf.int8)
    return value


def elements(value: Value) -> Any:
    """The tensor that holds the elements of a snapshot."""
    if isinstance(value, tf.Tensor):
        return value
    return value.flat_values if isinstance(value, tf.RaggedTensor) else value.values


def from_common_dtype(value: Tensor, name: str) -> Any:
    """Undoes `in_common_dtype`."""
    dtype = tf.as_dtype(name)
    return tf.bitcast(value, dtype) if dtype.is_quantized else tf.cast(value, dtype)


def first_examples(value: Value, examples: int | None) -> Any:
    if examples is None or isinstance(value, tf.IndexedSlices):  # rows of a weight, not examples
        return value
    if isinstance(value, tf.SparseTensor):
        size = tf.concat([[examples], value.dense_shape[1:]], 0)
        return tf.sparse.slice(value, tf.zeros_like(size), size)
    if value.shape.rank or isinstance(value, tf.RaggedTensor):
        return value[:examples]
    if value.shape.rank is None:  # it may be a scalar
        shape = tf.shape(value, tf.int64)
        return tf.slice(
            value, tf.zeros_like(shape), tf.concat([tf.minimum(shape[:1], examples), shape[1:]], 0)
        )
    return value


def take_apart(value: Value) -> tuple[ValueKind, list[Any]]:
    """The tensors of a snapshot, elements first."""
    if isinstance(value, tf.IndexedSlices):
        dense_shape = value.dense_shape
        if dense_shape is None:
            rows = tf.cast(tf.maximum(tf.reduce_max(value.indices), -1), tf.int32) + 1  # there may be none
            dense_shape = tf.concat([[rows], tf.shape(value.values, tf.int32)[1:]], 0)
        return ValueKind.SPARSE, [value.values, tf.cast(value.indices, tf.int64)[:, None], dense_shape]
    if isinstance(value, tf.SparseTensor):
        return ValueKind.SPARSE, [value.values, value.indices, value.dense_shape]
    if isinstance(value, tf.RaggedTensor):
        return ValueKind.RAGGED, [value.flat_values, *value.nested_row_splits]
    return ValueKind.DENSE, [value]


def sum_repeats(rows: Tensor, indices: Tensor, dense_shape: Tensor) -> tuple[Any, Any]:
    """A sparse value's rows with those of one index added up, and the number of rows that this frees.

    Those are filled with NaN and not cut off, since the host would have to wait for a shape that depends on the data.
    """
    extents = tf.cast(dense_shape, tf.int64)[: tf.shape(indices)[1]]
    keys = tf.reduce_sum(indices * tf.math.cumprod(extents, exclusive=True, reverse=True), 1)
    order = tf.argsort(keys)
    keys = tf.gather(keys, order)
    places, size = tf.range(tf.size(keys)), tf.size(keys)
    repeated = tf.equal(keys, tf.gather(keys, tf.maximum(places - 1, 0))) & (places > 0)
    if not rows.dtype.is_complex:
        rows = tf.cast(rows, tf.float32 if rows.dtype.is_floating and rows.dtype.size <= 4 else tf.float64)
    repeats = tf.cumsum(tf.cast(repeated, tf.int32))
    sums = tf.math.unsorted_segment_sum(tf.gather(rows, order), places - repeats, size)
    freed = tf.math.count_nonzero(repeated)
    used = tf.reshape(
        places < size - tf.cast(freed, tf.int32), tf.concat([[size], tf.ones_like(tf.shape(rows)[1:])], 0)
    )
    return tf.ensure_shape(tf.where(used, sums, tf.cast(math.nan, rows.dtype)), rows.shape), freed


def likely_size(shape: Sequence[int | None] | None) -> int:
    """A guess at the number of elements, where a trace must choose by size."""
    return math.prod(_LIKELY_EXTENT if n is None else n for n in ((None,) * 3 if shape is None else shape))


def _known_bytes(value: Value) -> int:
    """The size of a snapshot, with each unknown axis taken as 1."""
    if not isinstance(value, tf.Tensor) or value.dtype == tf.string:
        return 0
    size = int(value.dtype.size)
    for extent in value.shape if value.shape.rank else ():
        size *= 1 if extent is None else extent
    return size


def check_size(spec: TapSpec, value: Value, examples: int | None) -> None:
    size = _known_bytes(value)
    if size > LARGEST_RECORD and examples and value.shape[0]:
        size = size // value.shape[0] * examples
    spec.check_size(size)


def transformed(spec: TapSpec, form: CaptureMode, value: Value) -> Value:
    """What to record for `value`. Its first examples are cut out before, since the result may have no such axis."""
    assert spec.transform is not None
    try:
        result = spec.transform(first_examples(value, form.examples))
    except Exception as error:
        # In a graph it runs as the trace ends, so the traceback doesn't show the tap.
        error.add_note(f"This is in the `transform` of the tap {spec.name!r}.")
        raise
    if not is_recordable(result):
        raise TypeError(
            f"The `transform` of the tap {spec.name!r} returned a {type(result).__name__}. "
            "Return one tensor, made with TensorFlow's or Keras's ops."
        )
    if result.dtype == tf.string and value.dtype != tf.string:
        raise TypeError(
            f"The `transform` of the tap {spec.name!r} turned numbers into strings, which no device can make. "
            "Record the numbers, and convert them when you read the run."
        )
    result = snapshot(dataclasses.replace(spec, transform=None), result)
    if not form.reduced:
        check_size(spec, result, None)
    return result

"""TensorFlow's tensors and variables as Keras handles them: the part of the back end that computes with values.

Keras wraps variables, hangs masks on tensors, and has a loop over time of its own for each back end. `backend.py` hands
these functions to `_keras`.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from capture._core.description import Shape
from capture._core.nests import Nest
from capture._core.record import Array, Ragged, Sparse
from capture._keras import internals as keras_internals
from capture._runtime.backend import PROJECTION_TURNS, SAMPLE_OFFSET, WeightedLoss
from capture._tf import internals, values
from capture._tf.internals import Tensor, Value


def unwrapped(value: Any) -> Any:
    """The `tf.Variable` inside a Keras variable, which mixed precision would otherwise cast. Else `value`."""
    for flavor in () if isinstance(value, tf.Tensor) else keras_internals.flavors():
        if isinstance(value, flavor.variable):
            return value._variable if flavor.is_legacy else value._value
    return value


def as_tensor(value: Any) -> Tensor:
    if values.is_variable(value):
        return tf.identity(unwrapped(value))
    # A copy, since a tensor can share the memory of an array that the caller goes on to fill again.
    return tf.convert_to_tensor(
        np.array(value) if hasattr(value, "__array__") and not tf.is_tensor(value) else value
    )


def as_array(value: Value) -> Array | Ragged | Sparse:
    if isinstance(value, tf.RaggedTensor):
        return Ragged(np.array(value.flat_values), tuple(map(np.array, value.nested_row_splits)))
    if isinstance(value, tf.SparseTensor | tf.IndexedSlices):
        _, (rows, indices, dense_shape) = values.take_apart(value)
        return Sparse(np.array(indices), np.array(rows), tuple(np.array(dense_shape).tolist()))
    return np.array(tf.convert_to_tensor(unwrapped(value)))


def when_computed(value: Value, when: Any, receive: Callable[[Array | Ragged | Sparse], object]) -> None:
    if not tf.inside_function() and (when is None or when):
        receive(as_array(value))


def condition(name: str, when: object) -> bool | Tensor:
    if when is None or isinstance(when, bool | np.bool_):
        return when is None or bool(when)
    if isinstance(when, tf.Tensor | np.ndarray) or values.is_variable(when):
        tensor = tf.convert_to_tensor(when)
        if tensor.dtype == tf.bool and tensor.shape.rank in (0, None):
            return bool(tensor) if not tf.is_symbolic_tensor(tensor) else tensor
        what = f"a {tensor.dtype.name} tensor of shape {tensor.shape}"
    else:
        what = repr(when)
    raise TypeError(
        f"`when` of the tap {name!r} is {what}. Give a Python bool or a scalar bool tensor, such as "
        "tf.reduce_any(condition)."
    )


def carry_over(old: Value, new: Value, *, logits: bool = True) -> Value:
    """Gives `new` what Keras reads off `old`, if that has them: its mask, and the logits behind a softmax."""
    if isinstance(old, tf.Tensor):
        if logits and tf.is_symbolic_tensor(old) and old.op.type in ("Softmax", "Sigmoid"):
            new._keras_logits = old.op.inputs[0]
        for name in {"_keras_mask", *(["_keras_logits"] if logits else [])} & vars(old).keys():
            setattr(new, name, getattr(old, name))
    return new


def on_gradient(value: Value, visit: Callable[[Tensor], Tensor], *, changes: bool) -> Value:
    def identity(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return tf.identity(x), lambda gradient: visit(tf.convert_to_tensor(gradient) if changes else gradient)

    if not isinstance(value, tf.Tensor) or not (changes or value.dtype.is_floating):
        return value
    # With no logits to go back to, a crossentropy's gradient has to come through the change.
    return carry_over(value, tf.custom_gradient(identity)(value), logits=not changes)


def replace(name: str, value: Nest, change: Callable[[Nest], Nest]) -> Nest:
    value = tf.nest.map_structure(
        lambda v: v if v is None or tf.is_tensor(v) else tf.convert_to_tensor(v), value
    )
    return _checked(name, value, change(value))


def _checked(name: str, old: Nest, new: Nest) -> Nest:
    if tf.nest.is_nested(old):
        try:
            return tf.nest.map_structure(lambda *pair: _checked(name, *pair), old, new, check_types=False)
        except ValueError as error:
            raise ValueError(
                f"{name!r} has several tensors, and its change must give as many. {error}"
            ) from None
    if old is None or new is old:
        return old
    if not (tf.is_tensor(new) or values.is_variable(new)):
        # NumPy's default width is no choice of the user's.
        array, dtype = np.asarray(new), tf.as_dtype(old.dtype)
        if array.dtype == object:
            raise TypeError(f"The change of {name!r} gave {new!r}. It must give a tensor or an array.")
        alike = array.dtype.kind == ("f" if dtype.is_floating else np.dtype(dtype.as_numpy_dtype).kind)
        new = tf.constant(array.astype(dtype.as_numpy_dtype) if alike else array)
    new = tf.convert_to_tensor(new) if values.is_variable(new) else new
    if new.dtype != old.dtype:
        raise TypeError(
            f"{name!r} is {old.dtype.name}, and its change gave {new.dtype.name}. Cast it with tf.cast."
        )
    wrong = f"{name!r} has shape {old.shape}, and its change must keep that. To fill it, use lambda x: x * 0 + number."
    if not old.shape.is_compatible_with(new.shape):
        raise ValueError(f"{wrong} It gave {new.shape}.")
    if isinstance(old, tf.Tensor) and not (old.shape.is_fully_defined() and new.shape.is_fully_defined()):
        # XLA drops an assertion, but refuses to compile a reshape that doesn't fit.
        checks = (
            [] if internals.in_xla() else [tf.debugging.assert_equal(tf.shape(new), tf.shape(old), wrong)]
        )
        with tf.control_dependencies(checks):
            new = tf.reshape(new, tf.shape(old), name="change_must_keep_shape")
        new.set_shape(old.shape)
    masked = isinstance(new, tf.Tensor) and "_keras_mask" in vars(old)
    return (
        carry_over(old, tf.identity(new), logits=False) if masked else new
    )  # it may be a tensor of the user's


# Samples for what="health". Their shapes follow from the value's, so a device never waits for them.


def dense_shape(value: object) -> Shape | None:
    if not isinstance(value, tf.Tensor) or value.shape.rank is None:
        return None
    real = value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool
    return tuple(value.shape.as_list()) if real else None


def sample(value: Tensor, width: int, rows: int, columns: int) -> Tensor:
    matrix = tf.reshape(value, [-1, width])
    matrix = tf.cast(tf.gather(matrix, _sampled_rows(tf.shape(matrix)[0], rows)), tf.float32)
    return matrix if columns == width else tf.gather(matrix, np.arange(columns) * width // columns, axis=1)


def sample_weights(weights: Tensor, value: Tensor, width: int, rows: int) -> Tensor:
    flat, count = tf.reshape(weights, [-1, 1]), tf.shape(tf.reshape(value, [-1, width]))[0]
    given = tf.maximum(tf.size(flat), 1)
    places = (
        _sampled_rows(count, rows)
        // tf.maximum(count // given, 1)
        * tf.maximum(given // tf.maximum(count, 1), 1)
    )
    return tf.cast(tf.gather(flat, tf.minimum(places, given - 1)), tf.float32)


def _sampled_rows(count: Tensor, rows: int) -> Tensor:
    places, stride = tf.range(tf.minimum(count, rows)), tf.maximum(count // rows, 1)
    return places * stride + places * SAMPLE_OFFSET % stride


def projections(parts: Sequence[Tensor], examples: int) -> Tensor:
    sums = []
    for number, part in enumerate(parts):
        first = tf.cast(part[:examples], tf.float32)
        rows = tf.reshape(first, [tf.shape(first)[0], tf.reduce_prod(tf.shape(first)[1:])])
        places = tf.range(1.0, tf.cast(tf.shape(rows)[1], tf.float32) + 1)
        # No product of matrices, which a GPU or TPU rounds to fewer bits.
        sums.append(
            tf.stack(
                [tf.reduce_sum(rows * tf.sin(places * (turn + number)), 1) for turn in PROJECTION_TURNS], 1
            )
        )
    # An input that has no axis of examples has another length, and adds nothing that tells them apart.
    size = tf.shape(sums[0])[0]
    return functools.reduce(
        tf.add, (tf.pad(one[:size], [[0, tf.maximum(size - tf.shape(one)[0], 0)], [0, 0]]) for one in sums)
    )


# The loss of each example


def example_losses(losses: Sequence[WeightedLoss]) -> Tensor:
    each = [
        _each_example(loss) if loss.loss_weight is None else _each_example(loss) * loss.loss_weight
        for loss in losses
    ]
    return _total([(own, loss.reduction == "sum") for own, loss in zip(each, losses, strict=True)])


def _each_example(loss: WeightedLoss) -> Any:
    """Losses whose mean is what an averaging reduction gives, or whose sum is what `"sum"` does."""
    weighted, weights, reduction, _ = loss
    if isinstance(weighted, tf.RaggedTensor):
        elements = weighted.merge_dims(1, -1)
        sums = tf.reduce_sum(elements, 1)
        share = tf.cast(elements.nrows(), sums.dtype) / tf.cast(tf.size(elements), sums.dtype)
        return sums if reduction == "sum" else sums * share
    each = weighted
    if weighted.shape.rank not in (0, 1):
        reduce = tf.reduce_sum if reduction == "sum" else tf.reduce_mean
        each = reduce(weighted, axis=tf.range(1, tf.rank(weighted)))
    if reduction == "mean_with_sample_weight" and weights is not None and weighted.shape.rank != 0:
        each *= tf.math.divide_no_nan(tf.cast(tf.size(weighted), each.dtype), tf.reduce_sum(weights))
    return each


def _total(losses: list[tuple[Any, bool]]) -> Any:
    """Adds the losses of a model's outputs, of which some may have been flattened over tokens, or be one number.

    The result's mean is the total loss. If Keras sums every one of them, its sum is.
    """
    sizes = [tf.size(loss) for loss, _ in losses if loss.shape.rank]
    if len(losses) == 1 or not sizes:
        return functools.reduce(tf.add, [loss for loss, _ in losses])
    # Under tf-keras, XLA doesn't take a `reduce_min` of these for a constant.
    examples, parts = functools.reduce(tf.minimum, sizes), []
    for loss, summed in losses:
        part = loss
        if loss.shape.rank:
            owners = tf.minimum(
                tf.range(tf.size(loss)) // (tf.size(loss) // tf.maximum(examples, 1)), examples - 1
            )
            part = tf.math.unsorted_segment_mean(loss, owners, examples)
        parts.append(part * tf.cast(tf.size(loss), loss.dtype) if summed else part)
    total = functools.reduce(tf.add, parts)
    return total / tf.cast(examples, total.dtype) if all(summed for _, summed in losses) else total


# A recurrent layer's states are carried out of Keras's loop over time beside the cell's output.


def rnn_with_states(rnn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """What Keras's `rnn(*args, **kwargs)` returns, and each state as `(example, time, ...)`."""
    bound = inspect.signature(rnn).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    step, all_outputs = given["step_function"], given.get("return_all_outputs", True)
    samples: list[Any] = []

    # One tensor, since Keras can't unroll a masked loop whose output is nested.
    def step_with_states(inputs: Nest, states: Tensor) -> tuple[Any, Any]:
        output, new_states = step(inputs, states)
        samples[:] = output, tf.nest.flatten(new_states)
        columns = [tf.reshape(t, [-1, _width(t)]) for t in tf.nest.flatten(samples)]
        return tf.concat([tf.cast(column, columns[0].dtype) for column in columns], 1), new_states

    given.update(step_function=step_with_states, return_all_outputs=True)
    last, every, final_states = rnn(*bound.args, **bound.kwargs)

    def split(joined: Tensor) -> Any:
        flat, leading = tf.nest.flatten(samples), joined.shape[:-1]
        pieces = []
        for piece, sample in zip(tf.split(joined, [_width(t) for t in flat], -1), flat, strict=True):
            piece = tf.reshape(piece, tf.concat([tf.shape(joined)[:-1], sample.shape[1:]], 0))
            pieces.append(tf.cast(tf.ensure_shape(piece, leading + sample.shape[1:]), sample.dtype))
        return tf.nest.pack_sequence_as(samples, pieces)

    def batch_first(tensor: Tensor) -> Any:
        return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)]) if given["time_major"] else tensor

    def turned(tensor: Tensor) -> Any:
        """Between the input's order of time and the loop's."""
        return tf.reverse(tensor, [1]) if given["go_backwards"] else tensor

    outputs, states = split(every)
    if not all_outputs:
        outputs = tf.nest.map_structure(lambda t: t[-1:] if given["time_major"] else t[:, -1:], outputs)
    states = list(map(batch_first, states))
    if given["mask"] is not None:
        mask = turned(batch_first(tf.cast(given["mask"], tf.bool)))
        mask = mask if mask.shape.rank == 2 else mask[:, :, 0]
        pairs = zip(states, tf.nest.flatten(given["initial_states"]), strict=True)
        states = [_carried_over_masked_steps(state, initial, mask) for state, initial in pairs]
    return (split(last)[0], outputs, final_states), list(map(turned, states))


def _carried_over_masked_steps(states: Tensor, initial: Tensor, mask: Tensor) -> Any:
    """A masked step keeps the state before it, where its output may be zero."""
    unmasked = tf.argsort(tf.cast(~mask, tf.int32), axis=1, stable=True) + 1
    latest = tf.gather(
        tf.pad(unmasked, [[0, 0], [1, 0]]), tf.cumsum(tf.cast(mask, tf.int32), 1), batch_dims=1
    )
    return tf.gather(tf.concat([tf.cast(initial, states.dtype)[:, None], states], 1), latest, batch_dims=1)


def _width(tensor: Tensor) -> int:
    if not tensor.shape[1:].is_fully_defined():
        raise ValueError(
            f'what="state" needs states whose size is known, and one has shape {tensor.shape}. '
            "Give the model's input a fixed size, but for its batch and time axes."
        )
    return math.prod(tensor.shape[1:])

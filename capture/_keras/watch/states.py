"""Gets a recurrent layer's states out of Keras's loop over time, by carrying them beside the cell's output."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._keras import internals
from capture._keras.overrides import wrapped
from capture._keras.types import Layer
from capture._tf.internals import Tensor
from capture._tf.trace import Rewrite, Trace, note


def step_by_step(layer: Layer, *, with_states: bool) -> contextlib.AbstractContextManager[object]:
    """Around a watched call of a recurrent layer. It marks the trace, whose ops are then not the user's."""
    if not tf.executing_eagerly():
        note(Trace(marks={Rewrite(functools.partial(_as_when_watched, weakref.ref(layer), with_states))}))
    return internals.unfused(layer)


@contextlib.contextmanager
def _as_when_watched(reference: weakref.ref[Layer], with_states: bool) -> Iterator[None]:
    def call(original: Original, *args: Nest, **kwargs: Nest) -> Nest:
        with Hooks() as hooks:
            for flavor in internals.flavors() if with_states else ():
                hooks.wrap(*flavor.rnn, lambda rnn, *args, **kwargs: rnn_with_states(rnn, args, kwargs)[0])
            return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        if (layer := reference()) is not None:
            stack.enter_context(internals.unfused(layer))
            stack.enter_context(wrapped(layer, "call", call))
        yield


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

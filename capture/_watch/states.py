"""Gets a recurrent layer's states out of Keras's loop over time, by carrying them beside the cell's output."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def rnn_with_states(rnn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """What Keras's `rnn(*args, **kwargs)` returns, and each state by name, as `(example, time, ...)`."""
    bound = inspect.signature(rnn).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    step, all_outputs = given["step_function"], given.get("return_all_outputs", True)
    samples: list[Any] = []

    # One tensor, since Keras can't unroll a masked loop whose output is nested.
    def step_with_states(inputs: Any, states: Any) -> tuple[Any, Any]:
        output, new_states = step(inputs, states)
        samples[:] = output, tf.nest.flatten(new_states)
        columns = [tf.reshape(t, [-1, _width(t)]) for t in tf.nest.flatten(samples)]
        return tf.concat([tf.cast(column, columns[0].dtype) for column in columns], 1), new_states

    given.update(step_function=step_with_states, return_all_outputs=True)
    last, every, final_states = rnn(*bound.args, **bound.kwargs)

    def split(joined: Any) -> Any:
        flat, leading = tf.nest.flatten(samples), joined.shape[:-1]
        pieces = []
        for piece, sample in zip(tf.split(joined, [_width(t) for t in flat], -1), flat, strict=True):
            piece = tf.reshape(piece, tf.concat([tf.shape(joined)[:-1], sample.shape[1:]], 0))
            pieces.append(tf.cast(tf.ensure_shape(piece, leading + sample.shape[1:]), sample.dtype))
        return tf.nest.pack_sequence_as(samples, pieces)

    outputs, states = split(every)
    if not all_outputs:
        outputs = tf.nest.map_structure(lambda t: t[-1:] if given["time_major"] else t[:, -1:], outputs)
    if given["time_major"]:
        states = [tf.experimental.numpy.swapaxes(state, 0, 1) for state in states]
    if given["go_backwards"]:  # so that they line up with the input
        states = [tf.reverse(state, [1]) for state in states]
    names = ("h", "c") if len(states) <= 2 else map(str, range(len(states)))
    return (split(last)[0], outputs, final_states), dict(zip(names, states, strict=False))


def _width(tensor: Any) -> int:
    return math.prod(tensor.shape[1:])

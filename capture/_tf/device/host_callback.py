"""The three things for which a running graph calls Python, in whichever session is open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from capture._runtime import active
from capture._tf.device.items import Payload
from capture._tf.device.layout import WriteGroup
from capture._tf.internals import OWN_SCOPE, Tensor, Value


class HostCallbacks(NamedTuple):
    deliver: Callable[[WriteGroup, Sequence[Tensor]], None]
    drain: Callable[[], None]
    make_room: Callable[[int, Tensor, Tensor, Sequence[Tensor]], None]


def hand_over(lay_out: Callable[..., Payload], inputs: list[Value]) -> Tensor:
    """Gives the session `lay_out(*inputs)` from `tf.data`, whose threads run ahead of the steps."""
    return _on_host(lambda host, *values: host.deliver(*lay_out(*values)[:2]), inputs)


def run_callbacks() -> Tensor:
    """Stops the step until the callbacks of all that it has written have run."""
    return _on_host(lambda host: host.drain(), [])


def make_room(number: int, call: Tensor, key: Tensor, tensors: list[Tensor]) -> Tensor:
    """For a prologue. The first two of `tensors` only order it."""
    return _on_host(
        lambda host, call, key, *rest: host.make_room(number, call, key, rest[2:]), [call, key, *tensors]
    )


def _on_host(act: Callable[..., None], inputs: list[Tensor]) -> Tensor:
    def call(*tensors: Tensor) -> bool:
        if (host := active.get(HostCallbacks)) is not None:
            act(host, *tensors)
        return True

    with tf.name_scope(OWN_SCOPE):
        return tf.py_function(call, inputs, tf.bool)

"""The two things for which a running graph calls Python, in whichever session is open."""

from __future__ import annotations

import tensorflow as tf

from capture import _active
from capture._tf.device.items import Payload
from capture._tf.internals import Tensor


def hand_over(payload: Payload) -> Tensor:
    """Gives the session tensors from `tf.data`, whose threads run ahead of the steps."""
    group = payload.group

    def deliver(*tensors: Tensor) -> bool:
        if _active.recording is not None:
            _active.recording.calls.hand(None, 0, group, tensors)
        return True

    return tf.py_function(deliver, payload.tensors, tf.bool)


def run_callbacks() -> Tensor:
    """Stops the step until the callbacks of all that it has written have run."""

    def drain() -> bool:
        if _active.recording is not None:
            _active.recording.drain.run()
        return True

    return tf.py_function(drain, [], tf.bool)

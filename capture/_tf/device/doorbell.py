"""The `tf.py_function` path, by which a running graph hands tensors to whichever session is open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from capture import _active
from capture._tf.device.site import Firing, Site


def ring(what: Firing | Site, cursor: Any | None, tensors: Sequence[Any]) -> Any:
    """Delivers a firing's tensors, or the pages of a site that found no room. Returns a tensor that awaits it.

    `cursor` is that of the buffer whose earlier writes come first, if there is one.
    """

    def deliver(*arguments: Any) -> bool:
        if _active.recording is not None:
            at = None if cursor is None else arguments[0].numpy().tolist()
            _active.recording.calls.deliver(what, at, arguments[at is not None :])
        return True

    return tf.py_function(deliver, tensors if cursor is None else [cursor, *tensors], tf.bool)

"""`TPUStrategy`: one trace for all cores, each of which writes to a buffer of its own."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from strategies import _single
from strategies._placement import Home, Placement


def handles(strategy: Any) -> bool:
    return isinstance(
        strategy,
        tf.distribute.TPUStrategy
        | tf.distribute.experimental.TPUStrategy
        | tf.compat.v1.distribute.experimental.TPUStrategy,
    )


def place(strategy: Any, context: Any | None) -> Placement:
    if context is None:
        return _single.place(strategy, context)
    # These are in replica order, as the inputs of a replicated handle must be.
    devices = strategy.extended.worker_devices
    return Placement(tuple(Home(replica, device) for replica, device in enumerate(devices)), replicated=True)

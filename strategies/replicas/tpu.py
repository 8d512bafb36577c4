"""`TPUStrategy`: one trace for all cores, each of which writes to a buffer of its own."""

from __future__ import annotations

import tensorflow as tf

from capture._strategies.replicas import ONE_REPLICA, Placement, ReplicaDevice

STRATEGIES = (
    tf.distribute.TPUStrategy,
    tf.distribute.experimental.TPUStrategy,
    tf.compat.v1.distribute.experimental.TPUStrategy,
)


def place(strategy: tf.distribute.Strategy, context: tf.distribute.ReplicaContext | None) -> Placement:
    if context is None:
        return ONE_REPLICA
    # These are in replica order, as the inputs of a replicated handle must be.
    devices = strategy.extended.worker_devices
    return Placement(
        tuple(ReplicaDevice(replica, device) for replica, device in enumerate(devices)), replicated=True
    )

"""`MirroredStrategy`, `MultiWorkerMirroredStrategy` and `CentralStorageStrategy`.

Each traces the step once for each local replica, so the replica id is known at trace time.
"""

from __future__ import annotations

import tensorflow as tf

from capture._strategies.replicas import ONE_REPLICA, Placement, ReplicaDevice

STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.experimental.CentralStorageStrategy,
    tf.compat.v1.distribute.MirroredStrategy,
    tf.compat.v1.distribute.experimental.MultiWorkerMirroredStrategy,
    tf.compat.v1.distribute.experimental.CentralStorageStrategy,
)


def place(strategy: tf.distribute.Strategy, context: tf.distribute.ReplicaContext | None) -> Placement:
    if context is None:
        return ONE_REPLICA
    replica = int(tf.get_static_value(context.replica_id_in_sync_group))
    devices = strategy.extended.worker_devices  # this worker's only; ids are global
    return Placement((ReplicaDevice(replica, devices[replica % len(devices)]),))

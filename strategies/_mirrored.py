"""`MirroredStrategy`, `MultiWorkerMirroredStrategy` and `CentralStorageStrategy`.

Each traces the step once for each local replica, so the replica id is known at trace time.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from strategies import _single
from strategies._placement import Home, Placement


def handles(strategy: Any) -> bool:
    v1 = tf.compat.v1.distribute
    return isinstance(
        strategy,
        tf.distribute.MirroredStrategy
        | tf.distribute.MultiWorkerMirroredStrategy
        | tf.distribute.experimental.CentralStorageStrategy
        | v1.MirroredStrategy
        | v1.experimental.MultiWorkerMirroredStrategy
        | v1.experimental.CentralStorageStrategy,
    )


def place(strategy: Any, context: Any | None) -> Placement:
    if context is None:
        return _single.place(strategy, context)
    replica = int(tf.get_static_value(context.replica_id_in_sync_group))
    devices = strategy.extended.worker_devices  # this worker's only; ids are global
    return Placement((Home(replica, devices[replica % len(devices)]),))

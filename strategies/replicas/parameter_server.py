"""`ParameterServerStrategy`: the coordinator traces once, and any worker may run the trace."""

from __future__ import annotations

import tensorflow as tf

from capture._strategies.replicas import Placement, ReplicaDevice

STRATEGIES = (tf.distribute.ParameterServerStrategy,)


def place(strategy: tf.distribute.Strategy, context: tf.distribute.ReplicaContext | None) -> Placement:
    # A variable would go to a parameter server, where the workers would race for it.
    replica = 0 if context is None else int(tf.get_static_value(context.replica_id_in_sync_group))
    return Placement((ReplicaDevice(replica, "/job:chief/replica:0/task:0/device:CPU:0"),), dispatched=True)

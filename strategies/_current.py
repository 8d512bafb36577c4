"""Finds the module for the strategy in scope."""

from __future__ import annotations

from strategies._placement import Backend, Placement


def placement() -> Placement:
    """The placement of whatever is being traced or run in this thread."""
    # Imported here, so that a process that only launches workers never loads TensorFlow.
    import tensorflow as tf

    from strategies import _mirrored, _parameter_server, _single, _tpu

    strategy, context = tf.distribute.get_strategy(), tf.distribute.get_replica_context()
    backends: tuple[Backend, ...] = (_tpu, _parameter_server, _mirrored, _single)
    for backend in backends if tf.distribute.has_strategy() else (_single,):
        if backend.handles(strategy):
            return backend.place(strategy, context)
    raise NotImplementedError(
        f"capture can't tell the replicas of {type(strategy).__name__} apart. Use one of TensorFlow's own "
        "strategies or a subclass of one, or set CAPTURE_DISABLE=1."
    )

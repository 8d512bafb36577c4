"""Finds the module in `_backends` for the strategy in scope."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable

from capture._strategies import _backends
from capture._strategies._placement import ONE_REPLICA, Placement


def placement() -> Placement:
    """The placement of whatever is being traced or run in this thread."""
    # Imported here, so that a process that only launches workers never loads TensorFlow.
    import tensorflow as tf

    if not tf.distribute.has_strategy():
        return ONE_REPLICA
    strategy, known = tf.distribute.get_strategy(), _discover()
    for kind in type(strategy).__mro__:
        if kind in known:
            return known[kind](strategy, tf.distribute.get_replica_context())
    if strategy.num_replicas_in_sync == 1:
        return ONE_REPLICA
    raise NotImplementedError(
        f"capture can't tell the replicas of {type(strategy).__name__} apart. Use one of TensorFlow's own "
        "strategies or a subclass of one, or set CAPTURE_DISABLE=1."
    )


@functools.cache
def _discover() -> dict[type, Callable[..., Placement]]:
    found = pkgutil.iter_modules(_backends.__path__, f"{_backends.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return {kind: module.place for module in modules for kind in module.STRATEGIES}

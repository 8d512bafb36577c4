"""The one thing that `capture` asks of a strategy: whose buffer the ops that are traced right now should write to.

Each kind of strategy has a module here. To support another, add a file that has these two names:

- `STRATEGIES`: the classes that it is for. It also gets their subclasses, unless another module names those.
- `place(strategy, context)`: the `Placement` in a replica context, which is `None` outside any replica.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ReplicaDevice:
    """Where one replica's buffer lives."""

    replica: int
    device: str | None = None  # None: wherever a variable made here would go


@dataclass(frozen=True)
class Placement:
    """Which replica this is, where its buffer lives, and how the host gets at it."""

    homes: tuple[ReplicaDevice, ...]
    #: One trace runs on all these devices at once, always compiled, and the replica id exists only at run time.
    replicated: bool = False
    #: A coordinator sends the trace to any of its workers. `homes` then only stands in for their buffers,
    #: and the trace can't call Python.
    dispatched: bool = False


#: With no strategy, with `OneDeviceStrategy`, and outside any replica: replica 0, on the current device.
ONE_REPLICA = Placement((ReplicaDevice(0),))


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
    """Each strategy class, with the `place` of the module here that names it."""
    found = pkgutil.iter_modules(__path__, f"{__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return {kind: module.place for module in modules for kind in module.STRATEGIES}

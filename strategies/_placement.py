"""The one thing `capture` asks of a strategy: whose buffer the ops traced right now should write to."""

from __future__ import annotations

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

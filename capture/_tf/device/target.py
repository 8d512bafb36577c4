"""Where the taps being traced right now write to, and by what means."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._tf import internals
from capture._tf.device.buffer import DeviceBuffer
from capture._tf.device.host_queue import HostQueue, host_of
from capture._tf.device.variables import Variable, outside_traces
from capture._tf.internals import Tensor


@dataclass(frozen=True)
class Target:
    """One replica's, or on a TPU those of all cores."""

    queues: tuple[HostQueue, ...]
    buffers: tuple[DeviceBuffer, ...]  # none outside XLA
    device: str  # where the replica computes
    replicated: bool
    dispatched: bool  # a coordinator chooses the machine, so the trace must name none

    @property
    def compiled(self) -> bool:
        return bool(self.buffers)

    @property
    def calls_python(self) -> bool:
        return not (self.compiled or self.dispatched) and internals.is_local(self.queues[0].device)

    def host(self, queue: HostQueue) -> str:
        return host_of("") if self.dispatched else queue.device

    def device_for(self, tensor: Tensor) -> str | None:
        """Where to work on a tensor, so that only the result crosses to the host."""
        if self.compiled:
            return None
        if tensor.dtype in (tf.int32, tf.string):  # TensorFlow keeps these in the host's memory
            return self.host(self.queues[0])
        return None if self.dispatched else tensor.device or self.device

    def handle(self, choose: Callable[[DeviceBuffer], Variable]) -> Tensor:
        """The handle by which compiled code reaches a variable of its own buffer."""
        handles = [choose(buffer).handle for buffer in self.buffers]
        return internals.reachable(internals.tpu_handle(handles) if self.replicated else handles[0])

    def read(self, choose: Callable[[DeviceBuffer], Variable]) -> Tensor:
        return choose(self.buffers[0]).traced(self.handle(choose))


def current_target(placement: Any) -> Target:
    """The target for a `strategies` placement in the graph being built."""
    compiled = placement.replicated or internals.in_xla()
    known: dict[Any, Target] = internals.notes(internals.default_graph()).setdefault("targets", {})
    if (placement, compiled) not in known:
        homes = [(home.replica, _full_name(home.device)) for home in placement.homes]
        queues = tuple(_shared(HostQueue, replica, host_of(device)) for replica, device in homes)
        buffers = tuple(_shared(DeviceBuffer, *home) for home in homes) if compiled else ()
        known[placement, compiled] = Target(
            queues, buffers, homes[0][1], placement.replicated, placement.dispatched
        )
    return known[placement, compiled]


def _full_name(device: str | None) -> str:
    with outside_traces(device):
        return str(internals.new_handle(tf.float32, ()).device)


_eager: dict[tuple[Any, ...], Any] = {}
_making = threading.Lock()


def _shared(kind: type[HostQueue | DeviceBuffer], replica: int, device: str) -> Any:
    """The one that all traces use for this replica on this device."""
    with _making, outside_traces(device):
        if tf.executing_eagerly():
            known, context = _eager, internals.eager_context_id()
        else:
            known, context = internals.notes(internals.default_graph()).setdefault("resources", {}), 0
        key = (kind, replica, device, context)
        if key not in known or known[key].invalidated:
            known[key] = kind(replica)
        return known[key]

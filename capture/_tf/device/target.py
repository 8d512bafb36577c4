"""Where the taps being traced right now write to, and by what means."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._tf import internals
from capture._tf.device.variables import Cell, Variables, variables_for


@dataclass(frozen=True)
class Target:
    buffers: tuple[Variables, ...]  # several only on a TPU
    compiled: bool
    replicated: bool
    dispatched: bool

    @property
    def calls_python(self) -> bool:
        return not (self.compiled or self.dispatched)

    @property
    def device(self) -> str | None:
        return self.buffers[0].device if self.calls_python else None

    @property
    def in_v1_graph(self) -> bool:
        return self.buffers[0].graph is not None

    def handle(self, cells: list[Cell]) -> Any:
        """The handle by which the trace reaches one of these cells, which are one for each buffer."""
        handles = [cell.handle for cell in cells]
        return internals.reachable(internals.tpu_handle(handles) if self.replicated else handles[0])


def current_target(placement: Any) -> Target:
    """The target for a `strategies` placement in the graph being built."""
    compiled = placement.replicated or internals.in_xla()
    known: dict[Any, Target] = internals.notes(internals.default_graph()).setdefault("targets", {})
    if (placement, compiled) not in known:
        # A GPU scatters floats but not int32, and a TPU may flush the floats that it moves.
        word = tf.int32 if placement.replicated else tf.float32
        buffers = tuple(variables_for(home.replica, home.device, word) for home in placement.homes)
        known[placement, compiled] = Target(buffers, compiled, placement.replicated, placement.dispatched)
    return known[placement, compiled]

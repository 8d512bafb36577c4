"""The one thing `capture` asks of a strategy: whose buffer the ops traced right now should write to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Home:
    """Where one replica's buffer lives."""

    replica: int
    device: str | None = None  # None: wherever a variable made here would go


@dataclass(frozen=True)
class Placement:
    """Which replica this is, where its buffer lives, and how the host gets at it."""

    homes: tuple[Home, ...]
    #: One trace runs on every home at once, always compiled, and the replica id exists only at run time.
    replicated: bool = False
    #: A coordinator sends the trace to any of its workers. `homes` then only stands in for their buffers,
    #: and the trace can't call Python.
    dispatched: bool = False


class Backend(Protocol):
    """What each strategy's module has."""

    def handles(self, strategy: Any) -> bool:
        """Whether this module is the one for `strategy`."""

    def place(self, strategy: Any, context: Any | None) -> Placement:
        """The placement in this replica context, which is `None` outside any replica."""

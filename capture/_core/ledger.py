"""What a worker says of its own records, so that a reader can tell whether the store has them all.

The drain fills it in, the transport carries it behind the records that it covers, and the worker's status stores it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Ledger:
    #: The lowest training step that the worker has begun.
    first_step: int | None = None
    #: That step only follows the last attempt's. Nothing told its number, as `start_step` would have.
    continues: bool = False
    #: For each mode and `tap_counter`, the first step that has records which are neither stored nor in `dropped`.
    next_steps: Mapping[str, int] = field(default_factory=dict)
    #: By tap, the records that were to be stored. It is known once the worker has ended.
    made: Mapping[str, int] = field(default_factory=dict)


def tap_counter(name: str) -> str:
    """The key in `next_steps` of a tap outside any step, where it counts its own."""
    return f"other/{name}"

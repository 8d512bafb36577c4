"""The bound on a run that has no `max_size`: half of the space that is free, so the job can still save checkpoints.

Nothing is deleted to keep to it. Values stop first, and the rest of the room is left to statistics.
"""

from __future__ import annotations

import shutil
from typing import NamedTuple

import psutil

from capture._core.errors import StoreError
from capture._core.text import size_text
from capture._store import layout
from capture._store.files import in_memory
from capture._store.protocol import Files

FOR_VALUES = 0.8


class Room(NamedTuple):
    """The bytes that each worker of an attempt may add."""

    values: int
    total: int


def measure(files: Files, workers: int) -> Room | None:
    """As an attempt begins. `None` for a store that has no size, such as a bucket."""
    if (free := _free(files)) is None:
        return None
    # Earlier attempts count, or a job that keeps restarting would take half of what is left each time.
    taken = _taken(files)
    half = (free + taken) / 2
    values, total = max(FOR_VALUES * half - taken, 0), max(half - taken, free / 100)
    return Room(int(values / workers), int(total / workers))


def require(files: Files, nbytes: int) -> None:
    """For what is written past the writer, as a step that is kept for replay is."""
    if (free := _free(files)) is not None and 2 * nbytes + (taken := _taken(files)) > free:
        raise StoreError(no_room(files.path, f"its {size_text(nbytes)}", taken))


def no_room(path: str, kind: str, nbytes: int) -> str:
    """The cause and the fix, once `kind` has stopped at this size."""
    return (
        f"The run at {path} has no more room for {kind}, after {size_text(nbytes)}: a run takes at "
        "most half of the space that was free. Pass max_size= to choose its size and to keep the latest values, or "
        'record less with every=, exclude= or keep="stats".'
    )


def _free(files: Files) -> int | None:
    if in_memory(files.path):
        return int(psutil.virtual_memory().available)
    return None if files.remote else shutil.disk_usage(files.path).free or None  # a mounted bucket may say 0


def _taken(files: Files) -> int:
    return sum(sum(files.sizes(folder).values()) for folder in layout.FOLDERS)

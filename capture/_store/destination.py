"""Which run a process writes to, and as which worker."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Destination:
    """Where one process's records go. Every field but `path` has been checked."""

    path: str | os.PathLike[str] | None  # as the user gave it; None for a new folder under captures/
    via: Literal["auto", "local", "ray"] = "auto"
    if_exists: Literal["error", "resume", "overwrite"] = "error"
    flush_every: float = 5.0
    stall_timeout: float = 300.0
    compression: Literal["zstd", "lz4"] | None = None
    max_size: int | None = None
    keeps_values: bool = False  # whatever `max_size` is
    durable: bool = False
    storage_options: Mapping[str, Any] | None = None  # may hold secrets: never stored
    worker: int = 0  # 0 is the chief
    workers: int = 1
    job: str | None = None  # the same on all workers of one start of a job, where the launcher can tell
    description: Mapping[str, Any] | None = None  # the session's options as JSON, stored with the run

"""Where a run lives: turns the path or URL that a user gives into its `Files`, and says how a worker writes there.

This is the only module that chooses between a folder, a bucket and memory.
"""

from __future__ import annotations

import os
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from capture._core.text import path_text, without_secrets
from capture._store.files import Files


def open_files(
    path: object,
    storage_options: Mapping[str, Any] | None = None,
    *,
    durable: bool = False,
    patience: float = 0,
) -> Files:
    """The files at a path or URL, as a user spells it. Touches none of them.

    Args:
        durable: in a folder, syncs each file to the disk.
        patience: in a bucket, the seconds for which a request waits for an outage to end.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"A run's path is a str, a Path or a URL, not {type(path).__name__}.")
    text = path_text(path)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{without_secrets(text)!r} is not a path. Name a folder, such as 'runs/a'.")
    scheme = match[1].lower() if (match := re.match(r"([A-Za-z][\w+.-]+)://", text)) else None
    if scheme in ("s3", "gs"):
        from capture._store.buckets import ObjectFiles

        return ObjectFiles(scheme + text[len(scheme) :], storage_options or {}, patience)
    if scheme == "memory":
        from capture._store.buckets import memory_files

        return memory_files(text)
    if scheme == "file":
        text = unquote(urlsplit(text).path)
    elif scheme is not None:
        raise ValueError(f"A run can't be kept at {scheme}://. Use a folder, s3:// or gs://.")
    from capture._store.files import LocalFiles

    return LocalFiles(os.path.abspath(os.path.expanduser(text)), durable=durable)


def in_memory(path: object) -> bool:
    """Whether a path that a user gave names a run in this process's memory."""
    return isinstance(path, str) and path.lower().startswith("memory://")


def new_path() -> str:
    """A path under `captures/` for a session that was given none."""
    return os.path.abspath(f"captures/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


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

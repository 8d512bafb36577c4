"""Turns the path or URL that a user gives into a run's files."""

from __future__ import annotations

import os
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from capture._core.text import path_text, without_secrets
from capture._store.protocol import Files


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
        from capture._store.object_files import ObjectFiles

        return ObjectFiles(scheme + text[len(scheme) :], storage_options or {}, patience)
    if scheme == "memory":
        from capture._store.memory_files import memory_files

        return memory_files(text)
    if scheme == "file":
        text = unquote(urlsplit(text).path)
    elif scheme is not None:
        raise ValueError(f"A run can't be kept at {scheme}://. Use a folder, s3:// or gs://.")
    from capture._store.local_files import LocalFiles

    return LocalFiles(os.path.abspath(os.path.expanduser(text)), durable=durable)


def in_memory(path: object) -> bool:
    return isinstance(path, str) and path.lower().startswith("memory://")


def new_path() -> str:
    """A path under `captures/` for a session that was given none."""
    return os.path.abspath(f"captures/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")

"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL. Write to a local path, and copy the result from there.")
    return Path(path).expanduser()


def names_folder(path: str | os.PathLike[str]) -> bool:
    """Whether the path is spelt as a folder's, as `out/` and `.` are. `Path` drops the slash."""
    return os.path.basename(path) in ("", ".", "..")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write, which takes the place of `path` if the block succeeds."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, or end the path with / to write into it.")
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must never be replaced
        yield path
        return
    path = path.resolve()
    temporary = path.with_name(f".capture-{secrets.token_hex(6)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        raise type(error)(
            f"Can't write {path}: {error.strerror}. Choose a folder that you can write to."
        ) from None
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)

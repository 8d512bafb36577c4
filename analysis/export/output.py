"""Writes a file that the user named, so that it appears whole or not at all. Exports and reports use it."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from capture._core.text import path_text, without_secrets


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in (text := path_text(path)):
        raise ValueError(
            f"{without_secrets(text)} is a URL. Write to a local path, and copy the result from there."
        )
    return Path(path).expanduser()


def names_folder(path: str | os.PathLike[str]) -> bool:
    """Whether the path is spelt as a folder's, as `out/` and `.` are. `Path` drops the slash."""
    return os.path.basename(path) in ("", ".", "..")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write, which takes the place and the permissions of `path` if the block succeeds."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, or end the path with / to write into it.")
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must never be replaced
        yield path
        return
    path = path.resolve()
    temporary = path.with_name(f".capture-{secrets.token_hex(6)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(0o600 if path.exists() else 0o666)  # nobody else may open it before it has them
    except OSError as error:
        raise type(error)(
            f"Can't write {path}: {error.strerror}. Choose a folder that you can write to."
        ) from None
    try:
        yield temporary
        if path.exists():
            _copy_permissions(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Copies the owner, the group, the mode and any access list, as far as this user and file system allow."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    with contextlib.suppress(OSError):  # as in a mounted bucket, whose files all have one mode
        shutil.copystat(old, new)
        if new.stat().st_gid != status.st_gid:  # what one group could do is not given to another
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
    os.utime(new)  # `copystat` gave it the old times too

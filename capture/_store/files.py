"""What the store needs from a folder or a bucket."""

from __future__ import annotations

import os
import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote, urlsplit

#: Buffers of bytes that make a file when joined.
Pieces = Sequence[Any]


class Write(NamedTuple):
    key: str
    pieces: Pieces
    #: Nothing names the file yet, so it may be seen half written.
    unnamed: bool = False


class Files(Protocol):
    """The files of one run, by keys such as `"index/a/b.parquet"`. It can be pickled.

    Reading a missing file raises `FileNotFoundError`. Every other failure is a `StoreError`.
    """

    path: str
    remote: bool

    def create(self) -> None:
        """Makes the run's folder. No other method does, so a run that vanishes is noticed."""

    def is_file(self) -> bool:
        """Whether the run's path is that of a file, where a folder should be."""

    def read(self, key: str) -> bytes: ...

    def open(self, key: str) -> AbstractContextManager[Any]:
        """A seekable file that pyarrow can read."""

    def write(self, key: str, data: Any, *, exclusive: bool = False) -> None:
        """Makes or replaces a file atomically. With `exclusive`, an existing one is a `FileExistsError`.

        Exclusive `data` must differ between callers: a bucket recognizes its own write by the content.
        """

    def write_all(self, writes: Iterable[Write]) -> None:
        """Writes in any order. After a failure, any of the files may exist."""

    def names(self, folder: str) -> list[str]:
        """The sorted names of the files and folders directly in a folder, which need not exist."""

    def walk(self, folder: str) -> list[str]:
        """The sorted keys of all the files below a folder."""

    def delete(self, keys: Sequence[str]) -> None:
        """Deletes those of the files that exist."""

    def delete_folder(self, folder: str) -> None: ...


def open_files(path: Any, storage_options: Mapping[str, Any] | None = None) -> Files:
    """The files at a path or URL, as a user spells it. Touches none of them."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"A run's path is a str, a Path or a URL, not {type(path).__name__}: {path!r}.")
    text = os.fsdecode(path)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a path. Name a folder, such as 'runs/a'.")
    # `Path("s3://bucket")` folds the two slashes into one.
    text = re.sub(r"^(s3|gs):/(?!/)", r"\1://", text)
    scheme = match[1].lower() if (match := re.match(r"([A-Za-z][\w+.-]+)://", text)) else None
    if scheme in ("s3", "gs"):
        from capture._store.object_files import ObjectFiles

        return ObjectFiles(scheme + text[len(scheme) :], storage_options or {})
    if scheme == "file":
        text = unquote(urlsplit(text).path)
    elif scheme is not None:
        raise ValueError(f"A run can't be kept at {scheme}://. Use a folder, s3:// or gs://.")
    from capture._store.local_files import LocalFiles

    return LocalFiles(os.path.abspath(os.path.expanduser(text)))


def new_path() -> str:
    """A path under `captures/` for a session that was given none."""
    return os.path.abspath(f"captures/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")

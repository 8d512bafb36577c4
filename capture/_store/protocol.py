"""What the store needs from a folder or a bucket."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import pyarrow as pa

#: `bytes`, a `memoryview` or a flat array. Before Python 3.12 no type stands for them all.
Bytes = Any
#: Buffers of bytes that make a file when joined.
Pieces = Sequence[Bytes]


class Write(NamedTuple):
    key: str
    pieces: Pieces
    #: Nothing names the file yet, so it may be seen half written.
    unnamed: bool = False
    #: Other workers may write the same file with the same content, so one that exists may be left as it is.
    shared: bool = False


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

    def open(self, key: str) -> AbstractContextManager[pa.NativeFile]:
        """A seekable file that pyarrow can read."""

    def write(self, key: str, data: Bytes, *, exclusive: bool = False) -> None:
        """Makes or replaces a file atomically. With `exclusive`, an existing one is a `FileExistsError`.

        Exclusive `data` must differ between callers: a bucket recognizes its own write by the content.
        """

    def write_all(self, writes: Iterable[Write]) -> None:
        """Writes in any order. After a failure, any of the files may exist."""

    def names(self, folder: str) -> list[str]:
        """The sorted names of the files and folders directly in a folder, which need not exist."""

    def walk(self, folder: str) -> list[str]:
        """The sorted keys of all the files below a folder."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of each file below a folder, by key."""

    def delete(self, keys: Sequence[str]) -> None:
        """Deletes those of the files that exist."""

    def delete_folder(self, folder: str) -> None: ...

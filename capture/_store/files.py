"""What the store needs from a folder or a bucket, as the protocol `Files`, and its implementation for a folder.

The rest of the store knows a run only through this protocol. `buckets` has the other implementations, and `location`
chooses one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pyarrow as pa

from capture._core.errors import StoreError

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


_TEMPORARY = ".writing-"
_MOST_PIECES = 1024  # IOV_MAX


class LocalFiles:
    """With `durable`, a file and its name are on the disk before the call that writes or deletes it returns."""

    remote = False

    def __init__(self, path: str, *, durable: bool = False) -> None:
        self.path, self._durable = path, durable

    def create(self) -> None:
        with self._explaining("make", ""):
            new = [folder for folder in Path(self.path).parents if not os.path.exists(folder)]
            try:
                os.makedirs(self.path, exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise StoreError(
                    f"{self.path} can't hold a run: it is a file, or lies below one. Name a folder."
                ) from None
            for folder in [Path(self.path), *new] if self._durable else ():
                _sync_folder(folder.parent)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def read(self, key: str) -> bytes:
        with self._explaining("read", key, FileNotFoundError), open(self._regular(key), "rb", 0) as file:
            return file.readall()

    def open(self, key: str) -> pa.NativeFile:
        with self._explaining("read", key, FileNotFoundError):
            return pa.OSFile(os.fsencode(self._regular(key)))

    def write(self, key: str, data: Bytes, *, exclusive: bool = False) -> None:
        self._replace(key, [data], exclusive)
        self._sync_names([key])

    def write_all(self, writes: Iterable[Write]) -> None:
        keys = []
        for key, pieces, unnamed, _ in writes:
            keys.append(key)
            if unnamed:
                with self._explaining("write", key):
                    self._fill(key, pieces)
            else:
                self._replace(key, pieces, exclusive=False)
        self._sync_names(keys)

    def names(self, folder: str) -> list[str]:
        with self._explaining("list", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(
                name for name in os.listdir(self._inside(folder)) if not name.startswith(_TEMPORARY)
            )
        return []

    def walk(self, folder: str) -> list[str]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise self._failure("list", folder, error) from error

        top, keys = self._inside(folder), []
        for parent, folders, names in os.walk(top, onerror=fail):
            below = folder + parent[len(top) :]
            for name in folders:
                if os.path.islink(f"{parent}/{name}"):  # `os.walk` would pass over it in silence
                    self._inside(f"{below}/{name}")
            keys += [f"{below}/{name}" for name in names if not name.startswith(_TEMPORARY)]
        return sorted(keys)

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for key in self.walk(folder):
            with self._explaining("list", key), contextlib.suppress(FileNotFoundError):
                found[key] = os.lstat(f"{self.path}/{key}").st_size
        return found

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            folder, _, name = key.rpartition("/")
            with self._explaining("delete", key), contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._inside(folder)}/{name}")
        self._sync_names(keys)

    def delete_folder(self, folder: str) -> None:
        def fail(_function: object, _path: str, raised: Any) -> None:
            # A job that is being overwritten adds and removes files until it notices, and then clears up.
            if raised[1].errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise self._failure("delete", folder, raised[1]) from raised[1]

        shutil.rmtree(self._inside(folder), onerror=fail)
        self._sync_names([folder])

    def _sync_names(self, keys: Sequence[str]) -> None:
        """A file's name is part of its folder, which has to be synced by itself."""
        for folder in sorted({key.rpartition("/")[0] for key in keys}) if self._durable else ():
            with self._explaining("sync", folder), contextlib.suppress(FileNotFoundError):
                _sync_folder(f"{self.path}/{folder}")

    def _inside(self, key: str) -> str:
        """The real path of a key. A run from elsewhere may hold links, and we follow none out of it."""
        root, real = os.path.realpath(self.path), os.path.realpath(f"{self.path}/{key}")
        if real != root and not real.startswith(root.rstrip("/") + "/"):
            raise StoreError(
                f"{self.path}/{key} leads outside the run's folder, so it is not used. "
                "Replace the link with a copy of what it points to."
            )
        return real

    def _regular(self, key: str) -> str:
        real = self._inside(key)
        try:
            mode = os.stat(real).st_mode
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self.path}/{key}") from None
        if not stat.S_ISREG(mode):
            raise StoreError(f"{self.path}/{key} is not a regular file. Restore it from a copy.")
        return real

    def _replace(self, key: str, pieces: Pieces, exclusive: bool) -> None:
        folder = key.rpartition("/")[0]
        self._inside(folder)
        temporary = f"{folder}/{_TEMPORARY}{secrets.token_hex(6)}"
        source, target = f"{self.path}/{temporary}", f"{self.path}/{key}"
        with self._explaining("write", key, *[FileExistsError] * exclusive):
            try:
                self._fill(temporary, pieces)
                (_claim if exclusive else os.replace)(source, target)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(source)
                raise

    def _fill(self, key: str, pieces: Pieces) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        try:
            descriptor = os.open(f"{self.path}/{key}", flags, 0o666)
        except FileNotFoundError:
            parts = key.split("/")
            for depth in range(1, len(parts)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir("/".join([self.path, *parts[:depth]]))
                self._sync_names(["/".join(parts[:depth])])
            descriptor = os.open(f"{self.path}/{key}", flags, 0o666)
        try:
            left = [piece for piece in pieces if len(piece)]
            while left:
                written, whole = os.writev(descriptor, left[:_MOST_PIECES]), 0
                while whole < len(left) and written >= len(left[whole]):
                    written -= len(left[whole])
                    whole += 1
                del left[:whole]
                if written:
                    left[0] = memoryview(left[0])[written:]
            if self._durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _explaining(self, verb: str, key: str, *expected: type[OSError]) -> Iterator[None]:
        """Turns any `OSError` but the expected ones into a `StoreError` with its fix."""
        try:
            yield
        except OSError as error:
            if isinstance(error, (StoreError, *expected)):
                raise
            raise self._failure(verb, key, error) from error

    def _failure(self, verb: str, key: str, error: OSError) -> StoreError:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            fix = 'Free some space, or record less with `every`, `include` or keep="stats".'
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            fix = "Change its permissions, or choose another path."
        elif error.errno == errno.ENOENT and verb != "make":
            fix = "The run's folder was removed or unmounted; leave it in place while the job runs."
        else:
            fix = "Check the path and the file system that it is on."
        place = f"{self.path}/{key}".rstrip("/")
        return StoreError(f"Can't {verb} {place}: {error.strerror or error}. {fix}")


def _sync_folder(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _claim(source: str, target: str) -> None:
    """Renames, unless the target exists."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # a file system with no hard links, such as a mounted bucket
        if os.path.lexists(target):
            raise FileExistsError(target) from None
        os.replace(source, target)
    else:
        os.unlink(source)

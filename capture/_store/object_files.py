"""A run's files in an S3 or Google Cloud Storage bucket."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import obstore.exceptions
import obstore.store

from capture._core.errors import StoreError
from capture._store.protocol import Bytes, Write

Result = TypeVar("Result")

_PARALLEL = 8
_READ_AHEAD = 1 << 20
# For throttling, server errors and failed connections. The window covers all that fails before the 30 s timeout.
_RETRIES = {
    "max_retries": 10,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=3), "base": 2},
}
# For requests that hang or are cut off. A longer `retry_timeout` would not do: obstore never repeats a conditional
# put, a delete or a half-read listing after a timeout. Three timeouts of 30 s fit well within `stall_timeout`.
_RESEND_PAUSES = (0.1, 1.0)  # seconds
_ENDPOINT_OPTIONS = ("endpoint", "endpoint_url", "aws_endpoint", "aws_endpoint_url", "base_url")


class ObjectFiles:
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.path = url.rstrip("/")
        self._options = dict(options)
        scheme, _, rest = url.partition("://")
        bucket, _, prefix = rest.partition("/")
        if not bucket:
            raise ValueError(f"{url} names no bucket. Write it as {scheme}://bucket/folder.")
        config = {"retry_config": _RETRIES, **options}
        endpoints = [value for key, value in options.items() if key.lower() in _ENDPOINT_OPTIONS]
        if scheme == "s3":
            endpoints += [os.environ.get("AWS_ENDPOINT_URL"), os.environ.get("AWS_ENDPOINT")]
        self._endpoint = next(filter(None, endpoints), None)
        if str(self._endpoint).startswith("http://"):
            config["client_options"] = {"allow_http": True, **config.get("client_options", {})}
        kind: Any = obstore.store.S3Store if scheme == "s3" else obstore.store.GCSStore
        try:
            self._store = kind(bucket, prefix=prefix.strip("/") or None, **config)
        except (obstore.exceptions.BaseError, TypeError, ValueError) as error:
            raise StoreError(
                f"Can't set up {self.path}: {_brief(error)}. `storage_options` takes the keyword arguments "
                f"of obstore.store.{kind.__name__}."
            ) from None
        self._pauses = _RESEND_PAUSES[: (config["retry_config"] or {}).get("max_retries")]

    def __reduce__(self) -> tuple[object, ...]:
        return ObjectFiles, (self.path, self._options)

    def create(self) -> None:
        """A bucket has no folders."""

    def is_file(self) -> bool:
        folder, _, name = self.path.rpartition("/")
        if folder.endswith("/"):  # the bucket itself
            return False
        with contextlib.suppress(OSError):  # some servers keep an empty object for a folder
            return bool(ObjectFiles(folder, self._options).open(name).seek(0, os.SEEK_END))
        return False

    def read(self, key: str) -> bytes:
        return self._request("read", key, lambda: bytes(self._store.get(key).bytes()))

    def open(self, key: str) -> _Ranges:
        return _Ranges(self, key, self._request("read", key, lambda: self._store.head(key)["size"]))

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        return bytes(self._request("read", key, lambda: self._store.get_range(key, start=start, end=stop)))

    def write(self, key: str, data: Bytes, *, exclusive: bool = False) -> None:
        content = bytes(data)
        if not exclusive:
            self._request("write", key, lambda: self._store.put(key, content, use_multipart=False))
        elif not self._request("write", key, lambda: self._create(key, content)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), f"{self.path}/{key}")

    def _create(self, key: str, content: bytes) -> bool:
        """Makes an object unless there is one, and says whether it now holds `content`."""
        try:
            self._store.put(key, content, mode="create", use_multipart=False)
        except NotImplementedError:  # conditional_put="disabled", for a server that lacks it
            self._store.put(key, content, use_multipart=False)
        except (obstore.exceptions.AlreadyExistsError, obstore.exceptions.GenericError):
            # The put may have been applied and its answer lost. A retry is then refused by our own object.
            with contextlib.suppress(FileNotFoundError):
                return bytes(self._store.get(key).bytes()) == content
            raise
        return True

    def write_all(self, writes: Iterable[Write]) -> None:
        def put(write: Write) -> None:
            self.write(write.key, b"".join(write.pieces))

        writes = iter(writes)
        with ThreadPoolExecutor(_PARALLEL, "capture-upload") as pool:
            while some := list(itertools.islice(writes, 2 * _PARALLEL)):
                try:
                    results = pool.map(put, some)
                except RuntimeError:  # pools take no work once the interpreter is exiting
                    results = map(put, some)
                list(results)

    def names(self, folder: str) -> list[str]:
        found = self._request("list", folder, lambda: self._store.list_with_delimiter(folder or None))
        keys = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return sorted({key.rstrip("/").rpartition("/")[2] for key in keys} - {""})

    def walk(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        found = self._request("list", folder, lambda: self._store.list(folder).collect())
        return {item["path"]: item["size"] for item in found}

    def delete(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        try:
            self._request("delete", keys[0], lambda: self._store.delete(list(keys)))
        except FileNotFoundError:  # Google's storage stops at a missing file
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    def delete_folder(self, folder: str) -> None:
        self.delete(self.walk(folder))

    def _request(self, verb: str, key: str, send: Callable[[], Result]) -> Result:
        """Calls `send`, which must be safe to repeat, and raises its failure as `Files` promises."""
        place = f"{self.path}/{key}".rstrip("/")
        try:
            for pause in self._pauses:
                try:
                    return send()
                except obstore.exceptions.BaseError as error:
                    if not _worth_resending(error):
                        raise
                time.sleep(pause)
            return send()
        except (obstore.exceptions.BaseError, OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and verb in ("read", "delete"):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), place) from None
            at = f" at {self._endpoint}" if self._endpoint else ""
            raise StoreError(
                f"Can't {verb} {place}{at}: {_brief(error)}. Check that the bucket exists and can be "
                "reached, and the credentials in `storage_options` or the environment."
            ) from None


class _Ranges(io.RawIOBase):
    """An object as a seekable file. It reads ahead, since Parquet asks for one small column at a time."""

    def __init__(self, files: ObjectFiles, key: str, size: int) -> None:
        self._files, self._key, self._size = files, key, size
        self._position = self._start = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(self._size, start + size)
        if stop <= start:
            return b""
        if start < self._start or stop > self._start + len(self._held):
            end = min(self._size, max(stop, start + _READ_AHEAD))
            self._start, self._held = start, self._files.read_range(self._key, start, end)
        self._position = stop
        return self._held[start - self._start : stop - self._start]


def _worth_resending(error: Exception) -> bool:
    if isinstance(error, obstore.exceptions.AlreadyExistsError):
        return True  # this is also how obstore raises S3's 409: another request for the key is under way
    # obstore names the kind of failure only in its message, and older versions call a reset Unknown.
    # It has already retried a failure to connect.
    unanswered = re.search(r"HttpError \{\s*kind: (Timeout|Interrupted|Unknown)\b", str(error))
    return bool(unanswered) and not re.search(r"Error\(\s*Connect,", str(error))


def _brief(error: Exception) -> str:
    """obstore's message, without the Rust structure that follows it."""
    return re.sub(r"\s+", " ", str(error).partition("Debug source:")[0]).strip(" .")[:500]

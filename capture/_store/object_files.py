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
from capture._core.text import without_secrets
from capture._store import credentials
from capture._store.protocol import Bytes, Write

Result = TypeVar("Result")

_PARALLEL = 8
_READ_AHEAD = 1 << 20
# For throttling, server errors and failed connections. The window covers all that fails before the 30 s timeout.
# A pause is random, up to `base` times the last one, so with a base of 2 it would not grow. The time ends the retries.
_RETRIES = {
    "max_retries": 300,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 4},
}
# For requests that hang or are cut off. A longer `retry_timeout` would not do: obstore never repeats a conditional
# put, a delete or a half-read listing after a timeout. Three timeouts of 30 s fit well within `stall_timeout`.
_RESEND_PAUSES = (0.1, 1.0)  # seconds
_OUTAGE_PAUSE = 1.0


class ObjectFiles:
    """With `patience`, a request outlasts an outage of that many seconds, once the bucket has answered another.

    Until then the address may be wrong, which should be said soon. A `retry_config` of the user's has the last word.
    """

    remote = True

    def __init__(self, url: str, options: Mapping[str, Any], patience: float = 0) -> None:
        self.path = url.rstrip("/")
        self._options = dict(options)
        self._patience, self._has_answered = 0 if "retry_config" in options else patience, False
        scheme, _, rest = url.partition("://")
        bucket, _, prefix = rest.partition("/")
        if not bucket:
            raise ValueError(f"{without_secrets(url)} names no bucket. Write it as {scheme}://bucket/folder.")
        if re.search(r"[:@]", bucket) or re.search(r"\?.*=", rest):
            raise ValueError(
                f"{without_secrets(url)} holds a password or a query. Write it as {scheme}://bucket/folder, and "
                "put credentials in `storage_options` or the environment."
            )
        kind: Any = obstore.store.S3Store if scheme == "s3" else obstore.store.GCSStore
        find_credentials = credentials.of_aws_profile if scheme == "s3" else credentials.of_google_account
        try:
            config = {"retry_config": _RETRIES, **options, **find_credentials(options)}
        except Exception as error:  # each cloud's library has errors of its own
            raise StoreError(
                f"Can't read the credentials for {self.path}: {_brief(error)}. Correct them, or give others in "
                "`storage_options`."
            ) from None
        self._endpoint = credentials.endpoint(scheme, config)
        if str(self._endpoint).startswith("http://"):
            config["client_options"] = {"allow_http": True, **config.get("client_options", {})}
        try:
            self._store = kind(bucket, prefix=prefix.strip("/") or None, **config)
        except (obstore.exceptions.BaseError, TypeError, ValueError) as error:
            raise StoreError(
                f"Can't set up {self.path}: {_brief(error)}. `storage_options` takes the keyword arguments "
                f"of obstore.store.{kind.__name__}."
            ) from None
        self._pauses = _RESEND_PAUSES[: (config["retry_config"] or {}).get("max_retries")]

    def __reduce__(self) -> tuple[object, ...]:
        return ObjectFiles, (self.path, self._options, self._patience)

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
            # Google's storage takes one write a second to a name, so workers that each replaced it would queue up.
            with contextlib.suppress(FileExistsError):
                self.write(write.key, b"".join(write.pieces), exclusive=write.shared)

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
            return self._send_until_answered(send)
        except (obstore.exceptions.BaseError, OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and verb in ("read", "delete"):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), place) from None
            at = f" at {without_secrets(self._endpoint)}" if self._endpoint else ""
            raise StoreError(
                f"Can't {verb} {place}{at}: {_brief(error)}. Check that the bucket exists and can be "
                "reached, and the credentials in `storage_options` or the environment."
            ) from None

    def _send_until_answered(self, send: Callable[[], Result]) -> Result:
        pauses, deadline = list(self._pauses), time.monotonic() + self._patience
        while True:
            try:
                result = send()
            except obstore.exceptions.BaseError as error:
                if pauses and _worth_resending(error):
                    time.sleep(pauses.pop(0))
                elif self._has_answered and time.monotonic() < deadline and _is_outage(error):
                    time.sleep(_OUTAGE_PAUSE)
                else:
                    raise
            else:
                self._has_answered = True
                return result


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


def _is_outage(error: Exception) -> bool:
    """Whether the bucket, or the service that renews its credentials, is down or busy, and has refused nothing."""
    return bool(re.search(r"HttpError \{|status code: (408|429|50[0234])|credential provider:", str(error)))


def _brief(error: Exception) -> str:
    """obstore's message, without the Rust structure that follows it, and without the secrets that it may quote."""
    text = re.sub(r"\s+", " ", str(error).partition("Debug source:")[0])
    # After its code and message, S3's answer repeats the request's session token.
    text = re.sub(r"(<\?xml.*)?<Error>.*?<Code>(.*?)</Code>.*?<Message>(.*?)</Message>.*", r"\2: \3", text)
    text = re.sub(r'string ".*"', "a string", text)  # as it quotes a key file that it can't decode
    return without_secrets(text).strip(" .")[:500]

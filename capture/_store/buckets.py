"""A run's `Files` in an S3 or Google Cloud Storage bucket, or in memory, through obstore.

To obstore this adds patience with outages, errors that hold no secrets, and the credentials that it doesn't find by
itself: AWS profiles and Google's federated accounts. The clouds' own libraries read those, and are imported only when
they are needed, since that takes a while.
"""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import json
import os
import re
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import obstore.exceptions
import obstore.store

from capture._core.errors import StoreError
from capture._core.text import without_secrets
from capture._store.files import Bytes, Write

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
        find_credentials = of_aws_profile if scheme == "s3" else of_google_account
        try:
            config = {"retry_config": _RETRIES, **options, **find_credentials(options)}
        except Exception as error:  # each cloud's library has errors of its own
            raise StoreError(
                f"Can't read the credentials for {self.path}: {_brief(error)}. Correct them, or give others in "
                "`storage_options`."
            ) from None
        self._endpoint = endpoint(scheme, config)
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


SCHEME = "memory://"

_all: weakref.WeakValueDictionary[str, MemoryFiles] = weakref.WeakValueDictionary()
_named: list[MemoryFiles] = []


class MemoryFiles(ObjectFiles):
    """The files of a `memory://` run."""

    def __init__(self, path: str) -> None:
        self.path, self._store, self._endpoint, self._pauses = path, obstore.store.MemoryStore(), None, ()
        self._patience, self._has_answered = 0, True

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            f"{self.path} is in this process's memory, so no other can use it. Record to a folder."
        )

    def create(self) -> None:
        if not self.path.startswith(f"{SCHEME}~") and self not in _named:
            _named.append(self)

    def is_file(self) -> bool:
        return False


def memory_files(path: str) -> MemoryFiles:
    """A run with a name lasts as long as the process. One with none lasts while its session or a `Run` of it does."""
    name = path[len(SCHEME) :].strip("/") or f"~{secrets.token_hex(4)}"
    return _all.setdefault(name, MemoryFiles(SCHEME + name))


_AWS_ENDPOINTS = ("endpoint_url_s3", "endpoint", "endpoint_url")
#: With any of these settings, obstore knows how to sign in.
_AWS_LOGINS = ("credential_provider", "access_key_id", "skip_signature", "web_identity_token_file")
_GOOGLE_LOGINS = (
    "credential_provider",
    "service_account",
    "service_account_path",
    "service_account_key",
    "bearer_token",
    "skip_signature",
)
_GOOGLE_TYPES_OF_OBSTORE = ("service_account", "authorized_user")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def endpoint(scheme: str, options: Mapping[str, Any]) -> str | None:
    """The server that the options or the environment name in place of the cloud's own."""
    if scheme == "s3":
        return _setting("aws", _AWS_ENDPOINTS, options)
    return _setting("google", ("base_url",), options)


def of_aws_profile(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, region and endpoint of `AWS_PROFILE` or of the default profile, unless other keys are given."""
    if _setting("aws", _AWS_LOGINS, options):
        return {}
    import boto3
    from botocore.config import Config
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))  # which boto3 doesn't read
    if session.profile_name not in session.available_profiles:
        return {}
    if session.get_credentials() is None:
        raise ValueError(f"the AWS profile {session.profile_name!r} has no credentials")
    # obstore keeps keys for `ttl`, whenever they expire. boto3 renews them only 10 to 15 minutes before they do.
    found: dict[str, Any] = {
        "credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=1))
    }
    if endpoint("s3", options) is None:
        own, amazons = (
            session.client("s3", config=Config(ignore_configured_endpoint_urls=ignore)).meta.endpoint_url
            for ignore in (None, True)
        )
        found |= {"endpoint": own} if own != amazons else {}
    return found


def of_google_account(options: Mapping[str, Any]) -> dict[str, Any]:
    """A provider for application default credentials of a type that obstore refuses, such as `external_account`."""
    if _setting("google", _GOOGLE_LOGINS, options):
        return {}
    named = _setting("google", ("application_credentials",), options)
    path = Path(named or os.path.expanduser("~/.config/gcloud/application_default_credentials.json"))
    if not (named or path.exists()):
        return {}
    account = json.loads(path.read_bytes())
    if account.get("type") in _GOOGLE_TYPES_OF_OBSTORE:
        return {}
    import google.auth.credentials
    from obstore.auth.google import GoogleCredentialProvider

    # This is deprecated for accounts from strangers. `google.auth.default` does the same, but takes no path.
    # The scope comes afterwards: with one, loading would ask Google for the account's project.
    credentials, _ = google.auth.load_credentials_from_dict(account)
    scoped = google.auth.credentials.with_scopes_if_required(credentials, [_GOOGLE_SCOPE])
    return {"credential_provider": GoogleCredentialProvider(scoped)}


def _setting(cloud: str, names: tuple[str, ...], options: Mapping[str, Any]) -> str | None:
    """The first of these settings that is on. obstore takes each in any case, and with or without the cloud's name."""
    merged = {**options, **(options.get("config") or {})}
    given: dict[str, Any] = {key.lower().removeprefix(f"{cloud}_"): value for key, value in merged.items()}
    values = [*map(given.get, names), *(os.environ.get(f"{cloud}_{name}".upper()) for name in names)]
    return next((value for value in values if value and value not in ("false", "0")), None)

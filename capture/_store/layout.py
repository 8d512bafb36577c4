"""The names of a run's files, and the root metadata that makes a folder a run.

The root holds the run's id, which an overwrite changes. Writers and readers check it here, so that neither takes
another job's files for its own.
"""

from __future__ import annotations

import hashlib
import json
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Any

from capture._core.errors import StoreError
from capture._store.files import Files

FORMAT = 3
METADATA = "zarr.json"
#: In the order to delete them, so that no index row outlives its value.
FOLDERS = ("live", "index", "values", "segments", "trimmed", "replay", "notices", "workers")

WRITER = re.compile(r"(?P<attempt>\d+)-(?P<slot>\w+)-(?P<generation>\d+)-[0-9a-f]+", re.ASCII)


class OverwrittenError(StoreError):
    """Another job has replaced the run that a writer or a reader had."""


def writer_name(attempt: int, slot: str, generation: int, run_id: str) -> str:
    """A name that no other writer has had. It tells the run, so a file that lands after an overwrite is inert."""
    return f"{attempt}-{slot}-{generation}-{run_id[:8]}{secrets.token_hex(3)}"


def writes_to(writer: str, run_id: str) -> bool:
    return writer.rpartition("-")[2].startswith(run_id[:8])


def attempt_of(writer: str) -> int:
    return int(writer.partition("-")[0])


def worker_of(writer: str) -> tuple[int, int] | None:
    """The attempt and the worker whose records a writer took, if its slot is a worker's."""
    match = re.match(r"(\d+)-w(\d+)-", writer, re.ASCII)
    return (int(match[1]), int(match[2])) if match else None


def tap_folder(name: str) -> str:
    """Where a tap's arrays lie. The hash keeps apart names that differ only in case or punctuation."""
    readable = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:40] or "tap"
    return f"values/{readable}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def bytes_in(files: Files, folders: Iterable[str] = FOLDERS) -> int:
    """The size of these folders of a run, or of all."""
    return sum(sum(files.sizes(folder).values()) for folder in folders)


def group(**attributes: object) -> bytes:
    """The metadata of a Zarr group."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=1).encode()


def new_root() -> bytes:
    return group(capture={"format": FORMAT, "id": secrets.token_hex(16), "created": time.time()})


def read_json(files: Files, key: str) -> dict[str, Any]:
    try:
        found = json.loads(files.read(key))
    except (ValueError, RecursionError) as error:
        raise damaged(files, key, f"it is not JSON ({error})") from None
    if not isinstance(found, dict):
        raise damaged(files, key, "it is not a JSON object")
    return found


def read_root(files: Files) -> dict[str, Any] | None:
    """The run's own attributes, or `None` if there is no run here."""
    try:
        attributes = read_json(files, METADATA).get("attributes")
    except FileNotFoundError:
        return None
    root = attributes.get("capture") if isinstance(attributes, dict) else None
    if not isinstance(root, dict) or not isinstance(root.get("format"), int):
        return None
    if root["format"] > FORMAT:
        raise StoreError(
            f"The run at {files.path} has format {root['format']}, and this version of tf-capture knows "
            f"formats up to {FORMAT}. Upgrade it: pip install --upgrade tf-capture"
        )
    return root


def run_id(root: Mapping[str, Any]) -> str:
    return str(root.get("id"))


def require_same_run(files: Files, expected: str) -> dict[str, Any]:
    """The root of the run that a job is writing, or an error if that run is no longer there."""
    if (root := read_root(files)) is None:
        raise StoreError(
            f"The run at {files.path} was removed or unmounted. Leave it in place while the job runs."
        )
    if run_id(root) != expected:
        raise OverwrittenError(
            f"Another job has overwritten the run at {files.path}, so this one writes no more to it. "
            "Give each job its own path."
        )
    return root


def require_root(files: Files) -> dict[str, Any]:
    """The run's own attributes, or an error that says what is here instead."""
    if (root := read_root(files)) is not None:
        return root
    names = files.names("")
    if not names and files.is_file():
        raise StoreError(
            f"{files.path} is a file, and a run is a folder. Name the run's folder; unpack an archive first."
        )
    if not names:
        raise FileNotFoundError(
            f"There is no run at {files.path}: it is empty or does not exist. "
            "Pass the path that the session had, which is `session.path`."
        )
    inside = [name for name in names[:20] if _may_be_run(files, name)]
    fix = (
        f"Did you mean a folder inside it, such as {files.path}/{inside[-1]}?"
        if inside
        else "Pass the path that the session had, which is `session.path`."
    )
    raise StoreError(f"{files.path} is not a run: it has no {METADATA} that capture wrote. {fix}")


def _may_be_run(files: Files, folder: str) -> bool:
    try:
        return METADATA in files.names(folder)
    except StoreError:  # a link to elsewhere, or a folder that may not be listed
        return False


def damaged(files: Files, key: str, cause: str) -> StoreError:
    """The error for a damaged file, with the fix that suits its kind."""
    fix = "Restore it from a copy."
    if key.startswith(("index/", "live/", "workers/")):
        fix = "Restore it from a copy, or delete it to read the rest of the run."
    elif key.startswith("values/"):
        fix = "Restore it from a copy, or filter out its steps: the rest of the run still reads."
    return StoreError(f"{files.path}/{key} is damaged: {cause}. {fix}")

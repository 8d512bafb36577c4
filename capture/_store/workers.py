"""The small files in which each worker says how it is doing: its status, and its notice to the others."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from capture._store import layout
from capture._store.files import Files

_STATUS = re.compile(r"(\d+)-(\d+)\.json", re.ASCII)
_RESERVE_BYTES = 64 << 10

State = Literal["open", "closed", "failed"]


@dataclass(frozen=True)
class Status:
    attempt: int
    worker: int
    workers: int
    job: str | None = None
    options: Mapping[str, Any] | None = None
    state: State = "open"
    dropped: Mapping[str, int] = field(default_factory=dict)
    started: float = field(default_factory=time.time)


class WorkerFiles:
    """One worker's own files. It can be pickled, and one caller at a time may `report`."""

    def __init__(self, files: Files, status: Status) -> None:
        self._files, self.status = files, status
        self._name = f"{status.attempt}-{status.worker}"

    def enter(self, *, exclusive: bool = False) -> None:
        self._write(self.status, exclusive)
        if not self._files.remote:
            # Room that is given back on a full disk, so that the loss can still be written down.
            with contextlib.suppress(OSError):
                self._files.write(f"workers/{self._name}.reserve", os.urandom(_RESERVE_BYTES))

    def report(self, dropped: Mapping[str, int], state: State = "open") -> None:
        """Stores all of this worker's losses so far and its state, if either has changed."""
        status = replace(self.status, dropped=dict(dropped), state=state)
        if status == self.status:
            return
        if state != "open" and not self._files.remote:
            self._files.delete([f"workers/{self._name}.reserve"])
        self._write(status, exclusive=False)
        self.status = status

    def post(self, notice: Mapping[str, Any]) -> None:
        self._files.write(f"notices/{self._name}.json", json.dumps(dict(notice)).encode())

    def notices(self) -> list[dict[str, Any]]:
        """The notices of the attempt's other workers, in their order."""
        return [
            layout.read_json(self._files, f"notices/{attempt}-{worker}.json")
            for attempt, worker in _listed(self._files, "notices")
            if attempt == self.status.attempt and worker != self.status.worker
        ]

    def _write(self, status: Status, exclusive: bool) -> None:
        document = json.dumps(vars(status), indent=1, default=_jsonable).encode()
        self._files.write(f"workers/{self._name}.json", document, exclusive=exclusive)


def entered(files: Files) -> list[tuple[int, int]]:
    """The attempt and the worker of every status file, in order."""
    return _listed(files, "workers")


def last_notice_of_chief(files: Files) -> dict[str, Any]:
    attempts = [attempt for attempt, worker in _listed(files, "notices") if worker == 0]
    return layout.read_json(files, f"notices/{attempts[-1]}-0.json") if attempts else {}


def read_status(files: Files, attempt: int, worker: int) -> Status:
    key = f"workers/{attempt}-{worker}.json"
    found = layout.read_json(files, key)
    try:
        dropped = {str(name): int(count) for name, count in found["dropped"].items()}
        return Status(
            attempt,
            worker,
            int(found["workers"]),
            found["job"],
            found["options"],
            found["state"],
            dropped,
            float(found["started"]),
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise layout.damaged(files, key, "it is not a worker's status") from None


def _listed(files: Files, folder: str) -> list[tuple[int, int]]:
    matches = filter(None, map(_STATUS.fullmatch, files.names(folder)))
    return sorted((int(match[1]), int(match[2])) for match in matches)


def _jsonable(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else repr(value)

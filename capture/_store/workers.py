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

from capture._core import description
from capture._core.description import ModelDescription
from capture._core.record import Ledger
from capture._store import layout
from capture._store.files import Files
from capture._store.index import Commits, all_commits, parse_commits

_STATUS = re.compile(r"(\d+)-(\d+)\.json", re.ASCII)
_RESERVE_BYTES = 64 << 10

State = Literal["open", "closed", "failed"]
#: An attempt, and a worker of it.
WorkerKey = tuple[int, int]


@dataclass(frozen=True)
class Status:
    """What a worker has stored of itself, in `workers/`."""

    attempt: int
    worker: int
    workers: int
    job: str | None = None
    options: Mapping[str, Any] | None = None
    state: State = "open"
    dropped: Mapping[str, int] = field(default_factory=dict)
    started: float = field(default_factory=time.time)
    run_id: str | None = None  # format 1 has neither of these
    commits: Commits = field(default_factory=dict)
    ledger: Ledger | None = None  # formats 1 and 2 have neither of these
    #: By tap, the records that kept only their statistics, because the run had no room for their values.
    dropped_values: Mapping[str, int] = field(default_factory=dict)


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

    def report(self, durable: Commits, **news: Any) -> None:
        """Stores these commits and these fields of the status, if any has changed."""
        status = replace(self.status, commits=all_commits(self.status.commits, durable), **news)
        if status == self.status:
            return
        self._require_same_run()
        if status.state != "open" and not self._files.remote:
            self._files.delete([f"workers/{self._name}.reserve"])
        self._write(status, exclusive=False)
        self.status = status

    def post(self, notice: Mapping[str, Any]) -> None:
        self._require_same_run()
        self._files.write(f"notices/{self._name}.json", json.dumps(dict(notice)).encode())

    def notices(self) -> list[dict[str, Any]]:
        """The notices of the attempt's other workers, in their order."""
        self._require_same_run()
        return [
            _notice(self._files, attempt, worker)
            for attempt, worker in _listed(self._files, "notices")
            if attempt == self.status.attempt and worker != self.status.worker
        ]

    def _require_same_run(self) -> None:
        """A run that replaced ours gives its files the same names."""
        layout.require_same_run(self._files, str(self.status.run_id))

    def _write(self, status: Status, exclusive: bool) -> None:
        document = json.dumps(
            vars(status) | {"ledger": status.ledger and vars(status.ledger)}, indent=1, default=dict
        ).encode()
        self._files.write(status_key(status.attempt, status.worker), document, exclusive=exclusive)


def status_key(attempt: int, worker: int) -> str:
    return f"workers/{attempt}-{worker}.json"


def entered(files: Files) -> list[WorkerKey]:
    """The attempt and the worker of every status file, in order."""
    return _listed(files, "workers")


def last_notice_of_chief(files: Files) -> dict[str, Any]:
    attempts = [attempt for attempt, worker in _listed(files, "notices") if worker == 0]
    return _notice(files, attempts[-1], 0) if attempts else {}


def read_status(files: Files, attempt: int, worker: int) -> Status:
    key = status_key(attempt, worker)
    found = layout.read_json(files, key)
    try:
        return Status(
            attempt,
            worker,
            int(found["workers"]),
            **{name: found[name] for name in ("job", "options", "state")},
            dropped=_counts(found["dropped"]),
            started=float(found["started"]),
            run_id=found.get("run_id"),
            commits=parse_commits(found.get("commits", {})),
            ledger=_ledger(found["ledger"]) if found.get("ledger") else None,
            dropped_values=_counts(found.get("dropped_values", {})),
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise layout.damaged(files, key, "it is not a worker's status") from None


def _ledger(found: Mapping[str, Any]) -> Ledger:
    first = None if found["first_step"] is None else int(found["first_step"])
    return Ledger(first, bool(found["continues"]), _counts(found["next_steps"]), _counts(found["made"]))


def _counts(found: Mapping[str, Any]) -> dict[str, int]:
    return {str(name): int(count) for name, count in found.items()}


def _notice(files: Files, attempt: int, worker: int) -> dict[str, Any]:
    return layout.read_json(files, f"notices/{attempt}-{worker}.json")


def _listed(files: Files, folder: str) -> list[WorkerKey]:
    matches = filter(None, map(_STATUS.fullmatch, files.names(folder)))
    return sorted((int(match[1]), int(match[2])) for match in matches)


def patched_names(files: Files) -> list[str]:
    """What any worker's session saw `capture.patch` change."""
    notices = (_notice(files, *key) for key in _listed(files, "notices"))
    return sorted({name for notice in notices for name in notice.get("patched", ())})


def described_models(files: Files, only: int | None) -> list[ModelDescription]:
    """The watched models, each as the latest attempt that ran it saw it. With `only`, those of that attempt."""
    models: dict[tuple[str, str], ModelDescription] = {}
    for attempt, worker in _listed(files, "notices"):
        if worker == 0 and only in (None, attempt):
            try:
                own = list(map(description.from_json, _notice(files, attempt, worker).get("models", ())))
            except TypeError as error:
                raise layout.damaged(files, f"notices/{attempt}-{worker}.json", str(error)) from None
            # A restart in the same process gives a model another default name.
            prefixes = {model.prefix for model in own}
            models = {key: model for key, model in models.items() if model.prefix not in prefixes}
            models |= {(model.prefix, model.name): model for model in own}
    return list(models.values())


def kept_parts(files: Files) -> list[str]:
    """The names of the files in `replay/` that workers have listed as written."""
    names: list[str] = []
    for attempt, worker in _listed(files, "notices"):
        # A notice that can't be read lists none.
        with contextlib.suppress(FileNotFoundError, ValueError, AttributeError, TypeError):
            names += map(str, json.loads(files.read(f"notices/{attempt}-{worker}.json")).get("kept", ()))
    return names

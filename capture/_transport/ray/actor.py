"""The actor that writes one worker's records, and that seals them if the worker dies."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from capture._core.errors import StoreError
from capture._core.record import Block
from capture._store import rendezvous
from capture._store.files import open_files
from capture._store.workers import State, Status, WorkerFiles, read_status
from capture._store.writer import Writer
from capture._transport.protocol import Destination

NAMESPACE = "capture"
#: The environment variable through which `launch` marks the writers that its workers start.
GROUP = "_CAPTURE_WRITER_GROUP"

_SOURCE = "ray"
_RETIRE_SECONDS = 60


@dataclass(frozen=True)
class Assignment:
    """All that a writer needs, so that a new one can take over at any moment."""

    destination: Destination = field(repr=False)  # with an absolute path
    attempt: rendezvous.Attempt
    status: Status
    node: str
    lease: float  # seconds without a call, after which the worker is taken for dead
    credentials: Mapping[str, str] = field(repr=False)  # environment variables


class Receipt(NamedTuple):
    durable: int  # the last batch that is readable and survives the writer
    failure: str | None  # if set, every later batch that was sent is forgotten


class RecordWriter:
    """Batches are numbered from 1 and each names the one before it, so a gap or a repeat is noticed."""

    def __init__(self, assignment: Assignment) -> None:
        os.environ.update(assignment.credentials)
        self._assignment, destination = assignment, assignment.destination
        self._files = open_files(destination.path, destination.storage_options)
        status = assignment.status
        with contextlib.suppress(OSError):  # a predecessor's has the losses and commits so far
            stored = read_status(self._files, status.attempt, status.worker)
            status = stored if stored.run_id == status.run_id else status
        self._own = WorkerFiles(self._files, status)
        self._writer = Writer(
            self._files,
            assignment.attempt.number,
            f"w{destination.worker}",
            run_id=assignment.attempt.run_id,
            compression=destination.compression,
        )
        self._last = self._durable
        self._failure = "A batch did not reach its writer."
        self._lock = threading.Lock()
        self._heard = time.monotonic()
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._outlive_worker, args=(handle,), daemon=True).start()

    def write(self, number: int, after: int, blocks: Sequence[Block]) -> Receipt:
        with self._lock:
            if after <= self._last < number:
                self._last = number
                self._attempt(self._writer.add, _SOURCE, number, blocks)
            return self._receipt(number)

    def commit(self, through: int, dropped: Mapping[str, int]) -> Receipt:
        with self._lock:
            self._attempt(self._writer.commit)
            with contextlib.suppress(OSError):  # the next report has these losses too
                self._own.report(dropped, self._writer.commits)
            return self._receipt(through)

    def close(self, dropped: Mapping[str, int], state: State) -> str | None:
        """Returns the message of an overwrite, which a worker with no more to write has not had."""
        with self._lock, contextlib.suppress(OSError):
            sealed = self._attempt(self._writer.close)
            self._own.report(dropped, self._writer.commits, state if sealed else "failed")
            if not self._assignment.destination.worker:
                rendezvous.seal_earlier(self._files, self._assignment.attempt)
            self._heard = time.monotonic()
        return self._writer.overwritten

    def seal(self) -> None:
        """Stores what a dead worker had sent. Its status stays open, so the run is not complete."""
        with self._lock:
            self._store_for_silent_worker(self._writer.close)

    @ray.method(concurrency_group="notices")
    def post(self, notice: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):  # notices are hints
            self._own.post(notice)

    @ray.method(concurrency_group="notices")
    def notices(self) -> list[dict[str, Any]]:
        try:
            return self._own.notices()
        except OSError:
            return []

    @property
    def _durable(self) -> int:
        return self._writer.durable.get(_SOURCE, 0)

    def _receipt(self, expected: int) -> Receipt:
        self._heard = time.monotonic()
        return Receipt(self._durable, None if self._last >= expected else self._failure)

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> bool:
        try:
            action(*arguments)
        except Exception as error:
            self._failure = (
                str(error) if isinstance(error, StoreError) else f"The writer failed with {error!r}."
            )
            self._last = self._durable
            return False
        return True

    def _store_for_silent_worker(self, action: Callable[[], None]) -> None:
        self._attempt(action)
        with contextlib.suppress(OSError):
            self._own.report(self._own.status.dropped, self._writer.commits, self._own.status.state)

    def _outlive_worker(self, handle: Any) -> None:
        """A worker that was only paused finds its writer gone, and starts another."""
        patience = min(self._assignment.destination.flush_every, self._assignment.lease) / 2
        while True:
            time.sleep(max(patience / 4, 0.05))
            with self._lock:
                silence = time.monotonic() - self._heard
                if silence > patience and self._writer.dirty:
                    self._store_for_silent_worker(self._writer.commit)
            if silence > self._assignment.lease:
                self.seal()
                ray.kill(handle)
                return


_ACTOR: Any = ray.remote(num_cpus=0, concurrency_groups={"notices": 1})(RecordWriter)  # type: ignore[call-overload]


def start(assignment: Assignment) -> Any:
    """A new writer. It stays on one node, so no writer that was cut off from Ray can race its successor."""
    return _ACTOR.options(
        name=f"{os.environ.get(GROUP, 'writer')}-{assignment.destination.worker}-{secrets.token_hex(6)}",
        namespace=NAMESPACE,
        lifetime="detached",
        scheduling_strategy=NodeAffinitySchedulingStrategy(assignment.node, soft=False),
    ).remote(assignment)


def retire(group: str) -> None:
    """Seals and ends the writers that a launch's dead workers left, without waiting for their leases."""
    named: Any = ray.util.list_named_actors(all_namespaces=True)
    writers = []
    for actor in named:
        if actor["namespace"] == NAMESPACE and actor["name"].startswith(f"{group}-"):
            with contextlib.suppress(ValueError):  # it has just ended
                writers.append(ray.get_actor(actor["name"], NAMESPACE))
    if writers:
        ray.wait([each.seal.remote() for each in writers], num_returns=len(writers), timeout=_RETIRE_SECONDS)
    for each in writers:
        ray.kill(each)

"""The Ray actor that writes one worker's records, and that seals them if the worker dies.

A run's path names a folder on the machine of the Ray job's main program. A writer runs beside its worker, where batches
reach it through shared memory, unless that node can't see the run. `ray_transport` is the worker's side.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from capture._core.errors import StoreError
from capture._core.record import Block, Ledger
from capture._store import layout, rendezvous
from capture._store.files import Files
from capture._store.workers import State, Status, WorkerFiles, read_status
from capture._transport.batch_writer import Acknowledgement, BatchWriter
from capture._transport.protocol import Destination
from capture._transport.ray_cluster import driver_node

NAMESPACE = "capture"
#: The environment variable through which `launch` marks the writers that its workers start.
GROUP = "_CAPTURE_WRITER_GROUP"

_RETIRE_SECONDS = 60

#: Ray makes its methods at run time, so no type checker knows them.
ActorHandle = Any


@dataclass(frozen=True)
class WriterConfig:
    """All that a writer needs, so that a new one can take over at any moment."""

    destination: Destination = field(repr=False)  # with an absolute path
    attempt: rendezvous.Attempt
    status: Status
    node: str
    lease: float  # seconds without a call, after which the worker is taken for dead
    credentials: Mapping[str, str] = field(repr=False)  # environment variables


class WriterActor:
    """A `BatchWriter` in a process of its own."""

    def __init__(self, config: WriterConfig) -> None:
        os.environ.update(config.credentials)
        self._config, destination, status = config, config.destination, config.status
        self._files = rendezvous.files_for(destination)
        with contextlib.suppress(OSError):  # a predecessor's has the losses and commits so far
            stored = read_status(self._files, status.attempt, status.worker)
            status = stored if stored.run_id == status.run_id else status
        self._own = WorkerFiles(self._files, status)
        self._writer = BatchWriter(self._files, self._own, config.attempt, destination, "ray")
        self._lock = threading.Lock()
        self._last_call = time.monotonic()
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._outlive_worker, args=(handle,), daemon=True).start()

    def write(self, number: int, after: int, blocks: Sequence[Block]) -> Acknowledgement:
        with self._serving():
            return self._writer.write(number, after, blocks)

    def commit(
        self, through: int, dropped: Mapping[str, int], ledger: Ledger | None = None
    ) -> Acknowledgement:
        with self._serving():
            answer = self._writer.commit(through)
            # What has just failed is not yet among the dropped.
            self._writer.report(dropped, None if answer.failure else ledger)
            return answer

    def close(self, dropped: Mapping[str, int], ledger: Ledger, state: State) -> str | None:
        """Returns the message of an overwrite, if there was one."""
        with self._serving():
            self._writer.seal()
            self._writer.finish(dropped, ledger, state)
            return self._writer.store.overwritten

    def seal(self) -> None:
        """Stores what a dead worker had sent. Its status stays open, so the run is not complete."""
        with self._lock:
            self._store_for_silent_worker(self._writer.seal)

    @ray.method(concurrency_group="notices")
    def post(self, notice: Mapping[str, Any]) -> bool:
        """Returns whether the notice is stored."""
        try:
            self._own.post(notice)
        except OSError:
            return False
        return True

    @ray.method(concurrency_group="notices")
    def notices(self) -> list[dict[str, Any]]:
        try:
            return self._own.notices()
        except OSError:
            return []

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        with self._lock:
            yield
            self._last_call = time.monotonic()

    def _store_for_silent_worker(self, store: Callable[[int], Acknowledgement]) -> None:
        store(0)
        self._writer.report(self._own.status.dropped)

    def _outlive_worker(self, handle: ActorHandle) -> None:
        """A worker that was only paused finds its writer gone, and starts another."""
        patience = min(self._config.destination.flush_every, self._config.lease) / 2
        while True:
            time.sleep(max(patience / 4, 0.05))
            with self._lock:
                silence = time.monotonic() - self._last_call
                if silence > patience and self._writer.store.dirty:
                    self._store_for_silent_worker(self._writer.commit)
            if silence > self._config.lease:
                self.seal()
                ray.kill(handle)
                return


_ACTOR: Any = ray.remote(num_cpus=0, concurrency_groups={"notices": 1})(WriterActor)  # type: ignore[call-overload]


def start_writer(config: WriterConfig) -> ActorHandle:
    """A new writer. It stays on one node, so no writer that was cut off from Ray can race its successor."""
    return _ACTOR.options(
        name=f"{os.environ.get(GROUP, 'writer')}-{config.destination.worker}-{secrets.token_hex(6)}",
        namespace=NAMESPACE,
        lifetime="detached",
        scheduling_strategy=NodeAffinitySchedulingStrategy(config.node, soft=False),
    ).remote(config)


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


#: What Ray may take to start a process, on top of any wait for the store.
START_SECONDS = 60.0
LEASE_SECONDS = 60.0

# A writer has the environment of its node, but must reach the bucket as its worker would.
_CREDENTIALS = ("AWS_", "GOOGLE_", "SERVICE_ACCOUNT")


def join_run(destination: Destination) -> WriterConfig:
    """Enters this worker in its run, and chooses the node for its writer."""
    files = rendezvous.files_for(destination)
    destination = dataclasses.replace(destination, path=files.path)
    node = ray.get_runtime_context().get_node_id()
    main_node = node if files.remote else driver_node()
    if main_node == node:
        attempt, status = _join(files, destination)
    else:
        attempt, status = _join_on(main_node, files, destination)
        if not _sees(files, attempt.run_id):
            node = main_node
    credentials = {name: value for name, value in os.environ.items() if name.startswith(_CREDENTIALS)}
    return WriterConfig(
        destination, attempt, status, node, LEASE_SECONDS, credentials if files.remote else {}
    )


def _join(files: Files, destination: Destination) -> tuple[rendezvous.Attempt, Status]:
    attempt, own = rendezvous.join(files, destination)
    return attempt, own.status


def _join_on(node: str, files: Files, destination: Destination) -> tuple[rendezvous.Attempt, Status]:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(_join).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    joined = task.remote(files, destination)
    try:
        return ray.get(joined, timeout=destination.stall_timeout + START_SECONDS)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        ray.cancel(joined, force=True)
        raise StoreError(
            f"Can't begin the run at {files.path} on the node of the job's main program: {error}\n"
            "Check that node, or record to a bucket (s3://, gs://)."
        ) from error


def _sees(files: Files, run_id: str) -> bool:
    try:
        return (layout.read_root(files) or {}).get("id") == run_id and os.access(files.path, os.W_OK)
    except OSError:
        return False

"""Sends a session's records through Ray's object store to a writer actor.

A batch stays in the object store until the writer says that it is durable. If the writer dies, a new one gets
every batch that is not yet durable, and skips those that its predecessor had stored.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

import ray

from capture._core.errors import StoreError
from capture._core.record import Ledger
from capture._transport.notice_writer import NoticeWriter
from capture._transport.protocol import Destination, OnLoss
from capture._transport.queue import QueuedTransport
from capture._transport.ray import cluster, rendezvous
from capture._transport.ray.client import Disconnected, WriterClient
from capture._transport.ray.serialization import serialize_blocks

#: Less than this waits for the next commit, since Ray is slow with small messages.
BATCH_BYTES = 4 << 20
#: A backlog goes in batches of this size, so that the writer works on one while the next is copied.
LARGE_BATCH_BYTES = 16 << 20
#: `send` waits while this much is not yet durable.
IN_FLIGHT_BYTES = 128 << 20


class RayTransport(QueuedTransport):
    """A batch takes up the queue's capacity until it is durable. No lock is held across a call to Ray."""

    def __init__(self, destination: Destination, on_loss: OnLoss) -> None:
        self._uncommitted_bytes = 0
        self._heartbeat = 0.0  # when to commit anyway, so that the writer's lease does not run out
        self._ray_error: Exception | None = None  # why the batches must be sent again
        with contextlib.ExitStack() as stack:
            stack.enter_context(cluster.connected())
            self._config = config = rendezvous.join(destination)
            super().__init__(
                str(config.destination.path), destination, config.attempt, on_loss, IN_FLIGHT_BYTES
            )
            self._client = WriterClient(config, self._wake)
            stack.callback(self._client.end)
            try:
                self._client.ask(
                    "commit", 0, {}, seconds=destination.stall_timeout + rendezvous.START_SECONDS
                )
            except ray.exceptions.RayError as error:
                raise StoreError(
                    f"Ray could not start a writer for {self.path}: {error}\n"
                    'Install the same tf-capture on every node, or pass via="local".'
                ) from error
            self._notice = NoticeWriter(self._store_notice, destination.stall_timeout)
            stack.callback(self._notice.close)
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="capture-sender", daemon=True)
        self._thread.start()

    def notices(self) -> list[dict[str, Any]]:
        return self._unless_stalled("notices") or []

    def close(self, *, clean: bool) -> None:
        with self._work:
            if self._closing:
                return
            self._closing = True
        with self._resources:
            try:
                flushed, posted = self._flush(), self._notice.flush()
            finally:
                self._end()
                self._thread.join(rendezvous.START_SECONDS)
            # Closing may have to start a new writer, which can take far longer than a short `stall_timeout`.
            seconds = max(self._destination.stall_timeout if flushed else 0, rendezvous.START_SECONDS)
            with contextlib.suppress(ray.exceptions.RayError, Disconnected):  # the run stays incomplete
                if not flushed:  # a new writer can still write down the loss, if only the old one was stuck
                    self._client.replace()
                    self._acknowledge(
                        self._client.ask_with_retries("commit", 0, self.dropped, seconds=seconds)
                    )
                state = "closed" if clean and posted else "failed"
                self._tell_of_overwrite(
                    self._client.ask_with_retries("close", self.dropped, self._ledger, state, seconds=seconds)
                )
            for batch in self._batches:
                batch.payload = None

    def _store_notice(self, notice: Mapping[str, Any]) -> None:
        if not self._unless_stalled("post", notice):
            raise StoreError(f"The Ray writer for {self.path} did not store a notice.")

    def _wake(self) -> None:
        with self._work:
            self._work.notify()

    def _make_room(self, size: int) -> None:
        # Less than half of the capacity is ever left uncommitted, apart from a queue too short to send.
        if size > self._capacity // 2 - BATCH_BYTES:
            self._schedule(0)

    def _stalled(self) -> str:
        said = f" Ray says: {self._ray_error}" if self._ray_error else ""
        return (
            f"The Ray writer for {self.path} has not answered for {self._destination.stall_timeout:g} s. "
            f"Check the store and the cluster, or raise `stall_timeout`.{said}"
        )

    def _unless_stalled(self, method: str, *arguments: object) -> Any:
        """The answer to a call about notices, or `None` from a writer that hangs. One that has died is waited for."""
        deadline = time.monotonic() + self._seconds_until_stall()
        while not self._ended and (left := deadline - time.monotonic()) > 0:
            try:
                return self._client.ask(method, *arguments, seconds=left)
            except Disconnected:
                break
            except ray.exceptions.RayError:
                with self._work:
                    self._schedule(0)  # so that the thread notices
                    self._progress.wait(0.2)
        return None

    def _run(self) -> None:
        while self._wait_for_work():
            try:
                for answer, flush in self._client.answers():
                    self._ray_error = None
                    if answer.failure:
                        self._client.forget()  # the writer refuses every batch that followed
                    self._acknowledge(answer, flush)
                self._send_batches()
            except Exception as error:
                self._send_again(error)

    def _wait_for_work(self) -> bool:
        with self._work:
            if not (self._client.busy or self._ray_error):
                self._waiting_since = None
            while not (self._ended or self._client.answered or self._queued_bytes >= BATCH_BYTES):
                left = (
                    3600.0
                    if self._client.committing
                    else min(self._commit_due, self._heartbeat) - time.monotonic()
                )
                if left <= 0:
                    break
                self._work.wait(min(left, 3600))
            self._waiting_since = self._waiting_since or time.monotonic()
            return not self._ended

    def _send_batches(self) -> None:
        with self._work:
            now, flush, ledger = time.monotonic(), self._flushes_asked, self._ledger
            due = not self._client.committing and now >= min(self._commit_due, self._heartbeat)
            if due:
                self._commit_due, self._heartbeat = math.inf, now + self._config.lease / 4
            # All that is queued now if a commit is due, and else one batch if there is enough for it.
            left = self._queued_bytes if due else int(self._queued_bytes >= BATCH_BYTES)
        while left > 0 and (size := self._send_batch()):
            left -= size
            self._uncommitted_bytes += size
            # Half of what may be in flight is committed while the other half fills.
            if self._uncommitted_bytes >= self._capacity // 2:
                self._commit()
        if due:
            self._commit(flush, ledger)

    def _send_batch(self) -> int:
        """Sends the oldest records as one batch, and returns its size."""
        if not (taken := self._take(LARGE_BATCH_BYTES)):
            return 0
        batch, blocks = taken
        size = batch.nbytes
        try:
            batch.payload = self._client.put(serialize_blocks(blocks))
        except Exception as error:
            self._drop_after(batch.after, f"Ray's object store did not take them: {error}")
        else:
            self._client.call("write", batch.number, batch.after, batch.payload)
        return size

    def _commit(self, flush: int | None = None, ledger: Ledger | None = None) -> None:
        self._uncommitted_bytes = 0
        self._client.call("commit", self._last, self.dropped, ledger, flush=flush)

    def _send_again(self, error: Exception) -> None:
        self._ray_error = error
        try:
            self._client.recover(error)
            for batch in list(self._batches):
                self._client.call("write", batch.number, batch.after, batch.payload)
        except Exception as again:
            self._ray_error = again
        with self._work:
            self._schedule(0)
            if isinstance(self._ray_error, Disconnected):  # no wait would help
                self._waiting_since = time.monotonic() - self._destination.stall_timeout
                self._progress.notify_all()

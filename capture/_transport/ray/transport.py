"""Ships a session's records through Ray's object store to a writer actor.

A batch stays in the object store until the writer says that it is durable. If the writer dies, a new one gets
every batch that is still held, and skips those that its predecessor had stored.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from capture._core.errors import StoreError
from capture._core.record import Block
from capture._transport.protocol import Destination, OnLoss, count_records, weight
from capture._transport.ray import cluster, rendezvous
from capture._transport.ray.actor import Receipt
from capture._transport.ray.client import Disconnected, Link
from capture._transport.ray.serialization import serialize_blocks

#: Less than this waits for the next commit, since Ray is slow with small messages.
BATCH_BYTES = 4 << 20
#: A backlog goes in batches of this size, so that the writer works on one while the next is copied.
LARGE_BATCH_BYTES = 16 << 20
#: `send` waits while this much is not yet durable. One send may be larger, and then travels alone.
IN_FLIGHT_BYTES = 128 << 20


@dataclass
class _Batch:
    number: int
    after: int
    counts: Counter[str]
    nbytes: int
    blocks: Any = None  # an ObjectRef
    written_off: bool = False  # counts as dropped, unless the writer stores it after all


class RayTransport:
    """Only its thread ships, so a cluster that hangs can't hang the caller. No lock is held across Ray."""

    def __init__(self, destination: Destination, on_loss: OnLoss) -> None:
        self._destination, self._on_loss = destination, on_loss
        lock = threading.RLock()
        self._work, self._progress = threading.Condition(lock), threading.Condition(lock)
        self._queue: deque[tuple[list[Block], int]] = deque()  # each send, and its size
        self._held: deque[_Batch] = deque()
        self._queued_bytes = self._held_bytes = self._uncommitted_bytes = 0
        self._numbered = self._last = 0  # the last batch made, and the last that the writer should have
        self._lost: Counter[str] = Counter()
        self._due = math.inf  # when to commit and report
        self._heartbeat = 0.0
        self._waiting_since: float | None = None
        self._trouble: Exception | None = None  # why the held batches must be sent again
        self._last_cause: str | None = None  # of a failure that `on_loss` was told of
        self._flushes_asked = self._flushes_done = 0
        self._closing = self._ended = False

        with contextlib.ExitStack() as stack:
            stack.enter_context(cluster.connected())
            self._assignment = rendezvous.join(destination)
            self._link = Link(self._assignment, self._wake)
            stack.callback(self._link.end)
            try:
                self._link.ask("commit", 0, {}, seconds=destination.stall_timeout + rendezvous.START_SECONDS)
            except ray.exceptions.RayError as error:
                raise StoreError(
                    f"Ray could not start a writer for {self.path}: {error}\n"
                    'Install the same tf-capture on every node, or pass via="local".'
                ) from error
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="capture-shipper", daemon=True)
        self._thread.start()

    @property
    def path(self) -> str:
        return str(self._assignment.destination.path)

    @property
    def attempt(self) -> int:
        return self._assignment.attempt.number

    @property
    def next_steps(self) -> dict[str, int]:
        return dict(self._assignment.attempt.next_steps)

    @property
    def earlier_notice(self) -> dict[str, Any]:
        return dict(self._assignment.attempt.earlier_notice)

    @property
    def dropped(self) -> dict[str, int]:
        with self._work:
            return dict(sum((batch.counts for batch in self._held if batch.written_off), self._lost))

    def send(self, blocks: Sequence[Block]) -> None:
        blocks = [block for block in blocks if len(block)]
        size = weight(blocks)

        def has_room() -> bool:
            in_flight = self._queued_bytes + self._held_bytes
            return not in_flight or in_flight + size <= IN_FLIGHT_BYTES

        if not blocks:
            return
        with self._work:
            # Less than half of the limit is ever left uncommitted, apart from a queue too short to ship.
            if not has_room() and size > IN_FLIGHT_BYTES // 2 - BATCH_BYTES:
                self._schedule(0)
            room = self._wait(has_room)
            self._schedule()
            if room and not self._closing:
                self._queue.append((blocks, size))
                self._queued_bytes += size
                return
            self._lost += (counts := count_records(blocks))
        self._on_loss(counts, "They came after the session had closed." if self._closing else self._stalled())

    def lose(self, counts: Mapping[str, int]) -> None:
        with self._work:
            self._lost += Counter({name: int(count) for name, count in counts.items()})
            self._schedule()

    def flush(self) -> None:
        self._flush()

    def post(self, notice: Mapping[str, Any]) -> None:
        self._briefly("post", dict(notice))

    def notices(self) -> list[dict[str, Any]]:
        return self._briefly("notices") or []

    def close(self, *, clean: bool) -> None:
        with self._work:
            if self._closing:
                return
            self._closing = True
        with self._resources:
            try:
                flushed = self._flush()
            finally:
                with self._work:
                    self._ended = True
                    self._work.notify()
                    self._progress.notify_all()
                self._thread.join(rendezvous.START_SECONDS)
            seconds = max(self._destination.stall_timeout, 10)
            with contextlib.suppress(ray.exceptions.RayError, Disconnected):  # the run stays incomplete
                if not flushed:  # a new writer can still write down the loss, if only the old one was stuck
                    seconds = min(seconds, rendezvous.START_SECONDS)
                    self._link.replace()
                    self._release(self._link.insist("commit", 0, self.dropped, seconds=seconds).durable)
                state = "closed" if clean else "failed"
                overwritten = self._link.insist("close", self.dropped, state, seconds=seconds)
                if overwritten and overwritten != self._last_cause:
                    self._on_loss({}, overwritten)
            for batch in self._held:
                batch.blocks = None

    def _wake(self) -> None:
        with self._work:
            self._work.notify()

    def _schedule(self, share: float = 0.4) -> None:
        """Has a commit begin within this share of `flush_every`. Half is ours, and the commit takes some."""
        self._due = min(self._due, time.monotonic() + share * self._destination.flush_every)
        self._work.notify()

    def _patience(self) -> float:
        now = time.monotonic()
        return (self._waiting_since or now) + self._destination.stall_timeout - now

    def _wait(self, done: Callable[[], bool]) -> bool:
        """Waits for as long as the writer makes progress. A stall is waited out once, not at every step."""
        while not done():
            if self._ended or self._patience() <= 0:
                return False
            self._progress.wait(min(self._patience(), 60))
        return True

    def _flush(self) -> bool:
        with self._work:
            self._flushes_asked = asked = self._flushes_asked + 1
            self._schedule(0)
            if self._wait(lambda: self._flushes_done >= asked):
                return True
            counts = count_records([block for blocks, _ in self._queue for block in blocks])
            self._lost += counts
            self._queue.clear()
            self._queued_bytes = 0
            for batch in self._held:
                if not batch.written_off:
                    counts, batch.written_off = counts + batch.counts, True
        if counts:
            self._on_loss(counts, self._stalled())
        return False

    def _stalled(self) -> str:
        said = f" Ray says: {self._trouble}" if self._trouble else ""
        return (
            f"The Ray writer for {self.path} has not answered for {self._destination.stall_timeout:g} s. "
            f"Check the store and the cluster, or raise `stall_timeout`.{said}"
        )

    def _briefly(self, method: str, *arguments: Any) -> Any:
        """Notices are hints, so a writer that hangs gives none. One that has died is waited for."""
        deadline = time.monotonic() + self._patience()
        while not self._ended and (left := deadline - time.monotonic()) > 0:
            try:
                return self._link.ask(method, *arguments, seconds=left)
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
                for receipt, ticket in self._link.receipts():
                    self._receive(receipt, ticket)
                self._ship()
            except Exception as error:
                self._send_again(error)

    def _wait_for_work(self) -> bool:
        with self._work:
            if not (self._link.busy or self._trouble):
                self._waiting_since = None
            while not (self._ended or self._link.answered or self._queued_bytes >= BATCH_BYTES):
                left = 3600.0 if self._link.committing else min(self._due, self._heartbeat) - time.monotonic()
                if left <= 0:
                    break
                self._work.wait(min(left, 3600))
            self._waiting_since = self._waiting_since or time.monotonic()
            return not self._ended

    def _ship(self) -> None:
        with self._work:
            now, ticket = time.monotonic(), self._flushes_asked
            due = not self._link.committing and now >= min(self._due, self._heartbeat)
            if due:
                self._due, self._heartbeat = math.inf, now + self._assignment.lease / 4
            sends = len(self._queue) if due else int(self._queued_bytes >= BATCH_BYTES)
        while sends > 0 and (shipped := self._ship_batch()):
            sends -= shipped
            # Half of what may be in flight is committed while the other half fills.
            if self._uncommitted_bytes >= IN_FLIGHT_BYTES // 2:
                self._commit(None)
        if due:
            self._commit(ticket)

    def _ship_batch(self) -> int:
        """Ships the oldest sends as one batch, and returns how many they were."""
        blocks: list[Block] = []
        sends = size = 0
        with self._work:
            while self._queue and size < LARGE_BATCH_BYTES:
                some, nbytes = self._queue.popleft()
                blocks += some
                sends, size = sends + 1, size + nbytes
            if not sends:
                return 0
            self._numbered += 1
            batch = _Batch(self._numbered, self._last, count_records(blocks), size)
            self._held.append(batch)
            self._queued_bytes -= size
            self._held_bytes += size
            self._uncommitted_bytes += size
            self._last = batch.number
        try:
            batch.blocks = self._link.put(serialize_blocks(blocks))
        except Exception as error:
            self._give_up(batch.after, f"Ray's object store did not take them: {error}")
        else:
            self._link.call("write", batch.number, batch.after, batch.blocks)
        return sends

    def _commit(self, ticket: int | None) -> None:
        self._uncommitted_bytes = 0
        self._link.call("commit", self._last, self.dropped, ticket=ticket)

    def _receive(self, receipt: Receipt, ticket: int | None) -> None:
        with self._work:
            self._waiting_since, self._trouble = time.monotonic(), None
            self._release(receipt.durable)
            if ticket is not None and not receipt.failure:
                self._flushes_done = ticket
        if receipt.failure:
            self._link.forget()  # the writer refuses every batch that followed
            self._give_up(receipt.durable, receipt.failure)

    def _release(self, durable: int) -> None:
        with self._work:
            while self._held and self._held[0].number <= durable:
                batch = self._held.popleft()
                self._held_bytes -= batch.nbytes
                if batch.written_off:
                    self._schedule()  # the losses to report have changed
            self._progress.notify_all()

    def _give_up(self, after: int, cause: str) -> None:
        """Counts the batches after this one as lost."""
        untold: Counter[str] = Counter()
        with self._work:
            while self._held and self._held[-1].number > after:
                batch = self._held.pop()
                self._held_bytes -= batch.nbytes
                self._lost += batch.counts
                untold += Counter() if batch.written_off else batch.counts
            self._last = after
            self._schedule(0)
            self._progress.notify_all()
        if untold:
            self._last_cause = cause
            self._on_loss(untold, cause)

    def _send_again(self, error: Exception) -> None:
        self._trouble = error
        try:
            self._link.recover(error)
            for batch in list(self._held):
                self._link.call("write", batch.number, batch.after, batch.blocks)
        except Exception as again:
            self._trouble = again
        with self._work:
            self._schedule(0)
            if isinstance(self._trouble, Disconnected):  # no wait would mend it
                self._waiting_since = time.monotonic() - self._destination.stall_timeout
                self._progress.notify_all()

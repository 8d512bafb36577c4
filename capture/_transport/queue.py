"""The bounded queue between a session and its writer. `local` and `ray_transport` each empty it in their own way.

A record is first queued, then in a numbered batch that the writer has, and at last either durable or counted as
dropped. Only background threads talk to the writer, for records and for notices, so a store that hangs can't hang
training.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from capture._core.record import Block, Ledger
from capture._store.location import Destination
from capture._store.rendezvous import Attempt
from capture._transport.batch_writer import Acknowledgement
from capture._transport.protocol import OnLoss

_BLOCK_BYTES = 1024  # what Python's objects for one block take


@dataclass
class PendingBatch:
    """Records that have left the queue, and are not yet durable."""

    number: int
    after: int  # the number of the batch before it
    counts: Counter[str]
    nbytes: int  # how much of the queue's capacity it still takes
    payload: object = None  # what it takes to send the batch again
    presumed_lost: bool = False  # counts as dropped, unless the writer stores it after all


class QueuedTransport:
    """The half of a `Transport` that the session calls. A subclass adds the threads, `close` and `notices`.

    `send` waits while `capacity` bytes are in use. One send may be larger, and is then alone in the queue.
    """

    _notice: NoticeWriter

    def __init__(
        self, path: str, destination: Destination, attempt: Attempt, on_loss: OnLoss, capacity: int
    ) -> None:
        self.path, self.attempt = path, attempt.number
        self.next_steps: dict[str, int] = dict(attempt.next_steps)
        self.earlier_notice: dict[str, Any] = dict(attempt.earlier_notice)
        self._destination, self._on_loss, self._capacity = destination, on_loss, capacity

        lock = threading.RLock()
        # The thread waits for `_work`, and callers wait for `_progress`.
        self._work, self._progress = threading.Condition(lock), threading.Condition(lock)
        self._queue: deque[tuple[list[Block], int]] = deque()  # each send, and its size
        self._batches: deque[PendingBatch] = deque()
        self._queued_bytes = self._batched_bytes = 0
        self._numbered = self._last = 0  # the last batch made, and the last that the writer should have
        self._lost: Counter[str] = Counter()
        self._last_cause: str | None = None  # of a failure that `on_loss` was told of
        self._ledger = Ledger()
        self._values_stopped = False
        self._commit_due = math.inf
        self._waiting_since: float | None = None  # for the writer's next answer
        self._flushes_asked = self._flushes_done = 0
        self._closing = self._ended = False

    @property
    def dropped(self) -> dict[str, int]:
        with self._work:
            return dict(sum((batch.counts for batch in self._batches if batch.presumed_lost), self._lost))

    def send(self, blocks: Sequence[Block]) -> None:
        if not (blocks := [block for block in blocks if len(block)]):
            return
        size = sum(block.nbytes + _BLOCK_BYTES for block in blocks)

        def has_room() -> bool:
            used = self._queued_bytes + self._batched_bytes
            return not used or used + size <= self._capacity

        with self._work:
            if not has_room():
                self._make_room(size)
            room = self._wait(has_room)
            self._schedule()
            if room and not self._closing:
                self._queue.append((blocks, size))
                self._queued_bytes += size
                return
            self._lost += (counts := _count_records(blocks))
        self._on_loss(counts, "They came after the session had closed." if self._closing else self._stalled())

    def lose(self, counts: Mapping[str, int]) -> None:
        with self._work:
            self._lost += Counter({name: int(count) for name, count in counts.items()})
            self._schedule()

    def account(self, ledger: Ledger) -> None:
        with self._work:
            if ledger != self._ledger:
                self._ledger = ledger
                self._schedule()

    def flush(self) -> None:
        self._flush()
        self._notice.flush()

    def post(self, notice: Mapping[str, Any]) -> None:
        self._notice.post(notice)

    def _stalled(self) -> str:
        """The cause and the fix of a loss, when the writer has been silent for `stall_timeout`."""
        raise NotImplementedError

    def _make_room(self, size: int) -> None:
        """Called before a send of this size begins to wait."""

    def _schedule(self, share: float = 0.4) -> None:
        """Has a commit begin within this share of `flush_every`. Half is ours, and the commit takes some."""
        with self._work:
            due = time.monotonic() + share * self._destination.flush_every
            self._commit_due = min(self._commit_due, due)
            self._work.notify()

    def _seconds_until_stall(self) -> float:
        now = time.monotonic()
        return (self._waiting_since or now) + self._destination.stall_timeout - now

    def _wait(self, done: Callable[[], bool]) -> bool:
        """Waits for as long as the writer makes progress. A stall is waited out once, not at every step."""
        while not done():
            if self._ended or (left := self._seconds_until_stall()) <= 0:
                return False
            self._progress.wait(min(left, 60))
        return True

    def _flush(self) -> bool:
        with self._work:
            self._flushes_asked = asked = self._flushes_asked + 1
            self._schedule(0)
        return self._wait_or_drop(lambda: self._flushes_done >= asked)

    def _wait_or_drop(self, done: Callable[[], bool]) -> bool:
        """If the writer stalls first, counts all that is not durable as dropped, and returns false."""
        with self._work:
            if self._wait(done):
                return True
            counts = _count_records(block for blocks, _ in self._queue for block in blocks)
            self._lost += counts
            self._queue.clear()
            self._queued_bytes = 0
            for batch in self._batches:
                if not batch.presumed_lost:
                    counts, batch.presumed_lost = counts + batch.counts, True
            self._schedule()
        if counts:
            self._on_loss(counts, self._stalled())
        return False

    def _take(self, most_bytes: float) -> tuple[PendingBatch, list[Block]] | None:
        """Makes a batch of the oldest sends, until it has `most_bytes`."""
        blocks: list[Block] = []
        size = 0
        with self._work:
            while self._queue and size < most_bytes:
                some, nbytes = self._queue.popleft()
                blocks += some
                size += nbytes
            if not blocks:
                return None
            self._numbered += 1
            self._batches.append(
                batch := PendingBatch(self._numbered, self._last, _count_records(blocks), size)
            )
            self._queued_bytes -= size
            self._batched_bytes += size
            self._last = batch.number
        return batch, blocks

    def _free(self, batch: PendingBatch) -> None:
        """Gives a batch's bytes back to the queue's capacity."""
        with self._work:
            self._batched_bytes -= batch.nbytes
            batch.nbytes = 0
            self._progress.notify_all()

    def _acknowledge(self, answer: Acknowledgement, flush: int | None = None) -> None:
        """Takes in the writer's answer. `flush` is the last that was asked for before the call, if it commits."""
        with self._work:
            self._waiting_since = time.monotonic()
            while self._batches and self._batches[0].number <= answer.durable:
                self._free(batch := self._batches.popleft())
                if batch.presumed_lost:
                    self._schedule()  # the losses to report have changed
            if flush is not None and not answer.failure:
                self._flushes_done = flush
                self._progress.notify_all()
        if answer.failure:
            self._drop_after(answer.durable, answer.failure)
        if answer.values_stopped and not self._values_stopped:
            self._values_stopped = True
            self._on_loss(
                {},
                f"New records keep only their statistics, and are counted in `dropped_values`. {answer.values_stopped}",
            )

    def _drop_after(self, number: int, cause: str) -> None:
        """Counts the batches after this one as lost."""
        untold: Counter[str] = Counter()
        with self._work:
            while self._batches and self._batches[-1].number > number:
                self._free(batch := self._batches.pop())
                self._lost += batch.counts
                untold += Counter() if batch.presumed_lost else batch.counts
            self._last = number
            self._schedule(0)
        if untold:
            self._last_cause = cause
            self._on_loss(untold, cause)

    def _tell_of_overwrite(self, message: str | None) -> None:
        """A worker that had nothing more to write learns of it only as it closes."""
        if message and message != self._last_cause:
            self._on_loss({}, message)

    def _end(self) -> None:
        with self._work:
            self._closing = self._ended = True
            self._work.notify()
            self._progress.notify_all()


def _count_records(blocks: Iterable[Block]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for block in blocks:
        counts[block.name] += len(block)
    return counts


class NoticeWriter:
    """Stores a worker's latest notice from a thread of its own, so that posting one never waits for the store.

    A notice replaces the one before it, so of those that are posted during a write only the last is stored. That
    matters in Google Cloud Storage, which takes one write a second to a name.

    Args:
        write: stores a notice, or raises.
        stall_timeout: the seconds for which one write is waited for.
    """

    def __init__(self, write: Callable[[dict[str, Any]], None], stall_timeout: float) -> None:
        self._write, self._stall_timeout = write, stall_timeout
        self._changed = threading.Condition()
        self._latest: dict[str, Any] = {}
        # Requests to store the latest notice are numbered from 1. These are the last ones to get that far.
        self._asked = self._tried = self._stored = 0
        self._writing_since: float | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="capture-post", daemon=True)
        self._thread.start()

    def post(self, notice: Mapping[str, Any]) -> None:
        with self._changed:
            self._latest = dict(notice)
            self._asked += 1
            self._changed.notify_all()

    def flush(self) -> bool:
        """Waits for the latest notice, and says whether it is stored. One that had failed is tried again."""
        with self._changed:
            if self._stored < self._tried == self._asked:
                self._asked += 1
            asked = self._asked
            self._changed.notify_all()
            while self._tried < asked and not self._closed:
                now = time.monotonic()
                if (left := (self._writing_since or now) + self._stall_timeout - now) <= 0:
                    break
                self._changed.wait(min(left, 60))
            return self._stored >= asked

    def close(self) -> None:
        """Ends the thread. A write that hangs is left behind."""
        with self._changed:
            self._closed, idle = True, self._writing_since is None
            self._changed.notify_all()
        if idle:
            self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._tried < self._asked)
                if self._closed:
                    return
                notice, asked, self._writing_since = self._latest, self._asked, time.monotonic()
            with contextlib.suppress(Exception):  # `flush` tries again, and tells its caller
                self._write(notice)
                self._stored = asked
            with self._changed:
                self._tried, self._writing_since = asked, None
                self._changed.notify_all()

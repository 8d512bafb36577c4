"""Writes a session's records from a thread of its own process."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from capture._core.errors import StoreError
from capture._core.record import Block
from capture._store import rendezvous
from capture._store.workers import State
from capture._store.writer import Writer
from capture._transport.protocol import Destination, OnLoss, count_records, weight

#: `send` waits while this much is queued. One send may be larger, and then queues alone.
QUEUED_BYTES = 64 << 20
_SOURCE = "local"

T = TypeVar("T")


class LocalTransport:
    """Only the thread touches the run's records, so a store that hangs can't hang the caller."""

    def __init__(self, destination: Destination, on_loss: OnLoss) -> None:
        self._destination, self._on_loss = destination, on_loss
        self._files = rendezvous.files_for(destination)
        self._attempt, self._own = rendezvous.join(self._files, destination)
        slot = f"w{destination.worker}"
        self._writer = Writer(
            self._files, self.attempt, slot, run_id=self._attempt.run_id, compression=destination.compression
        )

        lock = threading.Lock()
        self._work, self._progress = threading.Condition(lock), threading.Condition(lock)
        self._queue: deque[Sequence[Block]] = deque()
        self._queued_bytes = 0  # counts the batch that is being written, too
        self._taken: Counter[str] = Counter()  # records that the writer has, and that are not yet durable
        self._lost: Counter[str] = Counter()
        self._written_off: Counter[str] = Counter()  # of `_taken`; lost, unless the store comes back
        self._due = math.inf  # when the thread must commit and report
        self._busy_since: float | None = None
        self._flushes_asked = self._flushes_done = 0
        self._ending: State | None = None
        self._ended = False
        self._batch = 0
        self._hung: threading.Thread | None = None  # in the files of notices
        self._thread = threading.Thread(target=self._run, name="capture-writer", daemon=True)
        self._thread.start()

    @property
    def path(self) -> str:
        return self._files.path

    @property
    def attempt(self) -> int:
        return self._attempt.number

    @property
    def next_steps(self) -> dict[str, int]:
        return dict(self._attempt.next_steps)

    @property
    def earlier_notice(self) -> dict[str, Any]:
        return dict(self._attempt.earlier_notice)

    @property
    def dropped(self) -> dict[str, int]:
        with self._work:
            return dict(self._lost + self._written_off)

    def send(self, blocks: Sequence[Block]) -> None:
        if not blocks:
            return
        size = weight(blocks)
        with self._work:
            room = self._wait(lambda: not self._queued_bytes or self._queued_bytes + size <= QUEUED_BYTES)
            if room and not self._ending:
                self._queue.append(tuple(blocks))
                self._queued_bytes += size
                self._schedule()
                return
            counts = count_records(blocks)
            self._lost += counts
            self._schedule()
        self._on_loss(counts, "They came after the session had closed." if room else self._stalled())

    def lose(self, counts: Mapping[str, int]) -> None:
        with self._work:
            self._lost += Counter({name: int(count) for name, count in counts.items()})
            self._schedule()

    def flush(self) -> None:
        with self._work:
            self._flushes_asked = asked = self._flushes_asked + 1
            self._work.notify()
        self._wait_or_write_off(lambda: self._flushes_done >= asked)

    def post(self, notice: Mapping[str, Any]) -> None:
        self._briefly(lambda: self._own.post(notice))

    def notices(self) -> list[dict[str, Any]]:
        return self._briefly(self._own.notices) or []

    def close(self, *, clean: bool) -> None:
        with self._work:
            self._ending = self._ending or ("closed" if clean else "failed")
            self._work.notify()
        if self._wait_or_write_off(lambda: self._ended):
            self._thread.join()

    def _schedule(self) -> None:
        # A little early, since the commit itself takes time.
        self._due = min(self._due, time.monotonic() + 0.4 * self._destination.flush_every)
        self._work.notify()

    def _wait(self, done: Callable[[], bool]) -> bool:
        """Waits for as long as the thread makes progress. A stall is waited out once, not at every step."""
        while not (done() or self._ended):
            now = time.monotonic()
            left = (self._busy_since or now) + self._destination.stall_timeout - now
            if left <= 0:
                return False
            self._progress.wait(min(left, 60))
        return True

    def _wait_or_write_off(self, done: Callable[[], bool]) -> bool:
        with self._work:
            if self._wait(done):
                return True
            blocks = [block for batch in self._queue for block in batch]
            self._queue.clear()
            self._queued_bytes -= weight(blocks)
            counts = count_records(blocks)
            self._lost += counts
            counts += self._taken - self._written_off
            self._written_off = self._taken.copy()
            self._schedule()
        if counts:
            self._on_loss(counts, self._stalled())
        return False

    def _stalled(self) -> str:
        return (
            f"The store at {self.path} has not answered for {self._destination.stall_timeout:g} s. "
            "Check the disk or the network, or raise `stall_timeout`."
        )

    def _briefly(self, action: Callable[[], T]) -> T | None:
        """Notices are hints, so a store that fails or hangs gives none."""
        results: list[T] = []

        def attempt() -> None:
            with contextlib.suppress(OSError):
                results.append(action())

        with self._work:
            since = self._busy_since or time.monotonic()
        left = since + self._destination.stall_timeout - time.monotonic()
        if left > 0 and not (self._hung and self._hung.is_alive()):
            thread = threading.Thread(target=attempt, name="capture-notices", daemon=True)
            thread.start()
            thread.join(min(left, threading.TIMEOUT_MAX))
            self._hung = thread if thread.is_alive() else self._hung
        return results[0] if results else None

    def _run(self) -> None:
        try:
            while self._turn():
                pass
        finally:
            with self._work:
                self._ended, self._ending = True, self._ending or "failed"
                self._progress.notify_all()

    def _turn(self) -> bool:
        """Writes all that is queued, and commits if it is time. Returns whether to go on."""
        with self._work:
            self._busy_since = None
            while not (self._queue or self._ending or self._flushes_asked > self._flushes_done):
                if (left := self._due - time.monotonic()) <= 0:
                    break
                self._work.wait(min(left, 3600))
            self._busy_since = time.monotonic()
            blocks = [block for batch in self._queue for block in batch]
            self._queue.clear()
            size, flushes, ending = self._queued_bytes, self._flushes_asked, self._ending
            for block in blocks:
                self._taken[block.name] += len(block.keys)
            if commit := flushes > self._flushes_done or self._busy_since >= self._due:
                self._due = math.inf
        if blocks:
            self._batch += 1
            self._store(self._writer.add, _SOURCE, self._batch, blocks)
            del blocks, block
            with self._work:
                self._queued_bytes -= size
                self._progress.notify_all()
        if ending:
            self._close(ending)
        elif commit:
            self._store(self._writer.commit)
            with contextlib.suppress(OSError):  # the next report has these losses too
                self._own.report(self.dropped, self._writer.commits)
            with self._work:
                self._flushes_done = flushes
                self._progress.notify_all()
        return not ending

    def _store(self, action: Callable[..., None], *arguments: Any) -> bool:
        """Runs a method of the writer's, and settles what became of the records that it had."""
        cause = None
        try:
            action(*arguments)
        except Exception as error:
            cause = str(error) if isinstance(error, StoreError) else f"The writer failed with {error!r}."
        untold: Counter[str] = Counter()
        with self._work:
            self._busy_since = time.monotonic()
            if cause or not self._writer.dirty:
                if self._writer.durable.get(_SOURCE, 0) < self._batch:
                    self._lost += self._taken
                    untold = self._taken - self._written_off
                self._taken, self._written_off = Counter(), Counter()
        if cause and untold:
            self._on_loss(untold, cause)
        return cause is None

    def _close(self, state: State) -> None:
        told = self._writer.overwritten or self._taken
        sealed = self._store(self._writer.close)
        if self._writer.overwritten and not told:
            self._on_loss({}, self._writer.overwritten)
        try:
            self._own.report(self.dropped, self._writer.commits, state if sealed else "failed")
        except OSError:
            return
        if not self._destination.worker:
            rendezvous.seal_earlier(self._files, self._attempt)

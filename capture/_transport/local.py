"""Writes a session's records from a thread of its own process, which takes them from the `queue`."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from capture._store import rendezvous
from capture._store.workers import State
from capture._transport.batch_writer import BatchWriter
from capture._transport.protocol import Destination, OnLoss
from capture._transport.queue import NoticeWriter, QueuedTransport

#: `send` waits while this much is queued or being written.
QUEUED_BYTES = 64 << 20

T = TypeVar("T")


class LocalTransport(QueuedTransport):
    """The writer can't die apart from this process, so a batch is let go of as soon as the writer has it."""

    def __init__(self, destination: Destination, on_loss: OnLoss) -> None:
        files = rendezvous.files_for(destination)
        attempt, self._own = rendezvous.join(files, destination)
        super().__init__(files.path, destination, attempt, on_loss, QUEUED_BYTES)
        self._writer = BatchWriter(files, self._own, attempt, destination, "local")
        self._final_state: State | None = None
        self._hung: threading.Thread | None = None  # in the files of notices
        self._notice = NoticeWriter(self._own.post, destination.stall_timeout)
        self._thread = threading.Thread(target=self._run, name="capture-writer", daemon=True)
        self._thread.start()

    def notices(self) -> list[dict[str, Any]]:
        return self._unless_stalled(self._own.notices) or []

    def close(self, *, clean: bool) -> None:
        with self._work:
            self._closing, self._final_state = True, self._final_state or ("closed" if clean else "failed")
            self._work.notify()
        if self._wait_or_drop(lambda: self._ended):
            self._thread.join()

    def _stalled(self) -> str:
        return (
            f"The store at {self.path} has not answered for {self._destination.stall_timeout:g} s. "
            "Check the disk or the network, or raise `stall_timeout`."
        )

    def _unless_stalled(self, action: Callable[[], T]) -> T | None:
        """The others' notices are hints, so a store that fails or hangs gives none."""
        results: list[T] = []

        def attempt() -> None:
            with contextlib.suppress(OSError):
                results.append(action())

        if (left := self._seconds_until_stall()) > 0 and not (self._hung and self._hung.is_alive()):
            thread = threading.Thread(target=attempt, name="capture-notices", daemon=True)
            thread.start()
            thread.join(min(left, threading.TIMEOUT_MAX))
            self._hung = thread if thread.is_alive() else self._hung
        return results[0] if results else None

    def _run(self) -> None:
        try:
            while not (state := self._write_once()):
                pass
            self._acknowledge(self._writer.seal(self._last))
            self._tell_of_overwrite(self._writer.store.overwritten)
            self._writer.finish(self.dropped, self._ledger, state if self._notice.flush() else "failed")
        finally:
            self._notice.close()
            self._end()

    def _write_once(self) -> State | None:
        """Writes all that is queued, and commits if it is time. Returns the final state once closing."""
        with self._work:
            self._waiting_since = None
            while not (self._queue or self._closing) and (left := self._commit_due - time.monotonic()) > 0:
                self._work.wait(min(left, 3600))
            self._waiting_since = time.monotonic()
            taken, flush, state = self._take(math.inf), self._flushes_asked, self._final_state
            ledger = self._ledger
            if commit := self._waiting_since >= self._commit_due:
                self._commit_due = math.inf
        if taken:
            batch, blocks = taken
            self._acknowledge(self._writer.write(batch.number, batch.after, blocks))
            blocks.clear()  # they keep drained buffers alive
            self._free(batch)
        if commit and not state:
            answer = self._writer.commit(self._last)
            self._acknowledge(answer)
            self._writer.report(self.dropped, ledger)
            self._acknowledge(answer._replace(failure=None), flush)  # a flush waits for the report too
        return state

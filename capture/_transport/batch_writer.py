"""The writing end of a transport: takes one worker's numbered batches, and says which are durable."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from capture._core.errors import StoreError
from capture._core.record import Block, Ledger
from capture._store import rendezvous
from capture._store.files import Files
from capture._store.location import Destination
from capture._store.size_limit import Limit
from capture._store.workers import State, WorkerFiles
from capture._store.writer import Writer


class Acknowledgement(NamedTuple):
    durable: int  # the last batch that is readable and survives the writer
    failure: str | None  # if set, every later batch that was sent is forgotten
    values_stopped: str | None = None  # why new records keep only their statistics, if they do


class BatchWriter:
    """Batches are numbered from 1 and each names the one before it, so a gap or a repeat is noticed.

    One caller at a time may use it. `source` is the name under which the index stores the last batch's number.
    """

    def __init__(
        self,
        files: Files,
        own: WorkerFiles,
        attempt: rendezvous.Attempt,
        destination: Destination,
        source: str,
    ) -> None:
        self._files, self._own, self._attempt, self._source = files, own, attempt, source
        slot = f"w{own.status.worker}"
        size = destination.max_size
        limit = None if size is None else Limit(size, destination.workers, destination.keeps_values)
        self.store = Writer(
            files,
            attempt.number,
            slot,
            run_id=attempt.run_id,
            compression=destination.compression,
            limit=limit,
            room=attempt.room,
        )
        self._dropped_values = Counter(own.status.dropped_values)  # by the writers before this one
        self._last = self._durable
        self._failure = "A batch did not reach its writer."
        self._sealed = False

    def write(self, number: int, after: int, blocks: Sequence[Block]) -> Acknowledgement:
        if after <= self._last < number:
            self._last = number
            self._try(lambda: self.store.add(self._source, number, blocks))
        return self._answer(number)

    def commit(self, through: int) -> Acknowledgement:
        self._try(self.store.commit)
        return self._answer(through)

    def seal(self, through: int = 0) -> Acknowledgement:
        self._sealed = self._try(self.store.close)
        return self._answer(through)

    def report(self, dropped: Mapping[str, int], ledger: Ledger | None = None) -> None:
        """Stores the worker's losses and commits so far, and a ledger whose records have all been answered for."""
        with contextlib.suppress(OSError):  # the next report has all of this too
            self._report(dropped, ledger, self._own.status.state)

    def finish(self, dropped: Mapping[str, int], ledger: Ledger, state: State) -> None:
        """Stores how the worker ended, after `seal`. If that fails, the run stays incomplete."""
        with contextlib.suppress(OSError):
            self._report(dropped, ledger, state if self._sealed else "failed")
            if not self._own.status.worker:
                rendezvous.seal_earlier(self._files, self._attempt)

    def _report(self, dropped: Mapping[str, int], ledger: Ledger | None, state: State) -> None:
        self._own.report(
            self.store.commits,
            dropped=dict(dropped),
            dropped_values=dict(self._dropped_values + self.store.dropped_values),
            ledger=ledger or self._own.status.ledger,
            state=state,
        )

    @property
    def _durable(self) -> int:
        return self.store.durable.get(self._source, 0)

    def _answer(self, expected: int) -> Acknowledgement:
        failure = None if self._last >= expected else self._failure
        return Acknowledgement(self._durable, failure, self.store.values_stopped)

    def _try(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            self._failure = (
                str(error) if isinstance(error, StoreError) else f"The writer failed with {error!r}."
            )
            self._last = self._durable
            return False
        return True

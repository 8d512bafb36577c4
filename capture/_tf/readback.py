"""Reads back what one call of a traced function wrote, in the order in which it was written.

`calls` adds a `Call` to the replica's stream before the function runs, and the drain's thread reads it. The queue gives
the order: it holds the writes that were made outside XLA, and a marker for each run of compiled code, whose own writes
are in a fill of the buffer.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import tensorflow as tf

from capture._runtime.drain import UNACCOUNTED, Event, Outcome, Reading
from capture._runtime.writes import WriteBatch, WriteLayout, add_write
from capture._tf import internals
from capture._tf.buffer import DeviceBuffer
from capture._tf.buffer_ops import Marker
from capture._tf.buffer_reader import BufferFill, BufferReader
from capture._tf.queue import Element, QueueReader
from capture._tf.sizing import Estimate, Needs
from capture._tf.trace import Trace

_CUT_SHORT = (
    "their step raised an error before they were written. To see the values that led to it, run that step "
    "eagerly, with run_eagerly=True or tf.config.run_functions_eagerly(True)."
)
_STRAY = (
    "they were written outside any call that the session saw, as by a concrete function inside a dataset or inside a "
    "function that was traced between sessions. Make the outer function again, inside the session."
)


@dataclass(eq=False, slots=True)
class BufferShare:
    """One call's part in a fill."""

    reader: BufferReader
    fill: BufferFill
    estimate: Estimate
    steps: int  # that it records
    reserved: Needs  # for each of them
    writes: int | None  # if they are known beforehand; else they end where the stamp changes
    #: Of each `CompiledCall`, by its number.
    calls: Mapping[int, tuple[Estimate, int]]
    latest: Estimate | None  # of the run that has begun last
    needs: Needs = field(default_factory=dict)
    #: The fills that follow `fill`, where the buffer was handed over in the middle of the call.
    later: deque[BufferFill] = field(default_factory=deque)

    def fill_of(self, stamp: float) -> BufferFill:
        """Moves on to the fill that has this run. Those before it have ended, and are fetched."""
        while self.later and self.fill.fetch() and self.fill.stamp <= stamp:
            self.fill = self.later.popleft()
        return self.fill


@dataclass(eq=False, slots=True, kw_only=True)
class Call(Event):
    """One replica's part in a call of a graph that records something."""

    id: int
    trace: Trace  # keeps the layouts of its writes alive
    queues: list[QueueReader]
    buffers: dict[DeviceBuffer, BufferShare]  # by the buffer that the trace names
    #: Outside steps, how often each tap had been reached before, if that was known beforehand.
    reached: dict[str, int] | None
    #: The writes that it is sure to make.
    expected: frozenset[WriteLayout]
    written: set[WriteLayout] = field(default_factory=set)

    def read(self, outcome: Outcome, reading: Reading) -> bool:
        # The user's thread may have `enable_check_numerics` on, and the values that we fetch may hold NaN.
        with internals.without_op_callbacks():
            if outcome is Outcome.RUNNING:
                self.moment.time = time.time()
                return self._read_queues(reading, running=True)
            return self._read_queues(reading, running=False) and self._read_rest(outcome, reading)

    def discard(self, outcome: Outcome) -> None:
        """Empties its queues, so that it doesn't wait for room and no other call is given its elements."""
        for queue in self.queues:
            with contextlib.suppress(RuntimeError, tf.errors.OpError), internals.without_op_callbacks():
                deque(_elements(queue, self.id, running=outcome is Outcome.RUNNING), maxlen=0)

    def unread(self) -> list[str]:
        """A loop may have made more."""
        sure = [name for layout in self.expected - self.written for name in layout.group.names]
        seen = {name for layout in self.written for name in layout.group.names}
        return [*sure, *({spec.name for spec in self.trace.taps} - seen - set(sure))]

    def _read_queues(self, reading: Reading, *, running: bool) -> bool:
        for queue in self.queues:
            for call, tick, layout, arrays in _elements(queue, self.id, running=running):
                if call < self.id:
                    reading.lost[_STRAY] += layout.group.names
                elif not isinstance(layout, Marker):
                    self._number(layout, add_write(reading.batches, layout.group, arrays), tick, reading)
                elif not self._read_run(
                    self.buffers[layout.buffer], tick, reading, layout.call, running=running
                ):
                    return False
        return True

    def _read_rest(self, outcome: Outcome, reading: Reading) -> bool:
        """Once it has ended: what its buffers hold that no marker stands for."""
        direct = self.trace.epilogue is not None  # the host called compiled code, so there are no markers
        returned, shares = outcome is Outcome.RETURNED, self.buffers.values()
        if (direct or not returned) and not all(
            share.fill_of(math.inf).fetch(peek=reading.peek) for share in shares
        ):
            return False
        for share in shares:
            if not returned:  # stamps and markers may be out of step, so all that is left is its
                share.reader.next_stamp = share.fill.stamp
                self._take(share, share.fill.stamp, 0, reading)
            elif share.writes is not None:
                self._take(share, share.reader.next_stamp, 0, reading, share.writes)
            elif direct:
                self._read_run(share, 0, reading, running=False)
            share.estimate.learn(share.needs, share.steps, share.fill.batch)
        if outcome is Outcome.FAILED:
            reading.lost[_CUT_SHORT] += self.unread()
        elif returned and not self.expected <= self.written:
            reading.lost[UNACCOUNTED] += self.unread()
        return True

    def _read_run(
        self, share: BufferShare, tick: int, reading: Reading, compiled: int | None = None, *, running: bool
    ) -> bool:
        """Reads the next run of compiled code, and returns whether it could."""
        stamp = share.reader.next_stamp
        fill = share.fill_of(stamp)
        if fill.ended or fill.stamp <= stamp:
            current = fill.fetch(peek=reading.peek)
            if fill.stamp <= stamp and (running or not current):
                return False
        share.reader.next_stamp += 1
        self._take(share, stamp, tick, reading)
        if compiled is not None:
            share.calls[compiled][0].learn(share.needs, 1)
            share.needs = {}
        return True

    def _take(
        self, share: BufferShare, stamp: int, tick: int, reading: Reading, most: int | None = None
    ) -> None:
        for layout, batch in itertools.islice(share.fill.take(stamp, reading.batches, share.needs), most):
            self._number(layout, batch, tick, reading)
        for layout, batch in share.fill.take_misses(reading.batches, share.needs):
            self._number(layout, batch, tick, reading)

    def _number(self, layout: WriteLayout, batch: WriteBatch, tick: int, reading: Reading) -> None:
        self.written.add(layout)
        reading.numbering.number(batch, self.moment, tick, self.reached, reading.notes)


def _elements(queue: QueueReader, call: int, *, running: bool) -> Iterator[Element]:
    """Those up to this call's last. Each leaves the backlog only when the next is asked for."""
    backlog = queue.backlog
    left = queue.size() if running else math.inf  # a running call may never stop adding
    while True:
        while not backlog:
            if left <= 0 or not (freed := queue.pull()):
                return
            left -= freed
        if backlog[0].call > call:
            return
        yield backlog[0]
        backlog.popleft()

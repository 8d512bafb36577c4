"""All that one replica does, in program order: from its queues, its buffers and its eager code."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from capture._record import Array
from capture._sampling import Sampling
from capture._tf import internals
from capture._tf.device.epilogue import Marker
from capture._tf.device.layout import Role, WriteGroup, WriteLayout
from capture._tf.host.batches import ArrayBatch, WriteBatch
from capture._tf.host.events import BufferShare, Call, Event, Handed, Outcome
from capture._tf.host.numbering import Numbering, Tally
from capture._tf.host.queue_reader import Element, QueueReader
from capture._tf.host.segment import Batches, SegmentLost
from capture._tf.host.sizing import Need

#: Tensors that are this large on average are not stacked, since the copy would cost more than their blocks do.
_LARGE_BYTES = 256 << 10

_FULL = (
    'the buffer was full, and a compiled step can\'t empty it. buffer="auto" grows after such a step, up to 1 GiB. '
    'Pass a larger buffer=, or record less with examples= or keep="stats".'
)
_CUT_SHORT = (
    "their step raised an error before they were written. To see the values that led to it, run that step "
    "eagerly, with run_eagerly=True or tf.config.run_functions_eagerly(True)."
)
_STRAY = (
    "they were written outside any call that the session saw, as by a concrete function inside a dataset or inside a "
    "function that was traced between sessions. Make the outer function again, inside the session."
)


@dataclass
class Drained:
    sampling: Sampling
    batches: Batches = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    #: Records that are gone, by cause.
    lost: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    #: The events that are done with.
    finished: list[Event] = field(default_factory=list)


class Stream:
    def __init__(self, wants: Callable[[str], bool]) -> None:
        #: Any thread may append to it.
        self.events: deque[Event] = deque()
        self.numbering = Numbering(wants)
        self._wants = wants

    def ready(self, *, force: bool) -> list[Event]:
        """The events that can be drained now. Without `force` they end before the first call that is running."""
        return list(itertools.takewhile(lambda event: force or not _is_running(event), self.events.copy()))

    def drain(self, events: Sequence[Event], sampling: Sampling, *, force: bool) -> Drained:
        """Fetches and numbers the events. Without `force` it stops at a segment that has not ended."""
        drained = Drained(sampling)
        for event in events:
            running = _is_running(event)
            try:
                ready = self._read(event, drained, force)
            except Exception as error:  # a device or a worker that has failed, for one
                ready = True
                if not running:
                    self._write_off(event, error, drained)
            if not ready:
                break
            if not running:
                drained.finished.append(event)
        for event in drained.finished:
            self.events.remove(event)
        drained.lost[_FULL] = drained.tally.lost
        return drained

    def _read(self, event: Event, drained: Drained, force: bool) -> bool:
        """Returns whether it got to the end of what the event has so far."""
        if isinstance(event, Handed):
            batch = _add(event.group, list(map(internals.as_array, event.tensors)), drained.batches)
            self.numbering.number(batch, event.moment, 0, None, drained.sampling, drained.tally)
            return True
        outcome = event.outcome
        if outcome is Outcome.CANCELLED:
            self._discard(event)
            return True
        if outcome is Outcome.RUNNING:
            event.moment.time = time.time()
        for queue in event.queues:
            if not self._read_queue(event, queue, drained, force, running=outcome is Outcome.RUNNING):
                return False
        if outcome is Outcome.RUNNING:
            return True
        for share in event.buffers.values():
            if outcome is not Outcome.RETURNED:  # the stamps and the markers may be out of step
                if not share.segment.fetch(peek=force):
                    return False
                share.reader.next_stamp = share.segment.stamp
                self._take(event, share, share.segment.stamp, 0, drained)
            elif event.trace.epilogue is not None and not self._read_run(event, share, 0, drained, force):
                return False
            share.estimate.learn(
                {c: Need(-(-n.rows // share.steps), n.largest) for c, n in share.needs.items()}
            )
        if outcome is Outcome.FAILED:
            written = {entry.spec.name for layout in event.written for entry in layout.group.entries}
            drained.lost[_CUT_SHORT].update(self._names(event) - written)
        return True

    def _read_queue(
        self, call: Call, queue: QueueReader, drained: Drained, force: bool, running: bool
    ) -> bool:
        for element in _elements(queue, call.id, running=running):
            layout = element.layout
            if element.call < call.id:
                drained.lost[_STRAY].update(_recorded_names(layout.group))
            elif not isinstance(layout, Marker):
                self._number(
                    call, layout, _add(layout.group, element.arrays, drained.batches), element.tick, drained
                )
            elif not self._read_run(call, call.buffers[layout.buffer], element.tick, drained, force):
                return False
        return True

    def _read_run(self, call: Call, share: BufferShare, tick: int, drained: Drained, force: bool) -> bool:
        """Reads the next run of compiled code, and returns whether it could."""
        segment, stamp, running = share.segment, share.reader.next_stamp, call.outcome is Outcome.RUNNING
        if segment.ended or segment.stamp <= stamp:
            current = segment.fetch(peek=force)
            if segment.stamp <= stamp and (running or not current):
                return False
        share.reader.next_stamp += 1
        self._take(call, share, stamp, tick, drained)
        return True

    def _take(self, call: Call, share: BufferShare, stamp: int, tick: int, drained: Drained) -> None:
        for layout, batch in share.segment.take(stamp, drained.batches, share.needs):
            self._number(call, layout, batch, tick, drained)
        for layout, batch in share.segment.take_misses(drained.batches, share.needs):
            self._number(call, layout, batch, tick, drained)

    def _number(
        self, call: Call, layout: WriteLayout, batch: WriteBatch, tick: int, drained: Drained
    ) -> None:
        call.written.add(layout)
        self.numbering.number(batch, call.moment, tick, call.reached, drained.sampling, drained.tally)

    def _write_off(self, event: Event, error: Exception, drained: Drained) -> None:
        """Counts one record for each tap, since their true number is lost with them."""
        known = isinstance(error, SegmentLost)
        cause = str(error) if known else f"they could not be read back from the device ({error!r})."
        if isinstance(event, Handed):
            drained.lost[cause].update(_recorded_names(event.group))
            return
        drained.lost[cause].update(self._names(event))
        self._discard(event)

    def _discard(self, call: Call) -> None:
        """Lets go of what the call left, so that nothing waits for it or takes it for another's."""
        for queue in call.queues:
            with contextlib.suppress(tf.errors.OpError):
                deque(_elements(queue, call.id, running=False), maxlen=0)
        for share in call.buffers.values():
            with contextlib.suppress(SegmentLost, tf.errors.OpError):
                share.segment.fetch(peek=False)

    def _names(self, call: Call) -> set[str]:
        return {spec.name for spec in call.trace.taps if self._wants(spec.name)}


def _is_running(event: Event) -> bool:
    return isinstance(event, Call) and event.outcome is Outcome.RUNNING


def _elements(queue: QueueReader, call: int, *, running: bool) -> Iterator[Element]:
    """Those up to this call's last. Each leaves the backlog only when the next is asked for."""
    backlog, left = (
        queue.backlog,
        queue.size() if running else math.inf,
    )  # a running call may never stop adding
    while True:
        while not backlog:
            if left <= 0 or not (freed := queue.pull()):
                return
            left -= freed
        if backlog[0].call > call:
            return
        yield backlog[0]
        backlog.popleft()


def _add(group: WriteGroup, arrays: Sequence[Array], batches: Batches) -> WriteBatch:
    size = sum(array.nbytes for array in arrays if any(array.strides))
    key = (group, *(array.shape for array in arrays)) if size <= _LARGE_BYTES * len(arrays) else object()
    batch: Any = batches.get(key) or batches.setdefault(key, ArrayBatch(group))
    batch.rows.append(arrays)
    return batch  # type: ignore[no-any-return]


def _recorded_names(group: WriteGroup) -> Iterable[str]:
    return (entry.spec.name for entry in group.entries if entry.role in (Role.VALUE, Role.GRADIENT))

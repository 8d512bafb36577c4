"""What the training thread tells the drain. It adds these and goes on."""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from capture._core.record import Array
from capture._core.sampling import Sampling
from capture._runtime.numbering import Numbering, WriteNotes, WriteTime
from capture._runtime.writes import ArrayBatch, EntryType, WriteBatch, WriteGroup, WriteLayout
from capture._tf import internals
from capture._tf.buffer import DeviceBuffer
from capture._tf.buffer_ops import Marker
from capture._tf.buffer_reader import Batches, BufferReader, Generation, GenerationLost, unreadable
from capture._tf.internals import Tensor
from capture._tf.queue import Element, QueueReader
from capture._tf.sizing import Estimate, Needs
from capture._tf.trace import Trace


class Outcome(enum.Enum):
    RUNNING = enum.auto()
    RETURNED = enum.auto()
    ENDED_EARLY = enum.auto()  # as when the data runs out; or it was a v1 run, which skips unused work
    FAILED = enum.auto()  # so the taps that it didn't write are lost
    CANCELLED = enum.auto()  # what it wrote doesn't count


@dataclass(eq=False, slots=True)
class EagerWrite:
    """Eager tensors."""

    moment: WriteTime
    group: WriteGroup
    tensors: Sequence[Tensor]
    nbytes: int
    outcome: Outcome = Outcome.RETURNED
    unreadable: str | None = None  # why, if it is


@dataclass(eq=False, slots=True)
class BufferShare:
    """One call's part in a generation."""

    reader: BufferReader
    generation: Generation
    estimate: Estimate
    steps: int  # that it records
    writes: int | None  # if they are known beforehand; else they end where the stamp changes
    #: Of each `CompiledCall`, by its number.
    calls: Mapping[int, tuple[Estimate, int]]
    latest: Estimate | None  # of the run that has begun last
    needs: Needs = field(default_factory=dict)
    #: The generations that follow `generation`, where the buffer was handed over in the middle of the call.
    later: deque[Generation] = field(default_factory=deque)

    def generation_of(self, stamp: float) -> Generation:
        """Moves on to the generation that has this run. Those before it have ended, and are fetched."""
        while self.later and self.generation.fetch(peek=None) and self.generation.stamp <= stamp:
            self.generation = self.later.popleft()
        return self.generation


@dataclass(eq=False, slots=True)
class Call:
    """One replica's part in a call of a graph that records something. It is added before the call begins."""

    moment: WriteTime
    id: int
    trace: Trace  # keeps the layouts of its writes alive
    queues: list[QueueReader]
    buffers: dict[DeviceBuffer, BufferShare]  # by the buffer that the trace names
    #: Outside steps, how often each tap had been reached before, if that was known beforehand.
    reached: dict[str, int] | None
    #: The writes that it is sure to make.
    expected: frozenset[WriteLayout]
    outcome: Outcome = Outcome.RUNNING
    written: set[WriteLayout] = field(default_factory=set)
    unreadable: str | None = None
    drained: bool = False


Event = EagerWrite | Call

UNACCOUNTED = "they went missing on their way to the store. That is a fault in capture: please report it."
FULL = (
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
class DrainResult:
    sampling: Sampling
    peek: object | None  # if generations that have not ended may be read, what stands for this drain
    batches: Batches = field(default_factory=dict)
    notes: WriteNotes = field(default_factory=WriteNotes)
    #: Records that are gone, by cause.
    lost: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    #: The events that are done with.
    finished: list[Event] = field(default_factory=list)


class Stream:
    def __init__(self, wants: Callable[[str], bool], earlier: Mapping[str, int]) -> None:
        #: Any thread may append to it.
        self.events: deque[Event] = deque()
        self.numbering = Numbering(wants, earlier)
        self._wants = wants

    def ready(self, *, force: bool) -> list[tuple[Event, Outcome]]:
        """The events that can be drained now. Without `force` they end before the first call that is running.

        Each comes with its present outcome: only of a call that has ended by now will a fetch have everything.
        """
        pairs = ((event, event.outcome) for event in self.events.copy())
        return list(itertools.takewhile(lambda pair: force or pair[1] is not Outcome.RUNNING, pairs))

    def drain(self, events: Sequence[tuple[Event, Outcome]], drained: DrainResult) -> None:
        """Fetches and numbers the events. Unless it may peek, it stops at a generation that has not ended."""
        for event, outcome in events:
            try:
                if isinstance(event, EagerWrite):
                    batch = _add(event.group, list(map(internals.as_array, event.tensors)), drained.batches)
                    self.numbering.number(batch, event.moment, 0, None, drained.sampling, drained.notes)
                elif event.unreadable or outcome is Outcome.CANCELLED:
                    _discard(event, outcome)
                elif not self._read(event, outcome, drained):
                    break
            except Exception as error:  # a device or a worker that has failed, for one
                event.unreadable = str(error) if isinstance(error, GenerationLost) else unreadable(error)
                drained.batches = {key: batch for key, batch in drained.batches.items() if batch.is_numbered}
                if isinstance(event, Call):
                    _discard(event, outcome)
            if outcome is not Outcome.RUNNING:
                self.events.remove(event)
                drained.finished.append(event)
                if event.unreadable and outcome is not Outcome.CANCELLED:
                    drained.lost[event.unreadable].update(self.unwritten(event))

    def unwritten(self, event: Event) -> Iterator[str]:
        """A name for each record of the event that is known not to have been read. A loop may have made more."""
        if isinstance(event, EagerWrite):
            names = list(_recorded_names(event.group))
        else:
            sure = [
                name for layout in event.expected - event.written for name in _recorded_names(layout.group)
            ]
            seen = {name for layout in event.written for name in _recorded_names(layout.group)}
            names = [*sure, *({spec.name for spec in event.trace.taps} - seen - set(sure))]
        return filter(self._wants, names)

    def _read(self, call: Call, outcome: Outcome, drained: DrainResult) -> bool:
        """Returns whether it got to the end of what the call has written so far."""
        running = outcome is Outcome.RUNNING
        if running:
            call.moment.time = time.time()
        for queue in call.queues:
            for element in _elements(queue, call.id, running=running):
                layout, tick = element.layout, element.tick
                if element.call < call.id:
                    drained.lost[_STRAY].update(_recorded_names(layout.group))
                elif not isinstance(layout, Marker):
                    self._number(
                        call, layout, _add(layout.group, element.arrays, drained.batches), tick, drained
                    )
                elif not self._read_run(
                    call, call.buffers[layout.buffer], tick, drained, layout.call, running=running
                ):
                    return False
        if running:
            return True

        direct = call.trace.epilogue is not None  # the host called compiled code, so there are no markers
        shares = call.buffers.values()
        if (direct or outcome is not Outcome.RETURNED) and not all(
            s.generation_of(math.inf).fetch(peek=drained.peek) for s in shares
        ):
            return False
        for share in shares:
            if (
                outcome is not Outcome.RETURNED
            ):  # stamps and markers may be out of step, so all that is left is its
                share.reader.next_stamp = share.generation.stamp
                self._take(call, share, share.generation.stamp, 0, drained)
            elif share.writes is not None:
                self._take(call, share, share.reader.next_stamp, 0, drained, share.writes)
            elif direct:
                self._read_run(call, share, 0, drained, running=False)
            share.estimate.learn(share.needs, share.steps)
        if outcome is Outcome.FAILED:
            drained.lost[_CUT_SHORT].update(self.unwritten(call))
        elif outcome is Outcome.RETURNED and not call.expected <= call.written:
            drained.lost[UNACCOUNTED].update(self.unwritten(call))
        return True

    def _read_run(
        self,
        call: Call,
        share: BufferShare,
        tick: int,
        drained: DrainResult,
        compiled: int | None = None,
        *,
        running: bool,
    ) -> bool:
        """Reads the next run of compiled code, and returns whether it could."""
        stamp = share.reader.next_stamp
        generation = share.generation_of(stamp)
        if generation.ended or generation.stamp <= stamp:
            current = generation.fetch(peek=drained.peek)
            if generation.stamp <= stamp and (running or not current):
                return False
        share.reader.next_stamp += 1
        self._take(call, share, stamp, tick, drained)
        if compiled is not None:
            share.calls[compiled][0].learn(share.needs, 1)
            share.needs = {}
        return True

    def _take(
        self,
        call: Call,
        share: BufferShare,
        stamp: int,
        tick: int,
        drained: DrainResult,
        most: int | None = None,
    ) -> None:
        for layout, batch in itertools.islice(
            share.generation.take(stamp, drained.batches, share.needs), most
        ):
            self._number(call, layout, batch, tick, drained)
        for layout, batch in share.generation.take_misses(drained.batches, share.needs):
            self._number(call, layout, batch, tick, drained)

    def _number(
        self, call: Call, layout: WriteLayout, batch: WriteBatch, tick: int, drained: DrainResult
    ) -> None:
        call.written.add(layout)
        self.numbering.number(batch, call.moment, tick, call.reached, drained.sampling, drained.notes)


def _discard(call: Call, outcome: Outcome) -> None:
    """Empties the call's queues, so that it doesn't wait for room and no other call is given its elements."""
    for queue in call.queues:
        with contextlib.suppress(RuntimeError, tf.errors.OpError):
            deque(_elements(queue, call.id, running=outcome is Outcome.RUNNING), maxlen=0)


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


def _add(group: WriteGroup, arrays: Sequence[Array], batches: Batches) -> WriteBatch:
    key = (group, *[array.shape for array in arrays])
    batch: Any = batches.get(key) or batches.setdefault(key, ArrayBatch(group))
    batch.rows.append(arrays)
    return batch  # type: ignore[no-any-return]


def _recorded_names(group: WriteGroup) -> Iterable[str]:
    return (entry.spec.name for entry in group.entries if entry.role in (EntryType.VALUE, EntryType.GRADIENT))

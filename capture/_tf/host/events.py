"""What the training thread tells the drain. It adds these and goes on."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from capture._runtime.steps import StepSpan
from capture._tf.device.buffer import DeviceBuffer
from capture._tf.device.layout import WriteGroup, WriteLayout
from capture._tf.device.trace import Trace
from capture._tf.host.buffer_reader import BufferReader
from capture._tf.host.queue_reader import QueueReader
from capture._tf.host.segment import Segment
from capture._tf.host.sizing import Estimate, Needs
from capture._tf.internals import Tensor


@dataclass(slots=True)
class WriteTime:
    """When something was written."""

    steps: StepSpan | None
    offset: int  # how many of `steps` had finished before it
    train_step: int
    time: float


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
    """One call's part in a segment."""

    reader: BufferReader
    segment: Segment
    estimate: Estimate
    steps: int  # that it records
    writes: int | None  # if they are known beforehand; else they end where the stamp changes
    #: Of each `CompiledCall`, by its number.
    calls: Mapping[int, tuple[Estimate, int]]
    latest: Estimate | None  # of the run that has begun last
    needs: Needs = field(default_factory=dict)
    #: The segments that follow `segment`, where the buffer was handed over in the middle of the call.
    later: deque[Segment] = field(default_factory=deque)

    def segment_of(self, stamp: float) -> Segment:
        """Moves on to the segment that has this run. Those before it have ended, and are fetched."""
        while self.later and self.segment.fetch(peek=None) and self.segment.stamp <= stamp:
            self.segment = self.later.popleft()
        return self.segment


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

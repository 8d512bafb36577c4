"""Makes room in a buffer before compiled code writes to it. XLA can't empty or grow one as it runs.

Where the host calls the compiled code, or knows what a graph's calls of it will write, it reserves room for the whole
call. Otherwise the graph asks before each run: see `device/prologue.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from capture._tf.device.buffer import DeviceBuffer
from capture._tf.device.loop_lengths import LoopLengths, loop_lengths
from capture._tf.device.trace import CompiledCall, Trace
from capture._tf.host.buffer_reader import BufferReader
from capture._tf.host.drain import Drain
from capture._tf.host.dry_run import dry_run
from capture._tf.host.events import BufferShare, Call
from capture._tf.host.sizing import Estimate, Needs, nbytes, total
from capture._tf.internals import ConcreteFunction, Tensor

#: A call of several steps that would write more asks before each, so that the buffer stays the size of one step.
_MOST_RESERVED_BYTES = 64 << 20
_MOST_KEYS = 1024


@dataclass(eq=False)
class TraceNeeds:
    """What a session knows of one trace's use of one buffer. It holds nothing that keeps the trace alive."""

    own: Estimate  # of the writes that no prologue precedes
    #: By its number, each `CompiledCall`'s estimate and how often a step makes it, which is 0 if only a run can tell.
    calls: dict[int, tuple[Estimate, int]]
    #: Those of the prologues that the estimates cover.
    keys: tuple[int, ...] = ()
    #: The readers whose arrays have been sized for it.
    sized: set[BufferReader] = field(default_factory=set)
    _total: tuple[list[Needs], Needs] = field(default_factory=lambda: ([], {}))

    @classmethod
    def of(cls, trace: Trace, buffer: DeviceBuffer, function: ConcreteFunction | None) -> TraceNeeds:
        """`function` is the trace's own, if the host calls it and can have it run dry."""
        demands = trace.buffers[buffer].demands
        lengths = LoopLengths() if function is None else loop_lengths(function, demands)
        calls = {}
        for (call, loops), times in trace.calls.items():
            if call.buffer is buffer:
                estimate = Estimate(call.demands, loop_lengths(call.function, call.demands))
                calls[call.number] = estimate, 0 if loops > trace.ticks or estimate.depends_on_data else times
        # The loop over steps is not part of a step.
        return cls(Estimate(demands, lengths, outer_loops=trace.ticks), calls)

    def reservation(self, own: Needs, steps: int) -> tuple[Needs, tuple[int, ...]]:
        """What to reserve for each of a call's recorded steps, and the keys of the prologues that this covers."""
        if not self.calls or not all(times for _, times in self.calls.values()):
            return own, ()
        parts = [own, *(estimate.needs for estimate, times in self.calls.values() for _ in range(times))]
        if parts != self._total[0]:
            self._total = parts, total(parts)
        needs = self._total[1]
        return (own, ()) if steps > 1 and nbytes(needs) * steps > _MOST_RESERVED_BYTES else (needs, self.keys)


@dataclass(eq=False)
class Reservations:
    _drain: Drain
    #: The running calls whose graphs may ask for room, by id, each with what is known of its buffers.
    running: dict[int, tuple[Call, dict[DeviceBuffer, TraceNeeds], int]] = field(default_factory=dict)

    def make_room(self, reader: BufferReader, needs: Needs, steps: int, layouts: int) -> None:
        if not reader.fits(needs, steps, layouts):
            self.hand_over(reader)
            reader.start_over(needs, steps, layouts)

    def before_run(self, number: int, running: Tensor, key: Tensor, tensors: Sequence[Tensor]) -> None:
        """A prologue's request, in the middle of its call. `tensors` are those of the `CompiledCall` that it lacks."""
        if (found := self.running.get(int(running.numpy()[0]))) is None:
            return  # the session doesn't see that call, and counts its records as lost
        call, by_buffer, layouts = found
        compiled: CompiledCall = next(one for one, _ in call.trace.calls if one.number == number)
        known, share = by_buffer[compiled.buffer], call.buffers[compiled.buffer]
        self.after_run(share)
        rest = iter(tensors)
        given = [next(rest) if tensor is None else tensor for tensor in compiled.tensors]
        estimate, reader = known.calls[number][0], share.reader
        needs = estimate.cover(given, functools.partial(dry_run, compiled.function, given, compiled.buffer))
        if (word := int(key.numpy()[0])) not in known.keys:
            known.keys = (*known.keys[1 - _MOST_KEYS :], word)
        if not reader.fits(needs, 1, layouts):
            self._drain.wait(lambda seconds: reader.room.acquire(timeout=seconds))
            self._drain.fetch_soon(reader.hand_over(), urgently=True)
            reader.start_over(needs, 1, layouts)
            share.later.append(reader.segment)
        reader.count(needs, 1)
        for queue in call.queues:  # this run may have taken the room that was reserved for the call's others
            queue.set_reserved(())
        share.latest = estimate
        share.estimate.trusted &= estimate.trusted
        estimate.trusted = True

    def after_run(self, share: BufferShare) -> None:
        """Reads how much a run has written whose loops depend on the data, so that only that run can be cut short.

        That waits for the device, as XLA has just done at each turn of such a loop.
        """
        estimate, share.latest = share.latest, None
        if estimate is not None and estimate.depends_on_data and not share.reader.resource.invalidated:
            with tf.device(share.reader.resource.device):
                estimate.learn(share.reader.recount(), 1)

    def hand_over(self, reader: BufferReader) -> None:
        if reader.written:
            self._drain.wait(lambda seconds: reader.room.acquire(timeout=seconds))
            self._drain.fetch_soon(reader.hand_over())

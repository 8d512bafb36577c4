"""What the host does around each call of a graph that has taps: sets the gates before, and tells the drain.

Nothing here waits for the device. Every step pays for it, with caches that the step has just emptied, so it makes
few calls of Python.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from capture._core.options import Options
from capture._core.record import Array
from capture._core.sampling import SamplingRule, Schedule
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.expected import ExpectedTaps, Progress
from capture._runtime.sampler import Sampler
from capture._runtime.steps import StepClock, StepSpan
from capture._tf import internals
from capture._tf.device.buffer import DeviceBuffer
from capture._tf.device.host_queue import HostQueue
from capture._tf.device.layout import WriteGroup, WriteLayout
from capture._tf.device.trace import Trace
from capture._tf.frames import FrameClassifier, TraceContext
from capture._tf.host.buffer_reader import BufferReader
from capture._tf.host.drain import Drain
from capture._tf.host.dry_run import dry_run
from capture._tf.host.events import BufferShare, Call, EagerWrite, Outcome, WriteTime
from capture._tf.host.gates import GatePlans, Gates, shut
from capture._tf.host.reservations import Reservations, TraceNeeds
from capture._tf.host.stream import Stream
from capture._tf.internals import ConcreteFunction, Tensor

_FREED = "a compiled function failed, and XLA may have freed the buffer."
_OTHER_OPTIONS = (
    "their v1 graph was built in a session with another `keep`, `values_every`, `histogram` or `examples`, and gives "
    "them in that form. Build the graph again in this session."
)

_NO_LOCK = contextlib.nullcontext()
_call_ids = itertools.count(1)


class CallSite(enum.Enum):
    """Where a call runs."""

    LOCAL = enum.auto()
    REMOTE = enum.auto()  # on a worker that a coordinator chose
    V1_SESSION = enum.auto()


class Arguments(NamedTuple):
    """What the host calls, and with what. A v1 Session has none of it."""

    function: ConcreteFunction | None = None
    inputs: Sequence[Tensor] = ()
    captures: Sequence[Tensor] = ()


@dataclass
class _Replica:
    """What one replica does in a trace."""

    number: int
    rules: set[SamplingRule] = field(default_factory=set)
    queues: list[HostQueue] = field(default_factory=list)
    buffers: list[DeviceBuffer] = field(default_factory=list)
    _expected: dict[object, frozenset[WriteLayout]] = field(default_factory=dict)

    def expected(self, trace: Trace, plans: GatePlans) -> frozenset[WriteLayout]:
        """The writes that a call with these plans is sure to make. Any of several steps may be its last."""
        key = () if trace.ticks else tuple(plans.values())
        if key not in self._expected:
            self._expected[key] = frozenset(
                layout
                for replica, rule, layout in trace.sure
                if key and replica == self.number and plans[rule][0]
            )
        return self._expected[key]


@dataclass
class _Seen:
    """What this session has learnt of one trace."""

    replicas: list[_Replica]
    needs: dict[DeviceBuffer, TraceNeeds]
    runs_dry: bool  # it is compiled, and the host calls it
    names: set[str]  # of all that it reaches
    layouts: int  # above the largest id
    missed: dict[str, str]
    size: tuple[int, int]  # its layouts and missed taps, which grow with a v1 graph
    is_async: bool


@dataclass(eq=False)
class Cycle:
    _options: Options
    _worker: int
    _sampler: Sampler
    _clock: StepClock
    _frames: FrameClassifier
    _gates: Gates
    _drain: Drain
    _reservations: Reservations
    _expected: ExpectedTaps
    _diagnostics: Diagnostics
    _seen: weakref.WeakKeyDictionary[Trace, _Seen] = field(default_factory=weakref.WeakKeyDictionary)
    _v1_runs: int = 0

    def run(
        self,
        trace: Trace,
        readers: Mapping[Any, Any],
        arguments: Arguments,
        run: Callable[[], Any],
        place: CallSite,
    ) -> Any:
        """`readers` has the one that the call may use for each queue and buffer of the trace."""
        seen = self._seen.get(trace) or self._first_sight(
            trace, arguments.function if place is CallSite.LOCAL else None
        )
        steps = self._clock.current()
        if steps is not None:
            steps.began = True
        if seen.missed and self._is_real(trace):
            self._count_missed(seen, steps)
        calls: list[Call] = []
        outcome = Outcome.ENDED_EARLY
        try:
            with self._gates.lock if steps is None else _NO_LOCK:
                for replica in seen.replicas:
                    if call := self._prepare(trace, seen, replica, readers, steps, arguments, place):
                        calls.append(call)
            result = run()
            if calls and (seen.is_async or place is CallSite.REMOTE):
                internals.wait_for_calls()
            outcome = Outcome.ENDED_EARLY if place is CallSite.V1_SESSION else Outcome.RETURNED
            return result
        except tf.errors.OpError as error:
            outcome = self._after_error(error, trace, readers, place)
            raise
        finally:
            try:
                if calls:
                    self._finish(trace, calls, outcome, steps, place)
            finally:
                ticks = trace.ticks or (trace.epilogue and trace.epilogue.ticks)
                if ticks and outcome is not Outcome.CANCELLED:
                    self._count_steps(trace, readers, None if place is CallSite.REMOTE else steps, outcome)

    def add_eager(
        self, steps: StepSpan | None, replica: int, group: WriteGroup, tensors: Sequence[Tensor]
    ) -> None:
        """In place of a call, for tensors that are on hand."""
        stream = self._drain.stream(self._worker, replica)
        if steps is None:
            self._gates.leave_to_drain(stream, (entry.spec.name for entry in group.entries))
        else:
            steps.began = True
        offset = 0 if steps is None else steps.finished.get(replica, 0)
        moment = WriteTime(steps, offset, self._clock.train_step, time.time())
        nbytes = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tensors)
        self._drain.add_eager(stream, EagerWrite(moment, group, tensors, nbytes))
        if group.callback_group is not None or (self._drain.prompt and steps is None):
            self._drain.run()

    @contextlib.contextmanager
    def in_v1_run(self, trace: Trace) -> Iterator[None]:
        with self._drain.lock:
            seen = self._seen.get(trace)
            if seen is not None and seen.size != (len(trace.layouts), len(trace.missed)):
                del self._seen[trace]
            self._v1_runs += 1
        try:
            yield
        finally:
            with self._drain.lock:
                self._v1_runs -= 1

    def _is_real(self, trace: Trace) -> bool:
        return not trace.muted and self._frames.current() is not TraceContext.IDLE

    def _first_sight(self, trace: Trace, function: ConcreteFunction | None) -> _Seen:
        compiled = function if trace.epilogue is not None else None
        replicas: dict[int, _Replica] = {}
        for queue, rules in trace.queues.items():
            replica = replicas.setdefault(queue.replica, _Replica(queue.replica))
            replica.queues.append(queue)
            replica.rules |= rules
        for buffer, usage in trace.buffers.items():
            replica = replicas.setdefault(buffer.replica, _Replica(buffer.replica))
            replica.buffers.append(buffer)
            replica.rules |= usage.rules
        seen = self._seen[trace] = _Seen(
            list(replicas.values()),
            {buffer: TraceNeeds.of(trace, buffer, compiled) for buffer in trace.buffers},
            compiled is not None,
            {entry.spec.name for layout in trace.layouts for entry in layout.group.entries},
            1 + max((layout.id for layout in trace.layouts), default=0),
            {name: cause for name, cause in trace.missed.items() if self._sampler.wants(name)},
            (len(trace.layouts), len(trace.missed)),
            internals.is_async(),
        )
        in_v1 = any(queue.graph is not None for queue in trace.queues)
        for name in trace.missed:
            self._expected.advance(name, Progress.TRACED)
        for replica in replicas.values():
            self._sampler.rules |= replica.rules
        for spec in trace.taps:
            self._expected.advance(spec.name, Progress.IN_V1_GRAPH if in_v1 else Progress.RAN)
        if in_v1:  # whose graph can't be traced again
            wanted = {spec: spec.form(self._options) for spec in trace.taps if self._sampler.wants(spec.name)}
            seen.missed |= dict.fromkeys(trace.lacks(wanted), _OTHER_OPTIONS)
        return seen

    def _count_missed(self, seen: _Seen, steps: StepSpan | None) -> None:
        rule, due = SamplingRule(Schedule.DUE, None), 1
        if steps is not None:
            due = sum(self._sampler.is_open(rule, steps.mode, steps.first + n) for n in range(steps.planned))
        for cause in set(seen.missed.values()) if due else ():
            self._drain.lose({name: due for name, its in seen.missed.items() if its == cause}, cause)

    def _prepare(
        self,
        trace: Trace,
        seen: _Seen,
        replica: _Replica,
        readers: Mapping[Any, Any],
        steps: StepSpan | None,
        arguments: Arguments,
        place: CallSite,
    ) -> Call | None:
        """Readies one replica's queues and buffers. Returns its part in the call, if it will record anything."""
        offset, reached = 0, None
        if steps is not None:
            offset = steps.finished.get(replica.number, 0)
            plans = self._gates.in_steps(replica.rules, steps, offset, steps.planned if trace.ticks else 1)
            due = any(map(any, plans.values()))
            if due and not self._is_real(trace):
                plans, due = shut(replica.rules), False
        elif self._is_real(trace):
            reaches = trace.reaches.get(replica.number)
            plans, reached = self._gates.outside_steps(
                replica.rules, self._stream(replica, readers), reaches, seen.names
            )
            due = any(map(any, plans.values()))
        else:
            plans, due = shut(replica.rules), False

        # The runs of a v1 Session share its queue, so their elements can't be told apart.
        call_id = next(_call_ids) if due and place is not CallSite.V1_SESSION else 0
        queues, shares = [], {}
        for queue in replica.queues:
            reader = readers[queue]
            reader.set_gates(plans)
            if call_id:
                reader.start_call(call_id)
            queues.append(reader)
        reserved: tuple[int, ...] = ()
        for buffer in replica.buffers:
            reader = readers[buffer]
            reader.set_gates(plans)
            # The program for steps that record nothing is compiled for the arrays' shapes too, so they are set at once.
            if due or reader not in seen.needs[buffer].sized:
                share, keys = self._prepare_buffer(trace, buffer, reader, plans, seen, arguments, place)
                if share is not None:
                    shares[buffer], reserved = share, reserved + keys
        if not due:
            return None
        moment = WriteTime(steps, offset, self._clock.train_step, 0.0)
        call = Call(moment, call_id, trace, queues, shares, reached, replica.expected(trace, plans))
        if trace.calls:
            for reader in queues:
                reader.set_reserved(reserved)
            self._reservations.running[call_id] = call, seen.needs, seen.layouts
        self._stream(replica, readers).events.append(call)
        return call

    def _stream(self, replica: _Replica, readers: Mapping[Any, Any]) -> Stream:
        return self._drain.stream(readers[(replica.queues or replica.buffers)[0]].worker, replica.number)

    def _prepare_buffer(
        self,
        trace: Trace,
        buffer: DeviceBuffer,
        reader: BufferReader,
        plans: GatePlans,
        seen: _Seen,
        arguments: Arguments,
        place: CallSite,
    ) -> tuple[BufferShare | None, tuple[int, ...]]:
        """The call's share of the buffer, if it writes to it; and the keys of the prologues that this has room for."""
        usage, known, (function, tensors, captures) = trace.buffers[buffer], seen.needs[buffer], arguments
        recorded = sum(map(any, zip(*map(plans.get, usage.rules), strict=True)))
        room, measure = recorded or 1, _no_dry_run
        if seen.runs_dry and not known.own.exact:
            tensors = [*tensors, *captures]
            measure = functools.partial(dry_run, function, tensors, buffer)
        needs, keys = known.reservation(known.own.cover(tensors, measure), room)
        known.sized.add(reader)
        if place is not CallSite.V1_SESSION:
            self._reservations.make_room(reader, needs, room, seen.layouts)
        elif not reader.fits(needs, room, seen.layouts):
            with self._drain.lock:  # all that earlier runs wrote has been drained
                if self._v1_runs == 1 or not reader.written:  # or another thread's run may be writing
                    reader.start_over(needs, room, seen.layouts)
        if not recorded:
            return None, ()
        reader.count(needs, recorded)
        writes = None
        if trace.epilogue is not None and usage.writes is not None:
            writes = sum([count for rule, count in usage.writes.items() if plans[rule][0]])
        return BufferShare(reader, reader.segment, known.own, recorded, writes, known.calls, known.own), keys

    def _after_error(
        self, error: tf.errors.OpError, trace: Trace, readers: Mapping[Any, Any], place: CallSite
    ) -> Outcome:
        if place is CallSite.REMOTE:  # the coordinator runs it again, or ends the job
            return Outcome.CANCELLED
        if trace.buffers and internals.may_have_freed_variables(error):
            for buffer in trace.buffers:
                readers[buffer].resource.invalidate()
                readers[buffer].segment.lose(_FREED)
            return Outcome.CANCELLED if trace.epilogue else Outcome.FAILED
        failed = place is CallSite.LOCAL and not isinstance(error, tf.errors.OutOfRangeError)
        return Outcome.FAILED if failed else Outcome.ENDED_EARLY

    def _finish(
        self, trace: Trace, calls: list[Call], outcome: Outcome, steps: StepSpan | None, place: CallSite
    ) -> None:
        drain = self._drain
        # Remote workers and v1 Sessions can vanish, so nothing is left on them.
        at_once = trace.callbacks or place is not CallSite.LOCAL or (drain.prompt and steps is None)
        shares: list[BufferShare] = []
        try:
            for call in calls:
                shares += call.buffers.values()
                self._reservations.running.pop(call.id, None)
            for share in shares if outcome is Outcome.RETURNED and trace.epilogue is not None else ():
                if share.writes is None:
                    share.reader.advance_stamp()
        finally:
            now = time.time()
            for call in calls:
                call.moment.time, call.outcome = now, outcome
        if outcome is Outcome.CANCELLED:
            return
        unmeasured, due = False, at_once or drain.each_step or outcome is not Outcome.RETURNED
        for share in shares:
            self._reservations.after_run(share)
            unmeasured |= not share.estimate.trusted
            due = due or unmeasured or share.reader.is_due()
            share.estimate.trusted = True
        for share in shares if due and place is not CallSite.V1_SESSION else ():
            if not share.reader.resource.invalidated:
                self._reservations.hand_over(share.reader)
        if at_once:
            drain.run(force=place is not CallSite.REMOTE)
        elif unmeasured:
            # It has just been compiled, which took far longer. If the guess was too low, only this call loses records.
            drain.wait_for(calls)

    def _count_steps(
        self, trace: Trace, readers: Mapping[Any, Any], steps: StepSpan | None, outcome: Outcome
    ) -> None:
        """Tells `steps` how many of them the call finished. That count is in the host's memory."""
        if trace.ticks:
            for buffer in trace.buffers:
                readers[buffer].forget_gates()
            for queue in trace.queues:
                if (ticks := readers[queue].take_ticks()) and steps is not None:
                    steps.finish(queue.replica, ticks)
        elif trace.epilogue is not None and steps is not None and outcome is Outcome.RETURNED:
            for target in trace.epilogue.ticks:
                for queue in target.queues:
                    steps.finish(queue.replica, 1)


def _no_dry_run() -> Array | None:
    return None

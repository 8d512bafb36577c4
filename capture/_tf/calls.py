"""What the host does around each call of a graph that has taps.

Before the call it borrows the graph's queues and buffers, sets their gates and makes room. It tells the drain of the
call, and `readback` does the rest in the drain's thread. Nothing here waits for the device. Every step pays for this
module, with caches that the step has just emptied, so it makes few calls of Python.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from capture._core.record import Array
from capture._core.sampling import SamplingRule, Schedule
from capture._runtime import Runtime
from capture._runtime.drain import Drain, Outcome, Stream
from capture._runtime.expected import Progress
from capture._runtime.numbering import WriteTime
from capture._runtime.sampler import GatePlans, shut
from capture._runtime.steps import StepSpan
from capture._runtime.writes import WriteGroup, WriteLayout
from capture._tf import internals, pending
from capture._tf.buffer import DeviceBuffer, ReplicatedBuffer
from capture._tf.buffer_reader import BufferReader
from capture._tf.frames import FrameClassifier, TraceContext
from capture._tf.internals import ConcreteFunction, Tensor
from capture._tf.queue import HostQueue, QueueReader
from capture._tf.readback import BufferShare, Call
from capture._tf.retracing import Retraces
from capture._tf.sizing import (
    Estimate,
    Needs,
    SizeArguments,
    alike,
    bytes_of,
    communicates,
    dry_run,
    largest_needs,
    size_arguments,
    total_needs,
)
from capture._tf.trace import CompiledCall, Trace, trace_of
from capture._tf.variables import V1Session

Resource = HostQueue | DeviceBuffer
Reader = QueueReader | BufferReader
#: The index and the device of the worker that a coordinator has chosen for a call.
Remote = tuple[int, str]


#: A call of several steps that would write more asks before each, so that the buffer stays the size of one step.
_MOST_RESERVED_BYTES = 64 << 20
_MOST_KEYS = 1024
_FREED = "a compiled function failed, and XLA may have freed the buffer."
_OTHER_OPTIONS = (
    "their v1 graph was built in a session with another `keep`, `values_every`, `histogram` or `examples`, and gives "
    "them in that form. Build the graph again in this session."
)

_NO_LOCK = contextlib.nullcontext()
_call_ids = itertools.count(1)


class Leases:
    """Lends queues and buffers to calls, so that calls which overlap never share one."""

    def __init__(self, worker: int, buffer_size: int | None) -> None:
        self._worker, self._buffer_size = worker, buffer_size
        self._pools: dict[tuple[Resource, Any], list[Reader]] = {}
        self._lock = threading.Lock()

    def borrow(self, resource: Resource, remote: Remote | None) -> Reader:
        """A reader that nobody else is using, with `busy` held: that of the resource, or else of a duplicate."""
        pool = self._pools.get((resource, remote)) or self._pools.setdefault((resource, remote), [])
        for reader in pool:
            if not reader.resource.invalidated and reader.busy.acquire(blocking=False):
                return reader
        with self._lock:
            if remote is not None:
                reader = self._reader(resource.duplicate(remote[1]), remote[0], None)
            else:
                own = resource.duplicate(resource.device) if pool or resource.invalidated else resource
                reader = self._reader(own, self._worker, None)
            reader.busy.acquire()
            pool.append(reader)
            return reader

    def in_v1_session(self, resource: Resource, session: V1Session) -> Reader:
        """The one reader that a resource has in a v1 Session, whose runs share it."""
        with self._lock:
            pool = self._pools.setdefault((resource, session), [])
            if not pool:
                pool.append(self._reader(resource, self._worker, session))
            return pool[0]

    def forget(self, resource: Resource, remote: Remote) -> None:
        """Gives up on what a worker held, which is gone if the worker was restarted."""
        self._pools.pop((resource, remote), None)

    def release(self) -> None:
        for reader in (reader for pool in self._pools.values() for reader in pool):
            # A v1 Session may be closed by now, and a remote worker gone.
            with contextlib.suppress(RuntimeError, tf.errors.OpError):
                reader.release()
        self._pools.clear()

    def _reader(self, resource: Resource, worker: int, session: V1Session | None) -> Reader:
        if isinstance(resource, HostQueue):
            return QueueReader(resource, worker, session)
        return BufferReader(resource, worker, session, self._buffer_size)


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
        arguments = SizeArguments() if function is None else size_arguments(function, demands)
        calls = {}
        for (call, loops), times in trace.calls.items():
            if call.buffer is buffer:
                estimate = Estimate(call.demands, size_arguments(call.function, call.demands))
                calls[call.number] = estimate, 0 if loops > trace.ticks or estimate.depends_on_data else times
        # The loop over steps is not part of a step.
        return cls(Estimate(demands, arguments, outer_loops=trace.ticks), calls)

    def reservation(self, own: Needs, steps: int) -> tuple[Needs, tuple[int, ...]]:
        """What to reserve for each of a call's recorded steps, and the keys of the prologues that this covers."""
        if not self.calls or not all(times for _, times in self.calls.values()):
            return own, ()
        parts = [own, *(estimate.needs for estimate, times in self.calls.values() for _ in range(times))]
        if parts != self._total[0]:
            self._total = parts, total_needs(parts)
        needs = self._total[1]
        return (
            (own, ()) if steps > 1 and bytes_of(needs) * steps > _MOST_RESERVED_BYTES else (needs, self.keys)
        )


@dataclass(eq=False)
class Reservations:
    """Makes room in a buffer before compiled code writes to it. XLA can't empty or grow one as it runs.

    Where the host calls the compiled code, or knows what a graph's calls of it will write, it reserves room for the
    whole call. Otherwise the graph asks before each run, in the prologue that `buffer_ops` traces.
    """

    _drain: Drain
    #: The running calls whose graphs may ask for room, by id, each with what is known of its trace.
    running: dict[int, tuple[Call, _Seen]] = field(default_factory=dict)

    def make_room(self, reader: BufferReader, needs: Needs, steps: int, layouts: int) -> None:
        if not reader.fits(needs, steps, layouts):
            self.hand_over(reader)
            reader.start_over(reader.size_for(needs, steps, layouts))

    def keep_alike(self, seen: _Seen, readers: Mapping[Any, Any], calls: Sequence[Call]) -> None:
        """Gives the buffers of replicas that run in step one size, just before their call.

        A TPU has one program for all its cores. On GPUs, a program's first collective waits for the first run of each
        other replica's program, and XLA aborts if one replica has compiled again and the others have not.
        """
        own: list[BufferReader] = [readers[buffer] for buffer in seen.needs]
        shares = {share.reader: share for call in calls for share in call.buffers.values()}
        wanted = []
        for reader, known in zip(own, seen.needs.values(), strict=True):
            runs = [estimate.needs for estimate, _ in known.calls.values() if reader in shares]
            wanted.append(reader.size_for(largest_needs(runs), 1, seen.layouts) if runs else reader.size)
        for reader, size in zip(own, alike(wanted), strict=True):
            if size != reader.size:
                self.hand_over(reader)
                reader.start_over(size)
                if share := shares.get(reader):
                    share.fill = reader.fill
                    reader.count(share.reserved, share.steps)

    def before_run(self, number: int, running: Tensor, key: Tensor, tensors: Sequence[Tensor]) -> None:
        """A prologue's request, in the middle of its call. `tensors` are those of the `CompiledCall` that it lacks."""
        if (found := self.running.get(int(running.numpy()[0]))) is None:
            return  # the session doesn't see that call, and counts its records as lost
        call, seen = found
        compiled: CompiledCall = next(one for one, _ in call.trace.calls if one.number == number)
        known, share = seen.needs[compiled.buffer], call.buffers[compiled.buffer]
        self.after_run(share)
        rest = iter(tensors)
        given = [next(rest) if tensor is None else tensor for tensor in compiled.tensors]
        estimate, reader = known.calls[number][0], share.reader
        needs = estimate.cover(given, functools.partial(dry_run, compiled.function, given, compiled.buffer))
        if (word := int(key.numpy()[0])) not in known.keys:
            known.keys = (*known.keys[1 - _MOST_KEYS :], word)
        # Replicas that run in step grow here only for new shapes, for which they all compile again anyway.
        size = reader.size_for(estimate.foreseen if seen.in_step else needs, 1, seen.layouts)
        if size != reader.size or not reader.has_room(needs, 1):
            self._hand_over(reader, urgently=True)
            reader.start_over(size)
            share.later.append(reader.fill)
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

    def hand_over(self, reader: BufferReader, *, shrink: bool = False) -> None:
        if reader.written:
            self._hand_over(reader, urgently=False, shrink=shrink)

    def _hand_over(self, reader: BufferReader, *, urgently: bool, shrink: bool = False) -> None:
        self._drain.wait(lambda seconds: reader.room.acquire(timeout=seconds))
        self._drain.fetch_soon(reader.hand_over(shrink=shrink).fetch, urgently=urgently)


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
    in_step: bool  # it has several buffers, and their programs wait for each other
    names: set[str]  # of all that it reaches
    layouts: int  # above the largest id
    missed: dict[str, str]
    size: tuple[int, int]  # its layouts and missed taps, which grow with a v1 graph
    is_async: bool


class _Thread(threading.local):
    #: The worker on which this thread of a coordinator is running a call.
    remote: Remote | None = None
    in_own_run = False  # of a v1 Session


@dataclass(frozen=True)
class _Unhooked:
    """A v1 Session, for runs of our own ops."""

    session: tf.compat.v1.Session
    here: _Thread

    def run(self, fetches: Any, feed_dict: dict[Tensor, Any]) -> Any:
        was, self.here.in_own_run = self.here.in_own_run, True
        try:
            return self.session.run(fetches, feed_dict)
        finally:
            self.here.in_own_run = was


class Calls:
    """The ways in which traced taps get run: by a function, by a v1 Session, or on a remote worker."""

    def __init__(self, runtime: Runtime, *, frames: FrameClassifier, retraces: Retraces) -> None:
        self.leases = Leases(runtime.worker, runtime.options.buffer)
        self.reservations = Reservations(runtime.drain)
        self._runtime, self._frames, self._retraces = runtime, frames, retraces
        self._sampler, self._clock, self._drain = runtime.sampler, runtime.clock, runtime.drain
        self._here = _Thread()
        self._seen: weakref.WeakKeyDictionary[Trace, _Seen] = weakref.WeakKeyDictionary()
        self._joins: set[Callable[[], None]] = set()
        self._v1_runs = 0

    def function(
        self, run: Callable[..., Any], function: ConcreteFunction, inputs: list[Any], captures: list[Any]
    ) -> Any:
        """One call of a traced function."""
        remote = self._here.remote
        replacement, trace, _, _ = self._retraces.choose(function, may_trace=remote is None)
        if replacement is not None:
            # Taking a call-time value again would use up a collective's key, which the other workers don't.
            late = captures[len(captures) - internals.call_time_inputs(function) :]
            function, captures = replacement, [*internals.fixed_captures(replacement), *late]
        if trace is None:
            return run(function, inputs, captures)
        if not tf.executing_eagerly():  # the call of the graph that is being traced will set the gates
            if trace.missed and internals.dataset_function() is not None:  # whose calls nothing sees
                self._runtime.expected.in_earlier_datasets.update(trace.missed)
            return pending.call(function, trace, inputs, captures, functools.partial(run, function, inputs))

        readers: dict[Any, Any] = {}
        with self._runtime.signals:
            try:
                resource: Any
                for resource in trace.resources:
                    reader = readers[resource] = self.leases.borrow(resource, remote)
                    if reader.resource is not resource:
                        replacements = resource.replacements(reader.resource)
                        captures = [replacements.get(id(capture), capture) for capture in captures]
                call = functools.partial(run, function, inputs, captures)
                if cores := [one for one in trace.buffers if isinstance(one, ReplicatedBuffer)]:
                    buffers = [readers[core].resource for core in cores]
                    call = functools.partial(_with_current_handles, run, function, inputs, captures, buffers)
                result = self._run(
                    trace,
                    readers,
                    Arguments(function, inputs, captures),
                    call,
                    CallSite.LOCAL if remote is None else CallSite.REMOTE,
                )
            except tf.errors.OpError:
                for resource in trace.resources if remote else ():
                    self.leases.forget(resource, remote)  # type: ignore[arg-type]
                raise
            finally:
                for reader in readers.values():
                    reader.busy.release()
        if remote is None:  # a coordinator would take the error for the worker's
            self._runtime.diagnostics.raise_pending()
        return result

    def v1_run(self, session: tf.compat.v1.Session, run: Callable[[], Any]) -> Any:
        """One run of a v1 Session."""
        trace = trace_of(session.graph)
        if trace is None or self._here.in_own_run:
            return run()
        with self._drain.lock:
            seen = self._seen.get(trace)
            if seen is not None and seen.size != (len(trace.layouts), len(trace.missed)):
                del self._seen[trace]
            self._v1_runs += 1
        try:
            with self._runtime.signals:
                own = _Unhooked(session, self._here)
                readers = {one: self.leases.in_v1_session(one, own) for one in trace.resources}
                result = self._run(trace, readers, Arguments(), run, CallSite.V1_SESSION)
        finally:
            with self._drain.lock:
                self._v1_runs -= 1
        self._runtime.diagnostics.raise_pending()
        return result

    def hand(
        self, steps: StepSpan | None, replica: int, group: WriteGroup, tensors: Sequence[Tensor]
    ) -> None:
        """Takes eager tensors."""
        nbytes = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tensors)
        self._drain.write(steps, replica, group, lambda: list(map(internals.as_array, tensors)), nbytes)

    def scheduled(self, join: Callable[[], None], function: ConcreteFunction) -> StepSpan | None:
        if function is not None:  # a worker's thread is no place to trace
            self._retraces.choose(function)
        self._joins.add(join)
        return self._clock.current()

    @contextlib.contextmanager
    def running(self, steps: StepSpan | None, worker: int, device: str) -> Iterator[None]:
        self._here.remote = (worker, device)
        try:
            with self._clock.resumed(steps):
                yield
        finally:
            self._here.remote = None

    def join(self) -> None:
        """Waits for the work that coordinators have yet to run."""
        for join in self._joins:
            join()

    def _run(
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
            for replica in seen.replicas:
                stream = self._drain.stream(
                    readers[(replica.queues or replica.buffers)[0]].worker, replica.number
                )
                with stream.numbering.lock if steps is None else _NO_LOCK:
                    if call := self._prepare(trace, seen, replica, stream, readers, steps, arguments, place):
                        calls.append(call)
            if seen.in_step:
                self.reservations.keep_alike(seen, readers, calls)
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
            function is not None and len(trace.buffers) > 1 and _run_in_step(trace, function),
            {entry.spec.name for layout in trace.layouts for entry in layout.group.entries},
            1 + max((layout.id for layout in trace.layouts), default=0),
            {name: cause for name, cause in trace.missed.items() if self._sampler.wants(name)},
            (len(trace.layouts), len(trace.missed)),
            internals.is_async(),
        )
        in_v1 = any(queue.graph is not None for queue in trace.queues)
        for name in trace.missed:
            self._runtime.expected.advance(name, Progress.TRACED)
        for replica in replicas.values():
            self._sampler.rules |= replica.rules
        for spec in trace.taps:
            self._runtime.expected.advance(spec.name, Progress.IN_V1_GRAPH if in_v1 else Progress.RAN)
        if in_v1:  # whose graph can't be traced again
            wanted = {
                spec: spec.form(self._runtime.options)
                for spec in trace.taps
                if self._sampler.wants(spec.name)
            }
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
        stream: Stream,
        readers: Mapping[Any, Any],
        steps: StepSpan | None,
        arguments: Arguments,
        place: CallSite,
    ) -> Call | None:
        """Readies one replica's queues and buffers. Returns its part in the call, if it will record anything."""
        offset, reached = 0, None
        if steps is not None:
            offset = steps.finished.get(replica.number, 0)
            plans = self._sampler.plans(replica.rules, steps, offset, steps.planned if trace.ticks else 1)
            due = any(map(any, plans.values()))
            if due and not self._is_real(trace):
                plans, due = shut(replica.rules), False
        elif self._is_real(trace):
            reaches = trace.reaches.get(replica.number)
            plans, reached = stream.numbering.plan_ahead(replica.rules, reaches, seen.names)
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
            if due or reader not in seen.needs[buffer].sized or not reader.has_arrays:
                share, keys = self._prepare_buffer(trace, buffer, reader, plans, seen, arguments, place)
                if share is not None:
                    shares[buffer], reserved = share, reserved + keys
        if not due:
            return None
        moment = WriteTime(steps, offset, self._clock.train_step, 0.0)
        call = Call(
            moment=moment,
            id=call_id,
            trace=trace,
            queues=queues,
            buffers=shares,
            reached=reached,
            expected=replica.expected(trace, plans),
        )
        if trace.calls:
            for reader in queues:
                reader.set_reserved(reserved)
            self.reservations.running[call_id] = call, seen
        stream.events.append(call)
        return call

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
            self.reservations.make_room(reader, needs, room, seen.layouts)
        elif not reader.fits(needs, room, seen.layouts):
            with self._drain.lock:  # all that earlier runs wrote has been drained
                if self._v1_runs == 1 or not reader.written:  # or another thread's run may be writing
                    reader.start_over(reader.size_for(needs, room, seen.layouts))
        if not recorded:
            return None, ()
        reader.count(needs, recorded)
        writes = None
        if trace.epilogue is not None and usage.writes is not None:
            writes = sum([count for rule, count in usage.writes.items() if plans[rule][0]])
        share = BufferShare(reader, reader.fill, known.own, recorded, needs, writes, known.calls, known.own)
        return share, keys

    def _after_error(
        self, error: tf.errors.OpError, trace: Trace, readers: Mapping[Any, Any], place: CallSite
    ) -> Outcome:
        if place is CallSite.REMOTE:  # the coordinator runs it again, or ends the job
            return Outcome.CANCELLED
        if trace.buffers and internals.may_have_freed_variables(error):
            for buffer in trace.buffers:
                readers[buffer].resource.invalidate()
                readers[buffer].fill.lose(_FREED)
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
        shrink = False
        try:
            for call in calls:
                shares += call.buffers.values()
                self.reservations.running.pop(call.id, None)
            for share in shares:  # a guess with no batch to go by may be many times too large
                if not share.estimate.trusted and share.estimate.blind:
                    shrink |= bytes_of(share.reserved) > _MOST_RESERVED_BYTES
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
            self.reservations.after_run(share)
            unmeasured |= not share.estimate.trusted
            due = due or unmeasured or share.reader.is_due()
            share.estimate.trusted = True
        for share in shares if due and place is not CallSite.V1_SESSION else ():
            if not share.reader.resource.invalidated:
                self.reservations.hand_over(share.reader, shrink=shrink)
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


def _run_in_step(trace: Trace, function: ConcreteFunction) -> bool:
    return any(isinstance(buffer, ReplicatedBuffer) for buffer in trace.buffers) or communicates(function)


def _with_current_handles(
    run: Callable[..., Any],
    function: ConcreteFunction,
    inputs: list[Tensor],
    captures: list[Tensor],
    buffers: Sequence[ReplicatedBuffer],
) -> Any:
    """Calls it once the buffers have their sizes for the call, which decide their handles."""
    current = {key: handle for buffer in buffers for key, handle in buffer.current_handles().items()}
    return run(function, inputs, [current.get(id(capture), capture) for capture in captures])


def _no_dry_run() -> Array | None:
    return None

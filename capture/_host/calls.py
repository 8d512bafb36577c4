"""What the host does around each call of a graph that has taps: sets the gates before, notes the writes after."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._device import internals, pending
from capture._device.internals import Pass, reachable
from capture._device.locks import exclusively
from capture._device.site import Firing, Site
from capture._device.trace import Trace, Use, adopt_missed, note, trace_of
from capture._device.variables import BASE, HEAD, KEY, PAGE_BYTES, TICK
from capture._host.buffer import DRAIN_PAGES, Buffer
from capture._host.buffers import Buffers
from capture._host.drain import Addressed
from capture._host.expected import Stage
from capture._host.gates import Plans
from capture._host.steps import Steps
from capture._host.stream import Handed, Missed, Spilled, Written
from capture._sampling import Gate, Rule

if TYPE_CHECKING:
    from capture._recording import Recording

_Loan = tuple[Buffer, Use]

_CUT_SHORT = (
    "their step raised an error before they were written. To see the values that led to it, run that step "
    "eagerly, with run_eagerly=True or tf.config.run_functions_eagerly(True)."
)


@dataclass
class _Seen:
    """What this session has learnt of one trace."""

    pages: int = 0  # the most that one call has written to one buffer
    plan_length: int = 1
    sites: int = 0
    missed: dict[str, str] = field(default_factory=dict)


class _Here(threading.local):
    remote: tuple[int, str] | None = None
    in_v1_run = False


class Calls:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._drain, self._gates = recording, recording.drain, recording.gates
        self._buffers = Buffers(recording.worker, recording.options.buffer)
        self._seen: weakref.WeakKeyDictionary[Trace, _Seen] = weakref.WeakKeyDictionary()
        self._here = _Here()
        self._v1_runs = 0
        self._handed = 0
        self._joins: set[Callable[[], None]] = set()

    def function(self, run: Callable[..., Any], function: Any, inputs: list[Any], captures: list[Any]) -> Any:
        """One call of a traced function."""
        adopt_missed(function.graph)
        trace = trace_of(function.graph)
        if trace is None:
            return run(function, inputs, captures)
        if not tf.executing_eagerly():
            pending.flush_all()
            note(trace)
            ours = {id(handle) for variables in trace.uses for handle in variables.handles}
            captures = [reachable(capture) if id(capture) in ours else capture for capture in captures]
            return exclusively(trace.uses, (inputs, captures), lambda: run(function, inputs, captures))

        remote = self._here.remote
        with self._recording.shield:
            loans = [(self._buffers.borrow(variables, remote), use) for variables, use in trace.uses.items()]
            try:
                for variables, (buffer, _) in zip(trace.uses, loans, strict=True):
                    if buffer.variables is not variables:
                        stand_ins = variables.stand_ins(buffer.variables)
                        captures = [stand_ins.get(id(capture), capture) for capture in captures]
                result = self._around(trace, loans, inputs, lambda: run(function, inputs, captures))
            except tf.errors.OpError:
                for variables in trace.uses if remote else ():
                    self._buffers.forget(variables, remote)  # type: ignore[arg-type]
                raise
            finally:
                for buffer, _ in loans:
                    buffer.busy.release()
        if remote is None:  # a coordinator would take the error for the worker's
            self._recording.problems.raise_pending()
        return result

    def v1_run(self, session: Any, run: Callable[[], Any]) -> Any:
        """One run of a v1 Session."""
        trace = trace_of(session.graph)
        if trace is None or self._here.in_v1_run:
            return run()
        self._here.in_v1_run = True
        self._seen.pop(trace, None)  # the graph may have grown
        with self._drain.lock:
            self._v1_runs += 1
        try:
            with self._recording.shield:
                loans = [(self._buffers.in_v1_session(v, session), use) for v, use in trace.uses.items()]
                result = self._around(trace, loans, (), run)
        finally:
            self._here.in_v1_run = False
            with self._drain.lock:
                self._v1_runs -= 1
        self._recording.problems.raise_pending()
        return result

    def deliver(self, what: Firing | Site, cursor: list[int] | None, tensors: Sequence[Any]) -> None:
        """Takes what a running graph hands to Python."""
        if cursor is None:  # from `tf.data`, whose threads run ahead of the steps
            assert isinstance(what, Firing)
            self.hand(None, 0, what, tensors)
            return
        buffer = self._buffers.by_key[cursor[KEY]]
        moment, head = self._drain.moment(buffer.steps, buffer.offset), cursor[HEAD]
        if isinstance(what, Site):
            event: Any = Spilled(moment, tensors[0].numpy(), head)
        else:
            event = Handed(moment._replace(offset=buffer.offset + cursor[TICK]), what, tensors, head)
        address = (buffer.worker, buffer.variables.replica)
        was, self._here.in_v1_run = self._here.in_v1_run, True
        try:
            self._drain.run((*address, Written(moment, buffer, head, cursor[BASE], None)), (*address, event))
        finally:
            self._here.in_v1_run = was
        buffer.drained = head + 1

    def hand(self, steps: Steps | None, replica: int, firing: Firing, tensors: Sequence[Any]) -> None:
        """Takes eager tensors."""
        moment = self._drain.moment(steps, 0 if steps is None else steps.finished[replica])
        event = (self._recording.worker, replica, Handed(moment, firing, tensors, 0))
        self._handed += 1 + sum(t.shape.num_elements() * t.dtype.size for t in tensors) // PAGE_BYTES
        with self._recording.shield:
            if (
                firing.bundle is not None
                or self._handed >= DRAIN_PAGES
                or (self._drain.prompt and steps is None)
            ):
                self._handed = 0
                self._drain.run(event)
            else:
                self._drain.add(event)

    def scheduled(self, join: Callable[[], None]) -> Steps | None:
        self._joins.add(join)
        return self._recording.clock.current()

    @contextlib.contextmanager
    def running(self, steps: Steps | None, worker: int, device: str) -> Iterator[None]:
        self._here.remote = (worker, device)
        try:
            with self._recording.clock.resumed(steps):
                yield
        finally:
            self._here.remote = None

    def join(self) -> None:
        """Waits for the work that coordinators have yet to run."""
        for join in self._joins:
            join()

    def release(self) -> None:
        self._here.in_v1_run = True
        self._buffers.release()

    def _around(self, trace: Trace, loans: list[_Loan], inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        seen = self._seen.get(trace) or self._first_sight(trace)
        steps = self._recording.clock.current()
        real = self._recording.passes.current() is not Pass.IDLE
        if seen.missed and real:
            self._count_missed(seen, steps)
        writing = [
            (buffer, use) for buffer, use in loans if self._prepare(buffer, use, seen, steps, inputs, real)
        ]
        try:
            result = run()
        except tf.errors.OpError as error:
            self._salvage(error, writing, loans, trace, seen, steps)
            raise
        except BaseException:
            self._settle(writing, trace, seen, steps)
            raise
        if writing:
            self._settle(writing, trace, seen, steps, finished=True)
        return result

    def _salvage(
        self,
        error: Any,
        writing: list[_Loan],
        loans: list[_Loan],
        trace: Trace,
        seen: _Seen,
        steps: Steps | None,
    ) -> None:
        """Keeps what a failed call wrote, and counts what it didn't get to."""
        if self._here.remote is not None:  # the coordinator runs it again, or ends the job
            return
        if any(use.compiled for _, use in loans) and internals.may_have_freed_variables(error):
            for buffer, _ in loans:
                self._drain.abandon(buffer)
            return
        self._drain.run()
        before = self._drain.recorded.copy()
        self._settle(writing, trace, seen, steps)
        self._drain.run()
        if writing and not self._here.in_v1_run and not isinstance(error, tf.errors.OutOfRangeError):
            names = {spec.name for spec in trace.taps if self._drain.wants(spec.name)}
            if unwritten := {name: 1 for name in names if self._drain.recorded[name] == before[name]}:
                self._drain.lose(unwritten, _CUT_SHORT)

    def _first_sight(self, trace: Trace) -> _Seen:
        recording = self._recording
        seen = self._seen[trace] = _Seen()
        seen.sites = 1 + max((site.id for use in trace.uses.values() for site in use.sites), default=0)
        seen.missed = {name: cause for name, cause in trace.missed.items() if self._drain.wants(name)}
        in_v1 = any(variables.graph is not None for variables in trace.uses)
        for name in trace.missed:
            recording.expected.advance(name, Stage.TRACED)
        for use in trace.uses.values():
            self._gates.rules |= use.rules
        for spec, traced in trace.taps.items():
            recording.expected.advance(spec.name, Stage.IN_V1_GRAPH if in_v1 else Stage.RAN)
            wanted = spec.form(recording.options)
            reducible = not traced.stats and not wanted.sampled and traced.examples == wanted.examples
            if traced != wanted and not reducible and self._drain.wants(spec.name):
                recording.problems.warn(
                    "A function that an earlier session traced keeps that session's `keep`, `values_every`, "
                    "`histogram` and `examples`, and can't obey this one's. Make the tf.function again."
                )
        return seen

    def _count_missed(self, seen: _Seen, steps: Steps | None) -> None:
        if steps is None or self._gates.is_open(Rule(Gate.DUE, None), steps.mode, steps.first):
            for cause in set(seen.missed.values()):
                self._drain.lose({name: 1 for name, its in seen.missed.items() if its == cause}, cause)

    def _prepare(
        self, buffer: Buffer, use: Use, seen: _Seen, steps: Steps | None, inputs: Sequence[Any], real: bool
    ) -> bool:
        """Readies a buffer for a call, and returns whether the call may change it."""
        buffer.steps, buffer.offset = steps, 0 if steps is None else steps.finished[buffer.variables.replica]
        planned = steps.planned if steps is not None and use.ticks else 1
        # Each length of plan makes XLA compile again, so it only grows, in leaps.
        seen.plan_length = max(seen.plan_length, 1 << (planned - 1).bit_length())
        if not real:
            plans: Plans = dict.fromkeys(use.rules, (False,))
        elif steps is None:
            plans = self._gates.outside_steps(use, buffer)
        else:
            plans = self._gates.in_steps(use, steps, buffer.offset, seen.plan_length)
        due = any(map(any, plans.values()))

        if (due or not buffer.capacity) and use.sites:
            pages = max(seen.pages, use.guess_pages(inputs) * planned) if use.lossy else seen.pages
            capacity = buffer.wanted_capacity(pages)
            crowded = buffer.used and buffer.used + 2 * pages > capacity
            if capacity != buffer.capacity or crowded:
                self._empty(buffer, capacity)
            buffer.count_misses_of(seen.sites)
        for rule, plan in plans.items():
            buffer.open_gate(rule, plan)
        return due or use.ticks

    def _settle(
        self, writing: list[_Loan], trace: Trace, seen: _Seen, steps: Steps | None, *, finished: bool = False
    ) -> None:
        # Remote workers and v1 Sessions can vanish, so nothing is left on them.
        at_once = self._drain.prompt or self._here.remote is not None or self._here.in_v1_run
        events: list[Addressed] = []
        moment = self._drain.moment(steps, 0)
        for buffer, use in writing:
            before, address = buffer.head, (buffer.worker, buffer.variables.replica)
            # Where the trace tells how much was written, the host doesn't ask the device.
            known = finished and use.fixed is not None and buffer.count_on(use.fixed)
            ticks, lost, missed = (0, 0, []) if known else buffer.catch_up()
            own = moment._replace(offset=buffer.offset) if buffer.offset else moment
            if buffer.head > buffer.drained:
                events.append((*address, Written(own, buffer, buffer.head, buffer.base, trace)))
            events += [(*address, Missed(own, site, times)) for site, times in missed]
            if ticks and steps is not None and self._here.remote is None:
                steps.finished[address[1]] += ticks
            seen.pages = max(seen.pages, buffer.head - before + lost)
            sampled = steps is None and self._gates.could_skip(use)
            at_once = at_once or use.callbacks or bool(missed) or sampled
        full = [buffer for buffer, _ in writing if buffer.used >= min(DRAIN_PAGES, buffer.capacity // 4) > 0]
        if at_once or full:
            self._drain.run(*events)
        else:
            self._drain.add(*events)
        for buffer in full:
            self._empty(buffer, buffer.capacity)

    def _empty(self, buffer: Buffer, capacity: int) -> None:
        with self._drain.lock:
            if self._v1_runs > 1 and buffer.capacity:  # another thread's run may be writing
                return
            if buffer.head > buffer.drained:
                self._drain.run()
            buffer.rewind(capacity)

"""What the host does around each call of a graph that has taps: sets the gates before, notes the writes after.

Every step pays for this, with caches that the step has just emptied, so it makes few calls of Python.
"""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._runtime.expected import Stage
from capture._runtime.steps import Steps
from capture._sampling import Gate, Rule
from capture._tf import internals
from capture._tf.device.trace import Trace, Use
from capture._tf.host.buffer import Buffer
from capture._tf.host.drain import Addressed
from capture._tf.host.gates import shut
from capture._tf.host.stream import Missed, Written
from capture._tf.internals import Pass

if TYPE_CHECKING:
    from capture._recording import Recording

#: A buffer that a call has to itself, and what the call does with it.
Loan = tuple[Buffer, Use]

_CUT_SHORT = (
    "their step raised an error before they were written. To see the values that led to it, run that step "
    "eagerly, with run_eagerly=True or tf.config.run_functions_eagerly(True)."
)


class Place(enum.Enum):
    """Where a call runs."""

    LOCAL = enum.auto()
    REMOTE = enum.auto()  # on a worker that a coordinator chose
    V1_SESSION = enum.auto()


@dataclass
class _Seen:
    """What this session has learnt of one trace."""

    pages: int = 0  # the most that one call has written to one buffer
    plan_length: int = 1
    sites: int = 0
    missed: dict[str, str] = field(default_factory=dict)


class Cycle:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._drain, self._gates = recording, recording.drain, recording.gates
        self._seen: weakref.WeakKeyDictionary[Trace, _Seen] = weakref.WeakKeyDictionary()
        self._v1_runs = 0

    def run(
        self, trace: Trace, loans: list[Loan], inputs: Sequence[Any], call: Callable[[], Any], place: Place
    ) -> Any:
        seen = self._seen.get(trace) or self._first_sight(trace)
        steps = self._recording.clock.current()
        if seen.missed and self._is_real():
            self._count_missed(seen, steps)
        writing = []
        for loan in loans:
            if self._prepare(*loan, seen, steps, inputs):
                writing.append(loan)
        try:
            result = call()
        except tf.errors.OpError as error:
            self._salvage(error, writing, loans, trace, seen, steps, place)
            raise
        except BaseException:
            self._settle(writing, trace, seen, steps, place)
            raise
        if writing:
            self._settle(writing, trace, seen, steps, place, finished=True)
        return result

    @contextlib.contextmanager
    def in_v1_run(self, trace: Trace) -> Iterator[None]:
        self._seen.pop(trace, None)  # the graph may have grown
        with self._drain.lock:
            self._v1_runs += 1
        try:
            yield
        finally:
            with self._drain.lock:
                self._v1_runs -= 1

    def _is_real(self) -> bool:
        return self._recording.passes.current() is not Pass.IDLE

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
        self, buffer: Buffer, use: Use, seen: _Seen, steps: Steps | None, inputs: Sequence[Any]
    ) -> bool:
        """Readies a buffer for a call, and returns whether the call may change it."""
        buffer.steps, buffer.offset, planned = steps, 0, 1
        if steps is None:
            plans = self._gates.outside_steps(use, buffer) if self._is_real() else shut(use)
            due = any(map(any, plans.values()))
        else:
            buffer.offset = steps.finished.get(buffer.variables.replica, 0)
            if use.ticks:
                planned = steps.planned
                # Each length of plan makes XLA compile again, so it only grows, in leaps.
                seen.plan_length = max(seen.plan_length, 1 << (planned - 1).bit_length())
            plans = self._gates.in_steps(use, steps, buffer.offset, seen.plan_length)
            due = any(map(any, plans.values()))
            if due and not self._is_real():
                plans, due = shut(use), False

        if (due or not buffer.capacity) and use.sites:
            pages = max(seen.pages, use.guess_pages(inputs) * planned) if use.lossy else seen.pages
            capacity, used = buffer.wanted_capacity(pages), buffer.head - buffer.base
            if capacity != buffer.capacity or (used and used + 2 * pages > capacity):
                self._empty(buffer, capacity)
            buffer.count_misses_of(seen.sites)
        buffer.set_gates(plans)
        return due or use.ticks

    def _settle(
        self,
        writing: list[Loan],
        trace: Trace,
        seen: _Seen,
        steps: Steps | None,
        place: Place,
        *,
        finished: bool = False,
    ) -> None:
        drain = self._drain
        # Remote workers and v1 Sessions can vanish, so nothing is left on them.
        at_once = drain.prompt or place is not Place.LOCAL
        events: list[Addressed] = []
        full = []
        for buffer, use in writing:
            before, worker, replica = buffer.head, buffer.worker, buffer.variables.replica
            # Where the trace tells how much was written, the host doesn't ask the device.
            known = finished and use.fixed is not None and buffer.count_on(use.fixed)
            ticks, lost, missed = (0, 0, []) if known else buffer.catch_up()
            moment = drain.moment(steps, buffer.offset)
            if buffer.head > buffer.drained:
                events.append((worker, replica, Written(moment, buffer, buffer.head, buffer.base, trace)))
            for site, times in missed:
                events.append((worker, replica, Missed(moment, site, times)))
            if ticks and steps is not None and place is not Place.REMOTE:
                steps.finish(replica, ticks)
            seen.pages = max(seen.pages, buffer.head - before + lost)
            if use.callbacks or missed or (steps is None and self._gates.could_skip(use)):
                at_once = True
            if buffer.head - buffer.base >= buffer.full > 0:
                full.append(buffer)
        if at_once or full:
            drain.run(*events, rewind=full if place is not Place.V1_SESSION else ())
        else:
            drain.add(*events)
        for buffer in full if place is Place.V1_SESSION else ():
            self._empty(buffer, buffer.capacity)

    def _salvage(
        self,
        error: Any,
        writing: list[Loan],
        loans: list[Loan],
        trace: Trace,
        seen: _Seen,
        steps: Steps | None,
        place: Place,
    ) -> None:
        """Keeps what a failed call wrote, and counts what it didn't get to."""
        if place is Place.REMOTE:  # the coordinator runs it again, or ends the job
            return
        if any(use.compiled for _, use in loans) and internals.may_have_freed_variables(error):
            for buffer, _ in loans:
                self._drain.abandon(buffer)
            return
        self._drain.run()
        before = self._drain.recorded.copy()
        self._settle(writing, trace, seen, steps, place)
        self._drain.run()
        if writing and place is Place.LOCAL and not isinstance(error, tf.errors.OutOfRangeError):
            names = {spec.name for spec in trace.taps if self._drain.wants(spec.name)}
            if unwritten := {name: 1 for name in names if self._drain.recorded[name] == before[name]}:
                self._drain.lose(unwritten, _CUT_SHORT)

    def _empty(self, buffer: Buffer, capacity: int) -> None:
        with self._drain.lock:
            if self._v1_runs > 1 and buffer.capacity:  # another thread's run may be writing
                return
            if buffer.head > buffer.drained:
                self._drain.run()
            buffer.rewind(capacity)

"""The ways in which taps get run: by a function, a v1 Session, a remote worker, or eagerly."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from capture._runtime.diagnostics import Diagnostics
from capture._runtime.expected import ExpectedTaps
from capture._runtime.signals import DeferredSignals
from capture._runtime.steps import StepClock, StepSpan, ThreadState
from capture._tf import internals
from capture._tf.device import pending
from capture._tf.device.layout import WriteGroup
from capture._tf.device.trace import trace_of
from capture._tf.host.cycle import Arguments, CallSite, Cycle
from capture._tf.host.leases import Leases
from capture._tf.host.retracing import Retraces
from capture._tf.internals import ConcreteFunction, Tensor


@dataclass(frozen=True)
class _Unhooked:
    """A v1 Session, for runs of our own ops."""

    session: tf.compat.v1.Session
    here: ThreadState

    def run(self, fetches: Any, feed_dict: dict[Tensor, Any]) -> Any:
        was, self.here.in_own_run = self.here.in_own_run, True
        try:
            return self.session.run(fetches, feed_dict)
        finally:
            self.here.in_own_run = was


@dataclass(eq=False)
class Calls:
    _cycle: Cycle
    _leases: Leases
    _retraces: Retraces
    _clock: StepClock
    _signals: DeferredSignals
    _expected: ExpectedTaps
    _diagnostics: Diagnostics
    _joins: set[Callable[[], None]] = field(default_factory=set)

    def function(
        self, run: Callable[..., Any], function: ConcreteFunction, inputs: list[Any], captures: list[Any]
    ) -> Any:
        """One call of a traced function."""
        remote = self._clock.here.remote
        replacement, trace, _, _ = self._retraces.choose(function, may_trace=remote is None)
        if replacement is not None:
            # Taking a call-time value again would use up a collective's key, which the other workers don't.
            late = captures[len(captures) - internals.call_time_inputs(function) :]
            function, captures = replacement, [*internals.fixed_captures(replacement), *late]
        if trace is None:
            return run(function, inputs, captures)
        if not tf.executing_eagerly():  # the call of the graph that is being traced will set the gates
            if trace.missed and internals.dataset_function() is not None:  # whose calls nothing sees
                self._expected.in_earlier_datasets.update(trace.missed)
            return pending.call(function, trace, inputs, captures, functools.partial(run, function, inputs))

        readers: dict[Any, Any] = {}
        with self._signals:
            try:
                resource: Any
                for resource in trace.resources:
                    reader = readers[resource] = self._leases.borrow(resource, remote)
                    if reader.resource is not resource:
                        replacements = resource.replacements(reader.resource)
                        captures = [replacements.get(id(capture), capture) for capture in captures]
                call = functools.partial(run, function, inputs, captures)
                result = self._cycle.run(
                    trace,
                    readers,
                    Arguments(function, inputs, captures),
                    call,
                    CallSite.LOCAL if remote is None else CallSite.REMOTE,
                )
            except tf.errors.OpError:
                for resource in trace.resources if remote else ():
                    self._leases.forget(resource, remote)  # type: ignore[arg-type]
                raise
            finally:
                for reader in readers.values():
                    reader.busy.release()
        if remote is None:  # a coordinator would take the error for the worker's
            self._diagnostics.raise_pending()
        return result

    def v1_run(self, session: tf.compat.v1.Session, run: Callable[[], Any]) -> Any:
        """One run of a v1 Session."""
        trace = trace_of(session.graph)
        if trace is None or self._clock.here.in_own_run:
            return run()
        with self._cycle.in_v1_run(trace), self._signals:
            own = _Unhooked(session, self._clock.here)
            readers = {one: self._leases.in_v1_session(one, own) for one in trace.resources}
            result = self._cycle.run(trace, readers, Arguments(), run, CallSite.V1_SESSION)
        self._diagnostics.raise_pending()
        return result

    def hand(
        self, steps: StepSpan | None, replica: int, group: WriteGroup, tensors: Sequence[Tensor]
    ) -> None:
        """Takes eager tensors."""
        with self._signals:
            self._cycle.add_eager(steps, replica, group, tensors)

    def scheduled(self, join: Callable[[], None], function: ConcreteFunction) -> StepSpan | None:
        if function is not None:  # a worker's thread is no place to trace
            self._retraces.choose(function)
        self._joins.add(join)
        return self._clock.current()

    @contextlib.contextmanager
    def running(self, steps: StepSpan | None, worker: int, device: str) -> Iterator[None]:
        self._clock.here.remote = (worker, device)
        try:
            with self._clock.resumed(steps):
                yield
        finally:
            self._clock.here.remote = None

    def join(self) -> None:
        """Waits for the work that coordinators have yet to run."""
        for join in self._joins:
            join()

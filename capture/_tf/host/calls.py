"""The ways in which taps get run: by a function, a v1 Session, a remote worker, or eagerly."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._runtime.steps import Steps
from capture._tf import internals
from capture._tf.device import pending
from capture._tf.device.locks import exclusively
from capture._tf.device.site import Firing, Site
from capture._tf.device.trace import Trace, adopt_missed, note, trace_of
from capture._tf.device.variables import BASE, HEAD, KEY, TICK
from capture._tf.device.words import PAGE_BYTES
from capture._tf.host.buffer import DRAIN_PAGES
from capture._tf.host.buffers import Buffers
from capture._tf.host.cycle import Cycle, Place
from capture._tf.host.stream import Handed, Spilled, Written

if TYPE_CHECKING:
    from capture._recording import Recording


class _Here(threading.local):
    remote: tuple[int, str] | None = None
    in_v1_run = False


class Calls:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._drain = recording, recording.drain
        self._buffers = Buffers(recording.worker, recording.options.buffer)
        self._cycle = Cycle(recording)
        self._here = _Here()
        self._handed = 0
        self._joins: set[Callable[[], None]] = set()

    def function(self, run: Callable[..., Any], function: Any, inputs: list[Any], captures: list[Any]) -> Any:
        """One call of a traced function."""
        graph = function.graph
        adopt_missed(graph)
        trace = trace_of(graph)
        if trace is None:
            return run(function, inputs, captures)
        if not tf.executing_eagerly():
            return _trace_call(trace, run, function, inputs, captures)

        remote, loans = self._here.remote, []
        with self._recording.shield:
            try:
                for variables, use in trace.uses.items():
                    buffer = self._buffers.borrow(variables, remote)
                    loans.append((buffer, use))
                    if buffer.variables is not variables:
                        stand_ins = variables.stand_ins(buffer.variables)
                        captures = [stand_ins.get(id(capture), capture) for capture in captures]
                call = functools.partial(run, function, inputs, captures)
                result = self._cycle.run(
                    trace, loans, inputs, call, Place.LOCAL if remote is None else Place.REMOTE
                )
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
        try:
            with self._cycle.in_v1_run(trace), self._recording.shield:
                loans = [(self._buffers.in_v1_session(v, session), use) for v, use in trace.uses.items()]
                result = self._cycle.run(trace, loans, (), run, Place.V1_SESSION)
        finally:
            self._here.in_v1_run = False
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
        moment = self._drain.moment(steps, 0 if steps is None else steps.finished.get(replica, 0))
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


def _trace_call(
    trace: Trace, run: Callable[..., Any], function: Any, inputs: list[Any], captures: list[Any]
) -> Any:
    """A call from a graph that is being traced, whose own call will set the gates."""
    pending.flush_all()
    note(trace)
    ours = {id(handle) for variables in trace.uses for handle in variables.handles}
    captures = [internals.reachable(capture) if id(capture) in ours else capture for capture in captures]
    return exclusively(trace.uses, (inputs, captures), lambda: run(function, inputs, captures))

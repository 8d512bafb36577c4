"""The ways in which taps get run: by a function, a v1 Session, a remote worker, or eagerly."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._runtime.steps import Steps
from capture._tf import internals
from capture._tf.device import pending
from capture._tf.device.layout import WriteGroup
from capture._tf.device.trace import trace_of
from capture._tf.host.cycle import Cycle, Place
from capture._tf.host.events import Handed, Moment
from capture._tf.host.leases import Leases, Remote
from capture._tf.internals import Tensor

if TYPE_CHECKING:
    from capture._recording import Recording


class _Here(threading.local):
    remote: Remote | None = None
    in_own_run = False


@dataclass(frozen=True)
class _Unhooked:
    """A v1 Session, for runs of our own ops."""

    session: Any
    here: _Here

    def run(self, fetches: Any, feed_dict: dict[Tensor, Any]) -> Any:
        was, self.here.in_own_run = self.here.in_own_run, True
        try:
            return self.session.run(fetches, feed_dict)
        finally:
            self.here.in_own_run = was


class Calls:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._drain = recording, recording.drain
        self._leases = Leases(recording.worker, recording.options.buffer)
        self._cycle = Cycle(recording)
        self._here = _Here()
        self._joins: set[Callable[[], None]] = set()

    def function(self, run: Callable[..., Any], function: Any, inputs: list[Any], captures: list[Any]) -> Any:
        """One call of a traced function."""
        remote = self._here.remote
        stand_in, trace, _ = self._recording.retraces.choose(function, may_trace=remote is None)
        if stand_in is not None:
            function, captures = stand_in, stand_in.captured_inputs
        if trace is None:
            return run(function, inputs, captures)
        if not tf.executing_eagerly():  # the call of the graph that is being traced will set the gates
            if trace.missed and internals.dataset_function() is not None:  # whose calls nothing sees
                self._recording.expected.in_earlier_datasets.update(trace.missed)
            return pending.call(trace, captures, functools.partial(run, function, inputs))

        readers: dict[Any, Any] = {}
        with self._recording.shield:
            try:
                resource: Any
                for resource in trace.resources:
                    reader = readers[resource] = self._leases.borrow(resource, remote)
                    if reader.resource is not resource:
                        stand_ins = resource.stand_ins(reader.resource)
                        captures = [stand_ins.get(id(capture), capture) for capture in captures]
                call = functools.partial(run, function, inputs, captures)
                result = self._cycle.run(
                    trace, readers, inputs, call, Place.LOCAL if remote is None else Place.REMOTE
                )
            except tf.errors.OpError:
                for resource in trace.resources if remote else ():
                    self._leases.forget(resource, remote)  # type: ignore[arg-type]
                raise
            finally:
                for reader in readers.values():
                    reader.busy.release()
        if remote is None:  # a coordinator would take the error for the worker's
            self._recording.problems.raise_pending()
        return result

    def v1_run(self, session: Any, run: Callable[[], Any]) -> Any:
        """One run of a v1 Session."""
        trace = trace_of(session.graph)
        if trace is None or self._here.in_own_run:
            return run()
        with self._cycle.in_v1_run(trace), self._recording.shield:
            own = _Unhooked(session, self._here)
            readers = {one: self._leases.in_v1_session(one, own) for one in trace.resources}
            result = self._cycle.run(trace, readers, (), run, Place.V1_SESSION)
        self._recording.problems.raise_pending()
        return result

    def hand(self, steps: Steps | None, replica: int, group: WriteGroup, tensors: Sequence[Tensor]) -> None:
        """Takes eager tensors."""
        recording, drain = self._recording, self._drain
        stream = drain.stream(recording.worker, replica)
        if steps is None:
            recording.gates.leave_to_drain(stream, (entry.spec.name for entry in group.entries))
        else:
            steps.began = True
        offset = 0 if steps is None else steps.finished.get(replica, 0)
        moment = Moment(steps, offset, recording.clock.train_step, time.time())
        nbytes = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tensors)
        with recording.shield:
            drain.add_eager(stream, Handed(moment, group, tensors, nbytes))
            if group.bundle is not None or (drain.prompt and steps is None):
                drain.run()

    def scheduled(self, join: Callable[[], None], function: Any) -> Steps | None:
        if function is not None:  # a worker's thread is no place to trace
            self._recording.retraces.choose(function)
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
        self._leases.release()

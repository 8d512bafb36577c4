"""Brings a watch into the user's own functions that were traced before it, such as a model's `generate`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from capture._keras import internals
from capture._keras.retracing import StepTaps
from capture._keras.types import Model
from capture._keras.watch.watcher import Watcher
from capture._keras.watch.watchers import Watchers
from capture._tf import internals as tf_internals
from capture._tf.device.trace import Trace, marks_when_traced
from capture._tf.host.retracing import Retraces
from capture._tf.internals import ConcreteFunction


@dataclass
class EarlierTraces:
    _watchers: Watchers
    _retraces: Retraces
    _taps: Callable[[Model, bool], StepTaps]
    _warn: Callable[[str], None]
    _sources: list[_EarlierTaps] = field(default_factory=list)

    def find(self, concrete: ConcreteFunction) -> None:
        """At a call of a trace that nothing follows."""
        watcher = next(iter(self.missing(concrete)), None)
        if watcher is None:
            return
        function = tf_internals.calling_function()
        if function is None or not tf_internals.is_trace_of(concrete, function):
            self.give_up(concrete, "it is a concrete function")
        else:
            self._sources.append(_EarlierTaps(self, self._taps(watcher.model, True)))
            self._retraces.follow(function, self._sources[-1])

    def missing(self, concrete: ConcreteFunction) -> list[Watcher]:
        """The watches that began after the trace, of models whose variables it reads."""
        marks, used = marks_when_traced(concrete.graph), set(map(id, concrete.captured_inputs))
        later = [watcher for watcher in self._watchers.all if watcher.mark not in marks]
        return [watcher for watcher in later if not used.isdisjoint(internals.handles_below(watcher.model))]

    def give_up(self, concrete: ConcreteFunction, cause: str) -> None:
        self._warn(
            f"The function {concrete.graph.name!r} uses a watched model, but was traced before the watch and can't be "
            f"traced again, because {cause}. Its calls give no records. Make the function again after capture.watch."
        )


class _EarlierTaps:
    """A `TapSource` for a function that the user didn't name, so a failure to trace it again is no error."""

    always = False

    def __init__(self, traces: EarlierTraces, taps: StepTaps) -> None:
        self._traces, self.body, self.states = traces, taps.body, taps.states

    def is_lacking(self, function: ConcreteFunction, trace: Trace) -> bool:
        return any(watcher.mark not in trace.marks for watcher in self._traces.missing(function))

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        self._traces.give_up(function, f"that raises {type(error).__name__}")

"""Gives a function that lacks taps a second trace, which the session calls in place of the user's.

The user's trace is never replaced. A new one reads Python's state as it is now, and that may have changed, as when
a layer was frozen since. So it is used only if it computes what the user's does.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from capture._runtime.diagnostics import Diagnostics
from capture._tf import internals
from capture._tf.computation import Computation, computation_of
from capture._tf.device.trace import Trace, adopt_missed, marks_when_traced, trace_of
from capture._tf.internals import ConcreteFunction, Function

_CHANGED = (
    "their function was traced earlier, and tracing it again to add them gives another computation, so training goes "
    "on with the earlier trace. Python state that it reads has changed since, such as a rate, a flag or a list of "
    "layers. Call `compile` again or make the tf.function again, or watch before the first call."
)
_RESEEDED = (
    "A function that has random ops with a seed, such as tf-keras's Dropout, was traced again to add taps. Their "
    "sequence begins again in each trace, so they draw other numbers than with no session. To avoid that, open the "
    "session and watch before a model's first step, or use stateless random ops."
)


class TapSource(Protocol):
    """Something that has taps for the traces of some `tf.function`s."""

    #: The new trace is needed even if it gains nothing.
    always: bool

    def is_lacking(self, function: ConcreteFunction, trace: Trace) -> bool:
        """Whether tracing the concrete function again may give other taps than `trace` has."""

    def body(self, function: Function) -> Callable[..., Any]:
        """What to trace in place of the `tf.function`'s Python function."""

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> Iterable[AbstractContextManager[object]]:
        """The states of Python in which the concrete function may have been traced, likeliest first."""

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        """Tracing it again has raised. If this returns, the user's trace is used."""


class ChosenTrace(NamedTuple):
    function: ConcreteFunction | None  # `None` for the user's own
    trace: Trace | None
    version: int


class Retraces:
    def __init__(self, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        #: Stand for this session and for each of its watches, in the traces that they have had a part in.
        self.marks = {object()}
        #: Weakly, so that a session which trains many models keeps none.
        self._sources: weakref.WeakKeyDictionary[Any, weakref.ref[TapSource]] = weakref.WeakKeyDictionary()
        #: For eager calls, and for those in a trace.
        self._choices: list[weakref.WeakKeyDictionary[Any, ChosenTrace]] = [
            weakref.WeakKeyDictionary() for _ in "01"
        ]
        self._version = 0
        #: Is asked about each trace that no source follows, and may call `follow`.
        self.find_source: Callable[[ConcreteFunction], None] = lambda _: None

    def follow(self, function: Function, source: TapSource) -> None:
        """Has `source` asked about each trace of the `tf.function` that is called, for as long as both live."""
        self._sources[function] = weakref.ref(source)
        self.reconsider()

    def reconsider(self) -> None:
        self._version += 1

    def choose(self, own: ConcreteFunction, *, may_trace: bool = True) -> ChosenTrace:
        """What to run for a call of the concrete function `own`."""
        choices = self._choices[not tf.executing_eagerly()]
        choice = choices.get(own)
        if choice is None or (choice.version != self._version and may_trace):
            adopt_missed(own.graph)
            choice = choice or ChosenTrace(None, trace_of(own.graph), 0)
            if may_trace and not any(
                r() and internals.is_trace_of(own, f) for f, r in list(self._sources.items())
            ):
                self.find_source(own)
            for function, reference in list(self._sources.items()) if may_trace else ():
                if (source := reference()) is not None and internals.is_trace_of(own, function):
                    if source.is_lacking(own, choice.trace or Trace()):
                        choice = self._retrace(own, function, source)
                    elif choice.trace is not None and self._only_ended_watches(own, choice.trace):
                        choice = choice._replace(trace=_muted(choice.trace))
            choice = choices[own] = choice._replace(version=self._version)
        return choice

    def _retrace(self, own: ConcreteFunction, function: Function, source: TapSource) -> ChosenTrace:
        before, expected = trace_of(own.graph) or Trace(), computation_of(own)
        after, failure = None, None
        for state in source.states(own, expected):
            try:
                with state:
                    new = internals.trace_again(own, function, source.body(function))
            except Exception as error:
                failure = failure or error
                continue
            after = trace_of(new.graph) or Trace()
            if (
                after.taps == before.taps
                and after.missed.keys() <= before.missed.keys()
                and not source.always
            ):
                return ChosenTrace(None, dataclasses.replace(before, marks=before.marks | after.marks), 0)
            if _agree(expected, computation_of(new), [*before.taps, *after.taps]):
                if expected.seeded:
                    self._diagnostics.warn(_RESEEDED)
                return ChosenTrace(new, after, 0)
        if after is None:
            assert failure is not None
            source.failed(own, failure)
            return ChosenTrace(None, trace_of(own.graph), 0)
        missed = before.missed | {spec.name: _CHANGED for spec in after.taps if spec not in before.taps}
        return ChosenTrace(
            None, dataclasses.replace(before, missed=missed, marks=before.marks | after.marks), 0
        )

    def _only_ended_watches(self, own: ConcreteFunction, trace: Trace) -> bool:
        marks = trace.marks | marks_when_traced(own.graph)
        return bool(trace.taps) and marks.isdisjoint(self.marks) and all(s.watch for s in trace.taps)


def _muted(trace: Trace) -> Trace:
    return dataclasses.replace(trace, taps={}, missed={}, muted=True)


def _agree(first: Computation, second: Computation, taps: Iterable[Any]) -> bool:
    if (first.writes, first.reads) != (second.writes, second.reads):
        return False
    # To show its states or its cell, a recurrent layer runs other ops, as does a function that is opened up.
    if any(spec.unfuses for spec in taps):
        return first.constants <= second.constants
    return first.tensors == second.tensors

"""Gives a function that lacks taps a second trace, which the session calls in place of the user's.

A new trace reads Python's state as it is now, and that may have changed, as when a layer was frozen since. So it is
used only if `computation.py` finds that it computes what the user's does. Otherwise the user's trace runs, and the
taps that it lacks are noted as missed, which `calls` counts at each call.

A call from inside another trace comes here too, so a nested function gets its taps as its caller is traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from capture._core.options import Options
from capture._core.spec import TapSpec
from capture._hooks.attributes import Hooks, unconverted
from capture._runtime.sampler import Sampler
from capture._tf import internals
from capture._tf.computation import Computation, computation_of
from capture._tf.frames import FrameClassifier, TraceContext
from capture._tf.hooks import replace_in_exports, trace_apart
from capture._tf.internals import ConcreteFunction, Function, Purpose
from capture._tf.trace import INCOMPLETE, Rewrite, Trace, adopt_missed, is_plain, marks_when_traced, trace_of

_CHANGED = (
    "tracing their function again to add them gives another computation, so training goes on with the earlier trace. "
    "Python state that it reads has changed since, such as a rate, a flag or a list of layers. Call `compile` again "
    "or make the tf.function again, or open the session and watch before the first call."
)
_SEEDED = (
    "their function has random ops with a seed, such as tf-keras's Dropout. Tracing it again to add taps would make "
    "those repeat their numbers, so training goes on with the earlier trace. Open the session and watch before the "
    "first call, or use stateless random ops."
)
_NOT_AGAIN = (
    "their function was traced earlier and can't be traced again, because {}. Make it again in the session."
)
#: The second traces of one function that are kept for later sessions.
_KEPT = 4


class TapSource(Protocol):
    """Something that has taps for the traces of some `tf.function`s."""

    def is_lacking(self, function: ConcreteFunction, marks: AbstractSet[object]) -> bool:
        """Whether it has more taps for a trace in which only the sessions and watches of `marks` had a part."""

    def body(self, function: Function) -> Callable[..., Any]:
        """What to trace in place of the `tf.function`'s Python function."""

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> Iterable[AbstractContextManager[object]]:
        """The states of Python in which the concrete function may have been traced, likeliest first."""

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        """It can't be traced again. If this returns, the user's trace is used."""


class ChosenTrace(NamedTuple):
    function: ConcreteFunction | None  # `None` for the user's own
    trace: Trace | None
    #: Of the sessions and watches that have had their chance to add taps.
    marks: frozenset[object] = frozenset()
    version: int = -1


class Retraces:
    def __init__(self, options: Options, sampler: Sampler, frames: FrameClassifier) -> None:
        self._options, self._sampler, self._frames = options, sampler, frames
        self._session = object()
        #: Stand for this session and for each of its watches, in the traces that they have had a part in.
        self.marks = {self._session}
        #: Weakly, so that a session which trains many models keeps none.
        self._sources: weakref.WeakKeyDictionary[Any, weakref.ref[TapSource]] = weakref.WeakKeyDictionary()
        #: For eager calls under `None`, and for calls in a trace by what their taps become there.
        self._choices: dict[Hashable, weakref.WeakKeyDictionary[Any, ChosenTrace]] = {
            None: weakref.WeakKeyDictionary()
        }
        self._version = 0
        self._watched: set[TapSpec] = set()  # the taps of this session's watches
        #: Is asked about every trace, and is the source of the functions that have no other.
        self.common: TapSource

    def follow(self, function: Function, source: TapSource) -> None:
        """Has `source` asked about each trace of the `tf.function` that is called, for as long as both live."""
        self._sources[function] = weakref.ref(source)
        self.reconsider()

    def reconsider(self) -> None:
        self._version += 1

    def choose(self, own: ConcreteFunction, *, may_trace: bool = True) -> ChosenTrace:
        """What to run for a call of the concrete function `own`."""
        eager = tf.executing_eagerly()
        place = None if eager else (self._frames.current(), internals.in_xla(), internals.purposes())
        if (choices := self._choices.get(place)) is None:
            choices = self._choices.setdefault(place, weakref.WeakKeyDictionary())
        choice = choices.get(own)
        if choice is not None and (choice.version == self._version or not may_trace):
            return choice
        adopt_missed(own.graph)
        trace = trace_of(own.graph)
        unchanged = ChosenTrace(None, trace, marks_when_traced(own.graph).union(trace.marks if trace else ()))
        if not may_trace:
            return unchanged
        if self._frames.current() is TraceContext.IDLE or internals.is_traced_for(Purpose.COMPARISON):
            if eager or (trace and trace.resources):
                return choice or unchanged
            return ChosenTrace(None, None)
        # A replica's thread traces while the caller's waits, so only eager calls can take a lock.
        lock = internals.notes(own.graph).setdefault("lock", threading.RLock())
        with lock if eager else contextlib.nullcontext():
            version, choice = self._version, choices.get(own)
            if choice is None or choice.version != version:
                never_ran = choice is None and self._session in unchanged.marks
                choice = self._decide(own, choice or unchanged, never_ran)
                choice = choices[own] = choice._replace(version=version)
                self._watched.update(spec for spec in (choice.trace or Trace()).taps if spec.watch)
        return choice

    def _decide(self, own: ConcreteFunction, choice: ChosenTrace, never_ran: bool) -> ChosenTrace:
        trace = choice.trace or Trace()
        if internals.is_backward(own.graph):  # it belongs to the forward trace that was chosen
            return _muted(choice) if _only_watches(trace) and self._watched.isdisjoint(trace.taps) else choice
        function, source = self._source_of(own)
        if (
            self._disobeys(trace, choice.marks)
            or source.is_lacking(own, choice.marks)
            or (source is not self.common and self.common.is_lacking(own, choice.marks))
        ):
            choice = self._retrace(own, function or internals.function_behind(own), source, never_ran)
            return choice._replace(marks=frozenset(self.marks).union((choice.trace or Trace()).marks))
        return _muted(choice) if self._session not in choice.marks and _only_watches(trace) else choice

    def _source_of(self, own: ConcreteFunction) -> tuple[Function | None, TapSource]:
        for function, reference in list(self._sources.items()):
            if (source := reference()) is not None and internals.is_trace_of(own, function):
                return function, source
        return None, self.common

    def _disobeys(self, trace: Trace, marks: AbstractSet[object]) -> bool:
        """Whether the taps of a trace are not those that this session would give it here."""
        if INCOMPLETE in marks and internals.purposes() <= {Purpose.TAPS}:
            return True
        if trace.resources and self._frames.current() is TraceContext.DATASET:  # whose calls nothing sees
            return True
        if self._session in marks:
            return False
        wants, in_code = self._sampler.wants, {spec for spec in trace.taps if not spec.watch}
        # The taps of a watch that has ended are muted, if no others share their gates.
        ended = len(in_code) < len(trace.taps) and (bool(in_code) or not tf.executing_eagerly())
        return (
            ended
            or any(map(wants, trace.missed))
            or any(not wants(spec.name) or spec.form(self._options) != trace.taps[spec] for spec in in_code)
        )

    def _retrace(
        self, own: ConcreteFunction, function: Function | None, source: TapSource, never_ran: bool
    ) -> ChosenTrace:
        before = trace_of(own.graph) or Trace()
        if function is None:
            return self._failed(own, source, LookupError("its tf.function is gone"))
        expected, after, failure, cause = computation_of(own), None, None, _CHANGED
        for state in source.states(own, expected):
            try:
                with state:
                    new = internals.trace_again(own, function, source.body(function), Purpose.TAPS)
                    after = trace_of(new.graph) or Trace()
                    if self._is_enough(before, after):
                        return ChosenTrace(None, _for_session(before, after, after.missed))
                    if (kept := _kept_like(own, new)) is not None:
                        return ChosenTrace(kept, _for_session(trace_of(kept.graph), after, after.missed))
                    if not agree(own, new, function, expected):
                        continue
            except Exception as error:
                failure = failure or error
                continue
            # A function that is called by another has the caller's copy of each random op.
            if expected.seeded and tf.executing_eagerly():
                if not never_ran:
                    cause = _SEEDED
                    break
                if INCOMPLETE not in before.marks:  # so that its sequence goes on after the session
                    internals.replace_trace(function, own, new)
            elif tf.executing_eagerly():
                _kept(own).append(new)
            return ChosenTrace(new, after)
        if after is None:
            assert failure is not None
            return self._failed(own, source, failure)
        missed = {**before.missed, **after.missed}.keys() | before.lacks(after.taps)
        return ChosenTrace(None, _for_session(before, after, dict.fromkeys(missed, cause)))

    def _is_enough(self, before: Trace, after: Trace) -> bool:
        """Whether the second trace gains nothing."""
        return (
            after.taps == before.taps
            and bool(after.resources) == bool(before.resources)
            and all(name in after.missed for name in before.missed if self._sampler.wants(name))
            and self._frames.current() is not TraceContext.DATASET
        )

    def _failed(self, own: ConcreteFunction, source: TapSource, error: Exception) -> ChosenTrace:
        source.failed(own, error)
        before = trace_of(own.graph)
        if before is None:
            return ChosenTrace(None, None)
        wanted = {spec: spec.form(self._options) for spec in before.taps if not spec.watch}
        missed = before.missed.keys() | before.lacks(wanted)
        cause = _NOT_AGAIN.format(why_not_again(error))
        return ChosenTrace(None, dataclasses.replace(before, missed=dict.fromkeys(missed, cause)))


def why_not_again(error: Exception) -> str:
    """Ends the sentence "It can't be traced again, because"."""
    if type(error) is LookupError:
        return str(error)
    lines = str(error).strip().splitlines()
    return f"that raises {type(error).__name__}" + (f" ({lines[-1].strip()[:200]})" if lines else "")


def _only_watches(trace: Trace) -> bool:
    return bool(trace.taps) and all(spec.watch for spec in trace.taps)


def _muted(choice: ChosenTrace) -> ChosenTrace:
    assert choice.trace is not None
    return choice._replace(trace=dataclasses.replace(choice.trace, taps={}, missed={}, muted=True))


def _for_session(earlier: Trace | None, after: Trace, missed: dict[str, str]) -> Trace:
    """An earlier trace, with what tracing its function again has found."""
    earlier = earlier or Trace()
    return dataclasses.replace(earlier, missed=missed, marks=earlier.marks - {INCOMPLETE} | after.marks)


def _kept(own: ConcreteFunction) -> deque[ConcreteFunction]:
    """Second traces that agree with `own`. XLA never frees a program, so a later session must not make another."""
    kept: deque[ConcreteFunction] = internals.notes(own.graph).setdefault("kept", deque(maxlen=_KEPT))
    return kept


def _kept_like(own: ConcreteFunction, new: ConcreteFunction) -> ConcreteFunction | None:
    def outline(function: ConcreteFunction) -> object:
        trace = trace_of(function.graph) or Trace()
        handles = {id(one) for one in internals.fixed_captures(function) if one.dtype == tf.resource}
        return trace.taps, trace.missed.keys(), trace.ticks, handles

    return next((one for one in _kept(own) if outline(one) == outline(new)), None)


def agree(own: ConcreteFunction, new: ConcreteFunction, function: Function, expected: Computation) -> bool:
    """Whether a second trace of the function computes what `own` does, which is `expected`."""
    if "stateless" in internals.notes(function) or _same(own, new, expected):
        return True
    before, after = ((trace_of(one.graph) or Trace()).marks for one in (own, new))
    if not any(isinstance(mark, Rewrite) for mark in before | after):
        return False

    # A watch has changed the ops. So a third trace, with the ops of the user's, shows whether Python's state has.
    @unconverted
    @functools.wraps(function.python_function)
    def body(*args: object, **kwargs: object) -> Any:
        with contextlib.ExitStack() as stack:
            for rewrite in (mark for mark in before if isinstance(mark, Rewrite)):
                stack.enter_context(rewrite.redo())
            return internals.body_of(function)(*args, **kwargs)

    with Hooks() as hooks:
        # `watch_ops` runs the Python of nested functions again, so this trace must too.
        trace_apart(hooks, lambda: internals.is_traced_for(Purpose.COMPARISON))
        return _same(own, internals.trace_again(own, function, body, Purpose.COMPARISON), expected)


def _same(own: ConcreteFunction, new: ConcreteFunction, expected: Computation) -> bool:
    taps = [spec for one in (own, new) for spec in (trace_of(one.graph) or Trace()).taps]
    any_order = any(spec.role in ("tap_grad", "output_grad") or spec.grad for spec in taps)
    # In a trace, the caller's comparison covers the gradient.
    with_gradients = tf.executing_eagerly() and internals.may_use_custom_gradient(own)
    if any_order or with_gradients:
        expected = computation_of(own, any_order=any_order, with_gradients=with_gradients)
    return expected == computation_of(new, any_order=any_order, with_gradients=with_gradients)


def allow_export(own: ConcreteFunction) -> None:
    """Has a SavedModel get a trace with no taps in place of `own`, whose queues and buffers it couldn't hold.

    The user may export long after the session, so this stays with the concrete function.
    """

    def untapped() -> ConcreteFunction:
        if (function := internals.function_behind(own)) is None:
            return own
        new = internals.trace_again(own, function, function.python_function, Purpose.COMPARISON)
        if not agree(own, new, function, computation_of(own)):
            raise ValueError(
                f"The concrete function {own.graph.name!r} was traced with taps, which can't be exported, and Python "
                "state that it reads has changed since. Export its tf.function, which is then traced as it is now."
            )
        return new

    if not is_plain(own.graph):
        replace_in_exports(own, untapped)

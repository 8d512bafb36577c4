"""For `capture run`: finds the models that a hand-written loop trains, and its steps, with no help from the script.

A model is trained if it is called under a tape. A **pass** is what one outermost tape records, or one call of a
function that has such a tape inside. A step is one turn of the script's loop, which may have several passes, as a
GAN's has. Sampling needs a step's number before its first pass runs, when nothing yet tells what that pass will
train. So a pass is known by where the script begins it, and a step ends when the script comes back to such a place.
"""

from __future__ import annotations

import contextlib
import itertools
import traceback
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._keras import Layer
from capture._keras import internals as keras_internals
from capture._keras.watch import Watchers
from capture._runtime.expected import ExpectedTaps
from capture._runtime.steps import Stepper, StepSpan
from capture._tf import internals
from capture._tf.internals import ConcreteFunction, Tensor
from capture._tf.trace import Trace, note, trace_of

_APPLIES = object()  # marks a trace
_NOTHING = (
    "The script has taken a gradient, and nothing has been recorded, because it called no Keras model under that tape. "
    "Add capture.watch for a tf.Module, or capture.tap for any tensor, to the script."
)


@dataclass(frozen=True)
class _Trains:
    """Marks a trace in which a model is called under a tape."""

    model: int  # its `id`


@dataclass(frozen=True, eq=False)
class _Calls:
    """Marks a trace in which a model is called with no tape. A later call of that trace may be under one."""

    model: weakref.ref[Layer]
    order: int = field(default_factory=itertools.count().__next__)  # which decides the models' prefixes


@dataclass
class _Step:
    span: StepSpan
    before: set[Hashable]  # the passes of the step before it
    #: For each of its passes, the place where it began and the models that it began with.
    passes: set[Hashable] = field(default_factory=set)
    updated: bool = False  # an optimizer has run in it


@dataclass(kw_only=True)
class ScriptLoops:
    in_keras_step: Callable[[], bool]
    watchers: Watchers
    stepper: Stepper
    expected: ExpectedTaps
    _step: _Step | None = None  # the latest
    #: The `id` of each model that the script has called, under a tape or not.
    _models: set[int] = field(default_factory=set)
    _passes: set[Hashable] = field(default_factory=set)  # of all steps
    _tape_place: Hashable = None  # of the latest outermost eager tape
    _in_pass: bool = False  # that tape has seen a model, and no optimizer has run since
    _depth: int = 0
    _untaped_depth: int = 0

    def tape(self, enter: Original, tape: tf.GradientTape) -> Nest:
        if tf.executing_eagerly() and not internals.is_taping():
            self._tape_place, self._in_pass = _place(), False
        return enter(tape)

    def layer(self, call: Original, layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
        if self._depth or self.in_keras_step() or not hasattr(layer, "train_step"):
            return call(layer, *args, **kwargs)
        if keras_internals.has_symbolic((args, kwargs)):
            return call(layer, *args, **kwargs)
        self._models.add(id(layer))
        if not internals.is_taping():
            if not tf.executing_eagerly() and not self._untaped_depth:
                note(Trace(marks={_Calls(weakref.ref(layer))}))
            self._untaped_depth += 1
            try:
                return call(layer, *args, **kwargs)
            finally:
                self._untaped_depth -= 1
        self.watchers.fitting(layer)
        if tf.executing_eagerly():
            self._under_tape(frozenset({_Trains(id(layer))}))
        else:
            note(Trace(marks={_Trains(id(layer))}))
        self._depth += 1
        try:
            return self.within_step(call, layer, *args, **kwargs)
        finally:
            self._depth -= 1

    def within_step(self, original: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        """Around each part of an eager step: the model, the loss, the backward pass and the optimizer."""
        clock, step = self.stepper.clock, self._step
        resuming = tf.executing_eagerly() and clock.current() is None
        with clock.resumed(step.span) if step and resuming else contextlib.nullcontext():
            return original(*args, **kwargs)

    def loss(self, call: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        return self.within_step(call, *args, **kwargs) if internals.is_taping() else call(*args, **kwargs)

    def gradient(self, original: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        if not self.watchers.all and not self.expected.any_offered:
            self.stepper.diagnostics.warn(_NOTHING)
        return self.within_step(original, *args, **kwargs)

    def apply(self, original: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        if not tf.executing_eagerly():
            note(Trace(marks={_APPLIES}))
        elif self._step is not None:
            self._step.updated, self._in_pass = True, False
        return self.within_step(original, *args, **kwargs)

    def function(
        self, run: Original, function: ConcreteFunction, inputs: list[Tensor], captures: list[Tensor]
    ) -> Nest:
        trace, clock = trace_of(function.graph), self.stepper.clock
        marks = set() if trace is None else trace.marks
        models = frozenset(mark for mark in marks if isinstance(mark, _Trains))
        if internals.is_taping() and not self._depth and not self.in_keras_step():
            models |= self._now_under_tape(marks)
        if _APPLIES in marks and not models:
            return self.apply(run, function, inputs, captures)
        if not models or not tf.executing_eagerly() or clock.current() is not None:
            return run(function, inputs, captures)
        if internals.is_taping():  # the function is only a forward pass
            self._under_tape(models)
            return self.within_step(run, function, inputs, captures)
        step = self._begin_pass(_place(), models)
        step.updated |= _APPLIES in marks
        try:
            result = run(function, inputs, captures)
        except BaseException as error:
            self.stepper.end(step.span, error)
            raise
        self.stepper.end(step.span, None)
        return result

    def _now_under_tape(self, marks: set[object]) -> frozenset[_Trains]:
        """Watches the models of a function that was first called with no tape. That has it traced again."""
        called = sorted((mark for mark in marks if isinstance(mark, _Calls)), key=lambda mark: mark.order)
        models = [model for mark in called if (model := mark.model()) is not None]
        for model in models:
            self.watchers.fitting(model)
        trains = frozenset(_Trains(id(model)) for model in models)
        if trains and not tf.executing_eagerly():
            note(Trace(marks=set(trains)))
        return trains

    def _under_tape(self, models: frozenset[_Trains]) -> None:
        if not self._in_pass and self.stepper.clock.current() is None:
            self._in_pass = True
            self.stepper.end(self._begin_pass(self._tape_place, models).span, None)

    def _begin_pass(self, place: Hashable, models: frozenset[_Trains]) -> _Step:
        """Gives the step that the pass belongs to, which is then running."""
        clock, step, key = self.stepper.clock, self._step, (place, models)
        if (
            step is None
            or clock.train_step != step.span.first  # `fit` or `capture.step` has come between
            or key in step.passes
            or (key not in self._passes and step.passes == step.before)  # the script has left its loop
            or (step.updated and len(self._models) == 1)  # nothing else is left to train, wherever this is
        ):
            step = self._step = _Step(clock.begin("train", marked=True), step.passes if step else set())
        else:
            clock.reopen(step.span)
        step.passes.add(key)
        self._passes.add(key)
        return step


def _place() -> Hashable:
    """The lines that lead here. TensorFlow's are left out, since a function's first call takes another way."""
    return tuple(
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(None)
        if internals.function_of(frame)[0].partition(".")[0] not in ("tensorflow", "capture")
    )

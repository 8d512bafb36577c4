"""For `capture run`: finds the models that a hand-written loop trains, and its steps, with no help from the script.

A model is trained if it is called under a tape. A compiled step is a call of a function in which that happens. An eager
one lasts from such a call until the first after a backward pass or an optimizer's step.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import tensorflow as tf

from capture._core.nests import Nest
from capture._keras.types import Layer
from capture._keras.watch.thread_state import KerasState
from capture._keras.watch.watchers import Watchers
from capture._runtime.expected import ExpectedTaps
from capture._runtime.patches import Original
from capture._runtime.steps import StepSpan
from capture._tf import internals
from capture._tf.device.trace import Trace, note, trace_of
from capture._tf.internals import ConcreteFunction, Tensor
from capture._tf.step import Stepper

_TRAINS, _APPLIES = object(), object()  # mark a trace
_NOTHING = (
    "The script has taken a gradient, and nothing has been recorded, because it called no Keras model under that tape. "
    "Add capture.watch for a tf.Module, or capture.tap for any tensor, to the script."
)


@dataclass
class ScriptLoops:
    _state: KerasState
    _watchers: Watchers
    _stepper: Stepper
    _expected: ExpectedTaps
    _span: StepSpan | None = None  # the latest eager step
    _after_backward: bool = False
    _depth: int = 0

    def layer(self, call: Original, layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
        in_keras = self._state.weights_in_step is not None
        if self._depth or in_keras or not hasattr(layer, "train_step") or not internals.is_taping():
            return call(layer, *args, **kwargs)
        self._watchers.fitting(layer)
        if tf.executing_eagerly():
            self._begin_eager_step()
        else:
            note(Trace(marks={_TRAINS}))
        self._depth += 1
        try:
            return self.within_step(call, layer, *args, **kwargs)
        finally:
            self._depth -= 1

    def within_step(self, original: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        """Around each part of an eager step: the model, the loss, the backward pass and the optimizer."""
        clock = self._stepper.clock
        resuming = tf.executing_eagerly() and self._span is not None and clock.current() is None
        with clock.resumed(self._span) if resuming else contextlib.nullcontext():
            return original(*args, **kwargs)

    def loss(self, call: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        return self.within_step(call, *args, **kwargs) if internals.is_taping() else call(*args, **kwargs)

    def gradient(self, original: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        if not self._watchers.all and not self._expected.any_offered:
            self._stepper.diagnostics.warn(_NOTHING)
        gradients = self.within_step(original, *args, **kwargs)
        # Asked afterwards, since a tape that is not persistent stops when its gradient is taken inside its block.
        self._after_backward = not internals.is_taping() or self._after_backward
        return gradients

    def apply(self, original: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        if tf.executing_eagerly():
            self._after_backward = True
        else:
            note(Trace(marks={_APPLIES}))
        return self.within_step(original, *args, **kwargs)

    def function(
        self, run: Original, function: ConcreteFunction, inputs: list[Tensor], captures: list[Tensor]
    ) -> Nest:
        trace, clock = trace_of(function.graph), self._stepper.clock
        if trace is not None and _APPLIES in trace.marks and _TRAINS not in trace.marks:
            return self.apply(run, function, inputs, captures)
        if (
            trace is None
            or _TRAINS not in trace.marks
            or not tf.executing_eagerly()
            or clock.current() is not None
        ):
            return run(function, inputs, captures)
        if internals.is_taping():  # the function is only a forward pass
            self._begin_eager_step()
            return self.within_step(run, function, inputs, captures)
        # An optimizer that is then called eagerly belongs to this step.
        span = self._span = clock.begin("train", marked=True)
        self._after_backward = True
        try:
            result = run(function, inputs, captures)
        except BaseException as error:
            self._stepper.end(span, error)
            raise
        self._stepper.end(span, None)
        return result

    def _begin_eager_step(self) -> None:
        clock = self._stepper.clock
        if clock.current() is None and (self._span is None or self._after_backward):
            self._span, self._after_backward = clock.begin("train", marked=True), False
            self._stepper.end(self._span, None)

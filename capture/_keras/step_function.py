"""Goes around a model's `train_function`, `test_function` or `predict_function` during a session."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks import features
from capture._hooks.attributes import Hooks, unconverted
from capture._hooks.features import Feature
from capture._keras import internals
from capture._keras.overrides import held
from capture._keras.retracing import StepTaps
from capture._keras.types import Model
from capture._keras.watch.watchers import Watchers
from capture._replay.keeper import StepKeeper
from capture._runtime.steps import Stepper
from capture._tf import buffer_ops, pending
from capture._tf import internals as tf_internals
from capture._tf.op_watch import OpWatches
from capture._tf.retracing import Retraces
from capture._tf.snapshots import trace_step
from capture._tf.tapping import Tapper
from capture._tf.trace import Trace, current_target, note, trace_of

#: Keras's word for each mode.
PHASES = {"train": "train", "test": "eval", "predict": "predict"}


class StepFunction:
    """Makes each call one step, or with `steps_per_execution`, as many as the call's replicas count."""

    def __init__(
        self,
        stepper: Stepper,
        retraces: Retraces,
        watchers: Watchers,
        op_watches: OpWatches,
        tapper: Tapper,
        replay: StepKeeper | None,
        taps: Callable[[Model, bool], StepTaps],
        model: Model,
        phase: str,
    ) -> None:
        self._stepper: Stepper | None = stepper
        self._marks, self._watchers, self._tapper = retraces.marks, watchers, tapper
        self._op_watches = op_watches
        self._replay = replay if phase == "train" and not internals.has_coordinator(model) else None
        self._model, self._phase = weakref.ref(model), phase
        #: The model's own. It keeps its traces, those that it makes in the session too.
        self._function = getattr(model, f"{phase}_function")
        if phase == "train":
            watchers.fitting(model)
        self._several = internals.steps_per_call(model) != (1, False)
        self._counts = False  # whether its traces are known to count their steps
        self._taps, self._hooks = taps(model, phase == "train"), Hooks()
        if internals.has_coordinator(model):
            features.need(Feature.TRACED_TAPS)  # it may have to be traced again before it is scheduled
        self._compiled, cells = internals.parts_of_step_function(model, self._function)
        for function in self._compiled:
            retraces.follow(function, self._taps)
        for cell in cells:
            self._hooks.fill(cell, self._own_step(cell.cell_contents))
        setattr(model, f"{phase}_function", self)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        stepper, model = self._stepper, self._model()
        if stepper is None:
            return self._function(*args, **kwargs)
        if self._replay is not None:
            self._replay.follow(model)
        # Keras looks up `train_step` and its kin either when it makes the function or when it traces it.
        with held(model, f"{self._phase}_step", self._own_step):
            inside = stepper.clock.here.steps
            if not tf.executing_eagerly() or (inside is not None and inside.marked):
                return self._function(*args, **kwargs)
            planned = internals.steps_per_call(model)[0] if self._several else 1
            uncounted = self._several and not self._counts and self._phase == "train"
            before = internals.updates_so_far(model) if uncounted else None
            steps = stepper.clock.begin(PHASES[self._phase], planned=planned)
            try:
                result = self._function(*args, **kwargs)
                self._counts = bool(steps.finished)
                if before is not None and not steps.finished:
                    steps.finish(0, min((internals.updates_so_far(model) or 0) - before, planned) or planned)
            except BaseException as error:
                stepper.end(steps, error)
                raise
            stepper.end(steps, None)
            return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def restore(self) -> None:
        """Gives the model its function back, unless that can't run outside a session."""
        model, name = self._model(), f"{self._phase}_function"
        self._hooks.restore()
        self._stepper = None
        del self._taps, self._watchers, self._op_watches, self._tapper, self._replay
        if model is not None and getattr(model, name) is self:
            traces = [trace_of(one.graph) for f in self._compiled for one in tf_internals.traces_of(f)]
            freed = any(buffer.invalidated for trace in traces if trace for buffer in trace.buffers)
            setattr(model, name, None if freed else self._function)

    def _own_step(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return unconverted(lambda data: self._run_step(step, data))

    def _run_step(self, step: Callable[[Any], Any], data: Nest) -> Any:
        stepper, autograph = self._stepper, tf.__internal__.autograph
        assert stepper is not None
        converted = autograph.tf_convert(step, autograph.control_status_ctx(), convert_by_default=False)
        model = self._model()

        def run(data: Nest) -> Nest:
            with self._op_watches.keras_step(model, trains=self._phase == "train"):
                return converted(data)

        traced = self._replay is not None and not tf.executing_eagerly()
        own = functools.partial(trace_step, self._tapper, run) if traced else run
        result = self._watchers.keras_step(model, own, data, has_logs=self._phase != "predict")
        if not tf.executing_eagerly():
            note(Trace(marks=set(self._marks)))
        if self._several:
            placement = self._tapper.placement()
            if not tf.executing_eagerly():
                pending.flush_all()
                buffer_ops.tick(current_target(placement))
            elif (steps := stepper.clock.current()) is not None:
                steps.finish(placement.homes[0].replica, 1)
        return result

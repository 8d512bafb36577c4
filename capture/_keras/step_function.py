"""Goes around a model's `train_function`, `test_function` or `predict_function` during a session."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._keras import internals
from capture._keras.overrides import held
from capture._keras.retracing import StepTaps
from capture._runtime.patches import Patches, unconverted
from capture._tf import internals as tf_internals
from capture._tf.device import epilogue, pending
from capture._tf.device.target import current_target
from capture._tf.device.trace import Trace, note, trace_of

if TYPE_CHECKING:
    from capture._recording import Recording

#: Keras's word for each mode.
PHASES = {"train": "train", "test": "eval", "predict": "predict"}


class StepFunction:
    """Makes each call one step, or with `steps_per_execution`, as many as the call's replicas count."""

    def __init__(self, recording: Recording, model: Any, phase: str) -> None:
        self._recording: Recording | None = recording
        self._model, self._phase = weakref.ref(model), phase
        #: The model's own. It keeps its traces, those that it makes in the session too.
        self._function = getattr(model, f"{phase}_function")
        self._several = internals.steps_per_call(model) != (1, False)
        self._counts = False  # whether its traces are known to count their steps
        self._taps, self._patches = StepTaps(recording, model, trains=phase == "train"), Patches()
        self._compiled, cells = internals.parts_of_step_function(model, self._function)
        for function in self._compiled:
            recording.retraces.follow(function, self._taps)
        for cell in cells:
            self._patches.fill(cell, self._own_step(cell.cell_contents))
        setattr(model, f"{phase}_function", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording, model = self._recording, self._model()
        if recording is None:
            return self._function(*args, **kwargs)
        # Keras looks up `train_step` and its kin either when it makes the function or when it traces it.
        with held(model, f"{self._phase}_step", self._own_step):
            inside = recording.clock.here.steps
            if not tf.executing_eagerly() or (inside is not None and inside.marked):
                return self._function(*args, **kwargs)
            planned = internals.steps_per_call(model)[0] if self._several else 1
            uncounted = self._several and not self._counts and self._phase == "train"
            before = internals.updates_so_far(model) if uncounted else None
            steps = recording.clock.begin(PHASES[self._phase], planned=planned)
            try:
                result = self._function(*args, **kwargs)
                self._counts = bool(steps.finished)
                if before is not None and not steps.finished:
                    steps.finish(0, min((internals.updates_so_far(model) or 0) - before, planned) or planned)
            except BaseException as error:
                recording.end_steps(steps, error)
                raise
            recording.end_steps(steps, None)
            return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def restore(self) -> None:
        """Gives the model its function back, unless that can't run outside a session."""
        model, name = self._model(), f"{self._phase}_function"
        self._patches.restore()
        self._recording = None
        del self._taps
        if model is not None and getattr(model, name) is self:
            traces = [trace_of(one.graph) for f in self._compiled for one in tf_internals.traces_of(f)]
            buffers = [buffer for trace in traces if trace for buffer in trace.buffers]
            bound = any(buffer.invalidated or internals.has_coordinator(model) for buffer in buffers)
            setattr(model, name, None if bound else self._function)

    def _own_step(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return unconverted(lambda data: self._run_step(step, data))

    def _run_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        recording, autograph = self._recording, tf.__internal__.autograph
        assert recording is not None
        converted = autograph.tf_convert(step, autograph.control_status_ctx(), convert_by_default=False)
        with recording.watchers.keras_step(self._model(), data) as data:
            result = converted(data)
        if not tf.executing_eagerly():
            note(Trace(marks=set(recording.marks)))
        if self._several:
            placement = recording.tapper.placement()
            if not tf.executing_eagerly():
                pending.flush_all()
                epilogue.tick(current_target(placement))
            elif (steps := recording.clock.current()) is not None:
                steps.finish(placement.homes[0].replica, 1)
        return result

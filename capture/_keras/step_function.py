"""Stands in for a model's `train_function`, `test_function` or `predict_function` during a session."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._keras import internals
from capture._overrides import held
from capture._patches import unconverted
from capture._tf.device import epilogue, pending
from capture._tf.device.target import current_target

if TYPE_CHECKING:
    from capture._recording import Recording

#: Keras's word for each mode.
PHASES = {"train": "train", "test": "eval", "predict": "predict"}


class StepFunction:
    """Makes each call one step, or with `steps_per_execution`, as many as the call's replicas count."""

    def __init__(
        self, recording: Recording, model: Any, phase: str, make: Callable[..., Any], before: Any
    ) -> None:
        self._recording, self._model, self._phase, self._make = recording, weakref.ref(model), phase, make
        #: The function that the model had, which it gets back.
        self.before = before
        self._build(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording, model = self._recording, self._model()
        if self._watches != recording.watchers.count:
            self._build(model)
        with self._own_step(model):
            inside = recording.clock.here.steps
            if not tf.executing_eagerly() or (inside is not None and inside.marked):
                return self._function(*args, **kwargs)
            planned = internals.steps_per_call(model)[0] if self._several else 1
            steps = recording.clock.begin(PHASES[self._phase], planned=planned)
            try:
                result = self._function(*args, **kwargs)
            except BaseException as error:
                recording.end_steps(steps, error)
                raise
            recording.end_steps(steps, None)
            return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def _build(self, model: Any) -> None:
        """Makes Keras forget its trace, which may lack this session's taps."""
        self._watches = self._recording.watchers.count
        self._several = internals.steps_per_call(model) != (1, False)
        with self._own_step(model):
            self._make(model, force=True)
        self._function = getattr(model, f"{self._phase}_function")
        setattr(model, f"{self._phase}_function", self)

    def _own_step(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """Keras looks up `train_step` and its kin either when it makes the function or when it traces it."""
        return held(
            model,
            f"{self._phase}_step",
            lambda step: unconverted(lambda data: self._run_step(model, step, data)),
        )

    def _run_step(self, model: Any, step: Callable[[Any], Any], data: Any) -> Any:
        recording, autograph = self._recording, tf.__internal__.autograph
        converted = autograph.tf_convert(step, autograph.control_status_ctx(), convert_by_default=False)
        with recording.watchers.keras_step(model, data) as data:
            result = converted(data)
        if self._several:
            placement = recording.tapper.placement()
            if not tf.executing_eagerly():
                pending.flush_all()
                epilogue.tick(current_target(placement))
            elif (steps := recording.clock.current()) is not None:
                steps.finish(placement.homes[0].replica, 1)
        return result

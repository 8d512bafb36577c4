"""Keras's step functions on TensorFlow, where each is a closure around one or two `tf.function`s.

A session puts a `StepFunction` in place of a model's `train_function`, `test_function` or `predict_function`. That
counts the steps, has the watches go around each replica's step, and has earlier traces made again (`keras_retracing`).
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks import features
from capture._hooks.attributes import Hooks, Original, unconverted
from capture._hooks.features import Feature
from capture._keras import PHASES, Model
from capture._keras import internals as keras_internals
from capture._keras.epochs import has_coordinator, updates_so_far
from capture._keras.watch import Watchers
from capture._replay.keeper import StepKeeper
from capture._runtime.steps import Stepper
from capture._tf import buffer_ops, internals, multi_worker, pending
from capture._tf.keras_retracing import StepTaps
from capture._tf.op_watch import OpWatches
from capture._tf.retracing import Retraces
from capture._tf.snapshots import trace_step
from capture._tf.tapping import Tapper
from capture._tf.trace import Trace, current_target, note, trace_of


@dataclass(frozen=True, kw_only=True)
class StepFunctions:
    """Wraps each step function that a model makes or uses in the session."""

    stepper: Stepper
    retraces: Retraces
    watchers: Watchers
    op_watches: OpWatches
    tapper: Tapper
    replay: StepKeeper | None
    _all: weakref.WeakSet[StepFunction] = field(default_factory=weakref.WeakSet)

    def make(self, phase: str, make: Original, model: Model, force: bool = False) -> StepFunction:
        current = getattr(model, f"{phase}_function")
        if self.replay is not None and phase == "train":
            self.replay.begin_fit()
        if isinstance(current, StepFunction) and not force:
            return current
        multi_worker.notice(model)
        make(model, force=force)
        function = StepFunction(self, model, phase)
        self._all.add(function)
        return function

    def restore(self) -> None:
        for function in list(self._all):
            function.restore()


class StepFunction:
    """Makes each call one step, or with `steps_per_execution`, as many as the call's replicas count."""

    def __init__(self, session: StepFunctions, model: Model, phase: str) -> None:
        self._session: StepFunctions | None = session
        self._replay = session.replay if phase != "predict" and not has_coordinator(model) else None
        self._model, self._phase = weakref.ref(model), phase
        #: The model's own. It keeps its traces, those that it makes in the session too.
        self._function = getattr(model, f"{phase}_function")
        if phase == "train":
            session.watchers.fitting(model)
        self._several = steps_per_call(model) != (1, False)
        self._counts = False  # whether its traces are known to count their steps
        self._taps = StepTaps(
            retraces=session.retraces,
            watchers=session.watchers,
            op_watches=session.op_watches,
            model=weakref.ref(model),
            trains=phase == "train",
            is_kept=self._replay is not None,
        )
        self._hooks = Hooks()
        if has_coordinator(model):
            features.need(Feature.TRACED_TAPS)  # it may have to be traced again before it is scheduled
        self._compiled, cells = _parts_of(model, self._function)
        for function in self._compiled:
            session.retraces.follow(function, self._taps)
        for cell in cells:
            self._hooks.fill(cell, self._own_step(cell.cell_contents))
        self._looks_up_step = not cells
        setattr(model, f"{phase}_function", self)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        session, model = self._session, self._model()
        if session is None:
            return self._function(*args, **kwargs)
        if self._replay is not None:
            self._replay.follow(model)
        if not self._looks_up_step:
            return self._count_steps(session.stepper, model, args, kwargs)
        # Keras looks up `train_step` or its kin as it traces. The user's own calls of that are no steps.
        with Hooks() as hooks:
            hooks.share(self, lambda shared: shared.replace(model, f"{self._phase}_step", self._own_step))
            return self._count_steps(session.stepper, model, args, kwargs)

    def _count_steps(self, stepper: Stepper, model: Model, args: Nest, kwargs: Nest) -> Nest:
        inside = stepper.clock.here.steps
        if not tf.executing_eagerly() or (inside is not None and inside.marked):
            return self._function(*args, **kwargs)
        planned = steps_per_call(model)[0] if self._several else 1
        uncounted = self._several and not self._counts and self._phase == "train"
        before = updates_so_far(model) if uncounted else None
        steps = stepper.clock.begin(PHASES[self._phase], planned=planned)
        try:
            result = self._function(*args, **kwargs)
            self._counts = bool(steps.finished)
            if before is not None and not steps.finished:
                steps.finish(0, min((updates_so_far(model) or 0) - before, planned) or planned)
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
        self._session = None
        del self._taps, self._replay
        if model is not None and getattr(model, name) is self:
            traces = [trace_of(one.graph) for f in self._compiled for one in internals.traces_of(f)]
            freed = any(buffer.invalidated for trace in traces if trace for buffer in trace.buffers)
            setattr(model, name, None if freed else self._function)

    def _own_step(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return unconverted(lambda data: self._run_step(step, data))

    def _run_step(self, step: Callable[[Any], Any], data: Nest) -> Any:
        session, model, converted = self._session, self._model(), internals.as_users(step)
        assert session is not None

        def run(data: Nest) -> Nest:
            with session.op_watches.keras_step(model, trains=self._phase == "train"):
                return converted(data)

        traced = self._replay is not None and not tf.executing_eagerly()
        own = functools.partial(trace_step, session.tapper, run) if traced else run
        result = session.watchers.keras_step(model, own, data, mode=PHASES[self._phase])
        if not tf.executing_eagerly():
            note(Trace(marks=set(session.retraces.marks)))
        if self._several:
            placement = session.tapper.placement()
            if not tf.executing_eagerly():
                pending.flush_all()
                buffer_ops.tick(current_target(placement))
            elif (steps := session.stepper.clock.current()) is not None:
                steps.finish(placement.homes[0].replica, 1)
        return result


def steps_per_call(model: Model) -> tuple[int, bool]:
    """The most steps that the next call of the model's step function runs, and whether Keras may change that."""
    if not keras_internals.is_legacy(model):
        return int(model.steps_per_execution or 1), False
    steps = 1 if model._steps_per_execution is None else int(model._steps_per_execution.numpy())
    tuned = bool(model.autotune_steps_per_execution)  # by another thread, at any time
    return steps * (1 + tuned), tuned


def _parts_of(model: Model, function: Original) -> tuple[list[Any], list[CellType]]:
    """The `tf.function`s in what `make_train_function` or its kin made, and where Keras 3 holds the step in it."""
    legacy = keras_internals.is_legacy(model)
    functions, cells, waiting, seen = [], {}, [function], set()
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tf.types.experimental.PolymorphicFunction):
            functions.append(part)
            waiting.append(part.python_function)
        elif inspect.isfunction(part):
            for name, cell in zip(part.__code__.co_freevars, part.__closure__ or (), strict=True):
                if name == "step_function" and not legacy:
                    cells[id(cell)] = cell
                else:
                    with contextlib.suppress(ValueError):  # the cell is empty
                        waiting.append(cell.cell_contents)
    return functions, list(cells.values())


def is_loss_scale(variable: tf.Variable) -> bool:
    return variable.name.rpartition("/")[2].partition(":")[0] in ("dynamic_scale", "current_loss_scale")

"""Keras's step functions on JAX, where each takes the state and an iterator, and returns its logs and the new state.

A session has a model make each of them again, around a step that the watches see. It puts a `StepFunction` in its
place, which counts the steps.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax

from capture._core.errors import CaptureError
from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._jax import primitives, values
from capture._jax.calls import MixedSteps
from capture._jax.primitives import Mark, Site
from capture._jax.snapshots import Snapshots, flat, state_of
from capture._keras import PHASES, Model, internals
from capture._keras.batch import split_ids
from capture._keras.watch import Watchers
from capture._runtime.signals import DeferredSignals
from capture._runtime.steps import Stepper, StepSpan


@dataclass(frozen=True, kw_only=True)
class StepFunctions:
    """Wraps each step function that a model makes or uses in the session."""

    stepper: Stepper
    signals: DeferredSignals
    watchers: Watchers
    snapshots: Snapshots | None
    _all: weakref.WeakSet[StepFunction] = field(default_factory=weakref.WeakSet)

    def make(self, phase: str, make: Original, model: Model, force: bool = False) -> None:
        earlier = getattr(model, f"{phase}_function")
        if self.snapshots is not None and phase == "train":
            self.snapshots.keeper.begin_fit()
        if force or not isinstance(earlier, StepFunction):
            self._all.add(StepFunction(self, model, phase, make, None if force else earlier))

    def restore(self) -> None:
        for function in list(self._all):
            function.restore()


class StepFunction:
    """Makes each call one step, or with `steps_per_execution`, as many as it runs."""

    def __init__(
        self, session: StepFunctions, model: Model, phase: str, make: Original, earlier: Original | None
    ) -> None:
        self._session: StepFunctions | None = session
        self._snapshots = None if phase == "predict" else session.snapshots
        self._model, self._name, self._mode = model, f"{phase}_function", PHASES[phase]
        if phase == "train":
            session.watchers.fitting(model)

        def around_step(make_function: Original, step: Original, *args: object, **kwargs: object) -> Nest:
            return make_function(functools.wraps(step)(functools.partial(self._step, step)), *args, **kwargs)

        with Hooks() as hooks:
            hooks.wrap(model, "_make_function", around_step, this_thread=True)
            make(model, force=True)
        self._function = getattr(model, self._name)
        self._afterwards = earlier or self._function  # the earlier one has been compiled already
        setattr(model, self._name, self)

    def __call__(self, state: Nest, iterator: Iterator[Nest]) -> Nest:
        if self._session is None:
            return self._function(state, iterator)
        first, results = next(iterator), []
        try:
            with self._session.signals, self._steps(self._session.stepper) as span:
                results.append(self._call(state, first, iterator, span))
        except BaseException:
            for _, new_state in results:
                self._hand_back(new_state)
            raise
        return results[0]

    @contextlib.contextmanager
    def _steps(self, stepper: Stepper) -> Iterator[StepSpan]:
        if (inside := stepper.clock.here.steps) is not None and inside.marked:
            yield inside
            return
        span = stepper.clock.begin(self._mode, planned=self._model.steps_per_execution)
        try:
            yield span
        except BaseException as error:
            stepper.end(span, error)
            raise
        stepper.end(span, None)

    def restore(self) -> None:
        self._session = self._snapshots = None
        if getattr(self._model, self._name) is self:
            setattr(self._model, self._name, self._afterwards)

    def _call(self, state: Nest, first: Nest, rest: Iterator[Nest], span: StepSpan) -> Nest:
        if snapshots := self._snapshots:
            snapshots.before_call(self._model, self._mode, state, span)
        try:
            try:
                result = self._function(state, itertools.chain([first], rest))
            except MixedSteps:
                result = self._function(state, iter([_one_by_one(first)]))
        except Exception as error:
            if snapshots and snapshots.keeper.windows and not isinstance(error, CaptureError | Warning):
                snapshots.keeper.after_error(span)
            raise
        if snapshots:
            snapshots.after_call(result[1])
        return result

    def _hand_back(self, state: Nest) -> None:
        """The step has used up the old state, so if Keras is not to get the new one, the model has no weights."""
        for variable, value in zip(flat(state_of(self._model, self._mode)), flat(state), strict=True):
            variable.assign(value)
        self._model._jax_state_synced = True

    def _step(self, step: Original, state: Nest, data: Nest) -> Nest:
        if self._session is None:
            return step(state, data)
        result = watched_step(
            self._model, self._mode, step, state, data, self._session.watchers, self._snapshots
        )
        if self._model.steps_per_execution > 1:
            primitives.tap(Site(mark=Mark.STEP_END))
        return result


def watched_step(
    model: Model,
    mode: str,
    step: Original,
    state: Nest,
    data: Nest,
    watchers: Watchers | None,
    snapshots: Snapshots | None = None,
) -> tuple[Nest, Nest]:
    """`step(state, data)`, as the session sees it."""
    new_state = None

    def run(data: Nest) -> Nest:
        nonlocal new_state
        own = functools.partial(step, state, data)
        logs, new_state = snapshots.run_step(model, mode, own, state, data) if snapshots else own()
        return logs

    with values.in_step(zip(flat(state_of(model, mode)), flat(state), strict=True)):
        logs = watchers.keras_step(model, run, data, mode=mode) if watchers else run(split_ids(data)[0])
    return logs, new_state


def _one_by_one(batches: Nest) -> Nest:
    """What makes Keras call its step once for each of these stacked batches, as it does at the end of an epoch."""
    keras = internals.flavor("keras")
    assert keras is not None
    count = len(jax.tree.leaves(batches)[0])
    each = [jax.tree.map(lambda array, index=index: array[index], batches) for index in range(count)]
    return keras.private("trainers.data_adapters.data_adapter_utils").PartialBatchList(each)

"""`capture.replay` and `capture.explain`."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from capture._analysis.read.run import kept_steps_of
from capture._core.errors import CaptureWarning, ReplayError
from capture._core.nests import Nest
from capture._core.replay import Cause, KeptStep, StepInputs
from capture._core.sampling import whole
from capture._hooks.attributes import Hooks
from capture._keras import internals as keras_internals
from capture._keras.types import Model
from capture._replay.location import path_of
from capture._replay.origins import Origins
from capture._replay.replicas import run_in_turn
from capture._replay.target import Target
from capture._replay.wording import cause_of
from capture._runtime import active
from capture._runtime.steps import Stepper
from capture._runtime.steps import step as marked_step
from capture._store.replay import read_step
from capture._tf import step_state
from capture._tf.frames import unrecorded
from capture._tf.hooks import hook_custom_gradients, hook_eager_ops
from capture._tf.internals import Function

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

_FAULTS = ("raised", "nonfinite", "skipped")
_DRIFT = 0.01  # of a variable's norm, by which its sum may differ from the job's
_NOISE = 1e-5  # and by this much, since the gradient of a bias before a normalization is nothing but rounding


def replay(
    run: Run | str | os.PathLike[str],
    target: Model | Function,
    step: int | None = None,
    *,
    eager: bool = True,
) -> Nest:
    """Runs a kept step again, from the state that it began in and on its own batch.

    Inside a session the step is recorded under its own number, so anything can be watched after the fact.

    Args:
        run: A run that was recorded with `replay=`, or its path.
        target: The compiled Keras model, or the `tf.function` that your loop called inside `capture.step()`. It is
            left in the state that the step leaves.
        step: One of `run.replayable`. By default, the first.
        eager: Run it eagerly, so that `print` and `breakpoint()` see real values. Otherwise it is compiled as it was
            in the job.

    Returns:
        What the step returns.

    Example:
        >>> w = tf.Variable(1.0)
        >>> train = tf.function(lambda x: w.assign_add(x))
        >>> with capture.session("runs/replay", replay=[1]):
        ...     for x in (10.0, 100.0, 1000.0):
        ...         with capture.step():
        ...             _ = train(tf.constant(x))
        >>> float(capture.replay("runs/replay", train))
        111.0
    """
    kept, ready = _load(run, target, step)
    if doubt := unrecorded(_run_forward, kept, ready):
        warnings.warn(
            f"Step {kept.steps[-1].number} may not go as it did in the job: {doubt}", CaptureWarning, 2
        )
    stepper = active.get(Stepper)
    marking = stepper is not None and stepper.clock.here.steps is None
    with marked_step(kept.steps[-1].number) if marking else contextlib.nullcontext():
        ready.forget_traces()  # they have no taps
        return _run(ready, kept.steps[-1], eager=eager)


def explain(
    run: Run | str | os.PathLike[str], target: Model | Function, step: int | None = None
) -> Cause | None:
    """Finds the op, layer, line and examples that made a kept step's first NaN or Inf, or that made it raise.

    Args:
        run: A run that was recorded with `replay=`, or its path.
        target: The compiled Keras model, or the `tf.function` that your loop called inside `capture.step()`. It is
            left as it was found.
        step: One of `run.replayable`. By default, the first.

    Returns:
        A `Cause`, or `None` if no bad value reaches the loss or a variable.

    Raises:
        ReplayError: The step went wrong in the job and doesn't now, or the other way round. No cause is guessed.

    Example:
        >>> w = tf.Variable(1.0)
        >>> train = tf.function(lambda x: w.assign_add(tf.reduce_sum(tf.math.log(x))))
        >>> with capture.session("runs/explain", replay=True, on_nonfinite="ignore"):
        ...     for x in ([1.0, 2.0], [3.0, -4.0]):
        ...         with capture.step():
        ...             _ = train(tf.constant(x))
        >>> cause = capture.explain("runs/explain", train)
        >>> cause.step, cause.op, cause.examples
        (1, 'Log', [1])
    """
    kept, ready = _load(run, target, step)
    before = ready.read()
    try:
        return unrecorded(_explain, kept, ready)
    finally:
        ready.write_all(before)


def _load(
    run: Run | str | os.PathLike[str], target: Model | Function, step: int | None
) -> tuple[KeptStep, Target]:
    files, steps, shown = kept_steps_of(run)
    if not steps:
        raise ValueError(
            f"{files.path} has no step to replay. Record with replay=True, which keeps the first step that goes "
            "wrong, or with replay=[numbers]."
        )
    number = min(shown or steps) if step is None else whole("step", step, least=0)
    if number not in steps:
        raise ValueError(f"Step {number} of {files.path} was not kept. The kept steps are {list(steps)}.")
    kept = read_step(files, number, steps[number])
    ready = unrecorded(Target, target, kept.steps[-1].shares[0], kept.compiled)
    ready.match(kept.state)
    replicas, shares = ready.strategy.num_replicas_in_sync, len(kept.steps[-1].shares)
    if replicas not in (1, shares):
        raise ValueError(
            f"The job had {shares} replicas, and `target` has {replicas}. Build it with no strategy."
        )
    return kept, ready


def _run(target: Target, step: StepInputs, *, eager: bool, begin: Callable[[int], object] = int) -> Nest:
    if len(step.shares) > target.strategy.num_replicas_in_sync:
        return run_in_turn(target, step.shares, begin)
    return target.run(step.shares, eager=eager)


def _run_forward(kept: KeptStep, target: Target) -> str:
    """Puts the target in the state that the kept step began in. Returns why that may not be the job's, if so."""
    target.write_all([variable.values for variable in kept.state])
    drifted = None
    for step in kept.steps:
        if step is kept.steps[-1]:
            drifted = _drifted(kept, target)
        for index, values in step.assigned.items():
            target.write(index, values)
        if step is not kept.steps[-1]:
            _run(target, step, eager=False)
    if kept.unreproducible:
        return f"it has {' and '.join(kept.unreproducible)}, whose results can't be had again."
    if drifted is not None:
        return f"after the steps before it, {drifted!r} is not as it was. The code, the device or some state differs."
    return ""


def _drifted(kept: KeptStep, target: Target) -> str | None:
    for index, expected in kept.sums_before.items():
        variable = target.variables[index]
        if variable.synchronization != tf.VariableSynchronization.ON_READ and math.isfinite(expected):
            (value,) = step_state.read(variable)
            found, size = (
                float(step_state.sums([value])[0]),
                np.linalg.norm(np.abs(value.numpy()).astype(float)),
            )
            if not abs(found - expected) <= _DRIFT * size + 1e-4 * abs(expected) + _NOISE:
                return kept.state[index].name
    return None


def _explain(kept: KeptStep, target: Target) -> Cause | None:
    doubt, step = _run_forward(kept, target), kept.steps[-1]
    origins = Origins([share.tensors for share in step.shares])
    with Hooks() as hooks:
        hook_eager_ops(hooks, origins.after_op)
        hook_custom_gradients(hooks, origins.custom_gradient)
        hooks.wrap(tf.GradientTape, "gradient", origins.gradient)
        keras_internals.show_whole_tracebacks(hooks)
        try:
            reached = origins.of(_run(target, step, eager=True, begin=origins.begin))
        except tf.errors.OpError as error:
            reached = [origins.of_error(error)]
        else:
            doubt = doubt and _judge_harm(kept, target, origins, doubt)
    reached += [*origins.in_losses, *origins.in_variables.values()]
    reached += origins.in_gradients if kept.reason == "skipped" else []
    if not reached:
        if kept.reason in _FAULTS:
            why = doubt or "the same state and batch give no bad value here. The device or the code differs."
            raise ReplayError(f"Step {step.number} does not reproduce, so no cause can be named: {why}")
        if doubt:
            warnings.warn(
                f"Step {step.number} may not have gone as it did in the job: {doubt}", CaptureWarning, 4
            )
        return None

    first = min(reached, key=lambda origin: (origin.given, origin.order))
    handle = first.variable or next((key for key, its in origins.in_variables.items() if its is first), None)
    variable = next(
        (
            n
            for n, v in enumerate(target.variables)
            if any(id(c.handle) == handle for c in step_state.components(v))
        ),
        None,
    )
    layers = first.location.layers
    if first.location.phase == "update":
        layers = next(
            (chain for chain in origins.layers.values() if keras_internals.owns(chain[-1], handle)), ()
        )
    return cause_of(
        step.number,
        origins.on_each_replica(first),
        step.shares,
        layer=path_of(layers, target.model),
        variable=None if variable is None else kept.state[variable].name,
        note=doubt and f"The replay did the same harm as the job's step, but was not exact: {doubt}",
    )


def _judge_harm(kept: KeptStep, target: Target, origins: Origins, doubt: str) -> str:
    """Where a replay is not exact, only the same harm shows that it went wrong as the job did."""
    bad = {
        index
        for index, variable in enumerate(target.variables)
        if any(id(copy.handle) in origins.in_variables for copy in step_state.components(variable))
    }
    same = bad == {index for index, total in kept.sums_after.items() if not math.isfinite(total)}
    if not same or (origins.in_losses and kept.reason not in _FAULTS):
        raise ReplayError(
            f"Step {kept.steps[-1].number} does not reproduce, so no cause can be named: {doubt}"
        )
    return doubt

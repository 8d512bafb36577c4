"""`capture.what_if`: runs kept steps twice, as they were and with one thing changed."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from capture._core.errors import ReplayError
from capture._core.sampling import whole
from capture._replay.rerun import UNKNOWN_DRIFT, Replay, other_loss
from capture._store.replay import Share, StepInputs

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

_TOLERANCE = 0.01  # of a loss or of the median one, which leaves room for another device's rounding


def what_if(
    run: Run | str | os.PathLike[str],
    target: object,
    step: int | None = None,
    *,
    skip: bool | Iterable[int] = False,
    learning_rate: float | None = None,
) -> pd.DataFrame:
    """Runs a kept step and those after it again, without a batch or some examples, or at another learning rate.

    Args:
        run: A run that was recorded with `replay=`, or its path.
        target: The compiled Keras model, or the `tf.function` that your loop called inside `capture.step()`. It is
            left as the changed steps leave it, so the job can go on from there.
        step: The first step to change: one of `run.replayable`, or the `step` of its `Cause`. By default, the step
            at fault.
        skip: `True` leaves out that step's batch, and a list leaves out those of its examples.
        learning_rate: The one to use from that step on.

    Returns:
        A DataFrame by `step`, with the `loss` as it happened and the loss of the `what_if`. A step that is left out
        has NaN there.

    Raises:
        ReplayError: With nothing changed, the steps don't give the losses that they gave in the job.

    Example:
        >>> w = tf.Variable(0.0)
        >>> @tf.function
        ... def train(x):
        ...     with tf.GradientTape() as tape:
        ...         loss = tf.reduce_mean((w - x) ** 2)
        ...     w.assign_sub(tape.gradient(loss, w) / 2)
        >>> with capture.session("runs/what_if", replay=True):
        ...     for step in range(42):
        ...         with capture.step():
        ...             train(tf.constant([9.0, 1.0] if step == 40 else [-1.0, 1.0]))
        >>> capture.what_if("runs/what_if", train, skip=[0]).to_dict("index")
        {40: {'loss': 41.0, 'what_if': 1.0}, 41: {'loss': 26.0, 'what_if': 2.0}}
    """
    if learning_rate is not None and not (
        isinstance(learning_rate, numbers.Real) and 0 <= learning_rate < math.inf
    ):
        raise ValueError(f"learning_rate must be a number of at least 0, not {learning_rate!r}.")
    if not isinstance(skip, bool | np.bool_ | Iterable) or isinstance(skip, str):
        raise TypeError(f"skip must be True or a list of the batch's rows, such as [3], not {skip!r}.")
    replay = Replay(run, target, step, or_earlier=True)
    if replay.kept.kind == "eval":
        raise ValueError(
            "The step at fault is one of validation, which changes no weights. Call capture.explain."
        )
    steps = [one for one in (*replay.kept.steps, *replay.later()) if step is None or one.number >= step]
    steps = steps[len(replay.kept.steps) - 1 :] if step is None else steps
    losses = [one.loss for one in steps if one.loss is not None]
    if len(losses) < len(steps):
        raise ReplayError(
            f"The loss of step {steps[0].number} was not recorded, so there is nothing to compare with. That takes a "
            "step which uses a GradientTape and was traced inside the session."
        )
    first = _without(replay, steps[0], skip)
    as_found = replay.read()
    with contextlib.ExitStack() as undo:
        undo.callback(replay.write, as_found)
        doubt, start = replay.run_earlier_steps(steps[0]), replay.read()
        if differs := other_loss(steps, _losses(replay, steps, steps[0].shares), _TOLERANCE):
            raise ReplayError(
                f"With nothing changed, {differs} So no result can be given: {doubt or UNKNOWN_DRIFT}"
            )
        replay.write(start)
        with contextlib.ExitStack() as stack:
            fixed = (
                ()
                if learning_rate is None
                else stack.enter_context(replay.rerun.learning_rate(learning_rate))
            )
            changed = _losses(replay, steps, first, fixed)
        undo.pop_all()
    index = pd.Index([one.number for one in steps], name="step")
    return pd.DataFrame({"loss": losses, "what_if": changed}, index)


def _without(replay: Replay, step: StepInputs, skip: bool | Iterable[int]) -> list[Share]:
    if not isinstance(skip, Iterable):
        return [] if skip else step.shares
    sizes = [replay.rerun.size(share) for share in step.shares]
    left_out = {whole("skip", row, least=0) for row in skip}
    if max(left_out, default=-1) >= sum(sizes):
        raise ValueError(
            f"skip names the example {max(left_out)}, and the batch of step {step.number} has {sum(sizes)}. It takes "
            "rows of the batch, as in `Cause.examples`, and not ids."
        )
    if len(left_out) in (0, sum(sizes)):
        return [] if left_out else step.shares
    owned = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    rows = [[row for row in own.tolist() if row not in left_out] for own in owned]
    if not all(rows):  # a replica with no example would have a mean of nothing
        rows = [part.tolist() for part in np.array_split([row for own in rows for row in own], len(rows))]
    return replay.rerun.select(step.shares, rows)


def _losses(
    replay: Replay, steps: Sequence[StepInputs], first: list[Share], fixed: Container[int] = ()
) -> list[float]:
    """`first` takes the place of the first step's batch. The variables with the keys `fixed` keep their values."""
    losses = []
    for step in steps:
        replay.assign(step, fixed)
        shares = first if step is steps[0] else step.shares
        losses.append(replay.rerun.measure(shares).loss if shares else math.nan)
    return losses

"""`capture.explain`: chooses the cause among the origins of a step's bad values, and puts it into words.

The back end follows each NaN and Inf from the op that made it. Many are harmless, as in a mask, so only one that
reaches the loss, a result or a variable can be the cause. A step that doesn't go wrong as it did in the job gets none.
"""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from capture._core.errors import CaptureWarning, ReplayError
from capture._core.record import Array
from capture._core.statistics import statistics
from capture._replay.backend import Origin, Origins
from capture._replay.examples import TooManyRuns, Trials, in_words
from capture._replay.explain_spike import explain_spike
from capture._replay.rerun import Replay
from capture._runtime.source import Place, code_at
from capture._store.replay import Cause

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

_FAULTS = ("raised", "nonfinite", "skipped")
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_MOST_RUNS = 128  # to establish the examples, each op by op


def explain(run: Run | str | os.PathLike[str], target: object, step: int | None = None) -> Cause | None:
    """Finds the op, layer, line and examples that made a kept step's first NaN or Inf, or that made it raise.

    For a loss spike, it finds whether the batch or an earlier update is to blame, and the examples and the layer.

    Args:
        run: A run that was recorded with `replay=`, or its path.
        target: The compiled Keras model, or the `tf.function` that your loop called inside `capture.step()`. It is
            left as it was found.
        step: One of `run.replayable`. By default, the step at fault: a NaN in training, else one in validation, else
            the first spike.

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
    replay = Replay(run, target, step)
    before = replay.read()
    try:
        return explain_spike(replay) if replay.kept.reason == "spike" else _explain(replay)
    finally:
        replay.write(before)


def _explain(replay: Replay) -> Cause | None:
    kept, step, doubt = replay.kept, replay.step, replay.run_earlier_steps(replay.step)
    replay.assign(step)
    trials = Trials(replay, lambda shares: _harmful(replay, replay.rerun.follow(shares)), _MOST_RUNS)
    origins = replay.rerun.follow(step.shares)
    if doubt and origins.raised is None and not _does_same_harm(replay, origins):
        raise ReplayError(f"Step {step.number} does not reproduce, so no cause can be named: {doubt}")
    reached = _harmful(replay, origins)
    if not reached:
        if kept.reason in _FAULTS:
            why = doubt or "the same state and batch give no bad value here. The device or the code differs."
            raise ReplayError(f"Step {step.number} does not reproduce, so no cause can be named: {why}")
        if doubt:
            warnings.warn(
                f"Step {step.number} may not have gone as it did in the job: {doubt}", CaptureWarning, 3
            )
        return None

    first = min(reached, key=Origin.blame)
    key = first.variable or next((key for key, its in origins.in_variables.items() if its is first), None)
    pairs = zip(kept.state, replay.variables, strict=True)
    layer = replay.rerun.layer_of(first.location, key)
    return _cause(
        replay,
        replace(first, leak=None) if origins.in_losses else first,
        _examples(trials, first),
        layer=layer,
        variable=next((state.name for state, variable in pairs if key in variable.keys), None),
        note=doubt and f"The replay did the same harm as the job's step, but was not exact: {doubt}",
    )


def _does_same_harm(replay: Replay, origins: Origins) -> bool:
    """Where a replay is not exact, only the same harm shows that it went wrong as the job did."""
    bad = {n for n, variable in enumerate(replay.variables) if origins.in_variables.keys() & variable.keys}
    same = bad == {index for index, total in replay.kept.sums_after.items() if not math.isfinite(total)}
    return same and (replay.kept.reason in _FAULTS or not origins.in_losses)


def _harmful(replay: Replay, origins: Origins) -> list[Origin]:
    """The origins of the bad values that reached what training goes on from, or if there are none, a result."""
    totals = {key for variable in replay.variables if variable.aggregation == "sum" for key in variable.keys}
    grave = [*filter(None, [origins.raised]), *origins.in_losses]
    grave += [origin for key, origin in origins.in_variables.items() if key not in totals]
    grave += origins.in_gradients if replay.kept.reason == "skipped" else []
    results = [origin for key, origin in origins.in_results if key not in replay.kept.allowed]
    return grave or results or ([] if replay.kept.allowed else list(origins.in_variables.values()))


def _examples(trials: Trials[list[Origin]], cause: Origin) -> list[int]:
    def has_cause(origins: list[Origin]) -> bool:
        return any(
            (one.op, one.location, one.key) == (cause.op, cause.location, cause.key) for one in origins
        )

    if cause.of_state:
        return []
    with contextlib.suppress(TooManyRuns):
        if trials.find_stand_ins(lambda origins: not origins) is not None:
            found = [row for row, origins in trials.search(bool).items() if has_cause(origins)]
            if found and not has_cause(trials.without(found)):
                return found
    return []


def _cause(
    replay: Replay, origin: Origin, examples: list[int], *, layer: str | None, variable: str | None, note: str
) -> Cause:
    """`variable` names what the op read or reached."""
    location = origin.location
    if location.phase == "input":
        holder = f"The input {origin.key!r}" if origin.key else "The batch"
        text = f"{holder} holds {'a' if origin.kind == 'NaN' else 'an'} {origin.kind}"
    else:
        if origin.kind not in ("NaN", "Inf"):
            text = f"{origin.op} failed"
        elif origin.variable is not None:
            text = f"{origin.op} read the first {origin.kind}, which {variable!r} held as the step began"
        else:
            text = f"{origin.op} made the first {origin.kind}"
        text += f", in {_PHASES[location.phase]}" + (f" of the layer {layer!r}" if layer else "")
        text += f", for the variable {variable!r}" if variable and location.phase == "update" else ""
    step, ids = replay.step.number, replay.ids(examples)
    mode: Literal["train", "eval"] = "eval" if replay.kept.kind == "eval" else "train"
    text += f", on {in_words(examples, ids)}" if examples else ""
    lines = [f"{'Eval step' if mode == 'eval' else 'Step'} {step}: {text}."]
    place = location.source or (origin.leak.source if origin.leak else None)
    lines += [_line(place)] if place else []
    if origin.leak is not None:
        elsewhere = origin.leak.source not in (None, place)
        lines.append(
            f"It doesn't reach the loss. It leaks through the backward pass{' of the line below' * elsewhere}, where "
            "even a gradient of 0 times it gives NaN. Replace it before that op, and not after."
        )
        lines += [_line(origin.leak.source)] if origin.leak.source and elsewhere else []
    lines += [] if origin.kind in ("NaN", "Inf") else [origin.kind]
    lines += [f"input {index}: {_describe(array)}" for index, array in enumerate(origin.inputs[:4])]
    source = place and ":".join(map(str, place))
    message = "\n  ".join([*lines, *filter(None, [note])])
    return Cause(step, origin.op, location.phase, layer, source, examples, message, ids, mode)


def _line(place: Place) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}  {code_at(place)}"


def _describe(array: Array) -> str:
    if array.dtype == object:
        return f"strings of shape {array.shape}"
    if not array.ndim:
        return f"{array.dtype.name} {array}"
    found = statistics(array[None])[0]
    counts = [
        f"{found[column]:,} {word}"
        for column, word in (("zeros", "zero"), ("nans", "NaN"), ("infs", "Inf"))
        if found[column]
    ]
    extremes = [] if np.isnan(found["min"]) else [f"from {found['min']:.4g} to {found['max']:.4g}"]
    return ", ".join([f"{array.dtype.name} {array.shape}", *extremes, *counts])

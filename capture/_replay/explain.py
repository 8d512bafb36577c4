"""`capture.explain`: chooses the cause among the origins of a step's bad values, and puts it into words.

The back end follows each NaN and Inf from the op that made it. Many are harmless, as in a mask, so only one that
reaches the loss, a result or a variable can be the cause. A step that doesn't go wrong as it did in the job gets none.
"""

from __future__ import annotations

import linecache
import math
import os
import warnings
from typing import TYPE_CHECKING

import numpy as np

from capture._core.errors import CaptureWarning, ReplayError
from capture._core.record import Array
from capture._core.statistics import statistics
from capture._replay.backend import Origin, Origins
from capture._replay.rerun import Replay
from capture._store.replay import Cause

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

_FAULTS = ("raised", "nonfinite", "skipped")
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_MOST_EXAMPLES = 8  # in a message


def explain(run: Run | str | os.PathLike[str], target: object, step: int | None = None) -> Cause | None:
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
    replay = Replay(run, target, step)
    before = [variable.read() for variable in replay.variables]
    try:
        return _explain(replay)
    finally:
        replay.write(before)


def _explain(replay: Replay) -> Cause | None:
    kept, step, doubt = replay.kept, replay.step, replay.run_earlier_steps()
    origins = replay.rerun.follow(step.shares)
    if doubt and origins.raised is None and not _does_same_harm(replay, origins):
        raise ReplayError(f"Step {step.number} does not reproduce, so no cause can be named: {doubt}")
    reached = [origins.raised] if origins.raised else origins.in_results
    reached = [*reached, *origins.in_losses, *origins.in_variables.values()]
    reached += origins.in_gradients if kept.reason == "skipped" else []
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
    return _cause(
        step.number,
        first,
        _examples(replay, first, origins),
        layer=replay.rerun.layer_of(first, key),
        variable=next((state.name for state, variable in pairs if key in variable.keys), None),
        note=doubt and f"The replay did the same harm as the job's step, but was not exact: {doubt}",
    )


def _does_same_harm(replay: Replay, origins: Origins) -> bool:
    """Where a replay is not exact, only the same harm shows that it went wrong as the job did."""
    bad = {n for n, variable in enumerate(replay.variables) if origins.in_variables.keys() & variable.keys}
    same = bad == {index for index, total in replay.kept.sums_after.items() if not math.isfinite(total)}
    return same and (replay.kept.reason in _FAULTS or not origins.in_losses)


def _examples(replay: Replay, first: Origin, origins: Origins) -> list[int]:
    """The rows of the global batch at which `first` is bad, or the same op on another replica."""
    on_each = {first.replica: first}
    for origin in origins.everywhere:
        if (origin.op, origin.location) == (first.op, first.location):
            on_each.setdefault(origin.replica, origin)
    sizes, owners = zip(*map(replay.rerun.examples, replay.step.shares), strict=True)
    return sorted(
        {sum(sizes[:n]) + row for n, one in on_each.items() for row in _rows(one, sizes[n], owners[n])}
    )


def _cause(
    step: int, origin: Origin, examples: list[int], *, layer: str | None, variable: str | None, note: str
) -> Cause:
    """`variable` names what the op read or reached."""
    location = origin.location
    if location.phase == "input":
        text = f"The batch holds {'a' if origin.kind == 'NaN' else 'an'} {origin.kind}"
    else:
        if origin.kind not in ("NaN", "Inf"):
            text = f"{origin.op} failed"
        elif origin.variable is not None:
            text = f"{origin.op} read the first {origin.kind}, which {variable!r} held as the step began"
        else:
            text = f"{origin.op} made the first {origin.kind}"
        text += f", in {_PHASES[location.phase]}" + (f" of the layer {layer!r}" if layer else "")
        text += f", for the variable {variable!r}" if variable and location.phase == "update" else ""
    if examples:
        more = f" and {len(examples) - _MOST_EXAMPLES} more" if len(examples) > _MOST_EXAMPLES else ""
        text += (
            f", for example{'s' * (len(examples) > 1)} {', '.join(map(str, examples[:_MOST_EXAMPLES]))}{more}"
        )
    lines = [f"Step {step}: {text}."]
    if location.source is not None:
        file, line = location.source
        lines.append(f"{os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()}")
    lines += [] if origin.kind in ("NaN", "Inf") else [origin.kind]
    lines += [f"input {index}: {_describe(array)}" for index, array in enumerate(origin.inputs[:4])]
    source = location.source and ":".join(map(str, location.source))
    return Cause(
        step, origin.op, location.phase, layer, source, examples, "\n  ".join([*lines, *filter(None, [note])])
    )


def _rows(origin: Origin, size: int, owners: list[Array]) -> list[int]:
    """A first axis that is a multiple of the batch has each example's tokens or pixels in turn."""
    bad = origin.bad
    if bad is None or not bad.ndim or not size or origin.location.phase == "update":
        return []
    for rows in owners:
        if len(bad) == len(rows) != size:
            return rows[bad.reshape(len(bad), -1).any(axis=1)].tolist()  # type: ignore[no-any-return]
    return [] if len(bad) % size else np.flatnonzero(bad.reshape(size, -1).any(axis=1)).tolist()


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

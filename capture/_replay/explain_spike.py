"""`capture.explain` for a loss spike: whether its batch or an earlier update is to blame.

Two experiments tell. The spike's batch is run on the weights of some steps before, and the batches of those steps are
run on the spike's weights. Whichever has the higher loss carries the cause.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from capture._core.errors import ReplayError
from capture._core.record import Array
from capture._replay.backend import Measured
from capture._replay.examples import TooManyRuns, Trials, in_words
from capture._replay.rerun import UNKNOWN_DRIFT, Replay, State, other_loss
from capture._replay.spikes import STEPS_BEFORE
from capture._store.replay import Cause, Share, StepInputs

_MOST_RUNS = 1024
_USUAL_BATCHES = 3
_TOLERANCE = 0.1  # of a loss, since steps that diverge magnify another device's rounding
_UNUSUAL = 2  # times the usual, for the largest value in a layer and for the size of an update


class _Update(NamedTuple):
    """What one step did to the state."""

    number: int
    loss: float
    loss_after: float  # of the spike's batch
    size: float
    changes: list[str]  # that other code made just before it


def explain_spike(replay: Replay) -> Cause:
    spike, earlier = replay.step, replay.kept.steps[-1 - STEPS_BEFORE : -1]
    doubt = replay.run_earlier_steps((earlier or [spike])[0])
    early = replay.read()
    before = _measure(replay, early, spike.shares).loss
    updates = _updates(replay, early, [*earlier, spike])
    state, loss = replay.read(), updates[-1].loss_after
    usual, recorded = replay.kept.usual_loss, math.nan if spike.loss is None else spike.loss
    differs = other_loss([*earlier, spike], [one.loss for one in updates], _TOLERANCE)
    # With random ops that can't be had again no loss is the same, and it must do that the spike is there.
    if differs and not (doubt and loss - usual >= (recorded - usual) / 2 > 0):
        raise ReplayError(
            f"The spike at step {spike.number} does not reproduce, so no cause can be named: {doubt or UNKNOWN_DRIFT} "
            f"In the replay, {differs}"
        )
    others = [step.shares for step in earlier[:_USUAL_BATCHES]]
    damage = float(np.median([_measure(replay, state, shares).loss for shares in others] or [usual]))
    is_input = before >= damage
    examples = _examples(replay, state, usual) if is_input else []
    if not (earlier or examples):
        raise ReplayError(
            f"The cause of the spike at step {spike.number} can't be told. No part of its batch makes it, and the "
            "steps before it were not kept, because another function ran them."
        )
    # With only the suspect taken away: the batch, or the updates.
    layer, growth = _first_unusual_layer(replay, state, state if is_input else early, others)
    ids, step = replay.ids(examples), spike.number
    latest = np.median([one.loss for one in updates[-4:-1]] or [usual])  # lower, while the loss falls fast
    lines = [f"The loss jumped from about {min(usual, latest):.4g} to {recorded:.4g}"]
    if is_input:
        count = sum(map(replay.rerun.size, spike.shares))
        whose = in_words(examples, ids) if 0 < len(examples) < count else "its batch"
        lines[0] += f" because of {whose}."
        lines += [f"With the same weights, earlier batches have a loss of {damage:.4g}."] if earlier else []
    else:
        update, usual_size = _blamed(updates, before)
        step = update.number
        lines[0] += f" at step {spike.number}, because of this step's update."
        lines.append(f"With the weights from before it, that batch has a loss of {before:.4g}.")
        if update is updates[0]:
            lines.append("No earlier step was kept, so the cause may have begun before this one.")
        if update.size > _UNUSUAL * usual_size > 0:
            lines.append(f"The update is {update.size / usual_size:.3g} times as large as those before it.")
        lines += [f"Just before the step, other code changed {' and '.join(update.changes)}."] * bool(
            update.changes
        )
    if layer is not None:
        lines.append(
            f"The values first leave their usual range in the layer {layer!r}: {growth:.3g} times as large."
        )
    lines += [f"The replay was not exact: {doubt}"] * bool(doubt)
    message = f"Step {step}: " + "\n  ".join(lines)
    return Cause(step, None, "input" if is_input else "update", layer, None, examples, message, ids)


def _measure(replay: Replay, state: State, shares: Sequence[Share]) -> Measured:
    replay.write(state)
    return replay.rerun.measure(shares)


def _updates(replay: Replay, state: State, steps: Sequence[StepInputs]) -> list[_Update]:
    """Runs these steps from that state, up to the start of the last, which is the spike."""
    updates = []
    for step in steps:
        replay.write(state)
        replay.assign(step)
        own = math.nan if step is replay.step else replay.rerun.measure(step.shares).loss
        after = replay.read()
        size = math.hypot(
            *(
                np.linalg.norm(new[0].astype(complex) - old[0].astype(complex))
                for variable, old, new in zip(replay.variables, state, after, strict=True)
                if variable.trainable
            )
        )
        loss = replay.rerun.measure(replay.step.shares).loss
        updates.append(
            _Update(
                step.number, loss if step is replay.step else own, loss, size, _changes(replay, state, step)
            )
        )
        state = after
    replay.write(state)
    return updates


def _changes(replay: Replay, state: State, step: StepInputs) -> list[str]:
    """Keras resets its metrics in each epoch, which is of no interest."""
    changed: list[tuple[str, Array, Array]] = [
        (replay.kept.state[index].name, state[index][0], values[0])
        for index, values in step.assigned.items()
        if replay.kept.state[index].aggregation != "sum" and not np.array_equal(state[index][0], values[0])
    ]
    said = [
        f"{name!r} from {old:.4g} to {new:.4g}" if not old.ndim and old.dtype != object else repr(name)
        for name, old, new in changed[:2]
    ]
    return said + [f"{len(changed) - 2} more variables"] * (len(changed) > 2)


def _blamed(updates: Sequence[_Update], before: float) -> tuple[_Update, float]:
    """The first that raised the loss by much, or the first of the large ones that led to it. Also their usual size."""
    rise = updates[-1].loss_after - before
    place = next(
        (n for n, one in enumerate(updates) if not one.loss_after - before < rise / 5), len(updates) - 1
    )
    usual = float(np.median([one.size for one in updates[: min(place, 4)]] or [0]))
    while place and updates[place - 1].size > _UNUSUAL * usual:
        place -= 1
    return updates[place], usual


def _examples(replay: Replay, state: State, usual: float) -> list[int]:
    whole = _measure(replay, state, replay.step.shares)
    replay.write(state)
    trials = Trials(replay, replay.rerun.measure, _MOST_RUNS)
    with contextlib.suppress(TooManyRuns):
        base = trials.find_stand_ins(lambda measured: measured.loss - usual < (whole.loss - usual) / 4)
        if base is None:
            return []
        jump = whole.loss - base.loss

        def makes_the_gradient(measured: Measured) -> bool:
            return measured.gradient_norm > max(whole.gradient_norm / 2, 10 * base.gradient_norm)

        # What it does to the loss if one ordinary example takes the place of another.
        swaps = [
            trials.run((), row).loss - base.loss for row in trials.rows[:: max(len(trials.rows) // 8, 1)]
        ]
        # If all examples had an equal part in the jump, each would have four times this.
        least = jump / len(trials.rows) / 4
        suspects = trials.search(lambda one: one.loss - base.loss > least or makes_the_gradient(one))
        # One that is only hard has far less than the worst.
        worst = max((one.loss - base.loss for one in suspects.values()), default=0)
        least = float(np.clip(4 * math.sqrt(np.mean(np.square(swaps))), worst / 10, worst / 2))
        found = [
            row for row, one in suspects.items() if one.loss - base.loss > least or makes_the_gradient(one)
        ]
        if found and trials.without(found).loss - base.loss < jump / 4:
            return found
    return []


def _first_unusual_layer(
    replay: Replay, state: State, usual_state: State, usual_batches: Sequence[Sequence[Share]]
) -> tuple[str | None, float]:
    usual: dict[int, float] = {}
    for shares in usual_batches:
        replay.write(usual_state)
        for key, (_, largest) in replay.rerun.follow(shares).largest.items():
            usual[key] = max(largest, usual.get(key, 0))
    replay.write(state)
    for key, (location, largest) in replay.rerun.follow(replay.step.shares).largest.items():
        if largest > _UNUSUAL * usual.get(key, 0) > 0:
            return replay.rerun.layer_of(location, None), largest / usual[key]
    return None, math.nan

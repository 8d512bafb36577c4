"""`capture.replay`: loads a kept step, puts the user's model in the state that it began in, and runs it.

A kept step is an earlier state and the batches since, so the steps between are run first. Their sums tell whether that
went as it did in the job. `explain` begins in the same way.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from capture._analysis.read.run import as_run, kept_steps_of
from capture._core.errors import CaptureWarning
from capture._core.nests import Nest
from capture._core.record import Array
from capture._core.sampling import whole
from capture._replay.backend import Rerun, Variable
from capture._runtime import active, backend
from capture._runtime.steps import Stepper
from capture._runtime.steps import step as marked_step
from capture._store.files import Files
from capture._store.replay import (
    Kind,
    StepInputs,
    VariableState,
    gravity,
    read_later_steps,
    read_step,
    reason_of,
    step_numbers,
)

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

#: The values of each variable, in the order of the kept ones.
State = Sequence[Sequence[Array]]
UNKNOWN_DRIFT = "the code, the device or some state differs."
_DRIFT = 0.01  # of a variable's norm, by which its sum may differ from the job's
_NOISE = 1e-5  # and by this much, since the gradient of a bias before a normalization is nothing but rounding


def replay(
    run: Run | str | os.PathLike[str],
    target: object,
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
        step: One of `run.replayable`. By default, the step at fault, or else the first.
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
    ready = Replay(run, target, step)
    doubt = ready.run_earlier_steps(ready.step)
    ready.assign(ready.step)
    if doubt:
        warnings.warn(f"Step {ready.step.number} may not go as it did in the job: {doubt}", CaptureWarning, 2)
    stepper = active.get(Stepper)
    marking = stepper is not None and stepper.clock.here.steps is None
    with marked_step(ready.step.number, ready.kept.kind) if marking else contextlib.nullcontext():
        return ready.rerun.run(ready.step.shares, eager=eager, recorded=True)


class Replay:
    """A kept step, and a target that fits it."""

    def __init__(
        self, run: Run | str | os.PathLike[str], target: object, step: int | None, *, or_earlier: bool = False
    ) -> None:
        """With `or_earlier`, `step` may be one of those that are stored with a kept step."""
        self._run = as_run(run)
        self._files, kind, number, self._keys = _choose(self._run, step, or_earlier)
        self.kept = read_step(self._files, number, self._keys, kind)
        self.step = self.kept.steps[-1]
        self.rerun: Rerun = backend.current().rerun(
            target, self.step.shares[0], compiled=self.kept.compiled, trains=kind == "train"
        )
        #: The target's, in the order of the kept ones.
        self.variables = _matching(self.kept.state, self.rerun.variables)
        if self.rerun.replicas not in (1, len(self.step.shares)):
            raise ValueError(
                f"The job had {len(self.step.shares)} replicas, and `target` has {self.rerun.replicas}. Build it with "
                "no strategy."
            )

    def later(self) -> list[StepInputs]:
        return read_later_steps(self._files, self._keys)

    def ids(self, rows: Sequence[int]) -> list[Any]:
        """Of these examples of the kept step, if those of its whole batch were recorded."""
        count = sum(map(self.rerun.size, self.step.shares))
        for name in self._run.taps if rows else ():
            if f"/{name}".endswith("/batch/id"):
                mode: Any = self.kept.kind
                values = [
                    record.value for record in self._run.records(name, step=self.step.number, mode=mode)
                ]
                if all(np.ndim(value) for value in values):
                    ids = [one for value in values for one in np.asarray(value).tolist()]
                    if len(ids) == count:
                        return [os.fsdecode(ids[n]) if isinstance(ids[n], bytes) else ids[n] for n in rows]
        return []

    def read(self) -> State:
        return [variable.read() for variable in self.variables]

    def write(self, state: State) -> None:
        for variable, values in zip(self.variables, state, strict=True):
            variable.write(values)

    def assign(self, step: StepInputs, fixed: Container[int] = ()) -> None:
        """Does what other code did just before that step, though not to the variables with the keys `fixed`."""
        for index, values in step.assigned.items():
            if self.variables[index].keys[0] not in fixed:
                self.variables[index].write(values)

    def run_earlier_steps(self, until: StepInputs) -> str:
        """Puts the target in the state that the steps before that one left. Returns why that may not be the job's."""
        kept = self.kept
        self.write([variable.values for variable in kept.state])
        for step in itertools.takewhile(lambda step: step is not until, kept.steps):
            self.assign(step)
            self.rerun.run(step.shares, eager=False, recorded=False)
        drifted = self._drifted() if until is self.step else None
        if kept.unreproducible:
            return f"it has {' and '.join(kept.unreproducible)}, whose results can't be had again."
        if drifted is not None:
            return (
                f"after the steps before it, {drifted!r} is not as it was. "
                "The code, the device or some state differs."
            )
        return ""

    def _drifted(self) -> str | None:
        for index, expected in self.kept.sums_before.items():
            if not self.variables[index].per_replica and math.isfinite(expected):
                (value,) = self.variables[index].read()
                is_complex = value.dtype.kind == "c"
                with np.errstate(all="ignore"):
                    value = value.astype(complex if is_complex else float)
                    found, size = abs(value.sum()) if is_complex else value.sum(), np.linalg.norm(value)
                if not abs(found - expected) <= _DRIFT * size + 1e-4 * abs(expected) + _NOISE:
                    return self.kept.state[index].name
        return None


def other_loss(steps: Sequence[StepInputs], losses: Sequence[float], tolerance: float) -> str:
    """The first of a replay's losses that is not the job's, in words. `tolerance` is of it, or of the median one."""
    recorded = np.array([math.nan if step.loss is None else step.loss for step in steps])
    median = np.median(np.abs(recorded[np.isfinite(recorded)]).tolist() or [0])
    for place in np.flatnonzero(~np.isclose(losses, recorded, tolerance, tolerance * median, equal_nan=True))[
        :1
    ]:
        return f"step {steps[place].number} has a loss of {losses[place]:.4g} and not {recorded[place]:.4g}."
    return ""


def _choose(run: Run, step: int | None, or_earlier: bool) -> tuple[Files, Kind, int, dict[int, str]]:
    """The run's files, and the kind, the number and the parts of the kept step that is meant."""
    files, steps, shown = kept_steps_of(run)
    _, validations, shown_validations = kept_steps_of(run, "eval")
    if not steps and not validations:
        raise ValueError(
            f"{files.path} has no step to replay. Record with replay=True, which keeps the first step that goes "
            "wrong, or with replay=[numbers]."
        )
    if step is None:
        reasons = {number: reason_of(files, steps[number]) for number in shown or steps}
        faults = [number for number, reason in reasons.items() if gravity(reason) > gravity("spike")]
        spikes = [number for number, reason in reasons.items() if reason == "spike"]
        if (shown_validations and not faults) or not steps:
            number = min(shown_validations or validations)
            return files, "eval", number, _first_worker(validations[number])
        step = min(faults or spikes or reasons)
    step = whole("step", step, least=0)
    for number, keys in steps.items():
        if number == step or (or_earlier and step not in steps and step in step_numbers(files, keys)):
            return files, "train", number, keys
    for number, keys in validations.items():
        if step_numbers(files, _first_worker(keys))[-1] == step:
            return files, "eval", number, _first_worker(keys)
    raise ValueError(f"Step {step} of {files.path} was not kept. The kept steps are {list(steps)}.")


def _first_worker(keys: dict[int, str]) -> dict[int, str]:
    """Each worker's step of validation stands alone."""
    return {0: keys[min(keys)]}


#: A variable's name, shape and dtype.
Described = tuple[str, tuple[int, ...], str]


def _matching(state: Sequence[VariableState], variables: Sequence[Variable]) -> list[Variable]:
    kept = [_described(one.name, one.values[0]) for one in state]
    own = [_described(one.name, one.read()[0]) for one in variables]
    # Keras numbers its layers through a whole process, and a name's start depends on who built the layer.
    for part in (lambda name: name, lambda name: name.rpartition("/")[2]):
        order, extra, missing = _pair(kept, own, part)
        if not extra and not missing:
            return [variables[index] for index in order]
    _, extra, missing = _pair(kept, own, lambda name: name)
    said = [
        f"{whose} has the variable {name!r} of shape {shape} and dtype {dtype}"
        for whose, found in (("the run", missing), ("`target`", extra))
        for name, shape, dtype in found[:1]
    ]
    raise ValueError(
        f"`target` doesn't match the run: {', and '.join(said)}, which the other's step lacks. Build and compile "
        "it as the job did, with the same optimizer, metrics and precision."
    )


def _described(name: str, value: Array) -> Described:
    return name, value.shape, "string" if value.dtype == object else value.dtype.name


def _pair(
    kept: list[Described], own: list[Described], part: Callable[[str], str]
) -> tuple[list[int], list[Described], list[Described]]:
    """The index of each kept variable among the target's, and those of either side that have no partner.

    Variables that look alike are paired in the order of the numbers in their names, and then of their making.
    """

    def key(described: Described) -> Described:
        return re.sub(r"_\d+", "", part(described[0])), *described[1:]

    def by_number(side: list[Described]) -> list[int]:
        words = [re.findall(r"[^_/]+(?:_(\d+))?", part(name)) for name, *_ in side]
        return sorted(range(len(side)), key=lambda index: [int(number or 0) for number in words[index]])

    free = defaultdict(list)
    for index in by_number(own):
        free[key(own[index])].append(index)
    pairs = {index: free[key(kept[index])].pop(0) for index in by_number(kept) if free[key(kept[index])]}
    order = [pairs[index] for index in sorted(pairs)]
    missing = [described for index, described in enumerate(kept) if index not in pairs]
    return order, [own[index] for index in sorted(set(range(len(own))) - set(order))], missing

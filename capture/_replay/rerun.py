"""`capture.replay`: loads a kept step, puts the user's model in the state that it began in, and runs it.

A kept step is an earlier state and the batches since, so the steps between are run first. Their sums tell whether that
went as it did in the job. `explain` begins in the same way.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from capture._analysis.read.run import kept_steps_of
from capture._core.errors import CaptureWarning
from capture._core.nests import Nest
from capture._core.record import Array
from capture._core.sampling import whole
from capture._replay.backend import Variable
from capture._runtime import active, backend
from capture._runtime.steps import Stepper
from capture._runtime.steps import step as marked_step
from capture._store.replay import VariableState, read_step

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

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
    ready = Replay(run, target, step)
    if doubt := ready.run_earlier_steps():
        warnings.warn(f"Step {ready.step.number} may not go as it did in the job: {doubt}", CaptureWarning, 2)
    stepper = active.get(Stepper)
    marking = stepper is not None and stepper.clock.here.steps is None
    with marked_step(ready.step.number) if marking else contextlib.nullcontext():
        return ready.rerun.run(ready.step.shares, eager=eager, recorded=True)


class Replay:
    """A kept step, and a target that fits it."""

    def __init__(self, run: Run | str | os.PathLike[str], target: object, step: int | None) -> None:
        files, steps, shown = kept_steps_of(run)
        if not steps:
            raise ValueError(
                f"{files.path} has no step to replay. Record with replay=True, which keeps the first step that goes "
                "wrong, or with replay=[numbers]."
            )
        number = min(shown or steps) if step is None else whole("step", step, least=0)
        if number not in steps:
            raise ValueError(f"Step {number} of {files.path} was not kept. The kept steps are {list(steps)}.")
        self.kept = read_step(files, number, steps[number])
        self.step = self.kept.steps[-1]
        self.rerun = backend.current().rerun(target, self.step.shares[0], compiled=self.kept.compiled)
        #: The target's, in the order of the kept ones.
        self.variables = _matching(self.kept.state, self.rerun.variables)
        if self.rerun.replicas not in (1, len(self.step.shares)):
            raise ValueError(
                f"The job had {len(self.step.shares)} replicas, and `target` has {self.rerun.replicas}. Build it with "
                "no strategy."
            )

    def write(self, state: Sequence[Sequence[Array]]) -> None:
        for variable, values in zip(self.variables, state, strict=True):
            variable.write(values)

    def run_earlier_steps(self) -> str:
        """Puts the target in the state that the kept step began in. Returns why that may not be the job's, if so."""
        kept, drifted = self.kept, None
        self.write([variable.values for variable in kept.state])
        for step in kept.steps:
            if step is self.step:
                drifted = self._drifted()
            for index, values in step.assigned.items():
                self.variables[index].write(values)
            if step is not self.step:
                self.rerun.run(step.shares, eager=False, recorded=False)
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

"""What is kept so that a training step can run again, and what `capture.explain` finds in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np

from capture._core.record import Array

#: Why a step was kept, the gravest last. `"skipped"`: a loss scaler has skipped steps until its scale was 1.
Reason = Literal["asked", "tap", "skipped", "nonfinite", "raised"]
gravity = get_args(Reason).index


@dataclass(frozen=True)
class Cause:
    """The op that made a step's first bad value that reached the loss or a variable.

    Args:
        step: The step's number.
        op: The op's type, such as `"SqrtGrad"`. `"Input"` if the batch already held the value.
        phase: `"input"`, `"forward"`, `"backward"` or `"update"`.
        layer: The layer's path, or `None` outside any layer.
        source: The `file:line` of your code. For a gradient, that of its forward op. `None` where only Keras's own
            code ran.
        examples: The rows of the global batch that are affected. Empty if the value has no axis of examples.
        message: All of that in words, with the op's inputs described.

    Example:
        >>> print(capture.Cause(3, "Log", "forward", None, None, [0], "Step 3: Log made the first NaN."))
        Step 3: Log made the first NaN.
    """

    step: int
    op: str
    phase: Literal["input", "forward", "backward", "update"]
    layer: str | None
    source: str | None
    examples: list[int]
    message: str

    def __str__(self) -> str:
        return self.message


class VariableState(NamedTuple):
    name: str
    #: How the replicas' changes add up.
    aggregation: Literal["sum", "mean", "first"]
    #: One value, or one for each of a worker's replicas where each has its own.
    values: list[Array]


class Share(NamedTuple):
    """One replica's arguments for one step."""

    structure: str  # TensorFlow's `StructuredValue`, as JSON
    tensors: list[Array]


@dataclass
class StepInputs:
    number: int
    shares: list[Share]
    #: By index, the variables that other code changed just before the step, as it does a learning rate.
    assigned: dict[int, list[Array]] = field(default_factory=dict)


@dataclass
class KeptStep:
    """An earlier state, and the inputs of each step from there to the kept one."""

    state: list[VariableState]
    steps: list[StepInputs]
    reason: Reason
    #: The types of its ops whose results can't be had again.
    unreproducible: list[str]
    #: XLA ran it.
    compiled: bool
    #: By index, the sum of each variable that the step writes, before and after it. Either may be empty.
    sums_before: dict[int, float]
    sums_after: dict[int, float]

    @property
    def nbytes(self) -> int:
        batches = (share.tensors for step in self.steps for share in step.shares)
        assigned = (values for step in self.steps for values in step.assigned.values())
        lists = [*(variable.values for variable in self.state), *batches, *assigned]
        return sum(np.asarray(array).nbytes for arrays in lists for array in arrays)

"""What the keeper holds: a copy of the state, and the batches, sums and losses of the steps that have run since."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from capture._core.record import Array
from capture._replay.backend import BatchTensor, Sums, TracedStep
from capture._replay.compiles import Compiled
from capture._store.replay import Share, StepInputs, VariableState


@dataclass
class HeldStep:
    #: By replica.
    tensors: dict[int, dict[BatchTensor, Array]] = field(default_factory=lambda: defaultdict(dict))
    sums: dict[int, tuple[Sums, Array]] = field(default_factory=dict)
    #: The sum of all that this worker's replicas have differentiated.
    loss: float | None = None
    judged: bool = False


@dataclass
class Window:
    """A copy of the state, and the consecutive steps that one function has run since."""

    state: list[VariableState]
    function: TracedStep
    compiled: Compiled
    #: Other workers have no state from the same step, so this one must store its own.
    irregular: bool = False
    #: Its steps go on from those of the window before, with no other step between.
    continues: bool = False
    assigned: dict[int, dict[int, Any]] = field(default_factory=dict)  # by step
    steps: dict[int, HeldStep] = field(default_factory=lambda: defaultdict(HeldStep))
    #: The first step of each `fit`, whose data may be other than before.
    first_of_fit: set[int] = field(default_factory=set)
    nbytes: int = 0
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        #: For each key of a variable, its index.
        self.indexes = {key: index for index, one in enumerate(self.function.variables) for key in one.keys}

    def hold(self, number: int, replica: int, meaning: object, array: Array) -> None:
        self.nbytes += array.nbytes
        if isinstance(meaning, Sums):
            self.steps[number].sums[replica] = meaning, array
        elif isinstance(meaning, BatchTensor):
            self.steps[number].tensors[replica][meaning] = array
        elif number in self.steps:  # or it is the loss of a function that can't be kept
            self.steps[number].loss = (self.steps[number].loss or 0.0) + float(array)

    def sums(self, number: int | None) -> dict[int, float]:
        """By index, after that step. Where replicas differ, one that is not finite."""
        found: dict[int, float] = {}
        for meaning, totals in self.steps[number].sums.values() if number in self.steps else ():
            for key, total in zip(meaning.written, totals.tolist(), strict=False):
                index = self.indexes.get(key)
                if index is not None and (index not in found or not math.isfinite(total)):
                    found[index] = total
        return found

    def nonfinite(self, number: int) -> tuple[list[str], list[int]]:
        """The keys of the step's results, and the indexes of the variables, that it left with a NaN or Inf."""
        results, variables = [], []
        for meaning, totals in self.steps[number].sums.values():
            for place in np.flatnonzero(~np.isfinite(totals)).tolist():
                if place >= len(meaning.written):
                    results.append(meaning.results[place - len(meaning.written)])
                elif (index := self.indexes.get(meaning.written[place])) is not None:
                    variables.append(index)
        return results, variables

    def inputs(self, number: int) -> StepInputs:
        shares = []
        for _, tensors in sorted(self.steps[number].tensors.items()):
            first = next(iter(tensors))
            if len(tensors) == max(first.count, 1):
                ordered = sorted(tensors, key=lambda tensor: tensor.index)
                shares.append(Share(first.structure, [tensors[tensor] for tensor in ordered[: first.count]]))
        if len(shares) < max(1, *(len(step.tensors) for step in self.steps.values())):
            raise LookupError(f"a part of the batch of step {number} did not reach the host.")
        return StepInputs(number, shares, self.assigned.get(number, {}), self.steps[number].loss)

"""`replay=`: holds a recent state and the batches since, and stores them when a step goes wrong."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from capture._core.errors import NonFiniteError
from capture._core.record import Array
from capture._core.replay import BatchTensor, KeptStep, Share, StepInputs, Sums, VariableState
from capture._runtime.periodic import Periodic
from capture._runtime.stages.stage import Drained, Stage, StageContext, StepId, TapBlock
from capture._store.files import open_files
from capture._store.replay import write_step

#: The state is copied again after this many steps, or once their batches take this much memory.
MOST_STEPS, MOST_BYTES = 64, 1 << 30
_LISTEN_SECONDS = 0.5
_STUCK_SECONDS = 2.0  # after which a step that another worker has kept is taken to be waiting for that worker

Reason = Literal["asked", "raised", "nonfinite", "skipped", "tap"]


@dataclass
class _HeldStep:
    #: By replica.
    tensors: dict[int, dict[BatchTensor, Array]] = field(default_factory=lambda: defaultdict(dict))
    sums: dict[int, tuple[Sums, Array]] = field(default_factory=dict)
    judged: bool = False


@dataclass
class Window:
    """A copy of the state, and the consecutive steps that one function has run since."""

    state: list[VariableState]
    #: For the `id` of each handle, its variable's index.
    indexes: dict[int, int]
    loss_scales: set[int]  # indexes
    unreproducible: list[str]
    compiled: bool
    #: Other workers have no state from the same step, so this one must store its own.
    irregular: bool
    assigned: dict[int, dict[int, list[Array]]] = field(default_factory=dict)  # by step
    steps: dict[int, _HeldStep] = field(default_factory=lambda: defaultdict(_HeldStep))
    nbytes: int = 0

    def sums(self, number: int | None) -> dict[int, float]:
        """By index, after that step. Where replicas differ, one that is not finite."""
        found: dict[int, float] = {}
        for meaning, totals in self.steps[number].sums.values() if number in self.steps else ():
            for handle, total in zip(meaning.written, totals.tolist(), strict=False):
                index = self.indexes.get(handle)
                if index is not None and (index not in found or not math.isfinite(total)):
                    found[index] = total
        return found


class StepKeeper(Stage):
    """Call its own methods with the drain's lock held, just after a drain."""

    order = 35  # after the NaN guard, and before the flight recorder

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return context.options.replay is not False

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        #: The one before the latest serves other workers, whose requests come late.
        self.windows: deque[Window] = deque(maxlen=2)
        self.listed: Container[int] = (
            () if isinstance(context.options.replay, bool) else context.options.replay
        )
        #: The step at fault, once there is one.
        self.fault: int | None = None
        self._kept: dict[int, Reason] = {}
        self._requested: dict[int, float] = {}  # by other workers, and when
        self._overflowed: Callable[[StepId], bool] = lambda _: False
        #: What an overflow left not finite, such as a running mean of the gradients' norm.
        self._excused: set[object] = set()
        self._listener = Periodic("capture-replay", _LISTEN_SECONDS, self._listen, context.diagnostics)

    def start(self) -> None:
        if self.context.workers > 1:
            self._listener.start()

    def stop(self, failed_at: StepId | None) -> None:
        if self.context.workers > 1:
            self._listener.stop()
            self._listen()

    def process(self, drained: Drained) -> None:
        for one in drained.blocks if self.windows else ():
            if one.spec.replay is not None:
                self._hold(one)
        drained.blocks = [one for one in drained.blocks if one.spec.replay is None]
        self._overflowed = drained.overflowed
        mode, tapped = drained.first_nonfinite or ("", None)
        unfinished = drained.unfinished()
        self.judge(unfinished, tapped if mode == "train" else None)
        for number, since in list(self._requested.items()):
            ended = ("train", number) not in unfinished or drained.flush
            if (
                number not in self._kept
                and self._window_of(number)
                and (ended or time.time() > since + _STUCK_SECONDS)
            ):
                self.keep(number, "asked")

    def judge(self, unfinished: Container[StepId] = (), tapped: int | None = None) -> None:
        """Keeps the finished steps that were asked for, and the first that is at fault."""
        window = self.windows[-1] if self.windows else None
        previous = None
        for number, step in sorted(window.steps.items()) if window else ():
            if ("train", number) in unfinished:
                break
            if window and not step.judged:
                step.judged = True
                fault = self._fault(window, number, previous) if self.fault is None else None
                if fault is not None:
                    self._keep_fault(number, *fault)
                elif number == tapped and self.fault is None:
                    self._keep_fault(number, "tap")
                elif number in self.listed:
                    self.keep(number, "asked")
            previous = number
        if tapped is not None and self.fault is None:
            self._keep_fault(tapped, "tap")

    def latest(self) -> int | None:
        """The last step that has finished."""
        return next(
            (n for w in reversed(self.windows) for n in sorted(w.steps)[::-1] if w.steps[n].judged), None
        )

    def keep_raised(self, running: Container[int]) -> None:
        """Keeps the step, among those of a call that has raised, that began and didn't end."""
        steps = self.windows[-1].steps
        if self.fault is None:
            self.judge(
                {("train", number) for number, step in steps.items() if len(step.sums) < len(step.tensors)}
            )
        begun = [number for number, step in sorted(steps.items()) if number in running and not step.judged]
        if begun and self.fault is None:
            self._keep_fault(begun[0], "raised")

    def keep(self, number: int, reason: Reason) -> bool:
        """Returns whether the step is now in the store."""
        if self._kept.get(number) in (reason, "raised", "nonfinite"):
            return True
        context, window = self.context, self._window_of(number)
        self._kept[number] = reason
        try:
            if window is None:
                raise LookupError("its batch is no longer held, or never reached the host.")
            numbers = [other for other in sorted(window.steps) if other <= number]
            kept = KeptStep(
                window.state if context.worker == 0 or window.irregular else [],
                [_inputs(window, other) for other in numbers],
                reason,
                window.unreproducible,
                window.compiled,
                window.sums(numbers[-2] if len(numbers) > 1 else None),
                window.sums(number),
            )
            if context.workers > 1:
                context.notices.request_steps(list(self._kept))
            files = open_files(context.path, context.options.storage_options, durable=context.options.durable)
            write_step(files, kept, context.attempt, context.worker, context.workers)
        except (LookupError, OSError) as cause:
            context.diagnostics.lost({"replay": 1}, f"step {number} could not be kept for replay: {cause}")
            return False
        return True

    def _hold(self, one: TapBlock) -> None:
        window, meaning, values = self.windows[-1], one.spec.replay, one.block.values
        assert values is not None
        for (step, replica), value in zip(one.block.keys[["step", "replica"]].tolist(), values, strict=True):
            # A view would keep all of a drain in memory.
            array = np.array(value, values.dtype) if isinstance(values, np.ndarray) else np.asarray(value)
            window.nbytes += array.nbytes
            if isinstance(meaning, Sums):
                window.steps[step].sums[replica] = meaning, array
            elif meaning is not None:
                window.steps[step].tensors[replica][meaning] = array

    def _fault(self, window: Window, number: int, previous: int | None) -> tuple[Reason, str] | None:
        bad: dict[object, str] = {}
        state: set[object] = (
            set()
        )  # those of them that training goes on from, unlike a result or a metric's total
        for meaning, totals in window.steps[number].sums.values():
            for place in np.flatnonzero(~np.isfinite(totals)).tolist():
                if place >= len(meaning.written):
                    bad = {place - len(meaning.written): "its result", **bad}
                elif (index := window.indexes.get(meaning.written[place])) is not None:
                    bad[meaning.written[place]] = window.state[index].name
                    if window.state[index].aggregation != "sum":
                        state.add(meaning.written[place])
        for index in window.loss_scales:
            before = window.sums(previous).get(index, float(window.state[index].values[0]))
            if window.sums(number).get(index, math.inf) <= 1 < before:
                return "skipped", "gradients that are not finite even with almost no loss scale"
        self._excused = (
            bad.keys() - state if self._overflowed(("train", number)) else self._excused & bad.keys()
        )
        allowed = self.context.options.allow_nonfinite
        for key, name in bad.items():
            if key not in self._excused and not any(selector.matches(name, None) for selector in allowed):
                return (
                    "nonfinite",
                    f"a NaN or Inf in {name if name == 'its result' else f'the variable {name!r}'}",
                )
        return None

    def _keep_fault(self, number: int, reason: Reason, what: str | None = None) -> None:
        self.fault = number
        if self.keep(number, reason) and what is not None:
            error = NonFiniteError(
                f"Train step {number} left {what}. {how_to_explain(self.context.path, True)}"
            )
            self.context.diagnostics.report("nonfinite", error, self.context.options.on_nonfinite)

    def _window_of(self, number: int) -> Window | None:
        return next((window for window in reversed(self.windows) if number in window.steps), None)

    def _listen(self) -> None:
        for number in self.context.notices.requested_steps():
            self._requested.setdefault(number, time.time())


def how_to_explain(path: str, kept: bool) -> str:
    if kept:
        return f"To find the op, line and examples at fault, call capture.explain({path!r}, model)."
    return "To find the op, line and examples at fault, open the session with replay=True and call capture.explain."


def _inputs(window: Window, number: int) -> StepInputs:
    shares = []
    for _, tensors in sorted(window.steps[number].tensors.items()):
        first = next(iter(tensors))
        if len(tensors) == max(first.count, 1):
            ordered = sorted(tensors, key=lambda tensor: tensor.index)
            shares.append(Share(first.structure, [tensors[tensor] for tensor in ordered[: first.count]]))
    if len(shares) < max(1, *(len(step.tensors) for step in window.steps.values())):
        raise LookupError(f"a part of the batch of step {number} did not reach the host.")
    return StepInputs(number, shares, window.assigned.get(number, {}))

"""`replay=`: holds a recent state and the batches since, and stores them when a step goes wrong.

Copying the state before every step would be slow. So the keeper copies it now and then, which begins a window, and
holds the batch of each step in that window. The back end tells it of each call in the training thread. As a stage, it
gets each step's batch and sums in the drain's thread, and judges the step by them.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from capture._core.errors import NonFiniteError
from capture._core.record import Array
from capture._replay.backend import BatchTensor, Sums, TracedStep
from capture._replay.writer import StepWriter
from capture._runtime.notices import LINGER_BYTES, LINGER_SECONDS
from capture._runtime.stages import Drained, Stage, StageContext, TapBlock
from capture._runtime.stages.nonfinite import how_to_explain
from capture._runtime.steps import StepId, StepSpan
from capture._store.location import open_files
from capture._store.replay import KeptStep, Reason, Share, StepInputs, VariableState, gravity, write_step
from capture._store.size_limit import require_room

#: The state is copied again after this many steps, or once their batches take this much memory.
MOST_STEPS, MOST_BYTES = 64, 1 << 30
_STUCK_SECONDS = 2.0  # after which a step that another worker has kept is taken to be waiting for that worker
#: A variable of up to this many elements that is changed between steps is held with the next batch.
_SMALL = 4096
_OFTEN = 8  # copies in a row, each for one step, of which the user is told
_COSTLY = (
    "replay= is copying all variables before every call of the step, which is slow, because a step has several calls "
    "or other code changes large variables between them. Make each step one call of one tf.function."
)
_NO_STEP = (
    "replay= had no training step to follow. It needs `fit` or `train_on_batch` without run_eagerly, or a tf.function "
    "that uses variables and is called inside `capture.step()`."
)


@dataclass
class _HeldStep:
    #: By replica.
    tensors: dict[int, dict[BatchTensor, Array]] = field(default_factory=lambda: defaultdict(dict))
    sums: dict[int, tuple[Sums, Array]] = field(default_factory=dict)
    judged: bool = False


@dataclass
class _Window:
    """A copy of the state, and the consecutive steps that one function has run since."""

    state: list[VariableState]
    function: TracedStep
    #: For each key of a variable, its index.
    indexes: dict[int, int]
    #: Other workers have no state from the same step, so this one must store its own.
    irregular: bool
    assigned: dict[int, dict[int, Any]] = field(default_factory=dict)  # by step
    steps: dict[int, _HeldStep] = field(default_factory=lambda: defaultdict(_HeldStep))
    nbytes: int = 0
    began: float = field(default_factory=time.monotonic)

    def sums(self, number: int | None) -> dict[int, float]:
        """By index, after that step. Where replicas differ, one that is not finite."""
        found: dict[int, float] = {}
        for meaning, totals in self.steps[number].sums.values() if number in self.steps else ():
            for key, total in zip(meaning.written, totals.tolist(), strict=False):
                index = self.indexes.get(key)
                if index is not None and (index not in found or not math.isfinite(total)):
                    found[index] = total
        return found


class StepKeeper(Stage):
    order = 35  # after the NaN guard, and before the flight recorder

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return context.options.replay is not False

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        #: The step at fault, once there is one.
        self.fault: int | None = None
        #: The model or function of that step, or else of the latest.
        self.target: object = None
        #: Those before the latest serve other workers, whose requests come late.
        self.windows: list[_Window] = []
        self._listed: Container[int] = (
            () if isinstance(context.options.replay, bool) else context.options.replay
        )
        self._changed: set[int] = set()  # indexes of the variables that other code has written
        self._last = 0  # the first step of the latest call
        self._held = 0  # steps in the window, at most
        self._brief = 0  # windows in a row that other code cut short
        self._writer = StepWriter(self._write, self._unwritten, context.options.stall_timeout)
        self._written: set[int] = set()
        self._given: dict[int, Reason] = {}  # to the writer
        self._awaited = False  # the user's thread is to wait for the writer
        self._stopped = False
        self._answered: set[int] = set()  # of the other workers' requests
        self._overflowed: Callable[[StepId], bool] = lambda _: False
        #: What an overflow left not finite, such as a running mean of the gradients' norm.
        self._excused: set[object] = set()

    # In the training thread

    def before_call(self, function: TracedStep, span: StepSpan) -> bool:
        """Begins a window if this call can't be run from the present one's state. Returns whether it did."""
        changed, self._changed = self._changed, set()
        window = self.windows[-1] if self.windows else None
        broken = window is None or function.identity != window.function.identity or span.first <= self._last
        broken = broken or any(function.variables[index].size > _SMALL for index in changed)
        listed = any(span.first + offset in self._listed for offset in range(span.planned))
        # These are the same on all workers, whose batches may fill their windows at different steps.
        regular = broken or listed or self._held + span.planned > MOST_STEPS
        if begins := regular or self.windows[-1].nbytes >= MOST_BYTES:
            self._brief = self._brief + 1 if broken and self._held <= span.planned and span.marked else 0
            if self._brief == _OFTEN:
                self.context.diagnostics.warn(_COSTLY)
            self._begin_window(function, irregular=not regular)
            self._held = 0 if regular else self._held
        elif changed:
            self.windows[-1].assigned[span.first] = {i: function.variables[i].hold() for i in changed}
        self._last, self._held = span.first, self._held + span.planned
        return begins

    def after_error(self, span: StepSpan) -> None:
        """Keeps the step, among those of a call that has raised, that began and didn't end."""
        with self.context.caught_up():
            steps, running = self.windows[-1].steps, range(span.first, span.first + span.planned)
            if self.fault is None:
                self._judge({("train", n) for n, step in steps.items() if len(step.sums) < len(step.tensors)})
            begun = [
                number for number, step in sorted(steps.items()) if number in running and not step.judged
            ]
            if begun and self.fault is None:
                self._keep_fault(begun[0], "raised")
        self._writer.wait()

    def note_writes(self, keys: Iterable[int]) -> None:
        """Other code than a training step is about to write these variables."""
        if self.windows:
            indexes = self.windows[-1].indexes
            self._changed.update(indexes[key] for key in keys if key in indexes)

    def follow(self, target: object) -> None:
        if self.fault is None:
            self.target = target

    def keep_latest(self) -> int | None:
        """Keeps the last step that has finished. Returns its number, if it could be stored."""
        with self.context.caught_up():
            judged = (n for w in reversed(self.windows) for n in sorted(w.steps)[::-1] if w.steps[n].judged)
            if (number := next(judged, None)) is None:
                raise RuntimeError(f"There is no step to keep, because {_NO_STEP}")
            self._keep(number, "asked")
        self._writer.wait()
        self.context.diagnostics.raise_pending()
        return number if number in self._written else None

    def silences(self, recorded: set[str]) -> list[str]:
        return [] if self.windows else [_NO_STEP]

    def _begin_window(self, function: TracedStep, *, irregular: bool) -> None:
        self._writer.wait()  # a step that is being written holds its window's copy
        with self.context.caught_up():
            self._judge()
            self._make_room()  # first, so that there are never three large copies
            state = [VariableState(one.name, one.aggregation, one.read()) for one in function.variables]
            indexes = {key: index for index, one in enumerate(function.variables) for key in one.keys}
            self.windows.append(_Window(state, function, indexes, irregular))

    # As a stage

    def start(self) -> None:
        self._writer.start()
        self.context.notices.listen()

    def stop(self, failed_at: StepId | None) -> None:
        self._stopped = True
        self.context.notices.stop_listening(clean=failed_at is None, needless=lambda: not self.windows)

    def process(self, drained: Drained) -> None:
        for one in drained.blocks if self.windows else ():
            if one.spec.replay is not None:
                self._hold(one)
        drained.blocks = [one for one in drained.blocks if one.spec.replay is None]
        self._overflowed = drained.overflowed
        mode, tapped = drained.first_nonfinite or ("", None)
        unfinished = drained.unfinished()
        self._judge(unfinished, tapped if mode == "train" else None)
        self._answer_requests(() if drained.flush else unfinished)
        self._awaited |= drained.flush or self._stopped
        if self._stopped and self.context.workers > 1:
            self.context.notices.mark_closing()

    def after_drain(self) -> None:
        if self._awaited:
            self._awaited = False
            self._writer.wait()

    def closed(self) -> None:
        self._writer.stop()

    def _judge(self, unfinished: Container[StepId] = (), tapped: int | None = None) -> None:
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
                elif number in self._listed:
                    self._keep(number, "asked")
            previous = number
        if tapped is not None and self.fault is None:
            self._keep_fault(tapped, "tap")

    def _keep(self, number: int, reason: Reason) -> None:
        """Has the step written, unless it has been for as grave a reason."""
        if number in self._given and gravity(self._given[number]) >= gravity(reason):
            return
        context, window = self.context, self._window_of(number)
        try:
            if window is None:
                raise LookupError("its batch is no longer held, or never reached the host.")
            numbers = [other for other in sorted(window.steps) if other <= number]
            inputs = [_inputs(window, other) for other in numbers]
        except LookupError as cause:
            self._lose(number, str(cause))
            return
        self._given[number] = reason
        if context.workers > 1:
            context.notices.request_steps(list(self._given.copy()))
        state = window.state if context.worker == 0 or window.irregular else []
        sums = window.sums(numbers[-2] if len(numbers) > 1 else None), window.sums(number)
        function = window.function
        self._writer.add(KeptStep(state, inputs, reason, function.unreproducible, function.compiled, *sums))

    def _make_room(self) -> None:
        """Before a window is added. Of several workers, older ones linger if they are small."""
        spare, now = LINGER_BYTES if self.context.workers > 1 else -1, time.monotonic()
        for place in range(len(self.windows) - 2, -1, -1):
            window, ended = self.windows[place], self.windows[place + 1].began
            spare -= window.nbytes + sum(np.asarray(v).nbytes for one in window.state for v in one.values)
            if spare < 0 or now > ended + LINGER_SECONDS:
                del self.windows[: place + 1]
                return

    def _write(self, kept: KeptStep, answered: Callable[[], None]) -> None:
        context, options = self.context, self.context.options
        files = open_files(
            context.path, options.storage_options, durable=options.durable, patience=options.stall_timeout
        )
        if options.max_size is None:
            require_room(files, kept.nbytes)
        part = write_step(files, kept, context.attempt, context.worker, context.workers, answered)
        self._written.add(kept.steps[-1].number)
        context.notices.mark_kept(part)

    def _unwritten(self, kept: KeptStep, cause: str) -> None:
        self._given.pop(kept.steps[-1].number, None)  # so that it can be asked for again
        self._lose(kept.steps[-1].number, cause)

    def _lose(self, number: int, cause: str) -> None:
        self.context.lose({"replay": 1}, f"step {number} could not be kept for replay: {cause}")

    def _answer_requests(self, unfinished: Container[StepId]) -> None:
        """Keeps the steps that other workers have kept, each once this worker has got there."""
        for number, since in self.context.notices.requests.items():
            if number in self._answered or not any(n >= number for w in self.windows for n in w.steps):
                continue
            if ("train", number) not in unfinished or time.monotonic() > since + _STUCK_SECONDS:
                self._answered.add(number)
                self._keep(number, "asked")

    def _hold(self, one: TapBlock) -> None:
        window, meaning, values = self.windows[-1], one.spec.replay, one.block.values
        assert values is not None
        for (step, replica), value in zip(one.block.keys[["step", "replica"]].tolist(), values, strict=True):
            # A view would keep all of a drain in memory.
            array = np.array(value, values.dtype) if isinstance(values, np.ndarray) else np.asarray(value)
            window.nbytes += array.nbytes
            if isinstance(meaning, Sums):
                window.steps[step].sums[replica] = meaning, array
            elif isinstance(meaning, BatchTensor):
                window.steps[step].tensors[replica][meaning] = array

    def _fault(self, window: _Window, number: int, previous: int | None) -> tuple[Reason, str] | None:
        bad: dict[object, str] = {}
        # Those of them that training goes on from, unlike a result or a metric's total.
        state: set[object] = set()
        for meaning, totals in window.steps[number].sums.values():
            for place in np.flatnonzero(~np.isfinite(totals)).tolist():
                if place >= len(meaning.written):
                    bad = {place - len(meaning.written): "its result", **bad}
                elif (index := window.indexes.get(meaning.written[place])) is not None:
                    bad[meaning.written[place]] = window.state[index].name
                    if window.state[index].aggregation != "sum":
                        state.add(meaning.written[place])
        for index in window.function.loss_scales:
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
        self._keep(number, reason)
        # Whoever catches the error may explain it at once.
        self._awaited |= self.context.options.on_nonfinite == "raise"
        if what is not None:
            error = NonFiniteError(
                f"Train step {number} left {what}. {how_to_explain(self.context.path, True)}"
            )
            self.context.diagnostics.report("nonfinite", error, self.context.options.on_nonfinite)

    def _window_of(self, number: int) -> _Window | None:
        return next((window for window in reversed(self.windows) if number in window.steps), None)


def _inputs(window: _Window, number: int) -> StepInputs:
    shares = []
    for _, tensors in sorted(window.steps[number].tensors.items()):
        first = next(iter(tensors))
        if len(tensors) == max(first.count, 1):
            ordered = sorted(tensors, key=lambda tensor: tensor.index)
            shares.append(Share(first.structure, [tensors[tensor] for tensor in ordered[: first.count]]))
    if len(shares) < max(1, *(len(step.tensors) for step in window.steps.values())):
        raise LookupError(f"a part of the batch of step {number} did not reach the host.")
    return StepInputs(number, shares, window.assigned.get(number, {}))

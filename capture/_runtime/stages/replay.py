"""`replay=`: holds a recent state and the batches since, and stores them when a step goes wrong."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import numpy as np

from capture._core.errors import NonFiniteError
from capture._core.record import Array
from capture._core.replay import (
    BatchTensor,
    KeptStep,
    Reason,
    Share,
    StepInputs,
    Sums,
    VariableState,
    gravity,
)
from capture._runtime.diagnostics import Periodic
from capture._runtime.notices import LINGER_BYTES, LINGER_SECONDS, LISTEN_SECONDS
from capture._runtime.stages import Drained, Stage, StageContext, TapBlock
from capture._runtime.step_writer import StepWriter
from capture._runtime.steps import StepId
from capture._store.location import open_files
from capture._store.replay import write_step
from capture._store.size_limit import require_room

#: The state is copied again after this many steps, or once their batches take this much memory.
MOST_STEPS, MOST_BYTES = 64, 1 << 30
_STUCK_SECONDS = 2.0  # after which a step that another worker has kept is taken to be waiting for that worker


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
    began: float = field(default_factory=time.monotonic)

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
        #: Those before the latest serve other workers, whose requests come late.
        self.windows: list[Window] = []
        self.listed: Container[int] = (
            () if isinstance(context.options.replay, bool) else context.options.replay
        )
        #: The step at fault, once there is one.
        self.fault: int | None = None
        self.writer = StepWriter(self._write, self._unwritten, context.options.stall_timeout)
        self.written: set[int] = set()
        self._given: dict[int, Reason] = {}  # to the writer
        self._awaited = False  # the user's thread is to wait for the writer
        self._stopped = False
        self._requested: dict[int, float] = {}  # by other workers, and when
        self._answered: set[int] = set()
        self._overflowed: Callable[[StepId], bool] = lambda _: False
        #: What an overflow left not finite, such as a running mean of the gradients' norm.
        self._excused: set[object] = set()
        self._listener = Periodic("capture-replay", LISTEN_SECONDS, self._listen, context.diagnostics)

    def start(self) -> None:
        self.writer.start()
        if self.context.workers > 1:
            self._listener.start()

    def stop(self, failed_at: StepId | None) -> None:
        self._stopped = True
        if self.context.workers > 1:
            self._listener.stop()
            if failed_at is None:
                self.context.wait_for_peers(lambda: not self.windows)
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
        self._answer_requests(() if drained.flush else unfinished)
        self._awaited |= drained.flush or self._stopped
        if self._stopped and self.context.workers > 1:
            self.context.notices.mark_closing()

    def after_drain(self) -> None:
        if self._awaited:
            self._awaited = False
            self.writer.wait()

    def closed(self) -> None:
        self.writer.stop()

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

    def keep(self, number: int, reason: Reason) -> None:
        """Has the step written, unless it has been for as grave a reason. `writer.wait` waits for that."""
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
        self.writer.add(KeptStep(state, inputs, reason, window.unreproducible, window.compiled, *sums))

    def make_room(self) -> None:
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
        self.written.add(kept.steps[-1].number)
        context.notices.mark_kept(part)

    def _unwritten(self, kept: KeptStep, cause: str) -> None:
        self._given.pop(kept.steps[-1].number, None)  # so that it can be asked for again
        self._lose(kept.steps[-1].number, cause)

    def _lose(self, number: int, cause: str) -> None:
        self.context.lose({"replay": 1}, f"step {number} could not be kept for replay: {cause}")

    def _answer_requests(self, unfinished: Container[StepId]) -> None:
        """Keeps the steps that other workers have kept, each once this worker has got there."""
        for number, since in list(self._requested.items()):
            if number in self._answered or not any(n >= number for w in self.windows for n in w.steps):
                continue
            if ("train", number) not in unfinished or time.time() > since + _STUCK_SECONDS:
                self._answered.add(number)
                self.keep(number, "asked")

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
        self.keep(number, reason)
        self._awaited |= (
            self.context.options.on_nonfinite == "raise"
        )  # whoever catches it may explain it at once
        if what is not None:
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

"""`replay=`: holds a recent state and the batches since, and stores them when a step goes wrong.

Copying the state before every step would be slow. So the keeper copies it now and then, which begins a window, and
holds the batch of each step in that window. The back end tells it of each call in the training thread. As a stage, it
gets each step's batch, loss and sums in the drain's thread, and judges the step by them.

Validation changes no weights, so its window copies them only if a step has gone wrong.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import replace

import numpy as np

from capture._core.errors import NonFiniteError
from capture._core.record import ABSENT, MODES
from capture._replay.backend import LOSS, Sums, TracedStep
from capture._replay.compiles import Compiled, Compiles
from capture._replay.spikes import STEPS_BEFORE, Spikes
from capture._replay.window import Window
from capture._replay.writer import StepWriter
from capture._runtime.notices import LINGER_BYTES, LINGER_SECONDS
from capture._runtime.stages import Drained, Stage, StageContext, TapBlock
from capture._runtime.stages.nonfinite import how_to_explain
from capture._runtime.steps import StepId, StepSpan
from capture._store.location import open_files
from capture._store.replay import KeptStep, Reason, VariableState, gravity, write_step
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
    "that uses variables and is called inside `capture.step()`. On the 'jax' back end it follows only Keras's steps."
)


class StepKeeper(Stage):
    order = 35  # after the NaN guard, and before the flight recorder

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return context.options.replay is not False

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        #: The first training step at fault, once there is one.
        self.fault: int | None = None
        #: The model or function of that step, and of the first step of validation at fault.
        self._at_fault: dict[str, Compiled] = {}
        self._target: object = None  # the latest Keras model
        self.compiles = Compiles()
        #: The keys of the results, and the names of the variables, that it has checked.
        self.checked: set[str] = set()
        self._spikes = Spikes()
        self._new_fit = False
        #: While validation runs, its window and the training step before it.
        self._validation: tuple[Window, int] | None = None
        #: Those before the latest serve other workers, whose requests come late.
        self.windows: list[Window] = []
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

    def before_call(self, function: TracedStep, span: StepSpan, target: Callable[[], object] | None) -> None:
        """Begins a window if this call can't be run from the present one's state.

        `target` finds the user's function. A Keras model has been given to `follow`.
        """
        if span.mode == "eval":
            self._before_validation(function, span, target)
            return
        self._end_validation()
        changed, self._changed = self._changed, set()
        window = self.windows[-1] if self.windows else None
        broken = window is None or function.identity != window.function.identity or span.first <= self._last
        continues = not broken
        broken = broken or any(function.variables[index].size > _SMALL for index in changed)
        listed = any(span.first + offset in self._listed for offset in range(span.planned))
        # These are the same on all workers, whose batches may fill their windows at different steps.
        regular = broken or listed or self._held + span.planned > MOST_STEPS
        if regular or self.windows[-1].nbytes >= MOST_BYTES:
            self._brief = self._brief + 1 if broken and self._held <= span.planned and span.marked else 0
            if self._brief == _OFTEN:
                self.context.diagnostics.warn(_COSTLY)
            self._begin_window(function, target() if target else self._target, not regular, continues)
            self._held = 0 if regular else self._held
            if continues:  # for a replay that begins in the window before
                self.windows[-1].assigned[span.first] = {i: self.windows[-1].state[i].values for i in changed}
        elif changed:
            self.windows[-1].assigned[span.first] = {i: function.variables[i].hold() for i in changed}
        if self._new_fit and span.epoch != ABSENT:
            self.windows[-1].first_of_fit.add(span.first)
        self._last, self._held, self._new_fit = span.first, self._held + span.planned, False

    def _before_validation(
        self, function: TracedStep, span: StepSpan, target: Callable[[], object] | None
    ) -> None:
        self._note_changed(key for index in function.written for key in function.variables[index].keys)
        window = self._validation[0] if self._validation else None
        has_room = window and len(window.steps) < MOST_STEPS and window.nbytes < MOST_BYTES
        if window and has_room and window.function.identity == function.identity:
            return
        self._end_validation()
        if not self._at_fault:
            state = [
                VariableState(one.name, one.aggregation, one.read() if index in function.written else [])
                for index, one in enumerate(function.variables)
            ]
            window = Window(state, function, self.compiles.of(target() if target else self._target))
            self._validation = window, max(span.train_step, 0)

    def _end_validation(self) -> None:
        """Judges its last steps while the weights are still theirs."""
        if self._validation is not None:
            with self.context.caught_up():
                self._judge_validation()
                self._validation = None

    def after_error(self, span: StepSpan) -> None:
        """Keeps the step, among those of a call that has raised, that began and didn't end."""
        if span.mode != "train":
            return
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

    def note_writes(self, keys: Collection[int]) -> None:
        """Other code than a step that can be kept is about to write these variables."""
        if self._validation and not self._validation[0].indexes.keys().isdisjoint(keys):
            self._end_validation()
        self._note_changed(keys)

    def _note_changed(self, keys: Iterable[int]) -> None:
        if self.windows:
            indexes = self.windows[-1].indexes
            self._changed.update(indexes[key] for key in keys if key in indexes)

    def follow(self, model: object) -> None:
        self._target = model

    def begin_fit(self) -> None:
        self._new_fit = True

    def to_explain(self) -> Compiled | None:
        """For `compiles.as_it_ran`, what ran the step that `explain` takes by default. `None` if nothing went wrong."""
        candidates = [self._at_fault.get("train"), self._at_fault.get("eval"), *self._spikes.kept.values()]
        return next((one for one in candidates if one and one.target is not None), None)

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

    def _begin_window(self, function: TracedStep, target: object, irregular: bool, continues: bool) -> None:
        with self.context.caught_up():
            self._judge()
            self._store_later_steps()
        self._writer.wait()  # a step that is being written holds its window's copy
        with self.context.caught_up():
            self._make_room()  # first, so that there are never three large copies
            state = [VariableState(one.name, one.aggregation, one.read()) for one in function.variables]
            self.checked.update(one.name for one in state)
            self.windows.append(Window(state, function, self.compiles.of(target), irregular, continues))

    # As a stage

    def start(self) -> None:
        self._writer.start()
        self.context.notices.listen()

    def stop(self, failed_at: StepId | None) -> None:
        self._stopped = True
        self.context.notices.stop_listening(clean=failed_at is None, needless=lambda: not self.windows)

    def process(self, drained: Drained) -> None:
        hidden = [one for one in drained.blocks if one.spec.replay is not None]
        for one in sorted(hidden, key=lambda one: one.spec.name == LOSS.name):
            self._hold(one)
        drained.blocks = [one for one in drained.blocks if one.spec.replay is None]
        self._overflowed = drained.overflowed
        mode, tapped = drained.first_nonfinite or ("", None)
        unfinished = drained.unfinished()
        self._judge(unfinished, tapped if mode == "train" else None)
        self._judge_validation(unfinished, tapped if mode == "eval" else None)
        self._answer_requests(() if drained.flush else unfinished)
        self._store_later_steps()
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
                elif self.fault is None and self._spikes.begins(window, number):
                    self._keep(number, "spike")
                elif number in self._listed:
                    self._keep(number, "asked")
            previous = number
        if tapped is not None and self.fault is None:
            self._keep_fault(tapped, "tap")

    def _judge_validation(self, unfinished: Container[StepId] = (), tapped: int | None = None) -> None:
        if self._validation is None:
            return
        window, train_step = self._validation
        for number, step in sorted(window.steps.items()):
            if self._at_fault or (("eval", number) in unfinished and number != tapped):
                return
            what = None if step.judged else self._nonfinite(window, number, ())
            step.judged = True
            if what is not None or number == tapped:
                self._at_fault["eval"] = window.compiled
                for held, variable in zip(window.state, window.function.variables, strict=True):
                    held.values[:] = held.values or variable.read()
                with self._losing(number):
                    kept = self._kept([window], number, "tap" if what is None else "nonfinite")
                    self._writer.add(replace(kept, number=train_step, kind="eval"))
                self._report(f"Eval step {number}", what)

    def _keep(self, number: int, reason: Reason) -> None:
        """Has the step written, unless it has been for as grave a reason."""
        if number in self._given and gravity(self._given[number]) >= gravity(reason):
            return
        with self._losing(number):
            places = [place for place, window in enumerate(self.windows) if number in window.steps]
            if not places:
                raise LookupError("its batch is no longer held, or never reached the host.")
            place, window = places[-1], self.windows[places[-1]]
            # The update that is to blame for a spike may lie in the window before.
            reaches_back = (
                reason == "spike"
                and window.continues
                and sum(n < number for n in window.steps) < STEPS_BEFORE
            )
            windows = self.windows[max(place - reaches_back, 0) : place + 1]
            kept = self._kept(windows, number, reason)
            if self.context.worker and not windows[0].irregular and len(windows) > reaches_back:
                kept.state = []  # the chief stores it
            self._given[number] = reason
            if reason == "spike":
                kept.usual_loss = self._spikes.usual_loss(window)
                self._spikes.follow(window, number)
            if self.context.workers > 1:
                self.context.notices.request_steps(list(self._given.copy()), list(self._spikes.kept))
            self._writer.add(kept)

    def _kept(self, windows: list[Window], number: int, reason: Reason) -> KeptStep:
        """From the state of the first of these windows to the step, which is in the last."""
        inputs = [one.inputs(other) for one in windows for other in sorted(one.steps) if other <= number]
        inputs[0].assigned = {}  # the state has those values
        window, function = windows[-1], windows[-1].function
        sums = window.sums(inputs[-2].number if len(inputs) > 1 else None), window.sums(number)
        allowed = list(filter(self._is_allowed, window.nonfinite(number)[0]))
        how = reason, function.unreproducible, function.compiled
        return KeptStep(number, "train", windows[0].state, inputs, *how, *sums, allowed)

    @contextlib.contextmanager
    def _losing(self, number: int) -> Iterator[None]:
        try:
            yield
        except LookupError as cause:
            self._lose(number, str(cause))

    def _store_later_steps(self) -> None:
        for part in self._spikes.finished(self.windows, last=self._stopped or self.fault is not None):
            self._writer.add(part)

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
        workers = 1 if kept.kind == "eval" else context.workers  # no other's share bears on it
        part = write_step(files, kept, context.attempt, context.worker, workers, answered)
        if kept.kind == "train":
            self._written.add(kept.number)
        context.notices.mark_kept(part)

    def _unwritten(self, kept: KeptStep, cause: str) -> None:
        if kept.kind == "train":
            self._given.pop(kept.number, None)  # so that it can be asked for again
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
                self._keep(number, "spike" if number in self.context.notices.spikes else "asked")

    def _hold(self, one: TapBlock) -> None:
        windows = {
            "train": self.windows[-1] if self.windows else None,
            "eval": self._validation[0] if self._validation else None,
        }
        keys, values = one.block.keys[["mode", "step", "replica"]].tolist(), one.block.values
        assert values is not None
        if isinstance(one.spec.replay, Sums):
            self.checked.update(one.spec.replay.results)
        for (mode, step, replica), value in zip(keys, values, strict=True):
            if (window := windows.get(MODES[mode])) is not None:
                # A view would keep all of a drain in memory.
                array = np.array(value, values.dtype) if isinstance(values, np.ndarray) else np.asarray(value)
                window.hold(step, replica, one.spec.replay, array)

    def _fault(self, window: Window, number: int, previous: int | None) -> tuple[Reason, str] | None:
        for index in window.function.loss_scales:
            before = window.sums(previous).get(index, float(window.state[index].values[0]))
            if window.sums(number).get(index, math.inf) <= 1 < before:
                return "skipped", "gradients that are not finite even with almost no loss scale"
        results, variables = window.nonfinite(number)
        # Training doesn't go on from a result or a metric's total.
        harmless = {*results, *(index for index in variables if window.state[index].aggregation == "sum")}
        self._excused = harmless if self._overflowed(("train", number)) else self._excused & harmless
        what = self._nonfinite(window, number, self._excused) if results or variables else None
        return None if what is None else ("nonfinite", what)

    def _nonfinite(self, window: Window, number: int, excused: Container[object]) -> str | None:
        """The first NaN or Inf that the step left, other than on purpose, in words."""
        results, variables = window.nonfinite(number)
        for key in results:
            if key not in excused and not self._is_allowed(key):
                return f"a NaN or Inf in its result{f' {key!r}' if key else ''}"
        # A metric that is NaN on purpose has such a total too. Any other's shows in its own result.
        with_totals = any(map(self._is_allowed, results))
        for index in variables:
            name, aggregation, _ = window.state[index]
            if not (index in excused or self._is_allowed(name) or (with_totals and aggregation == "sum")):
                return f"a NaN or Inf in the variable {name!r}"
        return None

    def _is_allowed(self, name: str) -> bool:
        return any(selector.matches(name, None) for selector in self.context.options.allow_nonfinite)

    def _keep_fault(self, number: int, reason: Reason, what: str | None = None) -> None:
        self.fault = number
        self._at_fault["train"] = next(
            (one.compiled for one in self.windows[::-1] if number in one.steps),
            self.compiles.of(self._target),
        )
        self._keep(number, reason)
        self._report(f"Train step {number}", what)

    def _report(self, step: str, what: str | None) -> None:
        # Whoever catches the error may explain it at once.
        self._awaited |= self.context.options.on_nonfinite == "raise"
        if what is not None:
            error = NonFiniteError(f"{step} left {what}. {how_to_explain(self.context.path, True)}")
            self.context.diagnostics.report("nonfinite", error, self.context.options.on_nonfinite)

"""Which step is running: the clock, and `capture.step`.

Keras's loops and `capture.step` begin and end a `StepSpan`. Each write is tied to the span that its thread was in, from
which `numbering` later takes its step.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ParamSpec, SupportsIndex, TypeVar

from capture._core.errors import CaptureError
from capture._core.options import disabled
from capture._core.record import ABSENT, MODES, Ledger
from capture._core.sampling import as_mode, whole
from capture._hooks.attributes import unconverted
from capture._runtime import active, backend
from capture._runtime.diagnostics import Diagnostics

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
#: A mode, and a step's number in it.
StepId = tuple[str, int]


@dataclass(eq=False, slots=True)
class StepSpan:
    """One marked step, or the consecutive ones of a call of Keras's step function."""

    mode: str
    first: int
    epoch: int
    train_step: int
    planned: int = 1  # the most steps that one call may run
    marked: bool = False  # by `capture.step`: all that runs inside is this one step
    outer: StepSpan | None = None  # those that its thread was in before
    began: bool = False  # something with taps has run in them
    #: How many of them each replica has finished.
    finished: dict[int, int] = field(default_factory=dict)
    #: The records so far of each tap, by stream and step.
    calls: dict[tuple[Any, int], dict[str, int]] = field(default_factory=dict)
    #: The weights that eager code has tapped in it, by replica.
    tapped_weights: dict[Any, set[tuple[str, object]]] = field(default_factory=dict)

    def number(self, offset: int) -> int:
        return self.first if self.marked else self.first + offset

    def finish(self, replica: int, count: int) -> None:
        self.finished[replica] = self.finished.get(replica, 0) + count


class ThreadState(threading.local):
    """What a thread is in the middle of."""

    steps: StepSpan | None = None
    epoch: int = ABSENT


class StepClock:
    """Counts the steps of each mode, on from those of earlier attempts."""

    def __init__(self, earlier: Mapping[str, int], under_strategy: Callable[[], bool]) -> None:
        self._under_strategy = under_strategy
        self.next = Counter({mode: earlier[mode] for mode in MODES if mode in earlier})
        self._first_step: int | None = None
        self._continues = True
        self._restored: int | None = None
        #: The numbers that the last two training steps left out, as those of a loop that counts in tens do.
        self._skips = (0, 0)
        self.train_step = ABSENT
        self.here = ThreadState()
        self._running: list[StepSpan] = []
        self._lock = threading.Lock()

    def move_to(self, next_steps: Mapping[str, int]) -> None:
        """Before the first training step, for a job that is known to start elsewhere than the last one ended."""
        dict.update(self.next, next_steps)
        self._continues = False

    def note_restored(self, step: int) -> None:
        """The job has restored a checkpoint from before that step. If it trains, it starts from the latest such."""
        self._restored = max(step, self._restored or 0)

    def ledger(self) -> Ledger:
        """How far the job has got, with the steps that are running taken for ended."""
        with self._lock:
            next_steps = {mode: step for mode, step in self.next.items() if mode != "train"}
            if self._first_step is not None:
                next_steps["train"] = self.next["train"] + min(self._skips)
            return Ledger(self._first_step, self._continues, next_steps)

    def current(self) -> StepSpan | None:
        """This thread's step. One that has none shares a marked step, and a replica's thread shares any."""
        steps = self.here.steps
        if steps is None:
            for other in self._running[::-1]:
                if other.marked or self._under_strategy():
                    return other
        return steps

    def begin(
        self, mode: str, number: int | None = None, planned: int = 1, *, marked: bool = False
    ) -> StepSpan:
        here = self.here
        with self._lock:
            if (
                self._restored is not None
                and mode == "train"
                and self._first_step is None
                and self._continues
            ):
                self.move_to({"train": self._restored})
            first = self.next[mode] if number is None else number
            if mode == "train":
                self._note_training(first, numbered=number is not None)
            self.next[mode] = first + planned
            steps = StepSpan(mode, first, here.epoch, self.train_step, planned, marked, here.steps)
            self._running.append(steps)
        here.steps = steps
        return steps

    def reopen(self, steps: StepSpan) -> None:
        """Has the latest marked step, which has ended, go on until `end` is called again."""
        with self._lock:
            self._running.append(steps)
        self.here.steps = steps

    def _note_training(self, step: int, *, numbered: bool) -> None:
        if self._first_step is None or step < self._first_step:
            self._first_step, self._continues = step, self._continues and not numbered
        else:
            self._skips = self._skips[1], max(step - self.next["train"], 0)

    def end(self, steps: StepSpan, count: int) -> None:
        """Ends `steps`, of which `count` ran, and returns to those that this thread was in before."""
        self.here.steps = steps.outer
        with self._lock:
            self._running.remove(steps)
            if self.next[steps.mode] == steps.first + steps.planned:  # or another thread has taken the next
                self.next[steps.mode] = steps.first + count
            if steps.mode == "train" and count:
                self.train_step = steps.first + count - 1

    def running(self) -> list[StepSpan]:
        return self._running[:]

    @contextlib.contextmanager
    def resumed(self, steps: StepSpan | None) -> Iterator[None]:
        """Lets this thread run work that was scheduled during `steps`."""
        self.here.steps = steps
        try:
            yield
        finally:
            self.here.steps = None


@dataclass(frozen=True, kw_only=True)
class Stepper:
    """Ends steps, which is when the user's thread gets the errors that were found in them."""

    clock: StepClock
    diagnostics: Diagnostics
    #: Waits until all that has been written is drained, if each step is to be judged before the next begins.
    drain: Callable[[], None] | None

    def end(self, steps: StepSpan, error: BaseException | None) -> None:
        """Ends what `clock.begin` began: one marked step, or else as many as its replicas report, if any does."""
        if active.get(Stepper) is not self:  # as in a forked child
            return
        count = max(steps.finished.values(), default=0)
        if error is None or isinstance(error, CaptureError):  # ours are raised after the step, which counts
            count = count or steps.planned
        elif steps.began and not isinstance(error, (StopIteration, backend.current().end_of_data)):
            count = min(count + 1, steps.planned)  # the step that was cut short may have records
        self.clock.end(steps, 1 if steps.marked else count)
        if error is None:
            if self.drain is not None:
                self.drain()
            self.diagnostics.raise_pending()


@unconverted
def step(number: SupportsIndex | None = None, mode: str = "train") -> _Step:
    """Marks one step of a hand-written loop. Keras's `fit`, `evaluate` and `predict` don't need it.

    Put it around the call of the step function, not inside that. With no session it does nothing.

    Args:
        number: The step's number. By default, one more than the last step of its mode.
        mode: `"train"`, `"eval"`, `"predict"` or `"other"`. Each mode counts its own steps.

    Returns:
        A context manager. As a decorator, `@capture.step()`, it makes each call of a function one step.

    Example:
        >>> train = tf.function(lambda x: capture.tap("x", x))
        >>> with capture.session("runs/step"):
        ...     for number in (10, 20):
        ...         with capture.step(number):
        ...             _ = train(tf.ones(2))
        >>> [record.step for record in capture.open("runs/step").records("x")]
        [10, 20]
    """
    if callable(number):  # the function would silently never run
        raise TypeError(
            "capture.step was given a function. As a decorator it needs brackets: @capture.step()."
        )
    return _Step(number, mode)


class _Step:
    """A class, since this runs on every step and a generator costs several times as much."""

    __slots__ = ("_mode", "_number", "_running")

    def __init__(self, number: SupportsIndex | None, mode: str) -> None:
        self._number, self._mode = number, mode
        self._running: tuple[Stepper, StepSpan] | None = None

    def __enter__(self) -> None:
        if (stepper := active.get(Stepper)) is None and disabled():
            return
        if backend.current().is_tracing():
            raise RuntimeError(
                "capture.step is inside a tf.function or jax.jit, where it would run only once, while tracing. "
                "Put it around the call of that function."
            )
        given, mode = self._number, as_mode("mode", self._mode)
        number = (
            None
            if given is None
            else whole("number", given.numpy() if hasattr(given, "numpy") else given, least=0)
        )
        if stepper is None:
            return
        if stepper.clock.here.steps is not None or self._running is not None:
            raise RuntimeError(
                "capture.step is inside another step, and steps don't nest. Keep only the outer one."
            )
        self._running = stepper, stepper.clock.begin(mode, number, marked=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._running is not None:
            (stepper, steps), self._running = self._running, None
            stepper.end(steps, error)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def marked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with _Step(self._number, self._mode):
                return function(*args, **kwargs)

        return marked

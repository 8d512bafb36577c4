"""Which step is running."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from capture._core.record import ABSENT, MODES, Ledger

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
    #: The index and the device of the worker on which a coordinator's thread is running a call.
    remote: tuple[int, str] | None = None
    in_own_run = False  # of a v1 Session
    in_backward_pass = False


class StepClock:
    """Counts the steps of each mode, on from those of earlier attempts."""

    def __init__(self, earlier: Mapping[str, int], under_strategy: Callable[[], bool]) -> None:
        self._under_strategy = under_strategy
        self.next = Counter({mode: earlier[mode] for mode in MODES if mode in earlier})
        self._first_step: int | None = None
        self._continues = True
        self._stride = 1  # of training steps that have their own numbers, such as every 10th
        self.train_step = ABSENT
        self.here = ThreadState()
        self._running: list[StepSpan] = []
        self._lock = threading.Lock()

    def move_to(self, next_steps: Mapping[str, int]) -> None:
        """Before the first training step, for a job that is known to start elsewhere than the last one ended."""
        dict.update(self.next, next_steps)
        self._continues = False

    def ledger(self) -> Ledger:
        """How far the job has got, with the steps that are running taken for ended."""
        with self._lock:
            next_steps = {mode: step for mode, step in self.next.items() if mode != "train"}
            if self._first_step is not None:
                next_steps["train"] = self.next["train"] + self._stride - 1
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
            self._stride = max(step - self.next["train"], 0) + 1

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

"""Which step is running."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from capture._core.record import ABSENT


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
    """Counts the steps of each mode."""

    def __init__(self, start_step: int, under_strategy: Callable[[], bool]) -> None:
        self._under_strategy = under_strategy
        self.next = Counter(train=start_step)
        self.train_step = ABSENT
        self.here = ThreadState()
        self._running: list[StepSpan] = []
        self._lock = threading.Lock()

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

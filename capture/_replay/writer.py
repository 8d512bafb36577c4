"""Stores the steps that `keeper` keeps, from a thread of its own, so that a slow store can't hold up the drain."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from capture._store.replay import KeptStep


class StepWriter:
    """Each step that it is given is either written, or told to `lose`.

    Args:
        write: stores a step or raises, and calls its second argument each time that the store answers.
        lose: gets a step and why it was not stored, in any thread.
        stall_timeout: the seconds for which a store that doesn't answer is waited for.
    """

    def __init__(
        self,
        write: Callable[[KeptStep, Callable[[], None]], None],
        lose: Callable[[KeptStep, str], None],
        stall_timeout: float,
    ) -> None:
        self._write, self._lose, self._stall_timeout = write, lose, stall_timeout
        self._changed = threading.Condition()
        self._waiting: deque[KeptStep] = deque()  # the first may be being written
        self._asked_at: float | None = None  # when the store was asked for the answer that is due
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="capture-keep", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, step: KeptStep) -> None:
        with self._changed:
            self._waiting.append(step)
            self._changed.notify_all()

    def wait(self) -> None:
        """Until no step is waiting. If the store stalls first, they are lost. A stall is waited out only once."""
        with self._changed:
            while self._waiting:
                now = time.monotonic()
                if (left := (self._asked_at or now) + self._stall_timeout - now) > 0:
                    self._changed.wait(min(left, 60))
                else:
                    cause = f"the store has not answered for {self._stall_timeout:g} s."
                    self._lose(self._waiting.popleft(), cause)

    def stop(self) -> None:
        """Ends the thread. A write that hangs is left behind."""
        with self._changed:
            self._stopping, idle = True, self._asked_at is None
            self._changed.notify_all()
        if idle and self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while self._write_next():
            pass

    def _write_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopping)
            if self._stopping:
                return False
            step, cause = self._waiting[0], None
            self._answered()
        try:
            self._write(step, self._answered)
        except Exception as error:
            cause = str(error) or repr(error)
        with self._changed:
            if self._waiting and self._waiting[0] is step:  # or `wait` has given up on it
                self._waiting.popleft()
                if cause is not None:
                    self._lose(step, cause)
            self._asked_at = None
            self._changed.notify_all()
        return True

    def _answered(self) -> None:
        self._asked_at = time.monotonic()

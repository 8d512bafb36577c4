"""Work that a session repeats in a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable

from capture._runtime.diagnostics import Diagnostics


class Periodic(threading.Thread):
    def __init__(self, name: str, seconds: float, work: Callable[[], None], diagnostics: Diagnostics) -> None:
        super().__init__(name=name, daemon=True)
        self._seconds, self._work, self._diagnostics = seconds, work, diagnostics
        self._stopping = threading.Event()

    def run(self) -> None:
        while not self._stopping.wait(self._seconds):
            try:
                self._work()
            except Exception as error:
                self._diagnostics.report((self.name, type(error).__name__), error, self._diagnostics.on_error)

    def stop(self) -> None:
        self._stopping.set()
        if self.is_alive():
            self.join()

"""Carries warnings and errors from wherever they arise to the thread that trains.

Most faults are found in one of the session's own threads, where raising would reach nobody. They wait here until the
user's thread ends a step, flushes or closes the session.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping

from capture._core.errors import CaptureWarning, RecordsLostError


def listing(names: Iterable[str], most: int = 8) -> str:
    quoted = [repr(name) for name in sorted(names)]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


class Diagnostics:
    def __init__(self, on_error: str) -> None:
        self.on_error = on_error
        self.pending: BaseException | None = None
        self._said: set[Hashable] = set()
        self._lock = threading.Lock()

    def report(self, key: Hashable, error: Exception, policy: str) -> None:
        """Warns of `error` or has it raised, as `policy` says, once for each `key`."""
        with self._lock:
            if key in self._said or policy == "ignore":
                return
            self._said.add(key)
        if policy == "raise":
            self.defer(error)
            return
        try:
            # With no line, since it would be one of ours, often in another thread.
            warnings.warn_explicit(str(error), CaptureWarning, "capture", 0, module="capture")
        except CaptureWarning as promoted:  # by a warnings filter
            self.defer(promoted)

    def warn(self, message: str) -> None:
        self.report(message, CaptureWarning(message), "warn")

    def lost(self, counts: Mapping[str, int], cause: str) -> None:
        message = f"Records of {listing(counts)} were lost, and are counted in `dropped`: {cause}"
        message = message if counts else cause
        if self.on_error == "raise":
            self.defer(RecordsLostError(message))
        else:
            # A store's message may name a different file each time.
            self.report(("lost", cause[:40]), RecordsLostError(message), "warn")

    def defer(self, error: BaseException) -> None:
        with self._lock:
            self.pending = self.pending or error

    def raise_pending(self) -> None:
        if self.pending is not None:
            with self._lock:
                error, self.pending = self.pending, None
            if error is not None:
                raise error


class Periodic(threading.Thread):
    """Repeats some work, whose errors it reports."""

    def __init__(
        self, name: str, seconds: float, work: Callable[[], object], diagnostics: Diagnostics
    ) -> None:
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

"""Stores a worker's latest notice from a thread of its own, so that posting one never waits for the store."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any


class NoticeWriter:
    """A notice replaces the one before it, so of those that are posted during a write only the last is stored.

    That matters in Google Cloud Storage, which takes one write a second to a name.

    Args:
        write: stores a notice, or raises.
        stall_timeout: the seconds for which one write is waited for.
    """

    def __init__(self, write: Callable[[dict[str, Any]], None], stall_timeout: float) -> None:
        self._write, self._stall_timeout = write, stall_timeout
        self._changed = threading.Condition()
        self._latest: dict[str, Any] = {}
        # Requests to store the latest notice are numbered from 1. These are the last ones to get that far.
        self._asked = self._tried = self._stored = 0
        self._writing_since: float | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="capture-post", daemon=True)
        self._thread.start()

    def post(self, notice: Mapping[str, Any]) -> None:
        with self._changed:
            self._latest = dict(notice)
            self._asked += 1
            self._changed.notify_all()

    def flush(self) -> bool:
        """Waits for the latest notice, and says whether it is stored. One that had failed is tried again."""
        with self._changed:
            if self._stored < self._tried == self._asked:
                self._asked += 1
            asked = self._asked
            self._changed.notify_all()
            while self._tried < asked and not self._closed:
                now = time.monotonic()
                if (left := (self._writing_since or now) + self._stall_timeout - now) <= 0:
                    break
                self._changed.wait(min(left, 60))
            return self._stored >= asked

    def close(self) -> None:
        """Ends the thread. A write that hangs is left behind."""
        with self._changed:
            self._closed, idle = True, self._writing_since is None
            self._changed.notify_all()
        if idle:
            self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._tried < self._asked)
                if self._closed:
                    return
                notice, asked, self._writing_since = self._latest, self._asked, time.monotonic()
            with contextlib.suppress(Exception):  # `flush` tries again, and tells its caller
                self._write(notice)
                self._stored = asked
            with self._changed:
                self._tried, self._writing_since = asked, None
                self._changed.notify_all()

"""`capture.open(path, wait=...)`."""

from __future__ import annotations

import numbers
import time

from capture._store import layout
from capture._store.protocol import Files


def wait_for_run(files: Files, seconds: float) -> None:
    """Returns once there is a run, or the time is up. Opening it then says what is there instead."""
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"`wait` must be a number of seconds, such as 60, not {seconds!r}.")
    if not float(seconds) >= 0:
        raise ValueError(f"`wait` is {seconds}. Give a number of seconds, zero or more.")
    deadline, pause = time.monotonic() + seconds, 0.01
    while (left := deadline - time.monotonic()) > 0 and layout.read_root(files) is None:
        time.sleep(min(pause, left))
        pause = min(2 * pause, 1.0 if files.remote else 0.1)

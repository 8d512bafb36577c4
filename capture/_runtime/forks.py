"""Takes a forked child out of its parent's session."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

from capture._runtime.patches import Patches

_leave: list[Callable[[], None]] = []
#: For each thread that is forking, the signals that it had blocked before.
_masks: dict[int, set[int | signal.Signals]] = {}


def in_children(leave: Callable[[], None], patches: Patches) -> None:
    """Calls `leave` first thing in each child that is forked before `patches` is restored."""
    _leave.append(leave)
    patches.on_restore(lambda: _leave.remove(leave))


def _block() -> None:
    # Python forgets a signal that reaches the child while that still has our handlers.
    if _leave:
        _masks[threading.get_ident()] = signal.pthread_sigmask(
            signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT}
        )


def _unblock() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_child() -> None:
    try:
        for leave in _leave[:]:
            leave()
    finally:
        _unblock()


if hasattr(os, "register_at_fork"):  # Windows doesn't fork
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_start_child)

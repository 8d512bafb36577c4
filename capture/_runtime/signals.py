"""What a session does when its process is signalled or forked.

SIGTERM flushes, and neither it nor Ctrl-C lands in the middle of a drain. A forked child, which has none of the
session's threads, leaves the session.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes microseconds, at each step
import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from capture._hooks.attributes import Hooks

_leave: list[Callable[[], None]] = []
#: For each thread that is forking, the signals that it had blocked before.
_masks: dict[int, set[int | signal.Signals]] = {}


class DeferredSignals:
    """Inside its `with` block a signal waits for the end. A second one does not."""

    def __init__(self) -> None:
        self._main = threading.main_thread().ident
        self._depth = 0
        self._waiting: Callable[[], None] | None = None
        #: Ours for Ctrl-C, while it stands in for Python's own.
        self._interrupt: Callable[[int, FrameType | None], None] | None = None

    def install(self, hooks: Hooks, flush: Callable[[], None], close: Callable[[], None]) -> None:
        if threading.get_ident() != self._main:  # as under Ray Train; only the main thread can have handlers
            return

        def respond(number: int, frame: FrameType | None, previous: Any) -> None:
            try:
                if not self._depth and number == signal.SIGTERM:
                    (flush if callable(previous) else close)()
            finally:
                if callable(previous):
                    previous(number, frame)
                else:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)

        for number in (signal.SIGTERM, signal.SIGINT):
            previous = signal.getsignal(number)
            if callable(previous) or (previous == signal.SIG_DFL and number == signal.SIGTERM):
                handler = functools.partial(self._handle, functools.partial(respond, previous=previous))
                hooks.on_restore(functools.partial(_put_back, number, handler, previous))
                if previous is signal.default_int_handler and number == signal.SIGINT:
                    hooks.on_restore(lambda: setattr(self, "_interrupt", None))
                    self._interrupt = handler
                signal.signal(number, handler)

    def _handle(self, respond: Callable[..., None], number: int, frame: FrameType | None) -> None:
        if self._depth and self._waiting is None:
            self._waiting = functools.partial(respond, number, frame)
        else:
            self._waiting = None
            respond(number, frame)

    def __enter__(self) -> None:
        if threading.get_ident() == self._main:
            # A notebook's kernel puts Python's own handler back before each cell.
            if self._interrupt and _signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self._interrupt)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == self._main:
            self._depth -= 1
            if self._waiting is not None and not self._depth:
                respond, self._waiting = self._waiting, None
                respond()


def _put_back(number: int, ours: Any, previous: Any) -> None:
    if signal.getsignal(number) is ours and threading.current_thread() is threading.main_thread():
        signal.signal(number, previous)


def in_children(leave: Callable[[], None], hooks: Hooks) -> None:
    """Calls `leave` first thing in each child that is forked before `hooks` is restored."""
    _leave.append(leave)
    hooks.on_restore(lambda: _leave.remove(leave))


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

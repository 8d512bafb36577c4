"""Lends buffers to calls, so that calls which overlap never share one."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import tensorflow as tf

from capture._tf.device.variables import Variables
from capture._tf.host.buffer import Buffer


class Buffers:
    def __init__(self, worker: int, size: int | None) -> None:
        self._worker, self._size = worker, size
        self._pools: dict[tuple[Variables, Any], list[Buffer]] = {}
        self._lock = threading.Lock()
        self.by_key: dict[int, Buffer] = {}

    def borrow(self, variables: Variables, remote: tuple[int, str] | None) -> Buffer:
        """A buffer that nobody else is using, with `busy` held: that of `variables`, or else a twin.

        `remote` is the index and the device of the worker that a coordinator has chosen for the call.
        """
        pool = self._pools.get((variables, remote)) or self._pools.setdefault((variables, remote), [])
        for buffer in pool:
            if not buffer.variables.ruined and buffer.busy.acquire(blocking=False):
                return buffer
        with self._lock:
            if remote is not None:
                buffer = Buffer(variables.twin(remote[1]), remote[0], self._size)
            else:
                own = variables.twin(variables.device) if pool or variables.ruined else variables
                buffer = Buffer(own, self._worker, self._size)
            buffer.busy.acquire()
            return self._add(pool, buffer)

    def in_v1_session(self, variables: Variables, session: Any) -> Buffer:
        """The one buffer that `variables` has in a v1 Session, whose graph locks it for each write."""
        with self._lock:
            pool = self._pools.setdefault((variables, session), [])
            return pool[0] if pool else self._add(pool, Buffer(variables, self._worker, self._size, session))

    def forget(self, variables: Variables, remote: tuple[int, str]) -> None:
        """Gives up on a worker's buffer, which is gone if the worker was restarted."""
        for buffer in self._pools.pop((variables, remote), ()):
            del self.by_key[buffer.key]

    def release(self) -> None:
        for buffer in self.by_key.values():
            # A v1 Session may be closed by now, and a remote worker gone.
            with contextlib.suppress(RuntimeError, tf.errors.OpError):
                buffer.release()
        self.by_key.clear()
        self._pools.clear()

    def _add(self, pool: list[Buffer], buffer: Buffer) -> Buffer:
        pool.append(buffer)
        self.by_key[buffer.key] = buffer
        return buffer

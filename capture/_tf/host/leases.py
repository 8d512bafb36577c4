"""Lends queues and buffers to calls, so that calls which overlap never share one."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import tensorflow as tf

from capture._tf.device.buffer import DeviceBuffer
from capture._tf.device.host_queue import HostQueue
from capture._tf.device.variables import V1Session
from capture._tf.host.buffer_reader import BufferReader
from capture._tf.host.queue_reader import QueueReader

Resource = HostQueue | DeviceBuffer
Reader = QueueReader | BufferReader
#: The index and the device of the worker that a coordinator has chosen for a call.
Remote = tuple[int, str]


class Leases:
    def __init__(self, worker: int, buffer_size: int | None) -> None:
        self._worker, self._buffer_size = worker, buffer_size
        self._pools: dict[tuple[Resource, Any], list[Reader]] = {}
        self._lock = threading.Lock()

    def borrow(self, resource: Resource, remote: Remote | None) -> Reader:
        """A reader that nobody else is using, with `busy` held: that of the resource, or else of a twin."""
        pool = self._pools.get((resource, remote)) or self._pools.setdefault((resource, remote), [])
        for reader in pool:
            if not reader.resource.invalidated and reader.busy.acquire(blocking=False):
                return reader
        with self._lock:
            if remote is not None:
                reader = self._reader(resource.duplicate(remote[1]), remote[0], None)
            else:
                own = resource.duplicate(resource.device) if pool or resource.invalidated else resource
                reader = self._reader(own, self._worker, None)
            reader.busy.acquire()
            pool.append(reader)
            return reader

    def in_v1_session(self, resource: Resource, session: V1Session) -> Reader:
        """The one reader that a resource has in a v1 Session, whose runs share it."""
        with self._lock:
            pool = self._pools.setdefault((resource, session), [])
            if not pool:
                pool.append(self._reader(resource, self._worker, session))
            return pool[0]

    def forget(self, resource: Resource, remote: Remote) -> None:
        """Gives up on what a worker held, which is gone if the worker was restarted."""
        self._pools.pop((resource, remote), None)

    def release(self) -> None:
        for reader in (reader for pool in self._pools.values() for reader in pool):
            # A v1 Session may be closed by now, and a remote worker gone.
            with contextlib.suppress(RuntimeError, tf.errors.OpError):
                reader.release()
        self._pools.clear()

    def _reader(self, resource: Resource, worker: int, session: V1Session | None) -> Reader:
        if isinstance(resource, HostQueue):
            return QueueReader(resource, worker, session)
        return BufferReader(resource, worker, session, self._buffer_size)

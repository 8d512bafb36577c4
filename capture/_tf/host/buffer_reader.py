"""The host's side of one buffer, for as long as a session is open.

The training thread never reads the device. When a buffer has probably filled, it takes the arrays by reference, as
a segment for the drain, and gives the buffer new ones.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._tf.device.buffer import MISSES, ROW, DeviceBuffer, StorageType
from capture._tf.device.variables import V1Session
from capture._tf.host.segment import Segment, Snapshot
from capture._tf.host.sizing import DRAIN_ROWS, ArraySize, Needs, RowsNeeded, size_for
from capture._tf.internals import Tensor

#: Segments that may be waiting to leave the device. With two, one can be copied while the next step runs.
_MOST_WAITING = 2
#: A segment this old is handed over however little it holds, since reading one in place makes XLA copy it.
_OLDEST_SECONDS = 0.25

#: Buffers begin with stamps that are far apart, so that their tokens differ.
_first_stamps = itertools.cycle(range(0, 1 << 31, 1 << 21))


class BufferReader:
    """Only the thread that holds `busy` makes calls that write to it, or changes its variables."""

    def __init__(
        self, buffer: DeviceBuffer, worker: int, session: V1Session | None, limit: int | None
    ) -> None:
        self.resource, self.worker = buffer, worker
        self.busy = threading.Lock()
        #: Taken for each segment that is handed over, and given back once that has left the device.
        self.room = threading.Semaphore(_MOST_WAITING)
        #: The stamp of the first run of compiled code that the drain has yet to number.
        self.next_stamp = next(_first_stamps)
        self._session, self._limit = session, limit
        self._gates: dict[SamplingRule, bool] = {}
        self._sizes: dict[StorageType, ArraySize] = {}
        self._zeros = np.zeros(0, np.uint32)  # what the cursor starts from
        self._used: dict[StorageType, int] = {}  # an estimate
        self._recounted: dict[StorageType, int] = {}
        self._full = False
        #: Arrays whose records have been stored. A GPU's allocator keeps its own, but on a CPU new pages are slow.
        self._unused: dict[StorageType, deque[Tensor]] = {}
        self._fitting: object = None
        self._handed_over = -_OLDEST_SECONDS
        self._lock = threading.Lock()
        self.segment = Segment(self._peek)
        buffer.stamp.assign(session, np.array([self.next_stamp], np.uint32))

    @property
    def written(self) -> bool:
        return bool(self._used)

    def set_gates(self, plans: Mapping[SamplingRule, tuple[bool, ...]]) -> None:
        for rule, plan in plans.items():
            if self._gates.get(rule) != plan[0] and rule in self.resource.gates:
                self.resource.gates[rule].allocate(self._session, [int(plan[0])])
                self._gates[rule] = plan[0]

    def forget_gates(self) -> None:
        """After a call that changed them from step to step."""
        self._gates.clear()

    def advance_stamp(self) -> None:
        self.resource.advance_stamp(self._session)

    def fits(self, needs: Needs, steps: int, layouts: int) -> bool:
        """Whether a call of this many recorded steps has room, and needs no array to be larger."""
        if self._fitting != (needs, steps, layouts):
            if self._sizes_for(needs, steps) != self._sizes or len(self._zeros) < MISSES + 2 * layouts:
                return False
            self._fitting = (needs, steps, layouts)
        for storage, need in needs.items():
            used, capacity, rows = (
                self._used.get(storage, 0),
                self._sizes[storage].capacity,
                need.rows * steps,
            )
            if used and (used + rows > capacity if need.exact else 2 * (used + rows) > capacity):
                return False
        return True

    def count(self, needs: Needs, steps: int) -> None:
        """Notes what a call is about to write."""
        for storage, need in needs.items():
            used = self._used[storage] = self._used.get(storage, 0) + need.rows * steps
            self._full |= used >= DRAIN_ROWS[storage]

    def recount(self) -> Needs:
        """Replaces the estimate of what has been written by the cursor. Returns its gain since the last time."""
        heads = np.asarray(self.resource.cursor.read(self._session)).tolist()
        before, self._recounted = self._recounted, {storage: heads[storage] for storage in self._used}
        self._used = dict(self._recounted)
        self._full = any(rows >= DRAIN_ROWS[storage] for storage, rows in self._used.items())
        return {storage: RowsNeeded(rows - before.get(storage, 0)) for storage, rows in self._used.items()}

    def is_due(self) -> bool:
        """Whether the present segment is worth handing over."""
        return self._full or time.monotonic() - self._handed_over > _OLDEST_SECONDS

    def hand_over(self) -> Segment:
        """Ends the present segment, which keeps the arrays. The caller has taken `room` for it."""
        with self._lock:
            ended = self.segment
            ended.end(self._snapshot(reuse="CPU" in self.resource.device), self.room.release)
            self._begin_segment(self._sizes)
        self._handed_over = time.monotonic()
        return ended

    def start_over(self, needs: Needs, steps: int, layouts: int) -> None:
        """Empties the buffer, and gives it the size for such a call. All that it holds must have been drained."""
        with self._lock:
            if len(self._zeros) < MISSES + 2 * layouts:
                self._zeros = np.zeros(ROW * (8 + 8 * layouts // ROW), np.uint32)
                if self._session is None:  # kept on the device, since a copy to a GPU waits for the GPU
                    with tf.device(self.resource.device):
                        self._zeros = tf.identity(self._zeros)
            sizes = self._sizes_for(needs, steps)
            if sizes != self._sizes:
                self._fitting = None
            self._begin_segment(sizes)

    def release(self) -> None:
        """Frees the arrays and shuts the gates, so that the traces that use it record nothing from now on."""
        self._unused = {storage: deque(maxlen=0) for storage in self._unused}
        if not self.resource.invalidated:
            self.set_gates(dict.fromkeys(self.resource.gates, (False,)))
            for array in self.resource.arrays.values():
                array.allocate(self._session, 0, 1)

    def _sizes_for(self, needs: Needs, steps: int) -> dict[StorageType, ArraySize]:
        sizes = dict.fromkeys(self.resource.arrays, ArraySize(0, 1)) | self._sizes
        for storage, need in needs.items():
            sizes[storage] = size_for(storage, need, steps, sizes[storage], self._limit)
        return sizes

    def _begin_segment(self, sizes: dict[StorageType, ArraySize]) -> None:
        for storage, size in sizes.items():
            array = self.resource.arrays[storage]
            if size != self._sizes.get(storage):
                array.allocate(self._session, *size)
                self._unused[storage] = deque(maxlen=_MOST_WAITING)
            elif self.segment.ended and self._unused[storage]:
                array.rows.assign(None, self._unused[storage].pop())
            elif self.segment.ended and size.capacity:
                array.rows.allocate(self._session, [sum(size), ROW])
        self.resource.cursor.assign(self._session, self._zeros)
        self._sizes, self._used, self.segment = sizes, {}, Segment(self._peek)
        self._full, self._recounted = False, {}

    def _peek(self, segment: Segment) -> Snapshot | None:
        """The buffer as it is now, unless that segment has just ended."""
        with self._lock:
            return self._snapshot() if segment is self.segment else None

    def _snapshot(self, *, reuse: bool = False) -> Snapshot:
        # In this order, a call that is running can only have added to what the stamp and the cursor tell of.
        buffer, session = self.resource, self._session
        stamp, cursor = (variable.snapshot(session) for variable in (buffer.stamp, buffer.cursor))
        sizes = {storage: size for storage, size in self._sizes.items() if size.capacity}
        arrays = {
            storage: buffer.arrays[storage].rows.snapshot(
                session, self._unused[storage].append if reuse else None
            )
            for storage in sizes
        }
        return Snapshot(stamp, cursor, arrays, self._sizes)

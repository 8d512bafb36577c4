"""Where one replica's records go under XLA: arrays in the memory of its device.

There is one array for each width of element, so that nothing is packed, and a log with a header for each write.
They outlive a session, shrunk to nothing, because a function traced in one session records in the next.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._tf import internals
from capture._tf.device.variables import HostOp, V1Session, Variable, outside_traces
from capture._tf.internals import Tensor

#: The last axis of each array, which is the width of a TPU's tiles. A write takes whole rows.
ROW = 128


class StorageType(enum.IntEnum):
    """An array of the buffer. Its number is the place of its head in the cursor."""

    LOG = 0
    # Unsigned, because XLA may flush or widen the floats that it moves, and a GPU keeps int32 on the host.
    UINT8 = 1
    UINT16 = 2
    UINT32 = 3
    # A TPU can't bitcast these.
    INT64 = 4
    FLOAT64 = 5

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("uint32" if self is StorageType.LOG else self.name.lower())


#: After the heads, the cursor counts the writes that found no room in the log: for each layout's id, those whose
#: `when` was false and then the others.
MISSES = len(StorageType)


class BufferArray:
    """The rows of one carrier. A write that doesn't fit is aimed at the last of them, which are spare."""

    def __init__(self, storage: StorageType) -> None:
        self.rows = Variable(tf.as_dtype(storage.dtype), (None, ROW))
        #: Has no elements. Its length is that of the spare rows, which XLA must know as it compiles.
        self.spare = Variable(tf.float32, (None, 0))

    def allocate(self, session: V1Session | None, capacity: int, spare: int) -> None:
        self.rows.allocate(session, [capacity + spare, ROW])
        self.spare.allocate(session, [spare, 0])


class DeviceBuffer:
    """Make one under `outside_traces`, on the device where it is to live."""

    def __init__(self, replica: int) -> None:
        self.replica = replica
        self.graph = None if tf.executing_eagerly() else internals.default_graph()
        self.cursor = Variable(tf.uint32, (None,))
        #: Counts the recorded runs of compiled code. Each header has it, and it is advanced outside XLA.
        self.stamp = Variable(tf.uint32, (1,))
        #: Empty, and so no part of the program, but in a dry run. It then counts the rows that the writes need.
        self.needs = Variable(tf.int64, (None, 2))
        self.arrays: dict[StorageType, BufferArray] = {}
        #: For each rule, a vector of length 1 if the step is recorded, and else 0. XLA compiles for each shape.
        self.gates: dict[SamplingRule, Variable] = {}
        self.device: str = self.cursor.handle.device
        #: XLA has freed its memory, and any use of it would crash the process.
        self.invalidated = False
        # Kept on the device, since a copy to a GPU waits for the GPU.
        one = tf.identity(tf.constant([1], tf.uint32))
        self.advance_stamp = HostOp(functools.partial(internals.assign_add, self.stamp.handle, one))
        if self.graph is None:
            self.cursor.allocate(None, [ROW])
            self.stamp.allocate(None, [1])
            self.needs.allocate(None, [0, 2])

    @property
    def handles(self) -> list[Tensor]:
        return [variable.handle for variable in self._variables(list(self.gates), list(self.arrays))]

    def gate(self, rule: SamplingRule) -> Variable:
        if rule not in self.gates:
            with outside_traces(self.device):
                gate = Variable(tf.float32, (None,))
                if self.graph is None:
                    gate.allocate(None, [0])
                self.gates.setdefault(rule, gate)  # threads may trace at the same time
        return self.gates[rule]

    def array(self, storage: StorageType) -> BufferArray:
        if storage not in self.arrays:
            with outside_traces(self.device):
                array = BufferArray(storage)
                if self.graph is None:
                    array.allocate(None, 0, 1)
                self.arrays.setdefault(storage, array)
        return self.arrays[storage]

    def invalidate(self) -> None:
        self.invalidated = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # never freed, not even at exit

    def duplicate(self, device: str) -> DeviceBuffer:
        with outside_traces(device):
            return DeviceBuffer(self.replica)

    def replacements(self, duplicate: DeviceBuffer) -> dict[int, Tensor]:
        """The twin's handles, by the `id` of those they replace in a call."""
        return {id(ours.handle): theirs.handle for ours, theirs in self.pairs(duplicate)}

    def pairs(self, duplicate: DeviceBuffer) -> list[tuple[Variable, Variable]]:
        """Each of its variables with the twin's."""
        rules, storages = list(self.gates), list(self.arrays)
        return list(zip(self._variables(rules, storages), duplicate._variables(rules, storages), strict=True))

    def _variables(self, rules: list[SamplingRule], storages: list[StorageType]) -> list[Variable]:
        both = [variable for array in map(self.array, storages) for variable in (array.rows, array.spare)]
        return [self.cursor, self.stamp, self.needs, *map(self.gate, rules), *both]

"""Where one replica's records go under XLA: arrays in the memory of its device.

There is one array for each width of element, so that values keep their bits, and a log with a header for each write.
They outlive a session, shrunk to nothing, because a function traced in one session records in the next. `buffer_ops`
traces the writes, `sizing` chooses the arrays' lengths, and `buffer_reader` empties them.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.sampling import SamplingRule
from capture._runtime.writes import Part, Shape, WriteLayout
from capture._tf import internals
from capture._tf.internals import Tensor
from capture._tf.values import likely_size
from capture._tf.variables import FixedVariable, HostOp, V1Session, Variable, outside_traces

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
    #: Only on a CPU: the values that the host reduces, which the session's `buffer` does not limit.
    SCANNED = 6

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype({"LOG": "uint32", "SCANNED": "float32"}.get(self.name, self.name.lower()))


#: After the heads, the cursor counts the writes that found no room in the log: for each layout's id, those whose
#: `when` was false and then the others.
MISSES = len(StorageType)


class BufferArray:
    """The rows of one storage type. A write that doesn't fit is aimed at the last of them, which are spare."""

    def __init__(self, rows: Variable, spare: Variable) -> None:
        self.rows = rows
        #: Has no elements. Its length is that of the spare rows, which XLA must know as it compiles.
        self.spare = spare

    def allocate(self, session: V1Session | None, capacity: int, spare: int) -> None:
        self.rows.allocate(session, [capacity + spare, ROW])
        self.spare.allocate(session, [spare, 0])


class DeviceBuffer:
    """Make one under `outside_traces`, on the device where it is to live."""

    def __init__(self, replica: int) -> None:
        self.replica = replica
        self.graph = None if tf.executing_eagerly() else internals.default_graph()
        self.cursor = self._variable(tf.uint32, (None,), (ROW,))
        #: Counts the recorded runs of compiled code. Each header has it, and it is advanced outside XLA.
        self.stamp = self._variable(tf.uint32, (1,), (1,))
        #: Empty, and so no part of the program, but in a dry run. It then counts the rows that the writes need.
        self.needs = self._variable(tf.int64, (None, 2), (0, 2))
        self.arrays: dict[StorageType, BufferArray] = {}
        #: For each rule, a vector of length 1 if the step is recorded, and else 0. XLA compiles for each shape.
        self.gates: dict[SamplingRule, Variable] = {}
        self.device: str = self.cursor.handle.device
        #: Its device has no kernels of its own, so even a branch on it is compiled.
        self.compiles_every_op = "device:TPU:" in self.device or "device:XLA_" in self.device
        #: XLA has freed its memory, and any use of it would crash the process.
        self.invalidated = False
        # Kept on the device, since a copy to a GPU waits for the GPU.
        one = tf.identity(tf.constant([1], tf.uint32))
        self.advance_stamp = HostOp(functools.partial(internals.assign_add, self.stamp.handle, one))

    @property
    def handles(self) -> list[Tensor]:
        return [variable.handle for variable in self._variables(list(self.gates), list(self.arrays))]

    def gate(self, rule: SamplingRule) -> Variable:
        if rule not in self.gates:
            with outside_traces(self.device):
                gate = self._variable(tf.float32, (None,), (0,))
                self.gates.setdefault(rule, gate)  # threads may trace at the same time
        return self.gates[rule]

    def array(self, storage: StorageType) -> BufferArray:
        if storage not in self.arrays:
            with outside_traces(self.device):
                rows = self._variable(tf.as_dtype(storage.dtype), (None, ROW), (1, ROW))
                spare = self._variable(tf.float32, (None, 0), (1, 0))
                self.arrays.setdefault(storage, BufferArray(rows, spare))
        return self.arrays[storage]

    def invalidate(self) -> None:
        self.invalidated = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # never freed, not even at exit

    def duplicate(self, device: str) -> DeviceBuffer:
        with outside_traces(device):
            return type(self)(self.replica)

    def replacements(self, duplicate: DeviceBuffer) -> dict[int, Tensor]:
        """The duplicate's handles, by the `id` of those they replace in a call."""
        return {id(ours.handle): theirs.handle for ours, theirs in self.pairs(duplicate)}

    def pairs(self, duplicate: DeviceBuffer) -> list[tuple[Variable, Variable]]:
        """Each of its variables with the duplicate's."""
        rules, storages = list(self.gates), list(self.arrays)
        return list(zip(self._variables(rules, storages), duplicate._variables(rules, storages), strict=True))

    def _variables(self, rules: list[SamplingRule], storages: list[StorageType]) -> list[Variable]:
        both = [variable for array in map(self.array, storages) for variable in (array.rows, array.spare)]
        return [self.cursor, self.stamp, self.needs, *map(self.gate, rules), *both]

    def _variable(self, dtype: tf.DType, shape: tuple[int | None, ...], idle: tuple[int, ...]) -> Variable:
        """`idle` is its shape while no session uses it."""
        variable = Variable(dtype, shape)
        if self.graph is None:
            variable.allocate(None, idle)
        return variable


class ReplicatedBuffer(DeviceBuffer):
    """That of a TPU core, which one trace reaches by a handle that stands for those of all cores.

    TensorFlow's rewrite for TPUs takes such a variable for a scalar unless its handles have one full shape. So the
    handles that a trace captures keep their idle shapes, and a session's calls pass others. It has no gates, since
    `buffer_ops` gives the cores one from the host.
    """

    def current_handles(self) -> dict[int, Tensor]:
        """By the `id` of those that they replace in a call."""
        return {id(one.handle): one.current for one in self._variables([], list(self.arrays))}

    def _variable(self, dtype: tf.DType, shape: tuple[int | None, ...], idle: tuple[int, ...]) -> Variable:
        variable = FixedVariable(dtype, shape, idle)
        variable.allocate(None, idle)
        return variable


# Where the tensors of a write lie in a buffer, and their way there and back, bit for bit.


#: A header begins with these. Then come the shapes that were not known while tracing.
LAYOUT, STAMP, WANTED = range(3)
SHAPES = 3

_JOINED = 2048  # elements, below which the copy that joins a tensor to others costs less than a kernel
_JOINED_ON_CPU = 1 << 15  # where the time to compile a kernel counts too


class Span(NamedTuple):
    """Tensors that one op writes, end to end, and then padding to a whole row."""

    storage: StorageType
    parts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class BufferLayout(WriteLayout):
    @functools.cached_property
    def header_size(self) -> int:
        return SHAPES + sum(part.shape_words for part in self.parts)

    @functools.cached_property
    def header_rows(self) -> int:
        return whole_rows(self.header_size)

    @functools.cached_property
    def spans(self) -> list[Span]:
        """The small tensors of each storage type, and then each large one. So a large one can't crowd them out.

        Those that the host reduces always have room, and their small ones come last. XLA writes an array's spans in
        their order, so a forward pass's outputs would otherwise be held until the last small gradient was ready.
        """
        small, large = defaultdict(list), []
        for index, part in enumerate(self.parts):
            if part.shape_only:
                continue
            if likely_size(part.shape) < (_JOINED_ON_CPU if part.scanned else _JOINED):
                small[storage_of(part)].append(index)
            else:
                large.append(Span(storage_of(part), (index,)))
        joined = {storage: Span(storage, tuple(parts)) for storage, parts in small.items()}
        last = [joined.pop(StorageType.SCANNED)] if StorageType.SCANNED in joined else []
        return [*joined.values(), *large, *last]


def whole_rows(elements: int) -> int:
    return (elements + ROW - 1) // ROW


def storage_type(dtype: np.dtype[Any]) -> StorageType:
    plain = _plain(dtype)
    if plain.itemsize == 8:
        return StorageType.FLOAT64 if plain.kind == "f" else StorageType.INT64
    return {1: StorageType.UINT8, 2: StorageType.UINT16, 4: StorageType.UINT32}[plain.itemsize]


def storage_of(part: Part) -> StorageType:
    return StorageType.SCANNED if part.scanned else storage_type(part.dtype)


def packed_size(part: Part, size: int) -> int:
    """The elements of its storage type that this many of a part's own take."""
    return size * 2 if part.dtype.kind == "c" else size


def pack(tensor: Tensor, part: Part) -> list[Tensor]:
    """Vectors of its storage type. A complex tensor gives all its real parts, and then all its imaginary ones."""
    flat = tensor if tensor.shape.rank == 1 else tf.raw_ops.Reshape(tensor=tensor, shape=_shared(-1))
    if not part.shape_words:
        # The shape may be only the user's word, given with `set_shape`, for one that depends on the data.
        flat = tf.raw_ops.Slice(input=flat, begin=_shared(0), size=_shared(part.known_size))
    if part.scanned:
        return [flat]
    planes = [tf.math.real(flat), tf.math.imag(flat)] if flat.dtype.is_complex else [flat]
    storage = tf.as_dtype(storage_type(part.dtype).dtype)
    if storage.size == 8:
        return [tf.cast(plane, storage) for plane in planes]
    return [tf.bitcast(tf.cast(plane, _plain(part.dtype)), storage) for plane in planes]


def unpack(elements: Array, part: Part, shape: Shape) -> Array:
    """`(records, *shape)` values, from a row of storage type elements for each record that begins with theirs."""
    size = math.prod(shape)
    plain = elements[:, : packed_size(part, size)].view(_plain(part.dtype))
    if part.dtype.kind == "c":
        plain = np.stack([plain[:, :size], plain[:, size:]], axis=2).view(part.dtype)
    return plain.reshape(len(elements), *shape).astype(part.dtype, copy=False)


def as_rows(vectors: Sequence[Tensor], *, dynamic: bool = False) -> tuple[Tensor, Tensor]:
    """The vectors end to end, as a matrix of whole rows, and how many of those they reach into.

    If their lengths are `dynamic`, the matrix is as large as they can be.
    """
    joined = tf.concat(vectors, 0) if len(vectors) > 1 else vectors[0]
    if not dynamic and (size := joined.shape.num_elements()) is not None:  # the same with fewer ops to trace
        padded = tf.pad(joined, [[0, -size % ROW]]) if size % ROW else joined
        return tf.raw_ops.Reshape(tensor=padded, shape=_shared(-1, ROW)), tf.constant(whole_rows(size))
    rows = (tf.size(joined, tf.int32) + ROW - 1) // ROW
    whole = internals.with_padding(joined) if dynamic else joined
    return tf.reshape(tf.pad(whole, [[0, -tf.size(whole, tf.int32) % ROW]]), [-1, ROW]), rows


def _shared(*numbers: int) -> Tensor:
    """A constant vector, made once in each graph. For each tap, they would be a quarter of the ops to trace."""
    known = internals.notes(internals.default_graph()).setdefault("constants", {})
    if numbers not in known:
        known[numbers] = tf.constant(numbers, tf.int32)
    return known[numbers]


@functools.cache
def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A real type that holds each value of `dtype`, and that TensorFlow can bitcast."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    return dtype

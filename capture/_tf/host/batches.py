"""The writes of one drain that have the same taps and shapes, which are decoded together."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence

import numpy as np

from capture._core.record import Array, Unstacked
from capture._tf.device.layout import WriteGroup

WRITE = np.dtype(
    [(name, "i8") for name in ("mode", "step", "seq", "epoch", "train_step")]
    + [("time", "f8"), ("loss_scale", "f8")]
)
#: One tensor of all the writes of a batch.
Column = Array | Unstacked

_LARGE = 32 << 10  # bytes, from which a tensor is not copied


class WriteBatch(abc.ABC):
    def __init__(self, group: WriteGroup, lost: frozenset[int] = frozenset()) -> None:
        self.group = group
        #: The entries that found no room.
        self.lost = lost
        #: A row of `WRITE` for each. Its entries are records of that step, with call 0 and consecutive seqs.
        self.writes: list[tuple[int, int, int, int, int, float, float]] = []
        #: The writes of which that isn't true, and a flat list of their entries' step, call, backward and seq.
        #: The seq is -1 where the entry is no record.
        self.irregular: list[int] = []
        self.numbers: list[int] = []

    @property
    def is_numbered(self) -> bool:
        """False if an error came between adding a write and numbering it, so that keys and values don't pair up."""
        irregular = 4 * len(self.irregular) * len(self.group.entries)
        return len(self.writes) == self.added and len(self.numbers) == irregular

    @property
    @abc.abstractmethod
    def added(self) -> int:
        """How many writes it has the tensors of."""

    @abc.abstractmethod
    def latest(self, tensor: int) -> Array:
        """One tensor of the latest write."""

    @abc.abstractmethod
    def tensors(self) -> Sequence[Column]:
        """Each tensor of all the writes."""


class ArrayBatch(WriteBatch):
    """Writes whose tensors came one by one: from a queue, or eagerly."""

    def __init__(self, group: WriteGroup, lost: frozenset[int] = frozenset()) -> None:
        super().__init__(group, lost)
        self.rows: list[Sequence[Array]] = []

    @property
    def added(self) -> int:
        return len(self.rows)

    def latest(self, tensor: int) -> Array:
        return self.rows[-1][tensor]

    def tensors(self) -> list[Column]:
        if len(self.rows) == 1:
            return [_unquantized(array[None]) for array in self.rows[0]]
        # One allocation, which malloc keeps for the next drain. Many smaller ones came as new pages each time.
        sizes = [
            -(-len(self.rows) * a.nbytes // 16) * 16 * (_is_plain(a) and a.nbytes < _LARGE)
            for a in self.rows[0]
        ]
        memory, ends = np.empty(sum(sizes), np.uint8), itertools.accumulate(sizes)
        columns = zip(zip(*self.rows, strict=True), sizes, ends, strict=True)
        return [_stacked(arrays, memory[end - size : end]) for arrays, size, end in columns]


def stands_for_shape(array: Array) -> bool:
    return array.size > 1 and not any(array.strides)


def _is_plain(array: Array) -> bool:
    return array.dtype != object and not stands_for_shape(array)


def _stacked(arrays: Sequence[Array], memory: Array) -> Column:
    first, shape = arrays[0], (len(arrays), *arrays[0].shape)
    if stands_for_shape(first):
        return np.broadcast_to(first, shape)
    if first.dtype == object or not first.ndim:
        return _unquantized(np.stack(arrays))
    if first.nbytes >= _LARGE:
        return Unstacked(map(_unquantized, arrays))
    out = memory[: len(arrays) * first.nbytes].view(first.dtype).reshape(shape[0] * shape[1], *shape[2:])
    return _unquantized(np.concatenate(arrays, out=out).reshape(shape))


def _unquantized(array: Array) -> Array:
    return array.view(array.dtype[0]) if array.dtype.names else array  # quantized types are structured

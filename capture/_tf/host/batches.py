"""The writes of one drain that have the same taps and shapes, which are decoded together."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np

from capture._record import Array
from capture._tf.device.layout import WriteGroup

WRITE = np.dtype(
    [(name, "i8") for name in ("mode", "step", "seq", "epoch", "train_step")]
    + [("time", "f8"), ("loss_scale", "f8")]
)


class WriteBatch(abc.ABC):
    def __init__(self, group: WriteGroup, lost: frozenset[int] = frozenset()) -> None:
        self.group = group
        #: The entries that found no room.
        self.lost = lost
        #: A row of `WRITE` for each. Its entries are records of that step, with call 0 and consecutive seqs.
        self.writes: list[tuple[int, int, int, int, int, float, float]] = []
        #: The writes of which that isn't true, and a flat list of their entries' step, call and seq. The seq
        #: is -1 where the entry is no record.
        self.irregular: list[int] = []
        self.numbers: list[int] = []

    @abc.abstractmethod
    def latest(self, tensor: int) -> Array:
        """One tensor of the latest write."""

    @abc.abstractmethod
    def tensors(self) -> list[Array]:
        """Each tensor of all the writes, stacked."""


class ArrayBatch(WriteBatch):
    """Writes whose tensors came one by one: from a queue, or eagerly."""

    def __init__(self, group: WriteGroup, lost: frozenset[int] = frozenset()) -> None:
        super().__init__(group, lost)
        self.rows: list[Sequence[Array]] = []

    def latest(self, tensor: int) -> Array:
        return self.rows[-1][tensor]

    def tensors(self) -> list[Array]:
        return [_stacked(column) for column in zip(*self.rows, strict=True)]


def _stacked(arrays: Sequence[Array]) -> Array:
    first = arrays[0]
    if len(arrays) == 1:
        stacked = first[None]
    elif first.size > 1 and not any(first.strides):  # it stands only for a shape
        stacked = np.broadcast_to(first, (len(arrays), *first.shape))
    else:
        stacked = np.stack(arrays)
    return (
        stacked.view(stacked.dtype[0]) if stacked.dtype.names else stacked
    )  # quantized types are structured

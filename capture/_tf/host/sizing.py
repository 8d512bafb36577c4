"""How large the arrays of a buffer are. XLA can't grow them, so the host must choose before a call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from capture._tf import internals
from capture._tf.device.buffer import ROW, StorageType
from capture._tf.device.packing import whole_rows
from capture._tf.device.trace import Demand
from capture._tf.internals import Tensor

#: An array that holds this much is handed to the drain.
DRAIN_BYTES = 8 << 20
#: For `buffer="auto"`: the least for writes whose size is only guessed, and the most for any.
_LEAST_BYTES, _MOST_BYTES = 16 << 20, 1 << 30
_GUESS = 256  # for an unknown axis or loop, when the inputs give no hint


class RowsNeeded(NamedTuple):
    """The rows that one step writes to one array."""

    rows: int = 0
    largest: int = 0  # by one op
    exact: bool = True  # or else guessed


class ArraySize(NamedTuple):
    capacity: int = 0
    spare: int = 0


def rows_in(nbytes: int, storage: StorageType) -> int:
    return nbytes // (ROW * storage.dtype.itemsize)


DRAIN_ROWS = [rows_in(DRAIN_BYTES, storage) for storage in StorageType]


class Estimate:
    """What one trace needs of one buffer: guessed from its inputs, and at least what it has been seen to write."""

    def __init__(self, demands: Counter[Demand], *, ticks: bool) -> None:
        # The loop over steps is not part of a step.
        self._demands = [(one._replace(loops=max(one.loops - ticks, 0)), n) for one, n in demands.items()]
        self.exact = all(_is_exact(demand) for demand, _ in self._demands)
        #: It needs no guess, or a call has been measured.
        self.trusted = self.exact
        #: The readers whose arrays have been sized for it.
        self.sized: set[object] = set()
        self._seen: dict[StorageType, RowsNeeded] = {}
        self._cached: tuple[object, dict[StorageType, RowsNeeded]] = (None, {})

    def needs(self, inputs: Sequence[Tensor]) -> dict[StorageType, RowsNeeded]:
        key = (() if self.exact else tuple(map(internals.shape_of, inputs)), self._seen)
        if key != self._cached[0]:
            shapes = [t.shape for t in inputs if t.dtype not in (tf.resource, tf.variant)]
            batch = max((shape[0] for shape in shapes if shape.rank), default=_GUESS)
            other = max((extent for shape in shapes for extent in shape[1:]), default=_GUESS)
            self._cached = key, _larger(self._guess(batch, other), self._seen)
        return self._cached[1]

    def learn(self, written: dict[StorageType, RowsNeeded], steps: int) -> None:
        """Takes what this many steps wrote, or would have with room."""
        if not self.exact:
            each = {
                storage: RowsNeeded(-(-need.rows // steps), need.largest) for storage, need in written.items()
            }
            if (seen := _larger(self._seen, each)) != self._seen:
                self._seen = seen

    def _guess(self, batch: int, other: int) -> dict[StorageType, RowsNeeded]:
        """With unknown axes and loops as long as the inputs' axes."""
        needs: dict[StorageType, RowsNeeded] = {}
        for demand, times in self._demands:
            rows = whole_rows(sum(t.elements * batch**t.batches * other**t.others for t in demand.terms))
            total, largest, exact = needs.get(demand.storage, RowsNeeded())
            total += times * rows * other**demand.loops
            needs[demand.storage] = RowsNeeded(total, max(largest, rows), exact and _is_exact(demand))
        return needs


def size_for(
    storage: StorageType, need: RowsNeeded, steps: int, present: ArraySize, limit: int | None
) -> ArraySize:
    """The size that suits a call of this many recorded steps. `limit` is the session's `buffer`."""
    least, rows = rows_in(_LEAST_BYTES, storage), need.rows * steps
    chosen = limit is not None and storage is not StorageType.LOG  # headers don't count against it
    most = rows_in(limit if limit is not None and chosen else _MOST_BYTES, storage)
    if need.exact:
        wanted = ArraySize(rows + DRAIN_ROWS[storage], need.largest)
    elif chosen:
        wanted = ArraySize(most, most)
    else:
        capacity = max(least, rows + rows // 2 + DRAIN_ROWS[storage])
        wanted = ArraySize(
            capacity, need.largest if storage is StorageType.LOG else max(least, 2 * need.largest)
        )
    # Each new size makes XLA compile again, so it grows in leaps.
    return ArraySize(
        *(
            now if new <= now else min(max(new, 2 * now), most)
            for now, new in zip(present, wanted, strict=True)
        )
    )


def _is_exact(demand: Demand) -> bool:
    return not demand.loops and not any(term.batches or term.others for term in demand.terms)


def _larger(
    first: dict[StorageType, RowsNeeded], second: dict[StorageType, RowsNeeded]
) -> dict[StorageType, RowsNeeded]:
    both = dict(first)
    for storage, need in second.items():
        rows, largest, exact = both.get(storage, need)
        both[storage] = RowsNeeded(max(rows, need.rows), max(largest, need.largest), exact)
    return both

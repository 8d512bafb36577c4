"""How large the arrays of a buffer are. XLA can't grow them, so the host must choose before a call."""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from capture._core.record import Array
from capture._tf import internals
from capture._tf.device.buffer import ROW, StorageType
from capture._tf.device.loop_lengths import LoopLengths
from capture._tf.device.packing import whole_rows
from capture._tf.device.trace import Demand
from capture._tf.internals import Tensor

#: An array that holds this much is handed to the drain.
DRAIN_BYTES = 8 << 20
#: For `buffer="auto"`: the least for writes whose size is only guessed, and the most for any.
_LEAST_BYTES, _MOST_BYTES = 16 << 20, 1 << 30
_GUESS = 256  # for an unknown axis or loop, when the inputs give no hint
_REMEMBERED = 256
_HANDLES = (tf.resource, tf.variant)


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


#: For each array that is written to.
Needs = dict[StorageType, RowsNeeded]


class Estimate:
    """The most that one run of some compiled code writes to one buffer, for all the arguments that it has had.

    The trace tells that where it has no loop and no unknown axis. Else a dry run does, or failing that a guess.
    """

    def __init__(self, demands: Counter[Demand], lengths: LoopLengths, *, outer_loops: int = 0) -> None:
        self._demands = [
            (one._replace(loops=max(one.loops - outer_loops, 0)), n) for one, n in demands.items()
        ]
        self.exact = all(demand.is_exact for demand, _ in self._demands)
        self._arguments, self.depends_on_data = lengths
        #: It has needed no guess, or a call has been measured since the first.
        self.trusted, self._guessed = True, False
        self.needs: Needs = _guess(self._demands, ()) if self.exact else {}
        #: The shapes, and the values of `_arguments`, that `needs` is enough for.
        self._covered: tuple[tuple[Any, Any], ...] = ()
        self._lock = threading.Lock()

    def cover(self, tensors: Sequence[Tensor], dry_run: Callable[[], Array | None]) -> Needs:
        """Its `needs`, once they are enough for a run with these arguments."""
        if self.exact:
            return self.needs
        shapes = [internals.shape_of(t) for t in tensors if t.dtype not in _HANDLES]
        values = [tensors[place].numpy().tobytes() for place in self._arguments]
        if not any(values == theirs and _within(shapes, larger) for larger, theirs in self._covered):
            counted = dry_run()
            if counted is None:
                self.trusted, self._guessed = self.trusted and self._guessed, True
                self._raise_to(_guess(self._demands, shapes))
            else:
                # A dry run takes each branch that its data chooses, and another run may take the other.
                branches = _guess([pair for pair in self._demands if pair[0].in_branch], shapes)
                rows = zip(StorageType, counted.tolist(), strict=True)
                found = {s: RowsNeeded(row[0], row[1], not self.depends_on_data) for s, row in rows if row[0]}
                self._raise_to(total([found, branches]))
            self._covered = (
                (shapes, values),
                *self._covered[:_REMEMBERED],
            )  # other threads may be reading it
        return self.needs

    def learn(self, written: Needs, steps: int) -> None:
        """Takes what this many steps wrote, or would have with room."""
        if not self.exact:
            self._raise_to(
                {s: RowsNeeded(-(-need.rows // steps), need.largest) for s, need in written.items()}
            )

    def _raise_to(self, least: Needs) -> None:
        with self._lock:
            both = dict(self.needs)
            for storage, need in least.items():
                rows, largest, exact = both.get(storage, need)
                both[storage] = RowsNeeded(
                    max(rows, need.rows), max(largest, need.largest), exact and need.exact
                )
            self.needs = both


def total(parts: Iterable[Needs]) -> Needs:
    """What several runs need together."""
    needs: Needs = {}
    for part in parts:
        for storage, need in part.items():
            rows, largest, exact = needs.get(storage, RowsNeeded())
            needs[storage] = RowsNeeded(rows + need.rows, max(largest, need.largest), exact and need.exact)
    return needs


def nbytes(needs: Needs) -> int:
    return sum(need.rows * ROW * storage.dtype.itemsize for storage, need in needs.items())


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


def _guess(demands: Iterable[tuple[Demand, int]], shapes: Sequence[tuple[int, ...]]) -> Needs:
    """With unknown axes and loops as long as the axes of the arguments."""
    batch = max((shape[0] for shape in shapes if shape), default=_GUESS)
    other = max((extent for shape in shapes for extent in shape[1:]), default=_GUESS)
    parts = []
    for demand, times in demands:
        rows = whole_rows(sum(t.elements * batch**t.batches * other**t.others for t in demand.terms))
        parts.append({demand.storage: RowsNeeded(times * rows * other**demand.loops, rows, demand.is_exact)})
    return total(parts)


def _within(shapes: list[tuple[int, ...]], larger: list[tuple[int, ...]]) -> bool:
    """A smaller batch, as an epoch's last is, writes no more."""
    return shapes == larger or all(
        len(own) == len(other) and all(map(operator.le, own, other))
        for own, other in zip(shapes, larger, strict=True)
    )

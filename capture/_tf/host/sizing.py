"""How large the arrays of a buffer are. XLA can't grow them, so the host must choose before a call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from capture._tf import internals
from capture._tf.device.buffer import ROW, Carrier
from capture._tf.device.packing import whole_rows
from capture._tf.device.trace import Demand
from capture._tf.internals import Tensor

#: An array that holds this much is handed to the drain.
DRAIN_BYTES = 8 << 20
#: For `buffer="auto"`: the least for writes whose size is only guessed, and the most for any.
_LEAST_BYTES, _MOST_BYTES = 16 << 20, 1 << 30
_GUESS = 256  # for an unknown axis or loop, when the inputs give no hint


class Need(NamedTuple):
    """The rows that one step writes to one array."""

    rows: int = 0
    largest: int = 0  # by one op
    exact: bool = True  # or else guessed


class Size(NamedTuple):
    capacity: int = 0
    spare: int = 0


def rows_in(nbytes: int, carrier: Carrier) -> int:
    return nbytes // (ROW * carrier.dtype.itemsize)


DRAIN_ROWS = [rows_in(DRAIN_BYTES, carrier) for carrier in Carrier]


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
        self._seen: dict[Carrier, Need] = {}
        self._cached: tuple[object, dict[Carrier, Need]] = (None, {})

    def needs(self, inputs: Sequence[Tensor]) -> dict[Carrier, Need]:
        key = (() if self.exact else tuple(map(internals.shape_of, inputs)), self._seen)
        if key != self._cached[0]:
            shapes = [t.shape for t in inputs if t.dtype not in (tf.resource, tf.variant)]
            batch = max((shape[0] for shape in shapes if shape.rank), default=_GUESS)
            other = max((extent for shape in shapes for extent in shape[1:]), default=_GUESS)
            self._cached = key, _larger(self._guess(batch, other), self._seen)
        return self._cached[1]

    def learn(self, written: dict[Carrier, Need], steps: int) -> None:
        """Takes what this many steps wrote, or would have with room."""
        if not self.exact:
            each = {carrier: Need(-(-need.rows // steps), need.largest) for carrier, need in written.items()}
            if (seen := _larger(self._seen, each)) != self._seen:
                self._seen = seen

    def _guess(self, batch: int, other: int) -> dict[Carrier, Need]:
        """With unknown axes and loops as long as the inputs' axes."""
        needs: dict[Carrier, Need] = {}
        for demand, times in self._demands:
            rows = whole_rows(sum(t.elements * batch**t.batches * other**t.others for t in demand.terms))
            total, largest, exact = needs.get(demand.carrier, Need())
            total += times * rows * other**demand.loops
            needs[demand.carrier] = Need(total, max(largest, rows), exact and _is_exact(demand))
        return needs


def size_for(carrier: Carrier, need: Need, steps: int, present: Size, limit: int | None) -> Size:
    """The size that suits a call of this many recorded steps. `limit` is the session's `buffer`."""
    least, rows = rows_in(_LEAST_BYTES, carrier), need.rows * steps
    chosen = limit is not None and carrier is not Carrier.LOG  # headers don't count against it
    most = rows_in(limit if limit is not None and chosen else _MOST_BYTES, carrier)
    if need.exact:
        wanted = Size(rows + DRAIN_ROWS[carrier], need.largest)
    elif chosen:
        wanted = Size(most, most)
    else:
        capacity = max(least, rows + rows // 2 + DRAIN_ROWS[carrier])
        wanted = Size(capacity, need.largest if carrier is Carrier.LOG else max(least, 2 * need.largest))
    # Each new size makes XLA compile again, so it grows in leaps.
    return Size(
        *(
            now if new <= now else min(max(new, 2 * now), most)
            for now, new in zip(present, wanted, strict=True)
        )
    )


def _is_exact(demand: Demand) -> bool:
    return not demand.loops and not any(term.batches or term.others for term in demand.terms)


def _larger(first: dict[Carrier, Need], second: dict[Carrier, Need]) -> dict[Carrier, Need]:
    both = dict(first)
    for carrier, need in second.items():
        rows, largest, exact = both.get(carrier, need)
        both[carrier] = Need(max(rows, need.rows), max(largest, need.largest), exact)
    return both

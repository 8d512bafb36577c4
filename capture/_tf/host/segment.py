"""What compiled code has written to a buffer since it was last empty: fetched, and taken apart by its log."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from capture._core.record import Array
from capture._tf.device import packing
from capture._tf.device.buffer import MISSES, ROW, StorageType
from capture._tf.device.layout import LAYOUTS, Shape, WriteGroup
from capture._tf.device.packing import LAYOUT, SHAPES, STAMP, WANTED, BufferLayout
from capture._tf.host.batches import ArrayBatch, WriteBatch
from capture._tf.host.sizing import ArraySize, Needs, RowsNeeded

_ALL = 1 << 30  # rows
_SMALLEST_VIEW = 1 << 20  # bytes; less is copied, so that it doesn't keep a whole array alive

#: The batches of one drain, by what their writes have in common.
Batches = dict[Any, WriteBatch]


class Snapshot(NamedTuple):
    """A buffer's variables at one moment. Each gives its first rows."""

    stamp: Callable[[int], Array]
    cursor: Callable[[int], Array]
    arrays: dict[StorageType, Callable[[int], Array]]
    sizes: dict[StorageType, ArraySize]


@dataclass(frozen=True, eq=False)
class _Contents:
    stamp: int
    cursor: list[int]
    arrays: dict[StorageType, Array]  # flat
    sizes: dict[StorageType, ArraySize]


class _Extents:
    """Where the tensors of a write with these shapes lie, counted from the head of each array."""

    def __init__(self, layout: BufferLayout, numbers: Array, sizes: dict[StorageType, ArraySize]) -> None:
        remaining = iter(numbers.tolist())
        self.shapes: list[Shape] = [part.read_shape(remaining) for part in layout.parts]
        #: For each run, its first row and the row after its last. A run that is too large takes none.
        self.ranges: list[tuple[int, float]] = []
        #: The rows by which each head moves, and those that were needed.
        self.taken: Counter[StorageType] = Counter()
        self.needs: Needs = {StorageType.LOG: RowsNeeded(layout.header_rows, layout.header_rows)}
        for storage, parts in layout.spans:
            sized = (packing.packed_size(layout.parts[i], math.prod(self.shapes[i])) for i in parts)
            rows, start = packing.whole_rows(sum(sized)), self.taken[storage]
            written = rows <= sizes[storage].spare
            self.ranges.append((start, start + rows if written else math.inf))
            self.taken[storage] += rows * written
            total, largest, _ = self.needs.get(storage, RowsNeeded())
            self.needs[storage] = RowsNeeded(total + rows, max(largest, rows))


class BufferBatch(WriteBatch):
    """Writes that lie in fetched arrays."""

    def __init__(
        self, layout: BufferLayout, extents: _Extents, kept: tuple[bool, ...], contents: _Contents
    ) -> None:
        gone = {
            index for span, fits in zip(layout.spans, kept, strict=True) if not fits for index in span.parts
        }
        entries = enumerate(layout.group.entries)
        super().__init__(
            layout.group, frozenset(n for n, entry in entries if gone.intersection(entry.tensors))
        )
        self._layout, self._extents, self._kept, self._arrays = layout, extents, kept, contents.arrays
        #: For each write, the head of each array.
        self.heads: list[tuple[int, ...]] = []
        self._latest: tuple[int, dict[int, Array]] = (0, {})

    @property
    def added(self) -> int:
        return len(self.heads)

    def latest(self, tensor: int) -> Array:
        if self._latest[0] != len(self.heads):
            self._latest = len(self.heads), {}
        known = self._latest[1]
        if tensor not in known:
            known.update(self._unpack(self.heads[-1:], tensor))
        return known[tensor][0]  # type: ignore[no-any-return]

    def tensors(self) -> list[Array]:
        found = dict(self._unpack(self.heads, None))
        return [
            found[index] if index in found else part.placeholder((len(self.heads), *shape))
            for index, (part, shape) in enumerate(zip(self._layout.parts, self._extents.shapes, strict=True))
        ]

    def _unpack(self, heads: list[tuple[int, ...]], only: int | None) -> Iterator[tuple[int, Array]]:
        layout, extents = self._layout, self._extents
        for (storage, parts), (start, stop), kept in zip(
            layout.spans, extents.ranges, self._kept, strict=True
        ):
            if not kept or (only is not None and only not in parts):
                continue
            starts = [(head[storage] + start) * ROW for head in heads]
            elements, offset = _slices(self._arrays[storage], starts, int(stop - start) * ROW), 0
            for index in parts:
                part, shape = layout.parts[index], extents.shapes[index]
                if only in (None, index):
                    yield index, packing.unpack(elements[:, offset:], part, shape)
                offset += packing.packed_size(part, math.prod(shape))


def _slices(flat: Array, starts: list[int], length: int) -> Array:
    """A row for each start. Evenly spaced ones, as steps that are alike give, are not copied."""
    stride = starts[1] - starts[0] if len(starts) > 1 else length
    if length and starts == list(range(starts[0], starts[-1] + 1, stride)):
        size = flat.itemsize
        return np.ndarray((len(starts), length), flat.dtype, flat, starts[0] * size, (stride * size, size))
    return np.stack([flat[start : start + length] for start in starts])


class SegmentLost(Exception):
    """Its arrays can no longer be read. The message is the cause."""


def unreadable(error: Exception) -> str:
    return f"they could not be read back from the device ({error!r})."


class Segment:
    """The training thread ends it. All else is the drain's."""

    def __init__(self, peek: Callable[[Segment], Snapshot | None]) -> None:
        self.ended = False
        #: It has ended, and all of it has been fetched.
        self.whole = False
        self._peek = peek
        self._final: tuple[Snapshot, Callable[[], None]] | None = None
        self._contents: _Contents | None = None
        self._peeked: object | None = None
        self._lost: str | None = None
        self._heads = [0] * len(StorageType)  # as far as it has been read
        self._extents: dict[tuple[BufferLayout, bytes], _Extents] = {}
        self._misses: Counter[int] = Counter()  # those of the cursor that have been reported

    def end(self, snapshot: Snapshot, fetched: Callable[[], None]) -> None:
        self._final, self.ended = (snapshot, fetched), True

    def lose(self, cause: str) -> None:
        self._lost = cause

    @property
    def stamp(self) -> int:
        """The runs of compiled code before this one are whole in what has been fetched."""
        return -1 if self._contents is None else self._contents.stamp

    def fetch(self, *, peek: object | None) -> bool:
        """Brings an ended segment to the host, or with `peek` any. Returns whether it is up to date.

        It peeks only once for the same object.
        """
        if self._lost is not None:
            raise SegmentLost(self._lost)
        if not self.ended and peek:
            if self._peeked is peek:
                return True
            if (snapshot := self._peek(self)) is not None:
                self._contents, self._peeked = _fetched(snapshot, copy=True), peek
                return True
        if self._final is not None:
            (snapshot, fetched), self._final = self._final, None
            try:
                self._contents = _fetched(snapshot, copy=False)
            except Exception as error:  # a device that has failed, for one
                self._lost = unreadable(error)
                raise SegmentLost(self._lost) from None
            finally:
                del snapshot
                fetched()
            self.whole = True
        return self.whole

    def take(self, stamp: int, batches: Batches, needs: Needs) -> Iterator[tuple[BufferLayout, WriteBatch]]:
        """Adds each unread write up to this stamp to its batch, and to `needs`, and gives that batch."""
        contents, heads = self._contents, self._heads
        assert contents is not None
        log, sizes = contents.arrays[StorageType.LOG].view(np.int32), contents.sizes
        while (place := heads[StorageType.LOG] * ROW) < len(log):
            number, its_stamp, wanted = (log.data[place + field] for field in (LAYOUT, STAMP, WANTED))
            layout = LAYOUTS.get(number)
            if its_stamp > stamp:
                return
            if not isinstance(layout, BufferLayout):
                raise SegmentLost("a function that no session saw being traced wrote to their buffer.")
            if place + layout.header_rows * ROW > len(log):  # it began in the last rows, and counts as a miss
                heads[StorageType.LOG] = len(log) // ROW
                return
            shapes = log[place + SHAPES : place + layout.header_size]
            key = (layout, shapes.tobytes())
            extents = self._extents.get(key) or self._extents.setdefault(key, _Extents(layout, shapes, sizes))
            for storage, need in extents.needs.items():
                rows, largest, _ = needs.get(storage, RowsNeeded())
                needs[storage] = RowsNeeded(rows + need.rows, max(largest, need.largest))
            heads[StorageType.LOG] += layout.header_rows
            if not wanted:
                yield layout, empty_write(layout.group.unwanted, batches)
                continue
            kept = tuple(
                heads[span.storage] + stop <= sizes[span.storage].capacity
                for span, (_, stop) in zip(layout.spans, extents.ranges, strict=True)
            )
            alike = (extents, kept, contents)
            batch: Any = batches.get(alike) or batches.setdefault(
                alike, BufferBatch(layout, extents, kept, contents)
            )
            batch.heads.append(tuple(heads))
            for storage, rows in extents.taken.items():
                heads[storage] += rows
            yield layout, batch

    def take_misses(self, batches: Batches, needs: Needs) -> Iterator[tuple[BufferLayout, WriteBatch]]:
        """As `take`, for the writes after the log had filled. Only their number is known."""
        contents = self._contents
        if contents is None or self._heads[StorageType.LOG] * ROW < len(contents.arrays[StorageType.LOG]):
            return
        if contents.cursor[StorageType.LOG] <= contents.sizes[StorageType.LOG].capacity:
            return
        misses = Counter(dict(enumerate(contents.cursor[MISSES:])))
        for place, times in (misses - self._misses).items():
            layout, wanted = LAYOUTS[place // 2], place % 2
            assert isinstance(layout, BufferLayout)
            for _ in range(times):
                yield (
                    layout,
                    empty_write(
                        layout.group if wanted else layout.group.unwanted, batches, lost=bool(wanted)
                    ),
                )
        self._misses = misses
        for storage, need in needs.items():
            needs[storage] = need._replace(rows=max(need.rows, contents.cursor[storage]))


def empty_write(group: WriteGroup, batches: Batches, *, lost: bool = False) -> WriteBatch:
    """The batch of writes that have no tensors, with one more."""
    entries = frozenset(range(len(group.entries) if lost else 0))
    batch: Any = batches.get((group, lost)) or batches.setdefault((group, lost), ArrayBatch(group, entries))
    batch.rows.append(())
    return batch  # type: ignore[no-any-return]


def _fetched(snapshot: Snapshot, *, copy: bool) -> _Contents:
    stamp, cursor = int(snapshot.stamp(1)[0]), snapshot.cursor(_ALL).tolist()
    arrays = {storage: np.zeros(0, storage.dtype) for storage in snapshot.sizes}
    for storage, first_rows in snapshot.arrays.items():
        if rows := min(cursor[storage], snapshot.sizes[storage].capacity):
            flat = first_rows(rows).reshape(-1)
            arrays[storage] = flat.copy() if copy or flat.nbytes < _SMALLEST_VIEW else flat
    return _Contents(stamp, cursor, arrays, snapshot.sizes)

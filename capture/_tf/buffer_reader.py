"""The host's side of one `buffer`, for as long as a session is open.

A fill is what compiled code has written to a buffer since it was last empty. The training thread never reads the
device. When a buffer is probably full, it takes the arrays by reference, as a fill for the drain, and gives the buffer
new ones. The drain fetches that fill, and takes it apart by its log.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.sampling import SamplingRule
from capture._runtime.drain import Unreadable
from capture._runtime.writes import LAYOUTS, Batches, Shape, WriteBatch, add_write
from capture._tf.buffer import (
    LAYOUT,
    MISSES,
    ROW,
    SHAPES,
    STAMP,
    WANTED,
    BufferLayout,
    DeviceBuffer,
    StorageType,
    packed_size,
    unpack,
    whole_rows,
)
from capture._tf.internals import Tensor
from capture._tf.sizing import DRAIN_ROWS, ArraySize, BufferSize, Needs, RowsNeeded, add_needs, size_for
from capture._tf.variables import Held, V1Session, fetch_rows

_ALL = 1 << 30  # rows
_SMALLEST_VIEW = 1 << 20  # bytes; less is copied, so that it doesn't keep a whole array alive

#: Fills that may be waiting to leave the device. With two, one can be copied while the next step runs.
_MOST_WAITING = 2
#: A fill this old is handed over however little it holds, since reading one in place makes XLA copy it.
_OLDEST_SECONDS = 1.0
#: Buffers begin with stamps that are far apart, so that their tokens differ.
_first_stamps = itertools.cycle(range(0, 1 << 31, 1 << 21))


class Snapshot(NamedTuple):
    """A buffer's variables at one moment."""

    stamp: Held
    cursor: Held
    arrays: dict[StorageType, Held]
    sizes: dict[StorageType, ArraySize]
    #: The rows that the host expects each array to hold.
    expected: Mapping[StorageType, int]
    #: The arrays whose latest fill held just the rows that were expected. The drain keeps it up to date.
    foreseeable: set[StorageType]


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
        pairs = zip(layout.parts, self.shapes, strict=True)
        #: The longest of the first axes that the trace doesn't know.
        self.batch = max(
            (shape[0] for part, shape in pairs if shape and not (part.shape or [0])[0]), default=0
        )
        #: For each run, its first row and the row after its last. A run that is too large takes none.
        self.ranges: list[tuple[int, float]] = []
        #: The rows by which each head moves, and those that were needed.
        self.taken: Counter[StorageType] = Counter()
        self.needs: Needs = {StorageType.LOG: RowsNeeded(layout.header_rows, layout.header_rows)}
        for storage, parts in layout.spans:
            sized = (packed_size(layout.parts[i], math.prod(self.shapes[i])) for i in parts)
            rows, start = whole_rows(sum(sized)), self.taken[storage]
            written = rows <= sizes[storage].spare
            self.ranges.append((start, start + rows if written else math.inf))
            self.taken[storage] += rows * written
            add_needs(self.needs, {storage: RowsNeeded(rows, rows)})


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
        self._layout, self._extents, self._kept = layout, extents, kept
        self._arrays = {storage: contents.arrays[storage] for storage, _ in layout.spans}
        #: For each write, the head of each array.
        self.heads: list[tuple[int, ...]] = []
        self._latest: tuple[int, dict[int, Array]] = (0, {})

    @property
    def added(self) -> int:
        return len(self.heads)

    @property
    def nbytes(self) -> float:
        """A large array is a view of one that the buffer could use again."""
        return sum(a.nbytes if a.nbytes < _SMALLEST_VIEW else math.inf for a in self._arrays.values())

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

    def add_reduced(self, heads: tuple[int, ...], batches: Batches) -> WriteBatch:
        """Adds the write at these heads to a batch that has its statistics, and holds none of the buffer."""
        layout = self._layout
        arrays = [
            part.placeholder(shape) for part, shape in zip(layout.parts, self._extents.shapes, strict=True)
        ]
        for index, values in self._unpack([heads], None):
            arrays[index] = values[0, ...] if layout.parts[index].scanned else values[0, ...].copy()
        return add_write(batches, self.group, layout.reduce(arrays), lost=self.lost)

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
                    yield index, unpack(elements[:, offset:], part, shape)
                offset += packed_size(part, math.prod(shape))


def _slices(flat: Array, starts: list[int], length: int) -> Array:
    """A row for each start. Evenly spaced ones, as steps that are alike give, are not copied."""
    stride = starts[1] - starts[0] if len(starts) > 1 else length
    if length and starts == list(range(starts[0], starts[-1] + 1, stride)):
        size = flat.itemsize
        return np.ndarray((len(starts), length), flat.dtype, flat, starts[0] * size, (stride * size, size))
    return np.stack([flat[start : start + length] for start in starts])


class BufferFill:
    """The training thread ends it. All else is the drain's."""

    def __init__(self, peek: Callable[[BufferFill], Snapshot | None]) -> None:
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

    @property
    def batch(self) -> int:
        """The longest first axis that the trace doesn't know, among the writes that have been read."""
        return max((extents.batch for extents in self._extents.values()), default=0)

    def fetch(self, *, peek: object | None = None) -> bool:
        """Brings an ended fill to the host, or with `peek` any. Returns whether it is up to date.

        It peeks only once for the same object.
        """
        if self._lost is not None:
            raise Unreadable(self._lost)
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
                self._lost = str(Unreadable.of(error))
                raise Unreadable(self._lost) from None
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
                raise Unreadable("a function that no session saw being traced wrote to their buffer.")
            if place + layout.header_rows * ROW > len(log):  # it began in the last rows, and counts as a miss
                heads[StorageType.LOG] = len(log) // ROW
                return
            shapes = log[place + SHAPES : place + layout.header_size]
            key = (layout, shapes.tobytes())
            extents = self._extents.get(key) or self._extents.setdefault(key, _Extents(layout, shapes, sizes))
            add_needs(needs, extents.needs)
            heads[StorageType.LOG] += layout.header_rows
            if not wanted:
                yield layout, add_write(batches, layout.group.unwanted)
                continue
            kept = tuple(
                heads[span.storage] + stop <= sizes[span.storage].capacity
                for span, (_, stop) in zip(layout.spans, extents.ranges, strict=True)
            )
            batch: WriteBatch
            if layout.scanned:
                batch = BufferBatch(layout, extents, kept, contents).add_reduced(tuple(heads), batches)
            else:
                alike = (extents, kept, len(log))  # the log grows whenever the contents change
                if alike not in batches:
                    batches[alike] = BufferBatch(layout, extents, kept, contents)
                batches[alike].heads.append(tuple(heads))
                batch = batches[alike]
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
            group = layout.group if wanted else layout.group.unwanted
            for _ in range(times):
                yield layout, add_write(batches, group, lost=range(len(group.entries) * wanted))
        self._misses = misses
        for storage, need in needs.items():
            needs[storage] = need._replace(rows=max(need.rows, contents.cursor[storage]))


def _fetched(snapshot: Snapshot, *, copy: bool) -> _Contents:
    """Waits for the device once if the fill is as the host expects, and else again once the cursor has told."""

    def wanted(heads: Mapping[StorageType, int]) -> dict[StorageType, int]:
        rows = {storage: min(head, snapshot.sizes[storage].capacity) for storage, head in heads.items()}
        return {storage: count for storage, count in rows.items() if count}

    early = wanted({s: rows for s, rows in snapshot.expected.items() if s in snapshot.foreseeable})
    stamp, heads, *first = fetch_rows(
        [(snapshot.stamp, 1), (snapshot.cursor, _ALL), *((snapshot.arrays[s], n) for s, n in early.items())]
    )
    cursor, found = heads.tolist(), dict(zip(early, first, strict=True))
    written = wanted({storage: cursor[storage] for storage in snapshot.arrays})
    late = {storage: rows for storage, rows in written.items() if rows > early.get(storage, 0)}
    found.update(zip(late, fetch_rows([(snapshot.arrays[s], n) for s, n in late.items()]), strict=True))
    for storage, rows in snapshot.expected.items():
        (snapshot.foreseeable.add if cursor[storage] == rows else snapshot.foreseeable.discard)(storage)

    arrays = {storage: np.zeros(0, storage.dtype) for storage in snapshot.sizes}
    for storage, rows in written.items():
        flat = found[storage][:rows].reshape(-1)
        arrays[storage] = flat.copy() if copy or flat.nbytes < _SMALLEST_VIEW else flat
    return _Contents(int(stamp[0]), cursor, arrays, snapshot.sizes)


class BufferReader:
    """Only the thread that holds `busy` makes calls that write to it, or changes its variables."""

    def __init__(
        self, buffer: DeviceBuffer, worker: int, session: V1Session | None, limit: int | None
    ) -> None:
        self.resource, self.worker = buffer, worker
        self.busy = threading.Lock()
        #: Taken for each fill that is handed over, and given back once that has left the device.
        self.room = threading.Semaphore(_MOST_WAITING)
        #: The stamp of the first run of compiled code that the drain has yet to number.
        self.next_stamp = next(_first_stamps)
        self._session, self._limit = session, limit
        self._gates: dict[SamplingRule, bool] = {}
        self._sizes: dict[StorageType, ArraySize] = {}
        self._zeros = np.zeros(0, np.uint32)  # what the cursor starts from
        self._used: dict[StorageType, int] = {}  # an estimate
        self._recounted: dict[StorageType, int] = {}
        self._foreseeable: set[StorageType] = set()
        self._full = False
        #: Arrays whose records have been stored. A GPU's allocator keeps its own, but on a CPU new pages are slow.
        self._unused: dict[StorageType, deque[Tensor]] = {}
        self._fitting: object = None
        self._handed_over = -_OLDEST_SECONDS
        self._lock = threading.Lock()
        self.fill = BufferFill(self._peek)
        buffer.stamp.assign(session, np.array([self.next_stamp], np.uint32))

    @property
    def written(self) -> bool:
        return bool(self._used)

    @property
    def has_arrays(self) -> bool:
        return StorageType.LOG in self._sizes and self._sizes[StorageType.LOG].capacity > 0

    @property
    def size(self) -> BufferSize:
        return BufferSize(self._sizes, len(self._zeros))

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
            if self.size_for(needs, steps, layouts) != self.size:
                return False
            self._fitting = (needs, steps, layouts)
        return self.has_room(needs, steps)

    def has_room(self, needs: Needs, steps: int) -> bool:
        """Whether emptying it would gain such a call nothing."""
        for storage, need in needs.items():
            used, rows = self._used.get(storage, 0), need.rows * steps
            capacity = self._sizes[storage].capacity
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
        """Whether the present fill is worth handing over."""
        return self._full or time.monotonic() - self._handed_over > _OLDEST_SECONDS

    def hand_over(self, *, shrink: bool = False) -> BufferFill:
        """Ends the present fill, which keeps the arrays. The caller has taken `room` for it.

        With `shrink` the buffer gets no arrays in their place, so the next call sizes it afresh.
        """
        with self._lock:
            ended = self.fill
            ended.end(self._snapshot(ended=True), self.room.release)
            self._begin_fill(dict.fromkeys(self._sizes, ArraySize(0, 1)) if shrink else self._sizes)
        self._handed_over = time.monotonic()
        return ended

    def size_for(self, needs: Needs, steps: int, layouts: int) -> BufferSize:
        """Its size, or the one that it must grow to for a call of this many recorded steps."""
        sizes = dict.fromkeys(self.resource.arrays, ArraySize(0, 1)) | self._sizes
        for storage, need in needs.items():
            sizes[storage] = size_for(storage, need, steps, sizes[storage], self._limit)
        cursor = len(self._zeros)
        return BufferSize(sizes, cursor if cursor >= MISSES + 2 * layouts else ROW * (8 + 8 * layouts // ROW))

    def start_over(self, size: BufferSize) -> None:
        """Empties the buffer, and gives it this size. All that it holds must have been handed over or drained."""
        with self._lock:
            if len(self._zeros) != size.cursor:
                self._zeros = np.zeros(size.cursor, np.uint32)
                if self._session is None:  # kept on the device, since a copy to a GPU waits for the GPU
                    with tf.device(self.resource.device):
                        self._zeros = tf.identity(self._zeros)
            self._begin_fill(size.arrays)

    def release(self) -> None:
        """Frees the arrays and shuts the gates, so that the traces that use it record nothing from now on."""
        self._unused = {storage: deque(maxlen=0) for storage in self._unused}
        if not self.resource.invalidated:
            self.set_gates(dict.fromkeys(self.resource.gates, (False,)))
            for array in self.resource.arrays.values():
                array.allocate(self._session, 0, 1)

    def _begin_fill(self, sizes: dict[StorageType, ArraySize]) -> None:
        if sizes != self._sizes:
            self._fitting = None
        for storage, size in sizes.items():
            array = self.resource.arrays[storage]
            if size != self._sizes.get(storage):
                array.allocate(self._session, *size)
                self._unused[storage] = deque(maxlen=_MOST_WAITING)
            elif self.fill.ended and self._unused[storage]:
                array.rows.assign(None, self._unused[storage].pop())
            elif self.fill.ended and size.capacity:
                array.rows.allocate(self._session, [sum(size), ROW])
        self.resource.cursor.assign(self._session, self._zeros)
        self._sizes, self._used, self.fill = sizes, {}, BufferFill(self._peek)
        self._full, self._recounted = False, {}

    def _peek(self, fill: BufferFill) -> Snapshot | None:
        """The buffer as it is now, unless that fill has just ended."""
        with self._lock:
            return self._snapshot() if fill is self.fill else None

    def _snapshot(self, *, ended: bool = False) -> Snapshot:
        reuse = ended and "CPU" in self.resource.device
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
        # On a CPU a fetch waits for nothing, and an array that was fetched twice would be given back twice.
        expected = dict(self._used) if ended and not reuse else {}
        return Snapshot(stamp, cursor, arrays, self._sizes, expected, self._foreseeable)

"""Turns batches of blocks into a run's files. It has no thread, and one caller at a time may use it.

Values go to `arrays`, and their index rows wait in `PendingRows`. A commit writes those rows as one live file, and a
seal replaces the live files with one index file. All work is per block, never per record.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from capture._core.errors import StoreError
from capture._core.record import ABSENT, KEYS, MODES, Array, Block, Ragged, Sparse, Unstacked, tap_counter
from capture._core.statistics import BINS, STATS, elements, statistics, statistics_of_block
from capture._store import index, layout
from capture._store.arrays import Arrays, GrowingArray
from capture._store.codec import numpy_dtype, pack, stored_elements
from capture._store.files import Files
from capture._store.index import all_commits, commits_in
from capture._store.sealing import Merger, seal_writer
from capture._store.size_limit import Budget, Limit, Room, no_room

# Live files are sealed into one index file when any of these is reached.
SEAL_SECONDS = 600
SEAL_COMMITS = 1024
SEAL_BYTES = 64 << 20  # of the index file, compressed

_PENDING_BYTES = 16 << 20
_ROW_BYTES = 200  # about, of an index row before it is compressed
_CHECK_SECONDS = 1  # between looks, while no commit is due, at whether the run has been overwritten


class Writer:
    """Writes the records of one attempt, from any number of sources, each of which numbers its batches.

    `slot` (letters and digits) is unique among the attempt's running writers. A writer that takes over a slot
    carries on from what was committed there, so sending a batch again is harmless.

    When `add`, `commit` or `close` raises, the batches above `durable` are forgotten, and the writer can go
    on: add them again, or count them as lost. Do one or the other before adding later ones. Once another job has
    overwritten the run, they always raise.
    """

    def __init__(
        self,
        files: Files,
        attempt: int,
        slot: str,
        *,
        run_id: str | None = None,
        compression: str | None = None,
        limit: Limit | None = None,
        room: Room | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._files, self._attempt, self._clock = files, attempt, clock
        self._run_id = run_id or layout.run_id(layout.require_root(files))
        self._checked = -math.inf
        #: Why the writer has stopped for good, if it has.
        self.overwritten: str | None = None
        names = {*files.names("live"), *files.names("index")}
        earlier = sorted(
            (int(match["generation"]), name)
            for name in names
            if (match := layout.WRITER.fullmatch(name))
            and (int(match["attempt"]), match["slot"]) == (attempt, slot)
            and layout.writes_to(name, self._run_id)
        )
        self.name = layout.writer_name(attempt, slot, earlier[-1][0] + 1 if earlier else 0, self._run_id)
        if not layout.WRITER.fullmatch(self.name):
            raise ValueError(f"A slot is letters and digits, not {slot!r}.")
        self._predecessors = [name for _, name in earlier]
        #: For each source, the number of its last batch that is readable and survives this process.
        self.durable: dict[str, int] = {}
        self._next_steps: dict[str, int] = {}
        for name in self._predecessors:
            if footer := index.latest_footer(files, name):
                self.durable, self._next_steps = footer.batches, footer.next_steps
        #: The slot's commits that have succeeded.
        self.commits = commits_in(
            file for name in self._predecessors for file in index.list_files(files, name)[0]
        )
        self._added = dict(self.durable)
        self._budget = None
        if limit is not None:
            # The chief answers for earlier attempts, and each slot for its own earlier writers.
            inherits = bool(self._predecessors or (slot == "w0" and attempt))
            self._budget = Budget(
                files,
                self._run_id,
                self.name,
                limit,
                has_ended=partial(self._inherits, slot) if inherits else None,
                seal=partial(seal_writer, files),
            )
        segment = self._budget.segment_bytes if self._budget else None
        #: A small share of the run's bound. Padding and live files, which take room only for a while, keep to it.
        self._slack = segment or (room.total // 32 + 1 if room else None)
        self._arrays = Arrays(files, self.name, compression, segment, self._slack and self._slack // 4)
        self._room, self._slot, self._kept = room, slot, dict[str, int]()
        #: By tap, this writer's durable records whose values found no room, and those that are not yet durable.
        self.dropped_values, self._dropping = Counter[str](), Counter[str]()
        #: Why values have stopped, if they have.
        self.values_stopped: str | None = None
        self._other_bytes = self._bytes_of(self._predecessors) if room else 0  # and those of index files
        self._merger = Merger(files, self.name)
        self._live_bytes = 0
        self._pending = PendingRows()
        self._commit = 0  # the next one's number
        self._unsealed: index.Encoder | None = None  # the commits from `_first` on
        self._first, self._since = 0, clock()
        self._finished: tuple[int, int, memoryview] | None = None  # an index file that is not yet written

    @property
    def dirty(self) -> bool:
        """Whether a batch has been added since the last commit."""
        return self._added != self.durable

    def add(self, source: str, number: int, blocks: Sequence[Block]) -> None:
        """Takes a source's next batch, and skips one that it has had. Commits if many rows are waiting."""
        if source in self._added and number <= self._added[source]:
            return
        if self._room is not None:
            self._require_room(self._room, sum(map(len, blocks)))
        with self._or_roll_back():
            if self.overwritten or self._clock() - self._checked >= _CHECK_SECONDS:
                self._require_same_run()
            blocks = blocks if self._room is None else self._within(self._room, blocks)
            for part in self._budget.parts(blocks) if self._budget else [blocks]:
                for block in part:
                    if len(block.keys):
                        self._add(block)
                if self._budget and self._arrays.segment_is_full:
                    self._end_segment(self._budget)
                self._arrays.write_whole()
            self._added[source] = number
        if self._pending.nbytes >= _PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        """Makes all that was added durable, in one file. Seals when that is due."""
        if not self.dirty:
            return
        with self._or_roll_back():
            self._require_same_run()
            if self._room is not None:
                self._count_kept_steps()
            self._publish()  # while an index file can't be written, no more rows pile up behind it
        due = self._unsealed is not None and (
            self._clock() - self._since >= SEAL_SECONDS
            or self._commit - self._first >= SEAL_COMMITS - 1
            or self._unsealed.nbytes >= SEAL_BYTES
            or (self._slack is not None and self._live_bytes >= self._slack)
        )
        if not due:
            self._write_live()
            return
        added = dict(self._added)
        try:
            self._seal(last=False)
        except OSError:
            if self.durable != added:  # else nothing is lost, and the next commit seals
                raise

    def close(self) -> None:
        """Commits and seals, also what predecessors left. If only sealing fails, `durable` shows it."""
        with self._or_roll_back():
            self._require_same_run()
        self._seal(last=True)
        for name in (*self._predecessors, self.name):
            seal_writer(self._files, name)
        if self._budget:
            self._end_segment(self._budget)

    def _used(self) -> int:
        """About what this slot has taken of its room."""
        files = self._arrays.disk_bytes + self._other_bytes + self._live_bytes + sum(self._kept.values())
        return files + self._pending.nbytes + (0 if self._unsealed is None else self._unsealed.nbytes)

    def _require_room(self, room: Room, records: int) -> None:
        """For the index rows of a batch. Before it refuses them it seals the earlier ones, which shrinks those."""
        most = room.total - 2 * (self._slack or 0) - _ROW_BYTES * records
        if self._used() > most and (self.dirty or self._live_bytes):
            self._seal(last=False)
        if self._used() > most:
            raise StoreError(no_room(self._files.path, "records"))

    def _within(self, room: Room, blocks: Sequence[Block]) -> list[Block]:
        """The blocks, with statistics in place of the values that find no room."""
        used, fitting, taps = self._used(), [], len({block.name for block in blocks})
        for block in blocks:
            if block.values is not None and len(block):
                used += self._arrays.disk_bytes_for(block.nbytes, len(block), taps)
                if used > room.values:
                    self.values_stopped = no_room(self._files.path, "values")
                if self.values_stopped:
                    stats = statistics_of_block(block) if block.stats is None else block.stats
                    block = replace(block, values=None, stats=stats)
                    self._dropping[block.name] += len(block)
            fitting.append(block)
        return fitting

    def _count_kept_steps(self) -> None:
        """The steps that this slot's worker has kept for replay take of its room too."""
        suffix = f"-{self._slot}.json"
        for name in self._files.names("replay"):
            if name.endswith(suffix) and name.split("-")[1] == str(self._attempt) and name not in self._kept:
                self._kept[name] = sum(self._files.sizes(f"replay/{name.removesuffix('.json')}").values())

    def _bytes_of(self, writers: Sequence[str]) -> int:
        folders = ("values", "index", "live") if writers else ()
        sizes = (item for folder in folders for item in self._files.sizes(folder).items())
        return sum(size for key, size in sizes if any(writer in key for writer in writers))

    def _inherits(self, slot: str, writer: str) -> bool:
        return writer in self._predecessors or (slot == "w0" and layout.attempt_of(writer) < self._attempt)

    def _end_segment(self, budget: Budget) -> None:
        budget.add_segment(self._arrays.end_segment(), self._arrays.number)
        self._require_same_run()
        budget.trim()

    def _require_same_run(self) -> None:
        """Stops this writer for good if another job has overwritten the run, and removes what it wrote there."""
        if self.overwritten:
            raise layout.OverwrittenError(self.overwritten)
        try:
            layout.require_same_run(self._files, self._run_id)
        except layout.OverwrittenError as error:
            self.overwritten = str(error)
            with contextlib.suppress(OSError):  # what has landed since is in the way of plain readers
                self._files.delete_folder(f"live/{self.name}")
                self._files.delete_folder(f"index/{self.name}")
                self._arrays.discard()
            raise
        self._checked = self._clock()

    def _add(self, block: Block) -> None:
        if self._budget and not self._budget.limit.keeps_values:
            block = _with_statistics(block)
        values = block.values
        if values is None:
            self._pending.add(block, "stats")
        elif isinstance(values, Unstacked):
            # An array takes them one after another, so the first tells the place.
            places = [
                self._arrays.append(block.name, block.dtype, value[None], block.dims) for value in values
            ]
            self._pending.add(block, "dense", None, places[0])
        elif isinstance(values, np.ndarray) and block.dtype != "string":
            if (
                values.shape != (len(block), *block.shape)
                or values.itemsize != numpy_dtype(block.dtype).itemsize
            ):
                raise ValueError(f"The values of {block.name!r} are not {block.dtype}{list(block.shape)}.")
            if values.size:
                place = self._arrays.append(block.name, block.dtype, values, block.dims)
                self._pending.add(block, "dense", values, place)
            else:
                self._pending.add(block, "dense", values)
        else:
            for row in range(len(block)):
                value: Any = values[row, ...] if isinstance(values, np.ndarray) else values[row]
                kind = {Ragged: "ragged", Sparse: "sparse"}.get(type(value), "dense")
                shape = tuple(value.dense_shape) if kind == "sparse" else stored_elements(value).shape
                one = replace(
                    block,
                    keys=block.keys[row : row + 1],
                    shape=shape,
                    values=None,
                    stats=None if block.stats is None else block.stats[row : row + 1],
                )
                place = self._arrays.append_packed(block.name, pack(value, block.dtype))
                self._pending.add(one, kind, elements(value)[None], place)

    def _write_live(self) -> None:
        """The commit itself: one live file with the pending rows, and those of their values that are in no chunk."""
        if not self.dirty:
            return
        if self._pending.rows:
            with contextlib.suppress(OSError):  # the live file then carries them
                self._arrays.write_large_ends()
            # A number is never used twice: a write that failed may still have landed.
            key, self._commit = index.live_key(self.name, self._commit), self._commit + 1
            with self._or_roll_back(key):
                table, steps = self._pending.table(self._attempt, self._commit - 1)
                steps = self._next_steps | {m: max(n, self._next_steps.get(m, n)) for m, n in steps.items()}
                live = index.Encoder(live=True)
                live.append(table)
                self._files.write(key, data := live.finish(self._added, steps))
                self._live_bytes += len(data)
                self._require_same_run()  # a write may have hung for longer than an overwrite takes
            self.commits = all_commits(self.commits, {self.name: [(self._commit - 1, self._commit - 1)]})
            self._next_steps, self._pending = steps, PendingRows()
            self.dropped_values, self._dropping = self.dropped_values + self._dropping, Counter()
            self._arrays.commit()
            self.durable = dict(self._added)
            if self._unsealed is None:
                self._unsealed, self._since = index.Encoder(live=False), self._clock()
            with self._or_leave_live():
                self._unsealed.append(table.select(index.SCHEMA.names))
        self.durable = dict(self._added)

    def _seal(self, *, last: bool) -> None:
        """Chunks come first, so that the commit need not carry their rows as well."""
        try:
            self._arrays.write_everything(last=last)
        finally:
            self._write_live()
        self._publish()
        if self._unsealed is not None:
            with self._or_leave_live():
                data = self._unsealed.finish(self.durable, self._next_steps)
            self._finished = self._first, self._commit - 1, data
            self._unsealed, self._first, self._live_bytes = None, self._commit, 0
            self._publish()
        if self._merger.merge(last=last):
            self._require_same_run()
        if self._budget and not last:  # the index has grown
            self._budget.trim()

    def _publish(self) -> None:
        """Writes the index file that is waiting, if one is, and deletes the live files that it replaces."""
        if self._finished is not None:
            first, last, data = self._finished
            self._files.write(index.sealed_key(self.name, first, last), data)
            self._finished = None
            self._merger.add(first, last, len(data))
            self._other_bytes += len(data)
            self._require_same_run()
            with contextlib.suppress(OSError):  # readers pass over them, and `close` tries again
                self._files.delete([index.live_key(self.name, commit) for commit in range(first, last + 1)])

    @contextlib.contextmanager
    def _or_roll_back(self, *keys: str) -> Iterator[None]:
        """On any error, forgets all since the last commit, and deletes `keys`, which may be half written."""
        try:
            yield
        except BaseException as error:
            self._added, self._pending, self._dropping = dict(self.durable), PendingRows(), Counter()
            with contextlib.suppress(OSError):
                self._files.delete(keys)
            self._arrays.roll_back()
            if isinstance(error, OSError) and not self._files.remote:
                self._require_same_run()  # an overwrite deletes folders under a write, and is then the cause
            raise

    @contextlib.contextmanager
    def _or_leave_live(self) -> Iterator[None]:
        """An index file that missed rows, as when memory ran out, must never replace their live files."""
        try:
            yield
        except BaseException:
            self._unsealed, self._first = None, self._commit
            raise


def _with_statistics(block: Block) -> Block:
    """A value that may give way has its statistics in the index, as a small one always has."""
    values = block.values
    if (
        values is None
        or block.stats is not None
        or (isinstance(values, np.ndarray) and values[:1].size <= SMALL and block.dtype != "string")
    ):
        return block
    return replace(block, stats=statistics_of_block(block))


#: Records that come with no statistics, as integers do, get them here if they have up to this many elements.
SMALL = 256


@dataclass
class _RowBytes:
    """Bytes that belong to some of the rows."""

    firsts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    data: list[bytes] = field(default_factory=list)

    def add(self, first: int, items: Array) -> int:
        self.firsts.append(first)
        self.counts.append(len(items))
        self.data.append(items.tobytes())
        return items.nbytes

    def rows(self) -> Array:
        return np.repeat(np.array(self.firsts, np.int64), self.counts) + _places(self.counts)

    def joined(self, dtype: np.dtype[Any]) -> Array:
        return np.frombuffer(b"".join(self.data), dtype)


class PendingRows:
    """The index rows that are not yet committed. They are held by block, and become a table only at a commit."""

    def __init__(self) -> None:
        self.rows = 0
        self.nbytes = 0  # roughly, of the table that they will make
        self._layouts: dict[tuple[Any, ...], int] = {}  # name, kind, dtype, shape, dims, role, array
        self._entries: list[tuple[int, int, int, int]] = []  # layout, records, first row, rows of each
        self._keys: list[bytes] = []
        self._stats, self._histograms, self._fingerprints = _RowBytes(), _RowBytes(), _RowBytes()
        self._small: dict[tuple[str, int], _RowBytes] = defaultdict(_RowBytes)

    def add(
        self,
        block: Block,
        kind: str,
        elements: Array | None = None,
        place: tuple[GrowingArray | None, int, int] = (None, 0, 0),
    ) -> None:
        """Adds a row for each record. `elements` is `(records, ...)`: what their statistics cover."""
        array, start, each = place
        count = len(block.keys)
        key = (block.name, kind, block.dtype, block.shape, block.dims, block.role, array)
        self._entries.append((self._layouts.setdefault(key, len(self._layouts)), count, start, each))
        self._keys.append(block.keys.astype(KEYS, copy=False).tobytes())
        self.nbytes += _ROW_BYTES * count
        if block.fingerprints is not None:
            self._fingerprints.add(self.rows, block.fingerprints)
            counted = np.zeros(count, STATS)
            counted["count"] = math.prod(block.shape)
            self._stats.add(self.rows, counted)
        elif block.stats is not None:
            self._stats.add(self.rows, block.stats.astype(STATS, copy=False))
        elif elements is not None and elements.size <= SMALL * count and block.dtype != "string":
            dtype = elements.dtype.name if kind == "sparse" else block.dtype  # sums of its rows are wider
            self.nbytes += self._small[dtype, elements.size // count].add(self.rows, elements)
        if block.histograms is not None:
            self.nbytes += self._histograms.add(self.rows, block.histograms.astype(np.int64, copy=False))
        self.rows += count

    def table(self, attempt: int, commit: int) -> tuple[pa.Table, dict[str, int]]:
        """The rows as a live file holds them, and the first step after them for each counter of steps."""
        keys = np.frombuffer(b"".join(self._keys), KEYS)
        entry_layouts, counts, firsts, each = np.array(self._entries, np.int64).T
        layouts = np.repeat(entry_layouts, counts)
        names, kinds, dtypes, shapes, dims, roles, arrays = zip(*self._layouts, strict=True)
        lengths = np.repeat(each, counts)
        start = np.repeat(firsts, counts) + _places(counts) * lengths
        stop = start + lengths

        stored = np.array([array.stored if array else 0 for array in arrays])
        split = np.clip(stored[layouts], start, stop)
        inline = (stop - split) * np.array([array.row_bytes if array else 0 for array in arrays])[layouts]
        begins, ends = np.maximum(firsts, stored[entry_layouts]), firsts + counts * each
        unwritten = np.stack([entry_layouts, begins, ends], axis=1)[begins < ends].tolist()
        held = b"".join([arrays[number].held(begin, end) for number, begin, end in unwritten])

        columns = {
            name: pa.array(keys[name])
            for name in ("step", "replica", "call", "backward", "worker", "seq", "time")
        }
        columns |= {name: pa.array(keys[name], mask=keys[name] == ABSENT) for name in ("epoch", "train_step")}
        columns |= {
            "name": _text(names, layouts),
            "mode": _text(MODES, keys["mode"]),
            "attempt": pa.array(np.full(self.rows, attempt, np.int32)),
            "nonfinite": _text(index.NONFINITE, keys["nonfinite"]),
            "kind": _text(kinds, layouts),
            "dtype": _text(dtypes, layouts),
            "shape": _text([f"[{', '.join(map(str, shape))}]" for shape in shapes], layouts),
            "dims": _text([json.dumps(names) if names else None for names in dims], layouts),
            "role": _text(roles, layouts),
            "array": _text([array.path if array else None for array in arrays], layouts),
            "start": pa.array(start),
            "stop": pa.array(stop),
            "commit": pa.array(np.full(self.rows, commit, np.int64)),
            "split": pa.array(split),
            "value": pa.Array.from_buffers(
                pa.large_binary(), self.rows, [None, pa.py_buffer(_offsets(inline)), pa.py_buffer(held)]
            ),
            "histogram": self._histogram_column(),
            **self._statistics_columns(),
        }
        steps = {mode: keys["step"][keys["mode"] == code] for code, mode in enumerate(MODES)}
        next_steps = {mode: int(found.max()) + 1 for mode, found in steps.items() if len(found)}
        other, ends = keys["mode"] == MODES.index("other"), np.zeros(len(names), np.int64)
        np.maximum.at(ends, layouts[other], keys["step"][other] + 1)
        for number in np.argsort(ends)[len(ends) - np.count_nonzero(ends) :].tolist():
            next_steps[tap_counter(names[number])] = int(ends[number])
        return pa.Table.from_pydict(columns, index.LIVE_SCHEMA), next_steps

    def _statistics_columns(self) -> dict[str, pa.Array]:
        stats, missing = np.zeros(self.rows, STATS), np.ones(self.rows, bool)
        found = [(self._stats.rows(), self._stats.joined(STATS))]
        for (dtype, size), spans in self._small.items():
            rows = spans.rows()
            with np.errstate(all="ignore"):
                found.append((rows, statistics(spans.joined(numpy_dtype(dtype)).reshape(len(rows), size))))
        for rows, values in found:
            stats[rows], missing[rows] = values, False
        digests, digested = np.zeros(self.rows, np.uint64), np.zeros(self.rows, bool)
        rows = self._fingerprints.rows()
        digests[rows], digested[rows] = self._fingerprints.joined(digests.dtype), True
        # A fingerprint has no statistic but its count.
        return {name: pa.array(stats[name], mask=missing | digested) for name in index.STATISTICS} | {
            "count": pa.array(stats["count"], mask=missing),
            "fingerprint": pa.array(digests, mask=~digested),
        }

    def _histogram_column(self) -> pa.Array:
        lengths = np.zeros(self.rows, np.int64)
        lengths[self._histograms.rows()] = BINS
        return pa.ListArray.from_arrays(
            pa.array(_offsets(lengths), pa.int32()),
            self._histograms.joined(np.dtype(np.int64)),
            index.SCHEMA.field("histogram").type,
            mask=pa.array(lengths == 0),
        )


def _offsets(lengths: ArrayLike) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _places(counts: Array | list[int]) -> Array:
    """0, 1, ... within each of several runs of these lengths."""
    offsets = _offsets(counts)
    return np.asarray(np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts))


def _text(choices: Sequence[str | None], chosen: Array) -> pa.Array:
    encoded = pa.array(choices, pa.string()).dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices.take(pa.array(chosen)), encoded.dictionary)

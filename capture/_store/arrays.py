"""The arrays that one writer is appending to, and the ends of them that it still holds in memory.

`writer` appends records here and decides when they must be stored. This module decides which array takes a record
and how large its chunks are, and `codec` encodes those.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from capture._core.record import Array
from capture._store import layout
from capture._store.codec import Grid, stored_dtype
from capture._store.files import Bytes, Files, Write

CHUNK_BYTES = 2 << 20
REMOTE_CHUNK_BYTES = 8 << 20
#: Chunks shrink so that one for each array fits in this. Twice as much is never held.
HELD_BYTES = 64 << 20

_SMALLEST_CHUNK = 1 << 10
_MOST_RECORDS = 4096  # in a chunk, so that a scalar's last chunk is not megabytes of padding
_MOST_CHUNKS = 100_000  # in a folder
_MOST_TAILS = 4  # a tap with more trailing shapes than this is stored flat
_WIDEST_ROW = 32 << 20  # bytes; a tap with wider rows is stored flat too
_METADATA_BYTES = 500  # about, of one array
BLOCK_BYTES = 4096  # of a disk
_SMALLEST_VIEW = 32 << 10  # below this, a copy costs less than Python's handling of a view
# Views keep a whole drained buffer alive. An array that fills no chunk in this many batches or bytes copies them.
_PINNED_BATCHES, _PINNED_BYTES = 8, 32 << 20
_ZEROS = memoryview(bytes(256 << 10))


class GrowingArray:
    """Rows below `_whole` are in whole chunks. The rest are in `_owned`, and then in `_views`."""

    def __init__(self, path: str, name: str, dtype: str, tail: tuple[int, ...], dims: tuple[str, ...]):
        self.path, self.name, self.dtype, self.tail, self.dims = path, name, dtype, tail, dims
        self.row_bytes = math.prod(tail) * stored_dtype(dtype).itemsize
        self.record_rows = 1  # a chunk holds a whole number of records of this length
        self.grid: Grid | None = None  # chosen as late as can be, when the number of taps is known
        self.rows = 0
        self.stored = 0  # rows that chunk files hold, a padded last one included
        self.committed = 0  # rows that the index names
        self.described = 0  # rows that the metadata declares
        self.file_bytes = 0  # of its chunks so far
        self.final = False  # it is in a segment, and its files never change again
        self._latest = -1, 0  # the last chunk that was written, and its size
        self._whole = 0
        self._owned = bytearray()
        self._views: list[Array] = []  # each is `(records, bytes)`, and may be strided

    @property
    def held_bytes(self) -> int:
        return (self.rows - self._whole) * self.row_bytes

    @property
    def disk_bytes(self) -> int:
        """With a block for each folder and metadata file, and for the end of each chunk."""
        chunks = self._latest[0] + 1
        return self.file_bytes + 4 * BLOCK_BYTES + chunks * (-self._latest[1] % BLOCK_BYTES) if chunks else 0

    def append(self, records: Array) -> int:
        """Takes records laid along the first axis, and returns the row at which they begin."""
        if records.nbytes < _SMALLEST_VIEW and not self._views:
            self._owned += records.tobytes()
        elif records.nbytes < _SMALLEST_VIEW:
            self._views.append(np.frombuffer(records.tobytes(), np.uint8)[None])
        else:
            if not records[:1].flags.c_contiguous:
                records = np.ascontiguousarray(records)
            self._views.append(records.reshape(len(records), -1).view(np.uint8))
        start = self.rows
        self.rows += records.nbytes // self.row_bytes
        return start

    def unpin(self) -> None:
        """Copies the rows that are views, so that the drained buffers behind them can be freed."""
        for piece in _contiguous(self._views):
            self._owned += piece.data
        self._views = []

    def held(self, start: int, stop: int) -> bytearray:
        self.unpin()
        return self._owned[(start - self._whole) * self.row_bytes : (stop - self._whole) * self.row_bytes]

    def chunks(self, *, partial: bool) -> Iterator[Write]:
        """The files for the whole chunks in memory and, if `partial`, for the rest. Changes nothing."""
        assert self.grid is not None
        chunk, size = self._whole // self.grid.chunk_rows, self.grid.chunk_bytes
        pieces: list[Bytes] = []
        room = size
        # Slicing a bytearray copies. A view of it would stop it from growing while a traceback lived.
        owned = self._owned if len(self._owned) <= size else np.frombuffer(bytes(self._owned), np.uint8)
        for piece in itertools.chain([owned], _contiguous(self._views)):
            while len(piece) >= room:
                yield self._write(chunk, [*pieces, piece[:room]])
                piece, chunk, pieces, room = piece[room:], chunk + 1, [], size
            pieces.append(piece)
            room -= len(piece)
        if partial and room < size and self.stored < self.rows:
            yield self._write(chunk, [*pieces, *_zeros(room)])

    def wrote(self, *, partial: bool) -> None:
        """Lets go of the whole chunks that `chunks` gave."""
        assert self.grid is not None
        whole = max(self._whole, self.rows - self.rows % self.grid.chunk_rows)
        gone = (whole - self._whole) * self.row_bytes
        self._whole, self.stored = whole, self.rows if partial else max(self.stored, whole)
        if gone:
            views, self._views = self._views, []
            gone, self._owned = gone - len(self._owned), self._owned[gone:]
            for view in views:
                if gone <= 0:
                    self._views.append(view)
                elif gone < view.size:
                    record, offset = divmod(gone, view.shape[1])
                    self._views += [view[record : record + 1, offset:], view[record + 1 :]]
                gone -= view.size

    def release(self) -> None:
        self._whole, self._owned, self._views = self.rows, bytearray(), []

    def roll_back(self) -> None:
        self._owned = self.held(self._whole, max(self._whole, self.committed))
        self.rows = self.committed
        self._whole, self.stored = min(self._whole, self.rows), min(self.stored, self.rows)

    def _write(self, chunk: int, pieces: list[Bytes]) -> Write:
        assert self.grid is not None
        unnamed = chunk * self.grid.chunk_rows >= self.stored
        encoded = self.grid.encode(pieces)
        size = sum(map(len, encoded))
        self.file_bytes += size - (self._latest[1] if chunk == self._latest[0] else 0)
        self._latest = chunk, size
        return Write(self.grid.key(chunk), encoded, unnamed)


class Arrays:
    """All the arrays of one writer. With `segment_bytes`, the caller ends a segment when `segment_is_full`.

    Chunks are small enough that padding the last one of each array takes about `padding_bytes` at most.
    """

    def __init__(
        self,
        files: Files,
        writer: str,
        compression: str | None,
        segment_bytes: int | None = None,
        padding_bytes: int | None = None,
    ) -> None:
        self._files, self._writer, self._compression = files, writer, compression
        self._largest = REMOTE_CHUNK_BYTES if files.remote else CHUNK_BYTES
        self._segment_bytes, self._in_segment = segment_bytes, 0
        self._segment: list[GrowingArray] = []
        self._padding_bytes = padding_bytes or HELD_BYTES
        #: About what the files that have been written take on a disk.
        self.disk_bytes = 0
        #: The next array's number.
        self.number = 0
        self._open: dict[tuple[str, str, tuple[int, ...]], GrowingArray] = {}
        self._ended: list[GrowingArray] = []  # take no more rows, and wait for their last chunk
        self._tails: Counter[tuple[str, str]] = Counter()
        self._unaligned: set[str] = set()
        self._groups: set[str] = set()
        self._grown: dict[GrowingArray, None] = {}  # since `write_whole`
        self._uncommitted: dict[GrowingArray, None] = {}
        self._pinning: set[GrowingArray] = set()
        self._filling: set[GrowingArray] = set()  # have filled a chunk since views were last copied
        self._batches = self._bytes = 0  # since then

    def append(
        self, name: str, dtype: str, records: Array, dims: tuple[str, ...] | None
    ) -> tuple[GrowingArray, int, int]:
        """Takes `(records, *shape)`. Returns their array, their first row, and how many rows each has."""
        tail = records.shape[2:]
        array = self._open.get((name, dtype, tail)) or self._begin(name, dtype, records.shape[1:], dims)
        start = array.append(records)
        self._grown[array] = self._uncommitted[array] = None
        self._bytes += records.nbytes
        self._in_segment += records.nbytes
        return array, start, (array.rows - start) // len(records)

    def append_packed(self, name: str, data: bytes) -> tuple[GrowingArray, int, int]:
        array = self._open.get((name, "packed", ())) or self._new((name, "packed", ()), "uint8", ("byte",))
        self._grown[array] = self._uncommitted[array] = None
        self._bytes += len(data)
        self._in_segment += len(data)
        return array, array.append(np.frombuffer(data, np.uint8)[None]), len(data)

    @property
    def segment_is_full(self) -> bool:
        return self._segment_bytes is not None and self._in_segment >= self._segment_bytes

    def disk_bytes_for(self, nbytes: int, records: int, taps: int) -> int:
        """About what one tap's records will add to `disk_bytes`, in a batch of so many taps."""
        chunk = max(_SMALLEST_CHUNK, nbytes // records, self._padding_bytes // max(taps, len(self._open)))
        return nbytes + nbytes * (-chunk % BLOCK_BYTES) // chunk

    def end_segment(self) -> dict[str, int]:
        """Finishes every array. Returns the size of each that was made since the last call, by path."""
        self._end(list(self._open.values()))
        self._finish(self._ended)
        arrays, self._segment, self._ended, self._in_segment = self._segment, [], [], 0
        for array in arrays:
            array.release()
            array.final = True
        return {array.path: array.file_bytes + _METADATA_BYTES for array in arrays if array.rows}

    def write_whole(self) -> None:
        """Writes every chunk that is full."""
        grown, self._grown = self._grown, {}
        self._pinning.update(grown)
        full = [a for a in grown if a.held_bytes >= self._chunk_rows(a) * a.row_bytes]
        self._write(full, partial=False)
        self._filling.update(full)
        self._batches += 1
        if self._batches >= _PINNED_BATCHES or self._bytes >= _PINNED_BYTES:
            self._limit_memory()
            if self._bytes >= 2 * _PINNED_BYTES:  # a drain so large can't wait
                self._filling.clear()
            for array in self._pinning - self._filling:
                array.unpin()
            self._pinning, self._filling = self._filling, set()
            self._batches = self._bytes = 0

    def write_large_ends(self) -> None:
        """Writes a padded chunk where that costs less than carrying the rows in a live file, which copies."""
        large = [
            array
            for array in self._uncommitted
            if (array.rows - max(array.stored, array.committed)) * array.row_bytes
            >= max(2 * _SMALLEST_VIEW, self._chunk_rows(array) * array.row_bytes // 4)
        ]
        self._write(large, partial=True)

    def write_everything(self, *, last: bool) -> None:
        """Puts every row in a chunk file, and brings the metadata up to date."""
        self._finish(self._ended)
        self._ended = []
        behind = [a for a in self._open.values() if a.stored < a.rows or a.described != a.rows]
        if last:
            self._finish(behind)
            self._open = {}
            return
        self._write(behind, partial=True, describe=True)
        self._end(a for a in behind if a.grid and a.rows > _MOST_CHUNKS * a.grid.chunk_rows)

    def commit(self) -> None:
        for array in self._uncommitted:
            array.committed = array.rows
        self._uncommitted = {}

    def roll_back(self) -> None:
        """Forgets the rows since the last commit. Their arrays end, so a row never has two meanings."""
        arrays, self._uncommitted, self._grown = [a for a in self._uncommitted if not a.final], {}, {}
        tried = [array.rows for array in arrays]
        for array in arrays:
            array.roll_back()
        self._end(arrays)
        self._ended = [array for array in self._ended if array.rows]
        with contextlib.suppress(OSError):  # on a full disk, this makes room for the index
            for array, rows in zip(arrays, tried, strict=True):
                if (grid := array.grid) and not array.rows:
                    self._files.delete_folder(array.path)
                elif grid:
                    unused = range(-(-array.rows // grid.chunk_rows), -(-rows // grid.chunk_rows))
                    self._files.delete([grid.key(chunk) for chunk in unused])

    def discard(self) -> None:
        """Deletes the files of the arrays that are not finished, and lets go of their rows."""
        arrays = [*self._open.values(), *self._ended]
        self._end(arrays)
        self._ended, self._pinning, self._filling = [], set(), set()
        for array in arrays:
            self._files.delete_folder(array.path)

    def _begin(
        self, name: str, dtype: str, shape: tuple[int, ...], dims: tuple[str, ...] | None
    ) -> GrowingArray:
        tail = shape[1:]
        # A chunk holds whole rows, and a reader holds a whole chunk.
        too_wide = math.prod(tail) * stored_dtype(dtype).itemsize > _WIDEST_ROW
        if tail and (too_wide or self._tails[name, dtype] >= _MOST_TAILS):
            return self._open.get((name, dtype, ())) or self._new((name, dtype, ()), dtype, ("element",))
        self._tails[name, dtype] += 1
        if dims is None or len(dims) != len(shape):
            dims = tuple(f"dim_{axis}" for axis in range(len(shape)))
        array = self._new((name, dtype, tail), dtype, (dims[0] if dims else "record", *dims[1:]))
        if shape and name not in self._unaligned:
            array.record_rows = shape[0]
        return array

    def _new(self, key: tuple[str, str, tuple[int, ...]], dtype: str, dims: tuple[str, ...]) -> GrowingArray:
        name, _, tail = key
        path = f"{layout.tap_folder(name)}/{self._writer}-{self.number}"
        self.number += 1
        self._open[key] = GrowingArray(path, name, dtype, tail, dims)
        self._segment += [self._open[key]] * (self._segment_bytes is not None)
        return self._open[key]

    def _chunk_rows(self, array: GrowingArray) -> int:
        """The rows in a chunk of this array. The more arrays are open, the fewer, so that their ends fit in memory."""
        if array.grid:
            return array.grid.chunk_rows
        record = array.record_rows * array.row_bytes
        if record > 2 * self._largest:
            return -(-array.record_rows // -(-record // self._largest))
        held = min(HELD_BYTES, self._padding_bytes)
        target = max(_SMALLEST_CHUNK, min(self._largest, held // max(1, len(self._open))))
        most = target if array.dims in (("element",), ("byte",)) else _MOST_RECORDS
        # With a single row or a single number to a record, the cap alone would make tiny files.
        most = max(most, (64 << 10) // record)
        return array.record_rows * max(1, min(most, target // record))

    def _write(self, arrays: list[GrowingArray], *, partial: bool, describe: bool = False) -> None:
        if not arrays:
            return
        before = sum(array.disk_bytes for array in arrays)
        metadata, groups = [], {}
        described = [a for a in arrays if not a.described or (describe and a.described != a.rows)]
        for array in described:
            self._fix_grid(array, self._chunk_rows(array))
            assert array.grid is not None
            document = array.grid.metadata(array.rows, array.name, array.dims)
            metadata.append(Write(f"{array.path}/{layout.METADATA}", [document], not array.described))
            if array.name not in self._groups:
                key = f"{layout.tap_folder(array.name)}/{layout.METADATA}"
                groups[array.name] = Write(key, [layout.group(name=array.name)], shared=True)
        chunks = (write for array in arrays for write in array.chunks(partial=partial))
        self._files.write_all(itertools.chain(groups.values(), metadata, chunks))
        self._groups.update(groups)
        for array in described:
            array.described = array.rows
        for array in arrays:
            array.wrote(partial=partial)
        self.disk_bytes += sum(array.disk_bytes for array in arrays) - before

    def _fix_grid(self, array: GrowingArray, chunk_rows: int) -> None:
        array.grid = array.grid or Grid(array.path, array.dtype, array.tail, chunk_rows, self._compression)

    def _finish(self, arrays: list[GrowingArray]) -> None:
        """Writes arrays that will not grow. One that is shorter than a chunk needs no padding."""
        arrays = [a for a in arrays if a.stored < a.rows or a.described != a.rows]
        for array in arrays:
            self._fix_grid(array, min(array.rows, self._chunk_rows(array)))
        self._write(arrays, partial=True, describe=True)

    def _end(self, arrays: Iterable[GrowingArray]) -> None:
        ending = set(arrays)
        self._open = {key: array for key, array in self._open.items() if array not in ending}
        self._ended += ending - set(self._ended)
        self._tails = Counter((name, dtype) for name, dtype, _ in self._open)

    def _limit_memory(self) -> None:
        """Ends the arrays that hold the most, if together they hold too much."""
        arrays = [*self._open.values(), *self._ended]
        held = sum(array.held_bytes for array in arrays)
        if held <= 2 * HELD_BYTES:
            return
        largest = []
        for array in sorted(arrays, key=lambda array: -array.held_bytes):
            if held > HELD_BYTES:
                largest.append(array)
                held -= array.held_bytes
        self._end(largest)
        self._unaligned.update(array.name for array in largest)
        self._finish(largest)
        for array in largest:
            array.release()


def _contiguous(views: Iterable[Array]) -> Iterator[Array]:
    """Small records are gathered only now, a few at a time, so that the copy is still in the cache."""
    for view in views:
        if view.flags.c_contiguous:
            yield view.reshape(-1)
        elif view.shape[1] >= _SMALLEST_VIEW:
            yield from view
        else:
            stride = CHUNK_BYTES // view.shape[1] + 1
            for start in range(0, len(view), stride):
                yield np.ascontiguousarray(view[start : start + stride]).reshape(-1)


def _zeros(size: int) -> list[memoryview]:
    return [_ZEROS[: size - start] for start in range(0, size, len(_ZEROS))]

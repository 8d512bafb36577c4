"""Reads the values that index rows name, from chunks and from live files.

The rows may come from anywhere, so each is checked against its array before any memory is given to its value.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from capture._core.errors import StoreError
from capture._core.record import Array
from capture._store import index, layout
from capture._store.codec import Grid, numpy_dtype, read_grid, unpack
from capture._store.files import Files
from capture._store.size_limit import Trimmed, TrimmedError, owner

#: What `ValueLocations` needs of a table. A reader adds the last three: where a live row's inline value is.
COLUMNS = ("kind", "dtype", "shape", "array", "start", "stop", "split", "file", "position")

_ARRAY = re.compile(r"values/[\w-]+/[\w-]+", re.ASCII)
_CACHED_BYTES = 64 << 20


class ValueLocations:
    """Where each of a table's records lies, and what it is."""

    def __init__(self, files: Files, table: pa.Table) -> None:
        self.files = files
        self.kind, self.kinds = index.codes(table["kind"])
        self.dtype, self.dtypes = index.codes(table["dtype"])
        self.shape, shapes = index.codes(table["shape"])
        self.array, self.arrays = index.codes(table["array"])
        self.file, self.keys = index.codes(table["file"])
        self.start, self.stop = table["start"].to_numpy(), table["stop"].to_numpy()
        self.split, self.position = table["split"].to_numpy(), table["position"].to_numpy()
        try:
            self.shapes = [parse_shape(shape) for shape in shapes]
            itemsizes = np.array([numpy_dtype(dtype).itemsize for dtype in self.dtypes], np.int64)
            sizes = np.array([math.prod(shape) for shape in self.shapes], np.int64)
            for path in self.arrays:
                if not _ARRAY.fullmatch(path):
                    raise ValueError(f"{path!r} is not a place in the run")
            self.dense = self._is(self.kind, self.kinds, "dense") & ~self._is(
                self.dtype, self.dtypes, "string"
            )
            rows = self.stop - self.start
            self.nbytes = np.where(self.dense, sizes[self.shape] * itemsizes[self.dtype], rows)
            sound = (self.start >= 0) & (self.start <= self.split) & (self.split <= self.stop)
            sound &= ((self.array >= 0) & (rows > 0)) == (self.nbytes > 0)
            if not (sound & (self.nbytes % np.maximum(rows, 1) == 0)).all():
                raise ValueError("a record's shape does not fit its rows")
        except (ValueError, TypeError, OverflowError, IndexError) as error:
            raise layout.damaged(files, "index", str(error)) from None
        if (self.split < self.stop).any():
            # Chunks are written in order, so a row that is in one proves that all before it are too.
            written = np.zeros(len(self.arrays), np.int64)
            in_chunks = self.split > self.start
            np.maximum.at(written, self.array[in_chunks], self.split[in_chunks])
            self.split = np.clip(written[self.array], self.split, self.stop)

    @staticmethod
    def _is(column: Array, choices: list[str], wanted: str) -> Array:
        return np.array([choice == wanted for choice in choices], bool)[column]


class ValueReader:
    """One pass over some records. It keeps a few chunks, so it must not outlive the pass or be shared.

    `FileNotFoundError` means that a live file has been sealed since the rows were read: read them again.
    `TrimmedError` means that a value has given way since then.
    """

    def __init__(self, places: ValueLocations, grids: dict[str, Grid] | None = None) -> None:
        self._places, self._files = places, places.files
        self._grids = {} if grids is None else grids
        self._cache: OrderedDict[Hashable, Array | pa.ChunkedArray] = OrderedDict()
        self._cached_bytes = 0

    def value(self, row: int) -> Any:
        """A record's value, or `None` where only statistics were kept."""
        places = self._places
        kind, dtype = places.kinds[places.kind[row]], places.dtypes[places.dtype[row]]
        if kind == "stats":
            return None
        data, shape = self.record_bytes(row), places.shapes[places.shape[row]]
        if places.dense[row]:
            return data.view(numpy_dtype(dtype)).reshape(shape)
        try:
            return unpack(data.tobytes(), kind, dtype, shape)
        except (ValueError, TypeError, EOFError, MemoryError) as error:
            raise layout.damaged(self._files, places.arrays[places.array[row]], str(error)) from None

    def record_bytes(self, row: int) -> Array:
        self._check_size(row)
        out = np.empty(self._places.nbytes[row], np.uint8)
        if len(out):
            self._fill(row, row, out)
        return out

    def joined_bytes(self, rows: Array) -> Array:
        """The bytes of these records, one after another. Reads each chunk once, in any order of rows."""
        places = self._places
        if not places.dense[rows].all():  # as they were found once their live file was sealed
            raise TrimmedError(self._files.path)
        rows = rows[places.nbytes[rows] > 0]
        if not len(rows):
            return np.empty(0, np.uint8)
        self._check_size(rows[np.argmax(places.nbytes[rows])])
        ends = np.cumsum(places.nbytes[rows])
        out = np.empty(ends[-1], np.uint8)
        array, start, stop = places.array[rows], places.start[rows], places.stop[rows]
        whole = places.split[rows] == stop
        follows = (array[1:] == array[:-1]) & (start[1:] == stop[:-1]) & whole[1:] & whole[:-1]
        firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
        lasts = np.append(firsts[1:], len(rows)) - 1
        runs = np.stack(
            [rows[firsts], rows[lasts], ends[firsts] - places.nbytes[rows[firsts]], ends[lasts]], 1
        )
        for first, last, begin, end in runs[np.lexsort((start[firsts], array[firsts]))].tolist():
            self._fill(first, last, out[begin:end])
        return out

    def part(self, row: int, begin: int, end: int) -> Array:
        """A dense record's rows in its array from `begin` to `end`, counted from its first, as flat elements."""
        places = self._places
        if not places.dense[row]:
            raise TrimmedError(self._files.path)
        self._check_size(row)
        start, stop = int(places.start[row]), int(places.stop[row])
        out = np.empty((end - begin) * (int(places.nbytes[row]) // (stop - start)), np.uint8)
        self._fill(row, row, out, (start + begin, start + end))
        return out.view(numpy_dtype(places.dtypes[places.dtype[row]]))

    def _fill(self, first: int, last: int, out: Array, rows: tuple[int, int] | None = None) -> None:
        """Reads records that are neighbours in one array, or some `rows` of one. Only a lone one may be inline."""
        places = self._places
        path = places.arrays[places.array[first]]
        start, stop = rows or (int(places.start[first]), int(places.stop[last]))
        split = min(max(int(places.split[last]), start), stop)
        row_bytes = len(out) // (stop - start)
        if split < stop:
            key, wanted = places.keys[places.file[last]], (stop - split) * row_bytes
            inline = self._cached(key, self._read_inline, key)[int(places.position[last])].as_buffer()
            end = len(inline) - (int(places.stop[last]) - stop) * row_bytes
            if end < wanted:
                raise layout.damaged(self._files, key, "a value is shorter than its shape")
            out[-wanted:] = np.frombuffer(inline, np.uint8)[end - wanted : end]
        if split == start:
            return
        grid = self._grid(first)
        done, size = 0, grid.chunk_rows * row_bytes
        while done < (split - start) * row_bytes:
            chunk, offset = divmod(start * row_bytes + done, size)
            count = min(size - offset, (split - start) * row_bytes - done)
            data = self._cached((path, chunk), self._read_chunk, grid, chunk)
            out[done : done + count] = data[offset : offset + count]
            done += count

    def _check_size(self, row: int) -> None:
        """Holds a record's size against its array's, before that much is allocated."""
        if self._places.split[row] > self._places.start[row]:
            self._grid(row)

    def _grid(self, row: int) -> Grid:
        places = self._places
        path = places.arrays[places.array[row]]
        if path not in self._grids:
            with self._unless_trimmed(path):
                self._grids[path] = read_grid(self._files, path)
        if self._grids[path].row_bytes * int(places.stop[row] - places.start[row]) != places.nbytes[row]:
            raise layout.damaged(self._files, f"{path}/{layout.METADATA}", "its shape is not the index's")
        return self._grids[path]

    def _read_chunk(self, grid: Grid, chunk: int) -> Array:
        with self._unless_trimmed(grid.path):
            return grid.read(self._files, chunk)

    @contextlib.contextmanager
    def _unless_trimmed(self, path: str) -> Iterator[None]:
        """A file that is missing is no damage if its array has given way, or its run has been overwritten."""
        try:
            yield
        except StoreError:
            if Trimmed.read(self._files).holds(path):
                raise TrimmedError(self._files.path) from None
            if _is_of_another_run(self._files, path):
                raise layout.OverwrittenError(
                    f"The run at {self._files.path} was overwritten, moved or deleted after these records were "
                    "chosen. Call `run.refresh()`, and choose them again."
                ) from None
            raise

    def _read_inline(self, key: str) -> pa.ChunkedArray:
        with index.opened(self._files, key) as parquet:
            return parquet.read(["value"], use_threads=False)["value"]

    def _cached(self, key: Hashable, read: Callable[..., Any], *arguments: object) -> Any:
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        most = 32 + 2 * len(self._places.arrays)  # replicas and workers take turns
        while self._cache and (len(self._cache) >= most or self._cached_bytes > _CACHED_BYTES):
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        found = self._cache[key] = read(*arguments)
        self._cached_bytes += found.nbytes
        return found


def _is_of_another_run(files: Files, array: str) -> bool:
    if (root := layout.read_root(files)) is None:
        return True
    # The writers of format 1 don't tell their run, so the root of a resumed one lists them.
    if (found := owner(array)) is None or root["format"] == 1 or found[0] in root.get("commits", ()):
        return False
    return not layout.writes_to(found[0], layout.run_id(root))


@functools.lru_cache(4096)
def parse_shape(text: str) -> tuple[int, ...]:
    shape = tuple(json.loads(text))
    if not all(isinstance(extent, int) and extent >= 0 for extent in shape):
        raise ValueError(f"{text} is not a shape")
    return shape


def located(table: pa.Table, file: index.IndexFile) -> pa.Table:
    """Rows just as one whole file or row group gave them, with the columns that `ValueLocations` adds."""
    rows = len(table)
    if not file.live:
        table = table.append_column("split", table["stop"])
    keys = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [file.key])
    return table.append_column("file", keys).append_column(
        "position", pa.array(np.arange(rows, dtype=np.int32))
    )

"""Some records of a run, in a fixed order, whose values are read on demand and in bounded memory.

`catalog` finds the records, and the store's `ValueReader` decodes their values. This module copes with a run that
changes between the two, as live files are sealed and old values are deleted to keep within `max_size`.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from capture._analysis.read.catalog import Catalog, Query
from capture._analysis.read.columns import (
    INDEX_COLUMNS,
    KEY_COLUMNS,
    has_value,
    numbers,
    of_text,
    ordered,
    rows_by,
    to_frame,
    used,
)
from capture._analysis.read.filters import OneOf
from capture._core.errors import StoreError
from capture._core.record import Array, Record
from capture._core.statistics import elements
from capture._store import values
from capture._store.codec import Grid, numpy_dtype
from capture._store.files import Files
from capture._store.index import STATISTICS, with_used_text
from capture._store.size_limit import Trimmed, TrimmedError
from capture._store.values import ValueLocations, ValueReader

SELECTION_COLUMNS = (*INDEX_COLUMNS, "dims", *values.COLUMNS)
#: How many bytes of values a pass over many records holds at a time.
BATCH_BYTES = 32 << 20
#: How many elements of one large record it holds.
PIECE_ELEMENTS = 1 << 21

_UNIQUE = ("attempt", "worker", "replica", "seq")
_VARIED = ("name", "shape", "array")
_RECORDS_AT_ONCE = 4096

T = TypeVar("T")


def select(catalog: Catalog, query: Query, *extra: str) -> Selection:
    table = catalog.table(query, (*SELECTION_COLUMNS, *extra))
    return Selection(catalog.files, ordered(table, by_call=query.one_tap))


class Selection:
    """It can be pickled, and read from several threads.

    While a run is written, a value may give way to `max_size` at any moment, and reading it then raises `TrimmedError`.
    A caller that can do without it reads through `remaining` or `reader(or_none=True)`. To start over would not do:
    the oldest values are read first, and they are the next to go.
    """

    def __init__(self, files: Files, table: pa.Table) -> None:
        self.files, self.table = files, table
        self._grids: dict[str, Grid] = {}

    def __len__(self) -> int:
        return len(self.table)

    def __reduce__(self) -> tuple[object, ...]:
        return Selection, (self.files, self.table)

    def __deepcopy__(self, memo: object) -> Selection:
        return self

    @functools.cached_property
    def places(self) -> ValueLocations:
        return ValueLocations(self.files, self.table)

    def take(self, rows: Array) -> Selection:
        table = self.table.take(rows)
        # Or each tap of a large selection would pay for the names, shapes and arrays of all the others.
        large = [
            name for name in _VARIED if len(table) and len(table[name].chunk(0).dictionary) > len(table) + 16
        ]
        return Selection(self.files, with_used_text(table, large))

    def narrowed(self, rows: Array) -> tuple[Selection, Array]:
        """A selection to read these records through, and their positions in it.

        It spares working out where all the others lie. Values in live files are still read through this
        one, which remembers where they went once those are sealed.
        """
        part = self.take(rows)
        if (part.places.split < part.places.stop).any():
            return self, rows
        part._grids = self._grids
        return part, np.arange(len(rows))

    def kept_values(self) -> Array:
        """The positions of the records that have a value, and not only statistics."""
        return np.flatnonzero(has_value(self.table))

    def dimensions(self, rank: int) -> list[str | None]:
        """The names that the tap gave to the axes of its values of this rank."""
        for text in used(self.table, "dims"):
            if len(names := json.loads(text)) == rank:
                return [None if name is None else str(name) for name in names]
        return [None] * rank

    def records(self) -> Iterator[Record]:
        """Needs the columns of statistics if a record may have no value."""
        value_of = self.reader(or_none=True)
        for start in range(0, len(self), _RECORDS_AT_ONCE):
            part = self.table.slice(start, _RECORDS_AT_ONCE)
            keys = zip(*(_to_list(part, name) for name in KEY_COLUMNS), strict=True)
            stats, digests = None, part["fingerprint"].to_pylist()
            for offset, key in enumerate(keys):
                fields = dict(zip(KEY_COLUMNS, key, strict=True))
                value = value_of(start + offset)
                if digests[offset] is not None:
                    fields["fingerprint"] = digests[offset]
                elif value is None:
                    stats = stats or part.select(STATISTICS).to_pylist()
                    fields["stats"] = stats[offset]
                yield Record(value=value, **fields)

    def reader(self, *, or_none: bool = False) -> Callable[[int], Any]:
        """A function from a position to its value, which keeps a few chunks between calls.

        With `or_none`, a record that has no value, or none any more, gives `None`.
        """
        read = self._pass()

        def value_of(row: int) -> Any:
            try:
                value = read(lambda reader: reader.value(row))
            except TrimmedError:
                value = None
            if value is None and not or_none:
                raise TrimmedError(self.files.path)
            return value

        return value_of

    def have_values(self, rows: Array) -> Array:
        """Which of these records have a value at this moment."""
        places, trimmed = self.places, Trimmed.read(self.files)
        arrays, positions = np.unique(places.array[rows], return_inverse=True)
        gone = np.array([code >= 0 and trimmed.holds(places.arrays[code]) for code in arrays], bool)
        kept = np.array([kind != "stats" for kind in places.kinds], bool)
        return kept[places.kind[rows]] & ~gone[positions]  # type: ignore[no-any-return]

    def remaining(self, rows: Array, read: Callable[[Array], T]) -> Iterator[tuple[Array, T]]:
        """Gives these records to `read` in batches, less those whose values give way. Yields each with its result."""
        for batch in self.batches(rows):
            while len(batch):
                try:
                    result = read(batch)
                except TrimmedError:
                    if (left := self.have_values(batch)).all():
                        raise
                    batch = batch[left]
                else:
                    yield batch, result
                    break

    def chunk_order(self, rows: Array) -> Array:
        """The order of these rows in which each chunk is read once, however taps and shapes take turns."""
        return np.lexsort((self.places.start[rows], self.places.array[rows]))

    def joined(self, rows: Array) -> Array:
        """The elements of dense records of one dtype, flat and one after another."""
        return self.joiner()(rows)

    def joiner(self) -> Callable[[Array], Array]:
        """As `joined`, but it keeps a few chunks between calls."""
        read = self._pass()

        def join(rows: Array) -> Array:
            dtype = numpy_dtype(self.places.dtypes[self.places.dtype[rows[0]]])
            return read(lambda reader: reader.joined_bytes(rows)).view(dtype)

        return join

    def is_large(self, rows: Array) -> Array:
        """Which records should be read in `pieces`."""
        return self.places.dense[rows] & (self.places.nbytes[rows] > BATCH_BYTES)

    def pieces(self, row: int, size: int = PIECE_ELEMENTS) -> Iterator[Array]:
        """The elements of a dense record, flat and `size` at a time."""
        places, read = self.places, self._pass()
        if not places.dense[row]:  # as it was found once its live file was sealed
            raise TrimmedError(self.files.path)
        count = math.prod(places.shapes[places.shape[row]])
        width = count // max(1, int(places.stop[row] - places.start[row]))
        for first in range(0, count, size):
            begin, end = first // width, -(-min(first + size, count) // width)
            rows = read(functools.partial(ValueReader.part, row=row, begin=begin, end=end))
            yield rows[first - begin * width :][:size]

    def batches(self, rows: Array) -> list[Array]:
        """The rows in runs that hold about `BATCH_BYTES` of values."""
        batch = np.cumsum(self.places.nbytes[rows] + 256) // BATCH_BYTES
        return [rows[part] for part in rows_by(batch)]

    def stacks(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Positions and their `(records, ...)` elements, a bounded number at a time and in any order."""
        places = self.places
        dense = rows[places.dense[rows]]
        for batch in self.batches(dense[self.chunk_order(dense)]):
            data = self._pass()(functools.partial(ValueReader.joined_bytes, rows=batch))
            ends = np.cumsum(places.nbytes[batch])
            layout = places.shape[batch].astype(np.int64) * len(places.dtypes) + places.dtype[batch]
            for alike in rows_by(layout):
                first = batch[alike[0]]
                size, dtype = places.nbytes[first], numpy_dtype(places.dtypes[places.dtype[first]])
                if alike[-1] - alike[0] < len(alike):
                    own = data[ends[alike[0]] - size : ends[alike[-1]]]
                else:
                    own = np.lib.stride_tricks.sliding_window_view(data, size)[ends[alike] - size]
                yield batch[alike], own.view(dtype).reshape(len(alike), *places.shapes[places.shape[first]])
        value_of = self.reader()
        for row in rows[~places.dense[rows]].tolist():
            yield np.array([row]), elements(value_of(row))[None]

    def partial_stacks(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """As `stacks`, but a large record comes several times, each with a flat piece of its elements."""
        large = self.is_large(rows)
        yield from self.stacks(rows[~large])
        for row in rows[large].tolist():
            yield from ((np.array([row]), piece[None]) for piece in self.pieces(row))

    def _pass(self) -> Callable[[Callable[[ValueReader], T]], T]:
        """A way to use one `ValueReader`, which is made anew if a file that it reads has been sealed."""
        reader = ValueReader(self.places, self._grids)

        def read(action: Callable[[ValueReader], T]) -> T:
            nonlocal reader
            for _ in range(8):
                try:
                    return action(reader)
                except FileNotFoundError:
                    self._relocate()
                    reader = ValueReader(self.places, self._grids)
            return action(reader)

        return read

    def _relocate(self) -> None:
        """Looks the records up again, after a live file that held some of their values was sealed."""
        steps = OneOf(np.sort(pd.unique(numbers(self.table, "step"))))
        query = Query(used(self.table, "name"), {"step": steps})
        catalog = Catalog(self.files, every_attempt=True)
        fresh = catalog.table(query, (*_UNIQUE, "name", "time", *values.COLUMNS))
        # `time` tells these records from those of a run that has overwritten theirs.
        old, new = (
            pd.MultiIndex.from_frame(to_frame(table, (*_UNIQUE, "name", "time")))
            for table in (self.table, fresh)
        )
        rows = new.get_indexer(old)
        if (rows < 0).any():
            raise StoreError(
                f"Records of the run at {self.files.path} have gone since it was opened: it was overwritten, "
                "moved or deleted. Open it again."
            )
        self.places = ValueLocations(self.files, fresh.take(rows))


def _to_list(table: pa.Table, name: str) -> list[Any]:
    if name in ("name", "mode"):
        return list(of_text(table, name, str, object))
    column = table[name]
    return list(column.to_pylist() if column.null_count else column.to_numpy().tolist())

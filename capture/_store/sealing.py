"""Turns many small files of the index into few: seals what a dead writer left, and merges a live writer's files.

Sealing for a dead writer never rewrites a chunk of that writer's, but copies inline values to arrays of its own. It
needs no lock, and does no harm if the writer turns out to be alive: that writer's next index file replaces ours.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from capture._core.errors import CaptureWarning
from capture._store import index, layout
from capture._store.arrays import Arrays
from capture._store.codec import numpy_dtype
from capture._store.files import Files
from capture._store.location import open_files
from capture._store.manifest import Inventory
from capture._store.size_limit import Trimmed, TrimmedError
from capture._store.values import ValueLocations, ValueReader, located


def seal(path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> int:
    """Makes all of a crashed run readable with plain `zarr` and `pyarrow`, as closing it would have.

    `capture.open` needs no sealing. It is safe on a closed run, and on one that is still being written.

    Args:
        path: The run's folder or URL.
        storage_options: As for `capture.open`.

    Returns:
        The number of records that it moved from live files to the index.

    Example:
        >>> capture.seal("runs/crashed")
        6
        >>> capture.seal("runs/crashed")
        0
    """
    # The run may be a durable one, whose live files must not go before what replaces them is on the disk.
    inventory = Inventory(open_files(path, storage_options, durable=True), tolerant=True)
    records = seal_run(inventory)
    if inventory.missing:
        message = f"{inventory.describe_missing()} Restore them from a copy, and seal the run again."
        warnings.warn(message, CaptureWarning, stacklevel=2)
    return records


def seal_run(inventory: Inventory, *, before_attempt: int | None = None) -> int:
    current, replaced = inventory.list_files()
    unsealed = [*replaced, *(file for file in current if file.live)]
    writers = {file.writer for file in unsealed if before_attempt is None or file.attempt < before_attempt}
    return sum(seal_writer(inventory.files, writer) for writer in sorted(writers))


def seal_writer(files: Files, writer: str) -> int:
    """Seals one writer's live files, and returns how many records they held."""
    records = 0
    while True:
        # A listing may miss a file that is made while it runs, but not one older than an earlier listing.
        newest = max((file.last for file in index.list_files(files, writer)[0]), default=-1)
        current, replaced = index.list_files(files, writer)
        files.delete([file.key for file in replaced])
        listed = [file for file in current if file.last <= newest]
        # An index file stands for all the commits in its range, so it must span neither another nor a gap.
        runs: list[list[index.IndexFile]] = []
        for file in filter(lambda file: file.live, listed):
            if not runs or runs[-1][-1].last + 1 != file.first:
                runs.append([])
            runs[-1].append(file)
        try:
            for run in runs:
                records += _seal(files, writer, run)
                files.delete([file.key for file in run])
        except TrimmedError:
            continue  # the next try passes over those values
        except FileNotFoundError:
            if set(run) <= set(index.list_files(files, writer)[0]):
                raise  # else the writer has sealed them itself
        else:
            return records


def _seal(files: Files, writer: str, live: Sequence[index.IndexFile]) -> int:
    """Writes one index file for live files whose commits have no gap."""
    written: dict[str, int] = {}  # for each of the writer's arrays, the rows that are known to be in chunks
    for file in live:
        places = ValueLocations(files, _read(files, file)[0])
        for code, path in enumerate(places.arrays):
            rows = places.split[(places.array == code) & (places.split > places.start)]
            written[path] = max(written.get(path, 0), int(rows.max(initial=0)))

    # An array that has given way counts as written, so that its records keep their place in it.
    gone = set(filter(Trimmed.read(files).holds, written))
    written |= dict.fromkeys(gone, np.iinfo(np.int64).max)

    token = secrets.token_hex(3)
    arrays, encoder, records = Arrays(files, f"{writer}-sealed-{token}", None), index.Encoder(live=False), 0
    for file in live:
        table, footer = _read(files, file)
        encoder.append(_move_inline(files, table, written, arrays))
        arrays.write_whole()
        arrays.commit()
        records += len(table)
    arrays.write_everything(last=True)
    for path, rows in written.items():
        if rows and path not in gone:
            _declare(files, path, rows)
    key = index.sealed_key(writer, live[0].first, live[-1].last, token)
    files.write(key, encoder.finish(footer.batches, footer.next_steps))
    return records


def _read(files: Files, file: index.IndexFile) -> tuple[pa.Table, index.Footer]:
    with index.opened(files, file.key) as parquet:
        table = index.read_columns(parquet, range(parquet.num_row_groups), [*index.SCHEMA.names, "split"])
        return located(table, file), index.read_footer(parquet)


def _move_inline(files: Files, table: pa.Table, written: Mapping[str, int], arrays: Arrays) -> pa.Table:
    """The rows as an index file holds them. Records that are not whole in chunks are copied to `arrays`."""
    places = ValueLocations(files, table)
    reader = ValueReader(places)
    paths = table["array"].to_pylist()
    start, stop = places.start.copy(), places.stop.copy()
    in_chunks = np.array([*(written[path] for path in places.arrays), 0])[places.array]
    moving = np.flatnonzero(stop > in_chunks)
    names, dims = (table[column].take(moving).to_pylist() for column in ("name", "dims"))
    for row, name, axes in zip(moving.tolist(), names, dims, strict=True):
        data = reader.record_bytes(row)
        if places.dense[row]:
            dtype = places.dtypes[places.dtype[row]]
            value = data.view(numpy_dtype(dtype)).reshape(1, *places.shapes[places.shape[row]])
            array, start[row], rows = arrays.append(name, dtype, value, axes and tuple(json.loads(axes)))
        else:
            array, start[row], rows = arrays.append_packed(name, data.tobytes())
        paths[row], stop[row] = array.path, start[row] + rows
    columns = {name: table[name] for name in index.SCHEMA.names}
    columns |= {"array": pa.array(paths, pa.string()).dictionary_encode(), "start": start, "stop": stop}
    return pa.Table.from_pydict(columns, index.SCHEMA)


def _declare(files: Files, path: str, rows: int) -> None:
    """A writer updates an array's length only when it seals."""
    key = f"{path}/{layout.METADATA}"
    try:
        document = layout.read_json(files, key)
        short = document["shape"][0] < rows
    except (FileNotFoundError, KeyError, IndexError, TypeError):
        if Trimmed.read(files).holds(path):
            return
        raise layout.damaged(files, key, "it is missing, or has no shape") from None
    if short:
        document["shape"][0] = rows
        files.write(key, json.dumps(document).encode())


#: This many files that have been merged equally often become one. A row is so rewritten 5 times in a week.
MERGED_FILES = 4
#: No merge reads more than this, because records wait while it runs.
MERGED_BYTES = 32 << 20


class _Sealed(NamedTuple):
    first: int
    last: int
    nbytes: int
    merges: int


class Merger:
    """Merges a writer's index files as they pile up, since a reader must open each of them.

    A merged file is written first and its parts deleted then. In between, readers pass over the parts.
    """

    def __init__(self, files: Files, writer: str) -> None:
        self._files, self._writer = files, writer
        #: The latest files, which may yet be merged. There is no gap between their commits.
        self._latest: list[_Sealed] = []

    def add(self, first: int, last: int, nbytes: int) -> None:
        if self._latest and self._latest[-1].last + 1 != first:
            self._latest = []
        self._latest.append(_Sealed(first, last, nbytes, 0))

    def merge(self, *, last: bool) -> bool:
        """Merges what is due, or with `last` all that fits. Returns whether it tried to write."""
        tried = False
        while parts := self._due(last):
            # A write that failed may have landed. The files are then let be, so no two ranges ever overlap.
            earlier, self._latest, tried = self._latest[: -len(parts)], [], True
            with contextlib.suppress(OSError):
                self._latest = [*earlier, self._merged(parts)]
        return tried

    def _due(self, last: bool) -> list[_Sealed]:
        parts = self._latest if last else self._latest[-MERGED_FILES:]
        while sum(part.nbytes for part in parts) > MERGED_BYTES:
            parts = self._latest = parts[1:]
        return parts if len(parts) >= MERGED_FILES and (last or parts[0].merges == parts[-1].merges) else []

    def _merged(self, parts: Sequence[_Sealed]) -> _Sealed:
        keys = [index.sealed_key(self._writer, part.first, part.last) for part in parts]
        encoder = index.Encoder(live=False)
        for key in keys:
            with index.opened(self._files, key) as parquet:
                footer = index.read_footer(parquet)
                for group in range(parquet.num_row_groups):
                    encoder.append(index.read_columns(parquet, [group], index.SCHEMA.names))
        data = encoder.finish(footer.batches, footer.next_steps)
        self._files.write(index.sealed_key(self._writer, parts[0].first, parts[-1].last), data)
        self._files.delete(keys)
        return _Sealed(parts[0].first, parts[-1].last, len(data), parts[0].merges + 1)

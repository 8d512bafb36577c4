"""The Parquet files that list a run's records: their columns, names and footers, and the commits that they hold.

A writer's commit is first a live file, and later part of an index file. Both kinds are encoded and opened here.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capture._core.errors import StoreError
from capture._core.record import MODES, Array, NonFinite
from capture._core.statistics import STATS
from capture._store import layout
from capture._store.files import Files

TEXT = pa.dictionary(pa.int32(), pa.string())
STATISTICS: tuple[str, ...] = STATS.names or ()
NONFINITE = tuple(member.name.lower() for member in NonFinite)

SCHEMA = pa.schema(
    [
        ("name", TEXT),
        ("mode", TEXT),
        ("step", pa.int64()),
        ("epoch", pa.int32()),
        ("replica", pa.int32()),
        ("call", pa.int32()),
        ("backward", pa.int32()),
        ("worker", pa.int32()),
        ("attempt", pa.int32()),
        ("seq", pa.int64()),
        ("time", pa.float64()),
        ("train_step", pa.int64()),
        ("nonfinite", TEXT),
        ("kind", TEXT),
        ("dtype", TEXT),
        ("shape", TEXT),
        ("dims", TEXT),
        ("role", TEXT),
        ("array", TEXT),
        ("start", pa.int64()),
        ("stop", pa.int64()),
        ("commit", pa.int64()),
        *((name, pa.from_numpy_dtype(STATS[name])) for name in STATISTICS),
        ("histogram", pa.list_(pa.field("element", pa.int64()))),
        ("fingerprint", pa.uint64()),
    ]
)
#: In a live file, a record's rows from `split` to `stop` are in `value`, and not yet in a chunk.
LIVE_SCHEMA = SCHEMA.append(pa.field("split", pa.int64())).append(pa.field("value", pa.large_binary()))
# Parquet has one binary type, and the files hold no Arrow schema.
_LIVE_AS_READ = LIVE_SCHEMA.set(LIVE_SCHEMA.get_field_index("value"), pa.field("value", pa.binary()))

#: What the columns that format 1 lacks read as.
_ADDED = {"backward": 0, "role": None, "fingerprint": None}

GROUP_ROWS = 16_384
_SORTED_BYTES = 32 << 20  # of rows are sorted by tap at a time
_TEXT_COLUMNS = [field.name for field in SCHEMA if field.type == TEXT]
_REPEATING = ("epoch", "replica", "call", "backward", "worker", "attempt")
_QUICK = {"compression": "none", "use_dictionary": _TEXT_COLUMNS, "write_statistics": False}
_COMPACT = {
    "compression": "zstd",
    "use_dictionary": [*_TEXT_COLUMNS, *_REPEATING, "histogram.list.element"],
    "column_encoding": dict.fromkeys(
        ("step", "seq", "train_step", "start", "stop", "commit"), "DELTA_BINARY_PACKED"
    ),
    "write_statistics": ["name", "mode", "step", "epoch", "replica", "nonfinite"],
}
_KEY = re.compile(r"(?:live|index)/([^/]+)/(\d+)(?:-(\d+)(?:-[0-9a-f]+)?)?\.parquet", re.ASCII)


class IndexFile(NamedTuple):
    """A file that holds a writer's commits from `first` to `last`."""

    key: str
    writer: str
    attempt: int
    first: int
    last: int

    @property
    def live(self) -> bool:
        return self.key.startswith("live/")


class RowGroup(NamedTuple):
    """What a row group holds, so that a query can pass it by."""

    first_name: str
    last_name: str
    first_step: int
    last_step: int
    nonfinite: bool


@dataclass(frozen=True)
class Footer:
    taps: list[str]
    groups: list[RowGroup]
    #: These two cover all that the writer and its predecessors have committed, not only this file.
    batches: dict[str, int]
    next_steps: dict[str, int]
    records: int  # in this file


def live_key(writer: str, commit: int) -> str:
    return f"live/{writer}/{commit:08}.parquet"


def sealed_key(writer: str, first: int, last: int, token: str = "") -> str:
    return f"index/{writer}/{first:08}-{last:08}{token and '-'}{token}.parquet"


def list_files(files: Files, writer: str | None = None) -> tuple[list[IndexFile], list[IndexFile]]:
    """The files that hold each commit once, and the files that those have replaced."""
    below = f"/{writer}" if writer else ""
    # Sealing writes an index file and then deletes live ones, so this order misses no commit.
    keys = files.walk(f"live{below}") + files.walk(f"index{below}")
    found = [
        IndexFile(key, match[1], int(name["attempt"]), int(match[2]), int(match[3] or match[2]))
        for key in keys
        if (match := _KEY.fullmatch(key)) and (name := layout.WRITER.fullmatch(match[1]))
    ]
    found.sort(key=lambda file: (file.attempt, file.writer, file.first, -file.last, file.live, len(file.key)))
    current: list[IndexFile] = []
    replaced: list[IndexFile] = []
    for file in found:
        covered = current and current[-1].writer == file.writer and file.last <= current[-1].last
        (replaced if covered else current).append(file)
    return current, replaced


def latest_footer(files: Files, writer: str) -> Footer | None:
    """That of a writer's newest file, which says how far the writer got."""
    while current := list_files(files, writer)[0]:
        with contextlib.suppress(FileNotFoundError), opened(files, current[-1].key) as parquet:
            return read_footer(parquet)
    return None


@contextlib.contextmanager
def opened(files: Files, key: str, metadata: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    """A `ParquetFile`. Whatever is wrong with it becomes an error that names it."""
    try:
        with files.open(key) as source:
            known = metadata is not None
            metadata = pq.read_metadata(source) if metadata is None else metadata
            absent = _ADDED.keys() - metadata.schema.names
            parquet = pq.ParquetFile(
                source,
                metadata=metadata,
                read_dictionary=[name for name in _TEXT_COLUMNS if name not in absent],
                pre_buffer=False,
                page_checksum_verification=True,
            )
            schema = _LIVE_AS_READ if key.startswith("live/") else SCHEMA
            wanted = pa.schema([field for field in schema if field.name not in absent])
            if not known and not _has_columns(parquet.schema_arrow, wanted):
                raise ValueError("it does not have the columns of an index")
            yield parquet
    except (FileNotFoundError, StoreError):
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise layout.damaged(files, key, str(error).strip(" .\n")) from None


def read_columns(parquet: pq.ParquetFile, groups: Sequence[int], columns: Sequence[str]) -> pa.Table:
    """Some row groups of a file of either format."""
    absent = _ADDED.keys() - parquet.metadata.schema.names
    table = parquet.read_row_groups(
        groups, [name for name in columns if name not in absent], use_threads=False
    )
    for name in absent.intersection(columns):
        kind = SCHEMA.field(name).type
        column = pa.repeat(pa.scalar(_ADDED[name], pa.int32() if kind == TEXT else kind), len(table))
        if kind == TEXT:
            column = pa.DictionaryArray.from_arrays(column, pa.array([], pa.string()))
        table = table.append_column(name, column)
    return table


def _has_columns(found: pa.Schema, wanted: pa.Schema) -> bool:
    """Each once and with our type, so that no extension type's code is ever given a stranger's values."""
    names = set(wanted.names)
    return Counter(field for field in found if field.name in names) == Counter(wanted)


def check_modes(table: pa.Table) -> None:
    """A mode is trusted from here on: an export names a folder after it."""
    for mode in set(codes(table["mode"])[1]) - set(MODES):
        raise ValueError(f"{mode!r} is not a mode")


def read_footer(parquet: pq.ParquetFile) -> Footer:
    found = json.loads(parquet.metadata.metadata[b"capture"])
    groups = [RowGroup(*group) for group in found["groups"]]
    if len(groups) != parquet.metadata.num_row_groups:
        raise ValueError("its footer does not match its row groups")
    return Footer(found["taps"], groups, found["batches"], found["next_steps"], parquet.metadata.num_rows)


def codes(column: pa.Array | pa.ChunkedArray) -> tuple[Array, list[str]]:
    """A text column as positions in a list of its values. Null is -1."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    indices = column.indices.fill_null(-1) if column.null_count else column.indices
    return indices.to_numpy(), column.dictionary.to_pylist()


class Encoder:
    """Builds one file in memory. Rows wait uncompressed only until there are enough to sort."""

    def __init__(self, *, live: bool) -> None:
        self._live = live
        self._sink = pa.BufferOutputStream()
        self._parquet = pq.ParquetWriter(
            self._sink,
            LIVE_SCHEMA if live else SCHEMA,
            write_page_checksum=True,
            store_schema=False,
            **(_QUICK if live else _COMPACT),
        )
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = self._waiting_rows = 0
        self._taps: set[str] = set()
        self._groups: list[RowGroup] = []

    @property
    def nbytes(self) -> int:
        """The size of the file so far."""
        return int(self._sink.tell())

    def append(self, table: pa.Table) -> None:
        self._waiting.append(table)
        self._waiting_bytes += table.get_total_buffer_size()
        self._waiting_rows += len(table)
        self._taps.update(codes(table["name"])[1])
        # A row group for each tap is all that sorting can gain, so a run with few taps holds few rows.
        if self._waiting_bytes >= _SORTED_BYTES or self._waiting_rows >= GROUP_ROWS * len(self._taps):
            self._encode()

    def finish(self, batches: Mapping[str, int], next_steps: Mapping[str, int]) -> memoryview:
        self._encode()
        footer = {
            "taps": sorted(self._taps),
            "groups": self._groups,
            "batches": dict(batches),
            "next_steps": dict(next_steps),
        }
        self._parquet.add_key_value_metadata({"capture": json.dumps(footer)})
        self._parquet.close()
        return memoryview(self._sink.getvalue()).cast("B")

    def _encode(self) -> None:
        tables, self._waiting = self._waiting, []
        self._waiting_bytes = self._waiting_rows = 0
        if not sum(map(len, tables)):
            return
        table = pa.concat_tables(tables).combine_chunks()
        del tables
        positions, names = codes(table["name"])
        if self._live:  # a reader finds an inline value by its position, and these files are small
            self._write_group(table, min(names), max(names))
            return
        by_name = sorted(range(len(names)), key=names.__getitem__)
        order = np.argsort(np.argsort(by_name).astype(np.int32)[positions], kind="stable")
        for start in range(0, len(order), GROUP_ROWS):
            rows = order[start : start + GROUP_ROWS]
            group = with_used_text(table.take(rows), ("name", "shape", "array"))
            self._write_group(group, names[positions[rows[0]]], names[positions[rows[-1]]])

    def _write_group(self, table: pa.Table, first_name: str, last_name: str) -> None:
        steps = pc.min_max(table["step"]).as_py()
        positions, states = codes(table["nonfinite"])
        flagged = np.array([state in ("found", "skipped") for state in states])[positions].any()
        self._parquet.write_table(table, row_group_size=len(table))
        self._groups.append(RowGroup(first_name, last_name, steps["min"], steps["max"], bool(flagged)))


def with_used_text(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Cuts the dictionaries of text columns down to what the rows use. They may be those of every tap."""
    for name in columns:
        column = table[name].chunk(0)
        used = column.indices.dictionary_encode()
        smaller = pa.DictionaryArray.from_arrays(used.indices, column.dictionary.take(used.dictionary))
        table = table.set_column(table.schema.get_field_index(name), name, smaller)
    return table


#: For each writer, the first and last commit of each range, in order. A failed commit leaves a gap that is no loss.
Commits = Mapping[str, list[tuple[int, int]]]


def parse_commits(document: Any) -> Commits:
    """From JSON. Raises `ValueError`, `TypeError` or `AttributeError` if it is something else."""
    if not all(map(layout.WRITER.fullmatch, document)):
        raise ValueError("a writer has no such name")
    return all_commits({writer: [(int(a), int(b)) for a, b in ranges] for writer, ranges in document.items()})


def commits_in(files: Iterable[IndexFile]) -> Commits:
    return all_commits(*({file.writer: [(file.first, file.last)]} for file in files))


def all_commits(*sets: Commits) -> Commits:
    """The union of these sets, with ranges that touch joined."""
    joined: dict[str, list[tuple[int, int]]] = {}
    for writer, (first, last) in sorted((w, one) for each in sets for w in each for one in each[w]):
        ranges = joined.setdefault(writer, [])
        if ranges and first <= ranges[-1][1] + 1:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], last)
        else:
            ranges.append((first, last))
    return joined


def absent_commits(wanted: Commits, found: Commits) -> Commits:
    """Those that are wanted and not found."""
    absent: dict[str, list[tuple[int, int]]] = {}
    for writer, ranges in wanted.items():
        for first, last in ranges:
            for low, high in [*found.get(writer, ()), (last + 1, last + 1)]:
                if first < low and first <= last:
                    absent.setdefault(writer, []).append((first, min(last, low - 1)))
                first = max(first, high + 1)
    return absent

"""A snapshot of a run's index, and queries over it that read only the row groups they need.

Every reader starts here. A query gives Arrow tables of index rows, and `selection` reads the values that they point to.
"""

from __future__ import annotations

import bisect
import difflib
import functools
import sys
import warnings
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capture._analysis.read.columns import numbers, of_text
from capture._analysis.read.filters import Filter, Interval, parse_all
from capture._analysis.read.steps import (
    ATTEMPT_COLUMNS,
    COMPLETE_COLUMNS,
    STEP_COLUMNS,
    Attempts,
    StepSet,
    complete_steps,
)
from capture._core.errors import CaptureWarning, StoreError
from capture._core.record import Array
from capture._store import index, layout, values
from capture._store.files import Files
from capture._store.index import Footer, IndexFile, absent_commits, commits_in
from capture._store.manifest import Inventory
from capture._store.size_limit import Trimmed
from capture._store.workers import WorkerKey

_SCHEMA = pa.schema([*index.LIVE_SCHEMA, ("file", index.TEXT), ("position", pa.int32())])
_GROUPS_AT_ONCE = 16
_METADATA_KEPT = 256
_TRIES = 5


@dataclass(frozen=True)
class Query:
    """Which records to read. A field at its default lets all through."""

    names: Sequence[str] | None = None  # sorted
    filters: Mapping[str, Filter] = field(default_factory=dict)
    nonfinite: tuple[str, ...] | None = None
    #: For each writer, its last commit to leave out.
    after: Mapping[str, int] = field(default_factory=dict)
    every_attempt: bool = False
    steps: StepSet | None = None

    @property
    def one_tap(self) -> bool:
        return self.names is not None and len(self.names) == 1

    def takes_attempt(self, attempt: int) -> bool:
        return "attempt" not in self.filters or self.filters["attempt"].meets(attempt, attempt)

    def may_match(self, group: index.RowGroup) -> bool:
        """Whether a row group can hold a matching row, judged from its file's footer."""
        if self.names is not None:
            next_name = bisect.bisect_left(self.names, group.first_name)
            if next_name == len(self.names) or self.names[next_name] > group.last_name:
                return False
        if "step" in self.filters and not self.filters["step"].meets(group.first_step, group.last_step):
            return False
        return self.nonfinite is None or group.nonfinite


class Catalog:
    """Shows the commits that existed when it was made, though their files may be sealed since.

    With `every_attempt` it also shows the records that a later attempt replaced. With `only`, just that attempt's.
    """

    def __init__(
        self, files: Files, *, every_attempt: bool, only: int | None = None, earlier: Catalog | None = None
    ) -> None:
        self.files, self.every_attempt, self.only = files, every_attempt, only
        self.inventory: Inventory = Inventory(files, earlier.inventory if earlier else None)
        if earlier is not None and earlier.inventory.run_id != self.inventory.run_id:
            earlier = None  # the run was overwritten
        #: For each writer, its last commit.
        self.commits = self.inventory.last_commits
        self._current = self.inventory.index_files
        self._attempts = {file.attempt for file in self._current}
        self._warned: bool = bool(
            earlier and earlier._warned and earlier.inventory.missing == self.inventory.missing
        )
        keys = {file.key for file in self._current}
        known = earlier._footers if earlier else {}
        self._footers: dict[str, Footer] = {key: known[key] for key in keys & known.keys()}
        self._metadata: OrderedDict[str, pq.FileMetaData] = OrderedDict()

    def refreshed(self) -> Catalog:
        return Catalog(self.files, every_attempt=self.every_attempt, only=self.only, earlier=self)

    def shows(self, attempt: int, step: int) -> bool:
        """Whether that attempt's training step is among those of the run as it was opened."""
        if self.every_attempt:
            return self.only in (None, attempt)
        cut = self.attempts.cut(attempt)
        return cut is None or step < cut

    def require_same_run(self) -> None:
        root = layout.read_root(self.files)
        if root is None or layout.run_id(root) != self.inventory.run_id:
            raise layout.OverwrittenError(self._changed("was overwritten, moved or deleted"))

    def before_reading(self) -> None:
        """Refuses a run that has been replaced, and warns once of files that it lacks."""
        self.require_same_run()
        if self.inventory.missing and not self._warned:
            self._warned = True
            message = f"{self.inventory.describe_missing()} The rest is read. Restore them from a copy."
            warnings.warn(message, CaptureWarning, stacklevel=2)

    @functools.cached_property
    def taps(self) -> list[str]:
        shown = (footer for file, footer in self._all_footers() if self.only in (None, file.attempt))
        return sorted({name for footer in shown for name in footer.taps})

    @functools.cached_property
    def complete_steps(self) -> StepSet:
        tables = self.scan(Query(every_attempt=True), COMPLETE_COLUMNS)
        return complete_steps(tables, self.inventory.statuses)

    @functools.cached_property
    def attempts(self) -> Attempts:
        def scan(attempt: int) -> Iterator[pa.Table]:
            query = Query(filters={"attempt": Interval(attempt, attempt)}, every_attempt=True)
            return catalog.scan(query, ATTEMPT_COLUMNS)

        # With a cycle, a viewer's old snapshots would wait for the garbage collector.
        catalog: Catalog = weakref.proxy(self)
        return Attempts(self.inventory.statuses, self._attempts, scan)

    @functools.cached_property
    def gaps(self) -> list[range]:
        if self.inventory.attempts < 2 or self.inventory.missing:
            return []
        indexed: dict[WorkerKey, int] = {}
        for worker, footer in self._footers_by_worker():
            if "train" in footer.next_steps:
                indexed[worker] = max(footer.next_steps["train"], indexed.get(worker, 0))
        return self.attempts.gaps(indexed)

    @functools.cached_property
    def dropped(self) -> dict[str, int]:
        """What the workers counted as lost, and what a worker that has ended made and the index lacks all the same."""
        dropped = sum((Counter(status.dropped) for status in self.inventory.statuses), Counter[str]())
        stored = Counter[WorkerKey]()
        for worker, footer in self._footers_by_worker():
            stored[worker] += footer.records
        for status in () if self.inventory.missing else self.inventory.statuses:
            due = Counter(status.ledger.made if status.ledger else {}) - Counter(status.dropped)
            if stored[status.attempt, status.worker] < due.total():
                own = parse_all({"attempt": status.attempt, "worker": status.worker})
                dropped += due - self.count(Query(filters=own, every_attempt=True))
        return dict(dropped)

    @property
    def dropped_values(self) -> dict[str, int]:
        return dict(
            sum((Counter(status.dropped_values) for status in self.inventory.statuses), Counter[str]())
        )

    @property
    def state(self) -> str:
        """`"complete"`, or in a few words why not."""
        if self.inventory.missing:
            return "files are missing"
        if not self.inventory.closed:
            return "still open, or crashed"
        if any(status.state != "closed" for status in self.inventory.latest):
            return "ended early"
        if self.gaps:
            return f"steps {', '.join(f'{gap.start} to {gap.stop - 1}' for gap in self.gaps[:3])} are missing"
        if self.dropped:
            return "records were lost"
        return "values were lost" if self.dropped_values else "complete"

    def require(self, name: object) -> str:
        """The name, if the run has such a tap. Otherwise the error says why it may not."""
        if not isinstance(name, str):
            raise TypeError(f"A tap's name is a str, not {name!r}. `run.taps` lists them.")
        place = bisect.bisect_left(self.taps, name)
        if self.taps[place : place + 1] == [name]:
            return name
        self.require_same_run()
        if self.inventory.missing:
            hint = self.inventory.describe_missing()
        elif any(name in status.dropped for status in self.inventory.statuses):
            hint = "All its records were dropped: see `run.dropped`."
        elif suggestion := did_you_mean(name, self.taps):
            hint = suggestion
        elif self.taps:
            hint = f"It has {', '.join(map(repr, self.taps[:5]))}{' and more' * (len(self.taps) > 5)}."
        else:
            hint = "It has no records yet. If it is still being written, call `run.refresh()`."
        raise KeyError(f"The run at {self.files.path} has no tap named {name!r}. {hint}")

    def has_all_statistics(self, query: Query) -> bool:
        return not any(table["count"].null_count for table in self.scan(query, ["count"]))

    def count(self, query: Query) -> Counter[str]:
        """How many records of each tap match."""
        counts = Counter[str]()
        for table in self.scan(query, ["name"]):
            positions, names = index.codes(table["name"])
            counts += Counter(dict(zip(names, np.bincount(positions).tolist(), strict=False)))
        return counts

    def table(self, query: Query, columns: Iterable[str]) -> pa.Table:
        """The matching rows, in no order."""
        columns = list(dict.fromkeys(columns))
        tables = list(self.scan(query, columns)) or [_SCHEMA.empty_table().select(columns)]
        return pa.concat_tables(tables).combine_chunks()

    def scan(self, query: Query, columns: Iterable[str]) -> Iterator[pa.Table]:
        """The matching rows, in tables of bounded size and in no order."""
        columns = list(dict.fromkeys(columns))
        done = dict(query.after)
        self._refuse_unknown_replacements(query)
        self.before_reading()
        trimmed = Trimmed.read(self.files) if "kind" in columns else Trimmed({})
        for _ in range(_TRIES + len(self.commits)):  # each writer may seal while this runs
            try:
                wanted = [
                    file
                    for file in self._current
                    if file.last > done.get(file.writer, -1)
                    and query.takes_attempt(file.attempt)
                    and (
                        self.only in (None, file.attempt)
                        or (query.every_attempt and "attempt" in query.filters)
                    )
                ]
                self._fetch_footers(wanted)
                for file in wanted:
                    yield from self._read(file, replace(query, after=done), columns, trimmed)
                    done[file.writer] = file.last
                return
            except FileNotFoundError:
                self._relist()
        raise self._keeps_changing()

    def _read(
        self, file: IndexFile, query: Query, columns: list[str], trimmed: Trimmed
    ) -> Iterator[pa.Table]:
        """The matching rows of one file. It reads only the columns that are asked for, or that decide a match."""
        footer = self._footer(file)
        groups = [number for number, group in enumerate(footer.groups) if query.may_match(group)]
        if not groups or (query.one_tap and set(query.names or ()).isdisjoint(footer.taps)):
            return
        low, high = query.after.get(file.writer, -1), self.commits[file.writer]
        later = not (self.every_attempt or query.every_attempt) and self.attempts.has_later(file.attempt)
        needed = {*columns, *query.filters, "stop" if "file" in columns else "step"}
        needed.update(["name"] * (query.names is not None), ["nonfinite"] * (query.nonfinite is not None))
        needed.update(ATTEMPT_COLUMNS if later else (), ["commit"] * (file.first <= low or file.last > high))
        trims = bool(trimmed.ends.get(file.writer))
        needed.update(["array"] * trims, STEP_COLUMNS if query.steps else ())
        stored = [name for name in (index.LIVE_SCHEMA if file.live else index.SCHEMA).names if name in needed]
        # The file stays open while the caller works, so it can't vanish half read.
        with index.opened(self.files, file.key, self._metadata.get(file.key)) as parquet:
            for start in range(0, len(groups), _GROUPS_AT_ONCE):
                table = index.read_columns(parquet, groups[start : start + _GROUPS_AT_ONCE], stored)
                table = table.combine_chunks()
                if "mode" in stored:
                    index.check_modes(table)
                if "file" in columns:
                    table = values.located(table, file)
                keep = _matches(table, query)
                if "commit" in stored:
                    keep &= (low < numbers(table, "commit")) & (numbers(table, "commit") <= high)
                if later:
                    keep &= ~self.attempts.replaced(file.attempt, table)
                if keep.any():
                    table = (without_trimmed(table, trimmed) if trims else table).select(columns)
                    yield table if keep.all() else table.filter(keep)

    def _refuse_unknown_replacements(self, query: Query) -> None:
        """If files of a later attempt are missing, records that it replaced would pass for the run's own."""
        if self.every_attempt or query.every_attempt or not self.inventory.missing:
            return
        latest = max(self.inventory.attempts_with_missing_records(), default=0)
        if any(attempt < latest and query.takes_attempt(attempt) for attempt in self._attempts):
            raise StoreError(
                f"{self.inventory.describe_missing()} Without them it is not known which earlier records "
                f"attempt {latest} replaced. Restore them from a copy, or read what is left of every attempt "
                'with `capture.open(path, attempt="all")`.'
            )

    def _all_footers(self) -> list[tuple[IndexFile, Footer]]:
        for _ in range(_TRIES + len(self.commits)):
            try:
                self._fetch_footers(current := self._current)
            except FileNotFoundError:
                self._relist()
            else:
                return [(file, self._footers[file.key]) for file in current]
        raise self._keeps_changing()

    def _footers_by_worker(self) -> list[tuple[WorkerKey, Footer]]:
        pairs = ((layout.worker_of(file.writer), footer) for file, footer in self._all_footers())
        return [(worker, footer) for worker, footer in pairs if worker is not None]

    def _footer(self, file: IndexFile) -> Footer:
        if file.key not in self._footers:
            with index.opened(self.files, file.key) as parquet:
                footer = index.read_footer(parquet)
                # A thousand files would otherwise hold a thousand copies of every name.
                footer = replace(footer, taps=list(map(sys.intern, footer.taps)))
            self._footers[file.key], self._metadata[file.key] = footer, parquet.metadata
            if len(self._metadata) > _METADATA_KEPT:
                self._metadata.popitem(last=False)
        return self._footers[file.key]

    def _fetch_footers(self, wanted: Sequence[IndexFile]) -> None:
        missing = [file for file in wanted if file.key not in self._footers]
        if self.files.remote and len(missing) > 4:
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(self._footer, missing))
        for file in missing:
            self._footer(file)

    def _relist(self) -> None:
        """After a file has gone. Sealing puts its rows in another; anything else is an error."""
        self.require_same_run()
        found = self.inventory.list_again()
        for writer in absent_commits(commits_in(self._current), commits_in(found)):
            raise StoreError(self._changed(f"lost files in index/{writer}/ or live/{writer}/"))
        self._current = found

    def _changed(self, how: str) -> str:
        return (
            f"The run at {self.files.path} {how} after it was opened. Call `run.refresh()`, or open it again."
        )

    def _keeps_changing(self) -> StoreError:
        return StoreError(
            f"The run at {self.files.path} lists index files that can't be opened. "
            "Look for broken links under its index/ and live/ folders."
        )


def without_trimmed(table: pa.Table, trimmed: Trimmed) -> pa.Table:
    """The rows whose values have given way, as if only their statistics had been kept."""
    positions, arrays = index.codes(table["array"])
    gone = np.array([*map(trimmed.holds, arrays), False])[positions]
    if not gone.any():
        return table
    kind, kinds = index.codes(table["kind"])
    kinds = list(dict.fromkeys([*kinds, "stats"]))
    columns = {
        "kind": pa.DictionaryArray.from_arrays(np.where(gone, np.int32(kinds.index("stats")), kind), kinds),
        "array": pa.DictionaryArray.from_arrays(pa.array(positions, mask=gone | (positions < 0)), arrays),
    }
    for name in {"start", "split", "stop"}.intersection(table.column_names):
        columns[name] = pa.array(np.where(gone, 0, numbers(table, name)))
    for name, column in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def did_you_mean(name: str, taps: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(name, taps) or [tap for tap in taps if name in tap][:3]
    return f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def _matches(table: pa.Table, query: Query) -> Array:
    keep = np.ones(len(table), bool)
    if query.names is not None:
        keep &= of_text(table, "name", set(query.names).__contains__)
    if query.nonfinite is not None:
        keep &= of_text(table, "nonfinite", query.nonfinite.__contains__)
    if query.steps is not None:
        keep &= query.steps.holds(table)
    for column, wanted in query.filters.items():
        if column == "mode":
            positions, modes = index.codes(table["mode"])
            keep &= wanted.holds(np.array(modes, str))[positions]
        else:
            keep &= wanted.holds(numbers(table, column))
    return keep

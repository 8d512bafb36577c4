"""The trends of all taps of a run, from one pass over its index.

Checks and the page both work from a `History`. It takes in only the new records at each update, so it can follow a run
that is being written.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from capture._analysis.read.columns import (
    PASSES,
    has_value,
    label,
    mode_numbers,
    numbers,
    of_text,
    rows_by,
    to_frame,
    used,
)
from capture._analysis.read.filters import parse
from capture._analysis.read.roles import ROLE_COLUMNS, TapInfo, describe, first_rows
from capture._analysis.read.run import Run
from capture._analysis.read.selection import SELECTION_COLUMNS, Selection
from capture._analysis.read.summaries import first_nonfinite, with_statistics
from capture._analysis.read.sweep import ProgressBar, progress
from capture._analysis.read.trend import EMPTY, Trend, of_records
from capture._core.errors import CaptureWarning, StoreError
from capture._core.record import ABSENT, MODES, Record
from capture._store.index import STATISTICS, codes

POINTS = 512
#: A first and a last step.
Span = tuple[int, int]

_KEYS = ("name", "mode", "step", "train_step", "seq", "replica", "backward")
_COLUMNS = (*_KEYS, "nonfinite", "kind", *STATISTICS)
_WITH_VALUES = (*SELECTION_COLUMNS, *STATISTICS)
_ROWS_AT_ONCE = 500_000
_TRAIN, _EVAL = MODES.index("train"), MODES.index("eval")


class History:
    """Empty until `update` is called. Each backward pass of a tap is a series of its own, known by its label.

    Args:
        names, where: the taps and the filters of the records to take; all by default.
        lanes: keeps this many replicas apart in `lanes`. The last lane also takes all further ones.
        passes: keeps this many backward passes apart, in the same way.
        extremes: gives each trend its `extremes`, which plots need and checks don't.
        tolerant: notes a tap with damaged values in `unreadable`, where otherwise that is an error.
    """

    def __init__(
        self,
        run: Run,
        names: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        *,
        lanes: int = 1,
        passes: int = PASSES,
        extremes: bool = False,
        tolerant: bool = False,
    ) -> None:
        self.run, self.where = run, dict(where or {})
        self._query, self._lanes, self._tolerant = run._query(names, self.where), lanes, tolerant
        self._passes, self._extremes = passes, extremes
        self._first_rows: dict[str, dict[str, Any]] = {}
        #: For each label, the tap's name and the pass.
        self.sources: dict[str, tuple[str, int]] = {}
        #: By label and mode.
        self.trends: dict[tuple[str, str], Trend] = {}
        self.lanes: dict[tuple[str, str], dict[int, Trend]] = {}
        #: By label, in the order of computation.
        self.taps: dict[str, TapInfo] = {}
        self.unreadable: dict[str, str] = {}
        self.records = self.replicas = 0
        #: The latest few training steps that have fingerprints. Those records are in no trend.
        self.fingerprinted_steps: list[int] = []
        #: The names of the taps that have any.
        self.fingerprinted: frozenset[str] = frozenset()

    def update(self, *, quiet: bool = False) -> bool:
        """Takes in the run's new records, or on an error none of them, and tells whether there were any."""
        lanes = {key: dict(trends) for key, trends in self.lanes.items()}
        records, commits = 0, self.run._catalog.commits
        new_taps: dict[str, int] = {}
        with progress("Reading", "records", quiet=quiet) as bar:
            for table in _gathered(self._tables(bar)):
                records += len(table)
                self.replicas = max(self.replicas, int(numbers(table, "replica").max()) + 1)
                self._note_fingerprints(table)
                for name, backward, mode, lane, new in _trends_of(
                    table, self._passes, self._lanes, extremes=self._extremes
                ):
                    self.sources[label(name, backward)] = name, backward
                    trends = lanes.setdefault((label(name, backward), mode), {})
                    trends[lane] = trends.get(lane, EMPTY).plus(new, POINTS)
                    if name not in self._first_rows:
                        new_taps[name] = int(new["last_step"][-1])
        self._read_first_rows(new_taps)
        self._query = replace(self._query, after=commits)
        if not records:
            return False
        self.records, self.lanes = self.records + records, lanes
        self.trends = {key: _joined(trends.values()) for key, trends in lanes.items()}
        first = sorted(self.trends, key=lambda key: (MODES.index(key[1]), self.trends[key]["seq"][0]))
        described = describe(self._first_rows, set(self.run.taps))
        self.taps = {series: described[self.sources[series][0]] for series, _ in first}
        return True

    def continued(self, run: Run) -> History:
        """A copy to `update` from `run`, a later state of the same run, while this one is still being read."""
        twin = copy.copy(self)
        twin.run, twin._first_rows = run, dict(self._first_rows)
        twin.sources, twin.unreadable = dict(self.sources), dict(self.unreadable)
        return twin

    def only_fingerprinted(self) -> list[str]:
        """The taps that have records but no trend."""
        return sorted(self.fingerprinted - {name for name, _ in self.sources.values()})

    def passes_of(self, backward: int) -> int | slice:
        """The filter for the records of a series with this pass."""
        return backward if backward < self._passes - 1 else slice(backward, None)

    def stats(self, names: Sequence[str], mode: str, steps: Sequence[int]) -> pd.DataFrame:
        where: dict[str, Any] = self.where | {"mode": mode, "step": steps}
        return self.run.stats(names, **where)

    def fingerprints(self, names: Sequence[str] | None, steps: Sequence[int] | None) -> pd.DataFrame:
        """The index rows of the weights that training left a fingerprint of, in the order of computation."""
        columns = ("name", "role", "step", "call", "replica", "seq", "fingerprint")
        query = self.run._query(names, self.where | {"mode": "train", "step": steps})
        frame = to_frame(self.run._catalog.table(query, columns), columns)
        return frame[(frame["role"] == "weight") & frame["fingerprint"].notna()].sort_values(["step", "seq"])

    def exact(self, mode: str, spans: Mapping[str, Span]) -> dict[str, Trend]:
        """For each of these labels, the trend of a span of its steps, with none merged."""
        found = dict.fromkeys(spans, EMPTY)
        for backward in {self.sources[series][1] for series in spans}:
            own = {
                self.sources[one][0]: [span]
                for one, span in spans.items()
                if self.sources[one][1] == backward
            }
            table = with_statistics(self._select({"mode": mode, "backward": self.passes_of(backward)}, own))
            for name, *_, new in _trends_of(table, 1, 1) if len(table) else ():
                found[label(name, backward)] = EMPTY.plus(new, len(table))
        return found

    def records_in(self, mode: str, spans: Mapping[str, Sequence[Span]]) -> Iterator[Record]:
        """The records of each of these taps in its own spans of steps, tap by tap and then in order of step."""
        selection = self._select({"mode": mode}, spans)
        order = np.lexsort((numbers(selection.table, "step"), codes(selection.table["name"])[0]))
        return selection.take(order).records()

    def first_nonfinite(self, names: Iterable[str]) -> Record | None:
        catalog, filters = self.run._catalog, self._query.filters
        return first_nonfinite(catalog, skipped=False, filters=filters, names=sorted(set(names)))

    def _select(self, where: Mapping[str, Any], spans: Mapping[str, Sequence[Span]]) -> Selection:
        """One pass over the index serves all these taps. A pass for each would take far longer."""
        every = [span for own in spans.values() for span in own]
        steps: object = (
            slice(min(first for first, _ in every), max(last for _, last in every)) if every else []
        )
        query, columns = self.run._query(spans, {**self.where, **where, "step": steps}), _WITH_VALUES
        most, tables = max(map(len, spans.values()), default=0), []
        for table in self.run._catalog.scan(query, columns):
            positions, names = codes(table["name"])
            bounds = np.full((most, 2, len(names)), -1, np.int64)
            for code, name in enumerate(names):
                if own := spans.get(name):
                    bounds[: len(own), :, code] = own
            step, keep = numbers(table, "step"), np.zeros(len(table), bool)
            for first, last in bounds:
                keep |= (first[positions] <= step) & (step <= last[positions])
            tables.append(table.filter(keep))
        table = (
            pa.concat_tables(tables).combine_chunks() if tables else self.run._catalog.table(query, columns)
        )
        return Selection(self.run._catalog.files, table)

    def _note_fingerprints(self, table: pa.Table) -> None:
        if table["zeros"].null_count:
            digests = table.filter(table["zeros"].is_null())
            self.fingerprinted |= set(used(digests, "name"))
            steps = numbers(digests, "step")[mode_numbers(digests) == _TRAIN]
            self.fingerprinted_steps = np.unique([*self.fingerprinted_steps, *np.unique(steps)])[-3:].tolist()

    def _read_first_rows(self, steps: Mapping[str, int]) -> None:
        """One step of each tap tells what it holds, which spares the main pass those columns."""
        # A trend's steps are floats, so a huge one is rounded and matches no record.
        for narrowed in ({"step": parse("step", steps.values())}, {}):
            if names := sorted(steps.keys() - self._first_rows.keys()):
                query = replace(self._query, names=names, filters={**self._query.filters, **narrowed})
                self._first_rows |= first_rows(self.run._catalog.scan(query, ROLE_COLUMNS))

    def _tables(self, bar: ProgressBar) -> Iterator[pa.Table]:
        catalog = self.run._catalog
        # The index has no statistics of large stored values. Only then is it worth reading where values lie.
        known = catalog.has_all_statistics(self._query)
        for table in catalog.scan(self._query, _COLUMNS if known else _WITH_VALUES):
            for part in [table] if known else self._completed(Selection(catalog.files, table)):
                bar.update(len(part))
                yield part.select(_COLUMNS)

    def _completed(self, selection: Selection) -> Iterator[pa.Table]:
        try:
            yield with_statistics(selection)
        except StoreError as error:
            positions, names = codes(selection.table["name"])
            if not self._tolerant:
                raise
            if len(present := np.unique(positions)) == 1:
                self.unreadable[names[present[0]]] = str(error)
                return
            for code in present:
                yield from self._completed(selection.take(np.flatnonzero(positions == code)))


def _gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Small tables as a few large ones: each costs a little for every tap in it."""
    held, rows = [], 0
    for table in tables:
        held.append(table)
        rows += len(table)
        if rows >= _ROWS_AT_ONCE:
            yield pa.concat_tables(held).combine_chunks()
            held, rows = [], 0
    if rows:
        yield pa.concat_tables(held).combine_chunks()


def _trends_of(
    table: pa.Table, passes: int, lanes: int, *, extremes: bool = False
) -> Iterator[tuple[str, int, str, int, Trend]]:
    """The table's records by name, backward pass, mode and lane. Fingerprints have no statistics, and are left out."""
    if table["zeros"].null_count:
        table = table.filter(table["zeros"].is_valid())
    positions, names = codes(table["name"])
    mode, step, train_step = mode_numbers(table), numbers(table, "step"), numbers(table, "train_step")
    lane = np.minimum(numbers(table, "replica"), lanes - 1)
    backward = np.clip(numbers(table, "backward"), 0, passes - 1)
    placed = (mode == _EVAL) & (train_step != ABSENT)
    columns = {name: table[name].to_numpy() for name in ("seq", "replica", *STATISTICS)} | {
        "step": step,
        "at": np.where(placed, train_step, step),
        "placed": placed,
        "faulty": of_text(table, "nonfinite", "found".__eq__),
        "kept": has_value(table),
    }
    series = ((positions.astype(np.int64) * passes + backward) * len(MODES) + mode) * lanes + lane
    for rows in rows_by(series):
        first = rows[0]
        part = slice(first, rows[-1] + 1) if rows[-1] - first + 1 == len(rows) else rows
        new = of_records({name: column[part] for name, column in columns.items()}, extremes=extremes)
        yield names[positions[first]], int(backward[first]), MODES[mode[first]], int(lane[first]), new


def _joined(trends: Iterable[Trend]) -> Trend:
    return functools.reduce(lambda whole, other: whole.plus(other, POINTS), trends)


def totals(run: Run, names: Sequence[str], where: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """One row for each tap and mode, of all elements of its records together."""
    history = History(run, names, where, passes=1)
    history.update()
    if left_out := sorted(history.fingerprinted):
        more = f" and {len(left_out) - 5} more" * (len(left_out) > 5)
        message = (
            f"Fingerprints have no statistics, so those of {', '.join(map(repr, left_out[:5]))}{more} are "
            "left out. `capture show` prints them."
        )
        warnings.warn(message, CaptureWarning, stacklevel=2)
    for name, mode in sorted(history.trends, key=lambda key: (key[0], MODES.index(key[1]))):
        total = history.trends[name, mode].total()
        yield {
            "name": name,
            "mode": mode,
            **{key: int(total[key][0]) for key in ("records", "count")},
            **{key: float(total[key][0]) for key in ("min", "max", "mean", "std")},
            **{key: int(total[key][0]) for key in ("zeros", "nans", "infs")},
        }

"""Appends TensorBoard's events for a run that is being written."""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from capture._analysis import _selection
from capture._analysis._catalog import Query
from capture._analysis._columns import mode_numbers
from capture._analysis._export import events
from capture._analysis._filters import parse_all
from capture._analysis._run import Run
from capture._analysis._run import open as open_run
from capture._core.record import MODES, Array
from capture._store.index import STATISTICS

_COLUMNS = (*_selection.COLUMNS, *STATISTICS, "histogram")
_MOST_HELD = 500_000  # records, as when validation goes on for hours
_EVAL = MODES.index("eval")


class LiveEvents:
    """An event merges all replicas, so a step is written once a look at the run has brought no more of it."""

    def __init__(
        self, path: str, attempt: int, folder: str, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._path, self._storage_options, self._folder = path, storage_options, Path(folder)
        self._query = Query(filters=parse_all({"attempt": attempt}))
        # TensorBoard reads a folder's files in the order of their names.
        self._name = f"events.out.tfevents.{time.time():.0f}.capture.{attempt}.{secrets.token_hex(3)}"
        self._held: list[pa.Table] = []
        #: What has been written of the latest validation pass, which may only have paused.
        self._pass: list[pa.Table] = []

    @functools.cached_property
    def _run(self) -> Run:
        """Not opened before it is needed, so that a run which only Ray's writers can reach doesn't end the job."""
        return open_run(self._path, attempt="all", storage_options=self._storage_options)

    def write(self, *, last: bool = False) -> None:
        """Takes in the new records, and writes those of the steps that have settled, or with `last` all."""
        self._run._refresh_same_run()
        catalog = self._run._catalog
        new = catalog.table(self._query, _COLUMNS)
        self._query = replace(self._query, after=catalog.commits)
        table, self._held = pa.concat_tables([*self._held, new]).combine_chunks(), []
        if not last and len(table) <= _MOST_HELD:
            points = _points(table)
            growing = np.isin(points, points[len(table) - len(new) :])
            self._held, table = [table.filter(growing)], table.filter(~growing)
        table = self._with_earlier_batches(table)
        found = list(events.summaries(_selection.Selection(catalog.files, table)))
        with contextlib.ExitStack() as stack:
            files: dict[str, IO[bytes]] = {}
            for summary in found:
                if summary.mode not in files:
                    (self._folder / summary.mode).mkdir(parents=True, exist_ok=True)
                    files[summary.mode] = stack.enter_context(
                        (self._folder / summary.mode / self._name).open("ab")
                    )
                events.append(files[summary.mode], summary)

    def _with_earlier_batches(self, table: pa.Table) -> pa.Table:
        """A pass that went on is written again whole, since TensorBoard shows a step's last event."""
        if not (mode_numbers(table) == _EVAL).any():
            return table
        earlier = [part.filter(np.isin(_points(part), _points(table))) for part in self._pass]
        table = pa.concat_tables([*earlier, table]).combine_chunks()
        points = _points(table)
        latest = table.filter(points == points[mode_numbers(table) == _EVAL].max())
        self._pass = [latest] if len(latest) <= _MOST_HELD else []
        return table


def _points(table: pa.Table) -> Array:
    """A number for each record, the same for those of one mode that are drawn at one step."""
    points: Array = events.drawn_steps(table) * len(MODES) + mode_numbers(table)
    return points

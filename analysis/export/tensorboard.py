"""TensorBoard's event files, for `capture.export` and, while a run is written, for `session(tensorboard=...)`.

Each mode has a folder. Replicas and calls are merged, and backward passes are kept apart.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import crc32c
import numpy as np
import pyarrow as pa

from capture._analysis.export.output import replacing
from capture._analysis.read.catalog import Query
from capture._analysis.read.columns import label, mode_numbers, numbers, of_text
from capture._analysis.read.filters import parse_all
from capture._analysis.read.run import Run
from capture._analysis.read.run import open as open_run
from capture._analysis.read.selection import SELECTION_COLUMNS, Selection
from capture._analysis.read.summaries import histograms_of, with_statistics
from capture._analysis.read.sweep import selections
from capture._core.record import ABSENT, MODES, Array
from capture._core.statistics import BINS, bin_edges, pool_statistics
from capture._store.index import STATISTICS, codes

if TYPE_CHECKING:
    from tensorboardX.proto.event_pb2 import Event

#: TensorBoard looks for "tfevents". One fixed name makes a second export replace the first.
_FILE = "events.out.tfevents.0.capture"
_STEPS_AT_ONCE = 4096
_UPPER_EDGES = bin_edges()[1]


class Summary(NamedTuple):
    """One tap at one step."""

    mode: str
    step: int
    time: float
    values: list[dict[str, Any]]


def write_events(run: Run, names: Sequence[str], where: Mapping[str, Any], folder: Path) -> None:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. TensorBoard's events go in a folder: give one.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        for selection in selections(run, names, where, *STATISTICS, "histogram"):
            for summary in summaries(selection):
                if summary.mode not in files:
                    path = stack.enter_context(replacing(folder / summary.mode / _FILE))
                    files[summary.mode] = stack.enter_context(path.open("wb"))
                append(files[summary.mode], summary)


def append(file: IO[bytes], summary: Summary) -> None:
    # Only the message classes, which unlike those of `tensorboard` come with no way to import TensorFlow.
    from tensorboardX.proto.event_pb2 import Event

    if not file.tell():
        _write_record(file, Event(wall_time=summary.time, file_version="brain.Event:2"))
    _write_record(file, Event(wall_time=summary.time, step=summary.step, summary={"value": summary.values}))


def drawn_steps(table: pa.Table) -> Array:
    """Validation is drawn at the training step that it followed, as the report draws it."""
    after = numbers(table, "train_step")
    return np.where(
        (mode_numbers(table) == MODES.index("eval")) & (after != ABSENT), after, numbers(table, "step")
    )


def summaries(selection: Selection) -> Iterator[Summary]:
    """For each tap, backward pass and mode, its steps in order. Strings and fingerprints have nothing to draw."""
    table = selection.table
    drawn = np.flatnonzero(
        of_text(table, "dtype", "string".__ne__) & table["fingerprint"].is_null().to_numpy()
    )
    if not len(drawn):
        return
    tap, names = codes(table["name"])
    keys = np.stack([drawn_steps(table), mode_numbers(table), numbers(table, "backward"), tap])
    order = drawn[np.lexsort(keys[:, drawn])]
    selection, keys = selection.take(order), keys[:, order]
    table = with_statistics(selection)
    begins = np.diff(keys, prepend=keys[:, :1] - 1).any(axis=0)
    starts, group = np.flatnonzero(begins), np.cumsum(begins) - 1
    merged = pool_statistics({name: table[name].to_numpy() for name in STATISTICS}, starts)
    merged |= dict(zip(("step", "mode", "backward", "tap"), keys[:, starts], strict=True))
    merged["time"] = np.maximum.reduceat(table["time"].to_numpy(), starts)
    scalar = np.bincount(keys[3], numbers(table, "count") != 1, len(names)) == 0
    for start in range(0, len(starts), _STEPS_AT_ONCE):
        part = {name: column[start : start + _STEPS_AT_ONCE].tolist() for name, column in merged.items()}
        counts = np.zeros((len(part["step"]), BINS), np.int64)
        rows = np.flatnonzero(~scalar[keys[3]] & (group >= start) & (group < start + len(counts)))
        found, known = histograms_of(selection.take(rows))
        np.add.at(counts, group[rows] - start, found)
        counts[group[rows[~known]] - start] = 0  # that of some replicas would pass for the whole step's
        for cells, bins in zip(zip(*part.values(), strict=True), counts, strict=True):
            row = dict(zip(part, cells, strict=True))
            name = label(names[row["tap"]], row["backward"])
            measures = {f"{name}/{key}": row[key] for key in STATISTICS if key != "count"}
            values = [
                {"tag": tag, "simple_value": number}
                for tag, number in ({name: row["mean"]} if scalar[row["tap"]] else measures).items()
            ]
            if bins.any():
                values.append({"tag": name, "histo": _histogram(row, bins)})
            yield Summary(MODES[row["mode"]], row["step"], row["time"], values)


def _histogram(stats: Mapping[Any, Any], counts: Array) -> dict[str, Any]:
    first, last = np.flatnonzero(counts)[[0, -1]]
    limits = np.clip(_UPPER_EDGES[first : last + 1], stats["min"], stats["max"])
    return {
        "min": stats["min"],
        "max": stats["max"],
        "num": counts.sum(),
        "sum": stats["mean"] * counts.sum(),
        "sum_squares": stats["l2"] * stats["l2"],
        "bucket_limit": limits.tolist(),
        "bucket": counts[first : last + 1].tolist(),
    }


def _write_record(file: IO[bytes], event: Event) -> None:
    """TFRecord's framing: a length and then the data, each followed by its masked CRC32C."""
    data = event.SerializeToString()
    for part in (struct.pack("<Q", len(data)), data):
        crc = crc32c.crc32c(part)
        file.write(part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF))


_COLUMNS = (*SELECTION_COLUMNS, *STATISTICS, "histogram")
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
        found = list(summaries(Selection(catalog.files, table)))
        with contextlib.ExitStack() as stack:
            files: dict[str, IO[bytes]] = {}
            for summary in found:
                if summary.mode not in files:
                    (self._folder / summary.mode).mkdir(parents=True, exist_ok=True)
                    files[summary.mode] = stack.enter_context(
                        (self._folder / summary.mode / self._name).open("ab")
                    )
                append(files[summary.mode], summary)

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
    points: Array = drawn_steps(table) * len(MODES) + mode_numbers(table)
    return points

"""TensorBoard's event files: one folder for each mode, with replicas and calls merged, and backward passes apart."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import crc32c
import numpy as np

from analysis import _columns
from analysis._backward import label
from analysis._export.pieces import selections
from analysis._replacing import replacing
from analysis._run import Run
from analysis._selection import Selection
from analysis._summaries import histograms_of, merged_statistics, with_statistics
from capture._core.record import Array
from capture._core.statistics import bin_edges
from capture._store.index import STATISTICS

if TYPE_CHECKING:
    from tensorboardX.proto.event_pb2 import Event

#: TensorBoard looks for "tfevents". One fixed name makes a second export replace the first.
_FILE = "events.out.tfevents.0.capture"
_STEPS_AT_ONCE = 4096


def write(run: Run, names: Sequence[str], where: Mapping[str, Any], folder: Path) -> None:
    # Only the message classes, which unlike those of `tensorboard` come with no way to import TensorFlow.
    from tensorboardX.proto.event_pb2 import Event

    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. TensorBoard's events go in a folder: give one.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        for selection in selections(run, names, where, *STATISTICS, "histogram"):
            for mode, step, time, values in _summaries_of_passes(selection):
                if mode not in files:
                    files[mode] = stack.enter_context(
                        stack.enter_context(replacing(folder / mode / _FILE)).open("wb")
                    )
                    _write_record(files[mode], Event(wall_time=time, file_version="brain.Event:2"))
                _write_record(files[mode], Event(wall_time=time, step=step, summary={"value": values}))


def _summaries_of_passes(selection: Selection) -> Iterator[tuple[str, int, float, list[dict[str, Any]]]]:
    name, passes = _columns.used(selection.table, "name")[0], _columns.numbers(selection.table, "backward")
    for rows in _columns.rows_by(passes):
        yield from _summaries(selection.take(rows), label(name, int(passes[rows[0]])))


def _summaries(selection: Selection, name: str) -> Iterator[tuple[str, int, float, list[dict[str, Any]]]]:
    """The mode, step, time and summary values of each step of one tap."""
    frame = _columns.to_frame(with_statistics(selection), (*_columns.INDEX, *STATISTICS))
    if (frame["dtype"] == "string").all():
        return
    scalar = (frame["count"] == 1).all()
    binned = selection.table["histogram"].is_valid().to_numpy(zero_copy_only=False) | (
        frame["kind"] != "stats"
    )
    # Validation is drawn at the training step that it followed, as the report draws it.
    frame["step"] = frame["step"].mask(
        (frame["mode"] == "eval") & frame["train_step"].notna(), frame["train_step"]
    )
    groups = frame.groupby(["mode", "step"], sort=False, observed=True)
    merged = merged_statistics(frame, ["mode", "step"]).assign(time=groups["time"].max().to_numpy())
    group = groups.ngroup().to_numpy()
    for start in range(0, len(merged), _STEPS_AT_ONCE):
        part = merged.iloc[start : start + _STEPS_AT_ONCE]
        counts = np.zeros((len(part), len(bin_edges()[0])), np.int64)
        if not scalar:
            rows = np.flatnonzero(binned & (group >= start) & (group < start + len(part)))
            np.add.at(counts, group[rows] - start, histograms_of(selection.take(rows)))
        for row, bins in zip(part.to_dict("records"), counts, strict=True):
            measures = {f"{name}/{key}": row[key] for key in STATISTICS if key != "count"}
            values = [
                {"tag": tag, "simple_value": number}
                for tag, number in ({name: row["mean"]} if scalar else measures).items()
            ]
            if bins.any():
                values.append({"tag": name, "histo": _histogram(row, bins)})
            yield row["mode"], int(row["step"]), row["time"], values


def _histogram(stats: Mapping[Any, Any], counts: Array) -> dict[str, Any]:
    first, last = np.flatnonzero(counts)[[0, -1]]
    limits = np.clip(bin_edges()[1][first : last + 1], stats["min"], stats["max"])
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

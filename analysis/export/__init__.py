"""`capture.export`: chooses the format and the records, which `formats` or `tensorboard` then writes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Unpack

from capture._analysis.export.formats import (
    write_csv,
    write_csv_values,
    write_npz,
    write_parquet,
    write_parquet_values,
)
from capture._analysis.export.output import local_path, names_folder, replacing
from capture._analysis.export.tensorboard import write_events
from capture._analysis.read.filters import Where, parse_all
from capture._analysis.read.run import RunLike, as_run, matching

Format = Literal["npz", "parquet", "csv", "tensorboard"]
_SUFFIXES = {".npz": "npz", ".parquet": "parquet", ".pq": "parquet", ".csv": "csv"}


def export(
    run: RunLike,
    path: str | os.PathLike[str],
    *,
    taps: str | Iterable[str] | None = None,
    format: Format | None = None,
    values: bool = False,
    **where: Unpack[Where],
) -> Path:
    """Writes a run as .npz, Parquet, CSV or TensorBoard events, a piece at a time.

    Args:
        run: A run, or its path.
        path: A file, which is replaced; for TensorBoard, a folder. In a folder whose path ends with a slash,
            the file is named after the run, and is CSV unless `format` is given.
        taps: Names or globs; all taps by default. A `*` also matches `/`.
        format: By default that of the path's suffix.
        values: For Parquet and CSV, write values in place of statistics.
        **where: Filters such as `step=3`, which `capture.Run` lists.

    Returns:
        The path that was written.

    Example:
        >>> import numpy as np
        >>> path = capture.export("runs/a", "a.npz", taps="dense/*", step=[0, 1])
        >>> np.load(path)["dense/output"].shape
        (8, 2)
    """
    into_folder, path = names_folder(path), local_path(path)
    chosen = format or ("csv" if into_folder else _SUFFIXES.get(path.suffix.lower()))
    if chosen not in ("npz", "parquet", "csv", "tensorboard"):
        cause = (
            f"{format!r} is not a format" if format else f"The format of {path} can't be told from its suffix"
        )
        raise ValueError(
            f"{cause}. End the path in .npz, .parquet or .csv, or give the format `tensorboard`."
        )
    parse_all(where)
    run = as_run(run)
    if into_folder and chosen != "tensorboard":
        path /= f"{Path(run.path).name}.{chosen}"
    if path.resolve().is_relative_to(Path(run.path).resolve()):
        raise ValueError(
            f"{path} is inside the run, where it could pass for one of its files. Export beside it."
        )
    names = matching(run.taps, taps)
    if chosen == "tensorboard":
        write_events(run, names, where, path)
        return path
    writers = {
        "npz": write_npz,
        "parquet": write_parquet_values if values else write_parquet,
        "csv": write_csv_values if values else write_csv,
    }
    with replacing(path) as temporary:
        writers[chosen](run, names, where, temporary)
    return path

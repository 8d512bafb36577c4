"""Chooses the format, and the records to write in it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Unpack

from capture._analysis._export import events, npz, tables
from capture._analysis._filters import Where, parse_all
from capture._analysis._opening import RunLike, as_run, matching
from capture._analysis._replacing import local_path, names_folder, replacing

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
        **where: Filters: `step`, `mode`, `epoch`, `replica`, `call`, `backward`, `worker`, `attempt` and
            `train_step`. Each is one value, several, or a slice that includes both its ends.
            With `complete` true, only the steps that every replica has delivered.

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
        events.write(run, names, where, path)
        return path
    writers = {
        "npz": npz.write,
        "parquet": tables.write_parquet_values if values else tables.write_parquet,
        "csv": tables.write_csv_values if values else tables.write_csv,
    }
    with replacing(path) as temporary:
        writers[chosen](run, names, where, temporary)
    return path

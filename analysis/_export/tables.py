"""Parquet and CSV: a row for each record with its statistics, or the values."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from capture._analysis import _columns
from capture._analysis._export.pieces import selections
from capture._analysis._progress import progress
from capture._analysis._run import Run
from capture._analysis._summaries import with_statistics
from capture._analysis._tables import element_positions
from capture._store.index import STATISTICS, codes
from capture._store.packing import Value, stored_elements

_SCHEMA = pa.schema(_columns.plain_fields((*_columns.INDEX, *STATISTICS)))
_KEYS = ("mode", "step", "epoch", "replica", "call", "backward")


def write_parquet(run: Run, names: Sequence[str], where: Mapping[str, Any], path: Path) -> None:
    with pq.ParquetWriter(path, _SCHEMA, compression="zstd") as writer:
        for table in _statistics(run, names, where):
            writer.write_table(table.cast(_SCHEMA))


def write_csv(run: Run, names: Sequence[str], where: Mapping[str, Any], path: Path) -> None:
    with pyarrow.csv.CSVWriter(path, _SCHEMA) as writer:
        for table in _statistics(run, names, where):
            for column in (field.name for field in _SCHEMA if field.type == pa.string()):
                positions, texts = codes(table[column])
                inert = pa.array(map(_as_plain_text, texts), pa.string()).take(positions)
                table = table.set_column(table.schema.get_field_index(column), column, inert)
            writer.write_table(table.cast(_SCHEMA))


def write_parquet_values(run: Run, names: Sequence[str], where: Mapping[str, Any], path: Path) -> None:
    if len(names) != 1:
        raise ValueError(
            f"A Parquet file of values holds one tap, since a column has one type, and {len(names)} are "
            "chosen. Name one tap, or export to .npz."
        )
    batches = run.to_arrow(_with_values(run, names, where)[0], **where)
    with pq.ParquetWriter(path, batches.schema, compression="zstd") as writer:
        for batch in progress("Exporting", "batches", batches):
            writer.write_batch(batch)


def write_csv_values(run: Run, names: Sequence[str], where: Mapping[str, Any], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["name", *_KEYS, "position", "value"])
        for name in progress("Exporting", "taps", _with_values(run, names, where)):
            for record in run.records(name, **where):
                if record.value is not None:
                    key = [_as_plain_text(name), *(getattr(record, column) for column in _KEYS)]
                    cells = zip(element_positions(record.value).tolist(), _texts(record.value), strict=True)
                    writer.writerows([*key, str(position), text] for position, text in cells)


def _statistics(run: Run, names: Sequence[str], where: Mapping[str, Any]) -> Iterator[pa.Table]:
    for selection in selections(run, names, where, *STATISTICS):
        yield with_statistics(selection).select(_SCHEMA.names)


def _with_values(run: Run, names: Sequence[str], where: Mapping[str, Any]) -> Sequence[str]:
    overview = run.overview(names, **where)
    if len(overview) and not overview["values"].any():
        raise ValueError("Only statistics were kept of these records. Export those, or record with values.")
    return names


def _texts(value: Value) -> list[str]:
    items = stored_elements(value).reshape(-1)
    if items.dtype == object:
        return [_as_plain_text(item.decode(errors="backslashreplace")) for item in items]
    return list(items.astype(np.float32 if items.dtype.isbuiltin == 2 else items.dtype).astype(str))


def _as_plain_text(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return (
        f"'{text}" if text.startswith(("\t", "\r", "'")) or text.lstrip().startswith(tuple("=+-@")) else text
    )

"""Parquet and CSV: a row for each record with its statistics, or the values."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from analysis import _columns
from analysis._export.pieces import selections
from analysis._progress import progress
from analysis._run import Run
from analysis._summaries import with_statistics
from capture._core.record import Array, Ragged, Sparse
from capture._store.index import SCHEMA, STATISTICS, TEXT, codes
from capture._store.packing import stored_elements

_FIELDS = [SCHEMA.field(name) for name in (*_columns.INDEX, *STATISTICS)]
_SCHEMA = pa.schema([field.with_type(pa.string()) if field.type == TEXT else field for field in _FIELDS])
_KEYS = ("mode", "step", "epoch", "replica", "call", "backward")


def write_parquet(run: Run, names: Sequence[str], where: Mapping[str, Any], path: Path) -> None:
    with pq.ParquetWriter(path, _SCHEMA, compression="zstd") as writer:
        for table in _statistics(run, names, where):
            writer.write_table(table.cast(_SCHEMA))


def write_csv(run: Run, names: Sequence[str], where: Mapping[str, Any], path: Path) -> None:
    with pyarrow.csv.CSVWriter(path, _SCHEMA) as writer:
        for table in _statistics(run, names, where):
            for column in (field.name for field in _FIELDS if field.type == TEXT):
                positions, texts = codes(table[column])
                inert = pa.array(map(_inert, texts), pa.string()).take(positions)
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
                    key = [_inert(name), *(getattr(record, column) for column in _KEYS)]
                    cells = zip(_positions(record.value), _texts(record.value), strict=True)
                    writer.writerows([*key, str(list(position)), text] for position, text in cells)


def _statistics(run: Run, names: Sequence[str], where: Mapping[str, Any]) -> Iterator[Any]:
    for selection in selections(run, names, where, *STATISTICS):
        yield with_statistics(selection).select(_SCHEMA.names)


def _with_values(run: Run, names: Sequence[str], where: Mapping[str, Any]) -> Sequence[str]:
    overview = run.overview(names, **where)
    if len(overview) and not overview["values"].any():
        raise ValueError("Only statistics were kept of these records. Export those, or record with values.")
    return names


def _positions(value: Any) -> Iterator[Sequence[int]]:
    items = stored_elements(value)
    within = list(np.ndindex(items.shape[1:]))
    if isinstance(value, Sparse):
        leading = value.indices.tolist()
    elif isinstance(value, Ragged):
        rows = np.arange(len(items))
        axes: list[Array] = []
        for splits in reversed(value.row_splits):
            parents = np.searchsorted(splits, rows, "right") - 1
            rows, axes = parents, [rows - splits[parents], *axes]
        leading = np.stack([rows, *axes], axis=1).tolist()
    else:
        return np.ndindex(items.shape)
    return ([*head, *tail] for head, tail in itertools.product(leading, within))


def _texts(value: Any) -> list[str]:
    items = stored_elements(value).reshape(-1)
    if items.dtype == object:
        return [_inert(item.decode(errors="backslashreplace")) for item in items]
    return list((items.astype(np.float32) if items.dtype.isbuiltin == 2 else items).astype(str))


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return (
        f"'{text}" if text.startswith(("\t", "\r", "'")) or text.lstrip().startswith(tuple("=+-@")) else text
    )

"""Writes a run's records as one file: NumPy's .npz, Parquet or CSV.

None holds a pickle, and no tap's name can act as a path in the archive or as a formula in a spreadsheet.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from capture._analysis.read.columns import INDEX_COLUMNS, numbers, of_text, plain_fields
from capture._analysis.read.run import Run
from capture._analysis.read.selection import BATCH_BYTES, Selection
from capture._analysis.read.summaries import with_statistics
from capture._analysis.read.sweep import progress, selections
from capture._analysis.read.tables import element_positions
from capture._core.record import Array, Ragged, Sparse
from capture._store.codec import Value, numpy_dtype, portable_dtype, stored_elements
from capture._store.index import STATISTICS, codes
from capture._store.size_limit import Trimmed

#: What would let a member leave the folder that it is unzipped in, or be taken for another.
_UNSAFE = re.compile(r"[%#\\:\x00-\x1f]|^/|(?<=/)/|/$|(?<![^/])\.(?=\.?(?:/|$))|\.(?=npy$)")
_KEYS = ("step", "epoch", "replica", "call", "backward", "worker", "attempt", "seq", "train_step")


def write_npz(run: Run, names: Sequence[str], where: Mapping[str, Any], path: Path) -> None:
    with contextlib.ExitStack() as stack:
        archive, spool = stack.enter_context(zipfile.ZipFile(path, "w")), None
        # An array's length comes before its rows. Where values may give way, it is known only once they are read.
        if Trimmed.read(run._catalog.files).ends:
            spool = stack.enter_context(tempfile.TemporaryFile(dir=path.parent if path.is_file() else None))
        for selection in selections(run, names, where, *STATISTICS):
            name = selection.table["name"][0].as_py()
            _write_tap(archive, _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name), selection, spool)


def _write_tap(archive: zipfile.ZipFile, key: str, selection: Selection, spool: IO[bytes] | None) -> None:
    places, kept = selection.places, selection.kept_values()
    shapes = [places.shapes[code] or (1,) for code in places.shape[kept]]
    rows = np.zeros(len(selection), np.int64)
    if len({shape[1:] for shape in shapes}) == 1 == len(set(places.dtype[kept])) and places.dense[kept].all():
        rows[kept] = [shape[0] for shape in shapes]
        dtype = _portable(np.empty(0, numpy_dtype(places.dtypes[places.dtype[kept[0]]]))).dtype
        pieces: Iterable[bytes]
        if spool is None:
            pieces = (_portable(selection.joined(batch)).tobytes() for batch in selection.batches(kept))
        else:
            rows[~_spool_values(selection, kept, spool)] = 0
            pieces = iter(functools.partial(spool.read, BATCH_BYTES), b"")
        _write_array(archive, key, dtype, (int(rows.sum()), *shapes[0][1:]), pieces)
    else:
        value_of = selection.reader(or_none=True)
        for row in kept.tolist():
            for suffix, part in () if (value := value_of(row)) is None else _parts(value):
                part = _portable(part)
                _write_array(archive, f"{key}#{row}{suffix}", part.dtype, part.shape, [part.tobytes()])
    table = with_statistics(selection)
    columns = {"mode": of_text(table, "mode", str, "U7"), **{name: numbers(table, name) for name in _KEYS}}
    columns |= {"start": np.cumsum(rows) - rows, "stop": np.cumsum(rows)}
    columns |= {name: table[name].to_numpy() for name in ("time", *STATISTICS)}
    if table["fingerprint"].null_count < len(table):
        columns["fingerprint"] = table["fingerprint"].fill_null(0).to_numpy()
    index = np.empty(len(selection), [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        index[name] = column
    _write_array(archive, f"{key}#index", index.dtype, index.shape, [index.tobytes()])


def _spool_values(selection: Selection, rows: Array, spool: IO[bytes]) -> Array:
    """Fills the file with the values of these rows that have not given way. Tells for each record if it is there."""
    written = np.zeros(len(selection), bool)
    spool.seek(0)
    for batch, elements in selection.remaining(rows, selection.joined):
        spool.write(_portable(elements).tobytes())
        written[batch] = True
    spool.truncate()
    spool.seek(0)
    return written


def _parts(value: Value) -> Iterator[tuple[str, Array]]:
    items = stored_elements(value)
    # NumPy takes NUL bytes at the end of a string for padding.
    if items.dtype == object and any(item.endswith(b"\0") for item in items.flat):
        yield ".lengths", np.array(list(map(len, items.flat))).reshape(items.shape)
    if isinstance(value, Ragged):
        yield ".values", value.values
        yield from ((f".row_splits_{level}", splits) for level, splits in enumerate(value.row_splits))
    elif isinstance(value, Sparse):
        yield from (
            (f".{field}", np.asarray(getattr(value, field))) for field in ("values", "indices", "dense_shape")
        )
    else:
        yield "", value


def _portable(array: Array) -> Array:
    """NumPy would pickle objects."""
    return array.astype(np.bytes_ if array.dtype == object else portable_dtype(array.dtype), copy=False)


def _write_array(
    archive: zipfile.ZipFile, key: str, dtype: np.dtype[Any], shape: tuple[int, ...], pieces: Iterable[bytes]
) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for piece in pieces:
            member.write(piece)


_SCHEMA = pa.schema(plain_fields((*INDEX_COLUMNS, *STATISTICS)))
_CSV_KEYS = ("mode", "step", "epoch", "replica", "call", "backward")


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
        writer.writerow(["name", *_CSV_KEYS, "position", "value"])
        for name in progress("Exporting", "taps", _with_values(run, names, where)):
            for record in run.records(name, **where):
                if record.value is not None:
                    key = [_as_plain_text(name), *(getattr(record, column) for column in _CSV_KEYS)]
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

"""A tap's values in tables: Arrow batches, a tidy DataFrame, and a Ray dataset.

These are behind `Run.to_arrow`, `to_pandas` and `to_ray`. `export` writes the same tables to files.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from capture._analysis.read.columns import INDEX_COLUMNS, KEY_COLUMNS, plain_fields, to_frame, used
from capture._analysis.read.selection import Selection
from capture._core.errors import CaptureWarning
from capture._core.record import Array, Ragged, Sparse
from capture._store.codec import Value, numpy_dtype, portable_dtype, stored_elements
from capture._store.size_limit import TrimmedError

if TYPE_CHECKING:
    import ray.data

_NUMBERS = pa.large_list(pa.int64())
_BATCHES_IN_TASK = 4


def to_arrow(selection: Selection) -> pa.RecordBatchReader:
    schema = _schema(selection)
    return pa.RecordBatchReader.from_batches(schema, _batches(selection, schema))


def to_ray(selection: Selection) -> ray.data.Dataset:
    import ray.data

    schema, batches = _schema(selection), selection.batches(np.arange(len(selection)))
    if not batches:
        return ray.data.from_arrow(schema.empty_table())
    tasks = [
        {"task": pickle.dumps((selection.take(np.concatenate(batches[i : i + _BATCHES_IN_TASK])), schema))}
        for i in range(0, len(batches), _BATCHES_IN_TASK)
    ]
    dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks))
    return dataset.map_batches(_read_tasks, batch_size=None, batch_format="pyarrow")


def to_pandas(selection: Selection, name: str) -> pd.DataFrame:
    matched, selection = len(selection), selection.take(selection.kept_values())
    if matched and not len(selection):
        warnings.warn(
            f"These records of {name!r} have no values, so the table is empty. They were kept as statistics or "
            f"fingerprints, or gave way to `max_size`. Read them with `run.stats({name!r})` or `run.index({name!r})`.",
            CaptureWarning,
            stacklevel=3,
        )
    if "ragged" in used(selection.table, "kind"):
        raise ValueError(
            f"{name!r} is ragged. Read it with `run.to_arrow({name!r})` or `run.records({name!r})`."
        )
    places, value_of = selection.places, selection.reader(or_none=True)
    dtype, rank = _common_dtype(selection), max((len(places.shapes[s]) for s in set(places.shape)), default=0)
    values, positions = [np.empty(0, dtype)], [np.empty((0, rank), np.int64)]
    for row in range(len(selection)):
        if (value := value_of(row)) is None:  # it has just given way, and gets no rows
            value = np.empty(0, dtype)
        where = element_positions(value)
        values.append(stored_elements(value).reshape(-1).astype(dtype))
        positions.append(np.hstack([where, np.full((len(where), rank), -1)])[:, :rank])
    frame = to_frame(selection.table, KEY_COLUMNS)
    frame = frame.loc[frame.index.repeat([len(part) for part in values[1:]])].reset_index(drop=True)
    for axis, (dim, column) in enumerate(
        zip(selection.dimensions(rank), np.concatenate(positions).T, strict=True)
    ):
        dim = dim or f"dim_{axis}"
        if dim in KEY_COLUMNS:
            frame = frame.rename(columns={dim: f"record_{dim}"})
        frame[f"{dim}_{axis}" if dim in (*frame, "value") else dim] = column
    return frame.assign(value=np.concatenate(values))


def element_positions(value: Value) -> Array:
    """For each stored element, in order, its place on each axis of the value."""
    items = stored_elements(value)
    where: Array = np.indices(items.shape).reshape(items.ndim, items.size).T
    if isinstance(value, Sparse):
        return np.hstack([value.indices[where[:, 0]], where[:, 1:]])
    for splits in reversed(value.row_splits) if isinstance(value, Ragged) else ():
        parents = np.searchsorted(splits, where[:, 0], "right") - 1
        where = np.column_stack([parents, where[:, 0] - splits[parents], where[:, 1:]])
    return where


def _read_tasks(tasks: pa.Table) -> Iterator[pa.Table]:
    for task in tasks["task"].to_pylist():
        for batch in _batches(*pickle.loads(task)):  # made by `to_ray`, never read from a run
            yield pa.Table.from_batches([batch])


def _common_dtype(selection: Selection) -> np.dtype[Any]:
    dtypes = [portable_dtype(numpy_dtype(name)) for name in used(selection.table, "dtype")]
    if len({dtype.kind == "O" for dtype in dtypes}) > 1:
        raise ValueError("These records hold both strings and numbers. Choose one kind with a filter.")
    return np.result_type(*dtypes) if dtypes else np.dtype(np.float32)


def _schema(selection: Selection) -> pa.Schema:
    fields = plain_fields(name for name in INDEX_COLUMNS if name != "shape")
    item = _flat(np.empty(0, _common_dtype(selection))).type
    fields += [("shape", pa.list_(pa.int64())), ("value", pa.large_list(item))]
    kinds = used(selection.table, "kind")
    fields += [("row_splits", pa.large_list(_NUMBERS))] * ("ragged" in kinds)
    fields += [("indices", pa.large_list(_NUMBERS))] * ("sparse" in kinds)
    return pa.schema(fields, {"numpy_dtype": _common_dtype(selection).name})


def _batches(selection: Selection, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    dtype, places = np.dtype(schema.metadata[b"numpy_dtype"].decode()), selection.places
    shapes = pa.array(places.shapes, pa.list_(pa.int64()))
    for rows in selection.batches(np.arange(len(selection))):
        part = selection.table.take(rows)
        columns = {name: part[name].combine_chunks() for name in INDEX_COLUMNS}
        columns["shape"] = shapes.take(places.shape[rows])
        values: list[Any] = [True] * len(rows)
        flat = None
        if places.dense[rows].all() and len(set(places.dtype[rows])) == 1:
            with contextlib.suppress(TrimmedError):
                flat = selection.joined(rows)
        if flat is not None:
            sizes = np.array([math.prod(shape) for shape in places.shapes])[places.shape[rows]]
        else:
            values = list(map(selection.reader(or_none=True), rows.tolist()))
            parts = [
                np.empty(0, dtype) if v is None else stored_elements(v).reshape(-1).astype(dtype)
                for v in values
            ]
            flat, sizes = np.concatenate(parts), np.array([len(part) for part in parts])
        gone = pa.array([value is None for value in values])
        columns["kind"] = pc.if_else(gone, "stats", columns["kind"].cast(pa.string()))
        columns["value"] = pa.LargeListArray.from_arrays(
            np.concatenate([[0], np.cumsum(sizes)]),
            _flat(flat.astype(dtype, copy=False)),
            mask=gone,
        )
        if "row_splits" in schema.names:
            splits = [[s.tolist() for s in v.row_splits] if isinstance(v, Ragged) else None for v in values]
            columns["row_splits"] = pa.array(splits, pa.large_list(_NUMBERS))
        if "indices" in schema.names:
            indices = [value.indices.tolist() if isinstance(value, Sparse) else None for value in values]
            columns["indices"] = pa.array(indices, pa.large_list(_NUMBERS))
        yield pa.record_batch([columns[field.name].cast(field.type) for field in schema], schema=schema)


def _flat(items: Array) -> pa.Array:
    if items.dtype.kind == "c":
        return pa.StructArray.from_arrays([pa.array(items.real), pa.array(items.imag)], ["real", "imag"])
    return pa.array(items, pa.large_binary() if items.dtype == object else None)

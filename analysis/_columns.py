"""An index table's columns as NumPy arrays and as a DataFrame."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import DTypeLike

from capture._core.record import ABSENT, MODES, Array
from capture._core.statistics import COUNTS
from capture._store.index import SCHEMA, STATISTICS, TEXT, codes
from capture._store.values import parse_shape

#: The fields of a `Record` that say when and where it was made.
KEYS = tuple(SCHEMA.names[: SCHEMA.names.index("nonfinite")])
INDEX = (*KEYS, "nonfinite", "kind", "dtype", "shape", "fingerprint")


def numbers(table: pa.Table, name: str) -> Array:
    """A column of integers, with `ABSENT` for null."""
    column = table[name]
    found: Array = (column.fill_null(ABSENT) if column.null_count else column).to_numpy()
    return found


def of_text(table: pa.Table, name: str, function: Callable[[str], object], dtype: DTypeLike = bool) -> Array:
    """A function of a text column that has no nulls, computed once for each distinct value. Read-only."""
    positions, choices = codes(table[name])
    results = np.array([function(choice) for choice in choices], dtype)
    if _all_alike(positions):
        return np.broadcast_to(results[positions[:1]], len(positions))
    return results[positions]


def mode_numbers(table: pa.Table) -> Array:
    return of_text(table, "mode", MODES.index, np.int8)


def used(table: pa.Table, name: str) -> list[str]:
    """The distinct values of a text column, sorted."""
    positions, choices = codes(table[name])
    if _all_alike(positions):
        positions = positions[:1]
    return sorted(choices[code] for code in np.flatnonzero(np.bincount(positions + 1)[1:]))


def plain_fields(names: Iterable[str]) -> list[pa.Field]:
    """The index's fields as other tools get them, with text as plain strings."""
    fields = map(SCHEMA.field, names)
    return [field.with_type(pa.string()) if field.type == TEXT else field for field in fields]


def rows_by(key: Array) -> list[Array]:
    """The positions of each distinct key, by key, and within one key as they were."""
    order = np.argsort(key, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(key[order])) + 1) if len(key) else []


def to_frame(table: pa.Table, columns: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({name: _series(table[name], name) for name in columns}, copy=False)


def _all_alike(positions: Array) -> bool:
    """As a tap's text columns mostly are. Finding that out is far quicker than looking each row up."""
    return bool(len(positions) and positions.min() == positions.max())


def _series(column: pa.ChunkedArray, name: str) -> object:
    if name == "shape":
        positions, shapes = codes(column)
        return np.fromiter(map(parse_shape, shapes), object, len(shapes))[positions]
    if column.type == TEXT:
        positions, choices = codes(column)
        present = sorted(np.flatnonzero(np.bincount(positions + 1)[1:]).tolist(), key=choices.__getitem__)
        ranks = np.full(len(choices) + 1, -1, np.int32)
        ranks[present] = np.arange(len(present))
        return pd.Categorical.from_codes(ranks[positions], pd.Index([choices[code] for code in present]))
    if name == "fingerprint":
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    if name in ("epoch", "train_step") or (name in COUNTS and column.null_count):
        return column.cast(pa.int64()).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    if name in STATISTICS or name == "time":
        return np.require(column.to_numpy(), requirements="W")
    return column.to_numpy().astype(np.int64)

"""Finds the record in which a NaN or Inf first appeared."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from capture._analysis import _order, _selection
from capture._analysis._catalog import Catalog, Query
from capture._analysis._columns import numbers, of_text
from capture._analysis._filters import Filter, parse_all
from capture._core.record import Array, Ragged, Record, Sparse
from capture._store.index import STATISTICS


def first_nonfinite(
    catalog: Catalog, *, skipped: bool, filters: Mapping[str, Filter] | None = None
) -> Record | None:
    states = ("found", "skipped") if skipped else ("found",)
    # A run that has diverged flags every record, so keep only the first of each stream.
    firsts = []
    for table in catalog.scan(Query(filters=filters or {}, nonfinite=states), _order.COLUMNS):
        stream = _order.streams(table)
        order = np.lexsort((numbers(table, "seq"), stream))
        firsts.append(table.take(order[np.unique(stream[order], return_index=True)[1]]))
    if not firsts:
        return None
    table = pa.concat_tables(firsts).combine_chunks()
    first = table.slice(int(np.argmin(_order.step_ranks(table))), 1).to_pylist()[0]

    step = parse_all({column: first[column] for column in ("attempt", "mode", "step")})
    query = Query([first["name"]] if first["mode"] == "other" else None, step)
    selection = _selection.select(catalog, query, *STATISTICS)
    # Replicas run a step side by side, so the earliest is the one with the fewest records before it.
    stream, seq = _order.streams(selection.table), numbers(selection.table, "seq")
    place = np.empty(len(seq), np.int64)
    for one in np.unique(stream):
        place[stream == one] = seq[stream == one] - seq[stream == one].min()
    flagged = np.flatnonzero(of_text(selection.table, "nonfinite", states.__contains__))
    return next(selection.take(flagged[[np.argmin(place[flagged])]]).records())


def nonfinite_rows(value: Array | Ragged | Sparse | None) -> tuple[int, ...]:
    """The places along a value's first axis that hold a NaN or Inf."""
    items = value.values if isinstance(value, Ragged | Sparse) else value
    if items is None or not items.ndim or items.dtype == object:
        return ()
    rows = np.flatnonzero(~np.isfinite(items).all(axis=tuple(range(1, items.ndim))))
    if isinstance(value, Sparse):
        rows = value.indices[rows, :1]
    elif isinstance(value, Ragged):
        for splits in reversed(value.row_splits):
            rows = np.searchsorted(splits, rows, "right") - 1
    return tuple(np.unique(rows).tolist())

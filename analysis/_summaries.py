"""Statistics and histograms of records: from the index or else from their values, and merged."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from capture._analysis import _columns, _filters, _selection
from capture._analysis._catalog import Catalog, Query
from capture._analysis._selection import Selection
from capture._core.record import Array
from capture._core.statistics import (
    BINS,
    COUNTS,
    STATS,
    bin_edges,
    histograms,
    pool_statistics,
    statistics,
    statistics_of_pieces,
)
from capture._store.index import STATISTICS


def with_statistics(selection: Selection) -> pa.Table:
    """The selection's table, with the statistics that its writer left out."""
    table = selection.table
    if not table["count"].null_count:
        return table
    found = np.zeros(len(table), STATS)
    for name in STATISTICS:
        found[name] = table[name].fill_null(0).to_numpy()
    missing = np.flatnonzero(table["count"].is_null().to_numpy())
    large = selection.is_large(missing)
    for rows, values in selection.stacks(missing[~large]):
        found[rows] = statistics(values)
    for row in missing[large].tolist():
        (found[row],) = statistics_of_pieces(selection.pieces(row))
    digested = table["fingerprint"].is_valid().to_numpy()
    for name in STATISTICS:
        column = pa.array(found[name], mask=None if name == "count" else digested)
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def scan(catalog: Catalog, query: Query, columns: Sequence[str], *, compute: bool) -> Iterator[pd.DataFrame]:
    # Reading where the values lie doubles the cost, so that is done only in a run that needs them.
    compute = compute and not set(columns).isdisjoint(STATISTICS) and not catalog.has_all_statistics(query)
    for table in catalog.scan(query, (*_selection.COLUMNS, *STATISTICS) if compute else columns):
        yield _columns.to_frame(
            with_statistics(Selection(catalog.files, table)) if compute else table, columns
        )


def histograms_of(selection: Selection) -> tuple[Array, Array]:
    """Each record's counts in the fixed bins, and whether it has any: it needs a stored histogram, or its value."""
    column = selection.table["histogram"].combine_chunks()
    stored = column.is_valid().to_numpy(zero_copy_only=False)
    found, known = binned(
        selection, np.intersect1d(np.flatnonzero(~stored), selection.kept_values()), histograms, BINS
    )
    found[stored] = column.flatten().to_numpy().reshape(-1, BINS)
    return found, known | stored


def binned(
    selection: Selection, rows: Array, count: Callable[[Array], Array], bins: int
) -> tuple[Array, Array]:
    """For each record of the selection, its counts, and whether it is one of `rows` and still had its value.

    `count` takes `(records, ...)` elements, and gives `(records, bins)`.
    """
    found, known = np.zeros((len(selection), bins), np.int64), np.zeros(len(selection), bool)

    def count_all(batch: Array) -> list[tuple[Array, Array]]:
        return [(some, count(values)) for some, values in selection.partial_stacks(batch)]

    for batch, parts in (
        selection.remaining(rows[selection.chunk_order(rows)], count_all) if len(rows) else ()
    ):
        known[batch] = True
        for some, counts in parts:
            found[some] += counts
    return found, known


def merge_keys(by: str | Iterable[str]) -> list[str]:
    """Taps are never merged with each other, and step 3 of training is not step 3 of validation."""
    keys = _filters.listed(by)
    for key in keys:
        if key not in ("name", *_filters.COLUMNS):
            raise ValueError(f"Records can't be merged by {key!r}. Use any of {', '.join(_filters.COLUMNS)}.")
    counted_by_mode = {"step", "epoch", "train_step"} & set(keys)
    return list(dict.fromkeys(["name", *["mode"] * bool(counted_by_mode), *keys]))


def merged_statistics(frame: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """What the statistics would be of each group's elements taken together."""
    if (digested := frame["zeros"].isna()).any():  # a fingerprint has none
        frame = frame[~digested].astype(dict.fromkeys(COUNTS, np.int64))
    group, out = _groups(frame, keys)
    order = np.argsort(group, kind="stable")
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    for name in ("epoch", "train_step") if "step" in keys else ():
        out[name] = frame[name].array[order[starts]]
    pooled = pool_statistics({name: frame[name].to_numpy()[order] for name in STATISTICS}, starts)
    return out.assign(
        records=np.diff(starts, append=len(order)), **{name: pooled[name] for name in STATISTICS}
    )


def merged_histograms(selection: Selection, keys: Sequence[str]) -> pd.DataFrame:
    group, out = _groups(_columns.to_frame(selection.table, keys), keys)
    counts = np.zeros((len(out), BINS), np.int64)
    for start in range(0, len(selection), 65_536):
        rows = np.arange(start, min(start + 65_536, len(selection)))
        found, known = histograms_of(selection.take(rows))
        if not known.all():
            raise ValueError(
                f"{selection.table['name'][int(rows[~known][0])]} has records with neither values nor a histogram. "
                "Record it with histograms or values, or choose steps that have them. A value that has given way to "
                "`max_size` leaves no histogram: `run.index()` then gives its `kind` as 'stats'."
            )
        np.add.at(counts, group[rows], found)
    lower, upper = (np.tile(edges, len(out)) for edges in bin_edges())
    out = out.loc[out.index.repeat(BINS)].reset_index(drop=True)
    return out.assign(lower=lower, upper=upper, count=counts.reshape(-1))


def _groups(frame: pd.DataFrame, keys: Sequence[str]) -> tuple[Array, pd.DataFrame]:
    """Each row's group, numbered by first appearance, and each group's keys."""
    numbered = frame.groupby(list(keys), sort=False, dropna=False, observed=True).ngroup().to_numpy()
    group = pd.factorize(numbered)[0]
    first = np.unique(group, return_index=True)[1]
    return group, frame[list(keys)].iloc[first].reset_index(drop=True)

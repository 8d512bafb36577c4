"""What many records add up to: their statistics and histograms, an overview by tap, and their first NaN.

Each is taken from the index where the writer stored it there, and else computed from the values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from capture._analysis.read.catalog import Catalog, Query
from capture._analysis.read.columns import ORDER_COLUMNS, numbers, of_text, step_ranks, streams, to_frame
from capture._analysis.read.filters import FILTER_COLUMNS, Filter, listed, parse_all
from capture._analysis.read.selection import SELECTION_COLUMNS, Selection, select
from capture._core import display
from capture._core.record import MODES, Array, Ragged, Record, Sparse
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
from capture._store.values import parse_shape
from capture._store.workers import patched_names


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
    for table in catalog.scan(query, (*SELECTION_COLUMNS, *STATISTICS) if compute else columns):
        yield to_frame(with_statistics(Selection(catalog.files, table)) if compute else table, columns)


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
    keys = listed(by)
    for key in keys:
        if key not in ("name", *FILTER_COLUMNS):
            raise ValueError(f"Records can't be merged by {key!r}. Use any of {', '.join(FILTER_COLUMNS)}.")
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
    group, out = _groups(to_frame(selection.table, keys), keys)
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


def first_nonfinite(
    catalog: Catalog,
    *,
    skipped: bool,
    filters: Mapping[str, Filter] | None = None,
    names: Sequence[str] | None = None,
) -> Record | None:
    """The record in which a NaN or Inf first appeared, in the order of computation. `names` are sorted."""
    states = ("found", "skipped") if skipped else ("found",)
    # A run that has diverged flags every record, so keep only the first of each stream.
    firsts = []
    for table in catalog.scan(Query(names, filters or {}, nonfinite=states), ORDER_COLUMNS):
        stream = streams(table)
        order = np.lexsort((numbers(table, "seq"), stream))
        firsts.append(table.take(order[np.unique(stream[order], return_index=True)[1]]))
    if not firsts:
        return None
    table = pa.concat_tables(firsts).combine_chunks()
    first = table.slice(int(np.argmin(step_ranks(table))), 1).to_pylist()[0]

    step = parse_all({column: first[column] for column in ("attempt", "mode", "step")})
    query = Query([first["name"]] if first["mode"] == "other" else names, step)
    selection = select(catalog, query, *STATISTICS)
    # Replicas run a step side by side, so the earliest is the one with the fewest records before it.
    stream, seq = streams(selection.table), numbers(selection.table, "seq")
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


_SHOWN = 12
_GROUPED_BY = ["name", "mode", "kind", "dtype", "shape"]
_OVERVIEW_COLUMNS = ["name", "records", "values", "modes", "first_step", "last_step", "dtype", "shape"]


def overview(catalog: Catalog, query: Query) -> pd.DataFrame:
    """A row for each tap, as `Run.overview` describes it."""
    taps: dict[str, list[dict[str, Any]]] = {}
    for table in catalog.scan(query, [*_GROUPED_BY, "step"]):
        groups = table.group_by(_GROUPED_BY, use_threads=False).aggregate(
            [("step", f) for f in ("count", "min", "max")]
        )
        for group in groups.to_pylist():
            taps.setdefault(group["name"], []).append(group)
    return pd.DataFrame([_overview_row(name, taps[name]) for name in sorted(taps)], columns=_OVERVIEW_COLUMNS)


def run_as_text(catalog: Catalog) -> str:
    lines, taps = [f"<capture.Run {catalog.files.path}: {_summary(catalog)}>"], catalog.taps
    lines += [f"  {name if name.isprintable() else ascii(name)}" for name in taps[:_SHOWN]]
    return "\n".join(lines + [f"  and {len(taps) - _SHOWN} more"] * (len(taps) > _SHOWN))


def run_as_html(catalog: Catalog) -> str:
    taps = catalog.taps
    frame = overview(catalog, Query(taps[:_SHOWN]))
    more = [display.line(f"and {len(taps) - _SHOWN} more: see ", display.code("run.overview()"))]
    return display.panel(
        "plain",
        display.line(
            display.bold("capture.Run "), display.code(catalog.files.path), f": {_summary(catalog)}"
        ),
        display.table(list(frame.columns), frame.to_numpy().tolist()),
        *more * (len(taps) > _SHOWN),
    )


def _summary(catalog: Catalog) -> str:
    catalog.require_same_run()
    taps, inventory = len(catalog.taps), catalog.inventory
    missing = f" ({'; '.join(inventory.missing_files()[:_SHOWN])})" * bool(inventory.missing)
    parts = [f"{taps} tap{'s' * (taps != 1)}", catalog.state + missing]
    parts += [f"{inventory.attempts} attempts"] * (inventory.attempts > 1)
    parts += [f"{sum(catalog.dropped.values())} records dropped"] * bool(catalog.dropped)
    parts += ["patched"] * bool(patched_names(catalog.files))
    return ", ".join(parts)


def _overview_row(name: str, groups: list[dict[str, Any]]) -> tuple[Any, ...]:
    shapes = {parse_shape(group["shape"]) for group in groups}
    shape = None
    if len({len(one) for one in shapes}) == 1:
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
    return (
        name,
        sum(group["step_count"] for group in groups),
        sum(group["step_count"] for group in groups if group["kind"] != "stats"),
        tuple(mode for mode in MODES if any(group["mode"] == mode for group in groups)),
        min(group["step_min"] for group in groups),
        max(group["step_max"] for group in groups),
        ", ".join(sorted({group["dtype"] for group in groups})),
        shape,
    )

"""The records that one tap has at one step: their keys, their statistics and their values."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from capture._analysis._backward import label
from capture._analysis._columns import numbers
from capture._analysis._history import History
from capture._analysis._report import windows
from capture._analysis._report.packing import Document, rounded
from capture._analysis._roles import Role
from capture._analysis._selection import Selection
from capture._core.errors import StoreError
from capture._core.record import Array
from capture._core.statistics import bin_edges, elements, statistics
from capture._store.index import STATISTICS, codes
from capture._store.values import parse_shape

#: What tells one record of a step from the others.
KEYS = ("replica", "call", "backward", "worker", "attempt")
#: A value is read whole, and its checksums with it, so a larger one is not shown.
MOST_BYTES = 256 << 20
MOST_LISTED = 256

#: A tap's label and a mode.
SeriesKey = tuple[str, str]

_COLUMNS = (*KEYS, "epoch", "train_step", "nonfinite", "kind", "dtype", "shape", *STATISTICS)


def selections(
    history: History, steps: Mapping[SeriesKey, Sequence[int] | range]
) -> Iterator[tuple[SeriesKey, Selection]]:
    """The records of these steps of each series. Taps mostly share their steps, and then one query serves all."""
    alike = defaultdict(list)
    for (series, mode), wanted in steps.items():
        name, backward = history.sources[series]
        alike[mode, backward, wanted if isinstance(wanted, range) else tuple(wanted)].append(name)
    for (mode, backward, wanted), names in alike.items():
        where = {"mode": mode, "step": wanted, "backward": history.passes_of(backward)}
        selection = history.run._select(names, where, "histogram", *STATISTICS)
        positions, choices = codes(selection.table["name"])
        for code in np.unique(positions):
            yield (label(choices[code], backward), mode), selection.take(np.flatnonzero(positions == code))


def by_step(selection: Selection) -> dict[int, Selection]:
    steps = numbers(selection.table, "step")
    return {int(step): selection.take(np.flatnonzero(steps == step)) for step in np.unique(steps)}


def chosen(selection: Selection, keys: Mapping[str, int | None]) -> int | None:
    """Of the records that have these keys, the first faulty one or else the first. record.js does the same."""
    matches = np.ones(len(selection), bool)
    for key in KEYS:
        if keys.get(key) is not None:
            matches &= numbers(selection.table, key) == keys[key]
    faulty = matches & (np.array(selection.table["nonfinite"].to_pylist()) == "found")
    return int(np.argmax(faulty if faulty.any() else matches)) if matches.any() else None


def shape_of(selection: Selection, row: int) -> tuple[int, ...]:
    return parse_shape(selection.table["shape"][row].as_py())


def listing(
    selection: Selection,
    role: Role,
    rooms: Mapping[int, int],
    *,
    at: Sequence[int] = (),
    budget: float = math.inf,
) -> Document:
    """One step's records.

    Args:
        rooms: for each record whose value is to be shown, the `room` of its window.
        budget: the bytes that may be read for the statistics of the others, where the index has none.
    """
    rows: Array = np.union1d(np.arange(min(len(selection), MOST_LISTED)), np.array(list(rooms), int))
    records = selection.table.select(_COLUMNS).take(rows).to_pylist()
    value_of = selection.reader(or_none=True)
    for row, record in zip(rows.tolist(), records, strict=True):
        size, shown = int(selection.places.nbytes[row]), row in rooms
        if record["kind"] == "stats":
            record["histogram"] = _histogram(selection.table["histogram"][row].as_py()) if shown else None
        elif size > MOST_BYTES:
            record["problem"] = (
                f"Its value takes {size / 2**20:,.0f} MiB, and the page reads none above "
                f"{MOST_BYTES / 2**20:,.0f} MiB. Read it with run.records, or record fewer examples."
            )
        elif shown or (record["count"] is None and (budget := budget - size) >= 0):
            try:
                value = value_of(row)
            except StoreError as error:
                record["damage"] = str(error)
                continue
            if value is None:  # it has just given way
                record.update(kind="stats", histogram=None)
                continue
            items = elements(value)
            if record["count"] is None:
                record.update(zip(STATISTICS, statistics(items[None])[0].item(), strict=True))
            if shown:
                dims = json.loads(selection.table["dims"][row].as_py() or "[]")
                names = [None if name is None else str(name) for name in dims]
                record["window"] = windows.window(
                    value,
                    names if len(names) == items.ndim else [None] * items.ndim,
                    role,
                    at=at,
                    room=rooms[row],
                    faulty=record["nonfinite"] in ("found", "skipped"),
                )
    for record in records:
        record.update({key: None for key in STATISTICS if not math.isfinite(record[key] or 0)})
    return {"records": records, "count": len(selection)}


def _histogram(counts: list[int] | None) -> Document | None:
    if counts is None or not len(used := np.flatnonzero(counts)):
        return None
    bins = slice(used[0], used[-1] + 1)
    lower, upper = (rounded(side[bins], 3) for side in bin_edges())
    return {"counts": counts[bins], "lower": lower, "upper": upper}

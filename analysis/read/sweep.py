"""Going through a whole run: a few taps at a time, with a progress bar.

A query costs as much for one tap as for many, and memory holds only a part of a large index.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from capture._analysis.read.columns import rows_by
from capture._analysis.read.run import Run
from capture._analysis.read.selection import Selection
from capture._store.index import codes

_DELAY = 1.0  # seconds


ProgressBar = Any  # a `tqdm`, which is generic only in its stubs


def progress(
    label: str,
    unit: str,
    items: Iterable[Any] | None = None,
    *,
    total: int | None = None,
    quiet: bool = False,
) -> ProgressBar:
    """A progress bar that appears only on a terminal, and only once the work has taken a moment."""
    units: dict[str, Any] = {"unit": f" {unit}", "unit_scale": unit == "records"}
    return tqdm(items, label, total, leave=False, delay=_DELAY, disable=quiet or None, **units)


RECORDS_AT_ONCE = 500_000


def tap_groups(names: Sequence[str], counts: Mapping[str, int]) -> list[list[str]]:
    """The names in their order, in groups that have a bounded number of records."""
    group = np.cumsum([counts[name] for name in names], dtype=np.int64) // RECORDS_AT_ONCE
    return [[names[place] for place in places] for places in rows_by(group)]


def selections(run: Run, names: Sequence[str], where: Mapping[str, Any], *extra: str) -> Iterator[Selection]:
    """One selection for each tap that has a matching record, by name."""
    counts = run._catalog.count(run._query(names, where))
    with progress("Exporting", "records", total=counts.total()) as bar:
        for taps in tap_groups(sorted(counts), counts):
            selection = run._select(taps, where, *extra)
            positions, choices = codes(selection.table["name"])
            tap = np.argsort(sorted(range(len(choices)), key=choices.__getitem__))[positions]
            for rows in rows_by(tap):
                yield selection.take(rows)
                bar.update(len(rows))

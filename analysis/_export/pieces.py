"""A run's records in order, a few taps at a time, so that memory holds only a part of its index."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from capture._analysis._columns import rows_by
from capture._analysis._progress import progress
from capture._analysis._run import Run
from capture._analysis._selection import Selection
from capture._store.index import codes

_RECORDS_AT_ONCE = 500_000


def selections(run: Run, names: Sequence[str], where: Mapping[str, Any], *extra: str) -> Iterator[Selection]:
    """One selection for each tap that has a matching record, by name."""
    overview = run.overview(names, **where)
    with progress("Exporting", "records", total=int(overview["records"].sum())) as bar:
        for _, taps in overview.groupby(overview["records"].cumsum().to_numpy() // _RECORDS_AT_ONCE):
            selection = run._select(list(taps["name"]), where, *extra)
            positions, choices = codes(selection.table["name"])
            tap = np.argsort(sorted(range(len(choices)), key=choices.__getitem__))[positions]
            for rows in rows_by(tap):
                yield selection.take(rows)
                bar.update(len(rows))

"""A run's taps a few at a time: a query costs as much for one tap as for many, and memory holds only so many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from capture._analysis._catalog import Query
from capture._analysis._columns import rows_by
from capture._analysis._run import Run
from capture._store.index import codes

RECORDS_AT_ONCE = 500_000


def tap_groups(runs: Iterable[Run], names: Sequence[str]) -> list[list[str]]:
    """The names in their order, in groups that have a bounded number of records in these runs together."""
    counts: Counter[str] = Counter()
    for run in runs:
        for table in run._catalog.scan(Query(sorted(names)), ["name"]):
            positions, choices = codes(table["name"])
            counts.update(dict(zip(choices, np.bincount(positions).tolist(), strict=False)))
    group = np.cumsum([counts[name] for name in names], dtype=np.int64) // RECORDS_AT_ONCE
    return [[names[place] for place in places] for places in rows_by(group)]

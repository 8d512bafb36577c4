"""Each tap's statistics over a whole run, in bounded memory."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from capture._analysis._history import History
from capture._analysis._run import Run
from capture._core.errors import CaptureWarning
from capture._core.record import MODES


def totals(run: Run, names: Sequence[str], where: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """One row for each tap and mode, of all elements of its records together."""
    history = History(run, names, where, passes=1)
    history.update()
    if left_out := sorted(history.fingerprinted):
        more = f" and {len(left_out) - 5} more" * (len(left_out) > 5)
        message = (
            f"Fingerprints have no statistics, so those of {', '.join(map(repr, left_out[:5]))}{more} are "
            "left out. `capture show` prints them."
        )
        warnings.warn(message, CaptureWarning, stacklevel=2)
    for name, mode in sorted(history.trends, key=lambda key: (key[0], MODES.index(key[1]))):
        total = history.trends[name, mode].total()
        yield {
            "name": name,
            "mode": mode,
            **{key: int(total[key][0]) for key in ("records", "count")},
            **{key: float(total[key][0]) for key in ("min", "max", "mean", "std")},
            **{key: int(total[key][0]) for key in ("zeros", "nans", "infs")},
        }

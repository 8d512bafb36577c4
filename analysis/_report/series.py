"""A tap's statistics over steps, as its plots draw them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from capture._analysis._history import POINTS, History
from capture._analysis._report.packing import Document, rounded
from capture._analysis._run import Run
from capture._analysis._trend import EMPTY, Trend

#: This many replicas have a line of their own. The last line also takes all further ones.
LANES = 8

_NORMS, _MEANS = ("l2_low", "l2_high"), ("mean_low", "mean_high")


def history_of(run: Run) -> History:
    """A history, still empty, that keeps what the page needs."""
    return History(run, lanes=LANES, extremes=True, tolerant=True)


def series(history: History, label: str, mode: str, lane_points: int = POINTS) -> Document:
    """`lanes` has the replicas, and `all` has them merged. A lone lane's points are those of `all`."""
    trend, lanes, tap = history.trends[label, mode], history.lanes[label, mode], history.taps[label]
    total = trend.total()
    # A few more digits where the mean dwarfs the spread, or the line would be drawn in stairs.
    digits = 9 if np.abs(total["mean"][0]) / 100 > total["std"][0] else 5
    return {
        "mode": mode,
        "placed": bool(total["placed"][0]),
        "replicas": [*sorted(lanes), *range(LANES, history.replicas if LANES - 1 in lanes else 0)],
        "total": points(total, digits, ()),
        "all": points(trend, digits, (*_NORMS, *_MEANS) if tap.is_loss else _NORMS),
        "lanes": [
            {
                "first": lane,
                "last": history.replicas - 1 if lane == LANES - 1 else lane,
                "points": points(EMPTY.plus(lanes[lane], lane_points), digits, (*_NORMS, *_MEANS))
                if len(lanes) > 1
                else None,
            }
            for lane in sorted(lanes)
        ],
    }


def points(trend: Trend, digits: int, extremes: Iterable[str]) -> Document:
    """One list for each column. Steps are given as distances from a point's `first`, which packs well."""
    first, found = trend["first_step"], trend.extremes
    with np.errstate(all="ignore"):
        columns = {
            "x": trend["at"],
            "until": trend["until"] - trend["at"],
            "first": first - trend["at"],
            "last": trend["last_step"] - first,
            "nonfinite_step": found.nonfinite_step - first,
            "faulty_step": trend["faulty_step"] - first,
            "l2": trend["l2_sum"] / found.measured,
            **{key: trend[key] for key in ("records", "count", "zeros", "nans", "infs")},
            **{key: trend[key] for key in ("mean", "std", "min", "max")},
        }
    if trend["records"].max() > 1:
        for name in ("min", "max", *extremes):
            columns |= {name: found.value(name), f"{name}_step": found.step(name) - first}
    return dict(zip(columns, rounded(np.array(list(columns.values())), digits), strict=True))

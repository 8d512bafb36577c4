"""The overview's maps, which have a row for each layer and a column for each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from capture._analysis._history import History
from capture._analysis._report.packing import Document, rounded
from capture._analysis._roles import Role
from capture._analysis._trend import Trend
from capture._core.record import Array

_CELLS, _FEWEST_COLUMNS = 40_000, 160
_KINDS = (
    ("Weight gradients", "l2", Role.WEIGHT_GRADIENT),
    ("Output gradients", "l2", Role.GRADIENT),
    ("Activations", "rms", Role.ACTIVATION),
    ("Updates", "l2", Role.UPDATE),
    ("Weights", "rms", Role.WEIGHT),
    ("Taps", "rms", Role.UNKNOWN),
)


@dataclass(frozen=True)
class LayerMap:
    measure: str
    mode: str
    labels: list[str]


def layer_maps(history: History) -> dict[str, LayerMap]:
    """The maps that this run has taps for, by title."""
    found = {}
    for title, measure, role in _KINDS:
        for mode in ("train", "other", "eval", "predict"):
            labels = [
                label
                for label, tap in history.taps.items()
                if tap.role is role and not tap.is_loss and (label, mode) in history.trends
            ]
            if labels:
                # Biases would stripe the map, and backward taps come last layer first.
                labels = [label for label in labels if not history.taps[label].is_bias] or labels
                if role is Role.GRADIENT:
                    labels.reverse()
                labels.sort(key=lambda label: history.sources[label][1])
                found[title] = LayerMap(measure, mode, labels)
                break
    return found


def cells(history: History, layers: LayerMap) -> Document:
    trends = [history.trends[label, layers.mode] for label in layers.labels]
    starts = grid(trends, max(_CELLS // len(trends), _FEWEST_COLUMNS))
    return {
        "measure": layers.measure,
        "mode": layers.mode,
        "placed": any(trend["placed"].any() for trend in trends),
        "x": starts.astype(np.int64).tolist(),
        "end": int(max(trend["until"].max() for trend in trends)),
        "rows": [
            {"name": label, **_row(trend, starts, layers.measure)}
            for label, trend in zip(layers.labels, trends, strict=True)
        ],
    }


def grid(trends: Sequence[Trend], most: int) -> Array:
    """The first steps of at most `most` columns, evenly spread, in each of which some trend has a point."""
    steps = np.unique(np.concatenate([trend["at"] for trend in trends]))
    if len(steps) > most:
        steps = np.unique(
            steps[np.searchsorted(steps, np.linspace(steps[0], steps[-1], most, endpoint=False))]
        )
    return steps


def in_columns(trend: Trend, starts: Array) -> tuple[Array, Trend]:
    """The columns of a grid in which a trend has points, and those points merged."""
    columns, firsts = np.unique(np.searchsorted(starts, trend["at"], "right") - 1, return_index=True)
    return columns, trend.merged(firsts)


def _row(trend: Trend, starts: Array, measure: str) -> Document:
    """Columns as in `series.points`."""
    used, trend = in_columns(trend, starts)
    first, found = trend["first_step"], trend.extremes
    columns = {
        "column": used,
        "first": first - starts[used],
        "last": trend["last_step"] - first,
        "nonfinite_step": found.nonfinite_step - first,
        "faulty_step": trend["faulty_step"] - first,
        **{key: trend[key] for key in ("records", "nans", "infs")},
        **{side: found.value(f"{measure}_{side}") for side in ("low", "high")},
        **{f"{side}_step": found.step(f"{measure}_{side}") - first for side in ("low", "high")},
    }
    return dict(zip(columns, rounded(np.array(list(columns.values()))), strict=True))

"""The data of the page's plots: a tap's statistics over steps, the maps of layers by steps, and distributions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from capture._analysis.page import Document, rounded
from capture._analysis.read.columns import has_value, numbers, of_text
from capture._analysis.read.history import POINTS, History
from capture._analysis.read.roles import Role
from capture._analysis.read.run import Run
from capture._analysis.read.selection import Selection
from capture._analysis.read.summaries import binned, histograms_of
from capture._analysis.read.trend import EMPTY, HEAD, Trend
from capture._core.record import Array
from capture._core.statistics import bin_edges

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
            columns[f"{name}_replica"] = found.replica(name)
    return dict(zip(columns, rounded(np.array(list(columns.values())), digits), strict=True))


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


def cells(
    history: History, layers: LayerMap, *, coarse: bool = False, zoomed: Mapping[str, Trend] | None = None
) -> Document:
    """A column for each point of the trends, or fewer in a `coarse` map of many rows, which is quick to draw.

    `zoomed` has each label's trend of only some steps, to be drawn in place of the history's.
    """
    whole = [history.trends[label, layers.mode] for label in layers.labels]
    trends = whole if zoomed is None else [zoomed[label] for label in layers.labels]
    finest = 2 * (POINTS + HEAD)  # rows need not share their steps
    starts = grid(trends, min(max(_CELLS // len(trends), _FEWEST_COLUMNS), finest) if coarse else finest)
    return {
        "measure": layers.measure,
        "mode": layers.mode,
        "placed": any(trend["placed"].any() for trend in whole),
        "extent": [int(min(t["at"][0] for t in whole)), int(max(t["until"].max() for t in whole))],
        "x": starts.astype(np.int64).tolist(),
        "end": int(max(trend["until"].max() for trend in trends if len(trend))),
        "rows": [
            {"name": label, **(_row(trend, starts, layers.measure) if len(trend) else {"first": []})}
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
    """Columns as in `points`."""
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
        **{f"{side}_replica": found.replica(f"{measure}_{side}") for side in ("low", "high")},
    }
    return dict(zip(columns, rounded(np.array(list(columns.values()))), strict=True))


_STEPS = 6
_BINS = 48
_EVEN_BINS_REACH = 50  # where the sizes differ by more than this between steps, even bins hide the small ones


def sampled_steps(trend: Trend) -> list[int]:
    """A few steps from the first to the latest. All but the latest have values, if any step has."""
    kept = trend["kept_step"][~np.isnan(trend["kept_step"])]
    steps = kept if len(kept) else trend["first_step"]
    spread = steps[np.linspace(0, len(steps) - 1, _STEPS).round().astype(int)]
    return sorted(set(map(int, [*spread, trend["last_step"].max()])))


def distribution(selection: Selection, trend: Trend) -> Document | None:
    """One histogram for each step of the selection, over all of that step's records."""
    selection = selection.take(np.flatnonzero(of_text(selection.table, "dtype", "string".__ne__)))
    kept = has_value(selection.table)
    stored = selection.table["histogram"].is_valid().to_numpy(zero_copy_only=False)
    usable, step = kept if kept.any() else stored, numbers(selection.table, "step")
    # The values of some replicas may have given way, and the others' would pass for the whole step's.
    selection = selection.take(np.flatnonzero(~np.isin(step, step[~usable])))
    steps, group = np.unique(numbers(selection.table, "step"), return_inverse=True)
    if not len(steps) or trend["count"].sum() <= trend["records"].sum():
        return None
    near = trend.part(np.isin(trend["kept_step"], steps) & (trend["finite"] > 0))
    edges = _even_edges(near) if kept.any() and len(near) else None
    if edges is None:
        found, known = histograms_of(selection)
    else:
        found, known = binned(
            selection, np.arange(len(selection)), partial(_even_counts, edges), len(edges) - 1
        )
    counts = np.zeros((len(steps), found.shape[1]))
    np.add.at(counts, group, found)
    counts[group[~known]] = 0
    filled, used = counts.any(axis=1), np.flatnonzero(counts.any(axis=0))
    if not len(used):
        return None
    counts, bins = counts[filled], slice(used[0], used[-1] + 1)
    shown = {
        "steps": steps[filled].tolist(),
        "records": int(np.bincount(group).max()),
        "shares": rounded(counts[:, bins] / counts.sum(axis=1)[:, None], 3),
    }
    if edges is not None:
        return shown | {"centers": rounded((edges[:-1] / 2 + edges[1:] / 2)[bins], 7)}
    lower, upper = (side[bins] for side in bin_edges())
    return shown | {"lower": rounded(lower, 3), "upper": rounded(upper, 3)}


def _even_counts(edges: Array, stack: Array) -> Array:
    with np.errstate(invalid="ignore"):
        values = ((np.abs(value) if value.dtype.kind == "c" else value).astype(np.float64) for value in stack)
        return np.array(
            [np.histogram(v[np.isfinite(v)], len(edges) - 1, (edges[0], edges[-1]))[0] for v in values]
        )


def _even_edges(trend: Trend) -> Array | None:
    low, high = trend["min"].min(), trend["max"].max()
    sizes = np.maximum(-trend["min"], trend["max"])
    if not sizes.any() or sizes.max() / _EVEN_BINS_REACH > min(sizes[sizes > 0].min(), 1e298):
        return None
    if high - low <= 1e-9 * sizes.max():
        low, high = low - sizes.max() / 2, high + sizes.max() / 2
    return np.linspace(low, high, _BINS + 1)

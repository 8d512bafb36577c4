"""How a tap's values are distributed at a few of its steps."""

from __future__ import annotations

from functools import partial

import numpy as np

from capture._analysis._columns import numbers, of_text
from capture._analysis._report.packing import Document, rounded
from capture._analysis._selection import Selection
from capture._analysis._summaries import binned, histograms_of
from capture._analysis._trend import Trend
from capture._core.record import Array
from capture._core.statistics import bin_edges

_STEPS = 6
_BINS = 48
_EVEN_BINS_REACH = 50  # where the sizes differ by more than this between steps, even bins hide the small ones


def sampled_steps(trend: Trend) -> list[int]:
    """A few steps from the first to the latest. They have values, if any step has."""
    kept = trend["kept_step"][~np.isnan(trend["kept_step"])]
    steps = kept if len(kept) else trend["first_step"]
    return sorted(set(map(int, steps[np.linspace(0, len(steps) - 1, _STEPS).round().astype(int)])))


def distribution(selection: Selection, trend: Trend) -> Document | None:
    """One histogram for each step of the selection, over all of that step's records."""
    selection = selection.take(np.flatnonzero(of_text(selection.table, "dtype", "string".__ne__)))
    kept = of_text(selection.table, "kind", "stats".__ne__)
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

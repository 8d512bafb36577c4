"""What the report shows of a few steps of each tap: how its values are distributed, and pictures of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from analysis._backward import label
from analysis._columns import numbers, of_text
from analysis._history import History
from analysis._progress import progress
from analysis._report import pictures
from analysis._report.packing import rounded
from analysis._roles import Role
from analysis._selection import Selection
from analysis._summaries import histograms_of
from analysis._trend import Trend
from capture._core.errors import StoreError
from capture._core.record import Array
from capture._core.statistics import bin_edges
from capture._store.index import codes

_STEPS = 6
_BINS = 48
_EVEN_BINS_REACH = 50  # where the sizes differ by more than this between steps, even bins hide the small ones
_PICTURE_CELLS = 1_000_000  # in the whole page


def samples(history: History) -> dict[tuple[str, str], dict[str, Any]]:
    """By name and mode: `dtype`, `shape`, `distribution` and `pictures`. Damage is noted in `history`."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    cells = _PICTURE_CELLS
    selections = dict(_selections(history))
    # Attention is what people open the report to look at, so it has first call on the room for pictures.
    attention = {
        name
        for name, tap in history.taps.items()
        if tap.role is Role.ATTENTION or "attention" in name.lower()
    }
    keys = sorted(selections, key=lambda key: (key[0] not in attention, key[1] != "train"))
    for name, mode in progress("Sampling", "taps", keys):
        selection, tap = selections.pop((name, mode)), history.taps[name]
        first = selection.table.select(["dtype", "shape"]).slice(0, 1).to_pylist()[0]
        sample = found[name, mode] = first | {"distribution": None, "pictures": []}
        if first["dtype"] == "string":
            continue
        try:
            sample["distribution"] = _distribution(selection, history.trends[name, mode])
            if cells > 0 and not tap.is_loss:
                sample["pictures"], used = pictures.of(selection, tap.role)
                cells -= used
        except StoreError as error:
            history.unreadable[name] = str(error)
    return found


def _selections(history: History) -> Iterator[tuple[tuple[str, str], Selection]]:
    """Taps mostly share their steps, and then one query serves them all."""
    alike = defaultdict(list)
    for (series, mode), trend in history.trends.items():
        name, backward = history.sources[series]
        steps = trend["kept_step"][~np.isnan(trend["kept_step"])]
        steps = steps if len(steps) else trend["first_step"]
        chosen = np.unique(steps[np.linspace(0, len(steps) - 1, _STEPS).round().astype(int)])
        alike[mode, backward, tuple(chosen.astype(int).tolist())].append(name)
    for (mode, backward, wanted), names in alike.items():
        where = {"mode": mode, "step": wanted, "backward": history.passes_of(backward)}
        selection = history.run._select(names, where, "histogram")
        positions, choices = codes(selection.table["name"])
        for code in np.unique(positions):
            yield (label(choices[code], backward), mode), selection.take(np.flatnonzero(positions == code))


def _distribution(selection: Selection, trend: Trend) -> dict[str, Any] | None:
    kept = of_text(selection.table, "kind", "stats".__ne__)
    binned = selection.table["histogram"].is_valid().to_numpy(zero_copy_only=False)
    selection = selection.take(np.flatnonzero(kept if kept.any() else binned))
    steps, group = np.unique(numbers(selection.table, "step"), return_inverse=True)
    if not len(steps) or trend["count"].sum() <= trend["records"].sum():
        return None
    near = trend.part(np.isin(trend["kept_step"], steps) & (trend["finite"] > 0))
    edges = _even_edges(near) if kept.any() and len(near) else None
    if edges is None:
        counts = np.zeros((len(steps), len(bin_edges()[0])))
        np.add.at(counts, group, histograms_of(selection))
    else:
        counts = np.zeros((len(steps), len(edges) - 1))
        for rows, stack in selection.stacks(np.arange(len(selection))):
            for row, value in zip(rows, stack, strict=True):
                with np.errstate(invalid="ignore"):
                    value = (np.abs(value) if value.dtype.kind == "c" else value).astype(np.float64)
                counts[group[row]] += np.histogram(
                    value[np.isfinite(value)], len(edges) - 1, (edges[0], edges[-1])
                )[0]
    filled, used = counts.any(axis=1), np.flatnonzero(counts.any(axis=0))
    if not len(used):
        return None
    counts, bins = counts[filled], slice(used[0], used[-1] + 1)
    shown = {
        "steps": steps[filled].tolist(),
        "shares": rounded(counts[:, bins] / counts.sum(axis=1)[:, None], 3),
    }
    if edges is not None:
        return shown | {"centers": rounded((edges[:-1] / 2 + edges[1:] / 2)[bins], 7)}
    lower, upper = (side[bins] for side in bin_edges())
    return shown | {"lower": rounded(lower, 3), "upper": rounded(upper, 3)}


def _even_edges(trend: Trend) -> Array | None:
    low, high = trend["min"].min(), trend["max"].max()
    sizes = np.maximum(-trend["min"], trend["max"])
    if not sizes.any() or sizes.max() / _EVEN_BINS_REACH > min(sizes[sizes > 0].min(), 1e298):
        return None
    if high - low <= 1e-9 * sizes.max():
        low, high = low - sizes.max() / 2, high + sizes.max() / 2
    return np.linspace(low, high, _BINS + 1)

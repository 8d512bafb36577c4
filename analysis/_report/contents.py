"""The data that the page's scripts draw."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from analysis._backward import PASSES, label
from analysis._checks.finding import Finding
from analysis._history import History
from analysis._progress import progress
from analysis._report.packing import packed, rounded
from analysis._report.samples import samples
from analysis._roles import Role
from analysis._trend import EMPTY, Trend
from capture._core.record import MODES, Array

LANES = 8

_LANE_POINTS, _MAP_COLUMNS, _SPARK_POINTS = 128, 160, 24
_MAPS = (
    ("Weight gradients", "L2 norm", Role.WEIGHT_GRADIENT),
    ("Output gradients", "L2 norm", Role.GRADIENT),
    ("Activations", "RMS", Role.ACTIVATION),
    ("Updates", "L2 norm", Role.UPDATE),
    ("Weights", "RMS", Role.WEIGHT),
    ("Taps", "RMS", Role.UNKNOWN),
)


def contents(history: History, findings: Sequence[Finding], idle_rules: Sequence[str]) -> dict[str, Any]:
    run, sampled = history.run, samples(history)
    taps = []
    for name, tap in progress("Drawing", "taps", history.taps.items()):
        role = Role.LOSS if tap.is_loss else tap.role
        modes = [mode for mode in MODES if (name, mode) in history.trends]
        series = [_series(history, name, mode) | sampled.get((name, mode), {}) for mode in modes]
        spark = _spark(history.trends[name, modes[0]], role)
        taps.append({"name": name, "role": role.value, "spark": spark, "packed": packed(series)})
    return {
        "title": run.path.rstrip("/").replace("\\", "/").rpartition("/")[2],
        "state": run._inventory.state,
        "facts": list(_facts(history)),
        "dropped": sorted(run.dropped.items()),
        "unreadable": sorted(history.unreadable.items()),
        "findings": [
            dataclasses.asdict(finding) | {"name": label(finding.name, min(finding.backward, PASSES - 1))}
            for finding in findings
        ],
        "idleRules": idle_rules,
        "missing": run._catalog.inventory.missing_files(),
        "maps": list(_maps(history)),
        "taps": taps,
    }


def _facts(history: History) -> Iterator[str]:
    if train := [trend for (_, mode), trend in history.trends.items() if mode == "train"]:
        first, last = min(trend["at"][0] for trend in train), max(trend["until"][-1] for trend in train)
        yield f"training steps {first:,.0f} to {last:,.0f}"
    yield f"{history.records:,} records"
    if history.replicas > 1:
        yield f"{history.replicas} replicas"
    if history.run.attempts > 1:
        yield f"{history.run.attempts} attempts"


def _series(history: History, name: str, mode: str) -> dict[str, Any]:
    trend, total = history.trends[name, mode], history.trends[name, mode].total()
    # A few more digits where the mean dwarfs the spread, or the line would be drawn in stairs.
    digits = 8 if np.abs(total["mean"][0]) / 100 > total["std"][0] else 5
    norms = {"l2": trend.l2, "l2_min": trend["l2_min"], "l2_max": trend["l2_max"]}
    with np.errstate(all="ignore"):
        shares = {key: rounded(trend[key] / trend["count"], 3) for key in ("zeros", "nans", "infs")}
    return {
        "mode": mode,
        "axis": "step"
        if mode == "other"
        else "training step"
        if mode == "train" or total["placed"][0]
        else f"{mode} step",
        "span": int((trend["until"] - trend["at"]).max()) + 1,
        "x": trend["at"].astype(np.int64).tolist(),
        **{key: rounded(trend[key], digits) for key in ("mean", "std", "min", "max")},
        **{key: rounded(np.where(trend["finite"] > 0, norm, np.nan), digits) for key, norm in norms.items()},
        **shares,
        "total": {
            **{key: int(total[key][0]) for key in ("records", "first_step", "last_step", "nans", "infs")},
            **{key: rounded(total[key])[0] for key in ("mean", "std", "min", "max")},
            "zeros": rounded(total.zero_share)[0],
        },
        "replicas": list(_replicas(history.lanes[name, mode], history.replicas, digits)),
    }


def _replicas(lanes: dict[int, Trend], replicas: int, digits: int) -> Iterator[dict[str, Any]]:
    for lane in sorted(lanes) if len(lanes) > 1 else ():
        trend = EMPTY.plus(lanes[lane], _LANE_POINTS)
        several = lane == LANES - 1 and replicas > LANES
        yield {
            "label": f"replicas {lane} to {replicas - 1}" if several else f"replica {lane}",
            "x": trend["at"].astype(np.int64).tolist(),
            "l2": rounded(np.where(trend["finite"] > 0, trend.l2, np.nan), digits),
            "mean": rounded(trend["mean"], digits),
        }


def _spark(trend: Trend, role: Role) -> Any:
    """Heights from 0 to 100."""
    line = _columns(
        trend, trend["mean"] if role is Role.LOSS else trend.rms, _grid([trend], _SPARK_POINTS), np.fmax
    )
    line = line[np.isfinite(line)]
    line /= 2  # so that the range stays finite
    if not len(line) or np.ptp(line) <= 1e-6 * np.abs(line).max():
        return [50] * len(line)
    return ((line - line.min()) / np.ptp(line) * 100).round().astype(int).tolist()


def _maps(history: History) -> Iterator[dict[str, Any]]:
    for title, unit, role in _MAPS:
        for mode in ("train", "other", "eval", "predict"):
            names = [
                name
                for name, tap in history.taps.items()
                if tap.role is role and not tap.is_loss and (name, mode) in history.trends
            ]
            if names:
                break
        else:
            continue
        # Biases would stripe the map, and backward taps come last layer first.
        names = [name for name in names if not history.taps[name].is_bias] or names
        if role is Role.GRADIENT:
            names.reverse()
        names.sort(key=lambda name: history.sources[name][1])
        trends = [history.trends[name, mode] for name in names]
        grid = _grid(trends, _MAP_COLUMNS)
        sizes = [_columns(t, t.rms if unit == "RMS" else t["l2_max"], grid, np.fmax) for t in trends]
        faults = np.isfinite([_columns(t, t["faulty_step"], grid, np.fmin) for t in trends])
        marks = np.select([faults, np.equal(sizes, 0)], [2, 1])  # places in `MARKS` of overview.js
        with np.errstate(divide="ignore"):
            powers = np.where(faults, np.nan, np.log10(sizes))
        body = {
            "names": names,
            "unit": unit,
            "x": grid.astype(np.int64).tolist(),
            "powers": rounded(powers, 4),
        }
        yield {"title": title, "packed": packed(body | {"marks": marks.tolist()})}


def _grid(trends: Sequence[Trend], most: int) -> Array:
    """The first steps of at most `most` columns, evenly spread, in each of which some trend has a point."""
    steps = np.unique(np.concatenate([trend["at"] for trend in trends]))
    if len(steps) > most:
        steps = np.unique(
            steps[np.searchsorted(steps, np.linspace(steps[0], steps[-1], most, endpoint=False))]
        )
    return steps


def _columns(trend: Trend, values: Array, grid: Array, merge: np.ufunc) -> Array:
    merged = np.full(len(grid), np.nan)
    merge.at(merged, np.searchsorted(grid, trend["at"], "right") - 1, values)
    return merged

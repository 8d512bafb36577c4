"""What the page shows before a tap is chosen: the run's state, its verdict and its list of taps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from capture._analysis.checks.verdict import Findings
from capture._analysis.page import Document, plots
from capture._analysis.page.findings import verdict
from capture._analysis.read.history import History
from capture._analysis.read.roles import Role
from capture._analysis.read.trend import Trend
from capture._core.record import MODES
from capture._store.workers import patched_names

_SPARK_POINTS = 24


def summary(history: History, found: Findings, findings: Sequence[Document]) -> Document:
    """`findings` are the `documents` of what was `found`."""
    run, catalog = history.run, history.run._catalog
    is_past = catalog.only is not None and catalog.only < run.attempts - 1
    return verdict(history, found) | {
        "title": run.path.rstrip("/").replace("\\", "/").rpartition("/")[2],
        "state": "an earlier attempt" if is_past else catalog.state,
        "latest": None if is_past or run.closed else _latest_time(history),
        "facts": list(_facts(history)),
        "replicas": history.replicas,
        "attempts": run.attempts,
        "opened": "all" if catalog.every_attempt and catalog.only is None else catalog.only,
        "restarts": list(_restarts(history)),
        "dropped": sorted(run.dropped.items()),
        "droppedValues": sorted(run.dropped_values.items()),
        "unreadable": sorted(history.unreadable.items()),
        "fingerprinted": history.only_fingerprinted(),
        "findings": findings,
        "missing": catalog.inventory.missing_files(),
        "maps": list(plots.layer_maps(history)),
        "taps": [_tap(history, name) for name in history.taps],
    }


def modes_of(history: History, name: str) -> list[str]:
    return [mode for mode in MODES if (name, mode) in history.trends]


def _latest_time(history: History) -> float | None:
    """When the latest record was made. Nothing else tells a killed job from one that is running."""
    steps = {int(trend["last_step"].max()) for trend in history.trends.values()}
    query = history.run._query(None, {"step": [*steps, *history.fingerprinted_steps]})
    return max(history.run._catalog.table(query, ["time"])["time"].to_pylist(), default=None)


def _restarts(history: History) -> Iterator[Document]:
    """The training steps from which the records on show are those of another attempt."""
    catalog = history.run._catalog
    for attempt in range(1, history.run.attempts) if catalog.only is None else ():
        if (step := catalog.attempts.first_step(attempt)) is not None and catalog.shows(attempt, step):
            yield {"attempt": attempt, "step": step}


def _tap(history: History, name: str) -> Document:
    tap, modes = history.taps[name], modes_of(history, name)
    return {
        "name": name,
        "role": (Role.LOSS if tap.is_loss else tap.role).value,
        "modes": modes,
        "dtype": tap.dtype,
        "spark": _spark(history.trends[name, modes[0]], "mean_high" if tap.is_loss else "rms_high"),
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
    if patched_names(history.run._catalog.files):
        yield "values were changed by capture.patch"


def _spark(trend: Trend, measure: str) -> list[int | None]:
    """Heights from 0 to 100, with `None` where there is an unexpected NaN or Inf."""
    _, trend = plots.in_columns(trend, plots.grid([trend], _SPARK_POINTS))
    line = trend.extremes.value(measure) / 2  # so that the range stays finite
    known = line[np.isfinite(line)]
    heights = np.full(len(line), 50.0)
    if len(known) and np.ptp(known) > 1e-6 * np.abs(known).max():
        heights = np.nan_to_num((line - known.min()) / np.ptp(known) * 100, nan=50, posinf=100)
    faulty = ~np.isnan(trend["faulty_step"])
    return [None if bad else round(height) for height, bad in zip(heights.tolist(), faulty, strict=True)]

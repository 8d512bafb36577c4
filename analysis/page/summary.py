"""What the page shows before a tap is chosen: the run's state, its findings and its list of taps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from capture._analysis.checks import judge
from capture._analysis.checks.rule import Finding, Rule
from capture._analysis.checks.verdict import Findings, as_json
from capture._analysis.page import Document, plots
from capture._analysis.read.columns import PASSES, label
from capture._analysis.read.history import History
from capture._analysis.read.roles import Role
from capture._analysis.read.trend import Trend
from capture._core.errors import StoreError
from capture._core.record import MODES
from capture._store.workers import patched_names

_SPARK_POINTS = 24


def findings(history: History, rules: Sequence[Rule], ignored: Callable[[Finding], bool]) -> Findings:
    """A rule that meets damage is noted in `history`."""

    def note(rule: Rule, error: Exception) -> None:
        if not isinstance(error, StoreError):
            raise error
        history.unreadable[f"the check {rule.name}"] = str(error)

    return judge(history, rules, ignored, on_error=note)


def documents(history: History, found: Findings) -> list[Document]:
    """Each finding with the address of the record that it `opens`."""
    return [
        plain | _address(history, one) for one, plain in zip(found, as_json(found)["findings"], strict=True)
    ]


def summary(history: History, found: Findings) -> Document:
    run = history.run
    return {
        "title": run.path.rstrip("/").replace("\\", "/").rpartition("/")[2],
        "state": run._catalog.state,
        "facts": list(_facts(history)),
        "dropped": sorted(run.dropped.items()),
        "unreadable": sorted(history.unreadable.items()),
        "fingerprinted": history.only_fingerprinted(),
        "findings": documents(history, found),
        "idleRules": list(found.unjudged),
        "missing": run._catalog.inventory.missing_files(),
        "maps": list(plots.layer_maps(history)),
        "taps": [_tap(history, name) for name in history.taps],
    }


def modes_of(history: History, name: str) -> list[str]:
    return [mode for mode in MODES if (name, mode) in history.trends]


def _address(history: History, finding: Finding) -> Document:
    name = label(finding.name, min(finding.backward, PASSES - 1))
    opens: Document = {
        "tap": name,
        "mode": finding.mode,
        "step": finding.step,
        "replica": finding.replica,
        "call": finding.call or None,
        "backward": finding.backward if finding.backward >= PASSES else None,
    }
    if finding.rule == "overfitting" and (passes := history.trends.get((name, "eval"))) is not None:
        # Its step is one of training, and its evidence is the validation that followed that step.
        for point in np.flatnonzero(passes["at"] == finding.step)[:1]:
            opens |= {"mode": "eval", "step": int(passes["first_step"][point])}
    return {"name": name, "opens": opens}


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

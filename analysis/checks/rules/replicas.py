"""Rules that compare replicas. They read statistics or fingerprints of a few steps, so any `keep` will do."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from capture._analysis.checks.rule import Context, Finding, Series, UnjudgedError, needs, rule
from capture._analysis.read.roles import Role
from capture._analysis.read.trend import Trend

_COMPARED = ["min", "max", "mean", "l2"]
_DRIFT = 1e-5  # of the largest element, or of the norm
_STEPS_COMPARED, _FEWEST_STEPS = 8, 4
_DRIFT_ADVICE = (
    "Create the model and the optimizer inside strategy.scope(), and let the optimizer aggregate the "
    "gradients. Under ParameterServerStrategy, workers do see different weights."
)


def replicated_weights(context: Context) -> list[Series]:
    return list(context.series(Role.WEIGHT, modes=["train"]))


def replicated_inputs(context: Context) -> list[Series]:
    # Later taps may differ by dropout alone, and a constant one is the same everywhere by right.
    layers = list(context.series(Role.INPUT, Role.PREACTIVATION, Role.ACTIVATION))
    varying = [series for series in layers if np.ptp(series.trend["l2_max"]) > 0]
    return [series for series in layers if series.tap.is_data] or varying[:1]


def fingerprinted_weights(context: Context) -> list[str]:
    return list(_latest_fingerprints(context).get("name", pd.Series()).unique())


def is_replicated(context: Context) -> bool:
    return context.history.replicas > 1


@rule(
    taps=lambda context: replicated_weights(context) or fingerprinted_weights(context),
    order=30,
    lacking=needs("weights"),
    applies=is_replicated,
    names_cause=True,
)
def replica_drift(context: Context) -> Iterator[Finding]:
    """One finding, for the first weight: what lets one weight drift does so for the rest."""
    yield from list(_drift_of_fingerprints(context)) or _drift_of_statistics(context)


def _drift_of_fingerprints(context: Context) -> Iterator[Finding]:
    if not len(latest := _latest_fingerprints(context)) or not len(
        drifting := _unequal(latest)["name"].unique()
    ):
        return
    step = _unequal(context.history.fingerprints([drifting[0]], None))["step"].iloc[0]
    message = (
        "Its copies on the replicas part here, and their fingerprints still differ. "
        f"{len(drifting)} of {latest['name'].nunique()} weights differ."
    )
    yield Finding("", drifting[0], int(step), message, _DRIFT_ADVICE, "train")


def _latest_fingerprints(context: Context) -> pd.DataFrame:
    history = context.history
    if not history.fingerprinted_steps:
        return pd.DataFrame()
    return history.fingerprints(sorted(context.fingerprinted), history.fingerprinted_steps)


def _unequal(fingerprints: pd.DataFrame) -> pd.DataFrame:
    """The records whose replicas don't all agree."""
    groups = fingerprints.groupby(["name", "step", "call"], observed=True)["fingerprint"]
    return fingerprints[groups.transform("nunique") > 1]


def _drift_of_statistics(context: Context) -> Iterator[Finding]:
    if not (weights := {series.name: series for series in replicated_weights(context)}):
        return
    # The very last step of a live run may not have come in from every worker.
    latest = {int(step) for series in weights.values() for step in series.trend["first_step"][-3:]}
    gaps = _gaps(context.history.stats(list(weights), "train", sorted(latest)))
    drifting = [series for name, series in weights.items() if gaps.get(name, 0) > _DRIFT]
    if not drifting:
        return
    series = drifting[0]

    def first_apart(trend: Trend) -> int:
        def apart(step: float) -> bool:
            return (
                _gaps(context.history.stats([series.name], "train", [int(step)])).get(series.name, 0) > _DRIFT
            )

        return bisect.bisect_left(trend["first_step"].tolist(), True, key=apart)

    point = min(first_apart(series.trend), len(series.trend) - 1)
    step = series.trend["first_step"][point]
    if point and (inside := first_apart(before := context.steps_of([(series, point - 1)])[0])) < len(before):
        step = before["first_step"][inside]
    message = (
        f"Its copies on the replicas part here, and now differ by {gaps[series.name]:.2g} of their size. "
        f"{len(drifting)} of {len(weights)} weights differ."
    )
    yield series.finding(step, message, _DRIFT_ADVICE)


@rule(taps=replicated_inputs, order=20, lacking=needs("inputs"), applies=is_replicated, names_cause=True)
def duplicate_data(context: Context) -> Iterator[Finding]:
    inputs = replicated_inputs(context)
    if (count := len(inputs[0].trend)) < _FEWEST_STEPS:
        raise UnjudgedError(f"It needs {_FEWEST_STEPS} training steps, and has {count}. Train for longer.")
    steps = inputs[0].trend["first_step"]
    steps = np.unique(steps[np.linspace(0, len(steps) - 1, _STEPS_COMPARED).astype(int)]).astype(int)
    if identical := _identical_replicas(context, inputs, steps.tolist()):
        message = f"Replicas {', '.join(map(str, identical))} got the same batch at every step compared."
        advice = (
            "Shard the data: use strategy.experimental_distribute_dataset, or in a dataset function shard by "
            "input_context.input_pipeline_id. Check that auto-sharding is not OFF."
        )
        yield inputs[0].finding(steps[0], message, advice)


def _gaps(stats: pd.DataFrame) -> dict[str, float]:
    """For each tap, how far apart its replicas are at most, as a share of its size."""
    stats = stats[(stats["nans"] == 0) & (stats["infs"] == 0)]
    groups = stats.groupby(["name", "step", "call"], observed=True)[_COMPARED]
    low, high = groups.min(), groups.max()
    peak = pd.concat([-low["min"], high["max"]], axis=1).max(axis=1)
    scales = pd.DataFrame({"min": peak, "max": peak, "mean": peak, "l2": high["l2"]})
    gap = ((high - low) / scales).max(axis=1)
    return {
        str(name): float(most) for name, most in gap.fillna(0).groupby("name", observed=True).max().items()
    }


def _identical_replicas(context: Context, inputs: Sequence[Series], steps: list[int]) -> list[int]:
    """Replicas whose inputs have the same statistics at each of these steps, though the steps differ."""
    stats = context.history.stats([series.name for series in inputs], inputs[0].mode, steps)
    stats = stats[(stats["call"] == 0) & (stats["count"] > 0)]
    table = stats.pivot_table(index="step", columns=["replica", "name"], values=_COMPARED, observed=True)
    table = table.dropna()
    if len(table) < _FEWEST_STEPS:
        return []
    alike: dict[bytes, list[int]] = {}
    for replica in table.columns.unique("replica"):
        rows = table.xs(replica, axis=1, level="replica").to_numpy()
        if len(np.unique(rows, axis=0)) > 1:
            alike.setdefault(rows.tobytes(), []).append(int(replica))
    return next((replicas for replicas in alike.values() if len(replicas) > 1), [])

"""The filter `complete=True`: the steps that every replica has delivered."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from capture._analysis._columns import mode_numbers, numbers, of_text
from capture._core.record import MODES, Array
from capture._store.workers import Status

#: What tells a record's step.
STEP_COLUMNS = ("attempt", "mode", "name", "step")
COLUMNS = (*STEP_COLUMNS, "worker", "replica")

_TRACK = ["attempt", "mode", "counter"]
_STEP, _STREAM = [*_TRACK, "step"], ["worker", "replica"]
_OTHER = MODES.index("other")


@dataclass(frozen=True, eq=False)
class StepSet:
    steps: pd.MultiIndex

    def holds(self, table: pa.Table) -> Array:
        return self.steps.get_indexer(pd.MultiIndex.from_frame(_steps_of(table))) >= 0

    def without(self, other: StepSet) -> StepSet:
        return StepSet(self.steps[other.steps.get_indexer(self.steps) < 0])

    def union(self, other: StepSet) -> StepSet:
        return StepSet(self.steps.append(other.without(self).steps))


NO_STEPS = StepSet(pd.MultiIndex.from_frame(pd.DataFrame(columns=_STEP, dtype=np.int64)))


def complete_steps(tables: Iterable[pa.Table], statuses: Sequence[Status]) -> StepSet:
    """From the `COLUMNS` of all of a run's records."""
    parts = [
        _steps_of(table).assign(**{name: numbers(table, name) for name in _STREAM}).value_counts(sort=False)
        for table in tables
    ]
    if not parts:
        return NO_STEPS
    counts = pd.concat(parts).groupby([*_STEP, *_STREAM]).sum().rename("records").reset_index()
    closed = [(status.attempt, status.worker) for status in statuses if status.state == "closed"]
    is_closed = pd.MultiIndex.from_frame(counts[["attempt", "worker"]]).isin(closed)

    # Nothing marks a step's end in the store. A replica's latest is whole if it is as large as the one before.
    streams = counts.groupby([*_TRACK, *_STREAM])
    expected = streams["records"].shift().fillna(counts.groupby(_STEP)["records"].transform("max"))
    counts["whole"] = (
        is_closed | (counts["step"] < streams["step"].transform("max")) | (counts["records"] >= expected)
    )
    counts["stream"] = streams.ngroup()
    replicas = counts.groupby(_TRACK)["stream"].transform("nunique")
    complete = counts.groupby(_STEP)["whole"].transform("sum") == replicas

    # A worker that has delivered nothing, and has not closed, has replicas that the index doesn't show.
    workers = {status.attempt: status.workers for status in statuses}
    for (attempt, _, _), track in counts.groupby(_TRACK):
        heard = {*track["worker"], *(worker for number, worker in closed if number == attempt)}
        if len(heard) < workers.get(attempt, 0):  # type: ignore[call-overload]
            complete[track.index] = False
    return StepSet(pd.MultiIndex.from_frame(counts.loc[complete, _STEP].drop_duplicates()))


def _steps_of(table: pa.Table) -> pd.DataFrame:
    mode = mode_numbers(table)
    # In this mode each tap counts its own steps.
    counter = np.where(mode == _OTHER, of_text(table, "name", hash, np.int64), 0)
    columns = (numbers(table, "attempt"), mode, counter, numbers(table, "step"))
    return pd.DataFrame(dict(zip(_STEP, columns, strict=True)), dtype=np.int64)

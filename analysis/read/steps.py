"""Which steps a run has: those that a restart did not replace, and those that every replica has delivered.

An attempt that goes back replaces all that came after the step where it began, and one that begins beyond what a
killed attempt had stored leaves a gap. Workers' ledgers say where each began and how far it got. `catalog` asks here
on behalf of every reader.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from capture._analysis.read.columns import mode_numbers, numbers, of_text
from capture._core.record import MODES, Array
from capture._store.workers import Status, WorkerKey

ATTEMPT_COLUMNS = ("name", "mode", "step", "attempt", "train_step")

_TRAIN, _OTHER = MODES.index("train"), MODES.index("other")


class Attempts:
    """Of one snapshot of a run.

    Args:
        recorded: the attempts that have records.
        scan: gives the `ATTEMPT_COLUMNS` of one attempt's records.
    """

    def __init__(
        self, statuses: Sequence[Status], recorded: Iterable[int], scan: Callable[[int], Iterable[pa.Table]]
    ) -> None:
        self._statuses, self._scan = statuses, scan
        #: For each attempt whose ledgers tell it, its first training step.
        self.first_steps: dict[int, int] = {}
        for status in statuses:
            if status.ledger and (first := status.ledger.first_step) is not None:
                self.first_steps[status.attempt] = min(first, self.first_steps.get(status.attempt, first))
        self._numbers = sorted({*recorded, *self.first_steps})
        self._recorded: dict[int, _RecordedSteps] = {}
        self._lock = threading.RLock()

    def has_later(self, attempt: int) -> bool:
        return any(number > attempt for number in self._numbers)

    def replaced(self, attempt: int, table: pa.Table) -> Array:
        """Which of this attempt's records a later one has replaced."""
        found = np.zeros(len(table), bool)
        if (cut := self.cut(attempt)) is not None:
            # What was validated after a training step goes with it: those weights were thrown away.
            found = (
                np.where(mode_numbers(table) == _TRAIN, numbers(table, "step"), numbers(table, "train_step"))
                >= cut
            )
        for number in self._numbers:
            if number > attempt:
                found |= self._steps_of(number).repeat(table)
        return found

    def cut(self, attempt: int) -> int | None:
        """The training step from which later attempts have replaced this one, if any has trained."""
        return min((first for number, first in self.first_steps.items() if number > attempt), default=None)

    def first_step(self, attempt: int) -> int | None:
        """The training step at which it began, if it has trained."""
        return self.first_steps[attempt] if attempt in self.first_steps else self._steps_of(attempt).first

    def gaps(self, indexed: Mapping[WorkerKey, int]) -> list[range]:
        """The training steps that a killed worker ran and did not store, and that no later attempt ran again.

        `indexed` has, for each worker, the step after the last that it has a record of.
        """
        gaps: list[range] = []
        killed: list[Status] = []  # since the last attempt that trained
        began = 0
        for attempt in sorted({status.attempt for status in self._statuses}):
            own = [status for status in self._statuses if status.attempt == attempt]
            first = self.first_steps.get(attempt)
            if first is None and (killed or gaps):
                first = self._steps_of(attempt).first
            if first is not None:
                # A job that only goes on counting leaves out no step, though the one before it may have been cut short.
                continues = attempt not in self.first_steps or all(
                    s.ledger and s.ledger.continues for s in own
                )
                stored = (_stored_until(status, indexed, began, continues) for status in killed)
                gaps = [range(gap.start, min(gap.stop, first)) for gap in gaps]
                gaps = list(filter(None, [*gaps, range(min(stored, default=first), first)]))
                killed, began = [], first
            began = max([began, *(_stored_until(s, indexed, began, True) for s in own if s.state != "open")])
            killed += [status for status in own if status.state == "open" and _tells_its_steps(status)]
        return gaps

    def _steps_of(self, attempt: int) -> _RecordedSteps:
        with self._lock:
            if attempt not in self._recorded:
                self._recorded[attempt] = _RecordedSteps(self._scan(attempt))
            return self._recorded[attempt]


def _stored_until(status: Status, indexed: Mapping[WorkerKey, int], began: int, in_part: bool) -> int:
    """The first training step that a worker did not store whole, or with `in_part`, at all."""
    recorded = indexed.get((status.attempt, status.worker), began)
    if status.ledger is None:
        return recorded
    whole = status.ledger.next_steps.get("train", began)
    return max(whole, recorded) if in_part else whole


def _tells_its_steps(status: Status) -> bool:
    """Formats 1 and 2 have no ledger. Their records show how far a worker got only if it recorded every step."""
    options = status.options or {}
    return status.ledger is not None or (
        options.get("every"),
        options.get("steps"),
        options.get("flight"),
    ) == (1, None, None)


class _RecordedSteps:
    """The steps that one attempt recorded. Without a ledger, they are all that it is known to have run again."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        train, rest = [np.empty(0, np.int64)], []
        for table in tables:
            training = mode_numbers(table) == _TRAIN
            train.append(pd.unique(numbers(table, "step")[training]))
            if not training.all():
                rest.append(_keys(table.filter(~training)).unique())
        self._train = np.sort(pd.unique(np.concatenate(train)))
        self._rest = rest[0].append(rest[1:]).unique() if rest else None
        self.first = int(self._train[0]) if len(self._train) else None

    def repeat(self, table: pa.Table) -> Array:
        """Which of an earlier attempt's records are of these steps."""
        training = mode_numbers(table) == _TRAIN
        found = np.zeros(len(table), bool)
        if len(self._train):
            step, after = numbers(table, "step"), numbers(table, "train_step")
            again = self._train.take(np.searchsorted(self._train, step), mode="clip") == step
            found = np.where(training, again, (self._train[0] <= after) & (after <= self._train[-1]))
        if self._rest is not None and not training.all():
            found[~training] |= self._rest.get_indexer(_keys(table.filter(~training))) >= 0
        return found


def _keys(table: pa.Table) -> pd.MultiIndex:
    """Outside training, steps may be counted from 0 again, so it takes `train_step` too to name one."""
    mode = mode_numbers(table)
    counter = np.where(mode == _OTHER, of_text(table, "name", str, object), "")
    return pd.MultiIndex.from_arrays([mode, counter, numbers(table, "train_step"), numbers(table, "step")])


#: What tells a record's step.
STEP_COLUMNS = ("attempt", "mode", "name", "step")
COMPLETE_COLUMNS = (*STEP_COLUMNS, "worker", "replica")

_TRACK = ["attempt", "mode", "counter"]
_STEP, _STREAM = [*_TRACK, "step"], ["worker", "replica"]


@dataclass(frozen=True, eq=False)
class StepSet:
    """Some steps, each known by its attempt, its mode and its number."""

    steps: pd.MultiIndex

    def holds(self, table: pa.Table) -> Array:
        return self.steps.get_indexer(pd.MultiIndex.from_frame(_step_keys(table))) >= 0

    def without(self, other: StepSet) -> StepSet:
        return StepSet(self.steps[other.steps.get_indexer(self.steps) < 0])

    def union(self, other: StepSet) -> StepSet:
        return StepSet(self.steps.append(other.without(self).steps))


NO_STEPS = StepSet(pd.MultiIndex.from_frame(pd.DataFrame(columns=_STEP, dtype=np.int64)))


def complete_steps(tables: Iterable[pa.Table], statuses: Sequence[Status]) -> StepSet:
    """From the `COMPLETE_COLUMNS` of all of a run's records."""
    parts = [
        _step_keys(table).assign(**{name: numbers(table, name) for name in _STREAM}).value_counts(sort=False)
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


def _step_keys(table: pa.Table) -> pd.DataFrame:
    mode = mode_numbers(table)
    # In this mode each tap counts its own steps.
    counter = np.where(mode == _OTHER, of_text(table, "name", hash, np.int64), 0)
    columns = (numbers(table, "attempt"), mode, counter, numbers(table, "step"))
    return pd.DataFrame(dict(zip(_STEP, columns, strict=True)), dtype=np.int64)

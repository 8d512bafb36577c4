"""Lines up the records of two runs, one tap at a time, and finds the first that differs."""

from __future__ import annotations

import itertools
import math
import numbers
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd

from analysis import _roles
from analysis._catalog import Query
from analysis._diff import replicas
from analysis._diff.result import Diff, Difference
from analysis._diff.values import Discrepancy, Kept, compare
from analysis._opening import RunLike, as_run, matching
from analysis._progress import progress
from analysis._roles import Role
from analysis._run import Run
from capture._core.errors import CaptureWarning
from capture._core.record import MODES, Record

_COLUMNS = {
    "name": "str",
    "first_step": "Int64",
    "compared": "int64",
    "differing": "int64",
    "unmatched": "int64",
    "max_abs_error": "float64",
    "max_rel_error": "float64",
}


def diff(
    a: RunLike,
    b: RunLike,
    *,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    taps: str | Iterable[str] | None = None,
    combine: Mapping[str, replicas.Combine] | None = None,
) -> Diff:
    """Compares two runs at every tap, mode and step that both recorded.

    Args:
        a: A run, or its path.
        b: The run to compare it with, or its path.
        rtol: Elements differ when `abs(a - b) > atol + rtol * abs(b)`. Integers must be equal.
        atol: See `rtol`.
        taps: Names or globs of the taps to compare; all by default. A `*` also matches `/`.
        combine: For runs with different numbers of replicas, how to put a tap's replicas together, by name or
            glob: `"concat"`, `"sum"` or `"mean"`. By default that follows from its role and shapes.

    Returns:
        A `Diff`, whose `first` is the earliest record that differs, or `None`.

    Example:
        >>> print(capture.diff("runs/a", "runs/diverged").first)
        'dense/output' at step 2: 1 of 8 elements differ, most at [0, 0]: 20.0 and nan.
        >>> capture.diff("runs/a", "runs/diverged", taps="batch/*")
        No difference in 3 records of 1 taps (rtol=0.0001, atol=1e-05).
    """
    for label, tolerance in (("rtol", rtol), ("atol", atol)):
        if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
            raise ValueError(f"{label} must be a number, zero or more, such as 1e-4. It is {tolerance!r}.")
    for pattern, way in (combine or {}).items():
        if way not in replicas.WAYS:
            raise ValueError(f"combine has {way!r} for {pattern!r}. Use one of {', '.join(replicas.WAYS)}.")
    a, b = as_run(a), as_run(b)
    in_a, in_b = set(a.taps), set(b.taps)
    everything = in_a | in_b
    names = matching(sorted(everything), taps)
    shared = [name for name in names if name in in_a and name in in_b]
    roles = _roles_of(a, b, shared, everything)
    comparisons = []
    for name in progress("Comparing", "taps", shared):
        ways = [
            way for pattern, way in (combine or {}).items() if name == pattern or fnmatchcase(name, pattern)
        ]
        comparison = _TapComparison(
            name, roles.get(name, Role.UNKNOWN), rtol, atol, ways[0] if ways else None
        )
        for left, right in _steps(a, b, name):
            comparison.add_step(left, right)
        comparisons.append(comparison)
    comparisons.sort(key=lambda comparison: (comparison.first is None, comparison.when))
    result = Diff(
        first=comparisons[0].first if comparisons else None,
        taps=pd.DataFrame([comparison.row() for comparison in comparisons], columns=list(_COLUMNS)).astype(
            _COLUMNS
        ),
        only_a=[name for name in names if name not in in_b],
        only_b=[name for name in names if name not in in_a],
        rtol=rtol,
        atol=atol,
    )
    if names and result.first is None and not result.compared:
        message = "Nothing was compared: the runs have no tap at the same mode and step. Record both alike."
        warnings.warn(message, CaptureWarning, stacklevel=2)
    return result


def _roles_of(a: Run, b: Run, names: list[str], everything: set[str]) -> dict[str, Role]:
    """A gradient's role depends on that of the tap before the slash, which need not be among those compared."""
    wanted = {*names, *(name.removesuffix("/grad") for name in names)}
    scans = (run._catalog.scan(Query(sorted(wanted)), _roles.COLUMNS) for run in (a, b))
    rows = _roles.first_rows(itertools.chain.from_iterable(scans))
    return {name: tap.role for name, tap in _roles.describe(rows, everything).items()}


@dataclass
class _TapComparison:
    """The comparison of one tap so far."""

    name: str
    role: Role
    rtol: float
    atol: float
    way: replicas.Combine | None
    compared: int = 0
    differing: int = 0
    unmatched: int = 0
    worst: Discrepancy = field(default_factory=Discrepancy)
    first: Difference | None = None
    when: tuple[float, ...] = ()

    def add_step(self, left: list[Record], right: list[Record]) -> None:
        if not left or not right:
            self.unmatched += len(left) + len(right)
            return
        calls: dict[tuple[int, int], tuple[list[Record], list[Record]]] = defaultdict(lambda: ([], []))
        for side, records in enumerate((left, right)):
            for record in records:
                calls[record.call, record.backward][side].append(record)
        for key, (a, b) in calls.items():
            if not a or not b:
                what = "has this backward pass" if key[1] else "reached the tap this often in the step"
                message = f"Only the {'first' if a else 'second'} run {what}."
                self._note(Discrepancy(math.inf, math.inf, message), (a or left)[-1], key, None)
            elif [record.replica for record in a] == [record.replica for record in b]:
                for one, other in zip(a, b, strict=True):
                    self._note(compare(_kept(one), _kept(other), self.rtol, self.atol), one, key, one.replica)
            else:
                self._add_combined(a, b, key)

    def _add_combined(self, a: list[Record], b: list[Record], key: tuple[int, int]) -> None:
        sides = [[_kept(record) for record in records] for records in (a, b)]
        way = self.way or replicas.infer(self.role, *sides)
        one, other = (replicas.combine(values, way) for values in sides)
        if one is None or other is None:
            self.unmatched += len(a) + len(b)
            return
        error = compare(one, other, self.rtol, self.atol)
        if error.message:
            error = replace(error, message=f"{error.message} Replicas were put together by {way}.")
        self._note(error, a[0], key, None)

    def _note(self, error: Discrepancy, record: Record, key: tuple[int, int], replica: int | None) -> None:
        call, backward = key
        self.compared += 1
        self.worst = Discrepancy(
            max(self.worst.absolute, error.absolute), max(self.worst.relative, error.relative)
        )
        if error.message:
            self.differing += 1
            if self.first is None or _when(record) < self.when:
                self.first = Difference(
                    self.name, record.mode, record.step, call, replica, error.message, backward
                )
                self.when = _when(record)

    def row(self) -> tuple[object, ...]:
        step = None if self.first is None else self.first.step
        counts = self.compared, self.differing, self.unmatched
        return self.name, step, *counts, self.worst.absolute, self.worst.relative


def _when(record: Record) -> tuple[float, ...]:
    """A record's place in the order of computation. `seq` alone would do, but for replicas and restarts."""
    if record.mode == "train":
        return record.step, 0, record.attempt, record.seq
    return -math.inf if record.train_step is None else record.train_step, 1, record.attempt, record.seq


def _kept(record: Record) -> Kept:
    kept: Kept = record.stats if record.value is None else record.value  # type: ignore[assignment]
    return kept


def _steps(a: Run, b: Run, name: str) -> Iterator[tuple[list[Record], list[Record]]]:
    """Both runs' records of each step, with none for a run that lacks the step. Holds one step at a time."""
    indexes = [run.index(name) for run in (a, b)]
    for mode in MODES:
        counts = [index.loc[index["mode"] == mode, "step"].value_counts().to_dict() for index in indexes]
        left, right = (
            _whole_steps(run.records(name, mode=mode) if expected else (), expected)
            for run, expected in zip((a, b), counts, strict=True)
        )
        ahead: dict[int, list[Record]] = {}  # fills only if the runs took their steps in different orders
        for step, records in left:
            while step in counts[1] and step not in ahead:
                other, others = next(right)
                if other in counts[0]:
                    ahead[other] = others
                else:
                    yield [], others
            yield records, ahead.pop(step, [])
        for _, others in right:
            yield [], others


def _whole_steps(
    records: Iterable[Record], expected: Mapping[Any, int]
) -> Iterator[tuple[int, list[Record]]]:
    """A step's records are together in the stream, unless a loop gave several steps one number."""
    partial: dict[int, list[Record]] = defaultdict(list)
    for step, group in itertools.groupby(records, key=lambda record: record.step):
        partial[step] += group
        if len(partial[step]) == expected.get(step):
            yield step, partial.pop(step)
    yield from partial.items()

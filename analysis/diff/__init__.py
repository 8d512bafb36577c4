"""`capture.diff`: lines up the records of two runs, some taps at a time, and finds the first that differs.

`pairs` reads the records, and `values` judges them.
"""

from __future__ import annotations

import itertools
import math
import numbers
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from capture._analysis.diff.pairs import (
    RECORD,
    STEP,
    WHEN,
    Side,
    compare_pair,
    compare_pairs,
    on_what_remains,
)
from capture._analysis.diff.values import WAYS, Combine, Discrepancy, Kept, combined, compare, infer
from capture._analysis.read.catalog import Query
from capture._analysis.read.roles import ROLE_COLUMNS, Role, describe, first_rows
from capture._analysis.read.run import Run, RunLike, as_run, matching
from capture._analysis.read.sweep import progress, tap_groups
from capture._core import display
from capture._core.description import ModelDescription
from capture._core.errors import CaptureWarning
from capture._core.record import MODES, Array

NOTHING_COMPARED = (
    "Nothing was compared: the runs have no tap at the same mode and step, or what they kept of it can't be "
    "compared, such as fingerprints with statistics."
)


@dataclass(frozen=True)
class Difference:
    """A record that differs. `replica` is `None` where the replicas were put together to compare them.

    Example:
        >>> first = capture.diff("runs/a", "runs/diverged").first
        >>> first.name, first.mode, first.step, first.replica
        ('dense/output', 'train', 2, 0)
    """

    name: str
    mode: str
    step: int
    call: int
    replica: int | None
    message: str
    backward: int = 0

    def __str__(self) -> str:
        mode = "" if self.mode in ("train", "other") else f"{self.mode} "
        call = f", call {self.call}" if self.call else ""
        call += f", backward {self.backward}" if self.backward else ""
        replica = f", replica {self.replica}" if self.replica else ""
        return f"{self.name!r} at {mode}step {self.step}{call}{replica}: {self.message}"


@dataclass(frozen=True, eq=False, repr=False)
class Diff:
    """How two runs compare. `capture.diff` returns one.

    `first` is the earliest record that differs, in the order of computation, or `None`. `taps` has a row
    for each tap of both runs, and `only_a` and `only_b` name the others. `by_statistics` counts the records that
    were compared by their statistics alone, because a run did not keep their values.

    Example:
        >>> result = capture.diff("runs/a", "runs/diverged")
        >>> result.taps[["name", "compared", "differing"]].values.tolist()
        [['dense/output', 3, 1], ['batch/loss', 3, 0]]
    """

    first: Difference | None
    taps: pd.DataFrame
    only_a: list[str]
    only_b: list[str]
    rtol: float
    atol: float
    by_statistics: int = 0

    @property
    def compared(self) -> int:
        """How many records were compared."""
        return int(self.taps["compared"].sum())

    def __repr__(self) -> str:
        within = f"rtol={self.rtol:g}, atol={self.atol:g}"
        if self.first is not None:
            differing = int((self.taps["differing"] > 0).sum())
            lines = [
                f"The runs first differ in {self.first}",
                f"{differing} of {len(self.taps)} taps differ ({within}).",
            ]
        elif self.compared:
            lines = [f"No difference in {self.compared:,} records of {len(self.taps)} taps ({within})."]
        else:
            lines = [NOTHING_COMPARED]
        if self.by_statistics:
            lines.append(
                f"{self.by_statistics:,} records had no values in one run or both, so only "
                "their statistics were compared."
            )
        if unmatched := int(self.taps["unmatched"].sum()):
            lines.append(f"{unmatched:,} records had nothing to be compared with.")
        for label, names in (("first", self.only_a), ("second", self.only_b)):
            if names:
                more = f" and {len(names) - 5} more" if len(names) > 5 else ""
                lines.append(f"Only in the {label} run: {', '.join(map(repr, names[:5]))}{more}.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        first, *others = repr(self).split("\n")
        differing = self.taps[self.taps["differing"] > 0]
        rows = [
            [f"{cell:.3g}" if isinstance(cell, float) else cell for cell in row]
            for row in differing.to_numpy()
        ]
        return display.panel(
            "bad" if self.first else "good" if self.compared else "unsure",
            display.line(display.bold(first)),
            *map(display.line, others),
            *[display.table(list(differing.columns), rows)] * bool(rows),
        )


_COLUMNS = {
    "name": "str",
    "first_step": "Int64",
    "compared": "int64",
    "differing": "int64",
    "unmatched": "int64",
    "max_abs_error": "float64",
    "max_rel_error": "float64",
}
#: A row of `Side.keys`, as a named tuple.
_Row = Any


def diff(
    a: RunLike,
    b: RunLike,
    *,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    taps: str | Iterable[str] | None = None,
    combine: Mapping[str, Combine] | None = None,
) -> Diff:
    """Compares two runs at every tap, mode and step that both recorded.

    Args:
        a: A run, or its path.
        b: The run to compare it with, or its path.
        rtol: Elements differ when `abs(a - b) > atol + rtol * abs(b)`. Integers must be equal, and so must
            the bits of a value of which either run kept only a fingerprint.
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
        if way not in WAYS:
            raise ValueError(f"combine has {way!r} for {pattern!r}. Use one of {', '.join(WAYS)}.")
    a, b = as_run(a), as_run(b)
    #: The second run's name for each of its taps, by the name that the first run would give it.
    in_a, in_b = set(a.taps), _as_named_in(a, b)
    everything = in_a | in_b.keys()
    names = matching(sorted(everything), taps)
    shared = [name for name in names if name in in_a and name in in_b]
    roles = _roles_of([a, b] if all(in_b[name] == name for name in shared) else [a], shared, everything)

    def compared(some: list[str]) -> list[_TapComparison]:
        group = [
            _TapComparison(name, roles.get(name, Role.UNKNOWN), rtol, atol, _way(name, combine or {}))
            for name in some
        ]
        _compare(Side(a, some), Side(b, [in_b[name] for name in some]), group, rtol, atol)
        return group

    comparisons: list[_TapComparison] = []
    counts = a._catalog.count(Query(shared))
    of_b = b._catalog.count(Query([in_b[name] for name in shared]))
    counts.update({name: of_b[in_b[name]] for name in shared})
    with progress("Comparing", "taps", total=len(shared)) as bar:
        for some in tap_groups(shared, counts):
            comparisons += compared(some)
            bar.update(len(some))
    comparisons.sort(key=lambda comparison: (comparison.first_step is None, comparison.when))
    _in_backward_order(comparisons, a.models)
    if comparisons and comparisons[0].first_step is not None and comparisons[0].first is None:
        (comparisons[0],) = compared([comparisons[0].name])  # alone, it is told in words
    result = Diff(
        first=next((comparison.first for comparison in comparisons if comparison.first), None),
        taps=pd.DataFrame([comparison.row() for comparison in comparisons], columns=list(_COLUMNS)).astype(
            _COLUMNS
        ),
        only_a=[name for name in names if name not in in_b],
        only_b=[in_b[name] for name in names if name not in in_a],
        rtol=rtol,
        atol=atol,
        by_statistics=sum(comparison.by_statistics for comparison in comparisons),
    )
    if names and result.first is None and not result.compared:
        message = f"{NOTHING_COMPARED} Record both alike."
        warnings.warn(message, CaptureWarning, stacklevel=2)
    return result


def _as_named_in(a: Run, b: Run) -> dict[str, str]:
    """Keras numbers default names through the process, so a second model's `dense` may be `dense_3`."""

    def outline(model: ModelDescription) -> list[tuple[str, str]]:
        return [(re.sub(r"_\d+(?=/|$)", "", layer.path), layer.type) for layer in model.layers]

    renamed = {}
    for first, second in zip(a.models, b.models, strict=False):
        alike = first.prefix == second.prefix and outline(first) == outline(second)
        # Layers with the same names are the same layers, in whichever order they were called.
        if alike and first.by_path.keys() != second.by_path.keys():
            paths = dict(zip(second.by_path, first.by_path, strict=True))
            for name in b.taps:
                if layer := second.layer_of(name):
                    renamed[name] = first.prefix + paths[layer.path] + name[len(second.prefix + layer.path) :]
    found = {renamed.get(name, name): name for name in b.taps}
    return found if len(found) == len(b.taps) else {name: name for name in b.taps}


def _in_backward_order(comparisons: list[_TapComparison], models: Sequence[ModelDescription]) -> None:
    """If the runs part in weights' gradients, puts those in the order in which they were computed.

    They are recorded together, from the first layer on, as an optimizer gets them.
    """
    first = comparisons[0].when[:-1] if comparisons else ()
    gradients = list(
        itertools.takewhile(
            lambda one: one.role is Role.WEIGHT_GRADIENT and one.when and one.when[:-1] == first, comparisons
        )
    )
    places = {layer: place for place, layer in enumerate(one.name.rsplit("/", 2)[0] for one in gradients)}
    # A subclass may call its layers in another order than it made them. Of a GAN's models, the first stays first.
    called = {
        model.prefix + path: (-number, place)
        for number, model in enumerate(models)
        for place, path in enumerate(model.by_path)
    }
    comparisons[: len(gradients)] = sorted(
        gradients,
        key=lambda one: (
            called.get(layer := one.name.rsplit("/", 2)[0], (0, 0)),
            places[layer],
            -one.when[-1],
        ),
        reverse=True,
    )


def _roles_of(runs: Sequence[Run], names: list[str], everything: set[str]) -> dict[str, Role]:
    """A gradient's role depends on that of the tap before the slash, which need not be among those compared."""
    wanted = {*names, *(name.removesuffix("/grad") for name in names)}
    scans = (run._catalog.scan(Query(sorted(wanted)), ROLE_COLUMNS) for run in runs)
    rows = first_rows(itertools.chain.from_iterable(scans))
    return {name: tap.role for name, tap in describe(rows, everything).items()}


@dataclass
class _TapComparison:
    """The comparison of one tap so far."""

    name: str
    role: Role
    rtol: float
    atol: float
    way: Combine | None
    compared: int = 0
    differing: int = 0
    unmatched: int = 0
    by_statistics: int = 0
    worst: Discrepancy = field(default_factory=Discrepancy)
    first: Difference | None = None  # set for any tap that may be the runs' first to differ
    first_step: int | None = None
    when: tuple[float, ...] = ()

    def add_step(self, a: Side, b: Side, left: list[_Row], right: list[_Row]) -> None:
        """For a step whose records don't pair off."""
        calls: dict[tuple[int, int], tuple[list[_Row], list[_Row]]] = defaultdict(lambda: ([], []))
        for side, records in enumerate((left, right)):
            for record in records:
                calls[record.call, record.backward][side].append(record)
        for key, (ones, others) in calls.items():
            if not ones or not others:
                what = "has this backward pass" if key[1] else "reached the tap this often in the step"
                message = f"Only the {'first' if ones else 'second'} run {what}."
                self._note(Discrepancy(math.inf, math.inf, message), (ones or left)[-1], key, None, 0)
            elif [record.replica for record in ones] == [record.replica for record in others]:
                for one, other in zip(ones, others, strict=True):
                    error = compare_pair(a, b, one.Index, other.Index, self.rtol, self.atol)
                    self._note(error, one, key, one.replica, 2)
                    self.by_statistics += error is not None and bool(
                        a.reduced[one.Index] | b.reduced[other.Index]
                    )
            else:
                sides = on_what_remains(a, b, partial(_whole_values, (a, ones), (b, others)))
                self._note(self._combined(sides), ones[0], key, None, len(ones) + len(others))

    def _combined(self, sides: list[list[Kept]]) -> Discrepancy | None:
        way = self.way or infer(self.role, *sides)
        one, other = (combined(values, way) for values in sides)
        error = None if one is None or other is None else compare(one, other, self.rtol, self.atol)
        self.by_statistics += error is not None and (isinstance(one, dict) or isinstance(other, dict))
        if error is not None and error.message:
            error = replace(error, message=f"{error.message} Replicas were put together by {way}.")
        return error

    def _note(
        self, error: Discrepancy | None, record: _Row, key: tuple[int, int], replica: int | None, records: int
    ) -> None:
        if error is None:
            self.unmatched += records
            return
        self.add(1, bool(error.message), error.absolute, error.relative)
        if error.message and self.note_first(record):
            self.first = Difference(
                self.name, MODES[record.mode], record.step, key[0], replica, error.message, key[1]
            )

    def add(self, compared: int, differing: int, absolute: float, relative: float) -> None:
        self.compared, self.differing = self.compared + compared, self.differing + differing
        self.worst = Discrepancy(max(self.worst.absolute, absolute), max(self.worst.relative, relative))

    def note_first(self, record: _Row) -> bool:
        """Takes a record that differs, and tells whether it is the tap's earliest so far."""
        when = tuple(getattr(record, name) for name in WHEN)
        if earliest := self.first_step is None or when < self.when:
            self.first_step, self.when = record.step, when
        return earliest

    def row(self) -> tuple[object, ...]:
        counts = self.compared, self.differing, self.unmatched
        return self.name, self.first_step, *counts, self.worst.absolute, self.worst.relative


def _whole_values(*sides: tuple[Side, list[_Row]]) -> list[list[Kept]]:
    return [[run.kept(record.Index, whole=True) for record in records] for run, records in sides]


def _way(name: str, combine: Mapping[str, Combine]) -> Combine | None:
    return next(
        (way for pattern, way in combine.items() if name == pattern or fnmatchcase(name, pattern)), None
    )


def _compare(a: Side, b: Side, taps: list[_TapComparison], rtol: float, atol: float) -> None:
    """Adds the records of some taps. Steps whose records pair off go in bulk, and the others one by one."""
    keys = pd.concat([a.keys.assign(first=True), b.keys.assign(first=False)])
    first = keys["first"].to_numpy()
    step, record = (keys.groupby(columns, sort=False).ngroup().to_numpy() for columns in (STEP, RECORD))

    def in_each_run(group: Array) -> Array:
        return np.array([np.bincount(group, side)[group] for side in (first, ~first)])

    shared = in_each_run(step).all(axis=0)
    paired = np.bincount(step, (in_each_run(record) != 1).any(axis=0))[step] == 0
    for tap, count in zip(
        taps, np.bincount(keys["tap"].to_numpy()[~shared], minlength=len(taps)).tolist(), strict=True
    ):
        tap.unmatched += count

    rows_a, rows_b = (
        np.flatnonzero(paired[side])[np.argsort(record[paired & side])] for side in (first, ~first)
    )
    _add_pairs(a, b, rows_a, rows_b, taps, rtol, atol)

    steps: dict[int, tuple[list[_Row], list[_Row]]] = defaultdict(lambda: ([], []))
    for number, row in zip(step[shared & ~paired].tolist(), keys[shared & ~paired].itertuples(), strict=True):
        steps[number][not row.first].append(row)
    for left, right in steps.values():
        taps[left[0].tap].add_step(a, b, left, right)


def _add_pairs(
    a: Side, b: Side, rows_a: Array, rows_b: Array, taps: list[_TapComparison], rtol: float, atol: float
) -> None:
    outcomes = pd.DataFrame(compare_pairs(a, b, rows_a, rows_b, rtol, atol), rows_a)
    pairs = pd.concat([a.keys.iloc[rows_a], outcomes.assign(other=rows_b, pairs=1)], axis=1)
    sums = dict.fromkeys(("pairs", "reduced", "compared", "differs"), "sum") | {
        "absolute": "max",
        "relative": "max",
    }
    for tap, count, reduced, compared, *errors in pairs.groupby("tap").agg(sums).fillna(0).itertuples():
        taps[tap].by_statistics += reduced
        taps[tap].add(compared, *errors)
        taps[tap].unmatched += 2 * (count - compared)
    firsts: list[_Row] = list(
        pairs[pairs["differs"]].sort_values([*WHEN, "tap", "replica"]).drop_duplicates("tap").itertuples()
    )
    for row in firsts:
        taps[row.tap].note_first(row)
    for row in firsts[:1]:  # only the earliest is ever told in words
        error = compare_pair(a, b, row.Index, row.other, rtol, atol) or Discrepancy()
        message = (
            error.message or f"The values differed by up to {row.absolute:.7g}, and have since given way."
        )
        taps[row.tap].first = Difference(
            taps[row.tap].name, MODES[row.mode], row.step, row.call, row.replica, message, row.backward
        )

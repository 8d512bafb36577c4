"""A tap's statistics over any number of steps, in bounded memory.

A trend is a row of points. At first each point is one step. When there are too many, neighbours merge, and
keep their extremes, so one spike in a million steps still shows. Records can be added in any order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from capture._core.record import Array
from capture._core.statistics import finite_count, pool_moments

#: The first steps never merge: initialisation and the first updates are judged on them.
HEAD = 32

# The rows of a trend's table, by how they merge. `at` and `until` bound a point on the x axis, which is the
# tap's own step, but for validation the training step that it followed; then `placed` is 1.
_LOWS = ("at", "first_step", "seq", "min", "l2_min", "mean_min", "zeros_min", "faulty_step", "kept_step")
_HIGHS = ("until", "last_step", "max", "l2_max", "mean_max", "placed")
_SUMS = ("records", "count", "zeros", "nans", "infs", "l2_sum", "mean_sum", "finite")
_ROWS = {name: row for row, name in enumerate((*_LOWS, *_HIGHS, *_SUMS, "mean", "std", "mean_std"))}
_LOW = slice(0, len(_LOWS))
_HIGH = slice(_LOW.stop, _LOW.stop + len(_HIGHS))
_SUM = slice(_HIGH.stop, _HIGH.stop + len(_SUMS))


@dataclass(frozen=True, eq=False)
class Trend:
    """Points in order of step. `trend["l2_max"]` is one number for each point, or NaN where it has none.

    `mean` and `std` pool all finite elements of a point. `mean_std` is how much its records' means vary.
    `zeros_min` is the least share of zeros in any of
    its records. `faulty_step` is its first step with an unexpected NaN or Inf, and `kept_step` its first
    with values.
    """

    table: Array
    shift: int = 0  # a point covers at most 2**shift steps

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __getitem__(self, column: str) -> Array:
        row: Array = self.table[_ROWS[column]]
        return row

    @property
    def l2(self) -> Array:
        """The mean norm of a record."""
        return _divide(self["l2_sum"], self["records"])

    @property
    def rms(self) -> Array:
        """The typical size of an element."""
        size: Array = np.hypot(self["mean"], self["std"])
        return size

    @property
    def zero_share(self) -> Array:
        return _divide(self["zeros"], self["count"])

    @property
    def clean(self) -> Array:
        """Whether all elements are finite."""
        clean: Array = (self["finite"] == self["count"]) & (self["count"] > 0)
        return clean

    @property
    def extremes(self) -> Extremes:
        """Only a trend that was made with `extremes=True` has these further rows."""
        return Extremes(self.table[len(_ROWS) :])

    def part(self, points: slice | Array) -> Trend:
        return Trend(self.table[:, points], self.shift)

    def total(self) -> Trend:
        """All points as one."""
        return Trend(_merge(self.table, np.zeros(1, np.intp)))

    def merged(self, starts: Array) -> Trend:
        """The points from each of `starts` up to the next, as one."""
        return Trend(_merge(self.table, starts), self.shift)

    def plus(self, other: Trend, limit: int) -> Trend:
        """Both trends as one, with at most `limit` points after the first `HEAD`."""
        table = np.concatenate([self.table, other.table], axis=1) if len(self) else other.table
        at = table[_ROWS["at"]].astype(np.int64)
        if np.any(at[1:] < at[:-1]):
            order = np.argsort(at, kind="stable")
            table, at = table[:, order], at[order]
        starts = np.flatnonzero(np.diff(at, prepend=at[:1] - 1))
        head, tail = starts[:HEAD], starts[HEAD:]
        shift = max(self.shift, other.shift)
        while len(tail):
            spans = at[tail] >> shift
            tail = tail[np.flatnonzero(np.diff(spans, prepend=spans[0] - 1))]
            if len(tail) <= limit:
                break
            shift += 1
        return Trend(_merge(table, np.concatenate([head, tail])), shift)


EMPTY = Trend(np.empty((len(_ROWS), 0)))


def of_records(columns: Mapping[str, Array], *, extremes: bool = False) -> Trend:
    """One point for each record, in the order given, to be added to a trend.

    `columns` has the statistics, `step`, `seq`, `at`, and the flags `placed`, `faulty` and `kept`.
    """
    step, mean = columns["step"], columns["mean"]
    with np.errstate(all="ignore"):
        made: dict[str, Array | int] = {
            "until": columns["at"],
            "first_step": step,
            "last_step": step,
            "faulty_step": np.where(columns["faulty"], step, np.nan),
            "kept_step": np.where(columns["kept"], step, np.nan),
            "zeros_min": columns["zeros"] / columns["count"],
            "records": 1,
            "finite": finite_count(columns),
            "mean_sum": np.where(np.isnan(mean), 0, mean),
            "mean_std": 0,
            **dict.fromkeys(("l2_min", "l2_max", "l2_sum"), columns["l2"]),
            **dict.fromkeys(("mean_min", "mean_max"), mean),
        }
    table = np.empty((len(_ROWS) + extremes * _EXTREME_ROWS, len(step)))
    if extremes:
        _fill_extremes(table[len(_ROWS) :], columns)
    for name, row in _ROWS.items():
        table[row] = made[name] if name in made else columns[name]
    return Trend(table)


def _merge(table: Array, starts: Array) -> Array:
    """Merges the points from each of `starts` up to the next."""
    if len(starts) == table.shape[1]:
        return table
    out = np.empty((len(table), len(starts)))
    if len(table) > len(_ROWS):
        _merge_extremes(out[len(_ROWS) :], table[len(_ROWS) :], starts)
    with np.errstate(all="ignore"):
        np.fmin.reduceat(table[_LOW], starts, axis=1, out=out[_LOW])
        np.fmax.reduceat(table[_HIGH], starts, axis=1, out=out[_HIGH])
        np.add.reduceat(table[_SUM], starts, axis=1, out=out[_SUM])
    old = Trend(table)
    out[_ROWS["mean"]], out[_ROWS["std"]] = pool_moments(old["finite"], old["mean"], old["std"], starts)
    levels = old["mean_sum"] / old["records"]
    out[_ROWS["mean_std"]] = pool_moments(old["records"], levels, old["mean_std"], starts)[1]
    return out


def _divide(a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        quotient: Array = a / b
    return quotient


#: Each record has one of each. Of `min` only the lowest is kept, and of `max` the highest.
_EXTREME_LOWS = ("min", "mean_low", "l2_low", "rms_low")
_EXTREME_HIGHS = ("max", "mean_high", "l2_high", "rms_high")
_EXTREMES = (*_EXTREME_LOWS, *_EXTREME_HIGHS)
_SIGNS = np.array([1.0] * len(_EXTREME_LOWS) + [-1.0] * len(_EXTREME_HIGHS))[:, None]

# The table's rows. Highs are negated, so that all rows but the last merge by their minimum.
_VALUES, _STEPS = slice(0, len(_EXTREMES)), slice(len(_EXTREMES), 2 * len(_EXTREMES))
_REPLICAS = slice(_STEPS.stop, _STEPS.stop + len(_EXTREMES))
_NONFINITE_STEP, _MEASURED = _REPLICAS.stop, _REPLICAS.stop + 1
_EXTREME_ROWS = _MEASURED + 1


@dataclass(frozen=True, eq=False)
class Extremes:
    """The lowest and highest records of a trend's points, and the step and the replica of each, or NaN.

    A check needs only to know that a point holds a spike, but a plot must draw it at its own step. A record with no
    finite element has no norm here, not one of 0.
    """

    table: Array

    def value(self, name: str) -> Array:
        row = _EXTREMES.index(name)
        found: Array = self.table[row] * _SIGNS[row]
        return found

    def step(self, name: str) -> Array:
        """The first step at which a record has `value(name)`."""
        found: Array = self.table[_STEPS.start + _EXTREMES.index(name)]
        return found

    def replica(self, name: str) -> Array:
        """The first replica that has `value(name)` at `step(name)`."""
        found: Array = self.table[_REPLICAS.start + _EXTREMES.index(name)]
        return found

    @property
    def nonfinite_step(self) -> Array:
        """The first step with a NaN or Inf, expected or not."""
        found: Array = self.table[_NONFINITE_STEP]
        return found

    @property
    def measured(self) -> Array:
        """How many records have a finite element."""
        found: Array = self.table[_MEASURED]
        return found


def _fill_extremes(out: Array, columns: Mapping[str, Array]) -> None:
    """Gives `out` one point for each record. `columns` has the statistics, `step` and `replica`."""
    mean, step = columns["mean"], columns["step"]
    measured = ~np.isnan(mean)
    shared = (mean, np.where(measured, columns["l2"], np.nan), np.hypot(mean, columns["std"]))
    np.multiply([columns["min"], *shared, columns["max"], *shared], _SIGNS, out=out[_VALUES])
    out[_STEPS] = np.where(measured, step, np.nan)
    out[_REPLICAS] = np.where(measured, columns["replica"], np.nan)
    out[_NONFINITE_STEP] = np.where(columns["nans"] + columns["infs"] > 0, step, np.nan)
    out[_MEASURED] = measured


def _merge_extremes(out: Array, table: Array, starts: Array) -> None:
    """Gives `out` the points from each of `starts` up to the next, as one."""
    np.fmin.reduceat(table[_VALUES], starts, axis=1, out=out[_VALUES])
    sizes, candidates = np.diff(starts, append=table.shape[1]), table[_VALUES]
    for decided, rows in ((_VALUES, _STEPS), (_STEPS, _REPLICAS)):
        candidates = np.where(candidates == np.repeat(out[decided], sizes, axis=1), table[rows], np.nan)
        np.fmin.reduceat(candidates, starts, axis=1, out=out[rows])
    out[_NONFINITE_STEP] = np.fmin.reduceat(table[_NONFINITE_STEP], starts)
    out[_MEASURED] = np.add.reduceat(table[_MEASURED], starts)

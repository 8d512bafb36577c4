"""The lowest and highest records of a trend's points, and the step of each.

A check needs only to know that a point holds a spike. A plot must draw it at its own step.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from capture._core.record import Array

#: Each record has one of each. Of `min` only the lowest is kept, and of `max` the highest.
_LOWS = ("min", "mean_low", "l2_low", "rms_low")
_HIGHS = ("max", "mean_high", "l2_high", "rms_high")
_NAMES = (*_LOWS, *_HIGHS)
_SIGNS = np.array([1.0] * len(_LOWS) + [-1.0] * len(_HIGHS))[:, None]

# The table's rows. Highs are negated, so that all rows but the last merge by their minimum.
_VALUES, _STEPS = slice(0, len(_NAMES)), slice(len(_NAMES), 2 * len(_NAMES))
_NONFINITE_STEP, _MEASURED = _STEPS.stop, _STEPS.stop + 1
ROWS = _MEASURED + 1


@dataclass(frozen=True, eq=False)
class Extremes:
    """One number for each point, or NaN. A record with no finite element has no norm here, not one of 0."""

    table: Array

    def value(self, name: str) -> Array:
        row = _NAMES.index(name)
        found: Array = self.table[row] * _SIGNS[row]
        return found

    def step(self, name: str) -> Array:
        """The first step at which a record has `value(name)`."""
        found: Array = self.table[_STEPS.start + _NAMES.index(name)]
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


def fill(out: Array, columns: Mapping[str, Array]) -> None:
    """Gives `out` one point for each record. `columns` has the statistics and `step`."""
    mean, step = columns["mean"], columns["step"]
    measured = ~np.isnan(mean)
    shared = (mean, np.where(measured, columns["l2"], np.nan), np.hypot(mean, columns["std"]))
    np.multiply([columns["min"], *shared, columns["max"], *shared], _SIGNS, out=out[_VALUES])
    out[_STEPS] = np.where(measured, step, np.nan)
    out[_NONFINITE_STEP] = np.where(columns["nans"] + columns["infs"] > 0, step, np.nan)
    out[_MEASURED] = measured


def merge(out: Array, table: Array, starts: Array) -> None:
    """Gives `out` the points from each of `starts` up to the next, as one."""
    np.fmin.reduceat(table[_VALUES], starts, axis=1, out=out[_VALUES])
    best = np.repeat(out[_VALUES], np.diff(starts, append=table.shape[1]), axis=1)
    np.fmin.reduceat(np.where(table[_VALUES] == best, table[_STEPS], np.nan), starts, axis=1, out=out[_STEPS])
    out[_NONFINITE_STEP] = np.fmin.reduceat(table[_NONFINITE_STEP], starts)
    out[_MEASURED] = np.add.reduceat(table[_MEASURED], starts)

"""Reads the records of two runs that pair off one to one, and compares many at a time.

Most records are alike in both runs, so they are compared as stacks. The rest go to `values`, one by one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd

from capture._analysis.diff.values import (
    Discrepancy,
    Fingerprint,
    Kept,
    Pieces,
    compare,
    row_errors,
    stats_errors,
)
from capture._analysis.read.columns import has_value, mode_numbers, numbers, of_text
from capture._analysis.read.run import Run
from capture._analysis.read.selection import PIECE_ELEMENTS
from capture._core.record import MODES, Array
from capture._store.codec import numpy_dtype
from capture._store.index import STATISTICS
from capture._store.size_limit import TrimmedError

STEP = ["tap", "mode", "step"]
RECORD = [*STEP, "call", "backward", "replica"]
#: A record's place in the order of computation. `seq` alone would do, but for replicas and restarts.
WHEN = ["after", "late", "attempt", "seq"]

T = TypeVar("T")


class Side:
    """`keys` has a row for each record of `selection`. Its `tap` is a position in `names`."""

    def __init__(self, run: Run, names: Sequence[str]) -> None:
        self.selection = run._select(names, {}, *STATISTICS)
        table, places = self.selection.table, {name: place for place, name in enumerate(names)}
        keys = {
            name: numbers(table, name) for name in ("step", "call", "backward", "replica", "attempt", "seq")
        }
        keys["tap"] = of_text(table, "name", lambda name: places.get(name, -1), np.int64)
        keys["mode"] = mode_numbers(table)
        keys["late"] = keys["mode"] != MODES.index("train")
        keys["after"] = np.where(keys["late"], numbers(table, "train_step"), keys["step"])
        self.keys = pd.DataFrame(keys)
        self.has_value = has_value(table)
        self.has_fingerprint = table["fingerprint"].is_valid().to_numpy()
        #: Whether only statistics were kept.
        self.reduced = ~(self.has_value | self.has_fingerprint)
        self.fingerprints = table["fingerprint"].fill_null(0).to_numpy()
        #: Equal for records of one dtype and shape, in any run.
        self.layouts = np.column_stack([of_text(table, name, hash, np.int64) for name in ("dtype", "shape")])
        self.stats = {name: table[name].to_numpy() for name in STATISTICS}
        self._value_of = self.selection.reader()

    def forget_trimmed(self) -> bool:
        """Takes the values that have given way to `max_size` for statistics from now on. Says if there were any."""
        gone = self.has_value & ~self.selection.have_values(np.arange(len(self.selection)))
        self.has_value, self.reduced = self.has_value & ~gone, self.reduced | gone
        return bool(gone.any())

    def kept(self, row: int, *, whole: bool = False) -> Kept:
        """What the run has of a record. A large value is left unread, unless it is wanted `whole`."""
        places = self.selection.places
        dtype, shape = places.dtypes[places.dtype[row]], places.shapes[places.shape[row]]
        if self.has_fingerprint[row]:
            return Fingerprint(int(self.fingerprints[row]), numpy_dtype(dtype), shape)
        if not self.has_value[row]:
            return {name: column[row].item() for name, column in self.stats.items()}
        if not whole and self.selection.is_large(np.array(row)):
            return Pieces(functools.partial(self.selection.pieces, row), numpy_dtype(dtype), shape)
        value: Kept = self._value_of(row)
        return value


def on_what_remains(a: Side, b: Side, compare: Callable[[], T]) -> T:
    """Calls `compare`, and again if a value that it reads gives way. It should read little, and change nothing."""
    while True:
        try:
            return compare()
        except TrimmedError:
            if not a.forget_trimmed() | b.forget_trimmed():
                raise


#: For each pair. `compared` is false where one run has statistics and the other a fingerprint.
#: `reduced` is true where the statistics were compared in place of a value.
OUTCOME = np.dtype(
    [("absolute", "f8"), ("relative", "f8"), ("differs", "?"), ("compared", "?"), ("reduced", "?")]
)

_STACKED_ELEMENTS = 1 << 18  # compared at a time, in float64


def compare_pair(a: Side, b: Side, row_a: int, row_b: int, rtol: float, atol: float) -> Discrepancy | None:
    return on_what_remains(a, b, lambda: compare(a.kept(row_a), b.kept(row_b), rtol, atol))


def compare_pairs(a: Side, b: Side, rows_a: Array, rows_b: Array, rtol: float, atol: float) -> Array:
    """An `OUTCOME` for each pair of rows."""
    out = np.zeros(len(rows_a), OUTCOME)
    pair_of = np.zeros(len(a.selection), np.int64)
    pair_of[rows_a] = np.arange(len(rows_a))
    for rows in a.selection.batches(rows_a[a.selection.chunk_order(rows_a)]):
        pairs = pair_of[rows]
        out[pairs] = on_what_remains(a, b, partial(_compare_batch, a, b, rows, rows_b[pairs], rtol, atol))
    return out


def _compare_batch(a: Side, b: Side, rows_a: Array, rows_b: Array, rtol: float, atol: float) -> Array:
    """Fingerprints, statistics and small dense values are each compared at once. Any other pair goes alone."""
    out = np.zeros(len(rows_a), OUTCOME)
    out["compared"] = True
    alike = (a.layouts[rows_a] == b.layouts[rows_b]).all(axis=1)

    done = alike & a.has_fingerprint[rows_a] & b.has_fingerprint[rows_b]
    out[done & (a.fingerprints[rows_a] != b.fingerprints[rows_b])] = np.inf, np.inf, True, True, False

    reduced = a.reduced[rows_a] & b.reduced[rows_b]
    one, other = (
        {k: column[rows[reduced]] for k, column in side.stats.items()}
        for side, rows in ((a, rows_a), (b, rows_b))
    )
    for name, column in zip(OUTCOME.names or (), stats_errors(one, other, rtol, atol)[:3], strict=False):
        out[name][reduced] = column
    out["reduced"] = reduced

    places = a.selection.places
    dense = (
        alike
        & a.has_value[rows_a]
        & b.has_value[rows_b]
        & places.dense[rows_a]
        & b.selection.places.dense[rows_b]
        & (places.nbytes[rows_a] <= PIECE_ELEMENTS)
    )
    pair_of = np.zeros(len(a.selection), np.int64)
    pair_of[rows_a] = np.arange(len(rows_a))
    joined_b = b.selection.joiner()
    for rows, stack in a.selection.stacks(rows_a[dense]):
        if not stack.size:
            continue
        pairs = pair_of[rows]
        left, right = stack.reshape(len(rows), -1), joined_b(rows_b[pairs]).reshape(len(rows), -1)
        unequal = np.flatnonzero((left != right).any(axis=1))
        stride = max(1, _STACKED_ELEMENTS // left.shape[1])
        for some in (unequal[start : start + stride] for start in range(0, len(unequal), stride)):
            errors = row_errors(left[some], right[some], rtol, atol)
            out["absolute"][pairs[some]], out["differs"][pairs[some]] = (
                errors.gaps.max(axis=1),
                errors.beyond.any(axis=1),
            )
            out["relative"][pairs[some]] = errors.relative

    for pair in np.flatnonzero(~(done | reduced | dense)).tolist():
        error = compare_pair(a, b, rows_a[pair], rows_b[pair], rtol, atol)
        if error is None:
            out["compared"][pair] = False
        else:
            by_statistics = a.reduced[rows_a[pair]] | b.reduced[rows_b[pair]]
            out[pair] = error.absolute, error.relative, bool(error.message), True, by_statistics
    return out

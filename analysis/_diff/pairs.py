"""Compares records that pair off one to one, many at a time."""

from __future__ import annotations

from functools import partial

import numpy as np

from capture._analysis._diff.side import Side, on_what_remains
from capture._analysis._diff.values import Discrepancy, compare, row_errors, stats_errors
from capture._analysis._selection import PIECE_ELEMENTS
from capture._core.record import Array

#: For each pair. `compared` is false where one run has statistics and the other a fingerprint.
#: `reduced` is true where the statistics were compared in place of a value.
OUTCOME = np.dtype(
    [("absolute", "f8"), ("relative", "f8"), ("differs", "?"), ("compared", "?"), ("reduced", "?")]
)

_STACKED_ELEMENTS = 1 << 18  # compared at a time, in float64


def compare_pair(a: Side, b: Side, row_a: int, row_b: int, rtol: float, atol: float) -> Discrepancy | None:
    return on_what_remains(a, b, lambda: compare(a.kept(row_a), b.kept(row_b), rtol, atol))


def compare_pairs(a: Side, b: Side, rows_a: Array, rows_b: Array, rtol: float, atol: float) -> Array:
    out = np.zeros(len(rows_a), OUTCOME)
    pair_of = np.zeros(len(a.selection), np.int64)
    pair_of[rows_a] = np.arange(len(rows_a))
    for rows in a.selection.batches(rows_a[a.selection.chunk_order(rows_a)]):
        pairs = pair_of[rows]
        out[pairs] = on_what_remains(a, b, partial(_compare_batch, a, b, rows, rows_b[pairs], rtol, atol))
    return out


def _compare_batch(a: Side, b: Side, rows_a: Array, rows_b: Array, rtol: float, atol: float) -> Array:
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

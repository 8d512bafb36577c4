"""Compares records that pair off one to one, many at a time."""

from __future__ import annotations

import numpy as np

from analysis._diff.side import Side
from analysis._diff.values import compare, row_errors, stats_errors
from analysis._selection import PIECE_ELEMENTS
from capture._core.record import Array

#: For each pair. `compared` is false where one run has statistics and the other a fingerprint.
OUTCOME = np.dtype([("absolute", "f8"), ("relative", "f8"), ("differs", "?"), ("compared", "?")])

_STACKED_ELEMENTS = 1 << 18  # compared at a time, in float64


def compare_pairs(a: Side, b: Side, rows_a: Array, rows_b: Array, rtol: float, atol: float) -> Array:
    out = np.zeros(len(rows_a), OUTCOME)
    out["compared"] = True
    alike = (a.layouts[rows_a] == b.layouts[rows_b]).all(axis=1)

    done = alike & a.has_fingerprint[rows_a] & b.has_fingerprint[rows_b]
    out[done & (a.fingerprints[rows_a] != b.fingerprints[rows_b])] = np.inf, np.inf, True, True

    reduced = a.reduced[rows_a] & b.reduced[rows_b]
    one, other = (
        {k: column[rows[reduced]] for k, column in side.stats.items()}
        for side, rows in ((a, rows_a), (b, rows_b))
    )
    for name, column in zip(OUTCOME.names or (), stats_errors(one, other, rtol, atol)[:3], strict=False):
        out[name][reduced] = column

    places = a.selection.places
    dense = (
        alike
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
        error = compare(a.kept(rows_a[pair]), b.kept(rows_b[pair]), rtol, atol)
        out[pair] = (
            (0, 0, False, False)
            if error is None
            else (error.absolute, error.relative, bool(error.message), True)
        )
    return out

"""Compares two values, or the statistics of two values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from capture._core.record import Array, Ragged, Sparse
from capture._core.statistics import elements, statistics
from capture._store.packing import Value, dense

#: What stands for a value of which only the statistics were kept.
Stats = dict[str, float]
#: What a run has of a record.
Kept = Value | Stats


@dataclass(frozen=True)
class Discrepancy:
    """How far apart two values are. `message` is empty when that is within the tolerance."""

    absolute: float = 0.0  # the largest difference of two elements
    relative: float = 0.0  # the norm of the difference over the larger norm
    message: str = ""


def stats_of(value: Kept) -> Stats:
    if isinstance(value, dict):
        return value
    row = statistics(elements(value)[None])[0]
    return dict(zip(row.dtype.names, row.item(), strict=True))


def compare(a: Kept, b: Kept, rtol: float, atol: float) -> Discrepancy:
    if isinstance(a, dict) or isinstance(b, dict):
        return _compare_stats(stats_of(a), stats_of(b), rtol, atol)
    if isinstance(a, Ragged) or isinstance(b, Ragged):
        if not (isinstance(a, Ragged) and isinstance(b, Ragged) and _splits(a) == _splits(b)):
            return _unlike("The lengths of the rows differ.")
        a, b = a.values, b.values
    if isinstance(a, Sparse) and isinstance(b, Sparse) and _alike(a, b):
        a, b = _on_shared_indices(a, b)
    a, b = dense(a), dense(b)
    if a.shape != b.shape:
        return _unlike(f"The shapes differ: {a.shape} and {b.shape}.")
    return _compare_arrays(a, b, rtol, atol)


def _compare_arrays(a: Array, b: Array, rtol: float, atol: float) -> Discrepancy:
    if (a.dtype == object) != (b.dtype == object):
        return _unlike("One holds strings, and the other numbers.")
    if a.dtype == b.dtype and np.array_equal(a, b):
        return Discrepancy()
    if a.dtype == object:
        return _unlike(_describe(a, b, a != b, a != b))
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        x, y = a.astype(wide), b.astype(wide)
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        gap = np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
        # Ids and counts have no rounding error: token 50,000 is not close to token 50,001.
        exact = a.dtype.kind in "biu" and b.dtype.kind in "biu"
        beyond = a != b if exact else (gap > atol + rtol * np.abs(y)) | np.isinf(gap)
        size = max(np.linalg.norm(z[np.isfinite(z)]) for z in (x, y))
        absolute = float(gap.max(initial=0))
        relative = float(np.linalg.norm(gap.ravel()) / size) if absolute else 0.0
    if not beyond.any():
        return Discrepancy(absolute, relative)
    message = _describe(a, b, beyond, np.where(beyond, gap, -1))
    if a.dtype != b.dtype:
        message += f" The dtypes are {a.dtype} and {b.dtype}."
        if min(a.dtype.itemsize, b.dtype.itemsize) == 2 and rtol < 1e-2:
            message += " For half precision, try rtol=0.02 and atol=0.02."
    return Discrepancy(absolute, relative, message)


def _compare_stats(a: Stats, b: Stats, rtol: float, atol: float) -> Discrepancy:
    for key in ("count", "nans", "infs"):
        if a[key] != b[key]:
            return _unlike(f"The statistics differ: {key} is {a[key]:.0f} and {b[key]:.0f}.")
    # Values that agree element by element agree in these to the same tolerance, at the scale of the whole.
    root = np.sqrt(max(b["count"] - b["nans"] - b["infs"], 1))
    scales = {"min": abs(b["min"]), "max": abs(b["max"]), "mean": b["l2"] / root, "std": b["l2"] / root}
    gaps = {key: float(np.nan_to_num(abs(a[key] - b[key]))) for key in scales}
    size = np.nan_to_num(np.abs([a["min"], a["max"], b["min"], b["max"]])).max()
    beyond = [key for key, scale in scales.items() if gaps[key] > atol + rtol * scale]
    worst = max(beyond or gaps, key=gaps.__getitem__)
    message = f"The statistics differ: {worst} is {a[worst]:.7g} and {b[worst]:.7g}." if beyond else ""
    return Discrepancy(max(gaps.values()), max(gaps.values()) / size if size else 0.0, message)


def _describe(a: Array, b: Array, beyond: Array, gap: Array) -> str:
    at = tuple(int(i) for i in np.unravel_index(np.argmax(gap), a.shape))
    pair = f"{a[at]!r:.60} and {b[at]!r:.60}" if a.dtype == object else f"{a[at]!s} and {b[at]!s}"
    if not a.ndim:
        return f"The values are {pair}."
    return f"{np.count_nonzero(beyond):,} of {a.size:,} elements differ, most at {list(at)}: {pair}."


def _splits(value: Ragged) -> list[list[int]]:
    return [splits.tolist() for splits in value.row_splits]


def _alike(a: Sparse, b: Sparse) -> bool:
    return tuple(a.dense_shape) == tuple(b.dense_shape) and a.indices.shape[1] == b.indices.shape[1]


def _on_shared_indices(a: Sparse, b: Sparse) -> tuple[Array, Array]:
    """Both values at the indices that either has. An embedding's gradient is too large to make dense."""
    shared, places = np.unique(np.concatenate([a.indices, b.indices]), axis=0, return_inverse=True)
    first, second = (
        Sparse(rows.reshape(-1, 1), value.values, (len(shared), *value.values.shape[1:])).to_dense()
        for value, rows in zip((a, b), np.split(places.ravel(), [len(a.indices)]), strict=True)
    )
    return first, second


def _unlike(message: str) -> Discrepancy:
    return Discrepancy(np.inf, np.inf, message)

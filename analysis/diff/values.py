"""Compares two values, whatever each run kept of them: the elements, statistics or a fingerprint.

Where the runs had different numbers of replicas, `combined` first puts each run's values together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from capture._analysis.read.roles import Role
from capture._core.fingerprint import fingerprint, fingerprint_of_pieces
from capture._core.record import Array, Ragged, Sparse
from capture._core.statistics import elements, pool_statistics, statistics, statistics_of_pieces
from capture._store.codec import Value, dense, stored_elements

_PIECE = 1 << 20  # elements compared at a time, in float64
_COUNTS = ("count", "nans", "infs")
_MEASURES = ("min", "max", "mean", "std")


@dataclass(frozen=True)
class Fingerprint:
    digest: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Pieces:
    """A dense value that need not fit in memory."""

    read: Callable[[int], Iterator[Array]]  # its elements, flat and this many at a time
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


#: What stands for a value of which only the statistics were kept.
Stats = dict[str, float]
#: What a run has of a record.
Kept = Value | Pieces | Stats | Fingerprint


@dataclass(frozen=True)
class Discrepancy:
    """How far apart two values are. `message` is empty when that is within the tolerance."""

    absolute: float = 0.0  # the largest difference of two elements
    relative: float = 0.0  # the norm of the difference over the larger norm
    message: str = ""


class RowErrors(NamedTuple):
    gaps: Array  # for each element
    beyond: Array  # for each element, whether its gap is more than the tolerance
    norms: Array  # of each row: that of its gaps, and that of each side's finite elements

    @property
    def relative(self) -> Array:
        return _relative(self.norms)


def stats_of(value: Value | Pieces | Stats) -> Stats:
    if isinstance(value, dict):
        return value
    (row,) = (
        statistics_of_pieces(value.read(_PIECE))
        if isinstance(value, Pieces)
        else statistics(elements(value)[None])
    )
    return dict(zip(row.dtype.names, row.item(), strict=True))


def compare(a: Kept, b: Kept, rtol: float, atol: float) -> Discrepancy | None:
    """`None` for a fingerprint and statistics, which say nothing of each other."""
    if isinstance(a, Fingerprint) or isinstance(b, Fingerprint):
        if isinstance(a, dict) or isinstance(b, dict):
            return None
        return _compare_fingerprints(_fingerprint_of(a), _fingerprint_of(b))
    if isinstance(a, dict) or isinstance(b, dict):
        return _compare_stats(stats_of(a), stats_of(b), rtol, atol)
    if isinstance(a, Ragged) or isinstance(b, Ragged):
        if not (isinstance(a, Ragged) and isinstance(b, Ragged) and _splits(a) == _splits(b)):
            return _unlike("The lengths of the rows differ.")
        a, b = a.values, b.values
    if isinstance(a, Sparse) and isinstance(b, Sparse) and _alike(a, b):
        a, b = _on_shared_indices(a, b)
    a, b = _in_pieces(a), _in_pieces(b)
    if a.shape != b.shape:
        return _unlike(f"The shapes differ: {a.shape} and {b.shape}.")
    if (a.dtype == object) != (b.dtype == object):
        return _unlike("One holds strings, and the other numbers.")
    return _compare_elements(a, b, rtol, atol)


def row_errors(a: Array, b: Array, rtol: float, atol: float) -> RowErrors:
    """Compares two matrices, each of whose rows is a record or a piece of one."""
    if a.dtype == object:
        return RowErrors(np.where(a != b, np.inf, 0), a != b, np.outer([np.inf, 1, 1], np.ones(len(a))))
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        x, y = a.astype(wide), b.astype(wide)
        gaps = np.abs(x - y)
        if not np.isfinite(gaps).all():
            same = (x == y) | (np.isnan(x) & np.isnan(y))
            gaps = np.where(same, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))
            x, y = (np.where(np.isfinite(z), z, 0) for z in (x, y))
        # Ids and counts have no rounding error: token 50,000 is not close to token 50,001.
        exact = a.dtype.kind in "biu" and b.dtype.kind in "biu"
        beyond = a != b if exact else (gaps > atol + rtol * np.abs(y)) | np.isinf(gaps)
        return RowErrors(gaps, beyond, np.array([np.linalg.norm(z, axis=1) for z in (gaps, x, y)]))


def stats_errors(
    a: Mapping[str, Array], b: Mapping[str, Array], rtol: float, atol: float
) -> tuple[Array, Array, Array, Array]:
    """For each pair of rows: its absolute and relative error, whether it differs, and the statistic that does most."""
    with np.errstate(all="ignore"):
        # Values that agree element by element agree in these to the same tolerance, at the scale of the whole.
        typical = b["l2"] / np.sqrt(np.maximum(b["count"] - b["nans"] - b["infs"], 1))
        scales = np.array([np.abs(b["min"]), np.abs(b["max"]), typical, typical])
        gaps = np.nan_to_num(np.abs([a[key] - b[key] for key in _MEASURES]))
        beyond = gaps > atol + rtol * scales
        size = np.nan_to_num(np.abs([a["min"], a["max"], b["min"], b["max"]])).max(axis=0)
        miscounted = np.array([a[key] != b[key] for key in _COUNTS])
        unlike, absolute = miscounted.any(axis=0), gaps.max(axis=0)
        errors = np.where(unlike, np.inf, [absolute, np.where(size, absolute / size, 0)])
    worst = np.where(
        unlike, miscounted.argmax(axis=0), len(_COUNTS) + np.where(beyond, gaps, -1).argmax(axis=0)
    )
    return errors[0], errors[1], unlike | beyond.any(axis=0), np.array([*_COUNTS, *_MEASURES])[worst]


def _compare_elements(a: Pieces, b: Pieces, rtol: float, atol: float) -> Discrepancy:
    absolute, norms, count, widest, place, pair = 0.0, np.zeros((3, 1)), 0, -1.0, 0, ""
    size = math.prod(a.shape)
    for number, (x, y) in enumerate(zip(a.read(_PIECE), b.read(_PIECE), strict=True)):
        if len(x) == size and x.dtype == y.dtype and np.array_equal(x, y):
            break
        errors = row_errors(x[None], y[None], rtol, atol)
        absolute, norms = max(absolute, float(errors.gaps.max())), np.hypot(norms, errors.norms)
        count += int(np.count_nonzero(errors.beyond))
        gaps = np.where(errors.beyond[0], errors.gaps[0], -1)
        if gaps[at := int(gaps.argmax())] > widest:
            widest, place = gaps[at], number * _PIECE + at
            pair = f"{x[at]!r:.60} and {y[at]!r:.60}" if x.dtype == object else f"{x[at]!s} and {y[at]!s}"
    relative = float(_relative(norms)[0]) if absolute else 0.0
    if not count:
        return Discrepancy(absolute, relative)
    message = f"The values are {pair}."
    if a.shape:
        where = [int(index) for index in np.unravel_index(place, a.shape)]
        message = f"{count:,} of {size:,} elements differ, most at {where}: {pair}."
    if a.dtype != b.dtype:
        message += f" The dtypes are {a.dtype} and {b.dtype}."
        if min(a.dtype.itemsize, b.dtype.itemsize) == 2 and rtol < 1e-2:
            message += " For half precision, try rtol=0.02 and atol=0.02."
    return Discrepancy(absolute, relative, message)


def _relative(norms: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(norms[0], norms[0] / norms[1:].max(axis=0), 0)


def _compare_stats(a: Stats, b: Stats, rtol: float, atol: float) -> Discrepancy:
    one, other = ({key: np.array([number]) for key, number in stats.items()} for stats in (a, b))
    absolute, relative, differs, key = (found.item() for found in stats_errors(one, other, rtol, atol))
    form = ".0f" if key in _COUNTS else ".7g"
    message = f"The statistics differ: {key} is {a[key]:{form}} and {b[key]:{form}}." if differs else ""
    return Discrepancy(absolute, relative, message)


def _compare_fingerprints(a: Fingerprint, b: Fingerprint) -> Discrepancy:
    if a.shape != b.shape:
        return _unlike(f"The shapes differ: {a.shape} and {b.shape}.")
    if a.dtype != b.dtype:
        return _unlike(f"The dtypes are {a.dtype} and {b.dtype}, so the fingerprints can't agree.")
    if a.digest != b.digest:
        return _unlike(
            "The fingerprints differ, so at least one bit does. Record this step's values to see how much."
        )
    return Discrepancy()


def _fingerprint_of(value: Value | Pieces | Fingerprint) -> Fingerprint:
    if isinstance(value, Fingerprint):
        return value
    if isinstance(value, Pieces):
        return Fingerprint(fingerprint_of_pieces(value.read(_PIECE)), value.dtype, value.shape)
    items = stored_elements(value)
    return Fingerprint(
        fingerprint(value), items.dtype, value.dense_shape if isinstance(value, Sparse) else items.shape
    )


def _in_pieces(value: Array | Sparse | Pieces) -> Pieces:
    if isinstance(value, Pieces):
        return value
    array = dense(value)
    flat = array.reshape(-1)
    return Pieces(
        lambda size: (flat[n : n + size] for n in range(0, len(flat), size)), array.dtype, array.shape
    )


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


Combine = Literal["concat", "sum", "mean"]
WAYS = ("concat", "sum", "mean")


def infer(role: Role, a: Sequence[Kept], b: Sequence[Kept]) -> Combine:
    """How the values of one tap on several replicas make the value that one replica would have had."""
    if role is Role.WEIGHT_GRADIENT:
        return "sum"  # Keras has divided the loss by the number of replicas
    if role in (Role.WEIGHT, Role.UPDATE, Role.BOOKKEEPING):
        return "mean"
    sizes_a, sizes_b = ([_size(value) for value in values] for values in (a, b))
    if sum(sizes_a) == sum(sizes_b) or len({*sizes_a, *sizes_b}) > 1:
        return "concat"
    return "sum" if role is Role.GRADIENT else "mean"


def combined(values: Sequence[Any], way: Combine) -> Any:
    """One value for all replicas, or `None` where what was kept doesn't determine it."""
    if len(values) == 1:
        return values[0]
    if any(isinstance(value, Fingerprint) for value in values):
        same = all(isinstance(value, Fingerprint) and value == values[0] for value in values)
        return values[0] if way == "mean" and same else None
    if any(isinstance(value, dict) for value in values):
        stats = [stats_of(value) for value in values]
        if way == "concat":
            return _pooled(stats)
        return stats[0] if way == "mean" and all(other == stats[0] for other in stats) else None
    if all(isinstance(value, Ragged) for value in values):
        return _joined(values) if way == "concat" else None
    if way == "sum" and all(isinstance(value, Sparse) for value in values):
        indices, parts = (
            np.concatenate([getattr(v, field) for v in values]) for field in ("indices", "values")
        )
        return Sparse(indices, parts, values[0].dense_shape)
    arrays = list(map(dense, values))
    if way == "concat":
        arrays = [np.atleast_1d(array) for array in arrays if array.size] or arrays[:1]
        return np.concatenate(arrays) if len({array.shape[1:] for array in arrays}) == 1 else None
    if way == "mean" and all(np.array_equal(array, arrays[0]) for array in arrays):
        return arrays[0]
    if len({array.shape for array in arrays}) > 1 or arrays[0].dtype == object:
        return None
    total: Any = np.sum(arrays, axis=0, dtype=np.complex128 if arrays[0].dtype.kind == "c" else np.float64)
    total = np.asarray(total if way == "sum" else total / len(arrays))
    return total if arrays[0].dtype.kind in "biu" else total.astype(arrays[0].dtype)


def _size(value: Kept) -> int:
    if isinstance(value, dict):
        return int(value["count"])
    if isinstance(value, Fingerprint | Pieces):
        return math.prod(value.shape)
    if isinstance(value, Sparse):
        return math.prod(value.dense_shape)
    return int(value.values.size if isinstance(value, Ragged) else value.size)


def _joined(values: Sequence[Ragged]) -> Ragged:
    levels = zip(*(value.row_splits for value in values), strict=True)
    splits = tuple(np.cumsum(np.concatenate([[0], *map(np.diff, level)])) for level in levels)
    return Ragged(np.concatenate([value.values for value in values]), splits)


def _pooled(parts: Sequence[Stats]) -> Stats:
    columns = {name: np.array([part[name] for part in parts]) for name in parts[0]}
    return {name: column.item() for name, column in pool_statistics(columns, np.array([0])).items()}

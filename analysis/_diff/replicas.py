"""Puts the replicas' values together, to compare runs that had different numbers of replicas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from capture._analysis._diff.values import Fingerprint, Kept, Pieces, Stats, stats_of
from capture._analysis._roles import Role
from capture._core.record import Ragged, Sparse
from capture._core.statistics import pool_statistics
from capture._store.packing import dense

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


def combine(values: Sequence[Any], way: Combine) -> Any:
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

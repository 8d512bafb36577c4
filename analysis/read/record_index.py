"""The xarray index that selects records by any mix of step, mode, replica and so on.

Plain coordinates can't be selected on together, and a MultiIndex refuses slices and lists.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core.indexing import IndexSelResult, PandasIndexingAdapter

from capture._analysis.read.columns import pairing_keys
from capture._analysis.read.filters import OneOf, parse
from capture._core.record import Array


class RecordIndex(xr.Index):
    """Selecting keeps the dimension and the records' order. Two taps align on their common keys.

    `backward` is not among those, so that a value pairs with its gradient of whichever pass was chosen.
    """

    def __init__(self, dim: Hashable, columns: Mapping[Hashable, Array]) -> None:
        self.dim, self.columns = dim, dict(columns)

    @classmethod
    def from_variables(
        cls, variables: Mapping[Any, xr.Variable], *, options: Mapping[str, Any]
    ) -> RecordIndex:
        ((dim,),) = {variable.dims for variable in variables.values()}
        return cls(dim, {name: variable.values for name, variable in variables.items()})

    def create_variables(self, variables: Mapping[Any, xr.Variable] | None = None) -> dict[Any, xr.Variable]:
        attrs = {name: variable.attrs for name, variable in (variables or {}).items()}
        return {name: _variable(self.dim, column, attrs.get(name)) for name, column in self.columns.items()}

    def sel(
        self, labels: dict[Any, Any], method: Any = None, tolerance: float | None = None
    ) -> IndexSelResult:
        keep = np.ones(len(self), bool)
        for name, label in labels.items():
            column = self.columns[name]
            wanted = parse("mode" if column.dtype.kind in "OU" else name, label)
            if isinstance(wanted, OneOf) and method and keep.any():
                present = pd.Index(column[keep]).unique().sort_values()
                nearest = present.get_indexer(pd.Index(wanted.choices), method, tolerance=tolerance)
                wanted = OneOf(np.where(nearest < 0, wanted.choices, present.to_numpy()[nearest]))
            found = wanted.holds(column)
            if isinstance(wanted, OneOf) and not isinstance(label, slice):
                for absent in wanted.choices[~np.isin(wanted.choices, column[found])]:
                    raise KeyError(f"No record has {name}={absent}. {_span(np.sort(pd.unique(column)))}")
            keep &= found
        rows = np.flatnonzero(keep)
        if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
            return IndexSelResult({self.dim: slice(int(rows[0]), int(rows[-1]) + 1)})
        return IndexSelResult({self.dim: rows})

    def isel(self, indexers: Mapping[Any, Any]) -> RecordIndex | None:
        rows, dim = indexers[self.dim], self.dim
        if isinstance(rows, xr.Variable):
            if rows.ndim != 1:
                return None
            (dim,), rows = rows.dims, rows.values
        if not isinstance(rows, slice) and np.ndim(rows) != 1:
            return None
        return RecordIndex(dim, {name: column[rows] for name, column in self.columns.items()})

    def equals(self, other: xr.Index, *, exclude: frozenset[Hashable] | None = None) -> bool:
        return (
            isinstance(other, RecordIndex)
            and (self.dim, self.columns.keys()) == (other.dim, other.columns.keys())
            and all(np.array_equal(column, other.columns[name]) for name, column in self.columns.items())
        )

    def join(self, other: RecordIndex, how: str = "inner") -> RecordIndex:
        if how == "inner":
            places = other._unique_keys().get_indexer(self._unique_keys())
            shared = places >= 0
            if len(self) and len(other) and not shared.any():
                raise ValueError(
                    "These arrays have no record in common, and xarray pairs records by their step, replica "
                    f"and so on. To compare two steps or replicas, use `.squeeze({self.dim!r})` or `.values`."
                )
            columns = {name: column[shared] for name, column in self.columns.items()}
            if (passes := self._backward) is not None:
                columns[passes] = np.maximum(columns[passes], other.columns[passes][places[shared]])
            return RecordIndex(self.dim, columns)
        extra = self._unique_keys().get_indexer(other._unique_keys()) < 0
        return RecordIndex(
            self.dim,
            {name: np.append(data, other.columns[name][extra]) for name, data in self.columns.items()},
        )

    def reindex_like(
        self, other: RecordIndex, method: object = None, tolerance: object = None
    ) -> dict[Hashable, Any]:
        return {self.dim: self._unique_keys().get_indexer(other._unique_keys())}

    @classmethod
    def concat(
        cls, indexes: Sequence[RecordIndex], dim: Hashable, positions: Iterable[Iterable[int]] | None = None
    ) -> RecordIndex:
        order = slice(None) if positions is None else np.argsort(np.concatenate([list(p) for p in positions]))
        names = indexes[0].columns
        return cls(dim, {name: np.concatenate([i.columns[name] for i in indexes])[order] for name in names})

    def roll(self, shifts: Mapping[Any, int]) -> RecordIndex:
        return RecordIndex(self.dim, {name: np.roll(c, shifts[self.dim]) for name, c in self.columns.items()})

    def rename(self, name_dict: Mapping[Any, Hashable], dims_dict: Mapping[Any, Hashable]) -> RecordIndex:
        columns = {name_dict.get(name, name): column for name, column in self.columns.items()}
        return RecordIndex(dims_dict.get(self.dim, self.dim), columns)

    def _copy(self, deep: bool = True, memo: dict[int, Any] | None = None) -> RecordIndex:
        return RecordIndex(self.dim, self.columns)  # the columns never change

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __bool__(self) -> bool:
        return True

    @property
    def _backward(self) -> str | None:
        return next((name for name in ("record_backward", "backward") if name in self.columns), None)

    def _unique_keys(self) -> pd.MultiIndex:
        frame = pd.DataFrame({str(name): self.columns[name] for name in sorted(self.columns, key=str)})
        return pairing_keys(frame, self._backward, "An array", f".sel({self._backward}=0)")


def _variable(dim: Hashable, column: Array, attrs: Mapping[Hashable, object] | None) -> xr.Variable:
    """dask leaves an IndexVariable in memory, so a chunked array can still be grouped by step."""
    if column.dtype.kind in "OU":
        # Modes are held as shared `str` objects, which is quick, and shown as text, which dask can size.
        data = PandasIndexingAdapter(pd.Index(column, dtype=object, copy=False), "U7")
    else:
        data = PandasIndexingAdapter(pd.Index(column, copy=False), column.dtype)
    return xr.IndexVariable((dim,), data, attrs)  # type: ignore[no-untyped-call]


def _span(present: Array) -> str:
    if len(present) <= 6:
        return f"There are only {present.tolist()}."
    return f"There are {len(present)} from {present[0]} to {present[-1]}; a slice takes those that exist."

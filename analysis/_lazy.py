"""Arrays that xarray indexes, and that read only the records an index reaches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from capture._analysis._selection import BATCH_BYTES, Selection
from capture._core.record import Array
from capture._store.packing import dense


class LazyArray(BackendArray):
    """A subclass reads whole items of the first axis."""

    def __init__(self, selection: Selection, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.selection, self.shape, self.dtype = selection, shape, dtype
        self.items_in_batch = max(1, BATCH_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._get)

    def _get(self, key: tuple[Any, ...]) -> Array:
        first, *rest = key
        items = np.arange(*first.indices(self.shape[0])) if isinstance(first, slice) else np.atleast_1d(first)
        if all(
            isinstance(part, slice) and len(range(n)[part]) == n
            for part, n in zip(rest, self.shape[1:], strict=True)
        ):
            found = _outer(self._items(items), rest)
        else:  # a batch at a time, so that one unit of a huge tap takes little memory
            batches = np.split(items, range(self.items_in_batch, len(items), self.items_in_batch))
            found = np.concatenate([_outer(self._items(batch), rest).copy() for batch in batches])
        return found[0, ...] if isinstance(first, int | np.integer) else found

    def _items(self, items: Array) -> Array:
        if not len(items) or not math.prod(self.shape[1:]):
            return np.empty((len(items), *self.shape[1:]), self.dtype)
        return self.read(items)

    def read(self, items: Array) -> Array:
        raise NotImplementedError


class Stacked(LazyArray):
    """`(record, *shape)`, padded to the largest shape."""

    def read(self, items: Array) -> Array:
        selection, items = self.selection.narrowed(items)
        places, shape = selection.places, self.shape[1:]
        full = np.array([found == shape for found in places.shapes])[places.shape[items]]
        if full.all() and places.dense[items].all():
            return selection.joined(items).reshape(len(items), *shape)
        out = np.full((len(items), *shape), _padding(self.dtype), self.dtype)
        value_of = selection.reader()
        for place, row in enumerate(items.tolist()):
            value = dense(value_of(row))
            out[place, ...][tuple(slice(extent) for extent in value.shape)] = value
        return out


class Joined(LazyArray):
    """Records joined along their first axis. A scalar is repeated to fill its record's length."""

    def __init__(
        self, selection: Selection, lengths: Array, tail: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(selection, (int(lengths.sum()), *tail), dtype)
        self._lengths, self._ends = lengths, np.cumsum(lengths)

    def read(self, items: Array) -> Array:
        record = np.searchsorted(self._ends, items, "right")
        changes = np.concatenate([[True], record[1:] != record[:-1]])
        selection, rows = self.selection.narrowed(record[changes])
        places = selection.places
        if places.dense[rows].all():
            flat = selection.joined(rows)
        else:
            value_of = selection.reader()
            flat = np.concatenate([dense(value_of(row)).reshape(-1) for row in rows.tolist()])
        held = np.array([shape[0] if shape else 1 for shape in places.shapes])[places.shape[rows]]
        read = np.cumsum(changes) - 1
        within = np.minimum(items - (self._ends - self._lengths)[record], held[read] - 1)
        wanted = (np.cumsum(held) - held)[read] + within
        found = flat.reshape(-1, *self.shape[1:])
        return found if np.array_equal(wanted, np.arange(len(found))) else found[wanted]


def _outer(values: Array, key: list[Any]) -> Array:
    for axis, part in reversed(list(enumerate(key, 1))):
        values = values[(slice(None),) * axis + (part,)]
    return values


def _padding(dtype: np.dtype[Any]) -> bytes | float:
    if dtype.kind == "O":
        return b""
    return np.nan if "float" in dtype.name or dtype.kind == "c" else 0

"""Batches of sequences of any length as one lazy array of tokens, and any array of rows as shuffled batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from capture._analysis import _arrays
from capture._analysis._lazy import LazyArray
from capture._analysis._selection import Selection
from capture._core.record import Array
from capture._store.packing import dense

#: Rows are shuffled within this much memory, which is filled with this many runs of neighbours from all over the tap.
_SHUFFLED_BYTES, _RUNS = 128 << 20, 256


class Tokens(LazyArray):
    """Each item is one position of one example of one record."""

    def __init__(
        self, selection: Selection, counts: Array, places: Array, tail: tuple[int, ...], dtype: np.dtype[Any]
    ):
        super().__init__(selection, (len(places), *tail), dtype)
        self._ends, self._places = np.cumsum(counts), places

    def read(self, items: Array) -> Array:
        out = np.empty((len(items), *self.shape[1:]), self.dtype)
        record = np.searchsorted(self._ends, items, "right")
        order = np.argsort(record, kind="stable")
        wanted, starts = np.unique(record[order], return_index=True)
        selection, rows = self.selection.narrowed(wanted)
        value_of = selection.reader()
        for row, own in zip(rows.tolist(), np.split(order, starts[1:]), strict=True):
            out[own] = dense(value_of(row)).reshape(-1, *self.shape[1:])[self._places[items[own]]]
        return out


def tokens(selection: Selection, name: str, masks: tuple[Selection, str] | None) -> xr.DataArray:
    selection, dtype, shapes = _arrays.with_values(selection, name)
    tails = sorted({shape[2:] for shape in shapes})
    if min(map(len, shapes)) < 2 or len(tails) > 1:
        raise ValueError(
            f"{name!r} has records of shape {min(shapes, key=len)} and {max(shapes)}. Tokens need (example, position, "
            "...), where only the first two axes vary."
        )
    sizes, lengths = _arrays.extents(selection, 0), _arrays.extents(selection, 1)
    if masks is None:
        each = [np.arange(count) for count in sizes * lengths]
    else:
        each = list(
            _unmasked(selection, name, *masks, list(zip(sizes.tolist(), lengths.tolist(), strict=True)))
        )
    counts, places = np.array(list(map(len, each))), np.concatenate(each)
    row, position = np.divmod(places, np.repeat(lengths, counts))
    given = selection.dimensions(len(tails[0]) + 2)[2:]
    dims = _arrays.dimension_names(
        "token", [None if dim in ("example", "position") else dim for dim in given], 2
    )
    own = {"example": np.repeat(np.cumsum(sizes) - sizes, counts) + row, "position": position}
    coordinates = _arrays.record_coordinates(selection, "token", counts, dims, own)
    return _arrays.data_array(
        _arrays.lazy_variable(dims, Tokens(selection, counts, places, tails[0], dtype)), coordinates, name
    )


def batches(rows: xr.DataArray, size: int, seed: int | None) -> Iterator[Array]:
    """Each row once. Only the last batch may be smaller."""
    most = max(_SHUFFLED_BYTES // max(rows.nbytes // max(len(rows), 1), 1), 1)
    run = max(most // _RUNS, 1)
    starts, rng = np.arange(0, len(rows), run), np.random.default_rng(seed)
    if seed is not None:
        rng.shuffle(starts)
    left = np.empty((0, *rows.shape[1:]), rows.dtype)
    for first in range(0, len(starts), most // run):
        items = (np.sort(starts[first : first + most // run])[:, None] + np.arange(run)).reshape(-1)
        found = rows.variable[items[items < len(rows)]].values
        found = found if seed is None else found[rng.permutation(len(found))]
        found = np.concatenate([left, found]) if len(left) else found
        whole = len(found) - len(found) % size
        yield from (found[start : start + size].copy() for start in range(0, whole, size))
        left = found[whole:].copy()
    if len(left):
        yield left


def _unmasked(
    selection: Selection, name: str, masks: Selection, mask_name: str, shapes: list[tuple[int, int]]
) -> Iterator[Array]:
    masks, keys = _arrays.with_values(masks, mask_name)[0], _arrays.record_keys(selection, name)
    rows, value_of = _arrays.record_keys(masks, mask_name).get_indexer(keys), masks.reader()
    for key, row, shape in zip(keys, rows.tolist(), shapes, strict=True):
        mask = None if row < 0 else dense(value_of(row))
        if mask is None or mask.shape[:2] != shape or mask.size != shape[0] * shape[1]:
            has = "no record" if mask is None else f"shape {mask.shape}"
            raise ValueError(
                f"At step {key[2]}, {name!r} has {shape[0]} examples of {shape[1]} tokens, and the mask {mask_name!r} "
                f"has {has}. Record a mask of that shape in the same steps."
            )
        yield np.flatnonzero(mask != (b"" if mask.dtype == object else 0))

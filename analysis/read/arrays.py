"""Taps as lazy xarray objects: by record, by row, by token, and lined up example by example.

An array holds a `Selection`, and reads only the records that an index reaches. `record_index` gives it coordinates.
`Run` imports this module on first use, since importing xarray is slow.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from capture._analysis.read.catalog import Catalog, Query
from capture._analysis.read.columns import numbers, of_text, pairing_keys, rows_by, to_frame, used
from capture._analysis.read.filters import FILTER_COLUMNS
from capture._analysis.read.record_index import RecordIndex
from capture._analysis.read.selection import BATCH_BYTES, Selection, select
from capture._core.record import Array
from capture._store import layout
from capture._store.codec import dense, numpy_dtype
from capture._store.size_limit import Trimmed
from capture._store.values import parse_shape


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


_RECORD_KEYS = ("attempt", "mode", "step", "worker", "replica", "call")


@dataclass(frozen=True)
class Stack:
    """What it takes a pass over a tap's index rows to learn of its array."""

    name: str
    dims: list[str]
    values: Stacked
    coordinates: xr.Coordinates
    sizes: dict[str, Array]  # each record's, on the axes where they differ
    nbytes: int  # of those rows

    def array(self) -> xr.DataArray:
        """A new one, which the user may change."""
        sizes = {name: ("record", extent.copy()) for name, extent in self.sizes.items()}
        coordinates = self.coordinates.copy().assign(sizes)
        return data_array(lazy_variable(self.dims, self.values), coordinates, self.name)


def stack(selection: Selection, name: str) -> Stack:
    selection, dtype, shapes = with_values(selection, name)
    if len({len(shape) for shape in shapes}) > 1:
        raise _unlike(
            name, f"values of different ranks, such as {min(shapes, key=len)} and {max(shapes, key=len)}"
        )
    largest = tuple(map(max, zip(*shapes, strict=True)))
    dims = dimension_names("record", selection.dimensions(len(largest)), 0)
    sizes = {}
    for axis, dim in enumerate(dims[1:]):
        if any(shape[axis] != largest[axis] for shape in shapes):
            sizes[f"{dim}_size"] = extents(selection, axis)
    values = Stacked(selection, (len(selection), *largest), dtype)
    coordinates = record_coordinates(selection, "record", None, dims)
    return Stack(name, dims, values, coordinates, sizes, selection.table.get_total_buffer_size())


def rows(selection: Selection, name: str) -> xr.DataArray:
    selection, dtype, shapes = with_values(selection, name)
    tail, lengths = _tail(name, shapes), extents(selection, 0)
    first, *rest = selection.dimensions(max(map(len, shapes))) or [None]
    dims = dimension_names(first or "row", rest, 1)
    variable = lazy_variable(dims, Joined(selection, lengths, tail, dtype))
    return data_array(variable, record_coordinates(selection, dims[0], lengths, dims), name)


def aligned(selections: Mapping[str, Selection], ids: tuple[Selection, str] | None = None) -> xr.Dataset:
    """`ids` gives the coordinate `id`, if it has a record for each that is lined up."""
    valued = {name: with_values(selection, name) for name, selection in selections.items()}
    keys = {name: record_keys(selection, name) for name, (selection, _, _) in valued.items()}
    common = next(iter(keys.values()))
    for found in keys.values():
        common = common[found.get_indexer(common) >= 0]
    if not len(common):
        raise ValueError(
            f"{' and '.join(map(repr, keys))} have no step, replica and call in common, so there is nothing "
            "to line up. Record them in the same steps."
        )
    chosen = {name: valued[name][0].take(found.get_indexer(common)) for name, found in keys.items()}
    shapes = {name: _shapes(selection) for name, selection in chosen.items()}
    batched = {name: extents(selection, 0) for name, selection in chosen.items() if shapes[name] != [()]}
    leader, lengths = next(iter(batched.items()), ("", np.ones(len(common), np.int64)))
    for name, own in batched.items():
        for row in np.flatnonzero(own != lengths)[:1]:
            raise ValueError(
                f"At step {common[row][2]}, {leader!r} has {lengths[row]} rows and {name!r} has {own[row]}. "
                "Only taps whose first axis is the batch, and scalars, can be lined up."
            )
    variables: dict[Hashable, xr.Variable] = {}
    sizes: dict[str, int] = {}
    for name, selection in chosen.items():
        tail = _tail(name, shapes[name])
        given = selection.dimensions(len(tail) + 1)[1:]
        dims = dimension_names("example", given, 1)
        for axis, extent in enumerate(tail, 1):
            shared = given[axis - 1] and dims[axis] not in chosen
            if not shared or sizes.setdefault(dims[axis], extent) != extent:
                dims[axis] = f"{name}_{dims[axis]}"
        variables[name] = lazy_variable(dims, Joined(selection, lengths, tail, valued[name][1]))
    taken = {*variables, *sizes}
    latest_pass = max(chosen.values(), key=lambda one: numbers(one.table, "backward").max())
    found_ids = None if ids is None or "id" in taken else _ids(*ids, common, lengths)
    if found_ids is not None and found_ids.dtype.kind in "iu":
        return xr.Dataset(
            variables, record_coordinates(latest_pass, "example", lengths, taken, {"id": found_ids})
        )
    lined_up = xr.Dataset(variables, record_coordinates(latest_pass, "example", lengths, taken))
    return lined_up if found_ids is None else lined_up.assign_coords(id=("example", found_ids))


def _ids(selection: Selection, name: str, keys: pd.MultiIndex, lengths: Array) -> Array | None:
    """Each lined-up example's id, or `None` unless every one of them has exactly one."""
    selection = selection.take(selection.kept_values())
    # A step has one record of ids, however many calls the other taps have in it.
    places = (
        record_keys(selection, name).droplevel("call").drop_duplicates().get_indexer(keys.droplevel("call"))
        if len(selection)
        else [-1]
    )
    if min(places) < 0 or not np.array_equal(
        extents(selection := selection.take(np.asarray(places)), 0), lengths
    ):
        return None
    found: Array = rows(selection, name).values
    return found.reshape(-1) if found.size == len(found) else None


def record_keys(selection: Selection, name: str) -> pd.MultiIndex:
    frame = to_frame(selection.table, (*_RECORD_KEYS, "backward")).astype({"mode": str})
    return pairing_keys(frame, "backward", repr(name), "run.examples(names, backward=0)")


def with_values(selection: Selection, name: str) -> tuple[Selection, np.dtype[Any], list[tuple[int, ...]]]:
    """The records that have values, their one dtype, and their shapes."""
    if not len(selection):
        raise KeyError(f"No record of {name!r} matches. `run.index({name!r})` lists those that exist.")
    kinds = used(selection.table, "kind")
    if not selection.table["fingerprint"].null_count:
        raise ValueError(
            f"Only fingerprints were kept of {name!r}: read them with `run.index({name!r})`. To have values, "
            'record with keep="values" or `values_every`.'
        )
    if kinds == ["stats"]:
        raise ValueError(
            f"Only statistics were kept of {name!r}: read them with `run.stats({name!r})`. To have values, "
            'record with keep="values" or `values_every`, and choose steps that have not given way to `max_size`.'
        )
    if "stats" in kinds:
        selection = selection.take(selection.kept_values())
    if "ragged" in kinds:
        raise ValueError(f"{name!r} is ragged, so it makes no array. Read it with `run.records({name!r})`.")
    dtypes = used(selection.table, "dtype")
    if len(dtypes) > 1:
        raise _unlike(name, f"values of several dtypes ({', '.join(dtypes)})")
    try:
        return selection, numpy_dtype(dtypes[0]), _shapes(selection)
    except ValueError as error:
        raise layout.damaged(selection.files, "index", str(error)) from None


def _shapes(selection: Selection) -> list[tuple[int, ...]]:
    return [parse_shape(text) for text in used(selection.table, "shape")]


def extents(selection: Selection, axis: int) -> Array:
    """Each record's extent on an axis, or 1 if it has no such axis."""
    return of_text(selection.table, "shape", lambda text: (*parse_shape(text)[axis:], 1)[0], np.int64)


def _tail(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    # An empty batch adds no rows, whatever its other axes are.
    tails = sorted({shape[1:] for shape in shapes if shape[:1] != (0,)} or {shapes[0][1:]})
    if len(tails) > 1:
        raise ValueError(
            f"The records of {name!r} can't be joined: their shapes after the first axis differ, such as "
            f"{tails[0]} and {tails[-1]}. Use `run[{name!r}]`, which pads them, or `run.records({name!r})`."
        )
    return tails[0]


def _unlike(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name!r} has {what}, so it makes no one array. Choose some with a filter, as in "
        f"`run.array({name!r}, mode=...)`, or read it with `run.records({name!r})`."
    )


def dimension_names(first: str, given: Sequence[str | None], start: int) -> list[str]:
    names = [first]
    for axis, name in enumerate(given, start):
        name = name or f"dim_{axis}"
        names.append(f"{name}_{axis}" if name in names else name)
    return names


def lazy_variable(dims: Sequence[str], array: LazyArray) -> xr.Variable:
    # The wrappers that `xarray.open_dataset` uses: values are read once, and can then be changed.
    wrap: Any = indexing
    data = wrap.MemoryCachedArray(wrap.CopyOnWriteArray(wrap.LazilyIndexedArray(array)))
    chunks = dict(zip(dims, (max(1, n) for n in (array.items_in_batch, *array.shape[1:])), strict=True))
    return xr.Variable(dims, data, encoding={"preferred_chunks": chunks})


def data_array(variable: xr.Variable, coordinates: xr.Coordinates, name: str) -> xr.DataArray:
    # Unlike DataArray's constructor, this copies no coordinate.
    return xr.Dataset({"__value__": variable}, coordinates)["__value__"].rename(name)


def record_coordinates(
    selection: Selection,
    dim: str,
    repeats: Array | None,
    taken: Collection[Hashable],
    more: Mapping[Any, Array] | None = None,
) -> xr.Coordinates:
    """A coordinate whose name an axis or a tap has taken becomes `record_<name>`."""
    columns: dict[Hashable, Array] = {}
    for name in FILTER_COLUMNS:
        table = selection.table
        column = of_text(table, name, str, object) if name == "mode" else numbers(table, name)
        if repeats is not None:
            column = np.repeat(column, repeats)
        columns[f"record_{name}" if name in taken else name] = column
    return xr.Coordinates.from_xindex(RecordIndex(dim, {**columns, **(more or {})}))


#: Of index rows, at about 120 bytes each.
MOST_BYTES = 256 << 20


class RecentArrays:
    """Keeps the index rows of the taps that were last read whole, since `run[name].sel(...)` is often in a loop."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._trimmed = Trimmed({})
        self._stacks: dict[str, Stack] = {}  # the latest last
        self._lock = threading.Lock()

    def stack(self, name: str) -> Stack:
        self.catalog.require_same_run()
        trimmed = Trimmed.read(self.catalog.files)
        with self._lock:
            if trimmed != self._trimmed:
                self._trimmed, self._stacks = trimmed, {}
            found = self._stacks.pop(name, None) or stack(select(self.catalog, Query([name])), name)
            self._stacks[name] = found
            while sum(one.nbytes for one in self._stacks.values()) > MOST_BYTES:
                del self._stacks[next(iter(self._stacks))]
        return found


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
        selection, rows = self.selection.narrowed(np.unique(record))
        value_of = selection.reader()
        for row, own in zip(rows.tolist(), rows_by(record), strict=True):
            out[own] = dense(value_of(row)).reshape(-1, *self.shape[1:])[self._places[items[own]]]
        return out


def tokens(selection: Selection, name: str, masks: tuple[Selection, str] | None) -> xr.DataArray:
    selection, dtype, shapes = with_values(selection, name)
    tails = sorted({shape[2:] for shape in shapes})
    if min(map(len, shapes)) < 2 or len(tails) > 1:
        raise ValueError(
            f"{name!r} has records of shape {min(shapes, key=len)} and {max(shapes)}. Tokens need (example, position, "
            "...), where only the first two axes vary."
        )
    sizes, lengths = extents(selection, 0), extents(selection, 1)
    if masks is None:
        each = [np.arange(count) for count in sizes * lengths]
    else:
        each = list(
            _unmasked(selection, name, *masks, list(zip(sizes.tolist(), lengths.tolist(), strict=True)))
        )
    counts, places = np.array(list(map(len, each))), np.concatenate(each)
    row, position = np.divmod(places, np.repeat(lengths, counts))
    given = selection.dimensions(len(tails[0]) + 2)[2:]
    dims = dimension_names("token", [None if dim in ("example", "position") else dim for dim in given], 2)
    own = {"example": np.repeat(np.cumsum(sizes) - sizes, counts) + row, "position": position}
    coordinates = record_coordinates(selection, "token", counts, dims, own)
    return data_array(
        lazy_variable(dims, Tokens(selection, counts, places, tails[0], dtype)), coordinates, name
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
    """For each record, the flat places of the tokens whose mask is not zero."""
    masks, keys = with_values(masks, mask_name)[0], record_keys(selection, name)
    rows, value_of = record_keys(masks, mask_name).get_indexer(keys), masks.reader()
    for key, row, shape in zip(keys, rows.tolist(), shapes, strict=True):
        mask = None if row < 0 else dense(value_of(row))
        if mask is None or mask.shape[:2] != shape or mask.size != shape[0] * shape[1]:
            has = "no record" if mask is None else f"shape {mask.shape}"
            raise ValueError(
                f"At step {key[2]}, {name!r} has {shape[0]} examples of {shape[1]} tokens, and the mask {mask_name!r} "
                f"has {has}. Record a mask of that shape in the same steps."
            )
        yield np.flatnonzero(mask != (b"" if mask.dtype == object else 0))

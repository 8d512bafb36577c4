"""Taps as lazy xarray objects: record by record, row by row, and lined up example by example."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

from capture._analysis import _columns, _filters
from capture._analysis._backward import pairing_keys
from capture._analysis._lazy import Joined, LazyArray, Stacked
from capture._analysis._record_index import RecordIndex
from capture._analysis._selection import Selection
from capture._core.record import Array
from capture._store import layout
from capture._store.dtypes import numpy_dtype
from capture._store.values import parse_shape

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
    latest_pass = max(chosen.values(), key=lambda one: _columns.numbers(one.table, "backward").max())
    numbers = None if ids is None or "id" in taken else _ids(*ids, common, lengths)
    if numbers is not None and numbers.dtype.kind in "iu":
        return xr.Dataset(
            variables, record_coordinates(latest_pass, "example", lengths, taken, {"id": numbers})
        )
    lined_up = xr.Dataset(variables, record_coordinates(latest_pass, "example", lengths, taken))
    return lined_up if numbers is None else lined_up.assign_coords(id=("example", numbers))


def _ids(selection: Selection, name: str, keys: pd.MultiIndex, lengths: Array) -> Array | None:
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
    frame = _columns.to_frame(selection.table, (*_RECORD_KEYS, "backward")).astype({"mode": str})
    return pairing_keys(frame, "backward", repr(name), "run.examples(names, backward=0)")


def with_values(selection: Selection, name: str) -> tuple[Selection, np.dtype[Any], list[tuple[int, ...]]]:
    """The records that have values, their one dtype, and their shapes."""
    if not len(selection):
        raise KeyError(f"No record of {name!r} matches. `run.index({name!r})` lists those that exist.")
    kinds = _columns.used(selection.table, "kind")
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
    dtypes = _columns.used(selection.table, "dtype")
    if len(dtypes) > 1:
        raise _unlike(name, f"values of several dtypes ({', '.join(dtypes)})")
    try:
        return selection, numpy_dtype(dtypes[0]), _shapes(selection)
    except ValueError as error:
        raise layout.damaged(selection.files, "index", str(error)) from None


def _shapes(selection: Selection) -> list[tuple[int, ...]]:
    return [parse_shape(text) for text in _columns.used(selection.table, "shape")]


def extents(selection: Selection, axis: int) -> Array:
    """Each record's extent on an axis, or 1 if it has no such axis."""
    return _columns.of_text(
        selection.table, "shape", lambda text: (*parse_shape(text)[axis:], 1)[0], np.int64
    )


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
    for name in _filters.COLUMNS:
        if name == "mode":
            column = _columns.of_text(selection.table, name, str, object)
        else:
            column = _columns.numbers(selection.table, name)
        if repeats is not None:
            column = np.repeat(column, repeats)
        columns[f"record_{name}" if name in taken else name] = column
    return xr.Coordinates.from_xindex(RecordIndex(dim, {**columns, **(more or {})}))

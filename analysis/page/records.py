"""The records that one tap has at one step, as the page lists them, and the part of a value that it draws."""

from __future__ import annotations

import base64
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from capture._analysis.page import Document, rounded
from capture._analysis.read.columns import label, numbers, of_text
from capture._analysis.read.history import History
from capture._analysis.read.roles import OF_WEIGHTS, Role
from capture._analysis.read.selection import Selection
from capture._analysis.read.summaries import nonfinite_rows
from capture._core.errors import StoreError
from capture._core.record import Array, Ragged, Sparse
from capture._core.statistics import bin_edges, elements, statistics
from capture._store.index import STATISTICS, codes
from capture._store.size_limit import Trimmed
from capture._store.values import parse_shape

#: What tells one record of a step from the others.
KEYS = ("replica", "call", "backward", "worker", "attempt")
#: A value is read whole, and its checksums with it, so a larger one is not shown.
MOST_BYTES = 256 << 20
MOST_LISTED = 256

#: A tap's label and a mode.
SeriesKey = tuple[str, str]

_COLUMNS = (*KEYS, "epoch", "train_step", "nonfinite", "kind", "dtype", "shape", *STATISTICS)


def selections(
    history: History, steps: Mapping[SeriesKey, Sequence[int] | range]
) -> Iterator[tuple[SeriesKey, Selection]]:
    """The records of these steps of each series. Taps mostly share their steps, and then one query serves all."""
    alike = defaultdict(list)
    for (series, mode), wanted in steps.items():
        name, backward = history.sources[series]
        alike[mode, backward, wanted if isinstance(wanted, range) else tuple(wanted)].append(name)
    for (mode, backward, wanted), names in alike.items():
        where = {"mode": mode, "step": wanted, "backward": history.passes_of(backward)}
        selection = history.run._select(names, where, "histogram", *STATISTICS)
        positions, choices = codes(selection.table["name"])
        for code in np.unique(positions):
            yield (label(choices[code], backward), mode), selection.take(np.flatnonzero(positions == code))


def given_way(history: History, name: str | None = None, **where: Any) -> dict[tuple[str, str], int]:
    """By tap and mode, the last step of these records whose values were deleted to keep within `max_size`."""
    catalog = history.run._catalog
    trimmed, found = Trimmed.read(catalog.files), dict[tuple[str, str], int]()
    if any(trimmed.ends.values()):
        # A scan that doesn't ask for `kind` still gives the arrays that are gone.
        for table in catalog.scan(history.run._query(name, where), ("name", "mode", "step", "array")):
            table = table.drop_null()
            gone = table.filter(of_text(table, "array", trimmed.holds))
            for row in gone.group_by(["name", "mode"]).aggregate([("step", "max")]).to_pylist():
                key = row["name"], row["mode"]
                found[key] = max(row["step_max"], found.get(key, 0))
    return found


def by_step(selection: Selection) -> dict[int, Selection]:
    steps = numbers(selection.table, "step")
    return {int(step): selection.take(np.flatnonzero(steps == step)) for step in np.unique(steps)}


def chosen(selection: Selection, keys: Mapping[str, int | None]) -> int | None:
    """Of the records that have these keys, the first faulty one or else the first. record.js does the same."""
    matches = np.ones(len(selection), bool)
    for key in KEYS:
        if keys.get(key) is not None:
            matches &= numbers(selection.table, key) == keys[key]
    faulty = matches & (np.array(selection.table["nonfinite"].to_pylist()) == "found")
    return int(np.argmax(faulty if faulty.any() else matches)) if matches.any() else None


def shape_of(selection: Selection, row: int) -> tuple[int, ...]:
    return parse_shape(selection.table["shape"][row].as_py())


def listing(
    selection: Selection,
    role: Role,
    rooms: Mapping[int, int],
    *,
    at: Sequence[int] = (),
    budget: float = math.inf,
) -> Document:
    """One step's records.

    Args:
        rooms: for each record whose value is to be shown, the `room` of its window.
        budget: the bytes that may be read for the statistics of the others, where the index has none.
    """
    rows: Array = np.union1d(np.arange(min(len(selection), MOST_LISTED)), np.array(list(rooms), int))
    records = selection.table.select(_COLUMNS).take(rows).to_pylist()
    value_of = selection.reader(or_none=True)
    for row, record in zip(rows.tolist(), records, strict=True):
        size, shown = int(selection.places.nbytes[row]), row in rooms
        if record["kind"] == "stats":
            record["histogram"] = _histogram(selection.table["histogram"][row].as_py()) if shown else None
        elif size > MOST_BYTES:
            record["problem"] = (
                f"Its value takes {size / 2**20:,.0f} MiB, and the page reads none above "
                f"{MOST_BYTES / 2**20:,.0f} MiB. Read it with run.records, or record fewer examples."
            )
        elif shown or (record["count"] is None and (budget := budget - size) >= 0):
            try:
                value = value_of(row)
            except StoreError as error:
                record["damage"] = str(error)
                continue
            if value is None:  # it has just given way
                record.update(kind="stats", histogram=None)
                continue
            items = elements(value)
            if record["count"] is None:
                record.update(zip(STATISTICS, statistics(items[None])[0].item(), strict=True))
            if shown:
                record["window"] = window(
                    value,
                    dims_of(selection, row, items.ndim),
                    role,
                    at=at,
                    room=rooms[row],
                    faulty=record["nonfinite"] in ("found", "skipped"),
                )
    for record in records:
        record.update({key: None for key in STATISTICS if not math.isfinite(record[key] or 0)})
    return {"records": records, "count": len(selection)}


def _histogram(counts: list[int] | None) -> Document | None:
    if counts is None or not len(used := np.flatnonzero(counts)):
        return None
    bins = slice(used[0], used[-1] + 1)
    lower, upper = (rounded(side[bins], 3) for side in bin_edges())
    return {"counts": counts[bins], "lower": lower, "upper": upper}


#: The most that one picture shows of its columns, its rows and its panels.
_SHOWN, _VECTOR = (256, 128, 4), 2048
#: Of images it shows more: this many pixels along each side, and as many panels as fit in so many elements.
_SIDE, _IMAGES, _IMAGE_ELEMENTS = 256, 16, 32_768
_EXAMPLES = 32  # in a window that has no room to spare
_LONGEST_TEXT, _ROWS_NAMED = 200, 16
_ATTENTION_AXES = ("example", "head", "query", "key")
_NOT_BATCHED = (*OF_WEIGHTS, Role.BOOKKEEPING, Role.UNKNOWN)
_MAY_BE_PHOTOS = (Role.INPUT, Role.BATCH, Role.SAMPLE, Role.UNKNOWN)


class Layout(NamedTuple):
    """How a value is drawn."""

    #: The axes of the picture's columns, rows and panels, as far as it has them, and how much of each it shows.
    axes: list[int]
    shown: list[int]
    #: The axis of the channels, in a batch of images. With `color`, they are red, green and blue.
    channels: int | None = None
    color: bool = False


def layout_of(shape: Sequence[int], dims: Sequence[str | None], role: Role) -> Layout:
    channels = _channel_axis(shape, dims, role)
    order, color, shown = list(range(len(shape))), False, _SHOWN
    if channels is not None:
        height, width = (axis for axis in (1, 2, 3) if axis != channels)
        color = shape[channels] == 3 and role in _MAY_BE_PHOTOS and min(shape[height], shape[width]) > 3
        order = [0, *[channels] * (not color), height, width]
        plane = max(min(shape[height], _SIDE) * min(shape[width], _SIDE) * (3 if color else 1), 1)
        shown = (_SIDE, _SIDE, min(max(_IMAGE_ELEMENTS // plane, 1 if color else 2), _IMAGES))
    axes = [axis for axis in reversed(order) if shape[axis] > 1][:3]
    if channels is not None and min(shape[height], shape[width]) < 2:  # it has no plane to show
        shown = _SHOWN
    return Layout(axes, list(shown[: len(axes)]) if len(axes) > 1 else [_VECTOR], channels, color)


def _channel_axis(shape: Sequence[int], dims: Sequence[str | None], role: Role) -> int | None:
    """Keras puts channels last. Names say otherwise, or else a square in only the last two axes does."""
    if len(shape) != 4 or role in (*OF_WEIGHTS, Role.ATTENTION) or {"head", "query", "key"} & set(dims):
        return None
    for axis in (1, 3):
        if (dims[axis] or "").startswith("channel"):
            return axis
    if shape[2] == shape[3] != shape[1]:
        return 1 if shape[1] == 3 and role is Role.INPUT else None
    return 3


def dims_of(selection: Selection, row: int, rank: int) -> list[str | None]:
    names = [
        None if one is None else str(one) for one in json.loads(selection.table["dims"][row].as_py() or "[]")
    ]
    return names if len(names) == rank else [None] * rank


def extents(shape: Sequence[int], dims: Sequence[str | None], role: Role, room: int = 0) -> list[int]:
    """The shape of a window: that of one picture, and more where `room` elements allow it."""
    layout, found = layout_of(shape, dims, role), [min(extent, 1) for extent in shape]
    for axis, most in zip(layout.axes, layout.shown, strict=False):
        found[axis] = min(shape[axis], most)
    if layout.channels is not None and layout.color:
        found[layout.channels] = 3
    if not room and len(layout.axes) > 1 and role not in OF_WEIGHTS:
        found[0] = min(found[0], _EXAMPLES)
    for axis in reversed(range(len(shape)) if math.prod(shape) else ()):
        found[axis] = max(found[axis], min(shape[axis], room * found[axis] // math.prod(found)))
    return found


def window(
    value: Array | Ragged | Sparse,
    dims: Sequence[str | None],
    role: Role,
    *,
    at: Sequence[int] = (),
    room: int = 0,
    faulty: bool = False,
) -> Document:
    """The elements from `at` on, exactly. With no `at`, a `faulty` value's first NaN or Inf is among them."""
    items = value if isinstance(value, np.ndarray) else value.values
    dims = dims if isinstance(value, np.ndarray) else [None] * items.ndim
    layout, size = layout_of(items.shape, dims, role), extents(items.shape, dims, role, room)
    start = [*at, *[0] * items.ndim][: items.ndim]
    bad_rows = nonfinite_rows(value) if faulty else ()
    if bad_rows and not at:
        first = np.unravel_index(np.argmin(np.isfinite(items)), items.shape)
        least = extents(items.shape, dims, role)
        start = [int(place - place % extent) for place, extent in zip(first, least, strict=True)]
    start = [max(min(place, extent - 1), 0) for place, extent in zip(start, items.shape, strict=True)]
    # An axis that fits is held whole, so that a file lets the reader move along it.
    corner = [
        0 if held == extent else place for place, held, extent in zip(start, size, items.shape, strict=True)
    ]
    part = np.asarray(
        items[tuple(slice(low, low + held) for low, held in zip(corner, size, strict=True))], items.dtype
    )
    names = _axis_names(dims, role, layout)
    document: Document = {
        "shape": items.shape,
        "axes": layout.axes,
        "shown": layout.shown,
        "color": _color(items, layout),
        "names": names if isinstance(value, np.ndarray) else ["item", *names[1:]],
        "at": start,
        "corner": corner,
        "size": part.shape,
        "badRows": bad_rows[:_ROWS_NAMED],
        "badRowCount": len(bad_rows),
        **_encoded(part),
    }
    if not isinstance(value, np.ndarray):
        document["places"] = _places(value, np.arange(corner[0], corner[0] + len(part))).tolist()
    return document


def _color(items: Array, layout: Layout) -> Document | None:
    """The axis of red, green and blue, and the numbers that are drawn as the darkest and the brightest."""
    if not layout.color or items.dtype.kind in "Oc" or not items.size:
        return None
    found = statistics(items[None])[0]
    low, high = float(np.nan_to_num(found["min"])), float(np.nan_to_num(found["max"]))
    if low >= 0 and high <= 255:  # pixels as they are mostly stored. Any others were standardised
        low, high = 0, 1 if high <= 1 else 255 if high > 16 else high
    return {"axis": layout.channels, "low": low, "high": high if high > low else low + 1}


def _axis_names(dims: Sequence[str | None], role: Role, layout: Layout) -> list[str]:
    usual: Sequence[str] = ["example"] if role not in _NOT_BATCHED else ["row", "column"][: len(dims)]
    if role is Role.ATTENTION and len(dims) == 4:
        usual = _ATTENTION_AXES
    elif layout.channels is not None and (role is not Role.UNKNOWN or layout.color):
        usual = ["example", "y", "x"]
        usual.insert(layout.channels, "channel")
    elif len(dims) != 2:
        usual = usual[:1]
    elif len(usual) == 1:
        usual = [*usual, "column"]
    return [name or (usual[axis] if axis < len(usual) else f"axis {axis}") for axis, name in enumerate(dims)]


def _places(value: Ragged | Sparse, items: Array) -> Array:
    """Where in the whole tensor each of these stored items lies."""
    if isinstance(value, Sparse):
        return value.indices[items]
    inner = []
    for splits in reversed(value.row_splits):
        rows = np.searchsorted(splits, items, "right") - 1
        inner.append(items - splits[rows])
        items = rows
    return np.stack([items, *reversed(inner)], axis=1)


def _encoded(part: Array) -> Document:
    """`data` is the bytes of a JavaScript typed array. `text` is for what none can hold."""
    if part.dtype == object:
        return {"text": [_text(item) for item in part.flat]}
    found: Document = {}
    if part.dtype.kind == "c":
        found["text"] = [str(item).strip("()") for item in part.flat]
        part = np.abs(part)
    wide = part.dtype.itemsize > 4
    if part.dtype.kind in "bu":
        kind = "<u8" if wide else "<u4"
    elif "int" in part.dtype.name:
        kind = "<i8" if wide else "<i4"
    else:
        kind = "<f8" if wide else "<f4"
    return found | {"type": kind[1:], "data": base64.b64encode(part.astype(kind).tobytes()).decode()}


def _text(item: bytes) -> str:
    return item[:_LONGEST_TEXT].decode(errors="backslashreplace") + "…" * (len(item) > _LONGEST_TEXT)

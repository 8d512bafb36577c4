"""Cuts out the part of a value that the page draws, and says what each of its axes is."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence

import numpy as np

from capture._analysis._nonfinite import nonfinite_rows
from capture._analysis._report.packing import Document
from capture._analysis._roles import OF_WEIGHTS, Role
from capture._core.record import Array, Ragged, Sparse

#: The most that one picture shows of its columns, its rows and its panels. picture.js has the same.
_SHOWN, _VECTOR = (256, 128, 4), 2048
_EXAMPLES = 32  # in a window that has no room to spare
_LONGEST_TEXT, _ROWS_NAMED = 200, 16
_ATTENTION_AXES = ("example", "head", "query", "key")
_NOT_BATCHED = (*OF_WEIGHTS, Role.BOOKKEEPING, Role.UNKNOWN)


def drawn_axes(shape: Sequence[int], role: Role) -> list[int]:
    """The axes of a picture's columns, rows and panels, as far as it has them."""
    axes = list(range(len(shape)))
    if len(shape) == 4 and role not in (*OF_WEIGHTS, Role.ATTENTION) and shape[2] != shape[3]:
        axes = [0, 3, 1, 2]  # an image: its channels are last
    return [axis for axis in reversed(axes) if shape[axis] > 1][:3]


def extents(shape: Sequence[int], role: Role, room: int = 0) -> list[int]:
    """The shape of a window: that of one picture, and more where `room` elements allow it."""
    axes, found = drawn_axes(shape, role), [min(extent, 1) for extent in shape]
    for axis, most in zip(axes, _SHOWN if len(axes) > 1 else [_VECTOR], strict=False):
        found[axis] = min(shape[axis], most)
    if not room and len(axes) > 1 and role not in OF_WEIGHTS:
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
    size = extents(items.shape, role, room)
    start = [*at, *[0] * items.ndim][: items.ndim]
    bad_rows = nonfinite_rows(value) if faulty else ()
    if bad_rows and not at:
        first = np.unravel_index(np.argmin(np.isfinite(items)), items.shape)
        least = extents(items.shape, role)
        start = [int(place - place % extent) for place, extent in zip(first, least, strict=True)]
    start = [max(min(place, extent - 1), 0) for place, extent in zip(start, items.shape, strict=True)]
    # An axis that fits is held whole, so that a file lets the reader move along it.
    corner = [
        0 if held == extent else place for place, held, extent in zip(start, size, items.shape, strict=True)
    ]
    part = np.asarray(
        items[tuple(slice(low, low + held) for low, held in zip(corner, size, strict=True))], items.dtype
    )
    names = _axis_names(dims if isinstance(value, np.ndarray) else [None] * items.ndim, role)
    document: Document = {
        "shape": items.shape,
        "axes": drawn_axes(items.shape, role),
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


def _axis_names(dims: Sequence[str | None], role: Role) -> list[str]:
    usual: Sequence[str] = ["example"] if role not in _NOT_BATCHED else ["row", "column"][: len(dims)]
    if role is Role.ATTENTION and len(dims) == 4:
        usual = _ATTENTION_AXES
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

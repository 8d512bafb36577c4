"""Cuts small tensors into the planes that the report draws as heat maps."""

from __future__ import annotations

from typing import Any

import numpy as np

from analysis._columns import numbers
from analysis._report.packing import rounded
from analysis._roles import OF_WEIGHTS, Role
from analysis._selection import Selection
from capture._core.record import Array

_MOST_COLUMNS, _MOST_ROWS, _MOST_PANELS = 256, 128, 4
_MOST_EXAMPLES = 32
_ATTENTION_AXES = {1: "head", 2: "query", 3: "key"}


def of(selection: Selection, role: Role) -> tuple[list[dict[str, Any]], int]:
    """Pictures of the first record of the first, a middle and the last step, and how many cells they have."""
    rows = selection.kept_values()
    steps, firsts = np.unique(numbers(selection.table, "step")[rows], return_index=True)
    found, cells, value_of = [], 0, selection.reader()
    for place in sorted({0, len(steps) // 2, len(steps) - 1}) if len(steps) else ():
        value = value_of(int(rows[firsts[place]]))
        if not isinstance(value, np.ndarray) or value.dtype == object or not value.size:
            continue
        usual = _ATTENTION_AXES if role is Role.ATTENTION and value.ndim == 4 else {}
        names = [
            name or usual.get(axis, f"axis {axis}")
            for axis, name in enumerate(selection.dimensions(value.ndim))
        ]
        if (cut := _cut(value, names, role)) is not None:
            planes, picture = cut
            cells += sum(plane.size for plane in planes.values())
            panels = [{"title": title, "z": rounded(plane, 3)} for title, plane in planes.items()]
            found.append(picture | {"step": int(steps[place]), "panels": panels})
    return found, cells


def _cut(value: Array, names: list[str], role: Role) -> tuple[dict[str, Array], dict[str, Any]] | None:
    if value.ndim == 3 and value.shape[2] == 1:
        value, names = value[:, :, 0], names[:2]
    caption = ""
    if value.ndim == 2:
        if len(value) > (most := _MOST_ROWS // 2 if role in OF_WEIGHTS else _MOST_EXAMPLES):
            value, caption = value[:most], f"the first {most} of {len(value)} rows"
        value, names = value[None], ["", *names]
    elif value.ndim == 4 and role not in OF_WEIGHTS:
        value, names, caption = value[0], names[1:], "the first example"
        if role is not Role.ATTENTION and value.shape[1] != value.shape[2]:  # an image: its channels are last
            value, names = np.moveaxis(value, 2, 0), [names[2], *names[:2]]
    elif value.ndim != 3:
        return None
    if not 1 < value.shape[1] <= _MOST_ROWS or not 1 < value.shape[2] <= _MOST_COLUMNS:
        return None
    planes = {
        f"{names[0]}: {number}" if names[0] else "": np.abs(plane) if plane.dtype.kind == "c" else plane
        for number, plane in enumerate(value[:_MOST_PANELS])
    }
    return planes, {"rows": names[1], "columns": names[2], "caption": caption}

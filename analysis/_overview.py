"""What a run holds, tap by tap, as a table and as its `repr`."""

from __future__ import annotations

import html
from typing import Any

import pandas as pd

from capture._analysis._catalog import Catalog, Query
from capture._core.record import MODES
from capture._store.values import parse_shape
from capture._store.workers import patched_names

_SHOWN = 12
_GROUPED_BY = ["name", "mode", "kind", "dtype", "shape"]
_COLUMNS = ["name", "records", "values", "modes", "first_step", "last_step", "dtype", "shape"]


def overview(catalog: Catalog, query: Query) -> pd.DataFrame:
    taps: dict[str, list[dict[str, Any]]] = {}
    for table in catalog.scan(query, [*_GROUPED_BY, "step"]):
        groups = table.group_by(_GROUPED_BY, use_threads=False).aggregate(
            [("step", f) for f in ("count", "min", "max")]
        )
        for group in groups.to_pylist():
            taps.setdefault(group["name"], []).append(group)
    return pd.DataFrame([_row(name, taps[name]) for name in sorted(taps)], columns=_COLUMNS)


def as_text(catalog: Catalog) -> str:
    lines, taps = [f"<capture.Run {catalog.files.path}: {_summary(catalog)}>"], catalog.taps
    lines += [f"  {name if name.isprintable() else ascii(name)}" for name in taps[:_SHOWN]]
    return "\n".join(lines + [f"  and {len(taps) - _SHOWN} more"] * (len(taps) > _SHOWN))


def as_html(catalog: Catalog) -> str:
    taps, path = catalog.taps, html.escape(catalog.files.path)
    table = overview(catalog, Query(taps[:_SHOWN])).to_html(index=False, border=0, escape=True)
    more = f"<p>and {len(taps) - _SHOWN} more: see <code>run.overview()</code></p>" * (len(taps) > _SHOWN)
    return f"<div><p><b>capture.Run</b> <code>{path}</code>: {_summary(catalog)}</p>{table}{more}</div>"


def _summary(catalog: Catalog) -> str:
    catalog.require_same_run()
    taps, inventory = len(catalog.taps), catalog.inventory
    missing = f" ({'; '.join(inventory.missing_files()[:_SHOWN])})" * bool(inventory.missing)
    parts = [f"{taps} tap{'s' * (taps != 1)}", catalog.state + missing]
    parts += [f"{inventory.attempts} attempts"] * (inventory.attempts > 1)
    parts += [f"{sum(catalog.dropped.values())} records dropped"] * bool(catalog.dropped)
    parts += ["patched"] * bool(patched_names(catalog.files))
    return ", ".join(parts)


def _row(name: str, groups: list[dict[str, Any]]) -> tuple[Any, ...]:
    shapes = {parse_shape(group["shape"]) for group in groups}
    shape = None
    if len({len(one) for one in shapes}) == 1:
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
    return (
        name,
        sum(group["step_count"] for group in groups),
        sum(group["step_count"] for group in groups if group["kind"] != "stats"),
        tuple(mode for mode in MODES if any(group["mode"] == mode for group in groups)),
        min(group["step_min"] for group in groups),
        max(group["step_max"] for group in groups),
        ", ".join(sorted({group["dtype"] for group in groups})),
        shape,
    )

"""What a run holds, tap by tap, as a table and as its `repr`."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis._catalog import Catalog, Query
from capture._core.errors import StoreError
from capture._core.record import MODES
from capture._store.values import parse_shape

if TYPE_CHECKING:
    from analysis._run import Run

_SHOWN = 12
_FORM = ["name", "mode", "kind", "dtype", "shape"]
_COLUMNS = ["name", "records", "values", "modes", "first_step", "last_step", "dtype", "shape"]


def overview(catalog: Catalog, query: Query) -> pd.DataFrame:
    taps: dict[str, list[dict[str, Any]]] = {}
    for table in catalog.scan(query, [*_FORM, "step"]):
        forms = table.group_by(_FORM, use_threads=False).aggregate(
            [("step", f) for f in ("count", "min", "max")]
        )
        for form in forms.to_pylist():
            taps.setdefault(form["name"], []).append(form)
    return pd.DataFrame([_row(name, taps[name]) for name in sorted(taps)], columns=_COLUMNS)


def as_text(run: Run) -> str:
    try:
        lines, taps = [f"<capture.Run {run.path}: {_summary(run)}>"], run._catalog.taps
    except StoreError as error:
        return f"<capture.Run: {error}>"
    lines += [f"  {name if name.isprintable() else ascii(name)}" for name in taps[:_SHOWN]]
    return "\n".join(lines + [f"  and {len(taps) - _SHOWN} more"] * (len(taps) > _SHOWN))


def as_html(run: Run) -> str:
    try:
        table = run.overview(run.taps[:_SHOWN]).to_html(index=False, border=0, escape=True)
    except StoreError as error:
        return f"<p><b>capture.Run</b>: {html.escape(str(error))}</p>"
    more = f"<p>and {len(run.taps) - _SHOWN} more: see <code>run.overview()</code></p>"
    heading = f"<p><b>capture.Run</b> <code>{html.escape(run.path)}</code>: {_summary(run)}</p>"
    return f"<div>{heading}{table}{more * (len(run.taps) > _SHOWN)}</div>"


def state(run: Run) -> str:
    if run._catalog.inventory.missing:
        return "files are missing"
    return "complete" if run.complete else "ended early" if run.closed else "still open, or crashed"


def _summary(run: Run) -> str:
    taps, missing = len(run._catalog.taps), run._catalog.inventory.missing_files()
    parts = [
        f"{taps} tap{'s' * (taps != 1)}",
        state(run) + f" ({'; '.join(missing[:_SHOWN])})" * bool(missing),
    ]
    parts += [f"{run.attempts} attempts"] * (run.attempts > 1)
    parts += [f"{sum(run.dropped.values())} records dropped"] * bool(run.dropped)
    return ", ".join(parts)


def _row(name: str, forms: list[dict[str, Any]]) -> tuple[Any, ...]:
    shapes = {parse_shape(form["shape"]) for form in forms}
    shape = None
    if len({len(one) for one in shapes}) == 1:
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
    return (
        name,
        sum(form["step_count"] for form in forms),
        sum(form["step_count"] for form in forms if form["kind"] != "stats"),
        tuple(mode for mode in MODES if any(form["mode"] == mode for form in forms)),
        min(form["step_min"] for form in forms),
        max(form["step_max"] for form in forms),
        ", ".join(sorted({form["dtype"] for form in forms})),
        shape,
    )

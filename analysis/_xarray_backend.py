"""Opens a run's taps as xarray Datasets."""

from __future__ import annotations

import re
from collections.abc import Iterable

import xarray as xr

from capture._analysis._run import Run


def escape(name: str) -> str:
    """A name for a node of a DataTree, where `/` would nest `a/grad` under `a` and force them to align."""
    escaped = re.sub("[%/]", lambda match: f"%{ord(match[0]):02X}", name)
    return escaped.replace(".", "%2E") if escaped in (".", "..") else escaped


def dataset(run: Run, tap: str | None, drop: str | Iterable[str] | None) -> xr.Dataset:
    if tap is None:
        if len(run.taps) != 1:
            raise ValueError(
                f"The run has {len(run.taps)} taps. Name one with `group=`, or use `xarray.open_datatree`."
            )
        (tap,) = run.taps
    if tap not in run:
        tap = {escape(name): name for name in run.taps}.get(tap.removeprefix("/"), tap)
    array = run[tap]
    if "value" in array.dims:
        array = array.rename(value="value_")
    return array.to_dataset(name="value").assign_attrs(name=tap).drop_vars(drop or (), errors="ignore")


def groups(run: Run, drop: str | Iterable[str] | None) -> dict[str, xr.Dataset]:
    found = {"/": xr.Dataset(attrs={"path": run.path, "complete": run.complete})}
    for tap in run.taps:
        try:
            found[f"/{escape(tap)}"] = dataset(run, tap, drop)
        except (ValueError, KeyError) as error:  # ragged, or only statistics: the other taps still open
            found[f"/{escape(tap)}"] = xr.Dataset(attrs={"name": tap, "no_value": error.args[0]})
    return found

"""xarray's `engine="capture"`. Every user of xarray imports this, so it imports nothing more until used."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from capture._analysis.read.run import Run


class Engine(xr.backends.BackendEntrypoint):
    description = "Open the taps of a tf-capture run"
    supports_groups = True

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        try:
            root = Path(filename_or_obj).expanduser() / "zarr.json"
            return root.is_file() and "capture" in json.loads(root.read_bytes())["attributes"]
        except (TypeError, OSError, ValueError, KeyError):
            return False

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        attempt: str = "latest",
        storage_options: Mapping[str, Any] | None = None,
    ) -> xr.Dataset:
        """The tap named `group`, as the variable `value`."""
        return _dataset(_open(filename_or_obj, attempt, storage_options), group, drop_variables)

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        attempt: str = "latest",
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, xr.Dataset]:
        return _groups(_open(filename_or_obj, attempt, storage_options), drop_variables)

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **options))


def _open(path: Any, attempt: Any, storage_options: Mapping[str, Any] | None) -> Run:
    from capture._analysis.read.run import open

    return open(path, attempt=attempt, storage_options=storage_options)


def _escape(name: str) -> str:
    """A name for a node of a DataTree, where `/` would nest `a/grad` under `a` and force them to align."""
    escaped = re.sub("[%/]", lambda match: f"%{ord(match[0]):02X}", name)
    return escaped.replace(".", "%2E") if escaped in (".", "..") else escaped


def _dataset(run: Run, tap: str | None, drop: str | Iterable[str] | None) -> xr.Dataset:
    if tap is None:
        if len(run.taps) != 1:
            raise ValueError(
                f"The run has {len(run.taps)} taps. Name one with `group=`, or use `xarray.open_datatree`."
            )
        (tap,) = run.taps
    if tap not in run:
        tap = {_escape(name): name for name in run.taps}.get(tap.removeprefix("/"), tap)
    array = run[tap]
    if "value" in array.dims:
        array = array.rename(value="value_")
    return array.to_dataset(name="value").assign_attrs(name=tap).drop_vars(drop or (), errors="ignore")


def _groups(run: Run, drop: str | Iterable[str] | None) -> dict[str, xr.Dataset]:
    found = {"/": xr.Dataset(attrs={"path": run.path, "complete": run.complete})}
    for tap in run.taps:
        try:
            found[f"/{_escape(tap)}"] = _dataset(run, tap, drop)
        except (ValueError, KeyError) as error:  # ragged, or only statistics: the other taps still open
            found[f"/{_escape(tap)}"] = xr.Dataset(attrs={"name": tap, "no_value": error.args[0]})
    return found

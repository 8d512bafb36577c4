"""xarray's `engine="capture"`. Every user of xarray imports this, so it imports nothing more until used."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import xarray as xr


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
        backend, run = _open(filename_or_obj, attempt, storage_options)
        found: xr.Dataset = backend.dataset(run, group, drop_variables)
        return found

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        attempt: str = "latest",
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, xr.Dataset]:
        backend, run = _open(filename_or_obj, attempt, storage_options)
        return dict(backend.groups(run, drop_variables))

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **options))


def _open(path: str, attempt: Any, storage_options: Mapping[str, Any] | None) -> tuple[ModuleType, object]:
    from capture._analysis import open

    run = open(path, attempt=attempt, storage_options=storage_options)
    return importlib.import_module("capture._analysis._xarray_backend"), run

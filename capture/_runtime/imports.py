"""Runs code when a module is imported, since a Keras line may be imported after the session opens."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from capture._runtime.patches import Patches


def when_imported(name: str, act: Callable[[], None], patches: Patches) -> None:
    """Calls `act` now if `name` is loaded, or else once it is, unless `patches` has been restored by then."""
    if name in sys.modules:
        act()
        return
    finder = _Finder(name, act)
    sys.meta_path.insert(0, finder)
    patches.on_restore(lambda: sys.meta_path.remove(finder))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, act: Callable[[], None]) -> None:
        self._name, self._act = name, act

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == self._name else None
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                if self in sys.meta_path:
                    self._act()

            loader.exec_module = exec_module
        return spec

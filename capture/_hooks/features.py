"""When a hook is installed: once its feature is first used, and once its library has been imported.

A session lists all its hooks as it opens, each under a `Feature`. Code that begins to use a feature calls `need`. So
a program pays only for what it uses, and a library that has changed breaks only the features that rely on the change.
"""

from __future__ import annotations

import enum
import importlib.abc
import importlib.machinery
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from capture._hooks.attributes import Hooks


class Feature(enum.Enum):
    ALWAYS = enum.auto()
    # Traces need these, and a trace outlives its session. So each stays in use for the rest of the process.
    TRACED_TAPS = enum.auto()
    GRADIENTS = enum.auto()
    V1_GRAPH = enum.auto()
    # These end with the session.
    MULTI_WORKER = enum.auto()
    WATCH = enum.auto()
    WATCH_OPTIMIZER = enum.auto()
    WATCH_BATCH = enum.auto()
    WATCH_HEALTH = enum.auto()
    WATCH_ID = enum.auto()
    SCRIPT_LOOPS = enum.auto()


#: The features that each new session starts with.
lasting = {Feature.ALWAYS}
_open: list[Features] = []


def need(feature: Feature) -> None:
    if feature in (Feature.TRACED_TAPS, Feature.GRADIENTS, Feature.V1_GRAPH):
        lasting.add(feature)
    for features in _open:
        features.start(feature)


class Features:
    """Holds back each of a session's hooks until its feature is needed. It hears of needs until `hooks` is restored."""

    def __init__(self, hooks: Hooks) -> None:
        self._started = set(lasting)
        self._waiting: dict[Feature, list[Callable[[], object]]] = defaultdict(list)
        self._lock = threading.RLock()
        _open.append(self)
        hooks.on_restore(lambda: _open.remove(self))

    def when(self, feature: Feature, install: Callable[[], object]) -> None:
        with self._lock:
            self._waiting[feature].append(install)
            if feature in self._started:
                self.start(feature)

    def start(self, feature: Feature) -> None:
        with self._lock:
            self._started.add(feature)
            waiting = self._waiting[feature]
            while waiting:
                waiting[0]()  # one that raises stays, so the feature's next use is refused too
                del waiting[0]


def when_imported(name: str, act: Callable[[], None], hooks: Hooks) -> None:
    """Calls `act` now if `name` is loaded, or else once it is, unless `hooks` has been restored by then."""
    if name in sys.modules:
        act()
        return
    finder = _Finder(name, act)
    sys.meta_path.insert(0, finder)
    hooks.on_restore(lambda: sys.meta_path.remove(finder))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, act: Callable[[], None]) -> None:
        self.name, self.act = name, act

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == self.name else None
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                for finder in sys.meta_path[::-1]:  # Python has asked only the first
                    if isinstance(finder, _Finder) and finder.name == fullname and finder in sys.meta_path:
                        finder.act()

            loader.exec_module = exec_module
        return spec

"""Attributes that a session replaces, and puts back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from types import CellType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: A function that has been replaced, as its replacement gets it.
Original = Callable[..., Any]
_ABSENT = object()
_shared: dict[Hashable, tuple[int, Patches]] = {}
_lock = threading.RLock()


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph out of `function`. Unlike `do_not_convert`, it leaves AutoGraph on for what that calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


class Patches:
    """Replacements on classes, modules and instances, undone in reverse order."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        # Keras tracks whatever is set on a layer, so instances are changed behind its back.
        put: Any = setattr if isinstance(owner, type) else object.__setattr__
        remove: Any = delattr if isinstance(owner, type) else object.__delattr__
        put(owner, name, value)
        self._undo.append(lambda: remove(owner, name) if before is _ABSENT else put(owner, name, before))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Makes `owner.name(...)` call `around(original, ...)`."""
        original = getattr(owner, name)

        @unconverted
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, wrapper)

    def share(self, key: Hashable, install: Callable[[Patches], None]) -> None:
        """Has `install` done once for all who ask with this key, and undone when the last of them is restored."""

        def release() -> None:
            with _lock:
                holders, patches = _shared.pop(key)
                if holders > 1:
                    _shared[key] = holders - 1, patches
                else:
                    patches.restore()

        with _lock:
            holders, patches = _shared.get(key) or (0, Patches())
            _shared[key] = holders + 1, patches
            self._undo.append(release)
            if not holders:
                install(patches)

    def fill(self, cell: CellType, value: Any) -> None:
        """Replaces a variable of a closure."""
        self.on_restore(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
        cell.cell_contents = value

    def on_restore(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

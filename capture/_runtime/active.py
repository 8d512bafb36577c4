"""What code can't be handed, since the user or the framework calls it: the open session's parts, and its own thread."""

from __future__ import annotations

import threading
from typing import Any, TypeVar

from capture._hooks.attributes import Hooks

_Part = TypeVar("_Part")
_parts: dict[type, Any] = {}


def get(kind: type[_Part]) -> _Part | None:
    """The open session's part of this class, or `None` with no session."""
    return _parts.get(kind)


def publish(hooks: Hooks, *parts: object) -> None:
    """Lets `get` find the parts until `hooks` is restored."""
    hooks.on_restore(lambda: [_parts.pop(type(part), None) for part in parts])
    _parts.update({type(part): part for part in parts})


def adopt(thread: threading.Thread) -> None:
    """Says that the thread does a part of this one's work while this one waits, as a replica's does."""
    vars(thread)["_capture_callers"] = threads()


def threads() -> tuple[threading.Thread, ...]:
    """This thread, and then those for which it works."""
    own = threading.current_thread()
    return own, *vars(own).get("_capture_callers", ())

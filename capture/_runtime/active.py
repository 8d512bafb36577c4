"""The parts of the open session, for code that has no other way to them: the user's calls, and traced functions."""

from __future__ import annotations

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

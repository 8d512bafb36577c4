"""Attributes of a model or layer that are replaced for the length of one call, which several threads may be in."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from capture._patches import Patches, unconverted

_lock = threading.Lock()
_held: dict[tuple[int, str], tuple[int, Patches, Any]] = {}


class _Here(threading.local):
    def __init__(self) -> None:
        self.arounds: list[tuple[Any, str, Callable[..., Any]]] = []


_here = _Here()


@contextlib.contextmanager
def held(owner: Any, name: str, replace: Callable[[Any], Any]) -> Iterator[Any]:
    """Sets `owner.name` to `replace(its value)` until the last thread leaves, and gives that value."""
    key = (id(owner), name)
    with _lock:
        holders, patches, original = _held.get(key) or (0, Patches(), getattr(owner, name, None))
        if not holders:
            patches.set(owner, name, replace(original))
        _held[key] = holders + 1, patches, original
    try:
        yield original
    finally:
        with _lock:
            holders = _held.pop(key)[0] - 1
            if holders:
                _held[key] = holders, patches, original
            else:
                patches.restore()


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Makes `owner.name(...)` call `around(original, ...)`, in this thread only."""

    def dispatcher(original: Callable[..., Any]) -> Callable[..., Any]:
        @unconverted
        @functools.wraps(original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            call = original
            for its_owner, its_name, its_around in _here.arounds:
                if its_owner is owner and its_name == name:
                    call = functools.wraps(original)(functools.partial(its_around, call))
            return call(*args, **kwargs)

        return dispatch

    _here.arounds.append((owner, name, around))
    try:
        with held(owner, name, dispatcher):
            yield
    finally:
        _here.arounds.pop()

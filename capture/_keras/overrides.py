"""Attributes of a model or layer that are replaced for the length of one call, which several threads may be in."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from capture._hooks.attributes import unconverted

_lock = threading.Lock()
#: How many hold each attribute, its own value, and whether that was the instance's and not its class's.
_held: dict[tuple[int, str], tuple[int, Any, bool]] = {}
#: What `wrapped` has put around which attribute, for which thread.
_arounds: list[tuple[tuple[int, int, str], Callable[..., Any]]] = []


class held:
    """Sets `owner.name` to `replace(its value)` until the last thread leaves, and gives that value.

    It is a class, and goes behind the back of Keras's tracking, because every step of `fit` pays for it.
    """

    def __init__(self, owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._replace = owner, name, replace

    def __enter__(self) -> Any:
        owner, name = self._owner, self._name
        key = (id(owner), name)
        with _lock:
            holders, original, own = _held.get(key) or (0, getattr(owner, name, None), name in vars(owner))
            if not holders:
                object.__setattr__(owner, name, self._replace(original))
            _held[key] = holders + 1, original, own
        return original

    def __exit__(self, *_: object) -> None:
        owner, name = self._owner, self._name
        key = (id(owner), name)
        with _lock:
            holders, original, own = _held.pop(key)
            if holders > 1:
                _held[key] = holders - 1, original, own
            elif own:
                object.__setattr__(owner, name, original)
            else:
                object.__delattr__(owner, name)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any], *, innermost: bool = False) -> Iterator[None]:
    """Makes `owner.name(...)` call `around(original, ...)`, in this thread only."""

    def dispatcher(original: Callable[..., Any]) -> Callable[..., Any]:
        @unconverted
        @functools.wraps(original)
        def dispatch(*args: object, **kwargs: object) -> Any:
            call = original
            for key, its_around in _arounds[:]:
                if key == (threading.get_ident(), id(owner), name):
                    call = functools.wraps(original)(functools.partial(its_around, call))
            return call(*args, **kwargs)

        return dispatch

    entry = (threading.get_ident(), id(owner), name), around
    _arounds.insert(0 if innermost else len(_arounds), entry)
    try:
        with held(owner, name, dispatcher):
            yield
    finally:
        _arounds.remove(entry)

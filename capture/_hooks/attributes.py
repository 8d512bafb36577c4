"""The one way to replace an attribute of another library's module, class or object.

Sessions, `peek`, `patch` and replays may replace the same attribute, from several threads, and end in any order. So
each attribute has a stack of replacements, and taking one out of the middle rebuilds those above it.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, TypeVar

from capture._hooks import upstream

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: A function that has been replaced, as its replacement gets it.
Original = Callable[..., Any]

_INHERITED = object()
_lock = threading.RLock()
#: By the owner's `id` and the attribute's name, its replacements from the first to the latest.
_stacks: dict[tuple[int, str], list[_Replacement]] = {}
#: By the key of `Hooks.share`, the number of those who asked and what they share.
_shared: dict[Hashable, tuple[int, Hooks]] = {}

# A forked child undoes its parent's hooks, so no other thread may hold the lock then.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph out of `function`. Unlike `do_not_convert`, it leaves AutoGraph on for what that calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


class Hooks:
    """Changes to other libraries that are undone together, in reverse order, by `restore` or the end of `with`."""

    __slots__ = ("_undo",)

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(
        self, owner: Any, name: str, change: Callable[[Any], Any], *, outermost: bool = False
    ) -> None:
        """Sets `owner.name` to `change(its value)`. An `outermost` change stays around those that come later.

        The attribute must exist, since setting a name that nothing reads would fail in silence.
        """
        replacement = _Replacement(owner, name, change, outermost)
        replacement.add()
        self._undo.append(replacement.remove)

    def set(self, owner: Any, name: str, value: object) -> None:
        self.replace(owner, name, lambda _: value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], *, this_thread: bool = False) -> None:
        """Makes `owner.name(...)` call `around(original, ...)`. A class's method gets its instance after `original`."""
        thread = threading.get_ident()

        def wrapped(original: Original) -> Original:
            def always(*args: Any, **kwargs: Any) -> Any:
                return around(original, *args, **kwargs)

            def in_thread(*args: Any, **kwargs: Any) -> Any:
                return (always if threading.get_ident() == thread else original)(*args, **kwargs)

            return unconverted(functools.wraps(original)(in_thread if this_thread else always))

        self.replace(owner, name, wrapped)

    def fill(self, cell: CellType, value: Any) -> None:
        """Replaces a variable of a closure."""
        self.on_restore(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
        cell.cell_contents = value

    def share(self, key: Hashable, install: Callable[[Hooks], None]) -> None:
        """Has `install` done once for all who ask with this key, and undone when the last of them is restored."""
        with _lock:
            holders, hooks = _shared.get(key) or (0, Hooks())
            _shared[key] = holders + 1, hooks
            self._undo.append(functools.partial(_release, key))
            if not holders:
                install(hooks)

    def on_restore(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Hooks:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def _release(key: Hashable) -> None:
    with _lock:
        holders, hooks = _shared.pop(key)
        if holders > 1:
            _shared[key] = holders - 1, hooks
        else:
            hooks.restore()


@dataclass(eq=False, slots=True)
class _Replacement:
    owner: Any
    name: str
    change: Callable[[Any], Any]
    outermost: bool
    below: Any = _INHERITED  # what the owner itself had

    def add(self) -> None:
        with _lock:
            stack = _stacks.get((id(self.owner), self.name), [])
            place = next((n for n, other in enumerate(stack) if other.outermost), len(stack))
            own = stack[place].below if stack[place:] else vars(self.owner).get(self.name, _INHERITED)
            self._rebuild([*stack[:place], self, *stack[place:]], place, own)

    def remove(self) -> None:
        with _lock:
            stack = _stacks[id(self.owner), self.name]
            self._rebuild([other for other in stack if other is not self], stack.index(self), self.below)

    def _rebuild(self, stack: list[_Replacement], start: int, value: Any) -> None:
        for one in stack[start:]:
            one.below, value = value, one.change(self._value(value))
        self._put(value)  # once, so that no other thread finds the later ones missing
        if stack:
            _stacks[id(self.owner), self.name] = stack
        else:
            del _stacks[id(self.owner), self.name]

    def _value(self, own: Any) -> Any:
        """The attribute as it is when the owner itself has `own`."""
        owner, name = self.owner, self.name
        if not isinstance(owner, type):
            if own is not _INHERITED:
                return own
            if name not in vars(owner) and hasattr(owner, name):  # the quick way, since a step may pay for it
                return getattr(owner, name)
            found = _inherited(type(owner), name, owner)
            return found.__get__(owner, type(owner)) if hasattr(type(found), "__get__") else found
        found = _inherited(owner, name, owner, skip=1) if own is _INHERITED else own
        if not callable(found) or (found is own and type(own) is FunctionType):
            return found

        # A base's method is looked up at each call, since its own hooks come and go. Any other kind of function,
        # such as a `tf.function`, must be bound.
        @functools.wraps(found, updated=())
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = (
                getattr(super(owner, instance), name) if own is _INHERITED else own.__get__(instance, owner)
            )
            return bound(*args, **kwargs)

        return method

    def _put(self, value: Any) -> None:
        # Keras tracks whatever is set on a layer, so an instance is changed behind the back of its class.
        kind: Any = type if isinstance(self.owner, type) else object
        if value is _INHERITED:
            kind.__delattr__(self.owner, self.name)
        else:
            kind.__setattr__(self.owner, self.name, value)


def _inherited(kind: type, name: str, owner: object, skip: int = 0) -> Any:
    for base in kind.__mro__[skip:]:
        if name in vars(base):
            return vars(base)[name]
    raise upstream.missing(owner, name)

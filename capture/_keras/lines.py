"""The lines of the user's code that made each layer, loss and optimizer, and that compiled each model.

Keras keeps none of them, so a session notes them as they run. What was made before the session opened has no line.
"""

from __future__ import annotations

import functools
import inspect
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

from capture._core.description import Line
from capture._hooks.attributes import Original, unconverted
from capture._keras import Model
from capture._runtime.source import Place, is_users, users_line


class Lines:
    def __init__(self) -> None:
        #: By `id`, since an optimizer or a user's layer may have no hash.
        self._places: dict[tuple[str, int], tuple[weakref.ref[Any], Place]] = {}

    def noting(self, init: Original, *, only_direct: bool) -> Original:
        """A base class's `__init__`, such that it notes where each object is made.

        With `only_direct`, not one that Keras makes for the user, as it does a loss from its name.
        """

        @functools.wraps(init)
        def __init__(made: object, /, *args: Any, **kwargs: Any) -> None:
            init(made, *args, **kwargs)
            callers = (
                (frame.f_code.co_filename, line)
                for frame, line in traceback.walk_stack(inspect.currentframe())
                if frame.f_code.co_name != "__init__" or _first_argument(frame) is not made
            )
            self._note("made", made, [next(callers)] if only_direct else callers)

        # Keras reads the arguments' names with `getfullargspec`, which doesn't look through a wrapper.
        __init__.__signature__ = inspect.signature(init)  # type: ignore[attr-defined]
        return unconverted(__init__)

    def compile(self, compile: Original, model: Model, /, *args: Any, **kwargs: Any) -> Any:
        frames = traceback.walk_stack(inspect.currentframe())
        # A model's own `compile` only passes on what its caller chose.
        callers = ((one.f_code.co_filename, line) for one, line in frames if one.f_code.co_name != "compile")
        self._note("compiled", model, callers)
        return compile(model, *args, **kwargs)

    def of(self, made: object, model: Model | None = None) -> Line | None:
        """The line that made it, or else the one that compiled the model."""
        found = self._places.get(("made", id(made))) or self._places.get(("compiled", id(model)))
        return users_line([found[1]]) if found else None

    def _note(self, what: str, thing: object, callers: Iterable[Place]) -> None:
        if place := next(filter(is_users, callers), None):
            key, places = (what, id(thing)), self._places
            places[key] = weakref.ref(thing, lambda _: places.pop(key, None)), place


def _first_argument(frame: Any) -> object:
    names, code = frame.f_code.co_varnames, frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(names[0])
    return next(iter(frame.f_locals.get("args", ())), None)  # a decorator's

"""Every way of choosing by name becomes one predicate."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from capture._core.redaction import name_of


@dataclass(frozen=True)
class Selector:
    """One glob, regex, class or function. `matches` takes a name and the thing so named."""

    text: str
    matches: Callable[[str, Any], bool]


def selectors(option: str, given: Any, *, objects: bool = False) -> tuple[Selector, ...]:
    """One `Selector` for each item of `given`. With `objects`, classes and functions of the thing count too."""
    if isinstance(given, str):
        # A name that holds `[` or `*` also selects itself.
        return (Selector(given, lambda name, _: name == given or fnmatch.fnmatchcase(name, given)),)
    if isinstance(given, re.Pattern) and isinstance(given.pattern, str):
        return (Selector(given.pattern, lambda name, _: given.search(name) is not None),)
    if objects and isinstance(given, type):
        return (Selector(given.__name__, lambda _, thing: isinstance(thing, given)),)
    if objects and hasattr(given, "trainable_weights"):
        return (Selector(given.name, lambda _, thing: thing is given),)
    if objects and callable(given):
        return (Selector(name_of(given), lambda _, thing: bool(given(thing))),)
    if isinstance(given, list | tuple | set | frozenset):
        return tuple(one for item in given for one in selectors(option, item, objects=objects))
    kinds = "a glob, a compiled regex" + (
        ", a layer, a layer class, a function of a layer" if objects else ""
    )
    raise TypeError(f"`{option}` must be {kinds} or a list of them, not {given!r}.")


def nearest(text: str, names: Iterable[str], most: int = 5) -> str:
    """The names most like `text`, quoted, for an error message."""
    close = difflib.get_close_matches(text, list(names), most, cutoff=0)
    return ", ".join(map(repr, close)) or "none"

"""Checks that another library still has the private names that a feature relies on.

A plain read of a renamed attribute raises, but deep inside a step and with no hint of the cause. A name that is only
looked for, as among a frame's locals, would not even raise. So each feature lists its names, and they are looked up in
the library's compiled code when the feature is first used.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from types import CodeType

from capture._core.errors import CaptureError


def require(names: Mapping[str, str]) -> None:
    """Raises unless each place has its names, which are separated by spaces.

    A place is a module, a class or a function, as in `"package.module:Class.method"`. A function has
    the attributes, variables and inner functions that its code mentions. A class has its attributes and what its
    methods mention, which takes in the attributes that they give an instance. A module has its attributes.
    """
    for place, wanted in names.items():
        found = _names_in(place)
        for name in wanted.split():
            if name not in found:
                raise _changed(place, name)


def missing(owner: object, name: str) -> CaptureError:
    """The error for an attribute that a module, a class or an object lacks."""
    if inspect.ismodule(owner):
        return _changed(owner.__name__, name)
    kind = owner if isinstance(owner, type) else type(owner)
    return _changed(f"{kind.__module__}:{kind.__qualname__}", name)


def _changed(place: str, name: str) -> CaptureError:
    library = place.partition(":")[0].partition(".")[0]
    version = vars(sys.modules[library]).get("__version__", "(of unknown version)")
    return CaptureError(
        f"capture can't do this with {library} {version}, because it needs `{name}` in {place.replace(':', '.')}, and "
        f"that has no such name. Upgrade tf-capture, or install a version of {library} that its docs list."
    )


@functools.cache
def _names_in(place: str) -> frozenset[str]:
    try:
        found = pkgutil.resolve_name(place)
    except (ImportError, AttributeError):
        parent, _, name = place.replace(":", ".").rpartition(".")
        raise _changed(parent, name) from None
    if inspect.ismodule(found):
        return frozenset(vars(found))
    members = (
        [item for base in found.__mro__ for item in vars(base).items()]
        if isinstance(found, type)
        else [("", found)]
    )
    return frozenset(name for own, member in members for name in (own, *_mentioned_by(member)))


def _mentioned_by(member: object) -> Iterator[str]:
    for part in (member.fget, member.fset) if isinstance(member, property) else (member,):
        if callable(part) and inspect.isfunction(function := inspect.unwrap(part)):
            yield from _mentioned_in(function.__code__)


def _mentioned_in(code: CodeType) -> Iterator[str]:
    yield from (code.co_name, *code.co_names, *code.co_varnames, *code.co_cellvars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentioned_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as for `getattr`
            yield constant

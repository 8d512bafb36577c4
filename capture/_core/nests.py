"""Dicts, lists and tuples of values, whose leaves are named by their keys."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

#: A tensor, or dicts, lists and tuples of tensors.
Nest: TypeAlias = Any


def _children(value: Nest) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return None


def _is_text(key: object) -> bool:
    """Whether a key can be part of a name. Any other would print as its `repr`, with all that it holds."""
    if isinstance(key, tuple):
        return all(map(_is_text, key))
    return isinstance(key, int | float | None) or type(key).__str__ is not object.__str__


def leaves(value: Nest) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(child)
    else:
        yield value


def named_leaves(name: str, value: Nest, seen: set[str] | None = None) -> Iterator[tuple[str, Any]]:
    """Each leaf with its tap name. A `None` inside a dict, list or tuple stands for nothing."""
    children = _children(value)
    seen = set() if seen is None else seen
    if children is None:
        if name in seen:
            raise ValueError(f"Two of the tapped values would both be named {name!r}. Give them other keys.")
        seen.add(name)
        yield name, value
    for place, (key, child) in enumerate(children or ()):
        if child is not None:
            yield from named_leaves(f"{name}/{key if _is_text(key) else place}", child, seen)


def _same_type(value: Nest, children: dict[Any, Any]) -> Nest:
    if isinstance(value, MutableMapping | list):
        same = copy.copy(value)  # a subclass may have attributes, and any constructor
        for key, child in children.items():
            same[key] = child
        return same
    if hasattr(value, "_fields"):
        return value._make(children.values())
    return type(value)(children if isinstance(value, Mapping) else children.values())


def plain_container(value: Nest, children: dict[Any, Any]) -> Nest:
    """For a callback, which gets arrays where a subclass may insist on tensors."""
    if isinstance(value, Mapping):
        return OrderedDict(children) if isinstance(value, OrderedDict) else children
    if hasattr(value, "_fields"):
        return value._make(children.values())
    return (tuple if isinstance(value, tuple) else list)(children.values())


def map_leaves(
    name: str,
    value: Nest,
    new: Callable[[str, Any], Any],
    rebuild: Callable[[Any, dict[Any, Any]], Any] = _same_type,
) -> Nest:
    """The same structure, with `new(name, leaf)` for each leaf."""
    children = _children(value)
    if children is None:
        return new(name, value)
    mapped = {
        key: map_leaves(f"{name}/{key if _is_text(key) else place}", child, new, rebuild)
        for place, (key, child) in enumerate(children)
    }
    return rebuild(value, mapped)

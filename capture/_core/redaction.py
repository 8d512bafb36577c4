"""Names for the user's URLs and objects that are safe to print and to store, since either may hold a secret."""

from __future__ import annotations

import functools
import os
import re

# What comes before a host's `@`. A password may hold a slash, as AWS's do, and so may a path that holds an `@`.
# The colon before the first slash tells them apart, unless a port follows it.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*|[^/\s]*)@")
_QUERY = re.compile(r"""(://[^\s?#]*[?#])[^\s'"]+""")


def path_text(path: str | bytes | os.PathLike[str]) -> str:
    """A path or URL as text. `Path` folds a URL's two slashes into one, and it would then pass for a folder."""
    return re.sub(r"^(s3a?|gc?s|https?):/(?!/)", r"\1://", os.fsdecode(path))


def without_secrets(text: str) -> str:
    """The text, with `***` for the user, the password and the query of each URL in it."""
    return _QUERY.sub(r"\1***", _LOGIN.sub("***@", text))


def name_of(thing: object) -> str:
    """The name of a function or a class, or else of the object's class. A `repr` would show what it holds."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    name = getattr(thing, "__name__", None)
    return name if isinstance(name, str) else type(thing).__name__

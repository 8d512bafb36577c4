"""Text for messages and stored metadata: URLs and objects without their secrets, sizes, and suggestions.

Whatever prints or stores a user's URL or object goes through here, since either may hold a credential.
"""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Iterable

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


def size_text(nbytes: float) -> str:
    """Such as `467 MB`, which `max_size` also takes."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def nearest(text: str, names: Iterable[str], most: int = 5) -> str:
    """The names most like `text`, quoted, for an error message."""
    close = difflib.get_close_matches(text, list(names), most, cutoff=0)
    return ", ".join(map(repr, close)) or "none"

"""Tells the user's own lines of code from those of libraries, and gives their text in a form that a run may hold."""

from __future__ import annotations

import linecache
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from capture._core.description import Line
from capture._runtime import backend

#: A file and a line in it.
Place = tuple[str, int]

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
_LONGEST = 200  # characters
_COMMENT_OR_TEXT = re.compile(r"""\s*#.*|(?P<key>\w+\s*=\s*)?(?P<quote>["'])(?P<text>.*?)(?:(?P=quote)|$)""")
#: Such as "relu", "dense_1" and "float32". Any other text may be a URL, a path or a token.
_PLAIN_WORD = re.compile(r"[A-Za-z_]{0,32}\d{0,2}")
_SECRET_KEY = re.compile("token|key|secret|pass|auth", re.IGNORECASE)


def users_line(places: Iterable[Place]) -> Line | None:
    """The first of these that is in the user's own code."""
    if (place := next(filter(is_users, places), None)) is None:
        return None
    return Line(f"{place[0]}:{place[1]}", code_at(place))


def code_at(place: Place) -> str:
    return _COMMENT_OR_TEXT.sub(_without_secret, linecache.getline(*place).strip())[:_LONGEST]


def is_users(place: Place) -> bool:
    file = place[0]
    installed = "site-packages" in file or "dist-packages" in file
    return not (installed or file.startswith(_LIBRARIES) or backend.current().is_generated(file))


def _without_secret(match: re.Match[str]) -> str:
    """A run holds no secrets, so of a line's text only plain words are kept, and no comment."""
    if match["quote"] is None:
        return ""
    if _PLAIN_WORD.fullmatch(match["text"]) and not _SECRET_KEY.search(match["key"] or ""):
        return match[0]
    return f"{match['key'] or ''}{match['quote']}...{match['quote']}"

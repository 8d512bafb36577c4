"""Which values have given way to `max_size`.

A writer numbers its arrays in order, and they give way in that order. So one number for each writer tells them all.
It is the name of a file, which any worker may write, and which is written before the arrays are deleted.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from capture._core.errors import StoreError
from capture._store import layout
from capture._store.protocol import Files, Write

#: The number of an array that `seal` made for a writer. It lies after all of the writer's own.
SEALED = 10**9

_FOLDER = "trimmed"
_MARK = re.compile(r"([\w-]+)\.(\d+)\.json", re.ASCII)
_ARRAY = re.compile(rf"values/[\w-]+/({layout.WRITER.pattern})-(?:(?P<number>\d+)|sealed-.*)", re.ASCII)


class TrimmedError(StoreError):
    """A value gave way after its index row was read."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"Values of the run at {path} have given way to its `max_size` since they were chosen. "
            "Choose the records again, or choose later steps."
        )


@dataclass(frozen=True)
class Trimmed:
    #: For each writer whose values may give way, the number of its first array that has not.
    ends: Mapping[str, int]

    @classmethod
    def read(cls, files: Files) -> Trimmed:
        return cls(dict(sorted(_marks(files))))

    def holds(self, array: str) -> bool:
        found = owner(array) if self.ends else None
        return found is not None and found[1] < self.ends.get(found[0], 0)


def owner(array: str) -> tuple[str, int] | None:
    """The writer and the number of the array at this path."""
    match = _ARRAY.fullmatch(array)
    return (match[1], int(match["number"] or SEALED)) if match else None


def mark(files: Files, writer: str, end: int) -> None:
    """Says that the writer's arrays before `end` are gone. With 0 it says only that they may go."""
    files.write_all([Write(_key(writer, end), [b"{}"], shared=True)])
    files.delete([_key(name, older) for name, older in _marks(files) if name == writer and older < end])


def _marks(files: Files) -> list[tuple[str, int]]:
    return [(match[1], int(match[2])) for match in filter(None, map(_MARK.fullmatch, files.names(_FOLDER)))]


def _key(writer: str, end: int) -> str:
    return f"{_FOLDER}/{writer}.{end}.json"

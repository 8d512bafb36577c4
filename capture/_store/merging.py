"""Merges a writer's index files as they pile up, since a reader must open each of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from capture._store import index
from capture._store.protocol import Files

#: This many files that have been merged equally often become one. A row is so rewritten 5 times in a week.
MERGED_FILES = 4
#: No merge reads more than this, because records wait while it runs.
MERGED_BYTES = 32 << 20


class _Sealed(NamedTuple):
    first: int
    last: int
    nbytes: int
    merges: int


class Merger:
    """A merged file is written first and its parts deleted then. In between, readers pass over the parts."""

    def __init__(self, files: Files, writer: str) -> None:
        self._files, self._writer = files, writer
        #: The latest files, which may yet be merged. There is no gap between their commits.
        self._latest: list[_Sealed] = []

    def add(self, first: int, last: int, nbytes: int) -> None:
        if self._latest and self._latest[-1].last + 1 != first:
            self._latest = []
        self._latest.append(_Sealed(first, last, nbytes, 0))

    def merge(self, *, last: bool) -> bool:
        """Merges what is due, or with `last` all that fits. Returns whether it tried to write."""
        tried = False
        while parts := self._due(last):
            # A write that failed may have landed. The files are then let be, so no two ranges ever overlap.
            earlier, self._latest, tried = self._latest[: -len(parts)], [], True
            with contextlib.suppress(OSError):
                self._latest = [*earlier, self._merged(parts)]
        return tried

    def _due(self, last: bool) -> list[_Sealed]:
        parts = self._latest if last else self._latest[-MERGED_FILES:]
        while sum(part.nbytes for part in parts) > MERGED_BYTES:
            parts = self._latest = parts[1:]
        return parts if len(parts) >= MERGED_FILES and (last or parts[0].merges == parts[-1].merges) else []

    def _merged(self, parts: Sequence[_Sealed]) -> _Sealed:
        keys = [index.sealed_key(self._writer, part.first, part.last) for part in parts]
        encoder = index.Encoder(live=False)
        for key in keys:
            with index.opened(self._files, key) as parquet:
                footer = index.read_footer(parquet)
                for group in range(parquet.num_row_groups):
                    encoder.append(index.read_columns(parquet, [group], index.SCHEMA.names))
        data = encoder.finish(footer.batches, footer.next_steps)
        self._files.write(index.sealed_key(self._writer, parts[0].first, parts[-1].last), data)
        self._files.delete(keys)
        return _Sealed(parts[0].first, parts[-1].last, len(data), parts[0].merges + 1)

"""Sets of commits, as ranges of numbers for each writer. A failed commit leaves a gap that is no loss."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from capture._store import layout
from capture._store.index import IndexFile

#: For each writer, the first and last commit of each range, in order.
Commits = Mapping[str, list[tuple[int, int]]]


def parse(document: Any) -> Commits:
    """From JSON. Raises `ValueError`, `TypeError` or `AttributeError` if it is something else."""
    if not all(map(layout.WRITER.fullmatch, document)):
        raise ValueError("a writer has no such name")
    return union({writer: [(int(a), int(b)) for a, b in ranges] for writer, ranges in document.items()})


def held_by(files: Iterable[IndexFile]) -> Commits:
    return union(*({file.writer: [(file.first, file.last)]} for file in files))


def union(*sets: Commits) -> Commits:
    joined: dict[str, list[tuple[int, int]]] = {}
    for writer, (first, last) in sorted((w, one) for each in sets for w in each for one in each[w]):
        ranges = joined.setdefault(writer, [])
        if ranges and first <= ranges[-1][1] + 1:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], last)
        else:
            ranges.append((first, last))
    return joined


def difference(wanted: Commits, found: Commits) -> Commits:
    absent: dict[str, list[tuple[int, int]]] = {}
    for writer, ranges in wanted.items():
        for first, last in ranges:
            for low, high in [*found.get(writer, ()), (last + 1, last + 1)]:
                if first < low and first <= last:
                    absent.setdefault(writer, []).append((first, min(last, low - 1)))
                first = max(first, high + 1)
    return absent

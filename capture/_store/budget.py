"""`max_size`: deletes the oldest values of a run, whichever worker or attempt wrote them.

A writer ends all its arrays each time they hold a small share of the budget, and lists them as one segment. A
segment's size and age are in its file's name, so one listing tells any worker what the whole run holds. Workers that
trim at the same time choose the same segments, so they need no lock.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from capture._core.record import Block
from capture._store import layout, trimmed
from capture._store.protocol import Files
from capture._store.sealing import seal_writer
from capture._store.trimmed import Trimmed

#: A writer may have three shares that no listing counts: its open segment, the padding of that, and live files.
_SHARES = 40
_FOLDER = "segments"
_NAME = re.compile(r"([\w-]+)\.(\d+)\.(\d+)\.(\d+)(\.kept)?\.json", re.ASCII)
_NEVER_TRIMMED = ("index", "live", "replay")


class Limit(NamedTuple):
    max_size: int
    workers: int = 1
    #: This job's values never give way, as a flight recorder's don't. Those of earlier attempts still may.
    keeps_values: bool = False


class Segment(NamedTuple):
    writer: str
    end: int  # the number of the writer's first array after it
    time: int  # of its latest record, in milliseconds
    nbytes: int
    kept: bool

    @property
    def key(self) -> str:
        return f"{_FOLDER}/{self.writer}.{self.end}.{self.time}.{self.nbytes}{'.kept' * self.kept}.json"


class Budget:
    """One writer's part. What fails here loses no record, and is tried again at the next `trim`.

    Args:
        has_ended: tells the writers that are gone, and whose unlisted arrays this one is to list.
    """

    def __init__(
        self, files: Files, run_id: str, writer: str, limit: Limit, has_ended: Callable[[str], bool] | None
    ) -> None:
        self._files, self._run_id, self._writer, self.limit = files, run_id, writer, limit
        self.segment_bytes = max(1, limit.max_size // (_SHARES * limit.workers))
        self._has_ended, self._time = has_ended, 0
        self._unlisted: list[tuple[Segment, list[str]]] = []
        if not limit.keeps_values:
            trimmed.mark(files, writer, 0)
        self.trim()

    def parts(self, blocks: Sequence[Block]) -> Iterator[Sequence[Block]]:
        """A batch in runs of whole steps that each fit a segment, so that its first steps can give way alone."""
        if not (blocks := [block for block in blocks if len(block)]):
            return
        keys = np.concatenate([block.keys[["train_step", "mode", "step"]] for block in blocks])
        lengths = [len(block) for block in blocks]
        sizes = np.repeat([block.nbytes / len(block) for block in blocks], lengths)
        part = np.zeros(len(keys), int)
        if sizes.sum() > self.segment_bytes:
            step = np.unique(keys, return_inverse=True)[1].reshape(-1)
            each = np.bincount(step, sizes)
            part = ((np.cumsum(each) - each) // self.segment_bytes).astype(int)[step]
        by_block = np.split(part, np.cumsum(lengths)[:-1])
        for number in np.unique(part):
            chosen = [(block, own == number) for block, own in zip(blocks, by_block, strict=True)]
            some = [b if rows.all() else b.take(np.flatnonzero(rows)) for b, rows in chosen if rows.any()]
            self._time = max(self._time, *(int(1000 * block.keys["time"].max()) for block in some))
            yield some

    def add_segment(self, arrays: Mapping[str, int], end: int) -> None:
        """Takes the sizes of this writer's finished arrays, which are all of those before `end`."""
        if arrays:
            segment = Segment(self._writer, end, self._time, self._on_disk(arrays), self.limit.keeps_values)
            self._unlisted.append((segment, list(arrays)))

    def trim(self) -> None:
        with contextlib.suppress(OSError):
            if self._has_ended is not None:
                self._unlisted += self._left_by(self._has_ended)
                self._has_ended = None
        with contextlib.suppress(OSError):
            while self._unlisted:
                segment, arrays = self._unlisted[0]
                self._files.write(segment.key, json.dumps({"arrays": arrays}).encode())
                del self._unlisted[0]
        with contextlib.suppress(OSError):
            segments, ends = _segments(self._files, self._run_id), Trimmed.read(self._files).ends
            excess = _fixed_bytes(self._files) + sum(one.nbytes for one in segments) - self.limit.max_size
            for segment in segments:
                marked = segment.end <= ends.get(segment.writer, 0)  # by a worker that may have died since
                if marked or (excess > 0 and not segment.kept):
                    self._delete(segment)
                    excess -= segment.nbytes

    def _on_disk(self, arrays: Mapping[str, int]) -> int:
        """A disk gives each file and folder whole blocks, so a small array takes many times its bytes."""
        sizes = dict(arrays)
        for array, nbytes in () if self._files.remote else arrays.items():
            with contextlib.suppress(OSError), os.scandir(folder := f"{self._files.path}/{array}") as found:
                blocks = os.stat(folder).st_blocks + sum(file.stat().st_blocks for file in found)
                sizes[array] = max(nbytes, 512 * blocks)
        return sum(sizes.values())

    def _delete(self, segment: Segment) -> None:
        try:
            listed = layout.read_json(self._files, segment.key).get("arrays")
        except FileNotFoundError:  # another worker was first
            return
        owners = {
            array: trimmed.owner(array) for array in map(str, listed if isinstance(listed, list) else ())
        }
        arrays = [
            a
            for a, found in owners.items()
            if found and found[0] == segment.writer and found[1] < segment.end
        ]
        trimmed.mark(self._files, segment.writer, segment.end)
        # The metadata goes first, since plain `zarr` would read a missing chunk as zeros.
        self._files.delete([f"{array}/{layout.METADATA}" for array in arrays])
        for array in arrays:
            self._files.delete_folder(array)
        self._files.delete([segment.key])

    def _left_by(self, has_ended: Callable[[str], bool]) -> list[tuple[Segment, list[str]]]:
        """For each writer that has ended, a last segment of the arrays that are in none."""
        for writer in filter(has_ended, filter(layout.WRITER.fullmatch, self._files.names("live"))):
            seal_writer(self._files, writer)
        # Segments first: one that is trimmed meanwhile is then among the marks.
        latest = {segment.writer: segment for segment in _segments(self._files, self._run_id)}
        ends = Trimmed.read(self._files).ends
        left: dict[str, Counter[str]] = defaultdict(Counter)
        for key, size in self._files.sizes("values").items():
            writer, number = trimmed.owner(array := key.rpartition("/")[0]) or ("", 0)
            listed = max(latest[writer].end if writer in latest else 0, ends.get(writer, 0))
            if writer and has_ended(writer) and number >= listed:
                left[writer][array] += size
        # A writer that had no `max_size` stored no statistics of its large values, so those must stay.
        newest = max((segment.time for segment in latest.values()), default=0)
        return [
            (
                Segment(writer, trimmed.SEALED + 1, newest, self._on_disk(arrays), writer not in ends),
                list(arrays),
            )
            for writer, arrays in left.items()
        ]


def bytes_that_stay(files: Files) -> int:
    """The size of all that can't give way."""
    segments = _segments(files, layout.run_id(layout.require_root(files)))
    return _fixed_bytes(files) + sum(segment.nbytes for segment in segments if segment.kept)


def _fixed_bytes(files: Files) -> int:
    return sum(sum(files.sizes(folder).values()) for folder in _NEVER_TRIMMED)


def _segments(files: Files, run_id: str) -> list[Segment]:
    """The oldest first."""
    found = [
        Segment(match[1], int(match[2]), int(match[3]), int(match[4]), bool(match[5]))
        for match in filter(None, map(_NAME.fullmatch, files.names(_FOLDER)))
        # The writers of format 1 don't tell their run, and their values are kept.
        if layout.WRITER.fullmatch(match[1]) and (match[5] or layout.writes_to(match[1], run_id))
    ]
    return sorted(found, key=lambda one: (layout.attempt_of(one.writer), one.time, one.end, one.writer))

"""How much space a run may take: `max_size`, or else half of what is free.

With `max_size`, a `Budget` deletes the oldest values, whichever worker or attempt wrote them. A writer ends all its
arrays each time they hold a small share of the limit, and lists them as one segment. A segment's size and age are in
its file's name, so one listing tells any worker what the whole run holds. Workers that trim at the same time choose the
same segments, so they need no lock. `Trimmed` tells readers which values are gone.

Without it, a run has a `Room`, so that the job can still save checkpoints. Nothing is deleted to keep to that. Values
stop first, and the rest of the room is left to statistics.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import psutil

from capture._core.errors import StoreError
from capture._core.record import Block
from capture._core.text import size_text
from capture._store import layout
from capture._store.arrays import BLOCK_BYTES
from capture._store.files import Files, Write
from capture._store.location import in_memory

#: The number of an array that `seal` made for a writer. It lies after all of the writer's own.
SEALED = 10**9

_MARKS = "trimmed"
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
    """Which values have been deleted to keep within `max_size`.

    A writer numbers its arrays in order, and they are deleted in that order. So one number for each writer tells them
    all. It is in the name of a file, which any worker may write, and which is written before the arrays are deleted.
    """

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
    return [(match[1], int(match[2])) for match in filter(None, map(_MARK.fullmatch, files.names(_MARKS)))]


def _key(writer: str, end: int) -> str:
    return f"{_MARKS}/{writer}.{end}.json"


#: A writer may have three shares that no listing counts: its open segment, the padding of that, and live files.
_SHARES = 40
_SEGMENTS = "segments"
_SEGMENT = re.compile(r"([\w-]+)\.(\d+)\.(\d+)\.(\d+)(\.kept)?\.json", re.ASCII)
_NEVER_TRIMMED = ("index", "live", "replay")


class Limit(NamedTuple):
    """A session's `max_size`, and how its workers share it."""

    max_size: int
    workers: int = 1
    #: This job's values never give way, as a flight recorder's don't. Those of earlier attempts still may.
    keeps_values: bool = False


class Segment(NamedTuple):
    """The arrays that a writer ended at one time. They are deleted together."""

    writer: str
    end: int  # the number of the writer's first array after it
    time: int  # of its latest record, in milliseconds
    nbytes: int
    kept: bool

    @property
    def key(self) -> str:
        return f"{_SEGMENTS}/{self.writer}.{self.end}.{self.time}.{self.nbytes}{'.kept' * self.kept}.json"


class Budget:
    """One writer's part. What fails here loses no record, and is tried again at the next `trim`.

    Args:
        has_ended: tells the writers that are gone, and whose unlisted arrays this one is to list.
        seal: seals the live files of such a writer, so that all its values are in arrays.
    """

    def __init__(
        self,
        files: Files,
        run_id: str,
        writer: str,
        limit: Limit,
        *,
        has_ended: Callable[[str], bool] | None,
        seal: Callable[[str], object],
    ) -> None:
        self._files, self._run_id, self._writer, self.limit = files, run_id, writer, limit
        self.segment_bytes = max(1, limit.max_size // (_SHARES * limit.workers))
        self._has_ended, self._seal, self._time = has_ended, seal, 0
        self._unlisted: list[tuple[Segment, list[str]]] = []
        if not limit.keeps_values:
            mark(files, writer, 0)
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
        """Lists the segments that are not yet listed, and deletes the oldest while the run is too large."""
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
            excess = (
                layout.bytes_in(self._files, _NEVER_TRIMMED)
                + sum(one.nbytes for one in segments)
                - self.limit.max_size
            )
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
        """The list is a file that anyone could have changed, so only its own writer's arrays are deleted."""
        try:
            listed = layout.read_json(self._files, segment.key).get("arrays")
        except FileNotFoundError:  # another worker was first
            return
        owners = {array: owner(array) for array in map(str, listed if isinstance(listed, list) else ())}
        arrays = [
            a
            for a, found in owners.items()
            if found and found[0] == segment.writer and found[1] < segment.end
        ]
        mark(self._files, segment.writer, segment.end)
        # The metadata goes first, since plain `zarr` would read a missing chunk as zeros.
        self._files.delete([f"{array}/{layout.METADATA}" for array in arrays])
        for array in arrays:
            self._files.delete_folder(array)
        self._files.delete([segment.key])

    def _left_by(self, has_ended: Callable[[str], bool]) -> list[tuple[Segment, list[str]]]:
        """For each writer that has ended, a last segment of the arrays that are in none."""
        for writer in filter(has_ended, filter(layout.WRITER.fullmatch, self._files.names("live"))):
            self._seal(writer)
        # Segments first: one that is trimmed meanwhile is then among the marks.
        latest = {segment.writer: segment for segment in _segments(self._files, self._run_id)}
        ends = Trimmed.read(self._files).ends
        left: dict[str, Counter[str]] = defaultdict(Counter)
        for key, size in self._files.sizes("values").items():
            writer, number = owner(array := key.rpartition("/")[0]) or ("", 0)
            listed = max(latest[writer].end if writer in latest else 0, ends.get(writer, 0))
            if writer and has_ended(writer) and number >= listed:
                left[writer][array] += size
        # A writer that had no `max_size` stored no statistics of its large values, so those must stay.
        newest = max((segment.time for segment in latest.values()), default=0)
        return [
            (
                Segment(writer, SEALED + 1, newest, self._on_disk(arrays), writer not in ends),
                list(arrays),
            )
            for writer, arrays in left.items()
        ]


def bytes_that_stay(files: Files) -> int:
    """The size of all that can't give way."""
    segments = _segments(files, layout.run_id(layout.require_root(files)))
    return layout.bytes_in(files, _NEVER_TRIMMED) + sum(
        segment.nbytes for segment in segments if segment.kept
    )


def _segments(files: Files, run_id: str) -> list[Segment]:
    """The oldest first."""
    found = [
        Segment(match[1], int(match[2]), int(match[3]), int(match[4]), bool(match[5]))
        for match in filter(None, map(_SEGMENT.fullmatch, files.names(_SEGMENTS)))
        # The writers of format 1 don't tell their run, and their values are kept.
        if layout.WRITER.fullmatch(match[1]) and (match[5] or layout.writes_to(match[1], run_id))
    ]
    return sorted(found, key=lambda one: (layout.attempt_of(one.writer), one.time, one.end, one.writer))


FOR_VALUES = 0.8


class Room(NamedTuple):
    """The bytes that each worker of an attempt may add."""

    values: int
    total: int


def measure_room(files: Files, workers: int) -> Room | None:
    """As an attempt begins. `None` for a store that has no size, such as a bucket."""
    if (free := _free(files)) is None:
        return None
    # Earlier attempts count, or a job that keeps restarting would take half of what is left each time.
    taken = _taken(files)
    half = (free + taken) / 2
    values, total = max(FOR_VALUES * half - taken, 0), max(half - taken, free / 100)
    return Room(int(values / workers), int(total / workers))


def require_room(files: Files, nbytes: int) -> None:
    """For what is written past the writer, as a step that is kept for replay is."""
    if (free := _free(files)) is not None and 2 * nbytes + _taken(files) > free:
        raise StoreError(no_room(files.path, f"its {size_text(nbytes)}"))


def no_room(path: str, kind: str) -> str:
    """The cause and the fix, once `kind` has stopped."""
    return (
        f"The run at {path} has no more room for {kind}: a run takes at "
        "most half of the space that was free. Pass max_size= to choose its size and to keep the latest values, or "
        'record less with every=, exclude= or keep="stats".'
    )


def _free(files: Files) -> int | None:
    if in_memory(files.path):
        return int(psutil.virtual_memory().available)
    return None if files.remote else shutil.disk_usage(files.path).free or None  # a mounted bucket may say 0


def _taken(files: Files) -> int:
    """A disk gives each file whole blocks."""
    sizes = (size for folder in layout.FOLDERS for size in files.sizes(folder).values())
    return sum(size + -size % BLOCK_BYTES for size in sizes)

"""Warns once if the run will use up its room on the disk within a day, or can't stay within `max_size`."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections import Counter

from capture._core.errors import CaptureWarning
from capture._core.text import size_text
from capture._runtime.diagnostics import Periodic
from capture._runtime.stages import Drained, Stage, StageContext
from capture._store.location import open_files
from capture._store.size_limit import FOR_VALUES, bytes_that_stay

#: The rate is taken over at least this long and this much, so that one large step is not mistaken for it.
WINDOW_SECONDS, WINDOW_BYTES = 5.0, 256 << 20
_DAY = 86_400
_NAMED = 3
_SIZE_SECONDS = 60  # between looks at a run that has a `max_size`


class DiskSpace(Stage):
    order = 60  # after the flight recorder, which holds most records back

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return os.path.isdir(context.path) and context.options.flight is None

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._sizes: Counter[str] = Counter()  # in this window
        self._has_values, self._total = False, 0
        self._began: tuple[float, int] | None = None  # the window's start, and the free space then

    def process(self, drained: Drained) -> None:
        if not drained.blocks:
            return
        with contextlib.suppress(OSError):  # the writer tells of a disk that has gone
            if self._began is None:  # these records took an unknown time, with tracing in it
                self._began = time.monotonic(), self._free()
                return
            for one in drained.blocks:
                self._sizes[one.block.name] += one.block.nbytes
                self._has_values |= one.block.values is not None
            (start, free_then), written = self._began, self._sizes.total()
            seconds = time.monotonic() - start
            if seconds >= WINDOW_SECONDS and written >= min(WINDOW_BYTES, free_then // 20):
                free, self._total = self._free(), self._total + written
                self._judge(written * self.context.workers, free_then - free, seconds, free)
                self._began, self._sizes, self._has_values = (time.monotonic(), free), Counter(), False

    def _judge(self, written: int, taken: int, seconds: float, free: int) -> None:
        options = self.context.options
        # Compression shrinks values and the index by a factor that only the disk shows.
        rate = (min(written, taken) if options.compression or not self._has_values else written) / seconds
        so_far = self._total * self.context.workers
        room = free if options.max_size else FOR_VALUES * (free + so_far) / 2 - so_far
        if rate * _DAY <= room or (options.max_size and options.max_size - so_far < free):
            return
        total = self._sizes.total()
        largest = ", ".join(
            f"{name!r} ({size / total:.0%})" for name, size in self._sizes.most_common(_NAMED)
        )
        fix = "Record fewer steps with every=, or fewer taps with exclude=."
        if self._has_values:
            fix = (
                f'Keep the latest values with max_size="{size_text(free / 2).replace(" ", "")}", or record less with '
                'keep="stats", every= or exclude=.'
            )
        message = (
            f"The run at {self.context.path} grows by {size_text(rate)} a second, so its room on a disk that has "
            f"{size_text(free)} free will be full in {_duration(room / rate)}. The largest taps are {largest}. {fix}"
        )
        self.context.diagnostics.report("disk", CaptureWarning(message), "warn")

    def _free(self) -> int:
        return shutil.disk_usage(self.context.path).free


class SizeLimit(Stage):
    order = 61

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return context.options.max_size is not None and context.worker == 0

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._files = open_files(context.path, context.options.storage_options)
        self.periodic = Periodic("capture-size", _SIZE_SECONDS, self.finish, context.diagnostics)

    def finish(self) -> None:
        limit = self.context.options.max_size or 0
        with contextlib.suppress(OSError):
            if (size := bytes_that_stay(self._files)) > limit:
                message = (
                    f"The run at {self.context.path} can't stay within its max_size of {size_text(limit)}, because "
                    f"{size_text(size)} of it never gives way: the index and its statistics, kept steps, a flight "
                    "recorder's steps, and values that were recorded with no max_size. Raise max_size, or record "
                    "fewer steps with every=."
                )
                self.context.diagnostics.report("max_size", CaptureWarning(message), "warn")


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.0f} hours" if seconds >= 7200 else f"{max(seconds / 60, 2):.0f} minutes or less"

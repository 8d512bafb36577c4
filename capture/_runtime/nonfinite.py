"""Flags the records that hold a NaN or Inf, and reports the first."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Container, Iterable

import numpy as np

from capture._core.errors import NonFiniteError
from capture._core.record import MODES, Array, Block, NonFinite, Record
from capture._core.statistics import elements


def flag(block: Block, allowed: bool) -> bool:
    """Fills in the block's `nonfinite` column, and returns whether any record is flagged as found."""
    if block.stats is not None:
        bad = (block.stats["nans"] + block.stats["infs"]) > 0
    elif isinstance(block.values, np.ndarray):
        if _surely_finite(block.values):
            return False
        bad = _nonfinite(block.values).reshape(len(block), -1).any(axis=1)
    else:
        each = map(elements, block.values or ())
        bad = np.array([not _surely_finite(values) and _nonfinite(values).any() for values in each])
    block.keys["nonfinite"][bad] = NonFinite.ALLOWED if allowed else NonFinite.FOUND
    return not allowed and bool(bad.any())


class Suspects:
    """Holds non-finite records until their step ends, when it is known whether the loss scaler skipped it."""

    def __init__(self) -> None:
        self.held: list[Block] = []
        self._skipped: deque[tuple[str, int]] = deque(maxlen=4096)

    def settle(
        self, blocks: list[Block], skipped: Iterable[tuple[str, int]], unfinished: Container[tuple[str, int]]
    ) -> tuple[list[Block], Record | None]:
        """The blocks, new or held, that can go on, and the earliest record in them that is at fault."""
        self._skipped.extend(skipped)
        blocks, self.held = self.held + blocks, []
        settled, found, excused = [], [], set(self._skipped)
        for block in blocks:
            steps = [(MODES[mode], step) for mode, step in block.keys[["mode", "step"]].tolist()]
            flags = block.keys["nonfinite"]
            flags[(flags == NonFinite.FOUND) & [step in excused for step in steps]] = NonFinite.SKIPPED
            running = np.array([step in unfinished for step in steps])
            if running.any():
                self.held.append(block.take(np.flatnonzero(running)))
                block = block.take(np.flatnonzero(~running))
            settled += [block] if len(block) else []
            rows = np.flatnonzero(block.keys["nonfinite"] == NonFinite.FOUND)
            found += [block.record(row, 0) for row in rows[:1]]
        return settled, min(found, key=lambda record: (record.time, record.seq), default=None)


def describe(record: Record, path: str, flight: int | None) -> NonFiniteError:
    if record.stats is not None:
        nans, infs, where = record.stats["nans"], record.stats["infs"], ""
    else:
        values = elements(record.value)
        bad = _nonfinite(values)
        with np.errstate(invalid="ignore"):
            nans = int(np.isnan(values).sum())
        infs, where = int(bad.sum()) - nans, ""
        if isinstance(record.value, np.ndarray) and bad.ndim:
            rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1)).tolist()
            where = f", in example rows {rows[:10]}" + (
                f" and {len(rows) - 10} more" if len(rows) > 10 else ""
            )
    kept = f"The last {flight} steps are in {path}" if flight else f"It is in {path}"
    return NonFiniteError(
        f"The tap {record.name!r} holds {nans:.0f} NaN and {infs:.0f} Inf at {record.mode} step {record.step}, "
        f"replica {record.replica}, call {record.call}{where}. {kept}: see `first_nonfinite()`. "
        "If that is on purpose, as in a mask, pass allow_nonfinite=."
    )


def _nonfinite(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return ~np.isfinite(values)


def _surely_finite(values: Array) -> bool:
    """A quick test, for the usual case."""
    if values.dtype.kind in "biuO" or not values.size:
        return True
    if values.dtype in (np.float32, np.float64):
        # A NaN or Inf survives any sum, and `einsum` adds in one quick pass, with no warning of overflow.
        return math.isfinite(np.einsum(values, range(values.ndim), ()))
    if values.itemsize == 2:  # NumPy has no fast loops for halves, whose bits sort as their sizes do
        return bool((values.view(np.uint16) & 0x7FFF).max() < _infinity_bits(values.dtype))
    return False


@functools.cache
def _infinity_bits(dtype: np.dtype[np.generic]) -> int:
    return int(np.array(np.inf, dtype).view(np.uint16))

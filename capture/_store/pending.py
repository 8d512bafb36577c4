"""The index rows that a writer has not yet committed. Its work is per block, never per record."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from capture._core.record import ABSENT, KEYS, MODES, Array, Block, tap_counter
from capture._core.statistics import BINS, STATS, statistics
from capture._store import index
from capture._store.arrays import GrowingArray
from capture._store.dtypes import numpy_dtype

#: Records of up to this many elements get their statistics in the index. Readers compute the others'.
SMALL = 256


@dataclass
class _RowBytes:
    """Bytes that belong to some of the rows."""

    firsts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    data: list[bytes] = field(default_factory=list)

    def add(self, first: int, items: Array) -> int:
        self.firsts.append(first)
        self.counts.append(len(items))
        self.data.append(items.tobytes())
        return items.nbytes

    def rows(self) -> Array:
        return np.repeat(np.array(self.firsts, np.int64), self.counts) + _places(self.counts)

    def joined(self, dtype: np.dtype[Any]) -> Array:
        return np.frombuffer(b"".join(self.data), dtype)


class PendingRows:
    def __init__(self) -> None:
        self.rows = 0
        self.nbytes = 0  # roughly, of the table that they will make
        self._layouts: dict[tuple[Any, ...], int] = {}  # name, kind, dtype, shape, dims, role, array
        self._entries: list[tuple[int, int, int, int]] = []  # layout, records, first row, rows of each
        self._keys: list[bytes] = []
        self._stats, self._histograms, self._fingerprints = _RowBytes(), _RowBytes(), _RowBytes()
        self._small: dict[tuple[str, int], _RowBytes] = defaultdict(_RowBytes)

    def add(
        self,
        block: Block,
        kind: str,
        elements: Array | None = None,
        place: tuple[GrowingArray | None, int, int] = (None, 0, 0),
    ) -> None:
        """Adds a row for each record. `elements` is `(records, ...)`: what their statistics cover."""
        array, start, each = place
        count = len(block.keys)
        layout = (block.name, kind, block.dtype, block.shape, block.dims, block.role, array)
        self._entries.append((self._layouts.setdefault(layout, len(self._layouts)), count, start, each))
        self._keys.append(block.keys.astype(KEYS, copy=False).tobytes())
        self.nbytes += 200 * count
        if block.fingerprints is not None:
            self._fingerprints.add(self.rows, block.fingerprints)
            counted = np.zeros(count, STATS)
            counted["count"] = math.prod(block.shape)
            self._stats.add(self.rows, counted)
        elif block.stats is not None:
            self._stats.add(self.rows, block.stats.astype(STATS, copy=False))
        elif elements is not None and elements.size <= SMALL * count and block.dtype != "string":
            dtype = elements.dtype.name if kind == "sparse" else block.dtype  # sums of its rows are wider
            self.nbytes += self._small[dtype, elements.size // count].add(self.rows, elements)
        if block.histograms is not None:
            self.nbytes += self._histograms.add(self.rows, block.histograms.astype(np.int64, copy=False))
        self.rows += count

    def table(self, attempt: int, commit: int) -> tuple[pa.Table, dict[str, int]]:
        """The rows as a live file holds them, and the first step after them for each counter of steps."""
        keys = np.frombuffer(b"".join(self._keys), KEYS)
        entry_layouts, counts, firsts, each = np.array(self._entries, np.int64).T
        layouts = np.repeat(entry_layouts, counts)
        names, kinds, dtypes, shapes, dims, roles, arrays = zip(*self._layouts, strict=True)
        lengths = np.repeat(each, counts)
        start = np.repeat(firsts, counts) + _places(counts) * lengths
        stop = start + lengths

        stored = np.array([array.stored if array else 0 for array in arrays])
        split = np.clip(stored[layouts], start, stop)
        inline = (stop - split) * np.array([array.row_bytes if array else 0 for array in arrays])[layouts]
        begins, ends = np.maximum(firsts, stored[entry_layouts]), firsts + counts * each
        unwritten = np.stack([entry_layouts, begins, ends], axis=1)[begins < ends].tolist()
        held = b"".join([arrays[layout].held(begin, end) for layout, begin, end in unwritten])

        columns = {
            name: pa.array(keys[name])
            for name in ("step", "replica", "call", "backward", "worker", "seq", "time")
        }
        columns |= {name: pa.array(keys[name], mask=keys[name] == ABSENT) for name in ("epoch", "train_step")}
        columns |= {
            "name": _text(names, layouts),
            "mode": _text(MODES, keys["mode"]),
            "attempt": pa.array(np.full(self.rows, attempt, np.int32)),
            "nonfinite": _text(index.NONFINITE, keys["nonfinite"]),
            "kind": _text(kinds, layouts),
            "dtype": _text(dtypes, layouts),
            "shape": _text([f"[{', '.join(map(str, shape))}]" for shape in shapes], layouts),
            "dims": _text([json.dumps(names) if names else None for names in dims], layouts),
            "role": _text(roles, layouts),
            "array": _text([array.path if array else None for array in arrays], layouts),
            "start": pa.array(start),
            "stop": pa.array(stop),
            "commit": pa.array(np.full(self.rows, commit, np.int64)),
            "split": pa.array(split),
            "value": pa.Array.from_buffers(
                pa.large_binary(), self.rows, [None, pa.py_buffer(_offsets(inline)), pa.py_buffer(held)]
            ),
            "histogram": self._histogram_column(),
            **self._statistics_columns(),
        }
        steps = {mode: keys["step"][keys["mode"] == code] for code, mode in enumerate(MODES)}
        next_steps = {mode: int(found.max()) + 1 for mode, found in steps.items() if len(found)}
        other, ends = keys["mode"] == MODES.index("other"), np.zeros(len(names), np.int64)
        np.maximum.at(ends, layouts[other], keys["step"][other] + 1)
        for layout in np.argsort(ends)[len(ends) - np.count_nonzero(ends) :].tolist():
            next_steps[tap_counter(names[layout])] = int(ends[layout])
        return pa.Table.from_pydict(columns, index.LIVE_SCHEMA), next_steps

    def _statistics_columns(self) -> dict[str, pa.Array]:
        stats, missing = np.zeros(self.rows, STATS), np.ones(self.rows, bool)
        found = [(self._stats.rows(), self._stats.joined(STATS))]
        for (dtype, size), spans in self._small.items():
            rows = spans.rows()
            with np.errstate(all="ignore"):
                found.append((rows, statistics(spans.joined(numpy_dtype(dtype)).reshape(len(rows), size))))
        for rows, values in found:
            stats[rows], missing[rows] = values, False
        digests, digested = np.zeros(self.rows, np.uint64), np.zeros(self.rows, bool)
        rows = self._fingerprints.rows()
        digests[rows], digested[rows] = self._fingerprints.joined(digests.dtype), True
        # A fingerprint has no statistic but its count.
        return {name: pa.array(stats[name], mask=missing | digested) for name in index.STATISTICS} | {
            "count": pa.array(stats["count"], mask=missing),
            "fingerprint": pa.array(digests, mask=~digested),
        }

    def _histogram_column(self) -> pa.Array:
        lengths = np.zeros(self.rows, np.int64)
        lengths[self._histograms.rows()] = BINS
        return pa.ListArray.from_arrays(
            pa.array(_offsets(lengths), pa.int32()),
            self._histograms.joined(np.dtype(np.int64)),
            index.SCHEMA.field("histogram").type,
            mask=pa.array(lengths == 0),
        )


def _offsets(lengths: ArrayLike) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _places(counts: Array | list[int]) -> Array:
    """0, 1, ... within each of several runs of these lengths."""
    offsets = _offsets(counts)
    return np.asarray(np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts))


def _text(choices: Sequence[str | None], chosen: Array) -> pa.Array:
    encoded = pa.array(choices, pa.string()).dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices.take(pa.array(chosen)), encoded.dictionary)

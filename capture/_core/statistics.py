"""What the statistics and histograms of a record mean, and how those of several records combine.

Values in the host's memory get theirs here, from one pass in `native.c`. A back end computes the same on an
accelerator, so a tap reads the same wherever it ran, and whether it kept values or statistics.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np

from capture._core import native
from capture._core.record import Array, Block, Ragged, Sparse

#: `count` is of all elements. `min`, `max`, `mean`, `std` (population) and `l2` are over the finite ones;
#: where there are none `l2` is 0 and the others NaN. Complex values count by their magnitude.
STATS = np.dtype(
    [(name, "i8" if name in ("count", "zeros", "nans", "infs") else "f8")
     for name in ("count", "min", "max", "mean", "std", "l2", "zeros", "nans", "infs")]
)  # fmt: skip

# Bins are fixed powers of two, so histograms merge by addition. Each sign has a bin for every
# [2**e, 2**(e + 1)) with LOWEST <= e < HIGHEST; its first and last bins also take all that lies beyond them.
LOWEST, HIGHEST = -32, 16
SIDE = HIGHEST - LOWEST
#: Negative bins from the most negative up, then one for zero, then the positive ones.
BINS = 2 * SIDE + 1

#: The dtypes that the pass reads as they are, each with its letter there.
_KINDS = {np.dtype("f8"): "d", np.dtype("f4"): "f", np.dtype("f2"): "e", np.dtype(ml_dtypes.bfloat16): "E"}
_PIECE = 1 << 18  # elements of any other dtype that are widened to float64 at a time


def bin_edges() -> tuple[Array, Array]:
    """The lower and the upper edge of each histogram bin."""
    edges = np.concatenate([[0.0], np.exp2(np.arange(LOWEST + 1, HIGHEST)), [np.inf]])
    lower, upper = edges[:-1], edges[1:]
    return np.concatenate([-upper[::-1], [0.0], lower]), np.concatenate([0.0 - lower[::-1], [0.0], upper])


def statistics(values: Array) -> Array:
    """One `STATS` row for each record of `values`, which is `(records, *shape)`. Strings have only a count."""
    return scan_stacked(values)[0]


def histograms(values: Array) -> Array:
    """The counts of each record's finite values in the `BINS` fixed bins."""
    return scan_stacked(values, SIDE)[1]


def statistics_of_block(block: Block) -> Array:
    """One `STATS` row for each record of a block that has values."""
    return scan_block(block)[0]


def statistics_of_pieces(pieces: Iterable[Array]) -> Array:
    """The one `STATS` row of a record whose elements come a few at a time."""
    return _pooled([scan([piece])[0] for piece in pieces])


def scan_block(block: Block, side: int = 0) -> tuple[Array, Array]:
    """As `scan`, of the `elements` of a block's records."""
    if isinstance(block.values, np.ndarray):
        return scan_stacked(block.values, side)
    return scan([elements(value) for value in block.values or ()], side)


def scan(records: Sequence[Array], side: int = 0) -> tuple[Array, Array]:
    """A `STATS` row for each array, and its histogram with `side` bins for each sign. With 0 it has no bins."""
    if all(map(_is_readable, records)):
        return _scan(list(records), 1, side)
    return _joined([scan_stacked(record[None], side) for record in records])


def scan_stacked(values: Array, side: int = 0) -> tuple[Array, Array]:
    """As `scan`, of `(records, *shape)`."""
    size = math.prod(values.shape[1:])
    if values.dtype == object or not values.size:
        stats, counts = _scan([np.zeros(0)] * len(values), 1, side)
        stats["count"] = size
        return stats, counts
    if _is_readable(values):
        return _scan([values], len(values), side)
    if _is_readable(values[0, ...]) and values.ndim > 1 and values.flags.aligned:
        return _scan(list(values), 1, side)
    if size <= _PIECE:
        starts = range(0, len(values), _PIECE // size)
        pieces = (_widened(values[start : start + starts.step]) for start in starts)
        return _joined([_scan([piece], len(piece), side) for piece in pieces])
    found = []
    for value in values:
        rows, bins = zip(*(_scan([_widened(piece)], 1, side) for piece in _pieces(value)), strict=True)
        found.append((_pooled(rows), np.sum(bins, axis=0)))
    return _joined(found)


def elements(value: Array | Ragged | Sparse) -> Array:
    """The elements that a value's statistics cover: of a ragged or sparse value, those that it stores.

    The rows of an index that repeats are added up, as an optimizer adds them.
    """
    if isinstance(value, Sparse) and value.values.dtype not in (object, bool):
        unique, places = np.unique(value.indices, axis=0, return_inverse=True)
        if len(unique) < len(value.indices):
            rows = value.values
            sums = np.zeros((len(unique), *rows.shape[1:]), complex if rows.dtype.kind == "c" else float)
            with np.errstate(all="ignore"):
                np.add.at(sums, places.reshape(-1), rows.astype(sums.dtype))
            return sums
    return value if isinstance(value, np.ndarray) else value.values


def _scan(arrays: list[Array], each: int, side: int) -> tuple[Array, Array]:
    stats = np.empty(len(arrays) * each, STATS)
    counts = np.zeros((len(stats), side and 2 * side + 1), np.int64)
    native.fill(arrays, "".join([_KINDS[array.dtype] for array in arrays]), each, stats, counts, LOWEST, side)
    return stats, counts


def _is_readable(array: Array) -> bool:
    flags = array.flags
    return array.dtype in _KINDS and flags.c_contiguous and flags.aligned


def _widened(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.array(np.abs(array.astype(complex)) if array.dtype.kind == "c" else array, float, order="C")


def _pieces(value: Array) -> Iterator[Array]:
    flat = value.reshape(-1)
    return (flat[start : start + _PIECE] for start in range(0, len(flat), _PIECE))


def _joined(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    stats, counts = zip(*parts, strict=True)
    return np.concatenate(stats), np.concatenate(counts)


def _pooled(parts: Sequence[Array]) -> Array:
    """One `STATS` row for all of these."""
    rows = np.concatenate(parts)
    pooled = pool_statistics({name: rows[name] for name in STATS.names or ()}, np.zeros(1, np.intp))
    return np.array([tuple(pooled[name][0] for name in STATS.names or ())], STATS)


#: The statistics that add up.
COUNTS = ("count", "zeros", "nans", "infs")


def pool_moments(sizes: Array, means: Array, stds: Array, starts: Array) -> tuple[Array, Array]:
    """Each group's mean and population standard deviation. A row of size 0 is left out, even if it is NaN.

    A group is a stretch of neighbouring rows: from one of `starts` up to the next.
    """
    lengths = np.diff(starts, append=len(sizes))
    means, stds = np.where(sizes > 0, means, 0), np.where(sizes > 0, stds, 0)
    with np.errstate(all="ignore"):
        # Scaled by a power of two, which is exact, so that squares stay in range.
        scale = np.ldexp(1.0, np.frexp(np.maximum.reduceat(np.maximum(np.abs(means), stds), starts))[1] - 1)
        means, stds = np.divide([means, stds], np.repeat(scale, lengths))
        total = np.add.reduceat(sizes, starts)
        mean = np.add.reduceat(sizes * means, starts) / total
        # Two passes, so that the spread stays accurate when the mean dwarfs it.
        means -= np.repeat(mean, lengths)
        variance = np.add.reduceat(sizes * (stds * stds + means * means), starts) / total
        return mean * scale, np.sqrt(variance) * scale


def pool_statistics(stats: Mapping[str, Array], starts: Array) -> dict[str, Array]:
    """The statistics of each group of rows, as if its tensors were one. `starts` has each group's first row."""
    pooled = {name: np.add.reduceat(stats[name], starts) for name in COUNTS}
    pooled["min"], pooled["max"] = (
        np.fmin.reduceat(stats["min"], starts),
        np.fmax.reduceat(stats["max"], starts),
    )
    pooled["mean"], pooled["std"] = pool_moments(finite_count(stats), stats["mean"], stats["std"], starts)
    with np.errstate(over="ignore"):
        return pooled | {"l2": np.hypot.reduceat(stats["l2"], starts)}


def finite_count(stats: Mapping[str, Array]) -> Array:
    """How many elements the moments of each row cover. Strings have a count, and no moments."""
    return np.where(np.isnan(stats["mean"]), 0, stats["count"] - stats["nans"] - stats["infs"])

"""What the statistics and histograms of a record mean, and how those of several records combine.

This is the definition, in NumPy. A back end computes the same on the device, and the readers compute it from stored
values, so a tap reads the same whether it kept values or statistics.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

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

_PIECE = 1 << 18  # elements widened to float64 at a time


def bin_edges() -> tuple[Array, Array]:
    """The lower and the upper edge of each histogram bin."""
    edges = np.concatenate([[0.0], np.exp2(np.arange(LOWEST + 1, HIGHEST)), [np.inf]])
    lower, upper = edges[:-1], edges[1:]
    return np.concatenate([-upper[::-1], [0.0], lower]), np.concatenate([0.0 - lower[::-1], [0.0], upper])


def statistics(values: Array) -> Array:
    """One `STATS` row for each record of `values`, which is `(records, *shape)`. Strings have only a count."""
    if len(values) == 1 and 0 < values.size <= _PIECE and (row := _of_plain_record(values)) is not None:
        return np.array([row], STATS)
    out = np.zeros(len(values), STATS)
    out["count"] = math.prod(values.shape[1:])
    for name in ("min", "max", "mean", "std"):
        out[name] = np.nan
    if values.dtype == object or not values.size:
        return out
    if values[0].size > _PIECE:
        return np.concatenate([statistics_of_pieces([value]) for value in values])
    for rows, x in _pieces(values):
        part = out[rows]
        finite = np.isfinite(x)
        count = np.count_nonzero(finite, axis=1)
        part["zeros"] = np.count_nonzero(x == 0, axis=1)
        part["nans"] = np.count_nonzero(np.isnan(x), axis=1)
        part["infs"] = x.shape[1] - count - part["nans"]
        where = True if finite.all() else finite
        with np.errstate(all="ignore"):
            low = np.min(x, axis=1, where=where, initial=np.inf)
            high = np.max(x, axis=1, where=where, initial=-np.inf)
            # Scaling by a power of two is exact, and keeps the squares of any float64 in range.
            scale = np.ldexp(1.0, np.frexp(np.where(count, np.maximum(-low, high), 1))[1] - 1)
            x /= scale[:, None]
            mean = np.sum(x, axis=1, where=where) / count
            x -= mean[:, None]
            variance = np.sum(np.square(x, out=x), axis=1, where=where) / count
            part["min"], part["max"] = np.where(count, low, np.nan), np.where(count, high, np.nan)
            part["mean"], part["std"] = mean * scale, np.sqrt(variance) * scale
            part["l2"] = np.where(count, np.sqrt((variance + mean**2) * count) * scale, 0)
    return out


def statistics_of_block(block: Block) -> Array:
    """One `STATS` row for each record of a block that has values."""
    return np.concatenate(list(map(statistics, stacks(block))))


def stacks(block: Block) -> list[Array]:
    """The `elements` of a block's records, in order, as arrays of shape `(records, ...)`."""
    values = block.values
    return [values] if isinstance(values, np.ndarray) else [elements(value)[None] for value in values or ()]


def statistics_of_pieces(pieces: Iterable[Array]) -> Array:
    """The one `STATS` row of a record whose elements come a few at a time."""
    rows = np.concatenate([statistics(part) for piece in pieces for part in _parts(piece)])
    pooled = pool_statistics({name: rows[name] for name in STATS.names or ()}, np.zeros(1, np.intp))
    return np.array([tuple(pooled[name][0] for name in STATS.names or ())], STATS)


def histograms(values: Array) -> Array:
    """The counts of each record's finite values in the `BINS` fixed bins."""
    out = np.zeros((len(values), BINS), np.int64)
    if values.dtype == object or not values.size:
        return out
    if values[0].size > _PIECE:
        return np.array([sum(histograms(part)[0] for part in _parts(value)) for value in values])
    for rows, x in _pieces(values):
        finite = np.isfinite(x)
        x[~finite] = 0
        octave = np.clip(np.frexp(x)[1] - LOWEST, 1, SIDE)
        bins = SIDE + np.sign(x).astype(np.int64) * octave + BINS * np.arange(len(x))[:, None]
        out[rows] = np.bincount(bins[finite], minlength=BINS * len(x)).reshape(len(x), BINS)
    return out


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


def _of_plain_record(value: Array) -> tuple[float, ...] | None:
    """The same numbers with fewer calls of NumPy, for one record that is finite and needs no scaling in float64."""
    if value.dtype not in (np.float32, np.float16):
        return None
    with np.errstate(invalid="ignore"):
        x = value.reshape(-1).astype(np.float64)
    low, high = float(x.min()), float(x.max())
    if not math.isfinite(high - low):
        return None
    zeros, mean = np.count_nonzero(x == 0), float(x.sum()) / len(x)
    x -= mean
    variance = float(np.square(x, out=x).sum()) / len(x)
    l2 = math.sqrt((variance + mean * mean) * len(x))
    return len(x), low, high, mean, math.sqrt(variance), l2, int(zeros), 0, 0


def _parts(value: Array) -> Iterator[Array]:
    """One record's elements, as if they were several small records."""
    flat = value.reshape(-1)
    return (flat[None, start : start + _PIECE] for start in range(0, len(flat), _PIECE))


def _pieces(values: Array) -> Iterator[tuple[slice, Array]]:
    """Float64 copies of a few records at a time, one record to a row."""
    size = math.prod(values.shape[1:])
    stride = max(1, _PIECE // size)
    for start in range(0, len(values), stride):
        piece = values[start : start + stride].reshape(-1, size)
        with np.errstate(invalid="ignore"):
            wide = (
                np.abs(piece.astype(np.complex128)) if piece.dtype.kind == "c" else piece.astype(np.float64)
            )
        yield slice(start, start + stride), wide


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

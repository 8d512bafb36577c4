"""The statistics of several tensors taken as one, worked out from the statistics of each.

A group is a stretch of neighbouring rows: from one of `starts` up to the next.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from capture._core.record import Array

#: The statistics that add up.
COUNTS = ("count", "zeros", "nans", "infs")


def pool_moments(sizes: Array, means: Array, stds: Array, starts: Array) -> tuple[Array, Array]:
    """Each group's mean and population standard deviation. A row of size 0 is left out, even if it is NaN."""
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
    """Each group's `count`, `min`, `max` and so on."""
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

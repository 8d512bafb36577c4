"""Turns a numbered batch of writes into blocks of records, which is the form that the stages and the store take.

Here a loss scale is divided out of gradients, and the statistics, histograms and fingerprints that a device has begun
are finished.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from capture._core import fingerprint
from capture._core.record import KEYS, Array, Block, Ragged, Sparse, Unstacked
from capture._core.statistics import SIDE, STATS
from capture._runtime.writes import (
    WIDE_SIDE,
    WRITE,
    Column,
    Entry,
    EntryType,
    ValueKind,
    WriteBatch,
    stands_for_shape,
)
from capture._store.codec import numpy_dtype

COUNT_BASE = 1 << 24  # float32 counts exactly up to here; larger counts travel as two digits of this base


def blocks_of(batch: WriteBatch, worker: int, replica: int) -> Iterator[tuple[Entry, Block]]:
    entries = batch.group.entries
    writes = np.array(batch.writes, WRITE)
    keys = _keys(batch, writes)
    keys["worker"], keys["replica"] = worker, replica
    recorded, loss_scale = keys["seq"] >= 0, writes["loss_scale"]
    if not recorded.any():
        return

    tensors = batch.tensors()
    for index, (entry, count) in enumerate(zip(entries, recorded.sum(axis=1).tolist(), strict=True)):
        if count:
            rows: slice | Array = slice(None) if count == len(writes) else recorded[index]
            arrays = {place: _rows(tensors[place], rows) for place in entry.tensors}
            scale = loss_scale[rows] if _may_be_scaled(entry) and loss_scale.any() else None
            for block in _blocks(entry, keys[index, rows], arrays, scale):
                yield entry, block


def transformed_while_scaled(batch: WriteBatch) -> list[str]:
    """The gradients whose `transform` ran before the loss scale was taken out of them."""
    names = [
        entry.spec.name
        for entry in batch.group.entries
        if entry.spec.transform and entry.role is EntryType.GRADIENT
    ]
    return names if names and np.array(batch.writes, WRITE)["loss_scale"].any() else []


def _may_be_scaled(entry: Entry) -> bool:
    """A `transform` may have made counts or flags of a gradient."""
    return entry.role is EntryType.GRADIENT and ("float" in entry.dtype or "complex" in entry.dtype)


def _keys(batch: WriteBatch, writes: Array) -> Array:
    """The keys of each entry in each write."""
    entries = len(batch.group.entries)
    keys = np.zeros((entries, len(writes)), KEYS)
    for name in ("mode", "step", "epoch", "train_step", "time"):
        keys[name] = writes[name]
    keys["seq"] = writes["seq"] + np.arange(entries)[:, None]
    if batch.irregular:
        numbers = np.array(batch.numbers, np.int64).reshape(len(batch.irregular), entries, 4).T
        for name, column in zip(("step", "call", "backward", "seq"), numbers, strict=True):
            keys[name][:, batch.irregular] = column
    return keys


def _rows(array: Column, rows: slice | Array) -> Column:
    if isinstance(array, Unstacked):
        return array if isinstance(rows, slice) else Unstacked(itertools.compress(array, rows))
    if isinstance(rows, slice) or not stands_for_shape(array):
        return array[rows]
    return array[: np.count_nonzero(rows)]  # indexing would give it memory


def _blocks(
    entry: Entry, keys: Array, columns: dict[int, Column], loss_scale: Array | None
) -> Iterator[Block]:
    name, role, first = entry.spec.name, entry.spec.stored_role, columns[entry.values[0]]
    unchanged = entry.kind is ValueKind.DENSE and loss_scale is None
    if isinstance(first, Unstacked) and unchanged and first[0].dtype == numpy_dtype(entry.dtype):
        shape = first[0].shape
        yield Block(name, keys, entry.dtype, shape, first, dims=_dims(entry, shape), role=role)
        return
    tensors = {place: np.asarray(column) for place, column in columns.items()}
    arrays = [tensors[place] for place in entry.values]
    elements, dtype = arrays[0], entry.dtype
    scale = np.ones(len(keys)) if loss_scale is None else np.where(loss_scale, loss_scale, 1)
    if loss_scale is not None and elements.itemsize < 4:
        dtype = "float32"  # small gradients would vanish in half precision, which is why they were scaled
    shape = elements.shape[1:]
    block = Block(name, keys, dtype, shape, dims=_dims(entry, shape), role=role)

    if entry.fingerprint is not None:
        place, row = entry.fingerprint
        block = dataclasses.replace(
            block, fingerprints=fingerprint.finish(tensors[place][:, row], math.prod(shape))
        )
    elif entry.summary or entry.scanned:
        wide: Array | None
        if entry.scanned:
            stats, wide = finish_scans(tensors[entry.scanned[1]], None if loss_scale is None else scale)
        else:
            assert entry.summary
            place, row = entry.summary
            stats = finish_summaries(tensors[place][:, row], math.prod(shape), scale)
            wide = None if entry.histogram is None else tensors[entry.histogram]
        if entry.repeats is not None:
            for column in ("count", "nans"):
                stats[column] -= tensors[entry.repeats].astype(np.int64) * math.prod(shape[1:])
        counts = finish_histograms(wide, scale) if entry.form.histogram and wide is not None else None
        block = dataclasses.replace(block, stats=stats, histograms=counts)
    else:
        if entry.dtype != "string":  # it may have come in a wider one
            elements = elements.astype(numpy_dtype(entry.dtype), copy=False)
        if loss_scale is not None:
            with np.errstate(all="ignore"):
                elements = elements.astype(dtype) / scale.astype(dtype).reshape(-1, *[1] * len(shape))
        block = dataclasses.replace(block, values=_values(entry.kind, [elements, *arrays[1:]]))

    if entry.kind is not ValueKind.SPARSE:
        yield block
        return
    dense_shapes = [tuple(row) for row in arrays[2].tolist()]
    for dense_shape, rows in itertools.groupby(range(len(keys)), dense_shapes.__getitem__):
        yield dataclasses.replace(block.take(np.fromiter(rows, int)), shape=dense_shape)


def _dims(entry: Entry, shape: tuple[int, ...]) -> tuple[str, ...] | None:
    dims = entry.spec.dims
    return dims if entry.kind is not ValueKind.DENSE or len(dims or ()) == len(shape) else None


def _values(kind: ValueKind, arrays: list[Array]) -> Any:
    if kind is ValueKind.DENSE:
        return arrays[0]
    rows = zip(*arrays, strict=True)
    if kind is ValueKind.RAGGED:
        return [Ragged(values, tuple(splits)) for values, *splits in rows]
    return [Sparse(indices, values, tuple(dense_shape.tolist())) for values, indices, dense_shape in rows]


def finish_scans(scans: Array, loss_scale: Array | None) -> tuple[Array, Array]:
    """`STATS` rows, and the histograms that are yet to be finished, from what `WriteLayout.reduce` made."""
    fields = STATS.itemsize // scans.itemsize
    stats = scans[:, :fields].copy().view(STATS)[:, 0]
    for name in () if loss_scale is None else ("min", "max", "mean", "std", "l2"):
        stats[name] /= loss_scale
    return stats, scans[:, fields:]


def finish_summaries(summaries: Array, count: int, loss_scale: Array) -> Array:
    """`STATS` rows from the summaries of records of `count` elements.

    A summary is twelve numbers of a device's float type. Its moments are of the finite elements times `scale`, and the
    five digits after that count the nonzero elements, the NaNs and the Infs.
    """
    low, high, centre, offset, half_squares, half_nonzero, scale, *digits = summaries.astype(np.float64).T
    out = np.empty(len(summaries), STATS)
    out["count"], out["zeros"] = count, count - digits[0] * COUNT_BASE - 2 * half_nonzero
    out["nans"], out["infs"] = digits[1] * COUNT_BASE + digits[2], digits[3] * COUNT_BASE + digits[4]
    finite = count - out["nans"] - out["infs"]
    with np.errstate(all="ignore"):
        offset /= finite
        variance = np.where(low == high, 0, np.maximum(2 * half_squares / finite - offset**2, 0))
        mean = np.where(low == high, low * scale, centre + offset)
        scale *= loss_scale
        out["min"], out["max"] = (np.where(finite, x / loss_scale, np.nan) for x in (low, high))
        out["mean"], out["std"] = mean / scale, np.sqrt(variance) / scale
        out["l2"] = np.where(finite, np.sqrt((variance + mean**2) * finite) / scale, 0)
    return out


def finish_histograms(wide: Array, loss_scale: Array) -> Array:
    """Counts in the stored bins, from those of a device, which has `WIDE_SIDE` for each sign."""
    signed = np.arange(-WIDE_SIDE, WIDE_SIDE + 1)
    shift = np.rint(np.log2(loss_scale)).astype(np.int64)[:, None]
    bins = SIDE + np.sign(signed) * np.clip(np.abs(signed) - shift, 1, SIDE)
    out = np.zeros((len(wide), 2 * SIDE + 1), np.int64)
    np.add.at(out, (np.arange(len(wide))[:, None], bins), wide.astype(np.int64))
    return out

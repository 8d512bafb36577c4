"""A numbered pile as blocks of records."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from capture import _statistics
from capture._record import KEYS, Array, Block, Ragged, Sparse
from capture._sampling import Sampling
from capture._spec import Form
from capture._tf.device import reduce
from capture._tf.device.site import Entry, Kind, Role
from capture._tf.host.piles import FIRING, Pile


def blocks_of(pile: Pile, worker: int, replica: int) -> Iterator[tuple[Entry, Block]]:
    entries = pile.firing.entries
    firings = np.array(pile.firings, FIRING)
    keys = _keys(pile, firings)
    keys["worker"], keys["replica"] = worker, replica
    recorded, loss_scale = keys["seq"] >= 0, firings["loss_scale"]
    if not recorded.any():
        return

    tensors = pile.tensors()
    for index, (entry, count) in enumerate(zip(entries, recorded.sum(axis=1).tolist(), strict=True)):
        if count:
            rows: Any = slice(None) if count == len(firings) else recorded[index]
            arrays = [
                array[rows] for array in tensors[pile.starts[index] : pile.starts[index + 1] - entry.token]
            ]
            scale = loss_scale[rows] if entry.role is Role.GRADIENT and loss_scale.any() else None
            for block in _blocks(entry, keys[index, rows], arrays, scale):
                yield entry, block


def in_form(block: Block, form: Form, sampling: Sampling) -> list[Block]:
    """`block`, with statistics in place of the values that the device could not reduce."""
    if not form.stats or block.values is None:
        return [block]
    sampled = np.array([sampling.wants_values(step) for step in block.keys["step"].tolist()])
    if sampled.all():
        return [block]
    rest = block.take(np.flatnonzero(~sampled)) if sampled.any() else block
    assert rest.values is not None
    arrays = (
        [rest.values]
        if isinstance(rest.values, np.ndarray)
        else [value.values[None] for value in rest.values]
    )
    reduced = dataclasses.replace(
        rest,
        values=None,
        stats=np.concatenate([_statistics.statistics(array) for array in arrays]),
        histograms=np.concatenate([_statistics.histograms(array) for array in arrays])
        if form.histogram
        else None,
    )
    return [reduced, block.take(np.flatnonzero(sampled))] if sampled.any() else [reduced]


def _keys(pile: Pile, firings: Array) -> Array:
    """The keys of each entry in each firing."""
    entries = len(pile.firing.entries)
    keys = np.zeros((entries, len(firings)), KEYS)
    for name in ("mode", "step", "epoch", "train_step", "time"):
        keys[name] = firings[name]
    keys["seq"] = firings["seq"] + np.arange(entries)[:, None]
    if pile.irregular:
        numbers = np.array(pile.numbers, np.int64).reshape(-1, entries, 3).T
        for name, column in zip(("step", "call", "seq"), numbers, strict=True):
            keys[name][:, pile.irregular] = column
    return keys


def _blocks(entry: Entry, keys: Array, arrays: list[Array], loss_scale: Array | None) -> Iterator[Block]:
    elements, dtype = arrays[0], entry.dtype
    scale = np.ones(len(keys)) if loss_scale is None else np.where(loss_scale, loss_scale, 1)
    if loss_scale is not None and elements.itemsize < 4:
        dtype = "float32"  # small gradients would vanish in half precision, which is why they were scaled
    shape = elements.shape[1:]
    dims = (
        entry.spec.dims if entry.kind is not Kind.DENSE or len(entry.spec.dims or ()) == len(shape) else None
    )
    block = Block(entry.spec.name, keys, dtype, shape, dims=dims)

    if entry.reduced:
        histograms = reduce.finish_histograms(arrays.pop(), scale) if entry.form.histogram else None
        stats = reduce.finish(arrays.pop(), math.prod(shape), scale)
        block = dataclasses.replace(block, stats=stats, histograms=histograms)
    else:
        if loss_scale is not None:
            with np.errstate(all="ignore"):
                elements = elements.astype(dtype) / scale.astype(dtype).reshape(-1, *[1] * len(shape))
        block = dataclasses.replace(block, values=_values(entry.kind, [elements, *arrays[1:]]))

    if entry.kind is not Kind.SPARSE:
        yield block
        return
    dense_shapes = [tuple(row) for row in arrays[2].tolist()]
    for dense_shape, rows in itertools.groupby(range(len(keys)), dense_shapes.__getitem__):
        yield dataclasses.replace(block.take(np.fromiter(rows, int)), shape=dense_shape)


def _values(kind: Kind, arrays: list[Array]) -> Any:
    if kind is Kind.DENSE:
        return arrays[0]
    rows = zip(*arrays, strict=True)
    if kind is Kind.RAGGED:
        return [Ragged(values, tuple(splits)) for values, *splits in rows]
    return [Sparse(indices, values, tuple(dense_shape.tolist())) for values, indices, dense_shape in rows]

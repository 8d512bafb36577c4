"""The ops that write a group of taps under XLA. They have no loop and no branch that is taken at run time."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._tf import internals
from capture._tf.device import packing
from capture._tf.device.buffer import MISSES, ROW, DeviceBuffer, StorageType
from capture._tf.device.items import PendingTap, lay_out
from capture._tf.device.layout import shape_vectors
from capture._tf.device.packing import BufferLayout
from capture._tf.device.target import Target
from capture._tf.device.trace import BufferUsage, Demand, Term, Trace
from capture._tf.device.variables import Variable
from capture._tf.internals import Tensor


def write(
    target: Target, items: Sequence[PendingTap], rule: SamplingRule, reduced: bool
) -> tuple[Tensor, Trace]:
    """Returns a tensor that awaits the write, and what it needs of the host."""
    layouts: list[BufferLayout] = []
    gate = target.read(lambda buffer: buffer.gate(rule))
    done = internals.compile_unless_empty(gate, lambda: layouts.append(_append(target, items, reduced)))
    tokens = any(item.token is not None for item in items)  # which need a new stamp for each call
    usage = BufferUsage({rule}, Counter(_demands(layouts[0])), None if tokens else Counter([rule]))
    return done, Trace(buffers=dict.fromkeys(target.buffers, usage), layouts={*layouts})


def token(target: Target) -> Tensor:
    """Differs for each run of the graph being built that writes anything."""
    return tf.concat([target.read(_stamp), [target.read(_cursor)[StorageType.LOG.value]]], 0)


def prepare_gradient(target: Target, dtype: tf.DType) -> None:
    """Gives the forward graph the arrays that a gradient may need, since that of a loop can use no others."""
    for storage in (
        packing.storage_type(np.dtype(dtype.as_numpy_dtype)),
        StorageType.UINT32,
        StorageType.INT64,
    ):
        for choose in _array(storage):
            target.handle(choose)


def _append(target: Target, items: Sequence[PendingTap], reduced: bool) -> BufferLayout:
    group, tensors, parts = lay_out(items, target, reduced=reduced)
    layout = BufferLayout(group, parts)
    when = items[0].when
    # Where `when` is false the tensors are written all the same, and the next write replaces them. That copy costs
    # less than a branch, for which the host would wait and XLA would copy the buffer.
    wanted = tf.constant(1) if when is None else tf.cast(tf.reshape(when, []), tf.int32)
    stamp = tf.bitcast(target.read(_stamp), tf.int32)
    header = tf.concat([[layout.id], stamp, [wanted], *shape_vectors(tensors, target.device_for)], 0)
    blocks = defaultdict(list, {StorageType.LOG: [packing.as_rows([tf.bitcast(header, tf.uint32)])]})
    for span in layout.spans:
        vectors = [vector for index in span.parts for vector in packing.pack(tensors[index], parts[index])]
        blocks[span.storage].append(
            packing.as_rows(vectors, dynamic=any(parts[index].dynamic for index in span.parts))
        )

    cursor = tf.bitcast(target.read(_cursor), tf.int32)
    places = tf.range(tf.size(cursor, tf.int32))
    moved = cursor
    for storage, own in blocks.items():
        head = cursor[storage.value]
        rows, capacity = _update(target, storage, own, head)
        if storage is StorageType.LOG:
            missed = tf.cast(head + rows > capacity, tf.int32)
            moved += tf.where(tf.equal(places, MISSES + 2 * layout.id + wanted), missed, 0)
        # A head passes the capacity, so the host can tell how much room the writes needed.
        moved += tf.where(
            tf.equal(places, storage.value), rows if storage is StorageType.LOG else rows * wanted, 0
        )
    internals.assign(target.handle(_cursor), tf.bitcast(moved, tf.uint32))
    if _can_run_dry(target):
        _count_needs(target, blocks)
    return layout


def _can_run_dry(target: Target) -> bool:
    return target.buffers[0].graph is None and not (target.replicated or target.dispatched)


def _count_needs(target: Target, blocks: Mapping[StorageType, list[tuple[Tensor, Tensor]]]) -> None:
    """From shapes alone, so a write counts whether or not it is wanted, and as large as the data could make it."""
    own = [[0, 0]] * len(StorageType)
    for storage, written in blocks.items():
        rows = tf.stack([tf.shape(block, tf.int32)[0] for block, _ in written])
        own[storage] = [tf.reduce_sum(rows), tf.reduce_max(rows)]
    before = target.read(_needs)
    now = tf.cast(tf.stack(own), tf.int64)[: tf.shape(before, tf.int32)[0]]
    internals.assign(target.handle(_needs), tf.where([True, False], before + now, tf.maximum(before, now)))


def _update(
    target: Target, storage: StorageType, blocks: list[tuple[Tensor, Tensor]], head: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes the blocks in place. Returns the rows that they take, and the capacity.

    `Segment` repeats this arithmetic to learn which of them were kept.
    """
    choose_rows, choose_spare = _array(storage)
    array = target.read(choose_rows)
    spare = tf.shape(target.read(choose_spare), tf.int32)[0]
    capacity, taken = tf.shape(array, tf.int32)[0] - spare, tf.constant(0)
    for block, rows in blocks:
        start = tf.minimum(head + taken, capacity)
        array = internals.dynamic_update_slice(array, block[:spare], tf.stack([start, 0]))
        taken += tf.where(rows <= spare, rows, 0)
    internals.assign(target.handle(choose_rows), array)
    return taken, capacity


def _demands(layout: BufferLayout) -> Iterator[Demand]:
    yield Demand(StorageType.LOG, (Term(layout.header_rows * ROW, 0, 0),))
    for span in layout.spans:
        terms: Counter[tuple[int, int]] = Counter()
        for part in (layout.parts[index] for index in span.parts):
            shape = (None, None) if part.shape is None else part.shape
            terms[shape[:1].count(None), shape[1:].count(None)] += packing.packed_size(part, part.known_size)
        yield Demand(span.storage, tuple(Term(elements, *axes) for axes, elements in terms.items()))


def _cursor(buffer: DeviceBuffer) -> Variable:
    return buffer.cursor


def _stamp(buffer: DeviceBuffer) -> Variable:
    return buffer.stamp


def _needs(buffer: DeviceBuffer) -> Variable:
    return buffer.needs


@functools.cache
def _array(storage: StorageType) -> tuple[Callable[[DeviceBuffer], Variable], ...]:
    return (lambda buffer: buffer.array(storage).rows), (lambda buffer: buffer.array(storage).spare)

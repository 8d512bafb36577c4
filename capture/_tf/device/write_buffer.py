"""The ops that write a group of taps under XLA. They have no loop and no branch that is taken at run time."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from capture._core.sampling import Rule
from capture._tf import internals
from capture._tf.device import packing
from capture._tf.device.buffer import MISSES, ROW, Carrier, DeviceBuffer
from capture._tf.device.items import Item, lay_out
from capture._tf.device.layout import shape_vectors
from capture._tf.device.packing import BufferLayout
from capture._tf.device.target import Target
from capture._tf.device.trace import BufferUsage, Demand, Term, Trace
from capture._tf.device.variables import Variable
from capture._tf.internals import Tensor


def write(target: Target, items: Sequence[Item], rule: Rule, reduced: bool) -> tuple[Tensor, Trace]:
    """Returns a tensor that awaits the write, and what it needs of the host."""
    layouts: list[BufferLayout] = []
    gate = target.read(lambda buffer: buffer.gate(rule))
    done = internals.compile_unless_empty(gate, lambda: layouts.append(_append(target, items, reduced)))
    tokens = any(item.token is not None for item in items)  # which need a new stamp for each call
    usage = BufferUsage({rule}, Counter(_demands(layouts[0])), None if tokens else Counter([rule]))
    return done, Trace(buffers=dict.fromkeys(target.buffers, usage), layouts={*layouts})


def token(target: Target) -> Tensor:
    """Differs for each run of the graph being built that writes anything."""
    return tf.concat([target.read(_stamp), [target.read(_cursor)[Carrier.LOG.value]]], 0)


def prepare_gradient(target: Target, dtype: tf.DType) -> None:
    """Gives the forward graph the arrays that a gradient may need, since that of a loop can use no others."""
    for carrier in (packing.carrier_of(np.dtype(dtype.as_numpy_dtype)), Carrier.UINT32, Carrier.INT64):
        for choose in _array(carrier):
            target.handle(choose)


def _append(target: Target, items: Sequence[Item], reduced: bool) -> BufferLayout:
    group, tensors, parts = lay_out(items, target, reduced=reduced)
    layout = BufferLayout(group, parts)
    when = items[0].when
    # Where `when` is false the tensors are written all the same, and the next write replaces them. That copy costs
    # less than a branch, for which the host would wait and XLA would copy the buffer.
    wanted = tf.constant(1) if when is None else tf.cast(tf.reshape(when, []), tf.int32)
    stamp = tf.bitcast(target.read(_stamp), tf.int32)
    header = tf.concat([[layout.id], stamp, [wanted], *shape_vectors(tensors, target.device_for)], 0)
    blocks = defaultdict(list, {Carrier.LOG: [packing.as_rows([tf.bitcast(header, tf.uint32)])]})
    for run in layout.runs:
        vectors = [vector for index in run.parts for vector in packing.pack(tensors[index], parts[index])]
        blocks[run.carrier].append(
            packing.as_rows(vectors, dynamic=any(parts[index].dynamic for index in run.parts))
        )

    cursor = tf.bitcast(target.read(_cursor), tf.int32)
    places = tf.range(tf.size(cursor, tf.int32))
    moved = cursor
    for carrier, own in blocks.items():
        head = cursor[carrier.value]
        rows, capacity = _update(target, carrier, own, head)
        if carrier is Carrier.LOG:
            missed = tf.cast(head + rows > capacity, tf.int32)
            moved += tf.where(tf.equal(places, MISSES + 2 * layout.id + wanted), missed, 0)
        # A head passes the capacity, so the host can tell how much room the writes needed.
        moved += tf.where(
            tf.equal(places, carrier.value), rows if carrier is Carrier.LOG else rows * wanted, 0
        )
    internals.assign(target.handle(_cursor), tf.bitcast(moved, tf.uint32))
    return layout


def _update(
    target: Target, carrier: Carrier, blocks: list[tuple[Tensor, Tensor]], head: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes the blocks in place. Returns the rows that they take, and the capacity.

    `Segment` repeats this arithmetic to learn which of them were kept.
    """
    choose_rows, choose_spare = _array(carrier)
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
    yield Demand(Carrier.LOG, (Term(layout.header_rows * ROW, 0, 0),))
    for run in layout.runs:
        terms: Counter[tuple[int, int]] = Counter()
        for part in (layout.parts[index] for index in run.parts):
            shape = (None, None) if part.shape is None else part.shape
            terms[shape[:1].count(None), shape[1:].count(None)] += packing.packed_size(part, part.known_size)
        yield Demand(run.carrier, tuple(Term(elements, *axes) for axes, elements in terms.items()))


def _cursor(buffer: DeviceBuffer) -> Variable:
    return buffer.cursor


def _stamp(buffer: DeviceBuffer) -> Variable:
    return buffer.stamp


@functools.cache
def _array(carrier: Carrier) -> tuple[Callable[[DeviceBuffer], Variable], ...]:
    return (lambda buffer: buffer.array(carrier).rows), (lambda buffer: buffer.array(carrier).spare)

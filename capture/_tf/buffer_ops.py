"""The ops that write a group of taps under XLA, to a `buffer`, and those that go before and after the compiled code.

The write itself has no loop and no branch that is taken at run time, since XLA would wait for the device at each.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._runtime.writes import WriteGroup, WriteLayout
from capture._tf import gpu_branch, internals, queue_ops
from capture._tf.buffer import (
    MISSES,
    ROW,
    BufferLayout,
    DeviceBuffer,
    StorageType,
    as_rows,
    pack,
    packed_size,
    storage_type,
)
from capture._tf.internals import ConcreteFunction, Graph, Tensor
from capture._tf.payload import PendingTap, lay_out
from capture._tf.queue import TICK, HostQueue
from capture._tf.shapes import HOST_GATE, shape_vectors
from capture._tf.sizing import size_arguments
from capture._tf.trace import (
    BufferUsage,
    CompiledCall,
    Demand,
    Epilogue,
    Target,
    Term,
    Trace,
    note,
    own_trace,
    trace_of,
)
from capture._tf.variables import Variable

_cursor, _stamp, _needs = map(operator.attrgetter, ("cursor", "stamp", "needs"))

_numbers = itertools.count()


def write(
    target: Target, items: Sequence[PendingTap], rule: SamplingRule, reduced: bool
) -> tuple[Tensor, Trace]:
    """Returns a tensor that awaits the write, and what it needs of the host."""
    layouts: list[BufferLayout] = []
    gate = _host_gate(target, rule) if target.replicated else target.read(lambda buffer: buffer.gate(rule))
    done = internals.compile_unless_empty(gate, lambda: layouts.append(_append(target, items, reduced)))
    tokens = any(item.token is not None for item in items)  # which need a new stamp for each call
    usage = BufferUsage({rule}, Counter(_demands(layouts[0])), None if tokens else Counter([rule]))
    return done, Trace(buffers=dict.fromkeys(target.buffers, usage), layouts={*layouts})


def token(target: Target) -> Tensor:
    """Differs for each run of the graph being built that writes anything."""
    return tf.concat([target.read(_stamp), [target.read(_cursor)[StorageType.LOG.value]]], 0)


def prepare_gradient(target: Target, dtype: tf.DType) -> None:
    """Gives the forward graph the arrays that a gradient may need, since that of a loop can use no others."""
    for storage in (storage_type(np.dtype(dtype.as_numpy_dtype)), StorageType.UINT32, StorageType.INT64):
        for choose in _array(storage):
            target.handle(choose)


def _host_gate(target: Target, rule: SamplingRule) -> Tensor:
    """The gate of all a TPU's cores. Unlike a variable of theirs, an input may change its shape from step to step."""
    queue = target.queues[0]
    with internals.outside_tpu_region(), internals.own_ops(), queue_ops.on_host(target, queue):
        return tf.fill(tf.cast(queue_ops.is_open(queue, [rule]), tf.int32)[None], 0.0, HOST_GATE)


def _append(target: Target, items: Sequence[PendingTap], reduced: bool) -> BufferLayout:
    group, tensors, parts = lay_out(items, target, reduced=reduced)
    layout = BufferLayout(group, parts)
    when = items[0].when
    # Where `when` is false the tensors are written all the same, and the next write replaces them. That copy costs
    # less than a branch, for which the host would wait and XLA would copy the buffer.
    wanted = tf.constant(1) if when is None else tf.cast(tf.reshape(when, []), tf.int32)
    stamp = tf.bitcast(target.read(_stamp), tf.int32)
    header = tf.concat([[layout.id], stamp, [wanted], *shape_vectors(tensors, target.device_for)], 0)
    blocks = defaultdict(list, {StorageType.LOG: [as_rows([tf.bitcast(header, tf.uint32)])]})
    for span in layout.spans:
        vectors = [vector for index in span.parts for vector in pack(tensors[index], parts[index])]
        blocks[span.storage].append(
            as_rows(vectors, dynamic=any(parts[index].dynamic for index in span.parts))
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
        rows = tf.stack(tf.shape_n([block for block, _ in written], tf.int32))[:, 0]
        own[storage] = [tf.reduce_sum(rows), tf.reduce_max(rows)]
    before = target.read(_needs)
    now = tf.cast(tf.stack(own), tf.int64)[: tf.shape(before, tf.int32)[0]]
    internals.assign(target.handle(_needs), tf.where([True, False], before + now, tf.maximum(before, now)))


def _update(
    target: Target, storage: StorageType, blocks: list[tuple[Tensor, Tensor]], head: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes the blocks in place. Returns the rows that they take, and the capacity.

    `BufferFill` repeats this arithmetic to learn which of them were kept.
    """
    choose_rows, choose_spare = _array(storage)
    array = target.read(choose_rows)
    spare = tf.shape(target.read(choose_spare), tf.int32)[0]
    capacity, taken = tf.shape(array, tf.int32)[0] - spare, tf.constant(0)
    # Plain ops and shared constants, since a step may have hundreds of blocks to trace.
    ops, zero, first = (
        tf.raw_ops,
        taken,
        {"begin": tf.constant([0]), "end": spare[None], "strides": tf.constant([1])},
    )
    for block, rows in blocks:
        start = ops.Pack(values=[ops.Minimum(x=ops.AddV2(x=head, y=taken), y=capacity), zero])
        array = internals.dynamic_update_slice(array, ops.StridedSlice(input=block, **first), start)
        taken = ops.AddV2(x=taken, y=ops.SelectV2(condition=ops.LessEqual(x=rows, y=spare), t=rows, e=zero))
    internals.assign(target.handle(choose_rows), array)
    return taken, capacity


def _demands(layout: BufferLayout) -> Iterator[Demand]:
    yield Demand(StorageType.LOG, (Term(layout.header_rows * ROW, 0, 0),))
    for span in layout.spans:
        terms: Counter[tuple[int, int]] = Counter()
        for part in (layout.parts[index] for index in span.parts):
            shape = (None, None) if part.shape is None else part.shape
            terms[shape[:1].count(None), shape[1:].count(None)] += packed_size(part, part.known_size)
        yield Demand(span.storage, tuple(Term(elements, *axes) for axes, elements in terms.items()))


@functools.cache
def _array(storage: StorageType) -> tuple[Callable[[DeviceBuffer], Variable], ...]:
    return (lambda buffer: buffer.array(storage).rows), (lambda buffer: buffer.array(storage).spare)


# The epilogue: what happens outside XLA after compiled code has run, and after each step of a call that runs several.
#
# Compiled code can't reach the host. So whatever calls it advances the buffer's stamp, which ends its run of headers,
# and puts a marker in the host's queue, which gives those headers their step and their place among the replica's
# other records. Where the host itself calls it, `calls` does the same.


@dataclass(frozen=True, eq=False)
class Marker(WriteLayout):
    """Stands in a queue for all that one run of compiled code wrote to this buffer."""

    buffer: DeviceBuffer
    call: int | None  # the number of its `CompiledCall`


def defer(addition: Epilogue) -> None:
    """Adds to the epilogue of the compiled code that is being traced."""
    graph, inline = internals.compiled_region()
    trace = own_trace(graph)
    epilogue = trace.epilogue = trace.epilogue or Epilogue(inline=inline)
    for target, rules in addition.rules.items():
        epilogue.rules.setdefault(target, set()).update(rules)
    epilogue.ticks += addition.ticks


def is_deferred() -> bool:
    """Whether the graph being built is compiled too, so that what follows a call in it is left to its own caller."""
    forward = internals.differentiated_graph()
    return internals.in_xla() or (forward is not None and own_trace(forward).epilogue is not None)


def follow_call(epilogue: Epilogue, calls: Sequence[CompiledCall]) -> list[Tensor]:
    """After the op that calls a compiled function. Returns tensors that await what is traced here."""
    if is_deferred():
        defer(epilogue)
        return []
    return _trace_epilogue(epilogue, calls)


def follow_region(graph: Graph) -> list[Tensor]:
    """Traces the epilogue of a compiled region of the default graph, if that region has ended."""
    trace = trace_of(graph)
    if trace is None or trace.epilogue is None or not trace.epilogue.inline or internals.in_xla():
        return []
    epilogue, trace.epilogue = trace.epilogue, None
    return _trace_epilogue(epilogue)


def tick(target: Target) -> None:
    """Ends one step of a call that runs several."""
    if target.compiled:
        defer(Epilogue(ticks=[target]))
    else:
        _trace_epilogue(Epilogue(ticks=[target]))


def _trace_epilogue(epilogue: Epilogue, calls: Sequence[CompiledCall] = ()) -> list[Tensor]:
    done, numbers = [], {call.buffer: call.number for call in calls}
    with internals.own_ops():
        for target, rules in epilogue.rules.items():
            for queue, buffer in zip(target.queues, target.buffers, strict=True):
                done += _mark(target, queue, Marker(WriteGroup(()), (), buffer, numbers.get(buffer)), rules)
        for target in epilogue.ticks:
            for queue in target.queues:
                _tick(target, queue)
    return done


def _mark(target: Target, queue: HostQueue, marker: Marker, rules: set[SamplingRule]) -> list[Tensor]:
    buffer = marker.buffer
    note(Trace(queues={queue: set(rules)}, layouts={marker}))

    def enqueue() -> None:
        with queue_ops.on_host(target, queue):
            queue_ops.enqueue(queue, marker)

    def advance() -> None:
        internals.assign_add(internals.reachable(buffer.stamp.handle), tf.constant([1], tf.uint32))

    with queue_ops.on_host(target, queue):
        recorded = queue_ops.is_open(queue, rules)
    return [
        queue_ops.on_recorded_steps(target, queue, rules, enqueue),
        on_device_if(target, buffer, recorded, advance),
    ]


def _tick(target: Target, queue: HostQueue) -> None:
    """Also gives the gates of the replica's buffers their shapes for the next step."""
    note(Trace(queues={queue: set()}, ticks=True))
    for buffer, usage in own_trace(internals.default_graph()).buffers.items():
        for rule in usage.rules if buffer.replica == queue.replica and not target.replicated else ():
            with queue_ops.on_host(target, queue):
                now, following = (queue_ops.is_open(queue, [rule], offset=offset) for offset in (0, 1))
                changes, length = tf.not_equal(now, following), tf.cast(following, tf.int32)[None]
            if buffer.compiles_every_op:
                _replace_gate(target, queue, buffer.gate(rule), length)
            else:
                on_device_if(target, buffer, changes, functools.partial(_reshape_gate, buffer, rule, length))
    with queue_ops.on_host(target, queue):
        queue_ops.advance(queue, TICK)


def _reshape_gate(buffer: DeviceBuffer, rule: SamplingRule, length: Tensor) -> None:
    gate = buffer.gate(rule)
    internals.assign(internals.reachable(gate.handle), tf.raw_ops.Empty(shape=length, dtype=gate.dtype))


def _replace_gate(target: Target, queue: HostQueue, gate: Variable, length: Tensor) -> None:
    """Compiled code may not change a variable's shape, so the host makes the value and a plain op assigns it."""
    with queue_ops.on_host(target, queue):
        value = tf.fill(length, 0.0)
    with tf.device(None), tf.device(gate.handle.device):
        internals.never_compile(internals.assign(internals.reachable(gate.handle), value))


def on_device_if(
    target: Target, buffer: DeviceBuffer, condition: Tensor, then: Callable[[], object]
) -> Tensor:
    """The `cond` stays one op on the device, with its condition in the host's memory. So nothing waits."""
    if internals.is_gpu(buffer.device) and buffer.graph is None:
        return gpu_branch.run_if(buffer.device, condition, then)
    with tf.device(None), tf.device(None if target.dispatched else buffer.device):
        return internals.run_if(condition, then, lambda: None, lower=False)


# The prologue: before a graph calls compiled code, the host makes room for its records, if it must.
#
# A graph may get its batch from an iterator, so the host doesn't see the shapes that the compiled code will. The
# graph therefore makes a key of them. For a key that the host has reserved room for, as on nearly every step, it goes
# on at once. For any other it calls Python, where `calls.Reservations` sizes the buffer.


def precede_call(function: ConcreteFunction, trace: Trace, tensors: Sequence[Tensor]) -> list[CompiledCall]:
    """Notes the trace of a function that is about to be called with these arguments and captures.

    Returns a call for each buffer that gets a prologue. Where Python can't be called, as on a TPU or a parameter
    server's worker, the host sizes the buffer beforehand.
    """
    targets = list(trace.epilogue.rules) if trace.epilogue else []
    if not targets or not all(map(_can_call_python, targets)):
        note(trace)
        return []
    given = tuple(None if tf.is_symbolic_tensor(tensor) else tensor for tensor in tensors)
    usages = {target.buffers[0]: trace.buffers[target.buffers[0]] for target in targets}
    calls = [
        CompiledCall(next(_numbers), function, given, one, usage.demands) for one, usage in usages.items()
    ]
    sized_apart = {one: BufferUsage(usage.rules, Counter(), usage.writes) for one, usage in usages.items()}
    made = Counter((call, 0) for call in calls)
    note(dataclasses.replace(trace, buffers=trace.buffers | sized_apart, calls=made))
    with internals.own_ops():
        for call in calls:
            target = next(target for target in targets if target.buffers[0] is call.buffer)
            _ask_for_room(target, call, usages[call.buffer], tensors)
    return calls


def _can_call_python(target: Target) -> bool:
    queue, graph = target.queues[0], internals.default_graph()
    local = queue.graph is None and internals.is_local(queue.device)
    elsewhere = target.replicated or target.dispatched or target.buffers[0].compiles_every_op or is_deferred()
    return local and not elsewhere and internals.keeps_writes_in_order(graph)


def _ask_for_room(target: Target, call: CompiledCall, usage: BufferUsage, tensors: Sequence[Tensor]) -> None:
    (queue,), number = target.queues, call.number
    with queue_ops.on_host(target, queue):
        key = _key(target, call, tensors)
        reserved = tf.reduce_any(
            tf.equal(queue.reserved.traced(internals.reachable(queue.reserved.handle)), key)
        )
        asks = queue_ops.is_open(queue, usage.rules) & ~reserved
        running = queue.call.traced(internals.reachable(queue.call.handle))

    def ask() -> None:
        # The handles put it in order among the compiled calls and the stamps.
        handles = [
            internals.reachable(variable.handle) for variable in (call.buffer.cursor, call.buffer.stamp)
        ]
        queue_ops.make_room(number, running, key, [*handles, *filter(tf.is_symbolic_tensor, tensors)])

    on_device_if(target, call.buffer, asks, ask)


def _key(target: Target, call: CompiledCall, tensors: Sequence[Tensor]) -> Tensor:
    """A hash of all that tells what the call writes. It is an int32, which TensorFlow keeps in the host's memory."""
    words = []
    if not all(demand.is_exact for demand in call.demands):
        values = [t for t in tensors if tf.is_symbolic_tensor(t) and t.dtype != tf.resource]
        words = shape_vectors(values, lambda tensor: tensor.device or target.device)
        for place in size_arguments(call.function, call.demands).places:
            words.append(tf.reshape(tf.bitcast(tf.cast(tensors[place], tf.float64), tf.int32), [-1]))
    if not words:
        return tf.constant([call.number])
    digest = tf.fingerprint(tf.concat([[call.number], *words], 0)[None])
    return tf.bitcast(digest[:, :4], tf.int32)

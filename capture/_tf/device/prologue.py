"""What happens outside XLA before a graph calls compiled code: the host makes room for its records, if it must.

A graph may get its batch from an iterator, so the host doesn't see the shapes that the compiled code will. The graph
therefore makes a key of them. For a key that the host has reserved room for, as on nearly every step, it goes on at
once. For any other it calls Python, where `host/reservations.py` sizes the buffer.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from capture._tf import internals
from capture._tf.device import epilogue, host_callback, write_queue
from capture._tf.device.layout import shape_vectors
from capture._tf.device.loop_lengths import loop_lengths
from capture._tf.device.target import Target
from capture._tf.device.trace import BufferUsage, CompiledCall, Trace, note
from capture._tf.internals import ConcreteFunction, Tensor

_numbers = itertools.count()


def precede_call(function: ConcreteFunction, trace: Trace, tensors: Sequence[Tensor]) -> CompiledCall | None:
    """Notes the trace of a function that is about to be called with these arguments and captures.

    Where Python can't be called, as on a TPU or a parameter server's worker, the host sizes the buffer beforehand.
    """
    targets = list(trace.epilogue.rules) if trace.epilogue else []
    if len(targets) != 1 or not _can_call_python(targets[0]):
        note(trace)
        return None
    (target,), (buffer,) = targets, targets[0].buffers
    usage = trace.buffers[buffer]
    given = tuple(None if tf.is_symbolic_tensor(tensor) else tensor for tensor in tensors)
    call = CompiledCall(next(_numbers), function, given, buffer, usage.demands)
    sized_apart = {buffer: BufferUsage(usage.rules, Counter(), usage.writes)}
    note(dataclasses.replace(trace, buffers=trace.buffers | sized_apart, calls=Counter([(call, 0)])))
    with internals.own_ops():
        _ask_for_room(target, call, usage, tensors)
    return call


def _can_call_python(target: Target) -> bool:
    queue, graph = target.queues[0], internals.default_graph()
    local = queue.graph is None and internals.is_local(queue.device)
    elsewhere = target.replicated or target.dispatched or epilogue.is_deferred()
    return local and not elsewhere and internals.keeps_writes_in_order(graph)


def _ask_for_room(target: Target, call: CompiledCall, usage: BufferUsage, tensors: Sequence[Tensor]) -> None:
    (queue,), number = target.queues, call.number
    with write_queue.on_host(target, queue):
        key = _key(target, call, tensors)
        reserved = tf.reduce_any(
            tf.equal(queue.reserved.traced(internals.reachable(queue.reserved.handle)), key)
        )
        asks = write_queue.is_open(queue, usage.rules) & ~reserved
        running = queue.call.traced(internals.reachable(queue.call.handle))

    def ask() -> None:
        # The handles put it in order among the compiled calls and the stamps.
        handles = [
            internals.reachable(variable.handle) for variable in (call.buffer.cursor, call.buffer.stamp)
        ]
        host_callback.make_room(number, running, key, [*handles, *filter(tf.is_symbolic_tensor, tensors)])

    epilogue.on_device_if(target, call.buffer, asks, ask)


def _key(target: Target, call: CompiledCall, tensors: Sequence[Tensor]) -> Tensor:
    """A hash of all that tells what the call writes. It is an int32, which TensorFlow keeps in the host's memory."""
    words = []
    if not all(demand.is_exact for demand in call.demands):
        values = [t for t in tensors if tf.is_symbolic_tensor(t) and t.dtype != tf.resource]
        words = shape_vectors(values, lambda tensor: tensor.device or target.device)
        for place in loop_lengths(call.function, call.demands).arguments:
            words.append(tf.reshape(tf.bitcast(tf.cast(tensors[place], tf.float64), tf.int32), [-1]))
    if not words:
        return tf.constant([call.number])
    digest = tf.fingerprint(tf.concat([[call.number], *words], 0)[None])
    return tf.bitcast(digest[:, :4], tf.int32)

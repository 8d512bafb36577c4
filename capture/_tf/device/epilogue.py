"""What happens outside XLA after compiled code has run, and after each step of a call that runs several.

Compiled code can't reach the host. So whatever calls it advances the buffer's stamp, which ends its run of
headers, and puts a marker in the host's queue, which gives those headers their step and their place among the
replica's other records. Where the host itself calls it, `Cycle` does the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._tf import internals
from capture._tf.device import write_queue
from capture._tf.device.buffer import DeviceBuffer
from capture._tf.device.host_queue import TICK, HostQueue
from capture._tf.device.layout import WriteGroup, WriteLayout
from capture._tf.device.target import Target
from capture._tf.device.trace import CompiledCall, Epilogue, Trace, note, own_trace, trace_of
from capture._tf.internals import Graph, Tensor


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


def follow_call(epilogue: Epilogue, call: CompiledCall | None = None) -> list[Tensor]:
    """After the op that calls a compiled function. Returns tensors that await what is traced here."""
    if is_deferred():
        defer(epilogue)
        return []
    return _trace(epilogue, None if call is None else call.number)


def follow_region(graph: Graph) -> list[Tensor]:
    """Traces the epilogue of a compiled region of the default graph, if that region has ended."""
    trace = trace_of(graph)
    if trace is None or trace.epilogue is None or not trace.epilogue.inline or internals.in_xla():
        return []
    epilogue, trace.epilogue = trace.epilogue, None
    return _trace(epilogue)


def tick(target: Target) -> None:
    """Ends one step of a call that runs several."""
    if target.compiled:
        defer(Epilogue(ticks=[target]))
    else:
        _trace(Epilogue(ticks=[target]))


def _trace(epilogue: Epilogue, call: int | None = None) -> list[Tensor]:
    done = []
    with internals.own_ops():
        for target, rules in epilogue.rules.items():
            for queue, buffer in zip(target.queues, target.buffers, strict=True):
                done += _mark(target, queue, Marker(WriteGroup(()), (), buffer, call), rules)
        for target in epilogue.ticks:
            for queue in target.queues:
                _tick(target, queue)
    return done


def _mark(target: Target, queue: HostQueue, marker: Marker, rules: set[SamplingRule]) -> list[Tensor]:
    buffer = marker.buffer
    note(Trace(queues={queue: set(rules)}, layouts={marker}))

    def enqueue() -> None:
        with write_queue.on_host(target, queue):
            write_queue.enqueue(queue, marker)

    def advance() -> None:
        internals.assign_add(internals.reachable(buffer.stamp.handle), tf.constant([1], tf.uint32))

    with write_queue.on_host(target, queue):
        recorded = write_queue.is_open(queue, rules)
    return [
        write_queue.on_recorded_steps(target, queue, rules, enqueue),
        on_device_if(target, buffer, recorded, advance),
    ]


def _tick(target: Target, queue: HostQueue) -> None:
    """Also gives the gates of the replica's buffers their shapes for the next step."""
    note(Trace(queues={queue: set()}, ticks=True))
    for buffer, usage in own_trace(internals.default_graph()).buffers.items():
        for rule in usage.rules if buffer.replica == queue.replica else ():
            with write_queue.on_host(target, queue):
                now, following = (write_queue.is_open(queue, [rule], offset=offset) for offset in (0, 1))
                changes, length = tf.not_equal(now, following), tf.cast(following, tf.int32)[None]
            on_device_if(target, buffer, changes, functools.partial(_reshape_gate, buffer, rule, length))
    with write_queue.on_host(target, queue):
        write_queue.advance(queue, TICK)


def _reshape_gate(buffer: DeviceBuffer, rule: SamplingRule, length: Tensor) -> None:
    gate = buffer.gate(rule)
    internals.assign(internals.reachable(gate.handle), tf.raw_ops.Empty(shape=length, dtype=gate.dtype))


def on_device_if(
    target: Target, buffer: DeviceBuffer, condition: Tensor, then: Callable[[], object]
) -> Tensor:
    """The `cond` stays one op on the device, with its condition in the host's memory. So nothing waits."""
    with tf.device(None), tf.device(None if target.dispatched else buffer.device):
        return internals.run_if(condition, then, lambda: None, lower=False)

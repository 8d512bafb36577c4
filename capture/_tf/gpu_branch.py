"""A branch on a GPU that costs no wait when it is not taken. `queue_ops` and `buffer_ops` put their gated ops in one.

Any copy between the host and a GPU waits for the GPU, even one of no bytes, and an ordinary `cond` makes some at every
step. Lowered to switches, it copies a dead tensor for each edge between the two. Left as an `If`, it has all its inputs
but the condition copied to its own device.

So this one is an `If` on the GPU, whose branch calls a function that may span both. What is in the host's memory goes
in and out in a **box**: a new variable on the host, whose handle is in an optional. A box crosses with no copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from capture._tf import internals
from capture._tf.internals import Tensor
from capture._tf.variables import host_of, wrap


def run_if(gpu: str, condition: Tensor, then: Callable[[], object]) -> Tensor:
    """For the effects of `then`, in order with other ops on the variables that it uses. Returns what awaits them."""

    def effects() -> Tensor:
        then()
        return wrap([])

    return _branch(gpu, condition, effects, stateful=True)


def fetch_if(
    gpu: str, condition: Tensor, compute: Callable[[], Sequence[Tensor]]
) -> Callable[[], list[Tensor]]:
    """Brings what `compute` gives to the host. Call the result for it, in a branch that has the same condition.

    Nothing is ordered after it but that branch, so several can be copying while the step goes on.
    """
    computed: list[Tensor] = []

    def to_host() -> Tensor:
        computed.extend(compute())
        return _box(gpu, computed)

    result = _branch(gpu, condition, to_host, stateful=False)
    with tf.device(None), tf.device(host_of(gpu)):
        box = internals.lasting_identity(result)  # or the switch before the host's branch would be on the GPU
    return lambda: _unbox(gpu, box, computed)


def awaitable(device: str, done: Tensor) -> Tensor:
    """For a bool of the host's, one that the device's ops can await. A control edge from the host is a copy."""
    with tf.device(None), tf.device(host_of(device)):
        number = tf.cast(done, tf.int32)
    with tf.device(None), tf.device(device):
        return internals.lasting_identity(number)


def _branch(gpu: str, condition: Tensor, then: Callable[[], Tensor], *, stateful: bool) -> Tensor:
    """`then` gives an optional, and the other branch an empty one."""
    with tf.device(None):
        body = internals.trace_branch(then)
    # TensorFlow keeps int32 in the host's memory, but an `If` would have it copied.
    integers = [tensor for tensor in body.external_captures if tensor.dtype == tf.int32]
    with tf.device(None), tf.device(host_of(gpu)):
        box = _call(lambda: _box(gpu, integers), stateful=False, inline=True) if integers else None

    def with_integers() -> Tensor:
        given = iter(_unbox(gpu, box, integers))
        inputs = [next(given) if tensor.dtype == tf.int32 else tensor for tensor in body.external_captures]
        return internals.call_branch(body, inputs, stateful=stateful, inline=True)

    def taken() -> Tensor:
        with tf.device(None):
            return _call(with_integers, stateful=stateful, inline=False)

    with tf.device(None), tf.device(gpu):
        return internals.unlowered_cond(condition, taken, lambda: wrap([]))


def _call(function: Callable[[], Tensor], *, stateful: bool, inline: bool) -> Tensor:
    graph = internals.trace_branch(function)
    return internals.call_branch(graph, graph.external_captures, stateful=stateful, inline=inline)


def _box(gpu: str, tensors: Sequence[Tensor]) -> Tensor:
    with tf.device(None), tf.device(host_of(gpu)):
        handle = internals.new_anonymous_handle(tf.variant)
        with tf.control_dependencies([internals.assign(handle, wrap(tensors))]):
            return wrap([handle])


def _unbox(gpu: str, box: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    if not like:
        return []
    with tf.device(None), tf.device(host_of(gpu)):
        (handle,) = tf.raw_ops.OptionalGetValue(optional=box, output_types=[tf.resource], output_shapes=[[]])
        return list(
            tf.raw_ops.OptionalGetValue(
                optional=internals.read(handle, tf.variant),
                output_types=[tensor.dtype for tensor in like],
                output_shapes=[tensor.shape for tensor in like],
            )
        )

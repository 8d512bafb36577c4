"""Keeps writes to one buffer apart in graphs whose stateful ops TensorFlow doesn't order, as in v1."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from capture._tf import internals
from capture._tf.device.variables import Variables


def exclusively(buffers: Iterable[Variables], inputs: Any, build: Callable[[], Any]) -> Any:
    """The result of `build`, whose ops use `inputs` and write to `buffers`."""
    graph = internals.default_graph()
    ordered = all(map(internals.runs_in_order, internals.enclosing(graph))) or internals.in_xla()
    if ordered or internals.keep_backward_pass_in_order(graph):
        return build()

    # A lock taken before its inputs are ready could block the write that they are waiting for.
    before = [tf.identity(tensor) for tensor in _graph_tensors(inputs)]
    locks: list[Any] = []
    for variables in buffers:
        with tf.control_dependencies(before + locks):
            locks.append(tf.raw_ops.MutexLock(mutex=internals.reachable(variables.mutex)))
    with tf.control_dependencies(locks):
        result = build()
    with tf.control_dependencies([result] if isinstance(result, tf.Operation) else _graph_tensors(result)):
        released = [tf.raw_ops.ConsumeMutexLock(mutex_lock=lock) for lock in locks]
    with tf.control_dependencies(released):
        if isinstance(result, tf.Operation):
            return tf.group(result)
        return tf.nest.map_structure(
            lambda t: t if t is None else tf.identity(t), result, expand_composites=True
        )


def _graph_tensors(structure: Any) -> list[Any]:
    flat = tf.nest.flatten(structure, expand_composites=True)
    return [tensor for tensor in flat if tf.is_symbolic_tensor(tensor) and tensor.dtype != tf.resource]

"""Collects the taps of a graph, so that they share one gate and one write.

The taps are written when their graph's trace ends, or before anything else that writes, which keeps program order.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from capture._tf import internals
from capture._tf.device import epilogue, prologue, write
from capture._tf.device.items import PendingTap
from capture._tf.device.layout import EntryType
from capture._tf.device.target import Target
from capture._tf.device.trace import Trace
from capture._tf.internals import ConcreteFunction, Graph, Tensor


@dataclass
class _Waiting:
    items: list[PendingTap] = field(default_factory=list)
    token: Tensor | None = None


def add(target: Target, items: list[PendingTap]) -> tuple[Tensor | None, list[Tensor]]:
    """Has the items written.

    Returns the token that their gradients must carry, if any is tapped; and the tensors that must run for the
    write, if it has been traced already.
    """
    graph = internals.default_graph()
    deferred = internals.will_announce_end(graph)
    _flush_outer()
    if not deferred:
        flush(graph)
        if not internals.runs_in_order(graph):
            internals.keep_v1_loops_in_order(graph)
    epilogue.follow_region(graph)
    waiting = _waiting(graph).setdefault(target, _Waiting()) if deferred else _Waiting()
    for item in items:
        followed = item.link is not None and item.role is not EntryType.GRADIENT
        if followed and waiting.token is None:
            waiting.token = write.token(target)
        waiting.items.append(dataclasses.replace(item, token=waiting.token) if followed else item)

    done: list[Tensor] = []
    for group in () if deferred else _groups(waiting.items):
        with tf.control_dependencies(done):
            done = write.write(target, group)
    return waiting.token, done


def flush(graph: Graph) -> list[Tensor]:
    """Writes what is waiting in `graph`, which is the default graph. Returns tensors that await that."""
    done = epilogue.follow_region(graph)
    for target, waiting in internals.notes(graph).pop("waiting", {}).items():
        for group in _groups(waiting.items):
            done += write.write(target, group)
    return done


def flush_all() -> None:
    _flush_outer()
    flush(internals.default_graph())


def call(
    function: ConcreteFunction,
    trace: Trace,
    inputs: list[Tensor],
    captures: list[Tensor],
    run: Callable[[list[Tensor]], Any],
) -> Any:
    """Traces `run(captures)`, the call of a function that has taps."""
    graph = internals.default_graph()
    internals.keep_backward_pass_in_order(graph)
    with internals.outside_callees_xla_context():
        flush_all()
        compiled = prologue.precede_call(function, trace, [*inputs, *captures])
    ours = {id(handle) for resource in trace.resources for handle in resource.handles}
    before = len(graph.get_operations()) if trace.epilogue and not internals.runs_in_order(graph) else None
    result = run([internals.reachable(capture) if id(capture) in ours else capture for capture in captures])
    if trace.epilogue is None:
        return result
    with internals.outside_callees_xla_context():
        if before is None:
            epilogue.follow_call(trace.epilogue, compiled)
            return result
        # Such a graph runs only what is used, and in no order of its own.
        with tf.control_dependencies(graph.get_operations()[before:]):
            done = epilogue.follow_call(trace.epilogue, compiled)
        with tf.control_dependencies(done):
            if isinstance(result, tf.Operation):
                return tf.group(result)
            return tf.nest.map_structure(
                lambda tensor: tensor if tensor is None else tf.identity(tensor),
                result,
                expand_composites=True,
            )


def _flush_outer() -> None:
    """Writes what is waiting around the branch or loop being traced, whose own op doesn't exist yet."""
    for graph in reversed(list(internals.enclosing(internals.default_graph()))[1:]):
        with graph.as_default():
            flush(graph)


def _waiting(graph: Graph) -> dict[Target, _Waiting]:
    return internals.notes(graph).setdefault("waiting", {})  # type: ignore[no-any-return]


def _groups(items: list[PendingTap]) -> Iterator[list[PendingTap]]:
    def alike(item: PendingTap) -> tuple[Any, ...]:
        return (
            item.rule,
            item.form.keep,
            id(item.when),
            item.callback_group,
            item.is_text and item.callback_group is None,
        )

    return (list(group) for _, group in itertools.groupby(items, alike))

"""Collects the taps of a graph, so that they share one gate and one write.

The taps are written when their graph's trace ends, or before anything else that writes, which keeps program order.
Under XLA `buffer_ops` traces that write, and else `queue_ops`.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from capture._core.sampling import SamplingRule, Schedule
from capture._runtime.writes import Entry, EntryType
from capture._tf import buffer_ops, internals, queue_ops, values
from capture._tf.internals import ConcreteFunction, Graph, Tensor
from capture._tf.payload import PendingTap, leave_to_host
from capture._tf.trace import Epilogue, Target, Trace, note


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
    buffer_ops.follow_region(graph)
    waiting = _waiting(graph).setdefault(target, _Waiting()) if deferred else _Waiting()
    for item in items:
        followed = item.link is not None and item.role is not EntryType.GRADIENT
        if followed and waiting.token is None:
            waiting.token = _token(target)
        waiting.items.append(dataclasses.replace(item, token=waiting.token) if followed else item)

    done: list[Tensor] = []
    for group in () if deferred else _groups(waiting.items):
        with tf.control_dependencies(done):
            done = _write(target, group)
    return waiting.token, done


def flush(graph: Graph) -> list[Tensor]:
    """Writes what is waiting in `graph`, which is the default graph. Returns tensors that await that."""
    done = buffer_ops.follow_region(graph)
    for target, waiting in internals.notes(graph).pop("waiting", {}).items():
        for group in _groups(waiting.items):
            done += _write(target, group)
    return done


def finish(graph: Graph) -> None:
    """As `flush`, at the end of the trace."""
    if _waiting(graph) and internals.will_be_discarded(graph):
        _waiting(graph).clear()
    flush(graph)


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
        compiled = buffer_ops.precede_call(function, trace, [*inputs, *captures])
    ours = {id(handle) for resource in trace.resources for handle in resource.handles}
    before = len(graph.get_operations()) if trace.epilogue and not internals.runs_in_order(graph) else None
    result = run([internals.reachable(capture) if id(capture) in ours else capture for capture in captures])
    if trace.epilogue is None:
        return result
    with internals.outside_callees_xla_context():
        if before is None:
            buffer_ops.follow_call(trace.epilogue, compiled)
            return result
        # Such a graph runs only what is used, and in no order of its own.
        with tf.control_dependencies(graph.get_operations()[before:]):
            done = buffer_ops.follow_call(trace.epilogue, compiled)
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


def _write(target: Target, items: Sequence[PendingTap]) -> list[Tensor]:
    """Writes items that share a rule, a form, a `when` and a callback. Returns tensors that await the write."""
    first = items[0]
    # A callback needs the real value, so its statistics are left to the host.
    reduced = first.form.reduced and first.callback_group is None and not first.is_text
    if reduced and first.form.sampled:
        variants = {
            SamplingRule(Schedule.STATS, first.spec.every): True,
            SamplingRule(Schedule.SAMPLE, None): False,
        }
    else:
        variants = {first.rule: reduced}

    internals.keep_backward_pass_in_order(internals.default_graph())
    with internals.own_ops():
        items = list(map(_in_common_dtype, items))
    items = leave_to_host(target, items) if reduced else items
    done = []
    for rule, reduce in variants.items():
        with internals.own_ops():
            written, needs = (buffer_ops if target.compiled else queue_ops).write(target, items, rule, reduce)
        done.append(written)
        if first.when is None and not target.replicated:
            needs.sure = {(target.queues[0].replica, rule, layout) for layout in needs.layouts}
        note(needs)
    if target.compiled:
        buffer_ops.defer(Epilogue({target: set(variants)}))
    else:
        queue_ops.note_held(item.value for item in items)

    regular = first.when is None and not any(item.link or item.role is EntryType.GRADIENT for item in items)
    entries = [Entry(item.spec, item.form, item.role) for item in items] if regular else None
    taps = {item.spec: item.form for item in items if item.role in (EntryType.VALUE, EntryType.GRADIENT)}
    reaches = {queue.replica: entries for queue in target.queues}
    note(Trace(taps=taps, reaches=reaches, callbacks=first.callback_group is not None))
    return done


def _token(target: Target) -> Tensor:
    """Tells the runs of the graph being built apart, so that a gradient finds its own forward record."""
    with internals.own_ops():
        return (buffer_ops if target.compiled else queue_ops).token(target)


def prepare_gradient(target: Target, dtype: tf.DType) -> None:
    if target.compiled:
        buffer_ops.prepare_gradient(target, dtype)


def _in_common_dtype(item: PendingTap) -> PendingTap:
    if item.value is None or (value := values.in_common_dtype(item.value)) is item.value:
        return item
    return dataclasses.replace(item, value=value, dtype=item.value.dtype.name)

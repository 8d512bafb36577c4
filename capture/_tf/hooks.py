"""Each private attribute of TensorFlow that a session replaces. `test_internals.py` has a test for each."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.client import session as v1_session
from tensorflow.python.distribute.coordinator import cluster_coordinator
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_context,
    polymorphic_function,
)
from tensorflow.python.framework import auto_control_deps, op_callbacks

from capture._runtime.patches import Original, Patches
from capture._tf.frames import TraceContext
from capture._tf.internals import Graph, Tensor, in_xla, is_own, outermost


def hook_calls(
    patches: Patches, around: Callable[[Callable[..., Any], Any, list[Any], list[Any]], Any]
) -> None:
    """Sends each call of a traced function through `around(run, function, inputs, captures)`."""
    original = concrete_function.ConcreteFunction._call_flat

    def call_flat(self: Any, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        return around(original, self, tensor_inputs, captured_inputs)

    patches.set(concrete_function.ConcreteFunction, "_call_flat", call_flat)


def hook_trace_ends(patches: Patches, finish: Callable[[Any], None]) -> None:
    """Calls `finish(graph)` at the end of each function, branch or loop body, while its ops are still ordered."""

    def enter(original: Original, manager: Any) -> Any:
        manager._capture_hooked = True
        return original(manager)

    def leave(original: Original, manager: Any, kind: Any, *error: Any) -> Any:
        try:
            if kind is None and not tf.executing_eagerly():
                finish(manager._graph)
                _put_call_time_inputs_last(manager._graph)
        finally:
            original(manager, kind, *error)
        if kind is None and not tf.executing_eagerly():
            _detach_results_from_own_ops(manager)

    patches.wrap(auto_control_deps.AutomaticControlDependencies, "__enter__", enter)
    patches.wrap(auto_control_deps.AutomaticControlDependencies, "__exit__", leave)


def _detach_results_from_own_ops(manager: Any) -> None:
    """TensorFlow makes a function's results depend on all its effects, and an edge from a host to a GPU waits for it.

    Ours run all the same, as control outputs. A v1 graph that inlines the function may prune those.
    """
    graph = manager._graph
    trace_is_plain = outermost(graph) is graph and graph.building_function
    if not trace_is_plain or not tf.compat.v1.executing_eagerly_outside_functions():
        return
    for join in {op for result in manager._returned_tensors for op in result.op.control_inputs}:
        others = [op for op in join.control_inputs if not is_own(op)]
        if join.type == "NoOp" and len(others) < len(join.control_inputs):
            join._remove_all_control_inputs()
            join._add_control_inputs(others)


def _put_call_time_inputs_last(graph: Graph) -> None:
    """A call passes values such as a collective's key last, but a late capture is appended after them."""
    late = tf.nest.flatten(getattr(graph, "deferred_internal_captures", []), expand_composites=True)
    if last := set(map(id, late)):
        graph.inputs.sort(key=lambda tensor: id(tensor) in last)


def hook_trace_keys(patches: Patches, current: Callable[[], TraceContext]) -> None:
    """Keeps a nested function's traces apart by what its taps become.

    TensorFlow would otherwise reuse, for training, a trace made only to learn a shape, and under XLA one that
    calls Python.
    """
    original = function_context.make_function_context

    def make(scope_type: Any = None) -> Any:
        key, kind = original(scope_type), current()
        compiled = not tf.executing_eagerly() and in_xla()
        if kind is TraceContext.REAL and not compiled:
            return key
        return key._replace(scope_type=(scope_type, kind, compiled))

    patches.set(function_context, "make_function_context", make)


def hook_xla_contexts(patches: Patches) -> None:
    """Lets `outside_callees_xla_context` tell a context that is around a call from one around a function's body."""
    original = polymorphic_function.OptionalXlaContext.__enter__

    def enter(self: Any) -> None:
        if self.xla_context is not None and sys._getframe(1).f_code.co_name == "__call__":
            self.xla_context._capture_for_call = True
        original(self)

    patches.set(polymorphic_function.OptionalXlaContext, "__enter__", enter)


def hook_tapes(patches: Patches, started: Callable[[Any], None]) -> None:
    """Calls `started(tape)` whenever a `tf.GradientTape` starts to record."""

    def push(original: Original, tape: tf.GradientTape) -> None:
        original(tape)
        started(tape)

    patches.wrap(tf.GradientTape, "_push_tape", push)


def hook_eager_ops(patches: Patches, callback: Callable[..., None]) -> None:
    """Calls `callback(type, inputs, attributes, outputs, ...)` after each of this thread's ops."""
    callbacks = context.context().op_callbacks
    if callback not in callbacks:
        op_callbacks.add_op_callback(callback)

        def remove() -> None:
            if callbacks is context.context().op_callbacks:
                op_callbacks.remove_op_callback(callback)
            else:  # another thread closes the session
                callbacks.remove(callback)

        patches.on_restore(remove)


def hook_v1_runs(
    patches: Patches,
    around: Callable[[Any, Callable[[], Any]], Any],
    extra_targets: Callable[[Any, list[Any], list[Any]], list[Any]],
) -> None:
    """Sends each run of a v1 Session through `around(session, run)`.

    `Session.run` also runs the ops that `extra_targets(graph, fetches, feeds)` returns.
    """

    def do_run(
        original: Original,
        session: Any,
        handle: Tensor,
        targets: Any,
        fetches: Any,
        feeds: Any,
        *rest: object,
    ) -> Any:
        extra = extra_targets(session.graph, [*targets, *fetches], [feed.deref() for feed in feeds])
        return original(session, handle, [*targets, *extra], fetches, feeds, *rest)

    def call(original: Original, session: Any, *args: object) -> Any:
        return around(session, lambda: original(session, *args))

    def call_callable(original: Original, bound: Any, *args: object, **kwargs: object) -> Any:
        return around(bound._session, lambda: original(bound, *args, **kwargs))

    patches.wrap(v1_session.BaseSession, "_do_run", do_run)
    patches.wrap(v1_session.BaseSession, "_call_tf_sessionrun", call)
    patches.wrap(v1_session.BaseSession._Callable, "__call__", call_callable)


def hook_dispatch(
    patches: Patches,
    scheduled: Callable[[Callable[[], None], Any], Any],
    running: Callable[[Any, int, str], contextlib.AbstractContextManager[object]],
) -> None:
    """Follows a `ClusterCoordinator`'s work from `schedule` to the thread that runs it on a worker.

    What `scheduled(join, function)` returns there is given to `running(it, worker_index, worker_device)` here.
    """

    def put(original: Original, queue: Any, closure: Any, *args: object, **kwargs: object) -> Any:
        closure._capture_ticket = scheduled(queue.wait, getattr(closure, "_concrete_function", None))
        return original(queue, closure, *args, **kwargs)

    def execute_on(original: Original, closure: Any, worker: Any) -> Any:
        with running(getattr(closure, "_capture_ticket", None), worker.worker_index, worker.device_name):
            return original(closure, worker)

    patches.wrap(cluster_coordinator._CoordinatedClosureQueue, "put", put)
    patches.wrap(cluster_coordinator.Closure, "execute_on", execute_on)

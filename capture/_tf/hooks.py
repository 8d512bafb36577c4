"""Each private attribute of TensorFlow that a session replaces. `test_internals.py` has a test for each."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python import pywrap_tfe
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.client import session as v1_session
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.distribute.coordinator import cluster_coordinator
from tensorflow.python.eager import backprop, cancellation, context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_context,
    function_type_utils,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import auto_control_deps, op_callbacks
from tensorflow.python.ops import gen_math_ops, gen_resource_variable_ops
from tensorflow.python.saved_model import save_context

from capture._hooks.attributes import Hooks, Original
from capture._runtime import active
from capture._tf.frames import TraceContext
from capture._tf.internals import (
    Graph,
    Tensor,
    in_xla,
    is_function,
    is_own,
    outermost,
    require,
    runs_in_order,
    without_op_callbacks,
)

#: These serve sessions and comparisons of traces together, which may end in any order.
_key_parts: list[Callable[[], Hashable]] = []
_on_trace: list[Callable[[Any, Any, Any], None]] = []


def hook_calls(
    hooks: Hooks, around: Callable[[Original, Any, list[Any], list[Any]], Any], *, outermost: bool = False
) -> None:
    """Sends each call of a traced function through `around(run, function, inputs, captures)`."""

    def hooked(original: Original) -> Original:
        def call_flat(self: Any, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
            return around(original, self, tensor_inputs, captured_inputs)

        return call_flat

    hooks.replace(concrete_function.ConcreteFunction, "_call_flat", hooked, outermost=outermost)


def hook_checkpoints(hooks: Hooks, save: Original, restore: Original) -> None:
    """Goes around each writing and reading of a checkpoint: by `tf.train.Checkpoint`, a SavedModel or a v1 `Saver`."""
    for saver in (checkpoint.TrackableSaver, tf.compat.v1.train.Saver):
        hooks.wrap(saver, "save", save)
        hooks.wrap(saver, "restore", restore)


def hook_trace_ends(hooks: Hooks, finish: Callable[[Any], None]) -> None:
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

    hooks.wrap(auto_control_deps.AutomaticControlDependencies, "__enter__", enter)
    hooks.wrap(auto_control_deps.AutomaticControlDependencies, "__exit__", leave)


def _detach_results_from_own_ops(manager: Any) -> None:
    """TensorFlow makes a function's results depend on all its effects, and an edge from a host to a GPU waits for it.

    Ours run all the same, as control outputs. A v1 graph or `wrap_function` that inlines it may prune those.
    """
    graph = manager._graph
    trace_is_plain = outermost(graph) is graph and graph.building_function
    if not trace_is_plain or not tf.compat.v1.executing_eagerly_outside_functions():
        return
    if graph.outer_graph.building_function and not runs_in_order(graph.outer_graph):
        return
    for join in {op for result in manager._returned_tensors for op in result.op.control_inputs}:
        others = [op for op in join.control_inputs if not is_own(op)]
        if join.type == "NoOp" and len(others) < len(join.control_inputs):
            join._remove_all_control_inputs()
            join._add_control_inputs(others)


def _put_call_time_inputs_last(graph: Graph) -> None:
    """A call passes values such as a collective's key last, but a late capture is appended after them."""
    late = tf.nest.flatten(
        graph.deferred_internal_captures if is_function(graph) else [], expand_composites=True
    )
    if last := set(map(id, late)):
        graph.inputs.sort(key=lambda tensor: id(tensor) in last)


def hook_trace_keys(
    hooks: Hooks, current: Callable[[], TraceContext], is_plain: Callable[[Graph], bool]
) -> None:
    """Keeps a nested function's traces apart by what its taps become.

    TensorFlow would otherwise reuse, for training, a trace made only to learn a shape, and under XLA one that
    calls Python. A trace that `is_plain` has no ops of ours, so it serves wherever it would with no session.
    """

    def part() -> Hashable:
        kind, compiled = current(), not tf.executing_eagerly() and in_xla()
        return None if kind is TraceContext.REAL and not compiled else _Place(kind, compiled)

    def without_place(key: Any) -> Any:
        scope, *parts = key.scope_type
        parts = [one for one in parts if not isinstance(one, _Place)]
        return key._replace(scope_type=(scope, *parts) if parts else scope)

    def lookup(original: Original, cache: Any, function_type: Any, key: Any = None) -> Any:
        found = original(cache, function_type, key)
        if found is None and _parts(key) and not tf.executing_eagerly():
            found = original(cache, function_type, without_place(key))
            return found if found is not None and is_plain(found.graph) else None
        return found

    def share(cache: Any, function: Any, key: Any) -> None:
        plain = _Place(TraceContext.REAL, True) in _parts(key) and is_plain(function.graph)
        if plain and (without_place(key), function.function_type) not in cache._primary:
            cache.delete(function.function_type, key)
            cache.add(function, without_place(key))

    _add_to_trace_keys(hooks, part)
    _after_each_trace(hooks, share)
    hooks.wrap(function_cache.FunctionCache, "lookup", lookup)


def trace_apart(hooks: Hooks, when: Callable[[], bool]) -> None:
    """Has every function traced afresh until `hooks` is restored. Then only the earlier traces remain."""
    token = object()
    _add_to_trace_keys(hooks, lambda: token if when() else None)
    made: list[tuple[Any, Any]] = []

    def forget() -> None:
        for cache, key in made:
            table = cache._dispatch_dict.pop(key, None)
            for function_type in list(table.targets) if table else ():
                del cache._primary[key, function_type]

    hooks.on_restore(forget)
    _after_each_trace(
        hooks, lambda cache, _, key: made.append((cache, key)) if token in _parts(key) else None
    )


class _Place(NamedTuple):
    kind: TraceContext
    compiled: bool


def _parts(key: Any) -> tuple[Hashable, ...]:
    """What `_add_to_trace_keys` has put into the key of a trace."""
    return key.scope_type[1:] if key is not None and isinstance(key.scope_type, tuple) else ()


def _after_each_trace(hooks: Hooks, added: Callable[[Any, Any, Any], None]) -> None:
    """Calls `added(cache, concrete function, key)`."""

    def add(original: Original, cache: Any, function: object, context: Any = None) -> None:
        original(cache, function, context)
        for each in _on_trace:
            each(cache, function, context)

    _on_trace.append(added)
    hooks.on_restore(lambda: _on_trace.remove(added))
    hooks.share("trace caches", lambda shared: shared.wrap(function_cache.FunctionCache, "add", add))


def _add_to_trace_keys(hooks: Hooks, part: Callable[[], Hashable]) -> None:
    def make(original: Original, scope_type: object = None) -> Any:
        key, parts = original(scope_type), []
        for each in _key_parts:
            if (own := each()) is not None:
                parts.append(own)
        return key._replace(scope_type=(scope_type, *parts)) if parts else key

    _key_parts.append(part)
    hooks.on_restore(lambda: _key_parts.remove(part))
    hooks.share("trace keys", lambda shared: shared.wrap(function_context, "make_function_context", make))


def hook_new_traces(hooks: Hooks, traced: Callable[[Any], None]) -> None:
    """Calls `traced(concrete function)` for each trace that a `tf.function` keeps."""
    _after_each_trace(hooks, lambda _, function, key: traced(function))


def hook_trace_starts(hooks: Hooks, starting: Callable[[Graph], None]) -> None:
    """Calls `starting(graph)` before a `tf.function` is traced into it, unless that is one that `tf.data` has made."""

    def create(
        original: Original, function_type: object, type_context: object, graph: Graph, options: Any
    ) -> Any:
        if "_tf_data_function" not in (options.attributes or ()):
            starting(graph)
        return original(function_type, type_context, graph, options)

    hooks.wrap(tracing_compilation, "_create_concrete_function", create)


def hook_scheduled_functions(hooks: Hooks, choose: Callable[[Any], Any]) -> None:
    """Has a `ClusterCoordinator` run `choose(concrete function)`, which is called in the thread that schedules."""
    hooks.wrap(
        cancellation.CancellationManager,
        "get_cancelable_function",
        lambda original, manager, function: original(manager, choose(function)),
    )


def hook_replica_threads(hooks: Hooks) -> None:
    """Tells `active.threads` for which thread each of a `MirroredStrategy`'s works."""

    def make(original: Original, thread: threading.Thread, /, *args: object, **kwargs: object) -> None:
        original(thread, *args, **kwargs)
        active.adopt(thread)

    hooks.share(
        "replica threads", lambda shared: shared.wrap(mirrored_run._MirroredReplicaThread, "__init__", make)
    )


def replace_in_exports(function: Any, replacement: Callable[[], Any]) -> None:
    """For good, makes a call of this one concrete function that a SavedModel traces go to `replacement()`."""

    def call_flat(tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        called = replacement() if save_context.in_save_context() else function
        captures = captured_inputs if called is function else called.captured_inputs
        return type(called)._call_flat(called, tensor_inputs, captures)

    function._call_flat = call_flat


def hook_xla_contexts(hooks: Hooks) -> None:
    """Lets `outside_callees_xla_context` tell a context that is around a call from one around a function's body."""

    def hooked(original: Original) -> Original:
        def enter(self: Any) -> None:
            if self.xla_context is not None and sys._getframe(1).f_code.co_name == "__call__":
                self.xla_context._capture_for_call = True
            original(self)

        return enter

    hooks.replace(polymorphic_function.OptionalXlaContext, "__enter__", hooked)


def hook_tapes(hooks: Hooks, started: Callable[[Any], None]) -> None:
    """Calls `started(tape)` whenever a `tf.GradientTape` starts to record."""

    def push(original: Original, tape: tf.GradientTape) -> None:
        original(tape)
        started(tape)

    hooks.wrap(tf.GradientTape, "_push_tape", push)


def hook_eager_ops(hooks: Hooks, callback: Callable[..., None]) -> None:
    """Calls `callback(type, inputs, attributes, outputs, ...)` after each of this thread's ops."""
    callbacks = context.context().op_callbacks
    if callback not in callbacks:
        op_callbacks.add_op_callback(callback)

        def remove() -> None:
            if callbacks is context.context().op_callbacks:
                op_callbacks.remove_op_callback(callback)
            else:  # another thread closes the session
                callbacks.remove(callback)

        hooks.on_restore(remove)


def hook_v1_runs(
    hooks: Hooks,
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

    hooks.wrap(v1_session.BaseSession, "_do_run", do_run)
    hooks.wrap(v1_session.BaseSession, "_call_tf_sessionrun", call)
    hooks.wrap(v1_session.BaseSession._Callable, "__call__", call_callable)


def hook_dispatch(
    hooks: Hooks,
    scheduled: Callable[[Callable[[], None], Any], Any],
    running: Callable[[Any, int, str], contextlib.AbstractContextManager[object]],
) -> None:
    """Follows a `ClusterCoordinator`'s work from `schedule` to the thread that runs it on a worker.

    What `scheduled(join, function)` returns there is given to `running(it, worker_index, worker_device)` here.
    """

    def put(original: Original, queue: Any, closure: Any, *args: object, **kwargs: object) -> Any:
        require("coordinators")
        function = vars(closure).get("_concrete_function")  # a closure of a plain function has none
        closure._capture_ticket = scheduled(queue.wait, function)
        return original(queue, closure, *args, **kwargs)

    def execute_on(original: Original, closure: Any, worker: Any) -> Any:
        with running(getattr(closure, "_capture_ticket", None), worker.worker_index, worker.device_name):
            return original(closure, worker)

    hooks.wrap(cluster_coordinator._CoordinatedClosureQueue, "put", put)
    hooks.wrap(cluster_coordinator.Closure, "execute_on", execute_on)


def hook_variable_writes(hooks: Hooks, around: Original) -> None:
    """Sends the ops by which `assign`, its kin and a checkpoint write a variable through `around(op, handle, ...)`."""
    for name in ("assign", "assign_add", "assign_sub"):
        hooks.wrap(gen_resource_variable_ops, f"{name}_variable_op", around)
    for name in ("update", "add", "sub"):
        hooks.wrap(gen_resource_variable_ops, f"resource_scatter_{name}", around)


def pretend_replicas(hooks: Hooks, count: int) -> None:
    """Makes code with no strategy scale its loss as one of that many replicas would."""
    hooks.set(type(tf.distribute.get_strategy().extended), "_num_replicas_in_sync", count)


def use_xla_gradients(hooks: Hooks) -> None:
    """Makes three eager kernels give what XLA's give.

    Where the incoming gradient is 0, TensorFlow's give 0 whatever else they get. XLA's give NaN for 0 / 0 and 0 * Inf.
    """
    formulas = {
        ("sqrt_grad", "SqrtGrad"): lambda y, dy: 0.5 * dy / y,
        ("rsqrt_grad", "RsqrtGrad"): lambda y, dy: -0.5 * dy * (y * y * y),
        ("reciprocal_grad", "ReciprocalGrad"): lambda y, dy: -dy * (y * y),
    }

    def run(
        op: str, formula: Original, original: Original, y: Tensor, dy: Tensor, name: str | None = None
    ) -> Tensor:
        if not tf.executing_eagerly() or y.dtype.is_complex:
            return original(y, dy, name)
        with without_op_callbacks():
            result = formula(y, dy)
        op_callbacks.invoke_op_callbacks(op, (y, dy), ("T", y.dtype), (result,))
        return result

    for (name, op), formula in formulas.items():
        hooks.wrap(gen_math_ops, name, functools.partial(run, op, formula))


def hook_function_calls(hooks: Hooks, around: Original) -> None:
    """Sends each call of a `tf.function` through `around(call, function, ...)`."""
    hooks.wrap(polymorphic_function.Function, "__call__", around)


def run_eagerly(hooks: Hooks) -> None:
    """As `tf.config.run_functions_eagerly`, but only for this thread and its replicas.

    A function still gets tensors for its arrays, as its trace would.
    """
    thread = threading.current_thread()

    def is_eager(function: Any) -> bool:
        # `vectorized_map` and `cond` make functions that work only as graphs.
        needs_graph = str(getattr(function.python_function, "__module__", "")).startswith(
            "tensorflow.python.ops."
        )
        return tf.executing_eagerly() and thread in active.threads() and not needs_graph

    def convert(value: object) -> object:
        return tf.convert_to_tensor(value) if isinstance(value, np.ndarray | np.generic) else value

    def call(original: Original, function: Any, /, *args: object, **kwargs: object) -> Any:
        if is_eager(function):
            if function.input_signature is not None:
                bound = function_type_utils.canonicalize_function_inputs(
                    args, kwargs, function._function_type, function._default_values
                )
                args, kwargs = bound.args, bound.kwargs
            args, kwargs = (
                tuple(map(converted, args)),
                {name: converted(value) for name, value in kwargs.items()},
            )
        return original(function, *args, **kwargs)

    def converted(value: object) -> object:
        """A container with no array stays the same object."""
        has_array = any(isinstance(leaf, np.ndarray | np.generic) for leaf in tf.nest.flatten(value))
        return tf.nest.map_structure(convert, value) if has_array else value

    hook_replica_threads(hooks)
    hooks.replace(
        polymorphic_function.Function,
        "_run_functions_eagerly",
        lambda setting: property(lambda function: is_eager(function) or setting.fget(function)),
    )
    hook_function_calls(hooks, call)


def hook_custom_gradients(hooks: Hooks, wrap: Callable[[Original], Original]) -> None:
    """Has tapes call `wrap(backward)` for the gradient of a `tf.custom_gradient` or of a concrete function."""

    def add(original: Original, *args: Any, **kwargs: object) -> None:
        original(*args[:3], *map(wrap, args[3:4]), *args[4:], **kwargs)  # only captures name their function

    hooks.wrap(record, "record_operation", add)


def hook_tape_ops(
    hooks: Hooks,
    taped: Callable[[object, Sequence[Tensor]], None],
    differentiate: Callable[[object, Sequence[Tensor], Callable[[], Any]], Any],
) -> None:
    """Calls `taped(attributes, outputs)` for each op of a graph that a tape records.

    Its gradient then goes through `differentiate(the same attributes, the outputs' gradients, compute)`.
    """

    def record(
        original: Original, op: str, inputs: object, attributes: object, outputs: Sequence[Tensor]
    ) -> None:
        original(op, inputs, attributes, outputs)
        taped(attributes, outputs)

    def gradient(*arguments: Any) -> Any:
        return differentiate(arguments[1], arguments[5], lambda: backprop._gradient_function(*arguments))

    hooks.wrap(execute, "record_gradient", record)
    hooks.on_restore(lambda: pywrap_tfe.TFE_Py_RegisterGradientFunction(backprop._gradient_function))
    pywrap_tfe.TFE_Py_RegisterGradientFunction(gradient)

"""What `capture` reads of TensorFlow's private parts. `hooks.py` has what it replaces.

Each is read plainly, so a new release that renames one raises. A name that is only looked for or set, such as a
function's on the call stack, would fail in silence. Those are listed here by feature, and `require` checks them.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import inspect
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.core.function import trace_type
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.distribute import cross_device_ops, distribute_utils, mirrored_run, tpu_util
from tensorflow.python.distribute import values as distribute_values
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import auto_control_deps_utils, func_graph, op_def_registry, ops
from tensorflow.python.ops import (
    cond_v2,
    control_flow_ops,
    control_flow_util,
    control_flow_util_v2,
    control_flow_v2_func_graphs,
    gen_resource_variable_ops,
    gradients_util,
    handle_data_util,
    resource_variable_ops,
    script_ops,
    while_v2,
)
from tensorflow.python.saved_model import function_deserialization, load, nested_structure_coder, save_context

from capture._core.record import Array
from capture._hooks import upstream

Tensor: TypeAlias = tf.Tensor
Graph: TypeAlias = tf.Graph
Operation: TypeAlias = tf.Operation
Function: TypeAlias = tf.types.experimental.PolymorphicFunction
ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
#: What can be tapped.
Value: TypeAlias = tf.Tensor | tf.Variable | tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices

assign = gen_resource_variable_ops.assign_variable_op
assign_add = gen_resource_variable_ops.assign_add_variable_op
read = gen_resource_variable_ops.read_variable_op
variadic_reduce = gen_xla_ops.xla_variadic_reduce_v2
dynamic_update_slice = gen_xla_ops.xla_dynamic_update_slice
stop_recording = record.stop_recording
is_taping = record.could_possibly_record
is_exporting = save_context.in_save_context
resources_of = auto_control_deps_utils.get_read_write_resource_inputs
RESOURCE_READS = auto_control_deps_utils.RESOURCE_READ_OPS
#: How the types of the ops that write a variable begin.
RESOURCE_WRITES = (
    "Assign",
    "ResourceApply",
    "ResourceSparseApply",
    "ResourceScatter",
    "ResourceStridedSliceAssign",
)
IDENTITIES = ("Identity", "IdentityN")
structure_coder = nested_structure_coder
default_graph = tf.compat.v1.get_default_graph

#: The name scope of our ops. A user's layer or scope may well be called "capture".
OWN_SCOPE = "capture.ops"
#: In a graph's `notes`, the `capture.patch`es that it is traced with.
PATCHES = "patches"

_FUNCTIONS = "eager.polymorphic_function"
#: By feature, places below `tensorflow.python` and the names that each must have.
_NAMES = {
    "sessions": {
        "data.ops.structured_function:StructuredFunctionWrapper.__init__": "wrapper_helper self args _func",
        "data.ops.dataset_ops:DatasetV2.reduce": "StructuredFunctionWrapper",
        "data.ops.dataset_autograph:_tf_ag_dataset_for_stmt": "scan_body",
        "ops.custom_gradient:recompute_grad": "inner_recompute_grad",
        "ops.parallel_for.control_flow_ops": "_pfor_impl",
        "ops.control_flow_ops:WhileContext": "_parallel_iterations",
        "framework.ops:Graph": "_create_op_internal experimental_acd_manager",
        f"{_FUNCTIONS}.concrete_function:_DelayedRewriteGradientFunctions": "_backprop_function _func_graph",
        f"{_FUNCTIONS}.concrete_function:_TapeGradientFunctions": "_build_functions_for_outputs _func_graph",
        f"{_FUNCTIONS}.polymorphic_function:Function.__call__": "self OptionalXlaContext",
        f"{_FUNCTIONS}.polymorphic_function:Function._initialize": "created_variables add_initializers_to",
        f"{_FUNCTIONS}.tracing_compilation:_create_concrete_function": "func_graph",
    },
    "coordinators": {"distribute.coordinator.cluster_coordinator:Closure": "_concrete_function"},
    "watch_ops": {
        "saved_model.function_deserialization": "_call_concrete_function",
        "saved_model.load": "_WrapperFunction",
    },
    "methods": {f"{_FUNCTIONS}.tf_method_target:TfMethodTarget": "target"},
    "patch": {
        "data.ops.structured_function:StructuredFunctionWrapper.__init__": "_tf_data_function",
        f"{_FUNCTIONS}.polymorphic_function:Function._initialize_uninitialized_variables": "initialize_variables",
    },
    "replay": {
        "ops.resource_variable_ops:BaseResourceVariable": "_handle",
        "distribute.values:DistributedValues": "_values",
    },
    "explain": {
        "eager.backprop:_gradient_function": "attr_tuple",
        "eager.imperative_grad": "imperative_grad",
        "ops.gen_array_ops:gather_v2": "indices",
        "ops.gen_nn_ops:sparse_softmax_cross_entropy_with_logits": "features labels",
    },
}


def require(
    feature: Literal["sessions", "coordinators", "watch_ops", "methods", "patch", "replay", "explain"],
) -> None:
    """Raises, with TensorFlow's version, if it lacks a name that the feature looks for."""
    upstream.require({f"tensorflow.python.{place}": names for place, names in _NAMES[feature].items()})


# What is being traced


DATASET_FRAME = ("tensorflow.python.data.ops.structured_function", "wrapper_helper")


def function_of(frame: FrameType) -> tuple[str, str]:
    """The names of a frame's module and function. A file's path may hold any words."""
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Those of this thread, innermost first."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _dataset_frames() -> Iterator[FrameType]:
    """Those that are tracing a function for `tf.data`."""
    return (
        one
        for one in _frames()
        if one.f_code.co_name == DATASET_FRAME[1] and function_of(one) == DATASET_FRAME
    )


def traces_dataset_loop(frame: FrameType) -> bool:
    """Whether the function is the body of `for x in dataset` or of `dataset.reduce`, inside another function.

    Unlike a stage of a pipeline, that runs in order and within its caller's step.
    """
    owner, arguments = frame.f_locals["self"], frame.f_locals["args"]
    maker = next(
        (one.f_back for one in _frames(frame) if function_of(one) == (DATASET_FRAME[0], "__init__")), None
    )
    is_body = (
        maker is not None and function_of(maker) == ("tensorflow.python.data.ops.dataset_ops", "reduce")
    ) or (
        inspect.isfunction(owner._func)
        and (owner._func.__module__, owner._func.__name__)
        == ("tensorflow.python.data.ops.dataset_autograph", "scan_body")
    )
    if not (is_body and arguments and arguments[0].graph.outer_graph.building_function):
        return False
    notes(arguments[0].graph)["dataset loop"] = True
    return True


def _name(graph: Graph) -> str:
    return graph.name if is_function(graph) else ""


def is_function(graph: Graph) -> bool:
    """Whether it is the body of a function, a branch or a loop, and not a v1 graph."""
    return isinstance(graph, func_graph.FuncGraph)


def _is_branch_or_loop(graph: Graph) -> bool:
    return isinstance(graph, control_flow_v2_func_graphs.ControlFlowFuncGraph)


def _is_dataset_loop(graph: Graph) -> bool:
    if "dataset loop" not in notes(graph) and _name(graph).startswith(("scan_", "reduce_")):
        for frame in _dataset_frames():
            traces_dataset_loop(frame)
    return "dataset loop" in notes(graph)


def dataset_function() -> object | None:
    """If a stage of a `tf.data` pipeline is being traced, something that lives as long as its dataset."""
    stages = [frame.f_locals["self"] for frame in _dataset_frames() if not traces_dataset_loop(frame)]
    # The outermost, since a dataset that is made inside `interleave` or `flat_map` is soon collected.
    return stages[-1] if stages else None


def in_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(default_graph()))


def compiled_region() -> tuple[Graph, bool]:
    """The graph that has all of the compiled code being traced, and whether it has other code too, as on a TPU."""
    for graph in enclosing(default_graph()):
        region = control_flow_util.GetContainingXLAContext(graph._get_control_flow_context())
        if region is not None and type(region) is not control_flow_ops.XLAControlFlowContext:
            nested = is_function(graph) and control_flow_util.GraphOrParentsInXlaContext(graph.outer_graph)
            if not nested and control_flow_util.GetContainingXLAContext(region.outer_context) is None:
                return graph, True
    return outermost(default_graph()), False


def compiles_replicas_together() -> bool:
    """Whether this is the thread of one of several replicas whose `strategy.run` is itself being compiled.

    TensorFlow also makes such a program of `strategy.run(f)` if `f` is compiled, unless all replicas are on GPUs.
    """
    thread = threading.current_thread()
    if not isinstance(thread, mirrored_run._MirroredReplicaThread):
        return False
    if len(thread.devices) == 1 or not is_function(thread.graph):
        return False
    own = thread.graph._get_control_flow_context()
    own = own.outer_context if hasattr(own, "_capture_for_call") else own
    around = control_flow_util.GraphOrParentsInXlaContext(thread.graph.outer_graph)
    return bool(around or control_flow_util.GetContainingXLAContext(own))


@contextlib.contextmanager
def outside_tpu_region() -> Iterator[None]:
    """For ops that the host runs before the TPU program that is being traced. All cores get their results."""
    region, graph = tpu_util.enclosing_tpu_context_and_graph()
    with graph.as_default(), tf.control_dependencies(None):  # which puts the context back afterwards
        graph._set_control_flow_context(region.outer_context)
        yield


@contextlib.contextmanager
def outside_callees_xla_context() -> Iterator[None]:
    """While it calls a `jit_compile=True` function, TensorFlow marks the caller's graph as compiled too."""
    graph = default_graph()
    current = graph._get_control_flow_context()
    if hasattr(current, "_capture_for_call"):
        graph._set_control_flow_context(current.outer_context)
    try:
        yield
    finally:
        graph._set_control_flow_context(current)


def is_outermost_compiled(graph: Graph) -> bool:
    """Whether this is the body of a `jit_compile=True` function that uncompiled code calls, so XLA sees its shapes."""
    if _is_branch_or_loop(graph) or is_backward(graph):
        return False
    if not is_function(graph) or hasattr(graph.outer_graph._get_control_flow_context(), "_capture_for_call"):
        return True
    return not control_flow_util.GraphOrParentsInXlaContext(graph.outer_graph)


def captured_by(placeholder: Tensor) -> Tensor | None:
    """The tensor of an outer graph that a placeholder stands for, if it is no argument."""
    captures = placeholder.graph.captures if is_function(placeholder.graph) else ()
    return next((outer for outer, inner in captures if inner is placeholder), None)


def differentiated_graph() -> Graph | None:
    """The graph of the function whose backward function is being traced, if there is one."""
    makers = ("_backprop_function", "_build_functions_for_outputs")
    frames = _frames() if is_backward(outermost(default_graph())) else ()
    return next((one.f_locals["self"]._func_graph for one in frames if one.f_code.co_name in makers), None)


def is_local(device: str) -> bool:
    """Whether the device is in this process."""
    spec = tf.DeviceSpec.from_string(device)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return spec.job in (None, "localhost")
    own = tf.DeviceSpec.from_string(context.context().host_address_space())
    return bool((spec.job, spec.task) == (own.job, own.task))


def is_gpu(device: str) -> bool:
    return bool(tf.DeviceSpec.from_string(device).device_type == "GPU")


def is_async() -> bool:
    """Whether this thread's calls return before the host has done its part of them."""
    return bool(context.context().is_async())


def wait_for_calls() -> None:
    context.context().executor.wait()


def may_have_freed_variables(error: tf.errors.OpError) -> bool:
    """XLA takes the memory of the variables that it updates, and doesn't give it back if it then fails to run."""
    harmless = (tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError, tf.errors.CancelledError)
    return not isinstance(error, harmless) and "tf2xla conversion failed" not in error.message


def eager_context_id() -> int:
    return int(context.context()._id)


def notes(graph: Graph | Function) -> dict[str, Any]:
    """Room for what `capture` knows of a graph, for as long as the graph lives."""
    if not hasattr(graph, "_capture_notes"):
        graph._capture_notes = {}
    return graph._capture_notes  # type: ignore[no-any-return]


def enclosing(graph: Graph) -> Iterator[Any]:
    """`graph`, then the graphs around it, as far as the function or v1 graph whose body it is part of."""
    yield graph
    while _is_branch_or_loop(graph) or _is_dataset_loop(graph):
        graph = graph.outer_graph
        yield graph


def outermost(graph: Graph) -> Any:
    """The function or v1 graph whose body `graph` is part of."""
    *_, last = enclosing(graph)
    return last


def is_loop_body(graph: Graph) -> bool:
    return isinstance(graph, control_flow_util_v2.WhileBodyFuncGraph) or _is_dataset_loop(graph)


def in_loop_condition(graph: Graph) -> bool:
    return any(isinstance(one, control_flow_util_v2.WhileCondFuncGraph) for one in enclosing(graph))


def is_gradient_body(graph: Graph) -> bool:
    """Whether it is the gradient of a branch or of a loop's body."""
    return isinstance(graph, cond_v2._CondGradFuncGraph | while_v2._WhileBodyGradFuncGraph)


def runs_in_order(graph: Graph) -> bool:
    """Whether TensorFlow runs all of this graph's stateful ops, in the order they were traced."""
    return graph.experimental_acd_manager is not None


def keeps_writes_in_order(graph: Graph) -> bool:
    return runs_in_order(graph) or "chained" in notes(graph)


def will_announce_end(graph: Graph) -> bool:
    """Whether ops can still be added, at this level, when `hook_trace_ends` reports the end of `graph`."""
    inner = graph._get_control_flow_context()
    plain = inner is None or type(inner) is control_flow_ops.XLAControlFlowContext
    return plain and hasattr(graph.experimental_acd_manager, "_capture_hooked")


def callees(graph: Graph) -> list[Graph]:
    """The graphs of the functions, branches and loops that it calls, at any depth."""
    graphs = (function._cached_graph for function in graph._functions.values())
    return [one for one in dict.fromkeys(graphs) if one is not None]


def has_name_scope(graph: Graph, name: str) -> bool:
    """Whether a scope of this name was opened as it or its callees were traced, even if no op was made there."""
    scope = re.compile(rf"(^|/){re.escape(name.lower())}(/|$)")
    return any(scope.search(used) for one in [graph, *callees(graph)] for used in one._names_in_use)


def is_backward(graph: Graph) -> bool:
    """Whether it is the function that TensorFlow makes for the gradient of a call."""
    return _name(graph).startswith(concrete_function._BACKWARD_PREFIX)


def branches(op: Operation) -> list[Any]:
    """The graphs of a `cond`'s branches or of a loop's body."""
    names = {"If": ("then_branch", "else_branch"), "While": ("body",), "Case": ("branches",)}
    graphs = []
    for name in names.get(op.type.removeprefix("Stateless"), ()):
        inputs = op.inputs if name == "body" else op.inputs[1:]
        for function in tf.nest.flatten(op.get_attr(name)):
            graphs.append(control_flow_util_v2.get_func_graph(op, [t.shape for t in inputs], function.name))
    return graphs


def loop_condition(op: Operation) -> Any:
    return control_flow_util_v2.get_func_graph(op, [t.shape for t in op.inputs], op.get_attr("cond").name)


def in_v1_control_flow(op: Operation) -> bool:
    inner = op._get_control_flow_context()
    return inner is not None and (inner.IsWhileContext() or inner.IsCondContext())


def keep_v1_loops_in_order(graph: Graph) -> None:
    """A v1 loop overlaps its iterations, which would shuffle a tap's `call` numbers."""
    loop = control_flow_util.GetContainingWhileContext(graph._get_control_flow_context())
    while loop is not None:
        loop._parallel_iterations = 1
        for op in graph.get_operations():
            if op.type in ("Enter", "RefEnter") and op.get_attr("frame_name").decode() == loop.name:
                op._set_attr("parallel_iterations", tf.compat.v1.AttrValue(i=1))
        loop = control_flow_util.GetContainingWhileContext(loop.outer_context)
    for body in filter(is_loop_body, enclosing(graph)):
        _run_next_loop_in_order(body.outer_graph)


def keep_backward_pass_in_order(graph: Graph) -> None:
    """Orders the writes of the backward function that TensorFlow builds for a tape outside a `tf.function`.

    Nothing else orders its branches, loops and calls.
    """
    graphs = list(enclosing(graph))
    for one in graphs if is_backward(graphs[-1]) else ():
        if not runs_in_order(one) and "chained" not in notes(one):
            _chain_writes(one)


def _chain_writes(graph: Graph) -> None:
    def create(op_type: str, *args: object, **kwargs: object) -> Any:
        op = type(graph)._create_op_internal(graph, op_type, *args, **kwargs)
        if op_type in ("If", "While", "Case", "StatefulPartitionedCall"):
            op._add_control_inputs(notes(graph)["chained"])
            notes(graph)["chained"] = [op]
        return op

    notes(graph)["chained"] = []
    graph._create_op_internal = create


def _run_next_loop_in_order(graph: Graph) -> None:
    def create(op_type: str, *args: object, **kwargs: object) -> Any:
        op = type(graph)._create_op_internal(graph, op_type, *args, **kwargs)
        if op_type == "While":
            del graph._create_op_internal
            op._set_attr("parallel_iterations", tf.compat.v1.AttrValue(i=1))
        return op

    graph._create_op_internal = create


# Ops


def new_handle(dtype: Any, shape: Sequence[int | None]) -> Any:
    name = context.anonymous_name() if tf.executing_eagerly() else default_graph().unique_name("resource")
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)


def new_anonymous_handle(dtype: tf.DType) -> Tensor:
    """In a graph, that of a scalar variable which each run makes anew, and which is freed with the handle."""
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=[], shared_name=context.anonymous_name())


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """An eager tensor's shape, several times sooner than its `shape` gives it."""
    return tensor._shape_tuple()  # type: ignore[no-any-return]


def as_array(tensor: Tensor) -> Array:
    """An eager tensor's elements. Unlike `numpy()`, it copies none that are on the host already."""
    array = tensor._numpy()
    return array if isinstance(array, np.ndarray) else np.asarray(array, tensor.dtype.as_numpy_dtype)


@contextlib.contextmanager
def own_ops() -> Iterator[None]:
    """Ops that are no part of the user's model, which no tape, debugger or listing is to see."""
    with stop_recording(), without_op_callbacks(), tf.name_scope(OWN_SCOPE):
        yield


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    """Hides ops from `enable_check_numerics` and Debugger V2, which would take our padding for the user's NaN."""
    callbacks = context.context().op_callbacks  # this thread's
    hidden = callbacks[:]
    callbacks.clear()
    try:
        yield
    finally:
        callbacks[:0] = hidden


def with_padding(vector: Tensor) -> Tensor:
    """Under XLA, a vector whose length depends on the data as one of the most that it can be."""
    padded = gen_xla_ops.xla_remove_dynamic_dimension_size(vector, 0)
    padded.set_shape([None])
    return padded


def lowered_cond(condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    """A `cond` whose branches may span devices, whatever control flow the user has chosen."""
    return _set_lowering(cond_v2.cond_v2(condition, then, otherwise), lower=True)


def run_if(
    condition: Tensor, then: Callable[[], object], otherwise: Callable[[], object], *, lower: bool
) -> Tensor:
    """A `cond` for its effects. Returns a tensor that awaits it.

    Unless it is lowered to switches it is one op on one device, to which all that it uses is copied every time.
    """
    return _set_lowering(cond_v2.cond_v2(condition, _finished(then), _finished(otherwise)), lower=lower)


def unlowered_cond(condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    """A `cond` that stays one op on one device."""
    return _set_lowering(cond_v2.cond_v2(condition, then, otherwise), lower=False)


def trace_branch(function: Callable[[], Tensor]) -> Any:
    """A graph of our ops that captures what it uses, as a branch's does. All its stateful ops run."""
    graph = control_flow_util_v2.CondBranchFuncGraph(
        control_flow_util_v2.unique_fn_name(OWN_SCOPE, "_branch")
    )
    with graph.as_default(), own_ops():
        graph.outputs = [function()]
    graph.control_outputs = [op for op in graph.get_operations() if op._is_stateful]
    return graph


def call_branch(graph: Any, inputs: Sequence[Tensor], *, stateful: bool, inline: bool) -> Tensor:
    """Calls such a graph, with `inputs` for its captures. Unless it is `stateful`, only its result orders it."""
    function = atomic_function.from_func_graph(graph.name, graph, {} if inline else {"_noinline": True})
    default_graph()._add_function_recursive(function)
    (result,) = (tf.raw_ops.StatefulPartitionedCall if stateful else tf.raw_ops.PartitionedCall)(
        args=inputs,
        Tout=graph.output_types,
        f=tf.compat.v1.NameAttrList(name=graph.name),
        config_proto=context.context().function_call_options.config_proto_serialized,
    )
    result.set_shape(graph.outputs[0].shape)
    return result


def _set_lowering(result: Tensor, *, lower: bool) -> Tensor:
    # Auto-clustering would fix a gate's shape.
    return _with_attributes(result, _lower_using_switch_merge=lower, _XlaCompile=False)


def lasting_identity(tensor: Tensor) -> Tensor:
    """One that Grappler leaves in place."""
    result = tf.identity(tensor)
    result.op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return result


def always_run(op: tf.Operation) -> None:
    """Keeps an op that has no effect and no user in its function."""
    op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    op.graph.control_outputs.append(op)


def never_compile(op: tf.Operation) -> None:
    """Keeps it out of the clusters that TensorFlow compiles unasked."""
    op._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=False))


def _with_attributes(result: Tensor, **attributes: bool) -> Tensor:
    """Sets them on the control flow op that made `result`."""
    op = result.op
    while op.type == "Identity":
        op = op.inputs[0].op
    for name, value in attributes.items():
        op._set_attr(name, tf.compat.v1.AttrValue(b=value))
    return result


def switch_case(index: Tensor, branches: Sequence[Callable[[], Tensor]]) -> Tensor:
    """If XLA knows `index` as it compiles, it keeps only that branch. A `cond` would keep both."""
    result = cond_v2.indexed_case(index, branches, lower_using_switch_merge=False)
    # To learn whether a tensor that a branch uses is constant, XLA would interpret the whole model, for many minutes.
    return _with_attributes(result, _xla_propagate_compile_time_consts=False)


def compile_unless_empty(gate: Tensor, then: Callable[[], object]) -> Tensor:
    """Under XLA, effects that are left out of the program that is compiled for an empty `gate`."""
    return switch_case(tf.size(gate, tf.int32), [_finished(lambda: None), _finished(then)])


def _finished(effects: Callable[[], object]) -> Callable[[], Any]:
    def branch() -> Any:
        effects()
        graph = default_graph()
        stateful = [op for op in graph.get_operations() if op._is_stateful]
        if not runs_in_order(graph):  # then nothing else keeps them from being pruned
            graph.control_outputs.extend(stateful)
        with tf.control_dependencies(stateful):
            return tf.identity(False)

    return branch


def reachable(handle: Tensor) -> Any:
    """One of our handles, as the graph being built may use it.

    The gradient of a loop or branch may only use what its forward graph was given.
    """
    graphs = list(enclosing(default_graph()))
    gradients = list(filter(is_gradient_body, graphs))
    if gradients:
        _take_handles_directly(gradients[-1].outer_graph)
        return next((t for t in gradients[0]._forward_graph.inputs if _origin(t) is handle), handle)
    for graph in graphs:
        if graph.building_function:
            graph.capture(handle)._capture_origin = handle
    return handle


def _origin(tensor: Tensor) -> Any:
    """The handle of ours that a graph's tensor stands for, if any."""
    while (
        tf.is_symbolic_tensor(tensor)
        and tensor.dtype == tf.resource
        and tensor.op.type in ("While", "Identity")
    ):
        tensor = tensor.op.inputs[tensor.value_index]
    return getattr(tensor, "_capture_origin", None)


def _take_handles_directly(graph: Graph) -> None:
    """A gradient gets a handle as an output of the forward pass, and nothing knows that to be the same variable.

    TensorFlow would let its writes race with the others, and XLA would free the variable's memory twice.
    """

    def capture(tensor: Tensor, *args: object, **kwargs: object) -> Any:
        origin = _origin(tensor)
        return type(graph).capture(graph, tensor if origin is None else origin, *args, **kwargs)

    if graph.building_function:
        graph.capture = capture


def tpu_handle(handles: Sequence[Any]) -> Any:
    """One handle that stands, on each TPU core, for that core's."""
    key = f"capture_{id(handles[0])}"
    return tpu_util.enclosing_tpu_context().get_replicated_var_handle("capture", key, list(handles))


def copy_function(function: Function, python_function: Callable[..., Any]) -> Any:
    """A `tf.function` of `python_function`, with the settings of `function` and none of its traces."""
    return tf.function(
        python_function,
        input_signature=function.input_signature,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
        reduce_retracing=function._reduce_retracing,
    )


def traces_of(function: Function) -> list[Any]:
    """The concrete functions that a `tf.function` has so far."""
    return list(function._function_cache.values())


def is_trace_of(concrete: ConcreteFunction, function: Function) -> bool:
    return any(concrete is other for other in traces_of(function))


def add_trace(function: Function, concrete: ConcreteFunction) -> Callable[[], object]:
    """Makes it one of the function's traces, which no call looks up. Returns what takes it out again."""
    traces, key = function._function_cache._primary, (object(), concrete.function_type)
    traces[key] = concrete
    return lambda: traces.pop(key, None)


def replace_trace(function: Function, old: ConcreteFunction, new: ConcreteFunction) -> None:
    traces = function._function_cache._primary
    traces.update({key: new for key, one in traces.items() if one is old})


_CREATES_TRACE = inspect.unwrap(tracing_compilation._create_concrete_function).__code__


def keep_functions() -> None:
    """Has each trace that `get_concrete_function` is making hold its `tf.function`, which the user may not keep."""
    graph = None
    for frame in _frames():
        if frame.f_code is _CREATES_TRACE:
            graph = frame.f_locals["func_graph"]
        elif frame.f_code is polymorphic_function.Function._get_concrete_function_garbage_collected.__code__:
            notes(graph)["function"] = frame.f_locals["self"]


def will_be_discarded(graph: Graph) -> bool:
    """Whether this is a `tf.function`'s first trace and has made variables, as an optimizer's first step does.

    TensorFlow then traces the function again. It runs the first trace only if an initial value needs its arguments.
    """
    first = polymorphic_function.Function._initialize.__code__
    frames = (one for one in _frames() if one.f_code is _CREATES_TRACE or one.f_code is first)
    tracing, caller = next(frames, None), next(frames, None)
    if tracing is None or caller is None or caller.f_code is not first:
        return False
    if tracing.f_locals.get("func_graph") is not graph or not caller.f_locals["created_variables"]:
        return False
    initial = [value for _, value in caller.f_locals["add_initializers_to"] or ()]
    waiting, seen = [value.op for value in initial if tf.is_symbolic_tensor(value)], set()
    while waiting:
        if (op := waiting.pop()) not in seen:
            if op.type == "Placeholder" or op._is_stateful:  # which may be ordered after any other
                return False
            seen.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return True


def function_behind(concrete: ConcreteFunction) -> Function | None:
    """The `tf.function` that traced it. A concrete function doesn't know that, so the last resort is a slow search."""

    def in_memory() -> Iterator[Function]:
        yield from (one for one in gc.get_objects() if issubclass(type(one), polymorphic_function.Function))

    likely = filter(None, (notes(concrete.graph).get("function"), calling_function()))
    return next((one for one in itertools.chain(likely, in_memory()) if is_trace_of(concrete, one)), None)


class Purpose(enum.Enum):
    """Why a function is being traced."""

    USER = enum.auto()  # TensorFlow keeps this trace, and runs it after the session too
    TAPS = enum.auto()  # only sessions run it
    COMPARISON = enum.auto()  # it has no watch, and no session runs it


def purposes() -> frozenset[Purpose]:
    """Those of the function that is being traced and of its callers, in a replica's thread too."""
    found, graph = set(), default_graph()
    while is_function(graph):
        if graph is outermost(graph):
            found.add(notes(graph).get("purpose", Purpose.USER))
        graph = graph.outer_graph
    return frozenset(found)


def is_traced_for(purpose: Purpose) -> bool:
    return not tf.executing_eagerly() and purpose in purposes()


def trace_again(
    concrete: ConcreteFunction,
    function: Function,
    python_function: Callable[..., Any],
    purpose: Purpose,
    patches: tuple[object, ...] | None = None,
) -> Any:
    """A concrete function of `python_function` that takes the inputs of `concrete`, which `function` traced.

    By default it has the same `capture.patch`es as that.
    """
    options = function._clone(python_function)._generate_scoped_tracing_options(_refuse_variable, None)
    graph, status = func_graph.FuncGraph(options.name), ag_ctx.Status
    notes(graph)["purpose"] = purpose
    notes(graph)[PATCHES] = notes(concrete.graph).get(PATCHES, ()) if patches is None else patches
    registered = set(ops._gradient_registry.list())
    with ag_ctx.ControlStatusCtx(status.ENABLED if options.autograph else status.DISABLED):
        new = tracing_compilation._create_concrete_function(
            concrete.function_type, trace_type.InternalTracingContext(), graph, options
        )
    new._garbage_collector.release()  # or its graph would be taken apart while a caller's still needs it
    for op in _custom_gradient_ops(graph):
        if op.get_attr("_gradient_op_type").decode() not in registered:
            free_gradient_with_graph(op)
    return new


def _custom_gradient_ops(graph: Graph) -> Iterator[Operation]:
    for op in (op for one in [graph, *callees(graph)] for op in one.get_operations()):
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            yield op


def free_gradient_with_graph(op: Operation) -> None:
    """TensorFlow registers each traced `custom_gradient` for good, and through it holds its whole graph."""
    registry, name = ops._gradient_registry._registry, op.get_attr("_gradient_op_type").decode()
    if name not in notes(op.graph):
        notes(op.graph)[name] = gradient = registry[name]["type"]
        registry[name]["type"] = weakref.proxy(gradient)
        weakref.finalize(gradient, registry.pop, name)


def may_use_custom_gradient(concrete: ConcreteFunction) -> bool:
    """Whether it has a `tf.custom_gradient`, and an eager tape is recording or has recorded one of its calls."""
    taped = is_taping() or concrete._first_order_tape_functions or concrete._higher_order_tape_functions
    return bool(taped) and any(True for _ in _custom_gradient_ops(concrete.graph))


def tape_functions(concrete: ConcreteFunction) -> tuple[Any, ConcreteFunction]:
    """What an eager tape runs for it: the `FunctionDef` that also returns what the gradient needs, and the gradient."""
    call = concrete._select_forward_and_backward_functions(
        [], gradients_util.POSSIBLE_GRADIENT_TYPES_FIRST_ORDER, True
    )
    return call.forward()[0].cached_definition, call._functions._backward


def fixed_captures(concrete: ConcreteFunction) -> list[Tensor]:
    """Its `captured_inputs`, less those that each call takes anew. Merely reading those uses up a collective's key."""
    return [one for one in concrete._captured_inputs if not callable(one)]


def call_time_inputs(concrete: ConcreteFunction) -> int:
    """How many of its last inputs each call takes anew."""
    return len(tf.nest.flatten(concrete.graph.deferred_internal_captures, expand_composites=True))


def result_structure(concrete: ConcreteFunction) -> str:
    """Its results' containers, keys and types."""
    return repr(concrete.function_type.output)


def python_function(token: str) -> object:
    """What the op of `tf.py_function` or `tf.numpy_function` calls."""
    function = script_ops._py_funcs._funcs[token]
    return inspect.unwrap(function._func if isinstance(function, script_ops.EagerFunc) else function)


def signature_of(graph: Graph, op_type: str) -> Any:
    """The `OpDef` of an op, whose type may be the name of a function."""
    return op_def_registry.get(op_type) or definition(graph, op_type).signature


def _refuse_variable(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        "A function makes a variable when it is traced again to add taps, so its model has changed since it was first "
        "called. Call `compile` again, or make the tf.function again."
    )


def definition(graph: Graph, name: str) -> Any:
    """The `FunctionDef` of a function that `graph` calls, at any depth."""
    function = graph._get_function(name)
    return context.get_function_def(name) if function is None else function.cached_definition


def _definitions(function: ConcreteFunction) -> list[Any]:
    """Its `FunctionDef`, and those of the functions that it calls at any depth."""
    return [function.function_def, *(one.cached_definition for one in function.graph._functions.values())]


def op_types(function: ConcreteFunction) -> set[str]:
    """Those of the user's ops in a function and in all that it calls."""
    return {node.op for each in _definitions(function) for node in each.node_def if not is_own(node)}


def has_compiled_code(function: ConcreteFunction) -> bool:
    return any(map(must_compile, _definitions(function)))


def must_compile(definition: Any) -> bool:
    """Whether a `FunctionDef` is that of a function with `jit_compile=True`."""
    return "_XlaMustCompile" in definition.attr and bool(definition.attr["_XlaMustCompile"].b)


def call_unseen(function: ConcreteFunction, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Calls it on its arguments and captures, past every hook and tape."""
    return function._inference_function.call_flat(*tensors)  # type: ignore[no-any-return]


def before_identities(tensor: Tensor) -> Tensor:
    while tensor.op.type in IDENTITIES:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def device_of(tensor: Tensor) -> str:
    """The device that the trace names for it, or that of the variable that it was read from. Else empty."""
    while tf.is_symbolic_tensor(tensor):
        op = tensor.op
        if op.type == "ReadVariableOp" or (op.type in IDENTITIES and not op.device):
            tensor = op.inputs[tensor.value_index]
        elif op.type == "Placeholder" and (outer := captured_by(tensor)) is not None:
            tensor = outer
        else:
            break
    return str(tensor.device)


def is_own(op: Operation) -> bool:
    """Whether the op or node was made under `own_ops`."""
    return any(part.rstrip("_0123456789") == OWN_SCOPE for part in op.name.split("/")[:-1])


# Variables, and eager steps

GRADIENT_FRAME = ("tensorflow.python.eager.backprop", "_gradient_function")
BACKWARD_FRAME = ("tensorflow.python.eager.imperative_grad", "imperative_grad")


def eager_origins(graph: Graph) -> dict[int, Tensor]:
    """For the `id` of each placeholder that stands for an eager tensor, that tensor."""
    outer = eager_origins(graph.outer_graph) if graph.outer_graph.building_function else {}
    pairs = ((inner, outer.get(id(given), given)) for given, inner in graph.captures)
    return {id(inner): given for inner, given in pairs if not tf.is_symbolic_tensor(given)}


def variable_spec(handle: Tensor) -> tf.TensorSpec | None:
    """Of what a `tf.Variable`'s handle holds. `None` for any other resource."""
    data = (
        handle_data_util.get_resource_handle_data(handle)
        if tf.is_symbolic_tensor(handle)
        else handle._handle_data
    )
    found = data and data.shape_and_type
    return tf.TensorSpec(found[0].shape, found[0].dtype) if found else None


def variables_by_handle(objects: Iterable[object]) -> dict[int, tf.Variable]:
    """The variables among the objects, by the `id` of each handle. A replica's copy gives its distributed variable."""
    found = {}
    for variable in (one for one in objects if issubclass(type(one), tf.Variable)):
        for copy in vars(variable).get("_values") or [variable]:
            if "_handle" in vars(copy) and not isinstance(copy, resource_variable_ops._UnreadVariable):
                found[id(copy._handle)] = distribute_utils.value_container(copy)
    return found


def ordering_tokens(strategy: tf.distribute.Strategy) -> list[tf.Variable]:
    """The variables by which a strategy keeps its collectives in order. They are no part of a model's state."""
    parts = (
        one
        for one in vars(strategy.extended).values()
        if isinstance(one, cross_device_ops.CollectiveAllReduce)
    )
    return [launcher._ordering_token for part in parts for launcher in part._launchers]


def creation_order(variable: tf.Variable) -> int:
    return int(variable.handle._id)


def replica_specs(spec: object) -> list[tf.TypeSpec] | None:
    return list(spec._value_specs) if isinstance(spec, distribute_values.PerReplicaSpec) else None


def calling_function() -> Function | None:
    """The `tf.function` whose call this thread is in."""
    frames = (frame for frame in _frames() if frame.f_code.co_name == "__call__")
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((one for one in owners if isinstance(one, tf.types.experimental.PolymorphicFunction)), None)


def as_users(function: Callable[..., Any]) -> Callable[..., Any]:
    """AutoGraph stops at our hooks, and would have gone on into this."""
    convert = tf.__internal__.autograph.tf_convert
    return convert(function, ag_ctx.control_status_ctx(), convert_by_default=False)  # type: ignore[no-any-return]


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.__internal__.autograph.tf_convert(function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))  # type: ignore[no-any-return]


def failed_op(error: tf.errors.OpError, frames: Sequence[FrameType]) -> tuple[str, dict[str, Tensor]]:
    """The type and the inputs of the eager op that raised, given the frames of its traceback."""
    named = re.search(r"\[Op:(\w+)\]", error.message)
    for frame in frames if named else ():
        if function_of(frame)[0].startswith("tensorflow.python.ops.gen_"):
            given = (
                (name, frame.f_locals[name]) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]
            )
            tensors = {name: t for name, t in given if isinstance(t, tf.Tensor) and t.dtype != tf.resource}
            return named[1] if named else "", tensors
    return named[1] if named else "Assert", {}


def plain_message(error: tf.errors.OpError) -> str:
    return re.sub(r".*\}\}|\[Op:.*", "", error.message, flags=re.DOTALL).strip()[:300]


# Opening up a function

_KEPT_ATTRIBUTES = (
    "_gradient_op_type",
    "_read_only_resource_inputs",
    "_lower_using_switch_merge",
    "_num_original_outputs",
)


def body_of(function: Function) -> Callable[..., Any]:
    def loaded(*args: object, **kwargs: object) -> object:
        """A loaded function's body takes only all of its arguments, as they were when it was saved."""
        bound = function._function_type.bind_with_defaults(args, kwargs, function._default_values or {})
        return function.python_function(*bound.args, **bound.kwargs)

    if isinstance(function, function_deserialization.RestoredFunction):
        return loaded
    return with_autograph(function.python_function) if function._autograph else function.python_function


def is_compiled(function: Function) -> bool:
    return bool(function._jit_compile)


def is_loaded(function: object) -> bool:
    """Whether it is a concrete function of a SavedModel, as its signatures are."""
    require("watch_ops")
    return isinstance(function, load._WrapperFunction)


def in_loaded_function() -> bool:
    """Whether this thread is calling a function of a SavedModel."""
    loaders = ("tensorflow.python.saved_model.function_deserialization", "tensorflow.python.saved_model.load")
    return any(function_of(frame)[0] in loaders for frame in _frames())


def callee_of(op: Operation) -> Graph:
    return control_flow_util_v2.get_func_graph(
        op, [tensor.shape for tensor in op.inputs], op.get_attr("f").name
    )


def watch_variables(function: ConcreteFunction) -> None:
    """Tells the tapes what a call of it would."""
    for variable in function.graph.variables:
        resource_variable_ops.variable_accessed(variable)


def pack_results(function: ConcreteFunction, tensors: list[Tensor]) -> Any:
    return function.function_type.pack_output(tensors)


def copy_op(op: Operation, inputs: list[Tensor]) -> list[Tensor]:
    """The outputs of a like op in the default graph, which tapes record."""
    graph = default_graph()
    attributes = {
        name: a for name, a in op.node_def.attr.items() if name[0] != "_" or name in _KEPT_ATTRIBUTES
    }
    for attribute in attributes.values():
        for named in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            if (function := op.graph._get_function(named.name)) is not None:
                graph._add_function_recursive(function)
    dtypes = [tensor.dtype for tensor in op.outputs]
    copy = graph._create_op_internal(
        op.type, inputs, dtypes, name=op.name, attrs=attributes, op_def=op.op_def
    )
    if copy.outputs and execute.must_record_gradient():
        settings = tuple(part for one in op.op_def.attr for part in (one.name, copy.get_attr(one.name)))
        kind = attributes["_gradient_op_type"].s.decode() if "_gradient_op_type" in attributes else op.type
        execute.record_gradient(kind, copy.inputs, settings, copy.outputs)
    return list(copy.outputs)


def ops_since(graph: Graph, version: int) -> list[Operation]:
    """Those that have been added since `graph.version` was that."""
    return graph.get_operations()[version - graph.version :] if graph.version > version else []

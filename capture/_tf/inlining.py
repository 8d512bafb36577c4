"""Traces a function with the functions that it calls opened up, and ties each gradient to its forward op.

`op_watch` needs that, since a tensor inside a callee has no name in the caller's graph, and no tap could reach it.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._tf import internals
from capture._tf.hooks import hook_calls, hook_function_calls, hook_tape_ops
from capture._tf.internals import ConcreteFunction, Function, Graph, Operation, Tensor
from capture._tf.trace import Rewrite, Trace, note, trace_of

_KEY = "opened"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


@dataclass
class Opened:
    """What is known of a graph that is being traced so, with its branches and loops."""

    #: Goes before its tensors' names, which may first lose `strip`.
    prefix: str
    strip: str = ""
    #: The watches that asked for it.
    owner: Any = None
    #: It is the whole of what they watch.
    root: bool = True
    #: The compiled functions that it calls, which stay functions.
    compiled: list[Graph] = field(default_factory=list)
    #: By the `id` of its attributes, each op that a tape has recorded.
    taped: dict[int, tuple[object, Operation]] = field(default_factory=dict)
    forward: dict[Operation, Operation] = field(default_factory=dict)  # of each gradient op
    #: By the name of the forward tensor, each gradient and the loss scale in it, if any.
    gradients: dict[str, list[tuple[Tensor, Tensor | None]]] = field(default_factory=dict)
    scalings: dict[Operation, Tensor] = field(default_factory=dict)  # the scale of each op that scales a loss
    loss_scale: Tensor | None = None  # that the running backward pass has come through

    def name(self, tensor: Tensor) -> str:
        return self.prefix + str(tensor.name).removeprefix(self.strip)


def opened_of(graph: Graph) -> Opened | None:
    return internals.notes(internals.outermost(graph)).get(_KEY)


def forget_opened(graph: Graph) -> None:
    internals.notes(internals.outermost(graph)).pop(_KEY, None)


@contextlib.contextmanager
def opening(opened: Opened) -> Iterator[None]:
    """Opens up what the default graph calls."""
    internals.notes(internals.outermost(internals.default_graph()))[_KEY] = opened
    with Hooks() as hooks:
        hooks.share(_KEY, _install)
        yield


def note_scaled(loss: Tensor, scale: Callable[[], Tensor | None]) -> None:
    """Tells that the op which made `loss` multiplied it by a loss scale, unless that is `None`."""
    if (opened := _current()) is not None:
        with internals.own_ops():
            if (found := scale()) is not None:
                opened.scalings[loss.op] = found


_OPENED = Rewrite(lambda: opening(Opened("")))


def _install(hooks: Hooks) -> None:
    internals.require("watch_ops")
    hooks.wrap(tf.GradientTape, "gradient", _backward_pass)
    hook_function_calls(hooks, _python_call)
    hook_calls(hooks, _concrete_call)
    hook_tape_ops(hooks, _taped, _gradient)


def _current() -> Opened | None:
    own = tf.executing_eagerly() or internals.OWN_SCOPE in tf.get_current_name_scope()
    return None if own else opened_of(internals.default_graph())


def _python_call(call: Original, function: Function, *args: Nest, **kwargs: Nest) -> Nest:
    """Runs its Python again, since only that keeps a custom gradient whole."""
    opened = _current()
    if opened is None or internals.notes(function).get(_KEY):
        return call(function, *args, **kwargs)
    note(Trace(marks={_OPENED}))
    body, name = (
        internals.body_of(function),
        re.sub(r"\W", "", function.name, flags=re.ASCII).strip("_") or "function",
    )
    name = name.replace("restored_function_body", "loaded")
    if internals.is_compiled(function) and not internals.in_xla():
        prefix = f"{opened.prefix}{internals.default_graph().unique_name(name).removeprefix(opened.strip)}/"

        @functools.wraps(function.python_function)
        def traced(*args: Nest, **kwargs: Nest) -> Nest:
            opened.compiled.append(internals.default_graph())
            with opening(Opened(prefix, owner=opened.owner, root=False)):
                return body(*args, **kwargs)

        copy = tf.function(
            traced, input_signature=function.input_signature, jit_compile=True, autograph=False
        )
        internals.notes(copy)[_KEY] = True
        return copy(*args, **kwargs)
    if function.input_signature is not None and len(args) == len(function.input_signature):
        args = tf.__internal__.nest.map_structure_up_to(
            list(function.input_signature), _as_declared, list(args), list(function.input_signature)
        )
    args, kwargs = tf.nest.map_structure(
        lambda x: tf.constant(x) if isinstance(x, np.ndarray) else x, (args, kwargs)
    )
    return _as_call(name, lambda: body(*args, **kwargs))


def _as_declared(value: Nest, spec: tf.TypeSpec) -> Nest:
    return tf.convert_to_tensor(value, spec.dtype) if isinstance(spec, tf.TensorSpec) else value


def _as_call(name: str, trace: Callable[[], Nest]) -> Nest:
    """Its results keep the names that the call's op would have given them."""
    graph = internals.default_graph()
    start = len(graph.get_operations())
    with tf.name_scope(name):
        result = trace()
        leaves = [
            tf.convert_to_tensor(leaf) if isinstance(leaf, tf.Variable | int | float) else leaf
            for leaf in tf.nest.flatten(result, expand_composites=True)
        ]
    tensors = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]
    stateful = any(op.op_def.is_stateful for op in graph.get_operations()[start:])
    named = iter(tf.identity_n(tensors, name=_CALLS[stateful]) if tensors else ())
    leaves = [next(named) if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(result, leaves, expand_composites=True)


def _concrete_call(
    run: Original, function: ConcreteFunction, inputs: list[Tensor], captures: list[Tensor]
) -> Nest:
    """A loaded function has only its graph, so that is copied op by op."""
    opened = _current()
    if (
        opened is None
        or opened_of(function.graph)
        or trace_of(function.graph)
        or not internals.in_loaded_function()
    ):
        return run(function, inputs, captures)
    note(Trace(marks={_OPENED}))
    internals.watch_variables(function)
    return internals.pack_results(function, _copy_graph(function.graph, [*inputs, *captures]))


def _copy_graph(source: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    graph = internals.default_graph()
    copies = {
        placeholder.name: graph.capture(given)
        for placeholder, given in zip(source.inputs, inputs, strict=True)
    }
    for op in source.get_operations():
        if op.type in ("Placeholder", "NoOp"):  # the new graph orders its stateful ops itself
            continue
        given = [copies[tensor.name] for tensor in op.inputs]
        outputs = (
            _copy_graph(internals.callee_of(op), given) if op.type in _CALLS else internals.copy_op(op, given)
        )
        copies.update((tensor.name, copy) for tensor, copy in zip(op.outputs, outputs, strict=False))
    return [copies[tensor.name] for tensor in source.outputs]


def _taped(attributes: object, outputs: Sequence[Tensor]) -> None:
    if (opened := _current()) is not None and len(outputs) and tf.is_symbolic_tensor(outputs[0]):
        opened.taped[id(attributes)] = attributes, outputs[0].op


def _backward_pass(gradient: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
    if (opened := _current()) is None:
        return gradient(*args, **kwargs)
    outer = opened.loss_scale  # `recompute_grad` nests them
    try:
        return gradient(*args, **kwargs)
    finally:
        opened.loss_scale = outer


def _gradient(attributes: object, output_gradients: Sequence[Tensor], compute: Callable[[], Nest]) -> Nest:
    opened = _current()
    if opened is None or id(attributes) not in opened.taped:
        return compute()
    graph, op = internals.default_graph(), opened.taped[id(attributes)][1]
    for tensor, gradient in zip(op.outputs, output_gradients, strict=False):
        if gradient is not None:
            opened.gradients.setdefault(tensor.name, []).append((gradient, opened.loss_scale))
    opened.loss_scale = opened.scalings.get(op, opened.loss_scale)
    start = graph.version
    result = compute()
    opened.forward.update(dict.fromkeys(internals.ops_since(graph, start), opened.forward.get(op, op)))
    return result

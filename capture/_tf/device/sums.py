"""Keeps taps from changing the order in which an `AddN` adds, outside XLA.

Its kernel begins with the first input whose memory nothing else holds. Rounding doesn't tell the first two apart, but
if both are held it begins with a later one. A tap holds its value, and on a step that is not recorded lets go of it at
a moment that differs from run to run. So such an `AddN` has all its inputs held, and then adds them in their order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import tensorflow as tf

from capture._tf import internals
from capture._tf.internals import Graph, Tensor, Value

_KEY = "held"
_PASS_ON = ("Identity", "IdentityN")


def note_held(tapped: Iterable[Value]) -> None:
    held = internals.notes(internals.default_graph()).setdefault(_KEY, set())
    held.update(_source(value).name for value in tapped if tf.is_symbolic_tensor(value))


def keep_order(graph: Graph) -> None:
    """At the end of the trace of `graph`, which is the default graph."""
    held = internals.notes(graph).pop(_KEY, None)
    for op in graph.get_operations() if held and graph.building_function else ():
        if op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype != tf.variant:
            # Any two may come first, since Grappler sorts the inputs by name.
            terms = list(map(_source, op.inputs))
            tapped = sum(term.name in held for term in terms)
            shared = sum(term.name not in held and len(list(_users(term))) > 1 for term in terms)
            if tapped and tapped + shared > 1:
                _hold_inputs(op)


def _hold_inputs(op: tf.Operation) -> None:
    with internals.own_ops(), tf.device(op.device), tf.control_dependencies([tf.identity(op.outputs[0])]):
        internals.always_run(tf.identity_n(list(op.inputs))[0].op)


def _source(tensor: Tensor) -> Tensor:
    while tensor.op.type in _PASS_ON:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def _users(tensor: Tensor) -> Iterator[tf.Operation]:
    for op in tensor.consumers():
        if op.type not in _PASS_ON:
            yield op
            continue
        for given, output in zip(op.inputs, op.outputs, strict=True):
            if given is tensor:
                yield from _users(output)

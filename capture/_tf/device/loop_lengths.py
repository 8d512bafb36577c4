"""Finds what the lengths of a compiled function's loops depend on, apart from constants and shapes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from capture._tf import internals
from capture._tf.device.dynamic_shapes import OF_SHAPE, depends_on_data
from capture._tf.device.trace import Demand
from capture._tf.internals import ConcreteFunction, Graph, Tensor

#: Among the places of a graph's inputs, stands for a variable, a random number or a shape that depends on the data.
_DATA = -1


class LoopLengths(NamedTuple):
    #: The places, among its inputs and captures, of the scalars and integer vectors that they depend on.
    arguments: tuple[int, ...] = ()
    #: They depend on more, so only a run can tell them.
    depend_on_data: bool = False


def loop_lengths(function: ConcreteFunction, demands: Iterable[Demand]) -> LoopLengths:
    """Of a function that makes these writes."""
    if not any(demand.loops for demand in demands):
        return LoopLengths()
    notes, inputs = internals.notes(function.graph), function.graph.inputs
    if "loop lengths" not in notes:
        places = _of_loops(function.graph)
        small = [place for place in sorted(places - {_DATA}) if _is_small(inputs[place])]
        notes["loop lengths"] = LoopLengths(tuple(small), len(small) < len(places))
    return notes["loop lengths"]  # type: ignore[no-any-return]


def _is_small(tensor: Tensor) -> bool:
    rank, dtype = tensor.shape.rank, tensor.dtype
    return bool((rank == 0 and (dtype.is_floating or dtype.is_bool)) or (rank in (0, 1) and dtype.is_integer))


def _of_loops(graph: Graph) -> set[int]:
    """The places of the inputs that decide how often the graph's loops run. Only a stateful op can hold a tap."""
    found: set[int] = set()
    for op in graph.get_operations():
        places: set[int] = set()
        if op.type == "While":
            (body,), condition = internals.branches(op), internals.loop_condition(op)
            new = _of_loops(body) | _sources(condition, condition.outputs)
            while new:  # and the loop's variables from which those are computed
                places |= new
                new = _sources(body, [body.outputs[place] for place in new - {_DATA}]) - places
        elif op.type in ("If", "Case") and not internals.is_own(op):
            inside = {place for branch in internals.branches(op) for place in _of_loops(branch)}
            places = {place if place == _DATA else place + 1 for place in inside}
        elif op.type == "StatefulPartitionedCall" and not internals.is_own(op):
            places = _of_loops(internals.callee_of(op))
        found |= places & {_DATA} | _sources(graph, [op.inputs[place] for place in places - {_DATA}])
    return found


def _sources(graph: Graph, tensors: Iterable[Tensor]) -> set[int]:
    """The places of the graph's inputs whose values these tensors are computed from."""
    waiting, seen, found = list(tensors), set(), set()
    inputs = {tensor.name: place for place, tensor in enumerate(graph.inputs)} if waiting else {}
    while waiting:
        tensor = waiting.pop()
        if tensor.name in seen:
            continue
        seen.add(tensor.name)
        op = tensor.op
        if tensor.name in inputs:
            found.add(inputs[tensor.name])
        elif op.type in OF_SHAPE:
            found |= (
                {_DATA} if any(t.dtype != tf.resource and depends_on_data(t) for t in op.inputs) else set()
            )
        elif op.op_def.is_stateful:
            found.add(_DATA)
        else:
            waiting += op.inputs
    return found

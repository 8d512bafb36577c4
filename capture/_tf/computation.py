"""What a traced function computes, in a form that taps don't change, so that two traces can be compared."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from capture._tf import internals
from capture._tf.internals import ConcreteFunction, Graph

FunctionDef: TypeAlias = Any
NodeDef: TypeAlias = Any

_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign")
#: Ops that only pass values on, or that a tap's gradient adds.
_PLUMBING = (
    *("Identity", "Const", "ReadVariableOp", "ZerosLike", "Fill", "AddN", "Shape", "Optional", "TensorList"),
    *("EmptyTensorList", "Collective"),
)


@dataclass(frozen=True)
class Computation:
    #: How many ops write each variable, by the `id` of its handle. `None` stands for those that a call passes in.
    writes: Counter[int | None]
    #: The kinds of op that its results and writes come from, with their constant operands and settings.
    ops: frozenset[tuple[Any, ...]]
    #: It has a random op whose sequence begins again in another trace.
    seeded: bool


def computation_of(function: ConcreteFunction) -> Computation:
    """Of a concrete function."""
    reader = _Reader(function.graph)
    top = reader.add(function.function_def)
    handles = {id(inner): id(outer) for outer, inner in function.graph.captures}
    inputs = [handles.get(id(placeholder)) for placeholder in function.graph.inputs]
    writes = Counter(None if place is None else inputs[place] for place in reader.writes(top))
    reader.visit(top, list(top.results))
    return Computation(writes, frozenset(reader.ops), reader.seeded)


class _Body:
    def __init__(self, definition: FunctionDef) -> None:
        signature = definition.signature
        self.arguments = {argument.name: place for place, argument in enumerate(signature.input_arg)}
        self.results = [definition.ret[result.name] for result in signature.output_arg]
        self.nodes = {node.name: node for node in definition.node_def if not internals.is_own(node)}
        self.visited: set[str] = set()

    def source(self, name: str) -> tuple[Any, int]:
        """The node that makes a tensor, past those that only pass it on, and which of its outputs it is."""
        node = self.nodes.get(name.partition(":")[0])
        index = int(name.rpartition(":")[2]) if ":" in name else 0
        if node is not None and node.op in ("Identity", "IdentityN"):
            return self.source(node.input[index])
        return node, index

    def argument(self, name: str) -> int | None:
        """The place of the argument that a handle comes from."""
        while name not in self.arguments:
            node = self.nodes.get(name.partition(":")[0])
            if node is None or not node.op.endswith(("Identity", "IdentityN", "While")):
                return None
            name = node.input[int(name.rpartition(":")[2])]
        return self.arguments[name]


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self.ops: set[tuple[Any, ...]] = set()
        self.seeded = False
        self._body = functools.cache(lambda name: self.add(internals.definition(graph, name)))
        self._writers: dict[_Body, list[tuple[Any, list[int | None]]]] = {}

    def add(self, definition: FunctionDef) -> _Body:
        body, writers = _Body(definition), []
        for node in body.nodes.values():
            places: list[int | None] = [0] if node.op.startswith(_WRITES) else []
            first = node.op.endswith(("If", "Case"))  # their first input chooses the branch
            for inner in self._callees(node):
                places += [None if place is None else place + first for place in self.writes(inner)]
            if places:
                # A function of a dataset has other arguments than its op.
                known = "Dataset" not in node.op
                found = [body.argument(node.input[n]) if known and n is not None else None for n in places]
                writers.append((node, found))
        self._writers[body] = writers
        return body

    def writes(self, body: _Body) -> list[int | None]:
        """For each op that writes a variable, the place of its handle among the arguments."""
        return [place for _, places in self._writers[body] for place in places]

    def visit(self, body: _Body, waiting: list[str]) -> None:
        """Notes the ops that these tensors, and the body's writes, are computed from."""
        waiting += [node.name for node, _ in self._writers[body]]
        while waiting:
            name = waiting.pop()
            node, index = body.source(name)
            if node is None or name in body.visited:
                continue
            body.visited.add(name)
            for inner in self._callees(node):
                one_result = node.op.endswith(("Call", "If", "Case"))
                self.visit(
                    inner, inner.results[index : index + (":" in name)] if one_result else inner.results[:]
                )
            if node.name not in body.visited or node.name == name:
                body.visited.add(node.name)
                operands = [operand for operand in node.input if not operand.startswith("^")]
                self._note(node, [body.source(operand)[0] for operand in operands])
                waiting += operands

    def _note(self, node: NodeDef, operands: list[Any]) -> None:
        self.seeded |= any(
            node.attr[name].i for name in ("seed", "seed2") if name in node.attr and "Dataset" not in node.op
        )
        if node.op.startswith(_PLUMBING) or any(self._callees(node)):
            return
        settings = [(name, value.f, value.b) for name, value in node.attr.items() if value.f or value.b]
        self.ops.add((node.op, *sorted(setting for setting in settings if not setting[0].startswith("_"))))
        for place, operand in enumerate(operands):
            if operand is not None and operand.op == "Const" and operand.attr["dtype"].type != tf.string:
                value = operand.attr["value"].tensor.SerializeToString(deterministic=True)
                self.ops.add((node.op, place, hashlib.sha256(value).digest()))

    def _callees(self, node: NodeDef) -> Iterator[_Body]:
        for name, value in node.attr.items():
            if not name.startswith("_"):
                for function in [value.func] if value.HasField("func") else value.list.func:
                    yield self._body(function.name)

"""What a traced function computes, in a form that taps don't change, so that two traces can be compared."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from capture._tf import gradients, internals
from capture._tf.internals import ConcreteFunction, Graph, Tensor

FunctionDef: TypeAlias = Any
NodeDef: TypeAlias = Any

_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign")
#: The digests of a function's argument, and of zeros, which a tap's gradient may add to a sum.
_ARGUMENT, _ZEROS = 1, 0


@dataclass(frozen=True)
class Computation:
    #: How many ops write each variable, by the `id` of its handle. `None` stands for those that a call passes in.
    writes: Counter[int | None]
    #: The variables and eager tensors that its results and writes come from.
    reads: frozenset[object]
    #: A digest of each tensor that they come from: of its op, that op's settings, and the digests of its operands.
    tensors: frozenset[int]
    #: The floating-point constants among those operands, each with its op.
    constants: frozenset[tuple[str, int]]
    #: It has a random op whose sequence begins again in another trace.
    seeded: bool


def computation_of(function: ConcreteFunction) -> Computation:
    """Of a concrete function."""
    reader = _Reader(function.graph)
    top = reader.add(function.function_def)
    captured = {id(inner): outer for outer, inner in function.graph.captures}
    inputs = [captured.get(id(placeholder)) for placeholder in function.graph.inputs]
    written = (None if place is None else inputs[place] for place in reader.writes(top))
    writes = Counter(None if handle is None else id(handle) for handle in written)
    reader.visit(top, top.results)
    used = (inputs[place] for place in top.used)
    reads = frozenset(_identity(one) for one in used if one is not None and not gradients.is_probe(one))
    return Computation(writes, reads, frozenset(reader.tensors), frozenset(reader.constants), reader.seeded)


def _identity(captured: Tensor) -> object:
    """Each trace may make an equal eager tensor anew, and a symbolic one is another in each."""
    if tf.is_symbolic_tensor(captured):
        return None
    if captured.dtype in (tf.resource, tf.variant):
        return id(captured)
    with tf.init_scope():
        return hash(tf.io.serialize_tensor(captured).numpy())


class _Body:
    def __init__(self, definition: FunctionDef) -> None:
        signature = definition.signature
        self.arguments = {argument.name: place for place, argument in enumerate(signature.input_arg)}
        self.results = [definition.ret[result.name] for result in signature.output_arg]
        self.nodes = {node.name: node for node in definition.node_def if not internals.is_own(node)}
        self.digests: dict[str, int] = {}
        #: The places of the arguments that the visited tensors come from.
        self.used: set[int] = set()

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
        self.tensors: set[int] = set()
        self.constants: set[tuple[str, int]] = set()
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

    def visit(self, body: _Body, names: list[str]) -> None:
        """Digests these tensors, the body's writes, and all that they come from. Graphs are too deep for recursion."""
        waiting, entered = [*names, *(node.name for node, _ in self._writers[body])], set()
        while waiting:
            name = waiting.pop()
            if name in body.digests:
                continue
            node, index = body.source(name)
            if node is None:
                body.digests[name] = _ARGUMENT
                body.used |= {place for place in [body.argument(name)] if place is not None}
                continue
            operands = [operand for operand in node.input if not operand.startswith("^")]
            if node.op == "ZerosLike":
                body.digests[name] = _ZEROS
                continue
            if any(self._callees(node)):
                body.digests[name], needed = self._visit_call(
                    body, node, operands, index if ":" in name else None
                )
                waiting += needed
                continue
            if node.op.startswith("Collective"):  # its other operands are keys, which each trace takes anew
                operands = operands[:1]
            if name in entered:
                body.digests[name] = self._digest(body, node, operands, index)
            else:
                entered.add(name)
                waiting += [name, *operands]

    def _visit_call(
        self, body: _Body, node: NodeDef, operands: list[str], index: int | None
    ) -> tuple[int, list[str]]:
        """The digest of an output of a call, branch or loop, and the operands needed. Taps add others of both."""
        callees, places = list(self._callees(node)), set() if index is None else {index}
        if node.op.endswith("While"):
            condition, inner = (self._body(node.attr[name].func.name) for name in ("cond", "body"))
            self.visit(condition, condition.results)
            self.visit(inner, [])
            callees, done = [inner], set[int]()
            while new := (places | condition.used | inner.used) - done:
                self.visit(inner, [inner.results[place] for place in new])
                done |= new
            needed = [operands[place] for place in done]
        elif node.op.endswith(("Call", "If", "Case")):
            first = not node.op.endswith("Call")
            for inner in callees:
                self.visit(inner, [inner.results[place] for place in places])
            needed = operands[:first] + [operands[first + place] for one in callees for place in one.used]
        else:  # a dataset's op, whose functions have other arguments than it has
            for inner in callees:
                self.visit(inner, inner.results)
            return hash(node.op), [operand for operand in operands if body.argument(operand) is None]
        return hash(tuple(one.digests[one.results[place]] for one in callees for place in places)), needed

    def _digest(self, body: _Body, node: NodeDef, operands: list[str], index: int) -> int:
        digests = [body.digests.get(operand, _ARGUMENT) for operand in operands]
        if node.op == "AddN":  # a gradient tap changes the order and the grouping of a tape's sums
            return sum(digests)
        # Branches pass values to their gradients as optionals, in places that they share.
        if node.op.startswith("Optional"):
            return _ARGUMENT
        self.seeded |= any(
            node.attr[name].i for name in ("seed", "seed2") if name in node.attr and "Dataset" not in node.op
        )
        settings = [(name, value.f, value.b) for name, value in node.attr.items() if value.f or value.b]
        if node.op == "Const" and node.attr["dtype"].type != tf.string:
            settings = [("value", node.attr["value"].tensor.SerializeToString(deterministic=True), False)]
        digest = hash(
            (node.op, index, *sorted(one for one in settings if not one[0].startswith("_")), *digests)
        )
        self.tensors.add(digest)
        for operand, its_digest in () if "TensorList" in node.op else zip(operands, digests, strict=True):
            source = body.source(operand)[0]
            if (
                source is not None
                and source.op == "Const"
                and tf.as_dtype(source.attr["dtype"].type).is_floating
            ):
                self.constants.add((node.op, its_digest))
        return digest

    def _callees(self, node: NodeDef) -> Iterator[_Body]:
        for name in sorted(node.attr):  # a protocol buffer's map has no fixed order
            value = node.attr[name]
            if not name.startswith("_"):
                for function in [value.func] if value.HasField("func") else value.list.func:
                    yield self._body(function.name)

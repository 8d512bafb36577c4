"""What a traced function computes, in a form that taps don't change, so that two traces can be compared.

A function is flattened into one graph of nodes, with its calls inlined. An op that has state takes the previous
effect on that state as an operand, which is the order that TensorFlow keeps. The digest then covers all that the
results and the effects come from. Taps only add ops that none of those come from, and identities, which are skipped.

Whatever is not known to be harmless counts as a difference: a false alarm costs records, and a miss changes training.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tensorflow as tf

from capture._tf import gradients, internals
from capture._tf.internals import ConcreteFunction, Graph, Tensor

FunctionDef: TypeAlias = Any
NodeDef: TypeAlias = Any

#: Attributes that hold names and notes, which differ between two traces of one computation.
_BOOKKEEPING = frozenset(
    {
        "_acd_function_control_output",
        "_class",
        "_collective_manager_id",
        "_gradient_op_type",  # `_with_gradients` compares what it stands for
        "_has_manual_control_dependencies",
        "_output_shapes",
        "_tpu_replicate",
        "_user_specified_name",
        "_XlaScope",
        "message",
        "metadata",
    }
)
_RESOURCE = tf.resource.as_datatype_enum


@dataclass(frozen=True)
class Computation:
    """Equal for two traces that give the same results and have the same effects."""

    digest: int
    #: The variables that it writes, by the `id` of their handles.
    writes: frozenset[int] = field(compare=False)
    #: It has a random op whose sequence begins again in another trace.
    seeded: bool = field(compare=False)


def computation_of(
    function: ConcreteFunction, *, any_order: bool = False, with_gradients: bool = False
) -> Computation:
    """Of a concrete function.

    Args:
        any_order: The order and the grouping of an `AddN` don't count. A gradient tap changes those of a tape's sums.
        with_gradients: The backward function of a tape around its call counts too.
    """
    graph, late = function.graph, internals.call_time_inputs(function)
    captured = {id(inner): outer for outer, inner in graph.captures}
    arguments = [_Node(("argument", place)) for place in range(len(graph.inputs))]
    for place, placeholder in enumerate(graph.inputs):
        if id(placeholder) in captured:
            arguments[place] = _captured(captured[id(placeholder)])
        elif place >= len(arguments) - late:
            arguments[place] = _Node(("call time", len(arguments) - place))
    flat = _Flattener(graph, _Node("function"))
    if with_gradients:
        results = _with_gradients(function, flat, arguments)
    else:
        results = flat.body(function.function_def, arguments, flat.top)
    # Effects on different resources have no order.
    effects = _Node("effects", list(flat.last_effect.values()), commutes=True)
    root = _Node((late, internals.result_structure(function)), [*results, effects])
    writes = frozenset(node.handle for node in flat.written if node.handle is not None)
    return Computation(_digest(root, any_order), writes, flat.seeded)


@dataclass(eq=False, slots=True)
class _Node:
    """An op, a tensor, or a scope such as a loop. With no label, it is its one operand under another name."""

    label: Hashable | None
    operands: Sequence[_Node] = ()
    #: The operands that come from the next iteration of a loop, and so close a cycle.
    later: Sequence[_Node] = ()
    commutes: bool = False
    handle: int | None = None  # the `id` of the resource that it stands for

    def become(self, other: _Node) -> None:
        self.label, self.operands, self.later = None, [other], ()

    @property
    def source(self) -> _Node:
        node = self
        while node.label is None:
            node = node.operands[0]
        return node


@dataclass(frozen=True)
class _Scope:
    """Where an op is."""

    #: The branches and loops around it, outermost first.
    path: tuple[_Node, ...]
    compiled: bool = False
    branch: int | None = None  # of the innermost `cond`

    def within(self, node: _Node, branch: int | None = None) -> _Scope:
        return _Scope((*self.path, node), self.compiled, self.branch if branch is None else branch)


def _captured(tensor: Tensor) -> _Node:
    """Each trace may make an equal eager tensor anew."""
    if tf.is_symbolic_tensor(tensor) or tensor.dtype in (tf.resource, tf.variant):
        return _Node(("captured", id(tensor)), handle=id(tensor))
    if gradients.is_probe(tensor):
        return _Node("probe")
    with tf.init_scope():
        return _Node(("captured", hash(tf.io.serialize_tensor(tensor).numpy())))


def _with_gradients(function: ConcreteFunction, flat: _Flattener, arguments: list[_Node]) -> list[_Node]:
    """Its results, and the gradient of each input. A custom gradient's Python runs only when these are traced."""
    forward, backward = internals.tape_functions(function)
    results = flat.body(forward, arguments, flat.top)
    saved = dict(zip(map(id, function.graph.outputs), results, strict=False))
    captures = [saved.get(id(tensor)) or _captured(tensor) for tensor in backward.graph.external_captures]
    given = [_Node(("gradient", place)) for place in range(len(backward.graph.inputs) - len(captures))]
    flat.graph = backward.graph
    found = iter(flat.body(backward.function_def, [*given, *captures], flat.top))
    pairs = []
    for argument, gradient in zip(arguments, backward.graph.structured_outputs, strict=True):
        parts = [next(found) for part in tf.nest.flatten(gradient, True) if part is not None]
        if parts and argument.label != "probe":
            pairs.append(_Node("gradient", [argument, *parts]))
    count = len(function.function_def.signature.output_arg)
    return [*results[:count], _Node("gradients", pairs, commutes=True)]


class _Body:
    """The tensors of one call of a function. A loop's gradient gives the loop inputs that are made after it."""

    def __init__(self, definition: FunctionDef, arguments: Sequence[_Node]) -> None:
        names = (argument.name for argument in definition.signature.input_arg)
        self._tensors = dict(zip(names, arguments, strict=True))
        self._ops: dict[str, _Node] = {}
        #: For each op that has state, the resources that it uses. `None` for one that calls a function.
        self.stateful: dict[str, set[_Node] | None] = {}

    def op(self, name: str) -> _Node:
        """Until it is filled in, it stands for an op of ours."""
        return self._ops.setdefault(name, _Node("own"))

    def tensor(self, name: str) -> _Node:
        if name not in self._tensors:
            op, _, output = name.partition(":")
            self._tensors[name] = _Node(("output", output), [self.op(op)])
        return self._tensors[name]

    def give(self, node: NodeDef, values: Iterable[_Node]) -> None:
        """Makes these the outputs of an op whose outputs are one list."""
        for index, value in enumerate(values):
            self.tensor(f"{node.name}:output:{index}").become(value)


class _Flattener:
    def __init__(self, graph: Graph, top: _Node) -> None:
        self.graph, self.top = graph, _Scope((top,))
        #: By resource. `None` stands for the state of all ops that have none, such as random ops and `tf.print`.
        self.last_effect: dict[_Node | None, _Node] = {}
        self._last_scope: dict[_Node | None, _Scope] = {}
        self.written: set[_Node] = set()
        self.seeded = False

    def body(self, definition: FunctionDef, arguments: Sequence[_Node], scope: _Scope) -> list[_Node]:
        """Adds one call of a function, and returns its results. Its nodes are in the order that they were traced."""
        if internals.must_compile(definition):
            scope = _Scope(scope.path, True, scope.branch)
        body, results = _Body(definition, arguments), definition.signature.output_arg
        returning = {name.partition(":")[0] for name in definition.ret.values()}
        own = {node.name for node in definition.node_def if internals.is_own(node)}
        for node in definition.node_def:
            if node.name in own:
                continue
            inputs = [body.tensor(name) for name in node.input if name[0] != "^"]
            # What a function returns waits for all of its effects.
            waits = () if node.name in returning and node.op == "Identity" else node.input[len(inputs) :]
            self._add(node, inputs, [name[1:] for name in waits if name[1:] not in own], body, scope)
        return [body.tensor(definition.ret[result.name]) for result in results]

    def _add(self, node: NodeDef, inputs: list[_Node], waits: list[str], body: _Body, scope: _Scope) -> None:
        kind = node.op.removeprefix("Stateless").removeprefix("Stateful")
        if kind in ("PartitionedCall", "If", "Case", "While"):
            body.stateful[node.name] = None
            body.op(node.name).label = kind
            if after := _asked_for(waits, None, body):
                scope = scope.within(_Node("after", [scope.path[-1], *after]))
                inputs = [one if one.source.handle else _Node("after", [one, *after]) for one in inputs]
            if kind == "PartitionedCall":
                body.give(node, self._call(node.attr["f"].func, inputs, scope))
            elif kind == "While":
                body.give(node, self._loop(node, inputs, scope))
            else:
                body.give(node, self._branches(node, inputs[0], inputs[1:], scope))
        elif node.op in internals.IDENTITIES:
            body.op(node.name).become(_Node("identity", inputs))
            if after := [body.op(name) for name in waits]:
                inputs = [one if one.source.handle else _Node("after", [one, *after]) for one in inputs]
            body.give(node, inputs)
        elif node.op == "OptionalGetValue" and (saved := _saved_by_branch(inputs[0], scope)) is not None:
            for index, value in enumerate(saved):
                body.tensor(f"{node.name}:components:{index}").become(value)
        else:
            self._op(node, inputs, waits, body, scope)

    def _call(self, function: Any, arguments: Sequence[_Node], scope: _Scope) -> list[_Node]:
        return self.body(internals.definition(self.graph, function.name), arguments, scope)

    def _branches(self, node: NodeDef, choice: _Node, inputs: list[_Node], scope: _Scope) -> list[_Node]:
        if node.op.endswith("If"):
            functions = [node.attr["then_branch"].func, node.attr["else_branch"].func]
        else:
            functions = list(node.attr["branches"].list.func)
        results = [
            self._call(function, inputs, scope.within(_Node(("branch", n), [scope.path[-1], choice]), n))
            for n, function in enumerate(functions)
        ]
        return [_Node("chosen", [choice, *values]) for values in zip(*results, strict=True)]

    def _loop(self, node: NodeDef, inputs: list[_Node], scope: _Scope) -> list[_Node]:
        loop = _Node("loop", [scope.path[-1]])
        carried = [
            one if dtype == _RESOURCE else _Node("carried", [one, loop])
            for one, dtype in zip(inputs, node.attr["T"].list.type, strict=True)
        ]
        loop.later = self._call(node.attr["cond"].func, carried, scope.within(loop))
        following = self._call(node.attr["body"].func, carried, scope.within(loop))
        for first, one, then in zip(inputs, carried, following, strict=True):
            if one is not first and then.source is one:
                one.become(first)
            elif one is not first:
                one.later = [then]
        return [_Node("last", [one]) if one.later else one for one in carried]

    def _op(self, node: NodeDef, inputs: list[_Node], waits: list[str], body: _Body, scope: _Scope) -> None:
        signature, op = internals.signature_of(self.graph, node.op), body.op(node.name)
        named = dict(_by_argument(node, signature, inputs))
        # A dataset's function gets the tensors that it captured from the op, and taps add to those.
        captures = {name: named.pop(name) for name in list(named) if "other_arg" in name}
        operands = inputs[:1] if node.op == "Assert" else [one for group in named.values() for one in group]
        settings, results = [], []
        for name, value in sorted(node.attr.items()):
            if name in _BOOKKEEPING or node.op == "Assert" or name == "Targuments" or "other_arg" in name:
                continue
            if value.HasField("func") and name[0] != "_":
                own = next((group for key, group in captures.items() if key.startswith((name, "other"))), [])
                results += self._apply(name, value.func, own, operands, scope)
            elif name == "token" and "PyFunc" in node.op:
                settings.append(_python_identity(internals.python_function(value.s.decode())))
            else:
                settings.append((name, value.SerializeToString(deterministic=True)))
        op.label = node.op, node.device, scope.compiled, *settings
        op.commutes, calls = node.op == "AddN", any(value.HasField("func") for value in node.attr.values())
        handles = [one for arg in signature.input_arg if arg.type == _RESOURCE for one in named[arg.name]]
        resources = dict.fromkeys(one.source for one in handles)
        if signature.is_stateful:
            results += self._in_order(node, op, list(resources), scope)
        if signature.is_stateful or calls:
            body.stateful[node.name] = None if calls else set(resources)
            results += _asked_for(waits, body.stateful[node.name], body)
        elif "_acd_function_control_output" not in node.attr:
            results += map(body.op, waits)
        if node.op == "NextIteration":
            op.later = operands
        else:
            op.operands = [*operands, *results]

    def _apply(
        self, name: str, function: Any, captures: list[_Node], operands: list[_Node], scope: _Scope
    ) -> list[_Node]:
        """The results of a function that an op calls with arguments of its own choosing, as `Dataset.map` does."""
        inner = _Node(("function", name), [scope.path[-1], *operands])
        count = len(internals.definition(self.graph, function.name).signature.input_arg) - len(captures)
        given = [_Node(("argument", place), [inner]) for place in range(count)]
        return self._call(function, [*given, *captures], scope.within(inner))

    def _in_order(self, node: NodeDef, op: _Node, resources: list[_Node], scope: _Scope) -> list[_Node]:
        """The operands that place an op with state after the effects before it."""
        operands = [scope.path[-1]]
        for resource in resources or [None]:  # type: ignore[list-item]
            if resource in self.last_effect:
                # Two effects in one loop are not the same as two loops.
                shared = sum(
                    a is b for a, b in zip(scope.path, self._last_scope[resource].path, strict=False)
                )
                operands.append(_Node(("previous", shared), [self.last_effect[resource]]))
            if node.op not in internals.RESOURCE_READS:
                self.last_effect[resource], self._last_scope[resource] = op, scope
        if node.op.startswith(internals.RESOURCE_WRITES):
            self.written.update(resources[:1])
        if not scope.compiled:  # XLA ignores seeds, and has one sequence for all functions
            self.seeded |= any(node.attr[name].i for name in ("seed", "seed2") if name in node.attr)
        return operands


def _asked_for(waits: list[str], resources: set[_Node] | None, body: _Body) -> list[_Node]:
    """The control inputs of an op with state that its code asked for.

    TensorFlow adds others to keep the order of effects, and those depend on whether a call has taps.
    """

    def automatic(name: str) -> bool:
        if name not in body.stateful:
            return False
        theirs = body.stateful[name]
        return resources is None or theirs is None or resources == theirs or not resources.isdisjoint(theirs)

    return [body.op(name) for name in waits if not automatic(name)]


def _saved_by_branch(optional: _Node, scope: _Scope) -> Sequence[_Node] | None:
    """What a branch saved for its gradient. Branches share optionals, in pairs that a gradient tap changes."""
    chosen = optional.source
    if chosen.label != "chosen" or scope.branch is None or scope.branch + 1 >= len(chosen.operands):
        return None
    saved = chosen.operands[1 + scope.branch].source
    op = saved.operands[0] if saved.operands else saved
    return op.operands if isinstance(op.label, tuple) and op.label[0] == "OptionalFromValue" else None


def _by_argument(node: NodeDef, signature: Any, inputs: list[_Node]) -> Iterator[tuple[str, list[_Node]]]:
    start = 0
    for argument in signature.input_arg:
        count = node.attr[argument.number_attr].i if argument.number_attr else 1
        count = len(node.attr[argument.type_list_attr].list.type) if argument.type_list_attr else count
        yield argument.name, inputs[start : start + count]
        start += count


def _python_identity(value: object, depth: int = 4) -> Hashable:
    """Of what `tf.py_function` calls. Each trace may make that anew, so it is known by its code and what it holds."""

    def held(values: Iterable[object]) -> Hashable:
        return tuple(_python_identity(one, depth - 1) for one in values if depth)

    if isinstance(value, functools.partial):
        return held([value.func, *value.args, *value.keywords.items()])
    if inspect.ismethod(value):
        return value.__func__.__code__, id(value.__self__)
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value).nonlocals.values()
        return value.__code__, held([*closure, *(value.__defaults__ or ())])
    if isinstance(value, tuple):
        return held(value)
    if isinstance(value, int | float | str | bytes):
        return repr(value)
    return id(value) if callable(value) else type(value).__name__


def _digest(root: _Node, any_order: bool) -> int:
    """Each round tells loop variables apart by one more iteration, until that tells no more of them apart."""
    nodes = _sorted(root)
    cyclic = [node for node in nodes if node.later]
    digests: dict[_Node, int] = {}
    kinds = -1
    while True:
        previous, digests = digests, {}
        for node in nodes:
            operands = [digests[operand] for operand in node.operands]
            name = node.label[0] if isinstance(node.label, tuple) else node.label
            if name is None:
                digests[node] = operands[0]
            elif any_order and name == "AddN":
                digests[node] = sum(
                    digest
                    for digest, operand in zip(operands, node.operands, strict=True)
                    if not _is_zeros(operand)
                )
            elif any_order and name == "output" and node.operands[0].commutes:
                digests[node] = operands[0]
            elif node.commutes and name != "AddN":
                digests[node] = hash((node.label, *sorted(operands)))
            else:
                digests[node] = hash((node.label, *operands, *(previous.get(one, 0) for one in node.later)))
        before, kinds = kinds, len({digests[node] for node in cyclic})
        if kinds == before or not cyclic:
            return digests[root]


def _is_zeros(tensor: _Node) -> bool:
    """A gradient tap may add zeros to a sum."""
    ops = tensor.source.operands
    return bool(ops) and isinstance(ops[0].label, tuple) and ops[0].label[0] == "ZerosLike"


def _sorted(root: _Node) -> list[_Node]:
    """All that `root` comes from, each after its operands. Graphs are too deep for recursion."""
    done: dict[_Node, None] = {}
    starts = [root]
    while starts:
        waiting = [starts.pop()]
        while waiting:
            if waiting[-1] in done:
                waiting.pop()
            elif missing := [operand for operand in waiting[-1].operands if operand not in done]:
                waiting += missing
            else:
                starts += waiting[-1].later
                done[waiting.pop()] = None
    return list(done)

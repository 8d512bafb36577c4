"""What a trace can tell of shapes that it leaves unknown, and the ops that bring them to the host.

XLA knows a shape as it compiles, also where the trace has `None`, unless it depends on the data, as that of
`tf.boolean_mask` does. Those need an op that TensorFlow's MLIR bridge for TPUs rejects, so only they get it. In doubt
`depends_on_data` says yes, which is always safe to act on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from capture._core.spec import HIGHEST_RANK
from capture._tf import internals
from capture._tf.internals import Tensor

_DATA_SHAPED = ("Where", "Unique", "DynamicPartition", "NonMaxSuppression", "ListDiff", "XlaSetDynamic")
_CALLS = ("If", "Case", "While", "PartitionedCall", "TPUReplicatedInput")  # what they hold is not looked into
OF_SHAPE = {"Const", "Shape", "ShapeN", "Size", "Rank", "VariableShape"}
#: The name of the op that makes a TPU's gate, in a scope of its own.
HOST_GATE = "gate"
#: Integer arguments of ops that are elements, and never sizes.
_ELEMENTS = {
    *("x", "y", "a", "b", "t", "e", "input", "tensor", "value", "values", "params", "data", "updates"),
    *("item", "index", "indices", "segment_ids", "labels", "targets", "seed", "key", "counter", "alg"),
}

#: A tensor's own answer, or else the tensors any of which gives it a yes.
_Test = Callable[[Tensor], bool | Iterable[Tensor]]


def depends_on_data(tensor: Tensor) -> bool:
    return _search(tensor, _shape_rule)


def _shape_rule(tensor: Tensor) -> bool | Iterable[Tensor]:
    op, unknown = tensor.op, not tensor.shape.is_fully_defined()
    if op.type.startswith(_DATA_SHAPED) or (unknown and op.type.endswith(_CALLS)):
        return True
    if op.type == "Placeholder":
        if internals.is_outermost_compiled(op.graph):
            return False
        outer = internals.captured_by(tensor)
        # The gradient of a branch gets what the branch computed from a `cond`, which may change its shape.
        if outer is None or (unknown and internals.is_gradient_body(op.graph)):
            return unknown
        return [outer]
    if any(_search(given, _value_rule) for given in size_inputs(op)):
        return True
    inputs = [given for given in op.inputs if given.dtype != tf.resource]
    return [given for given in inputs if not _is_gate(given)] if op.type.endswith(_CALLS) else inputs


def _is_gate(tensor: Tensor) -> bool:
    """A loop or a branch that has a tap takes it as an input, but no shape of the user's depends on it."""
    while tensor.op.type == "Placeholder" and tf.is_symbolic_tensor(outer := internals.captured_by(tensor)):
        tensor = outer
    return internals.is_own(tensor.op) and tensor.op.name.endswith(f"/{HOST_GATE}")


def size_inputs(op: tf.Operation) -> list[Tensor]:
    """The inputs whose values may decide the shapes of the op's results."""
    arguments = op.op_def.input_arg
    if len(arguments) != len(op.inputs) or op.type.endswith(_CALLS):
        return []
    pairs = zip(arguments, op.inputs, strict=True)
    return [given for argument, given in pairs if given.dtype.is_integer and argument.name not in _ELEMENTS]


def _value_rule(tensor: Tensor) -> bool | Iterable[Tensor]:
    """Whether it is computed from anything but constants and shapes."""
    op = tensor.op
    if op.type in OF_SHAPE:
        return False
    if op.type == "Placeholder":
        outer = internals.captured_by(tensor)
        return True if outer is None else [outer]
    return True if op.op_def.is_stateful or not op.inputs else op.inputs


def _search(start: Tensor, rule: _Test) -> bool:
    """Depth first, with no recursion since graphs are deep. Each graph remembers the answers for its tensors."""

    def answers(tensor: Tensor) -> dict[str, bool]:
        return internals.notes(tensor.graph).setdefault(rule.__name__, {})  # type: ignore[no-any-return]

    path: list[tuple[Tensor, list[Tensor] | None]] = [(start, None)]
    while path:
        tensor, sources = path.pop()
        known = answers(tensor)
        if sources is not None:
            known[tensor.name] = any(answers(source)[source.name] for source in sources)
        elif tensor.name not in known:
            found = rule(tensor)
            known[tensor.name] = found is True
            if not isinstance(found, bool):
                sources = [source for source in found if tf.is_symbolic_tensor(source)]
                path += [(tensor, sources), *((source, None) for source in sources)]
    return answers(start)[start.name]


def shape_vectors(tensors: Sequence[Tensor], device_for: Callable[[Tensor], str | None]) -> list[Tensor]:
    """An int32 vector for each of the tensors whose shape is known only at run time."""
    shapes = []
    # One op each. With `ShapeN`, `auto_mixed_precision` would round all the tensors if it had rounded one.
    for tensor in (tensor for tensor in tensors if not tensor.shape.is_fully_defined()):
        with tf.device(device_for(tensor)):  # or the elements would be copied only to have their shape read
            shape = tf.raw_ops.Shape(input=tensor)
        shapes.append(shape if tensor.shape.rank is not None else _with_rank(shape))
    return shapes


def _with_rank(shape: Tensor) -> Tensor:
    return tf.concat([tf.shape(shape, tf.int32), shape, [0] * HIGHEST_RANK], 0)[: 1 + HIGHEST_RANK]

"""Which variables a traced step uses and writes, and its arguments as plain tensors."""

from __future__ import annotations

import functools
import gc
import json
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import tensorflow as tf
from google.protobuf import json_format

from capture._core.nests import Nest
from capture._core.record import Array
from capture._tf import internals
from capture._tf.internals import ConcreteFunction, Operation, Tensor

_UNREPRODUCIBLE = (
    "Random",
    "TruncatedNormal",
    "ParameterizedTruncatedNormal",
    "Multinomial",
    "PyFunc",
    "EagerPyFunc",
)


class Usage(NamedTuple):
    #: The `id` of each eager handle.
    used: frozenset[int]
    #: For the `id` of each that is written, the handle and the graph's tensor for it.
    written: dict[int, tuple[Tensor, Tensor]]


def usage_of(ops: Iterable[Operation]) -> Usage:
    """Of the handles of variables, among the inputs of these ops of one graph."""
    used, written, origins = set(), {}, None
    for op in ops:
        if any(given.dtype == tf.resource for given in op.inputs) and not internals.is_own(op):
            origins = origins or internals.eager_origins(op.graph)
            reads, writes = internals.resources_of(op)
            for tensor in (*reads, *writes):
                if (handle := origins.get(id(tensor))) is not None and internals.variable_spec(handle):
                    used.add(id(handle))
                    if tensor in writes:
                        written[id(handle)] = handle, tensor
    return Usage(frozenset(used), written)


def variables_of(function: ConcreteFunction, handles: frozenset[int]) -> list[tf.Variable]:
    """Those that have these handles, in the order in which they were made. A distributed variable counts once."""
    found = internals.variables_by_handle(function.graph.variables)
    if (
        not handles <= found.keys()
    ):  # a graph doesn't list those that only raw ops use, as some optimizers' do
        found = internals.variables_by_handle(gc.get_objects()) | found
    unique = {id(found[handle]): found[handle] for handle in handles & found.keys()}
    for token in internals.ordering_tokens(strategy_of(unique.values())):
        unique.pop(id(token), None)
    return sorted(unique.values(), key=lambda variable: internals.creation_order(components(variable)[0]))


def strategy_of(variables: Iterable[tf.Variable]) -> tf.distribute.Strategy:
    distributed = (one for one in variables if isinstance(one, tf.distribute.DistributedValues))
    return next((variable.distribute_strategy for variable in distributed), tf.distribute.get_strategy())


def components(variable: tf.Variable) -> Sequence[tf.Variable]:
    """Its copy on each of this process's replicas."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def read(variable: tf.Variable) -> list[Tensor]:
    """Its value, or each replica's where they may differ."""
    each = variable.synchronization == tf.VariableSynchronization.ON_READ
    return [internals.read(copy.handle, copy.dtype) for copy in components(variable)[: None if each else 1]]


def aggregation(variable: tf.Variable) -> Literal["sum", "mean", "first"]:
    kind = variable.aggregation
    return (
        "sum"
        if kind == tf.VariableAggregation.SUM
        else "mean"
        if kind == tf.VariableAggregation.MEAN
        else "first"
    )


def inspect_ops(function: ConcreteFunction) -> tuple[list[str], bool]:
    """The types of its ops whose results depend on more than their inputs, and whether XLA runs any of it."""
    bodies = [function.function_def, *function.graph.as_graph_def().library.function]
    types = {node.op for body in bodies for node in body.node_def if not internals.is_own(node)}
    compiled = any("_XlaMustCompile" in body.attr and body.attr["_XlaMustCompile"].b for body in bodies)
    return sorted(
        op for op in types if op.startswith(_UNREPRODUCIBLE)
    ), compiled or "TPUReplicateMetadata" in types


def is_number(dtype: tf.DType) -> bool:
    """Whether it can be NaN."""
    return bool(dtype.is_floating or dtype.is_complex)


def sums(tensors: Sequence[Tensor], results: Sequence[Tensor] = ()) -> Tensor:
    """One pass over each tensor, after which a NaN or Inf in it shows in its sum. Then 0 or NaN for each result.

    A finite result may add up to more than its type holds, as masked logits do.
    """
    tensors = [*tensors, *(tf.where(_is_finite(result), 0.0, math.nan) for result in results)]
    totals = [tf.reduce_sum(tf.cast(t, tf.float32) if t.dtype.size < 4 else t) for t in tensors]
    return tf.stack([tf.cast(tf.abs(t) if t.dtype.is_complex else t, tf.float32) for t in totals] or [0.0])


def _is_finite(tensor: Tensor) -> Tensor:
    parts = (tf.math.real(tensor), tf.math.imag(tensor)) if tensor.dtype.is_complex else (tensor,)
    wide = [tf.cast(part, tf.float32) if part.dtype.size < 2 else part for part in parts]
    return functools.reduce(tf.logical_and, [tf.reduce_all(tf.math.is_finite(part)) for part in wide])


def numbers_in(result: Nest) -> list[Tensor]:
    leaves = tf.nest.flatten(result, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and is_number(leaf.dtype)]


def encode(specs: Nest) -> str:
    """A nest of `tf.TypeSpec` and plain Python values as JSON. Raises `TypeError` for anything else."""
    leaves = tf.nest.flatten(specs, expand_composites=True)
    if any(isinstance(leaf, tf.TensorSpec) and leaf.dtype in (tf.resource, tf.variant) for leaf in leaves):
        raise TypeError("it takes an iterator, a dataset or a variable")
    try:
        return json.dumps(json_format.MessageToDict(internals.structure_coder.encode_structure(specs)))
    except internals.structure_coder.NotEncodableError:
        raise TypeError("it takes a Python object other than a number, a string or a container") from None


def decode(structure: str) -> Nest:
    empty = internals.structure_coder.encode_structure(None)
    return internals.structure_coder.decode_proto(json_format.Parse(structure, type(empty)()))


def filled(specs: Nest, arrays: Sequence[Array]) -> Nest:
    """The nest with a tensor for each `tf.TensorSpec`."""
    remaining = iter(arrays)
    leaves = [
        tf.constant(next(remaining), leaf.dtype) if isinstance(leaf, tf.TensorSpec) else leaf
        for leaf in tf.nest.flatten(specs, expand_composites=True)
    ]
    return tf.nest.pack_sequence_as(specs, leaves, expand_composites=True)

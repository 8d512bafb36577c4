"""The hidden taps that bring each training step's batch to the host, and the sums that show a NaN after it.

A Keras step gets its batch inside the graph, so there the taps are traced. A hand-written step is left as it is:
the host has its arguments, and calls a second function for the sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from capture._core.nests import Nest
from capture._core.replay import HIDDEN, BatchTensor, Sums
from capture._core.spec import CaptureMode, TapSpec
from capture._runtime.writes import Entry, EntryType, ValueKind, WriteGroup
from capture._tf import internals, pending, step_state
from capture._tf.internals import ConcreteFunction, Tensor
from capture._tf.payload import PendingTap
from capture._tf.step_state import Usage
from capture._tf.tapping import Tapper
from capture._tf.trace import current_target


def trace_step(tapper: Tapper, step: Callable[[Nest], Nest], data: Nest) -> Nest:
    """Traces `step(data)` for one replica, with the taps around it."""
    graph, target = internals.default_graph(), current_target(tapper.placement())
    specs = tf.nest.map_structure(
        lambda leaf: tf.type_spec_from_value(leaf) if tf.is_tensor(leaf) else leaf, data
    )
    try:
        structure = step_state.encode(((specs,), ()))
    except TypeError:  # the host then finds that the trace lacks the taps, and says so
        return step(data)
    tensors = [leaf for leaf in tf.nest.flatten(data, expand_composites=True) if isinstance(leaf, tf.Tensor)]
    pairs = zip(_batch_specs(structure, len(tensors)), tensors or [tf.constant(0)], strict=True)
    pending.add(target, [PendingTap(spec, CaptureMode(), EntryType.VALUE, tensor) for spec, tensor in pairs])
    data = tapper.written_before(data)
    start = len(graph.get_operations())
    result = step(data)

    usage = step_state.usage_of(graph.get_operations()[start:])
    written = _numbers(usage)
    written = [
        pair for pair in written if pair[0].device == target.device
    ] or written  # this replica's copies
    with internals.own_ops():
        values = [internals.read(inner, _dtype(handle)) for handle, inner in written]
        results = step_state.numbers_in(result)
        spec, nothing = _sums_spec([handle for handle, _ in written], usage), tf.constant(0.0)
    pending.add(
        target,
        [
            PendingTap(
                spec, CaptureMode(), EntryType.VALUE, nothing, lambda _: step_state.sums(values, results)
            )
        ],
    )
    return result


class HandWrittenStep:
    """The writes of a concrete function that the user's loop calls. Raises `TypeError` if there can be none."""

    def __init__(self, function: ConcreteFunction, usage: Usage) -> None:
        args, kwargs = function.structured_input_signature
        signature = (
            args,
            tuple((name, kwargs[name]) for name in function.function_type.parameters if name in kwargs),
        )
        leaves = tf.nest.flatten(signature)
        replicas = max(len(internals.replica_specs(leaf) or [leaf]) for leaf in [None, *leaves])
        #: For each replica, its write and the places of its tensors among the call's inputs.
        self.batches: list[tuple[WriteGroup, list[int]]] = []
        for replica in range(replicas):
            counter, own, places = itertools.count(), [], []
            for leaf in leaves:
                each = [
                    (spec, list(_places(spec, counter))) for spec in internals.replica_specs(leaf) or [leaf]
                ]
                spec, its_places = each[replica if len(each) > 1 else 0]
                own.append(spec)
                places += its_places
            structure = step_state.encode(tf.nest.pack_sequence_as(signature, own))
            dtypes = [function.inputs[place].dtype for place in places] or [tf.int32]
            self.batches.append((_group(_batch_specs(structure, len(places)), dtypes), places))

        handles = [handle for handle, _ in _numbers(usage)]
        self.sums = _group([_sums_spec(handles, usage)], [tf.float32])
        self.result_places = [
            n for n, result in enumerate(function.outputs) if step_state.is_number(result.dtype)
        ]

        def add_up(*results: Tensor) -> Tensor:
            return step_state.sums([internals.read(handle, _dtype(handle)) for handle in handles], results)

        specs = [tf.TensorSpec(None, function.outputs[place].dtype) for place in self.result_places]
        self.add_up = tf.function(add_up, autograph=False).get_concrete_function(*specs)


def _places(spec: object, counter: Iterator[int]) -> Iterator[int]:
    leaves = tf.nest.flatten(spec, expand_composites=True)
    return (next(counter) for leaf in leaves if isinstance(leaf, tf.TensorSpec))


def _dtype(handle: Tensor) -> tf.DType:
    spec = internals.variable_spec(handle)
    assert spec is not None
    return spec.dtype


def _numbers(usage: Usage) -> list[tuple[Tensor, Tensor]]:
    return [pair for pair in usage.written.values() if step_state.is_number(_dtype(pair[0]))]


def _spec(name: str, meaning: BatchTensor | Sums) -> TapSpec:
    return TapSpec(HIDDEN + name, watch=(0,), replay=meaning)


def _batch_specs(structure: str, count: int) -> list[TapSpec]:
    """A step that takes no tensor has one all the same, to carry its structure."""
    return [_spec(str(index), BatchTensor(structure, index, count)) for index in range(max(count, 1))]


def _sums_spec(handles: Sequence[Tensor], usage: Usage) -> TapSpec:
    return _spec("sums", Sums(tuple(map(id, handles)), usage.used))


def _group(specs: Sequence[TapSpec], dtypes: Sequence[tf.DType]) -> WriteGroup:
    return WriteGroup(
        tuple(
            Entry(
                spec, CaptureMode(), EntryType.VALUE, kind=ValueKind.DENSE, dtype=dtype.name, values=(index,)
            )
            for index, (spec, dtype) in enumerate(zip(specs, dtypes, strict=True))
        )
    )

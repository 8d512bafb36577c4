"""Asks XLA how many rows a compiled function will write, without running it for real.

The function is called inside another, which puts every variable back as it was and returns only the count that the
writes keep in `DeviceBuffer.needs`. So XLA drops all of the model that the count doesn't depend on. What is left is a
constant, or a loop that counts. Converting the graph once more takes about a fifth of the time of compiling it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._tf import internals
from capture._tf.device.buffer import DeviceBuffer, StorageType
from capture._tf.device.variables import Variable
from capture._tf.internals import ConcreteFunction, Tensor

#: XLA keeps these even if nothing uses their results, and each waits for another device.
_COMMUNICATING = (
    "Collective",
    "Nccl",
    "CrossReplica",
    "AllToAll",
    "XlaAllReduce",
    "XlaReduceScatter",
    "XlaSend",
    "XlaRecv",
)


def dry_run(function: ConcreteFunction, tensors: Sequence[Tensor], buffer: DeviceBuffer) -> Array | None:
    """For each `StorageType`, the rows of all the writes and of the largest, with every gate open.

    `tensors` are the function's arguments and captures. Returns `None` if it can't be run alone.
    """
    known: dict[DeviceBuffer, _DryRun | None] = internals.notes(function.graph).setdefault("dry runs", {})
    with tf.device(buffer.device), internals.without_op_callbacks(), internals.stop_recording():
        if buffer not in known:
            known[buffer] = _DryRun.of(function, buffer)
        try:
            return None if (run := known[buffer]) is None else run(tensors)
        except tf.errors.OpError:  # the real call gives the user that error, if it is the function's own
            return None


@dataclass(frozen=True)
class _DryRun:
    _count: ConcreteFunction
    #: By their places among the tensors, the variables of a buffer that stands in for the real one.
    _scratch: dict[int, Variable]

    @classmethod
    def of(cls, function: ConcreteFunction, buffer: DeviceBuffer) -> _DryRun | None:
        graph, twin = function.graph, buffer.duplicate(buffer.device)
        for rule in list(buffer.gates):
            twin.gate(rule).allocate(None, [1])
        twin.needs.assign(None, np.zeros((len(StorageType), 2), np.int64))
        twins = {id(ours.handle): theirs for ours, theirs in buffer.pairs(twin)}
        ours = {id(inner): twins[id(outer)] for outer, inner in graph.captures if id(outer) in twins}
        scratch = {place: ours[id(inner)] for place, inner in enumerate(graph.inputs) if id(inner) in ours}
        dtypes = {
            place: scratch[place].dtype if place in scratch else internals.variable_dtype(inner)
            for place, inner in enumerate(graph.inputs)
            if inner.dtype == tf.resource
        }
        needs = [place for place, variable in scratch.items() if variable is twin.needs]
        communicates = any(op.startswith(_COMMUNICATING) for op in internals.op_types(function))
        if communicates or not needs or any(dtype is None for dtype in dtypes.values()):
            return None

        def count(*tensors: Tensor) -> Tensor:
            before = {place: internals.read(tensors[place], dtype) for place, dtype in dtypes.items()}
            internals.call_unseen(function, tensors)
            counted = internals.read(tensors[needs[0]], tf.int64)
            for place, value in before.items():
                internals.assign(tensors[place], value)
            return counted

        specs = [tf.TensorSpec(inner.shape, inner.dtype) for inner in graph.inputs]
        return cls(
            tf.function(count, jit_compile=True, autograph=False).get_concrete_function(*specs), scratch
        )

    def __call__(self, tensors: Sequence[Tensor]) -> Array:
        given = [
            self._scratch[place].handle if place in self._scratch else tensor
            for place, tensor in enumerate(tensors)
        ]
        return np.asarray(internals.call_unseen(self._count, given)[0])

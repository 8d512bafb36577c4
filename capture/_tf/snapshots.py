"""TensorFlow's part in keeping steps: which variables a step uses, and the hidden taps of its batch and sums.

A Keras step gets its batch inside the graph, so there the taps are traced. A hand-written step gets only the tap of
its loss: the host has its arguments, and calls a second function for the sums. `_replay/keeper.py` decides what to hold
and to keep.
"""

from __future__ import annotations

import functools
import gc
import itertools
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.errors import CaptureError
from capture._core.nests import Nest
from capture._core.record import Array
from capture._core.spec import CaptureMode, TapSpec
from capture._hooks.attributes import Original
from capture._replay.backend import LOSS, Sums, TracedStep, batch_specs
from capture._replay.keeper import StepKeeper
from capture._runtime import Runtime
from capture._runtime.steps import StepSpan
from capture._runtime.writes import Entry, EntryType, ValueKind, WriteGroup
from capture._strategies.replicas import Placement
from capture._tf import internals, pending
from capture._tf.calls import Calls
from capture._tf.frames import FrameClassifier, TraceContext
from capture._tf.internals import ConcreteFunction, Operation, Tensor
from capture._tf.payload import PendingTap
from capture._tf.retracing import Retraces
from capture._tf.shares import encode, keyed
from capture._tf.tapping import Tapper
from capture._tf.trace import Trace, current_target

_UNREPRODUCIBLE = (
    "Random",
    "TruncatedNormal",
    "ParameterizedTruncatedNormal",
    "Multinomial",
    "PyFunc",
    "EagerPyFunc",
)
#: Variables of one shape with up to this many elements are summed by one op, which costs more than copying them.
_STACKED = 4096
_AGGREGATIONS: dict[tf.VariableAggregation, Literal["sum", "mean", "first"]] = {
    tf.VariableAggregation.SUM: "sum",
    tf.VariableAggregation.MEAN: "mean",
}
_NO_BATCH = (
    "Steps of {name!r} can't be kept for replay, because {cause}. Pass it the batch as tensors, and let it reach the "
    "model from outside."
)
_BACKWARD = re.compile(r"(^|/)(gradient_tape|gradients)/")
_NO_LOSS = (
    "replay= keeps a NaN in {name!r}, and can't notice its loss spikes, because it was traced before the session or "
    "uses tf.gradients. Make the tf.function inside the session, with a GradientTape."
)
_NO_TAPS = (
    "Steps of Keras can't be kept for replay here. Their function was traced earlier in another state, or a parameter "
    "server's workers run it. Call `compile` again inside the session, and use another strategy."
)


class _Step(NamedTuple):
    traced: TracedStep
    by_hand: _HandWrittenStep | None


class Snapshots:
    """Goes around each call of a function, and each op that writes a variable, in a session with `replay=`."""

    def __init__(
        self,
        runtime: Runtime,
        *,
        keeper: StepKeeper,
        frames: FrameClassifier,
        placement: Callable[[], Placement],
        calls: Calls,
        retraces: Retraces,
        is_loss_scale: Callable[[tf.Variable], bool],
    ) -> None:
        internals.require("replay")
        self._clock, self._warn = runtime.clock, runtime.diagnostics.warn
        self._keeper, self._frames, self._calls, self._retraces = keeper, frames, calls, retraces
        self._is_loss_scale, self._placement = is_loss_scale, placement
        self._usages: weakref.WeakKeyDictionary[ConcreteFunction, Usage] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[ConcreteFunction, _Step | None] = weakref.WeakKeyDictionary()

    def call(
        self, run: Original, function: ConcreteFunction, inputs: list[Tensor], captures: list[Tensor]
    ) -> Nest:
        if not tf.executing_eagerly():
            return run(function, inputs, captures)
        span = self._clock.here.steps
        step = self._step(function, span) if span is not None and span.mode in ("train", "eval") else None
        if step is None or span is None:
            self._keeper.note_writes(self._usage(function).written)
            return run(function, inputs, captures)
        traced, by_hand = step
        self._keeper.before_call(traced, span, internals.calling_function if by_hand else None)
        for replica, (group, places) in enumerate(by_hand.batches if by_hand else ()):
            self._calls.hand(span, replica, group, [inputs[place] for place in places] or [tf.constant(0)])
        try:
            results = run(function, inputs, captures)
        except Exception as error:
            if not isinstance(error, CaptureError | Warning | tf.errors.OutOfRangeError):
                self._keeper.after_error(span)
            raise
        if by_hand:
            flat = [leaf for leaf in tf.nest.flatten(results, expand_composites=True) if leaf is not None]
            numbers = [flat[place] for place in by_hand.result_places]
            self._calls.hand(
                span, 0, by_hand.sums, [run(by_hand.add_up, numbers, by_hand.add_up.captured_inputs)]
            )
        return results

    def tap_loss(self, loss: Tensor, _: object) -> None:
        if not tf.executing_eagerly() and self._frames.current() is TraceContext.REAL:
            placement = self._placement()
            if not placement.dispatched:
                pending.add(
                    current_target(placement), [PendingTap(LOSS, CaptureMode(), EntryType.VALUE, loss)]
                )

    def write(self, op: Original, resource: Tensor, *args: object, **kwargs: object) -> object:
        """Around an op that writes a variable."""
        if tf.executing_eagerly():
            self._keeper.note_writes([id(resource)])
        return op(resource, *args, **kwargs)

    def _usage(self, function: ConcreteFunction) -> Usage:
        if function not in self._usages:
            self._usages[function] = usage_of(function.graph.get_operations())
        return self._usages[function]

    def _step(self, function: ConcreteFunction, span: StepSpan) -> _Step | None:
        if function not in self._steps:
            if self._frames.current() is TraceContext.IDLE:
                return None
            self._steps[function] = self._describe(function, span)
        return self._steps[function]

    def _describe(self, function: ConcreteFunction, span: StepSpan) -> _Step | None:
        usage, name, by_hand = self._usage(function), function.graph.name, None
        taps = (self._retraces.choose(function).trace or Trace()).taps
        used = frozenset().union(*(spec.replay.used for spec in taps if isinstance(spec.replay, Sums)))
        # Most jobs never replay their validation, so what stands in the way of that is not worth a warning.
        warn = self._warn if span.mode == "train" else lambda _: None
        if not used:
            if not usage.used or name == "initialize_variables":
                return None
            if not span.marked:
                warn(_NO_TAPS)
                return None
            try:
                used, by_hand = usage.used, _HandWrittenStep(function, usage)
            except TypeError as cause:
                warn(_NO_BATCH.format(name=name, cause=cause))
                return None
            if LOSS not in taps and any(_BACKWARD.search(op.name) for op in function.graph.get_operations()):
                warn(_NO_LOSS.format(name=name))
        variables, ops = variables_of(function, used), internals.op_types(function)
        traced = TracedStep(
            identity=(name, used, frozenset(usage.written)),
            variables=variables,
            written={index for index, one in enumerate(variables) if usage.written.keys() & one.keys},
            loss_scales={index for index, one in enumerate(variables) if self._is_loss_scale(one.variable)},
            unreproducible=sorted(op for op in ops if op.startswith(_UNREPRODUCIBLE)),
            compiled="TPUReplicateMetadata" in ops or internals.has_compiled_code(function),
        )
        return _Step(traced, by_hand)


def trace_step(tapper: Tapper, step: Callable[[Nest], Nest], data: Nest) -> Nest:
    """Traces `step(data)` for one replica, with the taps around it."""
    graph, target = internals.default_graph(), current_target(tapper.placement())
    specs = tf.nest.map_structure(
        lambda leaf: tf.type_spec_from_value(leaf) if tf.is_tensor(leaf) else leaf, data
    )
    try:
        structure = encode(((specs,), ()))
    except TypeError:  # the host then finds that the trace lacks the taps, and says so
        return step(data)
    tensors = [leaf for leaf in tf.nest.flatten(data, expand_composites=True) if isinstance(leaf, tf.Tensor)]
    pairs = zip(batch_specs(structure, len(tensors)), tensors or [tf.constant(0)], strict=True)
    pending.add(target, [PendingTap(spec, CaptureMode(), EntryType.VALUE, tensor) for spec, tensor in pairs])
    data = tapper.written_before(data)
    start = len(graph.get_operations())
    result = step(data)
    if internals.will_be_discarded(graph):
        return result

    usage = usage_of(graph.get_operations()[start:])
    written = _numbers(usage)
    # This replica's copies.
    written = [pair for pair in written if pair[0].device == target.device] or written
    with internals.own_ops():
        values = [internals.read(inner, _dtype(handle)) for handle, inner in written]
        results, keys = numbers_in(result), [key for key, leaf in keyed(result) if numbers_in(leaf)]
        spec, nothing = _sums_spec([handle for handle, _ in written], usage, keys), tf.constant(0.0)
    tap = PendingTap(spec, CaptureMode(), EntryType.VALUE, nothing, lambda _: _sums(values, results))
    pending.add(target, [tap])
    return result


class _HandWrittenStep:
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
            structure = encode(tf.nest.pack_sequence_as(signature, own))
            dtypes = [function.inputs[place].dtype for place in places] or [tf.int32]
            self.batches.append((_group(batch_specs(structure, len(places)), dtypes), places))

        handles = [handle for handle, _ in _numbers(usage)]
        self.result_places = [n for n, result in enumerate(function.outputs) if is_number(result.dtype)]
        keys = [key for key, leaf in keyed(function.structured_outputs) if leaf is not None]
        self.sums = _group([_sums_spec(handles, usage, [keys[n] for n in self.result_places])], [tf.float32])

        def add_up(*results: Tensor) -> Tensor:
            return _sums([internals.read(handle, _dtype(handle)) for handle in handles], results)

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
    return [pair for pair in usage.written.values() if is_number(_dtype(pair[0]))]


def _sums_spec(handles: Sequence[Tensor], usage: Usage, results: Sequence[str]) -> TapSpec:
    return Sums(tuple(map(id, handles)), usage.used, tuple(results)).spec()


def _group(specs: Sequence[TapSpec], dtypes: Sequence[tf.DType]) -> WriteGroup:
    return WriteGroup(
        tuple(
            Entry(
                spec, CaptureMode(), EntryType.VALUE, kind=ValueKind.DENSE, dtype=dtype.name, values=(index,)
            )
            for index, (spec, dtype) in enumerate(zip(specs, dtypes, strict=True))
        )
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


class Variable:
    """A `tf.Variable` as replay needs it. A distributed one counts once, and has a copy on each local replica."""

    def __init__(self, variable: tf.Variable) -> None:
        self.variable, self.name = variable, variable.name.partition(":")[0]
        self.size: int = variable.shape.num_elements() or 0
        self.trainable: bool = variable.trainable
        self.aggregation: Literal["sum", "mean", "first"] = _AGGREGATIONS.get(variable.aggregation, "first")
        self.per_replica: bool = variable.synchronization == tf.VariableSynchronization.ON_READ
        self.copies = variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]
        self.keys = [id(copy.handle) for copy in self.copies]

    def hold(self) -> list[Tensor]:
        return [
            internals.read(copy.handle, copy.dtype) for copy in self.copies[: None if self.per_replica else 1]
        ]

    def read(self) -> list[Array]:
        return [internals.as_array(value).copy() for value in self.hold()]

    def write(self, values: Sequence[Array]) -> None:
        if len(values) not in (1, len(self.copies)):
            combine = {"sum": np.sum, "mean": np.mean}.get(self.aggregation)
            values = [combine(values, axis=0).astype(values[0].dtype) if combine else values[0]]  # type: ignore[operator]
        is_total = self.per_replica and len(values) == 1 and self.aggregation == "sum"
        for place, copy in enumerate(self.copies):
            value = values[place % len(values)]
            internals.assign(copy.handle, tf.constant(value * 0 if place and is_total else value, copy.dtype))


def variables_of(function: ConcreteFunction, handles: frozenset[int]) -> list[Variable]:
    """Those that have these handles, in the order in which they were made."""
    found = internals.variables_by_handle(function.graph.variables)
    if not handles <= found.keys():
        # A graph doesn't list those that only raw ops use, as some optimizers' do.
        found = internals.variables_by_handle(gc.get_objects()) | found
    unique = {id(found[handle]): found[handle] for handle in handles & found.keys()}
    for token in internals.ordering_tokens(strategy_of(unique.values())):
        unique.pop(id(token), None)
    return sorted(map(Variable, unique.values()), key=lambda one: internals.creation_order(one.copies[0]))


def strategy_of(variables: Iterable[tf.Variable]) -> tf.distribute.Strategy:
    distributed = (one for one in variables if isinstance(one, tf.distribute.DistributedValues))
    return next((variable.distribute_strategy for variable in distributed), tf.distribute.get_strategy())


def is_number(dtype: tf.DType) -> bool:
    """Whether it can be NaN."""
    return bool(dtype.is_floating or dtype.is_complex)


def _sums(tensors: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    """One pass over each tensor, after which a NaN or Inf in it shows in its sum. Then 0 or NaN for each result.

    A finite result may add up to more than its type holds, as masked logits do.
    """
    tensors = [*tensors, *(tf.where(_is_finite(result), 0.0, math.nan) for result in results)]
    alike: dict[object, list[int]] = {}
    for place, tensor in enumerate(tensors):
        small = tensor.shape.is_fully_defined() and tensor.shape.num_elements() <= _STACKED
        stacks = small and tensor.dtype.size > 1  # few ops have kernels for float8
        alike.setdefault((tensor.dtype, *tensor.shape) if stacks else place, []).append(place)
    groups = sorted(alike.values(), key=len)
    single = [_total(tensors[group[0]], None) for group in groups if len(group) == 1]
    totals = [tf.stack(single)] if single else []
    for group in groups[len(single) :]:
        stacked = tf.stack([tensors[place] for place in group])
        totals.append(_total(stacked, list(range(1, stacked.shape.rank))))
    order = np.argsort([place for group in groups for place in group])
    return tf.gather(tf.concat(totals, 0), order) if totals else tf.zeros(1)


def _total(tensor: Tensor, axes: list[int] | None) -> Tensor:
    total = tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor
    total = total if axes == [] else tf.reduce_sum(total, axes)
    return tf.cast(tf.abs(total) if total.dtype.is_complex else total, tf.float32)


def _is_finite(tensor: Tensor) -> Tensor:
    parts = (tf.math.real(tensor), tf.math.imag(tensor)) if tensor.dtype.is_complex else (tensor,)
    wide = [tf.cast(part, tf.float32) if part.dtype.size < 2 else part for part in parts]
    return functools.reduce(tf.logical_and, [tf.reduce_all(tf.math.is_finite(part)) for part in wide])


def numbers_in(result: Nest) -> list[Tensor]:
    leaves = tf.nest.flatten(result, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and is_number(leaf.dtype)]

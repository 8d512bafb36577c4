"""How large the arrays of a buffer are. XLA can't grow them, so the host must choose before a call.

The trace tells what a step writes if it has no loop and no unknown axis. Otherwise a dry run does, or failing that a
guess, which what the steps really write then corrects. `calls` asks, and `buffer_reader` allocates.
"""

from __future__ import annotations

import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.spec import HIGHEST_RANK
from capture._runtime.drain import DRAIN_BYTES
from capture._tf import internals
from capture._tf.buffer import ROW, DeviceBuffer, StorageType, whole_rows
from capture._tf.internals import ConcreteFunction, Graph, Tensor
from capture._tf.shapes import OF_SHAPE, depends_on_data, size_inputs
from capture._tf.trace import Demand, own_trace
from capture._tf.variables import Variable

#: Among the places of a graph's inputs, stands for a variable, a random number or a shape that depends on the data.
_DATA = -1

#: For `buffer="auto"`: the least for writes whose size is only guessed, and the most for any.
_LEAST_BYTES, _MOST_BYTES = 16 << 20, 1 << 30
_MOST_ROWS = 1 << 29  # a head is an int32
_GUESS = 256  # for an unknown axis or loop, when the inputs give no hint
_REMEMBERED = 256
_HANDLES = (tf.resource, tf.variant)
#: XLA keeps these even if nothing uses their results, and each waits for another device.
_COMMUNICATING = ("Collective", "Nccl", "CrossReplica", "AllToAll")
_COMMUNICATING_IN_XLA = ("XlaAllReduce", "XlaReduceScatter", "XlaSend", "XlaRecv")


class SizeArguments(NamedTuple):
    """What the size of a compiled function's writes depends on, apart from constants and the shapes of its inputs."""

    #: The places of those scalars and integer vectors, among its inputs and captures.
    places: tuple[int, ...] = ()
    #: The lengths of its loops depend on more, so only a run can tell them.
    depend_on_data: bool = False


def size_arguments(function: ConcreteFunction, demands: Iterable[Demand]) -> SizeArguments:
    """Of a function that makes these writes."""
    if all(demand.is_exact for demand in demands):
        return SizeArguments()
    notes, inputs = internals.notes(function.graph), function.graph.inputs
    if "size arguments" not in notes:
        loops = _of_loops(function.graph) if any(demand.loops for demand in demands) else set()
        small = {place for place in loops - {_DATA} if _is_small(inputs[place])}
        # A shape's vector has a known length. A batch of labels, which changes at every step, mostly has not.
        sizes = {
            place
            for place, tensor in enumerate(inputs)
            if _is_small(tensor) and (tensor.shape.num_elements() or math.inf) <= HIGHEST_RANK
        }
        sizes = sizes and sizes & _of_shapes(function.graph)
        notes["size arguments"] = SizeArguments(tuple(sorted(small | sizes)), small != loops)
    return notes["size arguments"]  # type: ignore[no-any-return]


def _is_small(tensor: Tensor) -> bool:
    rank, dtype = tensor.shape.rank, tensor.dtype
    return bool((rank == 0 and (dtype.is_floating or dtype.is_bool)) or (rank in (0, 1) and dtype.is_integer))


def _of_shapes(graph: Graph) -> set[int]:
    """The places of the inputs whose values decide a shape that the trace doesn't know."""
    deciding = []
    for op in graph.get_operations():
        if internals.is_own(op):
            continue
        if not all(tensor.shape.is_fully_defined() for tensor in op.outputs):
            deciding += size_inputs(op)
        inner, first = _inner_graphs(op)
        deciding += [op.inputs[first + place] for one in inner for place in _of_shapes(one) - {_DATA}]
    return _sources(graph, deciding)


def _of_loops(graph: Graph) -> set[int]:
    """The places of the inputs that decide how often the graph's loops run. Only a stateful op can hold a tap."""
    found: set[int] = set()
    for op in graph.get_operations():
        inner, first = _inner_graphs(op) if op.op_def.is_stateful and not internals.is_own(op) else ([], 0)
        places = {place if place == _DATA else first + place for one in inner for place in _of_loops(one)}
        if op.type == "While":
            condition = internals.loop_condition(op)
            new = places | _sources(condition, condition.outputs)
            while new:  # and the loop's variables from which those are computed
                places |= new
                new = _sources(inner[0], [inner[0].outputs[place] for place in new - {_DATA}]) - places
        elif first and any(other.type == "While" for one in inner for other in one.get_operations()):
            places.add(0)  # which chooses the branch
        found |= places & {_DATA} | _sources(graph, [op.inputs[place] for place in places - {_DATA}])
    return found


def _inner_graphs(op: tf.Operation) -> tuple[list[Graph], int]:
    """Those that a call, a branch or a loop runs, and the place of the op's input that is their first."""
    if op.type.endswith("PartitionedCall"):
        return [internals.callee_of(op)], 0
    return internals.branches(op), int(op.type.endswith(("If", "Case")))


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


class RowsNeeded(NamedTuple):
    """The rows that one step writes to one array."""

    rows: int = 0
    largest: int = 0  # by one op
    exact: bool = True  # or else guessed


class ArraySize(NamedTuple):
    capacity: int = 0
    spare: int = 0


class BufferSize(NamedTuple):
    """All of a buffer's shapes that XLA compiles for, but the gates'."""

    arrays: dict[StorageType, ArraySize]
    cursor: int


def alike(sizes: Sequence[BufferSize]) -> list[BufferSize]:
    """Sizes that are at least these, and the same for each array that the buffers share. Either all change or none."""
    most: dict[StorageType, ArraySize] = {}
    for storage, size in (pair for one in sizes for pair in one.arrays.items()):
        most[storage] = ArraySize(*map(max, size, most.get(storage, size)))
    cursor = max(size.cursor for size in sizes)
    if all(size.cursor == cursor and size.arrays.items() <= most.items() for size in sizes):
        return list(sizes)
    log = most[StorageType.LOG]
    most[StorageType.LOG] = log._replace(capacity=log.capacity + 1)
    return [BufferSize({storage: most[storage] for storage in size.arrays}, cursor) for size in sizes]


def communicates(function: ConcreteFunction) -> bool:
    """Whether it has an op that waits for another device."""
    return any(op.startswith(_COMMUNICATING + _COMMUNICATING_IN_XLA) for op in internals.op_types(function))


def rows_in(nbytes: int, storage: StorageType) -> int:
    return nbytes // (ROW * storage.dtype.itemsize)


DRAIN_ROWS = [rows_in(DRAIN_BYTES, storage) for storage in StorageType]


#: For each array that is written to.
Needs = dict[StorageType, RowsNeeded]


class Estimate:
    """The most that one run of some compiled code writes to one buffer, for all the arguments that it has had.

    The trace tells that where it has no loop and no unknown axis. Else a dry run does, or failing that a guess.
    """

    def __init__(self, demands: Counter[Demand], arguments: SizeArguments, *, outer_loops: int = 0) -> None:
        self._demands = [
            (one._replace(loops=max(one.loops - outer_loops, 0)), n) for one, n in demands.items()
        ]
        self.exact = all(demand.is_exact for demand, _ in self._demands)
        self._arguments, self.depends_on_data = arguments
        # A smaller input writes no more, unless it makes a loop longer.
        self._suffices: Callable[[Any, Any], bool] = (
            operator.eq if any(demand.loops for demand, _ in self._demands) else _within
        )
        #: It has needed no guess, or a call has been measured since the first.
        self.trusted, self._guessed = True, False
        self.needs: Needs = _guess(self._demands, ()) if self.exact else {}
        #: The part of them that the arguments foretold. Unlike what the drain learns, it changes at no chance moment.
        self.foreseen = self.needs
        #: It has had to guess the size of a batch that no argument shows, and no record has told that yet.
        self.blind = False
        self._batch = _GUESS
        #: The shapes, and the values of `_arguments`, that `needs` is enough for.
        self._covered: tuple[tuple[Any, Any], ...] = ()
        self._lock = threading.Lock()

    def cover(self, tensors: Sequence[Tensor], dry_run: Callable[[], Array | None]) -> Needs:
        """Its `needs`, once they are enough for a run with these arguments."""
        if self.exact:
            return self.needs
        shapes = [internals.shape_of(t) for t in tensors if t.dtype not in _HANDLES]
        values = [tensors[place].numpy().tobytes() for place in self._arguments]
        if not any(values == theirs and self._suffices(shapes, larger) for larger, theirs in self._covered):
            counted = dry_run()
            if counted is None:
                self.trusted, self._guessed = self.trusted and self._guessed, True
                self.blind = self.blind or (not self._covered and not any(shapes))
                self._foresee(_guess(self._demands, shapes if any(shapes) else [(self._batch,)]))
            else:
                # A dry run takes each branch that its data chooses, and another run may take the other.
                branches = _guess([pair for pair in self._demands if pair[0].in_branch], shapes)
                rows = zip(StorageType, counted.tolist(), strict=True)
                found = {s: RowsNeeded(row[0], row[1], not self.depends_on_data) for s, row in rows if row[0]}
                self._foresee(total_needs([found, branches]))
            # A new tuple, since other threads may be reading it.
            self._covered = ((shapes, values), *self._covered[:_REMEMBERED])
        return self.needs

    def learn(self, written: Needs, steps: int, batch: int = 0) -> None:
        """Takes what this many steps wrote, or would have with room, and the longest unknown first axis in it."""
        if self.exact:
            return
        with self._lock:
            if self.blind and batch:
                # Guessed again, since taps that these steps didn't record need room too.
                self.blind, self._batch = False, min(batch, _GUESS)
                self.needs = self.foreseen = _guess(self._demands, [(self._batch,)])
            each = {s: RowsNeeded(-(-need.rows // steps), need.largest) for s, need in written.items()}
            self.needs = largest_needs([self.needs, each])

    def _foresee(self, least: Needs) -> None:
        with self._lock:
            self.needs, self.foreseen = (largest_needs([own, least]) for own in (self.needs, self.foreseen))


def largest_needs(parts: Iterable[Needs]) -> Needs:
    """What suffices for any one of several runs."""
    needs: Needs = {}
    for storage, need in (pair for part in parts for pair in part.items()):
        rows, largest, exact = needs.get(storage, need)
        needs[storage] = RowsNeeded(max(rows, need.rows), max(largest, need.largest), exact and need.exact)
    return needs


def total_needs(parts: Iterable[Needs]) -> Needs:
    """What several runs need together."""
    needs: Needs = {}
    for part in parts:
        add_needs(needs, part)
    return needs


def add_needs(needs: Needs, more: Needs) -> None:
    for storage, need in more.items():
        rows, largest, exact = needs.get(storage, RowsNeeded())
        needs[storage] = RowsNeeded(rows + need.rows, max(largest, need.largest), exact and need.exact)


def bytes_of(needs: Needs) -> int:
    return sum(need.rows * ROW * storage.dtype.itemsize for storage, need in needs.items())


def size_for(
    storage: StorageType, need: RowsNeeded, steps: int, present: ArraySize, limit: int | None
) -> ArraySize:
    """The size that suits a call of this many recorded steps. `limit` is the session's `buffer`."""
    least, rows = rows_in(_LEAST_BYTES, storage), need.rows * steps
    chosen = limit is not None and storage is not StorageType.LOG  # headers don't count against it
    most = rows_in(limit if limit is not None and chosen else _MOST_BYTES, storage)
    if storage is StorageType.SCANNED:  # a tap that keeps only statistics must never lack room
        chosen, most = False, _MOST_ROWS
    if need.exact:
        wanted = ArraySize(rows + DRAIN_ROWS[storage], need.largest)
    elif chosen:
        wanted = ArraySize(most, most)
    else:
        capacity = max(least, rows + rows // 2 + DRAIN_ROWS[storage])
        wanted = ArraySize(
            capacity, need.largest if storage is StorageType.LOG else max(least, 2 * need.largest)
        )
    # Each new size makes XLA compile again, so it grows in leaps.
    return ArraySize(
        *(
            now if new <= now else min(max(new, 2 * now), most)
            for now, new in zip(present, wanted, strict=True)
        )
    )


def _guess(demands: Iterable[tuple[Demand, int]], shapes: Sequence[tuple[int, ...]]) -> Needs:
    """With unknown axes and loops as long as the axes of the arguments."""
    batch = max((shape[0] for shape in shapes if shape), default=_GUESS)
    other = max((extent for shape in shapes for extent in shape[1:]), default=_GUESS)
    parts = []
    for demand, times in demands:
        rows = whole_rows(sum(t.elements * batch**t.batches * other**t.others for t in demand.terms))
        parts.append({demand.storage: RowsNeeded(times * rows * other**demand.loops, rows, demand.is_exact)})
    return total_needs(parts)


def _within(shapes: list[tuple[int, ...]], larger: list[tuple[int, ...]]) -> bool:
    """A smaller batch, as an epoch's last is, writes no more."""
    return shapes == larger or all(
        len(own) == len(other) and all(map(operator.le, own, other))
        for own, other in zip(shapes, larger, strict=True)
    )


def dry_run(function: ConcreteFunction, tensors: Sequence[Tensor], buffer: DeviceBuffer) -> Array | None:
    """For each `StorageType`, the rows of all the writes and of the largest, with every gate open.

    `tensors` are the function's arguments and captures. Returns `None` if it can't be run alone.

    The function is called inside another, which puts every variable back as it was and returns only the count that the
    writes keep in `DeviceBuffer.needs`. So XLA drops all of the model that the count doesn't depend on. What is left is
    a constant, or a loop that counts. Converting the graph once more takes about a fifth of the time of compiling it.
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
        graph = function.graph
        duplicates: dict[int, Variable] = {}
        for one in own_trace(graph).buffers:  # a program may have several replicas in it
            duplicate = one.duplicate(one.device)
            for rule in list(one.gates):
                duplicate.gate(rule).allocate(None, [1])
            duplicates |= {id(ours.handle): theirs for ours, theirs in one.pairs(duplicate)}
        counter = duplicates[id(buffer.needs.handle)]
        counter.assign(None, np.zeros((len(StorageType), 2), np.int64))
        ours = {
            id(inner): duplicates[id(outer)] for outer, inner in graph.captures if id(outer) in duplicates
        }
        scratch = {place: ours[id(inner)] for place, inner in enumerate(graph.inputs) if id(inner) in ours}
        held: dict[int, Any] = {
            place: scratch.get(place) or internals.variable_spec(inner)
            for place, inner in enumerate(graph.inputs)
            if inner.dtype == tf.resource
        }
        needs = [place for place, variable in scratch.items() if variable is counter]
        if communicates(function) or not needs or any(one is None for one in held.values()):
            return None

        def count(*tensors: Tensor) -> Tensor:
            before = {place: internals.read(tensors[place], one.dtype) for place, one in held.items()}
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

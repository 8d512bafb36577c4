"""What `capture` knows of a traced graph: where its taps write, and what they need of the host whenever it runs.

Each write that is traced adds to the `Trace` of its graph and of those around it. A trace outlives its session, so
`calls` reads it at each call, and `retracing` to learn whether it has the taps that a later session wants.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._core.spec import CaptureMode, TapSpec
from capture._hooks import features
from capture._hooks.features import Feature
from capture._runtime.writes import Entry, WriteLayout
from capture._tf import internals
from capture._tf.buffer import DeviceBuffer, ReplicatedBuffer, StorageType
from capture._tf.internals import ConcreteFunction, Graph, Tensor
from capture._tf.queue import HostQueue
from capture._tf.variables import Variable, host_of, outside_traces

_eager: dict[tuple[Any, ...], Any] = {}
_making = threading.Lock()
_KEY = "trace"
#: A mark of a trace that any session must trace again, even the one in which it was made.
INCOMPLETE = object()
_UNTAPPED = "it is in a graph that was built before the session opened. Build it inside the session."
_untapped_datasets: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Target:
    """Where the taps being traced write to: one replica's queue and buffer, or on a TPU those of all cores."""

    queues: tuple[HostQueue, ...]
    buffers: tuple[DeviceBuffer, ...]  # none outside XLA
    device: str  # where the replica computes
    replicated: bool
    dispatched: bool  # a coordinator chooses the machine, so the trace must name none

    @property
    def compiled(self) -> bool:
        return bool(self.buffers)

    @property
    def calls_python(self) -> bool:
        return not (self.compiled or self.dispatched) and internals.is_local(self.queues[0].device)

    def host(self, queue: HostQueue) -> str:
        return host_of("") if self.dispatched else queue.device

    def device_for(self, tensor: Tensor) -> str | None:
        """Where to work on a tensor, so that only the result crosses to the host."""
        if self.compiled:
            return None
        if tensor.dtype in (tf.int32, tf.string):  # TensorFlow keeps these in the host's memory
            return self.host(self.queues[0])
        return None if self.dispatched else internals.device_of(tensor) or self.device

    def gpu_of(self, tensor: Tensor) -> str | None:
        """The GPU on which it is computed, where the trace can name that and may make variables as it runs."""
        if self.dispatched or self.queues[0].graph is not None:
            return None
        device = internals.device_of(tensor) or self.device
        return device if internals.is_gpu(device) else None

    def handle(self, choose: Callable[[DeviceBuffer], Variable]) -> Tensor:
        """The handle by which compiled code reaches a variable of its own buffer."""
        handles = [choose(buffer).handle for buffer in self.buffers]
        return internals.reachable(internals.tpu_handle(handles) if self.replicated else handles[0])

    def read(self, choose: Callable[[DeviceBuffer], Variable]) -> Tensor:
        return choose(self.buffers[0]).traced(self.handle(choose))


def current_target(placement: Any) -> Target:
    """The target for a `strategies` placement in the graph being built."""
    compiled = placement.replicated or internals.in_xla()
    known: dict[Any, Target] = internals.notes(internals.default_graph()).setdefault("targets", {})
    if (placement, compiled) not in known:
        homes = [(home.replica, _full_name(home.device)) for home in placement.homes]
        if internals.compiles_replicas_together():  # in a program that reaches only the default device
            homes = [(replica, _full_name("")) for replica, _ in homes]
        queues = tuple(_shared(HostQueue, replica, host_of(device)) for replica, device in homes)
        kind = ReplicatedBuffer if placement.replicated else DeviceBuffer
        buffers = tuple(_shared(kind, *home) for home in homes) if compiled else ()
        known[placement, compiled] = Target(
            queues, buffers, homes[0][1], placement.replicated, placement.dispatched
        )
    return known[placement, compiled]


def _full_name(device: str | None) -> str:
    with outside_traces(device):
        return str(internals.new_handle(tf.float32, ()).device)


def _shared(kind: type[HostQueue | DeviceBuffer], replica: int, device: str) -> Any:
    """The one that all traces use for this replica on this device."""
    with _making, outside_traces(device):
        if tf.executing_eagerly():
            known, context = _eager, internals.eager_context_id()
        else:
            known, context = internals.notes(internals.default_graph()).setdefault("resources", {}), 0
        key = (kind, replica, device, context)
        if key not in known or known[key].invalidated:
            known[key] = kind(replica)
        return known[key]


@dataclass(frozen=True)
class Rewrite:
    """A mark of a trace in which a watch has changed the user's ops, as by running an LSTM's cell step by step."""

    #: Makes the same change to another trace, with no taps.
    redo: Callable[[], AbstractContextManager[object]]


class Term(NamedTuple):
    """A size that is known while tracing, and what multiplies it at run time."""

    elements: int
    batches: int  # unknown first axes
    others: int  # other unknown axes


class Demand(NamedTuple):
    """One op that writes to a buffer."""

    storage: StorageType
    terms: tuple[Term, ...]
    loops: int = 0  # around it
    in_branch: bool = False

    @property
    def is_exact(self) -> bool:
        return not self.loops and not any(term.batches or term.others for term in self.terms)


@dataclass(frozen=True, eq=False)
class CompiledCall:
    """A graph's call of compiled code, which a prologue precedes."""

    number: int
    function: ConcreteFunction
    #: Its arguments and captures, with `None` for those that the prologue passes.
    tensors: tuple[Tensor | None, ...]
    buffer: DeviceBuffer
    demands: Counter[Demand]


@dataclass
class BufferUsage:
    rules: set[SamplingRule] = field(default_factory=set)
    demands: Counter[Demand] = field(default_factory=Counter)
    #: The writes of one call under each rule, or `None` if only stamps can tell them from the next call's.
    writes: Counter[SamplingRule] | None = field(default_factory=Counter)


@dataclass
class Epilogue:
    """What compiled code leaves to be done outside XLA each time that it has run."""

    rules: dict[Target, set[SamplingRule]] = field(default_factory=dict)  # of its writes
    ticks: list[Target] = field(default_factory=list)  # one for each step that it ends
    #: The compiled code is a region of this graph, as on a TPU, and not the whole of its function.
    inline: bool = False


@dataclass(eq=False)
class Trace:
    queues: dict[HostQueue, set[SamplingRule]] = field(default_factory=dict)
    buffers: dict[DeviceBuffer, BufferUsage] = field(default_factory=dict)
    layouts: set[WriteLayout] = field(default_factory=set)
    #: Each with the number of loops around it. Their writes are not among the demands on `buffers`.
    calls: Counter[tuple[CompiledCall, int]] = field(default_factory=Counter)
    #: The taps that it records, and in what form.
    taps: dict[TapSpec, CaptureMode] = field(default_factory=dict)
    #: By replica, the taps of one call in order, or `None` if that is only known at run time.
    reaches: dict[int, list[Entry] | None] = field(default_factory=dict)
    #: The writes that each call is sure to make if their rule lets them, with their replicas.
    sure: set[tuple[int, SamplingRule, WriteLayout]] = field(default_factory=set)
    #: The taps that it reached and left out, each with the cause and the fix.
    missed: dict[str, str] = field(default_factory=dict)
    ticks: bool = False  # it counts its steps on the clocks of its queues
    callbacks: bool = False
    #: Stand for the session that traced a step in it, and for the watches that it had then.
    marks: set[object] = field(default_factory=set)
    muted: bool = False  # its gates stay shut
    #: Left to whoever calls this graph. It is no part of what `absorb` takes.
    epilogue: Epilogue | None = None

    @property
    def resources(self) -> list[HostQueue | DeviceBuffer]:
        return [*self.queues, *self.buffers]

    def lacks(self, wanted: Mapping[TapSpec, CaptureMode]) -> set[str]:
        """The taps that it doesn't have, or not in a form from which the host can make the wanted one."""

        def serves(traced: CaptureMode | None, form: CaptureMode) -> bool:
            whole = traced is not None and not traced.reduced and traced.examples == form.examples
            return whole or traced == form

        return {spec.name for spec, form in wanted.items() if not serves(self.taps.get(spec), form)}

    def absorb(self, other: Trace, *, loops: int, in_branch: bool, certain: bool) -> None:
        """Takes in a trace that runs inside this one: exactly once if `certain`."""
        for queue, rules in other.queues.items():
            self.queues.setdefault(queue, set()).update(rules)
        for buffer, usage in other.buffers.items():
            own = self.buffers.setdefault(buffer, BufferUsage())
            own.rules |= usage.rules
            known = certain and own.writes is not None and usage.writes is not None
            own.writes = own.writes + usage.writes if known else None  # type: ignore[operator]
            for demand, times in usage.demands.items():
                inside = demand._replace(loops=demand.loops + loops, in_branch=demand.in_branch or in_branch)
                own.demands[inside] += times
        for (call, around), times in other.calls.items():
            self.calls[call, around + loops] += times
        for replica, entries in other.reaches.items():
            earlier = self.reaches.setdefault(replica, [])
            if certain and earlier is not None and entries is not None:
                earlier += entries
            else:
                self.reaches[replica] = None
        if certain:
            self.sure |= other.sure
        self.layouts |= other.layouts
        self.taps.update(other.taps)
        self.missed.update(other.missed)
        self.marks |= other.marks
        self.ticks |= other.ticks
        self.callbacks |= other.callbacks


def trace_of(graph: Graph) -> Trace | None:
    return internals.notes(graph).get(_KEY)


def own_trace(graph: Graph) -> Trace:
    """The graph's trace, which is made if it has none."""
    trace: Trace = internals.notes(graph).setdefault(_KEY, Trace())
    return trace


def is_plain(graph: Graph) -> bool:
    """Whether no tap has added ops to it."""
    adopt_missed(graph)
    trace = trace_of(graph) or Trace()
    return not trace.resources and INCOMPLETE not in trace.marks


def note(addition: Trace) -> None:
    """Adds to the trace of the graph being built and of those around it."""
    features.need(Feature.TRACED_TAPS)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        features.need(Feature.V1_GRAPH)
    loops = 0
    for depth, graph in enumerate(internals.enclosing(internals.default_graph())):
        certain = depth == 0 and internals.runs_in_order(graph)  # or TensorFlow may prune the write
        own_trace(graph).absorb(addition, loops=loops, in_branch=depth > loops, certain=certain)
        loops += internals.is_loop_body(graph)


def note_left_out(name: str, cause: str = _UNTAPPED) -> None:
    """Lets a later session know that this trace lacks the tap. Adds no op."""
    if (function := internals.dataset_function()) is not None:
        _untapped_datasets.setdefault(function, set()).add(name)
    note(Trace(missed={name: cause}))
    internals.keep_functions()


def note_seen(graph: Graph, marks: Iterable[object] = ()) -> None:
    """Marks a graph whose calls were all seen as it was traced, with the session and the watches that there were."""
    internals.notes(graph).update(searched=True, marks=frozenset(marks))


def marks_when_traced(graph: Graph) -> frozenset[object]:
    return internals.notes(graph).get("marks", frozenset())  # type: ignore[no-any-return]


def adopt_missed(graph: Graph) -> None:
    """Finds the taps in the functions that `graph` calls, for a graph that no session saw being traced."""
    if internals.notes(graph).get("searched"):
        return
    note_seen(graph)
    for inner in filter(None, map(trace_of, internals.callees(graph))):
        own = own_trace(graph)
        unknown = [spec for spec in inner.taps if not spec.watch and spec not in own.taps]
        own.missed |= inner.missed | {spec.name: _UNTAPPED for spec in unknown}
        if not {*inner.resources} <= {*own.resources}:  # no call of `graph` would set their gates
            own.marks.add(INCOMPLETE)


def taps_in_earlier_datasets() -> set[str]:
    """The taps that living datasets lack, because they were built with no session or one that excluded them."""
    if _untapped_datasets:
        gc.collect()  # a dataset is in a cycle of references
    return set().union(*_untapped_datasets.values())

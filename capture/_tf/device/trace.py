"""What the taps traced into one graph need of the host whenever that graph runs."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from capture._sampling import Rule
from capture._spec import Form, Spec
from capture._tf import internals
from capture._tf.device.site import Entry, Site
from capture._tf.device.variables import Variables
from capture._tf.device.words import PAGE_BYTES

_KEY = "trace"
_GUESS = 256  # for an unknown axis or loop, when the inputs give no hint


@dataclass
class Use:
    """What a graph does with one buffer."""

    rules: set[Rule] = field(default_factory=set)
    sites: set[Site] = field(default_factory=set)
    #: Bytes written, by how many unknown batch axes and how many other unknown axes and loops multiply them.
    demand: Counter[tuple[int, int]] = field(default_factory=Counter)
    #: The taps of one call, in order, or `None` if that is only known at run time.
    reaches: list[Entry] | None = field(default_factory=list)
    #: The pages that one call writes under each rule, or `None` if that is only known at run time.
    fixed: Counter[Rule] | None = field(default_factory=Counter)
    ticks: bool = False  # it runs several steps in one call
    lossy: bool = False  # it can't call Python to empty a full buffer
    compiled: bool = False
    callbacks: bool = False

    def guess_pages(self, inputs: Sequence[Any]) -> int:
        """The pages that one step may write, with unknown axes and loops as long as the inputs' axes."""
        if len(self.demand) == 1:
            return self.demand[0, 0] // PAGE_BYTES
        shapes = [tuple(tensor.shape) for tensor in inputs if tensor.dtype not in (tf.resource, tf.variant)]
        batch = max((shape[0] for shape in shapes if shape), default=_GUESS)
        other = max((extent for shape in shapes for extent in shape[1:]), default=_GUESS)
        total = 0
        for (batches, others), size in self.demand.items():
            total += size * batch**batches * other ** max(others - self.ticks, 0)  # less the loop over steps
        return total // PAGE_BYTES

    def absorb(self, other: Use, *, loops: int, conditional: bool) -> None:
        self.rules |= other.rules
        self.sites |= other.sites
        for (batches, others), size in other.demand.items():
            self.demand[batches, others + loops] += size
        if conditional or other.reaches is None:
            self.reaches = None
        elif self.reaches is not None:
            self.reaches += other.reaches
        if conditional or other.fixed is None:
            self.fixed = None
        elif self.fixed is not None:
            self.fixed += other.fixed
        self.ticks |= other.ticks
        self.lossy |= other.lossy
        self.compiled |= other.compiled
        self.callbacks |= other.callbacks


@dataclass(eq=False)
class Trace:
    uses: dict[Variables, Use] = field(default_factory=dict)
    #: The taps that it records, and in what form.
    taps: dict[Spec, Form] = field(default_factory=dict)
    #: The taps that it reached and left out, each with the cause and the fix.
    missed: dict[str, str] = field(default_factory=dict)


def trace_of(graph: Any) -> Trace | None:
    return internals.notes(graph).get(_KEY)


def note(addition: Trace) -> None:
    """Adds to the trace of the graph being built and of those around it."""
    loops = 0
    for depth, graph in enumerate(internals.enclosing(internals.default_graph())):
        trace = internals.notes(graph).setdefault(_KEY, Trace())
        trace.taps.update(addition.taps)
        trace.missed.update(addition.missed)
        certain = depth == 0 and internals.runs_in_order(graph)  # or TensorFlow may prune the write
        for variables, use in addition.uses.items():
            trace.uses.setdefault(variables, Use()).absorb(use, loops=loops, conditional=not certain)
        loops += internals.is_loop_body(graph)


def note_traced_without_session(name: str) -> None:
    """Lets a later session say why this tap gives nothing. Adds no op."""
    cause = (
        "it is in a function or graph that was traced before the session opened, and TensorFlow keeps that "
        "trace. Open the session before the first call, or make the tf.function again inside it."
    )
    note(Trace(missed={name: cause}))
    _untapped.add(internals.outermost(internals.default_graph()))


def note_seen(graph: Any) -> None:
    """Marks a graph whose calls were all seen as it was traced."""
    internals.notes(graph)["searched"] = True


def adopt_missed(graph: Any) -> None:
    """Finds the taps in the functions that `graph` calls, for a graph that no session saw being traced."""
    if internals.notes(graph).get("searched") or not _untapped:
        return
    note_seen(graph)
    for inner in list(_untapped):
        if internals.calls(graph, inner):
            internals.notes(graph).setdefault(_KEY, Trace()).missed.update(
                internals.notes(inner)[_KEY].missed
            )


_untapped: weakref.WeakSet[Any] = weakref.WeakSet()

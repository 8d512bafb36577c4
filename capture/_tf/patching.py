"""`capture.patch` in `tf.function`s.

A function's own trace is never patched, whenever it is made. So it serves other threads, exports, and all calls after
the block. A call from the patch's thread goes to a second trace instead, if the patch reaches the function. As under a
watch (`retracing`), that is used only if the function still computes what its own trace does.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import tensorflow as tf

from capture._core.errors import CaptureWarning
from capture._core.nests import Nest
from capture._core.options import disabled
from capture._hooks.attributes import Hooks, Original
from capture._keras import structure
from capture._keras.patch import Patch
from capture._runtime import active
from capture._tf import internals
from capture._tf.computation import Computation, computation_of
from capture._tf.hooks import hook_calls, hook_replica_threads, hook_scheduled_functions, hook_trace_starts
from capture._tf.internals import ConcreteFunction, Function, Graph, Purpose, Tensor
from capture._tf.keras_retracing import handles_below, runs, trainable_states
from capture._tf.retracing import agree, why_not_again
from capture._tf.trace import Trace, adopt_missed, trace_of

_REFUSED = "The function {name!r} runs without the patch, because {cause}"
_CHANGED = (
    "tracing it again gives another computation. Python state that it reads has changed since its first call, such as "
    "a rate, a flag or a list of layers. Call `compile` again, or make the tf.function again."
)
_SEEDED = (
    "it has random ops with a seed, such as tf-keras's Dropout, and another trace would make those repeat their "
    "numbers. Call `compile` again or make the tf.function again, or use stateless random ops."
)
_NOT_AGAIN = "it can't be traced again: {}. Make it again inside the block."


@dataclass(eq=False)
class _Open:
    """What is kept for one patch until its block ends."""

    patch: Patch
    hooks: Hooks
    #: The graphs of the own traces that were made in the block, and so have not run.
    fresh: weakref.WeakSet[Graph] = field(default_factory=weakref.WeakSet)
    reached: weakref.WeakKeyDictionary[ConcreteFunction, bool] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    has_its_taps: weakref.WeakKeyDictionary[ConcreteFunction, bool] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    #: For an own trace and the circumstances of its call, what to run.
    chosen: dict[tuple[ConcreteFunction, Hashable], ConcreteFunction] = field(default_factory=dict)


_open: dict[Patch, _Open] = {}


def apply_patch(hooks: Hooks, patch: Patch) -> None:
    hooks.share(__name__, _install)
    hook_replica_threads(hooks)
    _open[patch] = _Open(patch, hooks)
    hooks.on_restore(lambda: _open.pop(patch))


def is_patched(patch: Patch) -> bool:
    return patch in _patches()


def _install(hooks: Hooks) -> None:
    internals.require("patch")
    hook_trace_starts(hooks, _begin_own_trace)
    hook_calls(hooks, _call, outermost=True)  # so that a session takes the patched trace for the user's
    hook_scheduled_functions(hooks, _choose)


def _patches() -> tuple[Patch, ...]:
    """Those of the function that is being traced. Eager code and any other graph have their thread's."""
    if internals.is_exporting():  # into a graph that is no `tf.function`'s
        return ()
    graph = None if tf.executing_eagerly() else internals.default_graph()
    while graph is not None and graph.building_function:
        if (found := internals.notes(graph).get(internals.PATCHES)) is not None:
            return found  # type: ignore[no-any-return]
        graph = graph.outer_graph
    threads = active.threads()
    return tuple(patch for patch in list(_open) if patch.thread in threads)


def _begin_own_trace(graph: Graph) -> None:
    if internals.PATCHES not in internals.notes(graph):
        internals.notes(graph)[internals.PATCHES] = ()
        for one in list(_open.values()):
            one.fresh.add(graph)


def _call(run: Original, own: ConcreteFunction, inputs: list[Tensor], captures: list[Tensor]) -> Nest:
    if (chosen := _choose(own)) is not own:
        # Taking a call-time value again would use up a collective's key, which the other workers don't.
        late = captures[len(captures) - internals.call_time_inputs(own) :]
        captures = [*internals.fixed_captures(chosen), *late]
    return run(chosen, inputs, captures)


def _choose(own: ConcreteFunction) -> ConcreteFunction:
    """What to run for a call of this trace."""
    if internals.notes(own.graph).get(internals.PATCHES):
        return own
    here, reaching = _patches(), []
    for one in list(_open.values()):
        if one.patch in here and _reaches(one, own):
            reaching.append(one)
        elif one.patch.thread not in active.threads() and _reaches(one, own):
            one.patch.ran_elsewhere = True
    if not reaching:
        return own
    patches, chosen = tuple(one.patch for one in reaching), reaching[-1].chosen
    owners = tuple(one.has_its_taps[own] and one.patch.owns_taps() for one in reaching)
    place = None if tf.executing_eagerly() else (internals.in_xla(), internals.purposes())
    key = own, (here, owners, place)
    if key not in chosen:
        chosen[key] = _patched_trace(own, here, reaching[-1])
    for patch in patches if chosen[key] is not own else ():
        patch.uses += 1  # so that a caller which is being traced counts as patched too
    return chosen[key]


def _reaches(one: _Open, own: ConcreteFunction) -> bool:
    """Whether the patch may have a part in the trace. Only tracing it again can tell for sure."""
    if (known := one.reached.get(own)) is None:
        patch, graph = one.patch, own.graph
        if (
            internals.is_backward(graph)
            or graph.name == "initialize_variables"
            or internals.in_loaded_function()
        ):
            known = False
        else:
            one.has_its_taps[own] = _has_its_taps(own, patch)
            # A module with no variable leaves no mark on a trace.
            known = one.has_its_taps[own] or any(
                runs(own, layer) or (structure.is_module(layer) and not handles_below(layer))
                for layer in ([patch.target, *patch.layers] if patch.layers else ())
            )
        one.reached[own] = known
    return known


def _has_its_taps(own: ConcreteFunction, patch: Patch) -> bool:
    adopt_missed(own.graph)
    trace = trace_of(own.graph) or Trace()
    names = [*trace.missed, *(spec.name for spec in trace.taps if not spec.watch)]
    return any(map(patch.wants_tap, names)) or disabled()  # then a tap leaves no note


def _patched_trace(own: ConcreteFunction, patches: tuple[Patch, ...], one: _Open) -> ConcreteFunction:
    """`own` if no patch has a part in it after all, or if it must not be used, which is warned of."""
    if (function := internals.function_behind(own)) is None:
        return _refuse(own, _NOT_AGAIN.format("its tf.function is gone"))

    def attempt(purpose: Purpose, patches: tuple[Patch, ...]) -> ConcreteFunction | Exception:
        # As a method of the function, since that is how `Patch.owns_taps` knows which one is running.
        def trace(self: Function) -> ConcreteFunction:
            return internals.trace_again(own, self, self.python_function, purpose, patches)

        try:
            return trace(function)
        except Exception as error:
            return error

    expected, cause = computation_of(own), _CHANGED
    for state in _states(own, expected, patches):
        with state:
            uses = sum(patch.uses for patch in patches)
            new = attempt(Purpose.TAPS, patches)
            if not isinstance(new, Exception) and uses == sum(patch.uses for patch in patches):
                return own
            if isinstance(plain := attempt(Purpose.COMPARISON, ()), Exception):
                cause = _NOT_AGAIN.format(why_not_again(plain))
            if isinstance(plain, Exception) or not agree(own, plain, function, expected):
                continue
        if isinstance(new, Exception):  # which the function alone doesn't raise
            raise new
        # A function that is called by another has the caller's copy of each random op.
        if expected.seeded and tf.executing_eagerly() and own.graph not in one.fresh:
            return _refuse(own, _SEEDED)
        one.hooks.on_restore(internals.add_trace(function, new))
        return new
    return _refuse(own, cause)


def _states(
    own: ConcreteFunction, expected: Computation, patches: tuple[Patch, ...]
) -> Iterator[AbstractContextManager[object]]:
    """Python as it is, which also shows the models that the function calls, and then with those frozen as they were."""
    yield contextlib.nullcontext()
    models = [model for patch in patches for model in patch.callers.values()]
    yield from trainable_states(own, expected, models, trains=False)[1:]


def _refuse(own: ConcreteFunction, cause: str) -> ConcreteFunction:
    warnings.warn(_REFUSED.format(name=own.graph.name, cause=cause), CaptureWarning, 2)
    return own

"""Two things that a watch must know and only the graph can tell: which weights a step has tapped, and which model a
tensor was computed from."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from capture._core.nests import Nest
from capture._runtime.steps import StepClock
from capture._tf import internals
from capture._tf.frames import FrameClassifier, TraceContext

if TYPE_CHECKING:
    from capture._strategies.replicas import Placement

#: Names that have been tapped, each with the graph that holds its tap. A set of names stands for all of them.
_Tapped = set[tuple[Any, object]]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.in_step: _Tapped | None = None  # of Keras's
        self.in_call: _Tapped = set()


class OnceAStep:
    """Places a weight's tap such that each step runs it once, and first."""

    def __init__(
        self, *, placement: Callable[[], Placement], frames: FrameClassifier, clock: StepClock
    ) -> None:
        self._placement, self._frames, self._clock = placement, frames, clock
        self.here = _Thread()

    @contextlib.contextmanager
    def keras_step(self) -> Iterator[None]:
        outer, self.here.in_step = self.here.in_step, set()
        try:
            yield
        finally:
            self.here.in_step = outer

    def tap(self, names: frozenset[str], tap: Callable[[AbstractSet[str]], None]) -> None:
        done, around = self._done(), _graphs_around()

        def is_done(name: object) -> bool:
            # A tap in another branch, or in a loop that has ended, may not have run.
            return any((name, graph) in done for graph in around)

        if names and not is_done(names) and self._frames.current() is TraceContext.REAL:
            with self._outside_control_flow(), internals.stop_recording():
                tap({name for name in names if not is_done(name)})
                graph = _graphs_around()[0]
            done.update((name, graph) for name in [names, *names])

    def _outside_control_flow(self) -> contextlib.AbstractContextManager[object]:
        """Where that can't be, each branch and iteration writes the weights, and the drain keeps the step's first."""
        graphs = [] if tf.executing_eagerly() else list(internals.enclosing(internals.default_graph()))
        if self.here.in_step is None and len(graphs) > 1:
            inside = self._placement(), internals.in_xla()
            with graphs[-1].as_default():
                outside = self._placement(), internals.in_xla()
                if outside == inside and not tf.distribute.in_cross_replica_context():
                    return graphs[-1].as_default()  # type: ignore[no-any-return]
        return contextlib.nullcontext()

    def _done(self) -> _Tapped:
        here = self.here
        if here.in_step is not None:
            return here.in_step
        replica = self._placement().homes
        if not tf.executing_eagerly():
            root = internals.outermost(internals.default_graph())
            return internals.notes(root).setdefault("weighed", {}).setdefault(replica, set())  # type: ignore[no-any-return]
        steps = self._clock.current()
        return here.in_call if steps is None else steps.tapped_weights.setdefault(replica, set())


def _graphs_around() -> list[object]:
    """The graph being built and those that it is traced in, and last `None` for eager code."""
    graphs: list[object] = [None if tf.executing_eagerly() else internals.default_graph()]
    while graphs[-1] is not None:
        graphs.append(getattr(graphs[-1], "outer_graph", None))
    return graphs


_ATTRIBUTE = "_capture_model"
_calls = itertools.count(1)


class Origin(NamedTuple):
    call: int  # of several, the latest counts
    model: int  # its `id`


#: Of the output of a layer that is not watched, and that had no watched model's output as its input.
UNWATCHED = Origin(0, 0)


def set_origin(output: Nest, model: object | None) -> None:
    origin = UNWATCHED if model is None else Origin(next(_calls), id(model))
    for tensor in _tensors(output):
        if model is not None or not hasattr(tensor, _ATTRIBUTE):
            setattr(tensor, _ATTRIBUTE, origin)


def origin_of(value: Nest) -> int | None:
    waiting, seen, found = list(_tensors(value)), set(), []
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if origin := getattr(tensor, _ATTRIBUTE, None):
            found.append(origin)
        if origin in (None, UNWATCHED) and tf.is_symbolic_tensor(tensor) and not _is_shape(tensor.op.type):
            outer = internals.captured_by(tensor) if tensor.op.type == "Placeholder" else None
            waiting += tensor.op.inputs if outer is None else [outer]
    return max(found).model if found else None


def pass_on(
    op_type: Any, inputs: Iterable[Any], _: Any, outputs: Any, *args: object, **kwargs: object
) -> None:
    """An op callback, since an eager tensor doesn't know its inputs."""
    if tf.executing_eagerly() and not _is_shape(op_type):
        origins = [origin for tensor in inputs if (origin := getattr(tensor, _ATTRIBUTE, None))]
        for tensor in outputs or () if origins else ():
            setattr(tensor, _ATTRIBUTE, max(origins))


def _is_shape(op_type: Any) -> bool:
    return op_type in ("Shape", "Size", "ZerosLike", "OnesLike")


def _tensors(value: Nest) -> Iterator[tf.Tensor]:
    return (leaf for leaf in tf.nest.flatten(value, expand_composites=True) if isinstance(leaf, tf.Tensor))

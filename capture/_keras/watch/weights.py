"""`what="weight"`: taps each weight once in a step, before the step has used it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import tensorflow as tf

from capture._keras.watch.thread_state import KerasState
from capture._keras.watch.watcher import Watcher
from capture._runtime.steps import StepClock
from capture._tf import internals
from capture._tf.frames import FrameClassifier, TraceContext

if TYPE_CHECKING:
    from capture._strategies.replicas import Placement


@dataclass(frozen=True)
class Weights:
    _state: KerasState
    _placement: Callable[[], Placement]
    _frames: FrameClassifier
    _clock: StepClock

    def tap(self, watcher: Watcher) -> None:
        """Taps those of the watcher's weights that this step has not."""
        if "weight" not in watcher.request.what:
            return
        done, around = self._done(), _graphs_around()

        def is_done(name: str) -> bool:
            # A tap in another branch, or in a loop that has ended, may not have run.
            return any((name, graph) in done for graph in around)

        everything = f"/{id(watcher.plan)}"  # stands, among the names, for all of a plan's
        new = [] if watcher.settled and is_done(everything) else list(watcher.plan.variables.values())
        if new and self._frames.current() is TraceContext.REAL:
            with self._outside_control_flow(), internals.stop_recording():
                for name, variable, trained in new:
                    if not is_done(name):
                        watcher.tap(name, variable, "weight" if trained else "non_trainable")
                graph = _graphs_around()[0]
            done.update((name, graph) for name in [everything, *(name for name, *_ in new)])

    def _outside_control_flow(self) -> contextlib.AbstractContextManager[object]:
        """Where that can't be, each branch and iteration writes the weights, and the drain keeps the step's first."""
        graphs = [] if tf.executing_eagerly() else list(internals.enclosing(internals.default_graph()))
        if self._state.weights_in_step is None and len(graphs) > 1:
            inside = self._placement(), internals.in_xla()
            with graphs[-1].as_default():
                outside = self._placement(), internals.in_xla()
                if outside == inside and not tf.distribute.in_cross_replica_context():
                    return graphs[-1].as_default()  # type: ignore[no-any-return]
        return contextlib.nullcontext()

    def _done(self) -> set[tuple[str, object]]:
        here = self._state
        if here.weights_in_step is not None:
            return here.weights_in_step
        replica = self._placement().homes
        if not tf.executing_eagerly():
            root = internals.outermost(internals.default_graph())
            return internals.notes(root).setdefault("weighed", {}).setdefault(replica, set())  # type: ignore[no-any-return]
        steps = self._clock.current()
        return here.weights_in_call if steps is None else steps.tapped_weights.setdefault(replica, set())


def _graphs_around() -> list[object]:
    """The graph being built and those that it is traced in, and last `None` for eager code."""
    graphs: list[object] = [None if tf.executing_eagerly() else internals.default_graph()]
    while graphs[-1] is not None:
        graphs.append(getattr(graphs[-1], "outer_graph", None))
    return graphs

"""`what="weight"`: taps each weight once in a step, before the step has used it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import tensorflow as tf

from capture._keras.watch.watcher import Watcher
from capture._tf import internals

if TYPE_CHECKING:
    from capture._recording import Recording


class _Here(threading.local):
    """The names of the weights that have been tapped."""

    def __init__(self) -> None:
        self.in_keras_step: set[str] | None = None
        self.in_call: set[str] = set()


class Weights:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._here = recording, _Here()

    @contextlib.contextmanager
    def keras_step(self) -> Iterator[None]:
        here = self._here
        outer, here.in_keras_step = here.in_keras_step, set()
        try:
            yield
        finally:
            here.in_keras_step = outer

    def begin_call(self) -> None:
        """An eager call of the outermost layer stands for a step where there is none."""
        self._here.in_call = set()

    def tap(self, watcher: Watcher) -> None:
        """Taps those of the watcher's weights that this step has not."""
        if "weight" not in watcher.request.what:
            return
        done = self._done()
        everything = f"/{id(watcher.plan)}"  # stands, among the names, for all of a plan's
        new = [] if watcher.settled and everything in done else list(watcher.plan.variables.values())
        if new and self._recording.passes.current() is internals.TraceContext.REAL:
            with self._outside_loops(), internals.stop_recording():
                for name, variable, trained in new:
                    if name not in done:
                        watcher.tap(name, variable, "weight" if trained else "non_trainable")
            done.update([everything, *(name for name, *_ in new)])

    def _outside_loops(self) -> contextlib.AbstractContextManager[object]:
        """Where that can't be, the loop writes the weights each time, and the drain keeps the step's first."""
        graphs = [] if tf.executing_eagerly() else list(internals.enclosing(internals.default_graph()))
        if self._here.in_keras_step is None and any(map(internals.is_loop_body, graphs)):
            placement = self._recording.tapper.placement
            inside = placement(), internals.in_xla()
            with graphs[-1].as_default():
                if (
                    placement(),
                    internals.in_xla(),
                ) == inside and not tf.distribute.in_cross_replica_context():
                    return graphs[-1].as_default()  # type: ignore[no-any-return]
        return contextlib.nullcontext()

    def _done(self) -> set[str]:
        here = self._here
        if here.in_keras_step is not None:
            return here.in_keras_step
        replica = self._recording.tapper.placement().homes
        if not tf.executing_eagerly():
            root = internals.outermost(internals.default_graph())
            return internals.notes(root).setdefault("weighed", {}).setdefault(replica, set())  # type: ignore[no-any-return]
        steps = self._recording.clock.current()
        return here.in_call if steps is None else steps.weighed.setdefault(replica, set())

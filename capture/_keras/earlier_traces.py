"""Finds the watches and tap layers that any earlier trace lacks, such as that of a model's `generate`."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

from capture._keras import internals, modules, symbolic
from capture._keras.retracing import trainable_states
from capture._keras.types import Layer
from capture._keras.watch.watchers import Watchers
from capture._tf import internals as tf_internals
from capture._tf.computation import Computation
from capture._tf.internals import ConcreteFunction, Function
from capture._tf.op_watch import OpWatches
from capture._tf.retracing import why_not_again


@dataclass
class EarlierTraces:
    """The `TapSource` of functions that the user didn't name, so a failure to trace one again is no error."""

    _watchers: Watchers
    _ops: OpWatches
    _warn: Callable[[str], None]

    def is_lacking(self, function: ConcreteFunction, marks: AbstractSet[object]) -> bool:
        models = [watcher.model for watcher in self._watchers.all if watcher.mark not in marks]
        if not marks:  # no session saw it being traced
            models += filter(None, (model() for model in self._with_tap_layers))
        return any(_runs(function, model) for model in models) or self._ops.is_lacking(function, marks)

    def body(self, function: Function) -> Callable[..., Any]:
        return function.python_function  # type: ignore[no-any-return]

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> list[contextlib.AbstractContextManager[object]]:
        models = [watcher.model for watcher in self._watchers.all]
        return trainable_states(function, computation, models, trains=bool(computation.writes))

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        models = [watcher.model for watcher in self._watchers.all]
        models += filter(None, (model() for model in self._with_tap_layers))
        if any(
            _runs(function, model) for model in models
        ):  # the names of its taps aren't known, to count them
            self._warn(
                f"The function {function.graph.name!r} uses a model that is watched or has taps, but was traced before "
                f"the watch or the session and can't be traced again, because {why_not_again(error)}. Its calls give "
                "no records of that model. Make the function again after capture.watch."
            )

    @functools.cached_property
    def _with_tap_layers(self) -> list[weakref.ref[Layer]]:
        """A tap layer is a stock layer, so with no session nothing of ours runs as it is loaded or traced."""
        kinds = tuple(flavor.api.Model for flavor in internals.flavors())
        models = [one for one in gc.get_objects() if issubclass(type(one), kinds)] if kinds else []
        return [weakref.ref(model) for model in models if any(map(symbolic.recognize, _layers(model)))]


def _layers(model: Layer) -> list[Layer]:
    """A model whose constructor has raised may still be in memory."""
    return internals.sublayers(model) if "built" in vars(model) else []


def _runs(function: ConcreteFunction, model: Layer) -> bool:
    """Whether the trace uses the model's variables or, if it has none, its name scope."""
    if handles := internals.handles_below(model):
        return not handles.isdisjoint(map(id, tf_internals.fixed_captures(function)))
    return tf_internals.has_name_scope(function.graph, modules.name_of(model))

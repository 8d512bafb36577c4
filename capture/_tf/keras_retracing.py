"""Which earlier traces lack the taps of a watch or of a model's tap layers, and the state to trace them again in.

These are the two `TapSource`s that `retracing` has for Keras: one for a model's step function, and one for any other
function, such as a model's `generate`. A trace doesn't say which layers it ran, so that is told from the variables that
it uses, and whether they were frozen from the variables that it writes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._hooks.attributes import Hooks
from capture._keras import Layer, Model, Variable, structure, tap_layers
from capture._keras import internals as keras_internals
from capture._keras.watch import Watchers
from capture._tf import internals
from capture._tf.computation import Computation
from capture._tf.internals import ConcreteFunction, Function, fixed_captures
from capture._tf.keras_values import unwrapped
from capture._tf.op_watch import OpWatches
from capture._tf.retracing import Retraces, why_not_again


@dataclass(eq=False, kw_only=True)
class StepTaps:
    """The `TapSource` of one model's step function."""

    retraces: Retraces
    watchers: Watchers
    op_watches: OpWatches
    model: weakref.ref[Model]
    trains: bool
    is_kept: bool  # by `replay=`

    def is_lacking(self, function: ConcreteFunction, marks: AbstractSet[object]) -> bool:
        layers = structure.nested_layers(self.model())
        used = {*map(id, layers), *map(id, fixed_captures(function))}
        watches = {watcher.mark for watcher in self.watchers.all if _shares(watcher.model, used)}
        if not watches | self.op_watches.marks <= marks:
            return True
        if not marks.isdisjoint(self.retraces.marks):  # it was traced in this session
            return False
        return self.is_kept or (not marks and any(map(tap_layers.recognize, layers)))

    def body(self, function: Function) -> Callable[..., Any]:
        return function.python_function  # type: ignore[no-any-return]

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        raise error

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> list[contextlib.AbstractContextManager[object]]:
        models = [self.model(), *(watcher.model for watcher in self.watchers.all)]
        return trainable_states(function, computation, models, trains=self.trains)


@dataclass(kw_only=True)
class EarlierTraces:
    """The `TapSource` of functions that the user didn't name, so a failure to trace one again is no error."""

    watchers: Watchers
    op_watches: OpWatches
    warn: Callable[[str], None]

    def is_lacking(self, function: ConcreteFunction, marks: AbstractSet[object]) -> bool:
        models = [watcher.model for watcher in self.watchers.all if watcher.mark not in marks]
        if not marks:  # no session saw it being traced
            models += filter(None, (model() for model in self._with_tap_layers))
        return any(runs(function, model) for model in models) or self.op_watches.is_lacking(function, marks)

    def body(self, function: Function) -> Callable[..., Any]:
        return function.python_function  # type: ignore[no-any-return]

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> list[contextlib.AbstractContextManager[object]]:
        models = [watcher.model for watcher in self.watchers.all]
        return trainable_states(function, computation, models, trains=bool(computation.writes))

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        models = [watcher.model for watcher in self.watchers.all]
        models += filter(None, (model() for model in self._with_tap_layers))
        if any(
            runs(function, model) for model in models
        ):  # the names of its taps aren't known, to count them
            self.warn(
                f"The function {function.graph.name!r} uses a model that is watched or has taps, but was traced before "
                f"the watch or the session and can't be traced again, because {why_not_again(error)}. Its calls give "
                "no records of that model. Make the function again after capture.watch."
            )

    @functools.cached_property
    def _with_tap_layers(self) -> list[weakref.ref[Layer]]:
        """A tap layer is a stock layer, so with no session nothing of ours runs as it is loaded or traced."""
        kinds = tuple(flavor.api.Model for flavor in keras_internals.flavors())
        models = [one for one in gc.get_objects() if issubclass(type(one), kinds)] if kinds else []
        return [weakref.ref(model) for model in models if any(map(tap_layers.recognize, _layers(model)))]


def _layers(model: Layer) -> list[Layer]:
    """A model whose constructor has raised may still be in memory."""
    return structure.sublayers(model) if "built" in vars(model) else []


def runs(function: ConcreteFunction, model: Layer) -> bool:
    """Whether the trace uses the model's variables or, if it has none, its name scope."""
    if handles := handles_below(model):
        return not handles.isdisjoint(map(id, fixed_captures(function)))
    return internals.has_name_scope(function.graph, structure.name_of(model))


def _shares(watched: Layer, used: set[int]) -> bool:
    """Whether a step that uses these layers and handles may run a part of the watched model."""
    layers = structure.nested_layers(watched)
    handles = handles_below(watched)
    return not handles or not used.isdisjoint([*map(id, layers), *handles])


def handle_ids(variable: Variable) -> list[int]:
    """The `id` of its handle on each replica, or of each of its shards."""
    inner = unwrapped(variable)
    copies = (
        inner.values
        if isinstance(inner, tf.distribute.DistributedValues)
        else getattr(inner, "variables", [inner])
    )
    return [id(copy._handle) for copy in copies if copy is not None]


def handles_below(layer: Layer) -> set[int]:
    return {
        handle
        for part in structure.nested_layers(layer)
        for variable in structure.own_variables(part)
        for handle in handle_ids(variable)
    }


def owns(layer: Layer, handle: int | None) -> bool:
    return any(handle in handle_ids(variable) for variable in structure.own_variables(layer))


def trainable_states(
    function: ConcreteFunction, computation: Computation, models: Iterable[Layer], *, trains: bool
) -> list[contextlib.AbstractContextManager[object]]:
    """The models as they are, and with their layers frozen or trainable as in the trace, likeliest first."""
    used = set(map(id, fixed_captures(function)))
    flags = {id(owner): (owner, flag) for root in models for owner, flag in _trained(root, used, computation)}
    changes = [(owner, flag) for owner, flag in flags.values() if bool(owner._trainable) != flag]
    states: list[contextlib.AbstractContextManager[object]] = [contextlib.nullcontext()]
    if changes:
        states.insert(0 if trains else 1, _with_flags(changes))
    return states


def _trained(root: Layer, used: set[int], computation: Computation) -> Iterator[tuple[Any, bool]]:
    """Layers, and Keras 3's variables, each with what `trainable` was in the trace."""
    for layer in filter(keras_internals.flavor_of, structure.nested_layers(root)):
        handles = handles_below(layer)
        if not handles.isdisjoint(used):
            yield layer, not handles.isdisjoint(computation.writes)
        for variable in () if keras_internals.is_legacy(layer) else structure.trainable_variables(layer):
            if not used.isdisjoint(own := handle_ids(variable)):
                yield variable, not computation.writes.isdisjoint(own)


@contextlib.contextmanager
def _with_flags(flags: list[tuple[Any, bool]]) -> Iterator[None]:
    with Hooks() as hooks:
        for owner, flag in flags:
            hooks.set(owner, "_trainable", flag)  # setting `trainable` would set that of its sublayers too
        yield

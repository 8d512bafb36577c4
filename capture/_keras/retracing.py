"""Which traces of a model's step function lack a session's taps, and the state to trace them again in."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from typing import Any

from capture._core.options import Options
from capture._keras import internals, symbolic
from capture._keras.overrides import held
from capture._keras.types import Layer, Model
from capture._keras.watch.watchers import Watchers
from capture._tf.computation import Computation
from capture._tf.internals import ConcreteFunction, Function, fixed_captures
from capture._tf.op_watch import OpWatches
from capture._tf.retracing import Retraces


class StepTaps:
    """The `TapSource` of one model's step function."""

    def __init__(
        self,
        options: Options,
        retraces: Retraces,
        watchers: Watchers,
        ops: OpWatches,
        model: Model,
        trains: bool,
    ) -> None:
        self._options, self._retraces, self._watchers, self._ops = options, retraces, watchers, ops
        self._model, self._trains = weakref.ref(model), trains

    def is_lacking(self, function: ConcreteFunction, marks: AbstractSet[object]) -> bool:
        layers = internals.nested_layers(self._model())
        used = {*map(id, layers), *map(id, fixed_captures(function))}
        watches = {watcher.mark for watcher in self._watchers.all if _shares(watcher.model, used)}
        if not watches | self._ops.marks <= marks:
            return True
        if not marks.isdisjoint(self._retraces.marks):  # it was traced in this session
            return False
        return (self._trains and self._options.replay is not False) or (
            not marks and any(map(symbolic.recognize, layers))
        )

    def body(self, function: Function) -> Callable[..., Any]:
        return function.python_function  # type: ignore[no-any-return]

    def failed(self, function: ConcreteFunction, error: Exception) -> None:
        raise error

    def states(
        self, function: ConcreteFunction, computation: Computation
    ) -> list[contextlib.AbstractContextManager[object]]:
        models = [self._model(), *(watcher.model for watcher in self._watchers.all)]
        return trainable_states(function, computation, models, trains=self._trains)


def trainable_states(
    function: ConcreteFunction, computation: Computation, models: list[Layer], *, trains: bool
) -> list[contextlib.AbstractContextManager[object]]:
    """The models as they are, and with their layers frozen or trainable as in the trace, likeliest first."""
    used = set(map(id, fixed_captures(function)))
    flags = {id(owner): (owner, flag) for root in models for owner, flag in _trained(root, used, computation)}
    changes = [(owner, flag) for owner, flag in flags.values() if internals.is_trainable(owner) != flag]
    states: list[contextlib.AbstractContextManager[object]] = [contextlib.nullcontext()]
    if changes:
        states.insert(0 if trains else 1, _with_flags(changes))
    return states


def _shares(watched: Layer, used: set[int]) -> bool:
    """Whether a step that uses these layers and handles may run a part of the watched model."""
    layers = internals.nested_layers(watched)
    handles = internals.handles_below(watched)
    return not handles or not used.isdisjoint([*map(id, layers), *handles])


def _trained(root: Layer, used: set[int], computation: Computation) -> Iterator[tuple[Any, bool]]:
    """Layers and variables, each with what `trainable` was in the trace, to judge by what the trace writes."""
    for layer in internals.nested_layers(root):
        handles = internals.handles_below(layer)
        if not handles.isdisjoint(used) and hasattr(layer, internals.TRAINABLE):
            yield layer, not handles.isdisjoint(computation.writes)
        for variable in internals.freezable_variables(layer):
            if not used.isdisjoint(own := internals.handle_ids(variable)):
                yield variable, not computation.writes.isdisjoint(own)


@contextlib.contextmanager
def _with_flags(flags: list[tuple[Any, bool]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, flag in flags:
            stack.enter_context(
                held(owner, internals.TRAINABLE, {True: lambda _: True, False: lambda _: False}[flag])
            )
        yield

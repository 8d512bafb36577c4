"""How a Keras model was compiled when it ran a step, so that `capture run` can explain that step as the script ends.

By then a script that fine-tunes has thawed layers and compiled again, and its model no longer fits the kept step.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from capture._hooks.attributes import Original

Layer: TypeAlias = Any
Model: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class _Call:
    compile: Original
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: Each layer before those inside it, since Keras passes a new flag on to them.
    trainable: list[tuple[weakref.ref[Layer], bool]]

    def repeat(self, model: Model) -> None:
        for reference, trainable in self.trainable:
            if (layer := reference()) is not None and layer.trainable != trainable:
                layer.trainable = trainable
        self.compile(model, *self.args, **self.kwargs)


@dataclass(frozen=True, eq=False)
class Compiled:
    target: Any  # a model or a function
    call: _Call | None  # `None` unless it is a model that was compiled in the session


class Compiles:
    def __init__(self) -> None:
        #: By the `id` of each model that is alive.
        self._latest: dict[int, tuple[weakref.ref[Model], _Call]] = {}

    def compile(
        self,
        layers_of: Callable[[Model], Iterable[Layer]],
        compile: Original,
        model: Model,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        result, key, latest = compile(model, *args, **kwargs), id(model), self._latest
        trainable = [(weakref.ref(layer), layer.trainable) for layer in layers_of(model)]
        latest[key] = (
            weakref.ref(model, lambda _: latest.pop(key, None)),
            _Call(compile, args, kwargs, trainable),
        )
        return result

    def of(self, target: object) -> Compiled:
        return Compiled(target, self._latest.get(id(target), (None, None))[1])

    @contextlib.contextmanager
    def as_it_ran(self, compiled: Compiled) -> Iterator[object]:
        """Gives its target, which in the block is compiled in that way."""
        target, then, now = compiled.target, compiled.call, self.of(compiled.target).call
        if then is None or now is None or then is now:
            yield target
            return
        try:
            then.repeat(target)
            yield target
        finally:
            now.repeat(target)

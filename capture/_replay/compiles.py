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
    model: Model
    call: _Call | None  # `None` if it was compiled before the session opened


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

    def of(self, model: Model) -> Compiled:
        return Compiled(model, self._latest.get(id(model), (None, None))[1])

    @contextlib.contextmanager
    def as_it_ran(self, target: object) -> Iterator[object]:
        """Gives the model of a `Compiled`, which in the block is compiled in that way, or else the target itself."""
        if not isinstance(target, Compiled):
            yield target
            return
        model, then, now = target.model, target.call, self.of(target.model).call
        if then is None or now is None or then is now:
            yield model
            return
        try:
            then.repeat(model)
            yield model
        finally:
            now.repeat(model)

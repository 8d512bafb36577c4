"""What a watched model is: its layers, losses and optimizers, as a run stores them.

`_keras/description.py` learns it as the model runs, a worker's notice holds it as JSON, and the rules read it beside
the records. It has only names, numbers and lines of the user's code, and never the `repr` of an object.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

#: An extent that is not known until the step runs is `None`.
Shape = tuple[int | None, ...]
_Described = TypeVar("_Described")


@dataclass(frozen=True)
class Line:
    """A line of the user's code."""

    source: str  # as `file:line`
    code: str


@dataclass(frozen=True)
class WeightDescription:
    name: str  # of its tap, less the model's prefix
    shape: Shape
    trainable: bool  # an optimizer may train it, and it is not frozen
    #: Whether an optimizer got a gradient for it, or `None` in place of one. `None` if no optimizer was given it.
    has_gradient: bool | None = None
    rate: str | None = None  # the tap of the learning rate that it is trained at, less the model's prefix
    #: It was thawed between two calls of `fit`, and the training step has not been traced since.
    is_stale: bool = False


@dataclass(frozen=True)
class LayerDescription:
    path: str
    type: str
    base: str  # the nearest of its classes that is Keras's own
    trainable: bool = True
    activation: str | None = None
    #: Those of its options that a rule needs, such as a dropout's `rate`.
    settings: Mapping[str, float] = field(default_factory=dict)
    weights: tuple[WeightDescription, ...] = ()
    line: Line | None = None
    #: The shape of its first output. `None` until it has been called.
    shape: Shape | None = None
    #: For each tensor in its first argument, the layer that gave it: "" for the model's input, and `None` for an op.
    inputs: tuple[str | None, ...] = ()
    #: Whether its input had a mask, its `call` takes one, and its output had one.
    gets_mask: bool = False
    takes_mask: bool = False
    gives_mask: bool = False


@dataclass(frozen=True)
class LossDescription:
    name: str  # of its function or class. Empty for one that is written as plain ops
    is_stock: bool = False  # it is Keras's own, so its name tells what it computes
    #: The start of the names of the taps that sample its arguments, less the model's prefix.
    sample: str | None = None
    from_logits: bool | None = None
    ignored: int | None = None  # the label that it leaves out
    layer: str | None = None  # whose output it judges
    line: Line | None = None
    target_shape: Shape | None = None
    output_shape: Shape | None = None
    #: The shape of the result, if one of its ops broadcasts targets and outputs against each other.
    broadcast: Shape | None = None


@dataclass(frozen=True)
class OptimizerDescription:
    type: str
    settings: Mapping[str, float] = field(default_factory=dict)
    line: Line | None = None


@dataclass(frozen=True)
class ModelDescription:
    name: str
    prefix: str = ""  # of its taps' names
    #: In the order of their first calls, each after the layers inside it. Those that were never called come last.
    layers: tuple[LayerDescription, ...] = ()
    losses: tuple[LossDescription, ...] = ()
    optimizers: tuple[OptimizerDescription, ...] = ()
    #: The training steps at which its latest calls of `fit` began.
    fits: tuple[int, ...] = ()
    #: The latest of them has a callback that restores or saves the best weights.
    keeps_best: bool = False

    @property
    def label(self) -> str:
        """What tells it from the run's other models."""
        return self.prefix.rstrip("/") or self.name

    @functools.cached_property
    def by_path(self) -> dict[str, LayerDescription]:
        return {layer.path: layer for layer in self.layers}

    def layer_of(self, tap: str) -> LayerDescription | None:
        """The innermost layer that a tap of this name belongs to."""
        path = tap.removeprefix(self.prefix) if tap.startswith(self.prefix) else ""
        while path := path.rpartition("/")[0]:
            if path in self.by_path:
                return self.by_path[path]
        return None


def to_json(model: ModelDescription) -> dict[str, Any]:
    return dataclasses.asdict(model)


def from_json(found: Any) -> ModelDescription:
    """Raises `TypeError` if it is no description. Keys that a later version has added are passed over."""
    return _parsed(ModelDescription, found)


_hints = functools.cache(get_type_hints)


def _parsed(kind: type[_Described], found: Any) -> _Described:
    origin, parts = get_origin(kind), get_args(kind)
    result: Any = found
    if origin is types.UnionType:  # always with `None`
        result = None if found is None else _parsed(parts[0], found)
    elif origin is tuple and isinstance(found, list | tuple):
        result = tuple(_parsed(parts[0], item) for item in found)
    elif origin is Mapping and isinstance(found, dict):
        result = {key: _parsed(parts[1], item) for key, item in found.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(found, dict):
        hints = _hints(kind)
        result = kind(**{key: _parsed(hints[key], item) for key, item in found.items() if key in hints})
    elif origin is not None or not isinstance(found, int | float if kind is float else kind):
        raise TypeError(f"it has a {type(found).__name__} in the wrong place")
    return result  # type: ignore[no-any-return]

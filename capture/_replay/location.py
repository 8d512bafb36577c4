"""Reads from the call stack where in a step an eager op runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from types import FrameType
from typing import Literal, NamedTuple

from capture._keras import internals as keras_internals
from capture._keras.types import Layer, Model
from capture._tf import internals

_LIBRARIES = (
    "tensorflow",
    "keras",
    "tf_keras",
    "capture",
    "contextlib",
    "threading",
    "functools",
    "optree",
    "numpy",
)


class Location(NamedTuple):
    phase: Literal["input", "forward", "backward", "update"]
    layers: tuple[Layer, ...] = ()  # outermost first
    source: tuple[str, int] | None = None
    #: In a backward pass, the attributes of the forward op, which are the same object for as long as a tape has them.
    forward: object = None


def locate(frames: Iterable[tuple[FrameType, int]]) -> Location:
    """`frames` are the innermost first, each with its line. Those outside the step are ignored."""
    phase: Literal["forward", "backward", "update"] = "forward"
    layers: list[Layer] = []
    source, forward = None, None
    for frame, line in itertools.takewhile(lambda pair: not _begins_step(pair[0]), frames):
        module, name = internals.function_of(frame)
        package = module.partition(".")[0]
        if package not in _LIBRARIES:
            source = source or (frame.f_code.co_filename, line)
        elif (module, name) == internals.GRADIENT_FRAME:
            forward = frame.f_locals["attr_tuple"]
        elif (module, name) == internals.BACKWARD_FRAME:
            # The rest of the stack leads only to `tape.gradient`.
            return Location("backward", tuple(reversed(layers)), source, forward)
        elif package in keras_internals.FLAVORS and name in ("__call__", "apply", "apply_gradients"):
            owner = frame.f_locals.get("self")
            if name != "__call__":
                phase = "update" if hasattr(owner, "apply_gradients") else phase
            elif keras_internals.is_layer(owner) and not any(owner is layer for layer in layers):
                layers.append(owner)
    return Location(phase, tuple(reversed(layers)), source)


def path_of(layers: tuple[Layer, ...], model: Model | None) -> str | None:
    """The innermost layer's path as `capture.watch` has it: below `model`, or else below the outermost model."""
    waiting = [(model, "")] if layers and model is not None else []
    for parent, path in waiting:
        if parent is layers[-1]:
            return path[1:] or None
        waiting += [(layer, f"{path}/{layer.name}") for layer in keras_internals.sublayers(parent)]
    inner = layers[1:] if layers and hasattr(layers[0], "train_step") else layers
    return "/".join(layer.name for layer in inner) or None


def _begins_step(frame: FrameType) -> bool:
    return internals.function_of(frame) == ("capture._replay.target", "run")

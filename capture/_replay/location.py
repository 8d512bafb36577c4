"""Reads from the call stack where in a step an eager op runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from types import FrameType
from typing import Literal, NamedTuple

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._keras import internals as keras_internals
from capture._keras import modules
from capture._keras.types import Layer, Model
from capture._keras.watch.plan import Plan
from capture._keras.watch.request import parse_request
from capture._tf import internals

_LIBRARIES = (
    "tensorflow",
    "keras",
    "tf_keras",
    "sonnet",
    "wrapt",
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
        if name == "__call__" and modules.is_module(owner := frame.f_locals.get("self")):
            layers += [] if any(owner is layer for layer in layers) else [owner]
        if package not in _LIBRARIES:
            source = source or (frame.f_code.co_filename, line)
        elif frame.f_code is in_backward.__code__ and forward is None:
            outer: Location = frame.f_locals["forward"]
            return Location("backward", (*outer.layers, *reversed(layers)), source or outer.source)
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


def in_backward(forward: Location, backward: Original, *gradients: Nest) -> Nest:
    """Runs a custom gradient under a frame that tells where its forward function ran."""
    return backward(*gradients)


def path_of(layers: tuple[Layer, ...], model: Model | None) -> str | None:
    """The innermost layer's path as `capture.watch` has it: below `model`, or else below the outermost layer."""
    for root in (model, layers[0]) if layers else ():
        paths = {} if root is None else Plan(root, parse_request("*", "output", "", {})).paths
        if id(layers[-1]) in paths:
            return paths[id(layers[-1])][0]
    inner = layers[1:] if layers and hasattr(layers[0], "train_step") else layers
    return "/".join(modules.name_of(layer) for layer in inner) or None


def _begins_step(frame: FrameType) -> bool:
    return internals.function_of(frame) == ("capture._replay.target", "run")

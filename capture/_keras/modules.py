"""The parts of a `tf.Module` that is no Keras layer, such as one of Sonnet's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

from capture._keras.types import Layer, Variable


def is_module(thing: object) -> bool:
    return isinstance(thing, tf.Module) and not hasattr(thing, "_flatten_layers")


def name_of(layer: Layer) -> str:
    """A module that doesn't call `super().__init__()` works, and has no name. It gets the one that it would have."""
    return (
        getattr(layer, "name", None) or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(layer).__name__).lower()
    )


def submodules(module: tf.Module) -> list[Layer]:
    """Its own modules and Keras layers, in the order in which they were assigned."""
    return _members(
        module, lambda member: isinstance(member, tf.Module) or hasattr(member, "_flatten_layers")
    )


def variables(module: tf.Module) -> list[Variable]:
    return _members(module, lambda member: isinstance(member, tf.Variable))


def _members(module: tf.Module, wanted: Callable[[object], bool]) -> list[Layer]:
    def leaves(value: object) -> Iterator[object]:
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from leaves(item)
        elif wanted(value):
            yield value

    own = [
        value for name, value in vars(module).items() if name not in tf.Module._TF_MODULE_IGNORED_PROPERTIES
    ]
    return list({id(member): member for member in leaves(own)}.values())

"""Keras takes NumPy arrays and Python numbers where a tap needs tensors."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest, map_leaves, named_leaves, plain_container
from capture._tf import values


def as_tensors(argument: Nest) -> Any:
    """An argument of a layer or a loss, with a tensor for each array in it. A list of numbers is one array."""
    if isinstance(argument, list | tuple | int | float):
        leaves = tf.nest.flatten(argument)
        if leaves and all(isinstance(leaf, int | float) for leaf in leaves):
            return _converted(argument)
    return map_leaves(
        "", argument, lambda _, leaf: _converted(leaf) if _is_array(leaf) else leaf, plain_container
    )


def with_replaced(argument: Nest, tensors: Nest, tapped: Nest) -> Any:
    """`argument`, with only those leaves changed that a tap of its `as_tensors` gave new tensors for."""
    if tapped is tensors:
        return argument
    if tf.is_tensor(tapped):
        return tapped
    before = dict(named_leaves("", tensors))
    changed = {name: leaf for name, leaf in named_leaves("", tapped) if leaf is not before[name]}
    return map_leaves("", argument, changed.get)


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "__array__") and not tf.is_tensor(leaf) and not values.is_variable(leaf)


def _converted(array: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):  # a layer of the user's may take any object
        # A copy, since a tensor can share the memory of an array that the caller goes on to fill again.
        return tf.convert_to_tensor(np.array(array) if _is_array(array) else array)
    return array

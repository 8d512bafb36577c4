"""Tells which watched model a tensor was computed from, so that a loss goes to that model."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from capture._core.nests import Nest
from capture._keras.types import Model
from capture._tf import internals

_ATTRIBUTE = "_capture_model"
_calls = itertools.count(1)


class Origin(NamedTuple):
    call: int  # of several, the latest counts
    model: int  # its `id`


#: Of the output of a layer that is not watched, and that had no watched model's output as its input.
UNWATCHED = Origin(0, 0)


def mark(output: Nest, model: Model | None) -> None:
    origin = UNWATCHED if model is None else Origin(next(_calls), id(model))
    for tensor in _tensors(output):
        if model is not None or not hasattr(tensor, _ATTRIBUTE):
            setattr(tensor, _ATTRIBUTE, origin)


def origin_of(value: Nest) -> Origin | None:
    waiting, seen, found = list(_tensors(value)), set(), []
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if origin := getattr(tensor, _ATTRIBUTE, None):
            found.append(origin)
        if origin in (None, UNWATCHED) and tf.is_symbolic_tensor(tensor) and not _is_shape(tensor.op.type):
            outer = internals.captured_by(tensor) if tensor.op.type == "Placeholder" else None
            waiting += tensor.op.inputs if outer is None else [outer]
    return max(found, default=None)


def pass_on(
    op_type: Any, inputs: Iterable[Any], _: Any, outputs: Any, *args: object, **kwargs: object
) -> None:
    """An op callback, since an eager tensor doesn't know its inputs."""
    if tf.executing_eagerly() and not _is_shape(op_type):
        origins = [origin for tensor in inputs if (origin := getattr(tensor, _ATTRIBUTE, None))]
        for tensor in outputs or () if origins else ():
            setattr(tensor, _ATTRIBUTE, max(origins))


def _is_shape(op_type: Any) -> bool:
    return op_type in ("Shape", "Size", "ZerosLike", "OnesLike")


def _tensors(value: Nest) -> Iterator[tf.Tensor]:
    return (leaf for leaf in tf.nest.flatten(value, expand_composites=True) if isinstance(leaf, tf.Tensor))

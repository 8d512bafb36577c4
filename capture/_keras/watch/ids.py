"""`what="id"`: sends each example's row number through Keras's shuffling beside the example, and takes it out again."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._keras.types import Model
from capture._tf.internals import Tensor

_X, _ID = "capture_x", "capture_id"


def add_ids(
    wanted: Callable[[Model], bool], method: Original, model: Model, *args: Nest, **kwargs: Nest
) -> Nest:
    """Around `fit`, `evaluate` and `predict`."""
    if not wanted(model):
        return method(model, *args, **kwargs)
    call = inspect.signature(method).bind(model, *args, **kwargs)
    given = call.arguments
    if "x" in given:
        given["x"] = _with_ids(given["x"])
    if isinstance(validation := given.get("validation_data"), tuple | list) and validation:
        given["validation_data"] = (_with_ids(validation[0]), *validation[1:])
    return method(*call.args, **call.kwargs)


def build_without_ids(
    build: Original, model: Model, iterator: object = None, data_batch: Nest = None
) -> object:
    return build(model, iterator=iterator, data_batch=split_ids(data_batch)[0])


def split_ids(data: Nest) -> tuple[Nest, Tensor | None]:
    """A step's data as the user gave it, and the ids if it has them."""
    x = data[0] if isinstance(data, tuple | list) and data else data
    if not (isinstance(x, Mapping) and _ID in x):
        return data, None
    if x is not data:
        return (x[_X], *data[1:]), x[_ID]
    return (x[_X],) if isinstance(x[_X], tuple | list) else x[_X], x[_ID]  # as Keras packs an `x` with no `y`


def _with_ids(x: Nest) -> Nest:
    """A dataset or a generator stays as it is."""
    shapes: list[Nest] = [getattr(leaf, "shape", None) for leaf in tf.nest.flatten(x) if leaf is not None]
    if not shapes or any(shape is None or not len(shape) for shape in shapes) or split_ids(x)[1] is not None:
        return x
    return {_X: x, _ID: np.arange(shapes[0][0], dtype=np.int64)}

"""Gets at attention scores where they are made: at the softmax of an attention layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from capture._hooks.attributes import Original
from capture._keras import internals
from capture._keras.overrides import wrapped
from capture._keras.types import Layer
from capture._tf.internals import Tensor


def has_scores(layer: Layer) -> bool:
    return internals.attention_method(layer) is not None or _is_keras_hubs(layer)


def returns_scores(layer: Layer) -> bool:
    """Whether its `attention_method` can be asked for them. Those of keras-hub's own layers can't."""
    return not _is_keras_hubs(layer) or internals.is_a(layer, "MultiHeadAttention")


@contextlib.contextmanager
def at_softmax(layer: Layer, visit: Callable[[Tensor], Tensor], *, first: bool = False) -> Iterator[None]:
    """Has the layer go on with `visit(scores)`. With `first`, before any other visitor sees them."""
    in_layer = False

    def after_layer(call: Original, *args: object, **kwargs: object) -> Tensor:
        nonlocal in_layer
        in_layer = True  # it may mask the op's result
        try:
            scores = call(*args, **kwargs)
        finally:
            in_layer = False
        return visit(scores)

    def after_op(softmax: Original, *args: object, **kwargs: object) -> Tensor:
        scores = softmax(*args, **kwargs)
        return scores if in_layer else visit(scores)

    with contextlib.ExitStack() as stack:
        for module in {tf.nn, tf.compat.v2.nn}:  # tf-keras uses the second
            stack.enter_context(wrapped(module, "softmax", after_op, innermost=first))
        for part in internals.sublayers(layer):
            if internals.is_a(part, "Softmax"):
                stack.enter_context(wrapped(part, "call", after_layer, innermost=first))
        yield


def _is_keras_hubs(layer: Layer) -> bool:
    """One of its layers that attends itself, and not through a part."""
    kinds = (kind for kind in type(layer).__mro__ if kind.__module__.startswith("keras_hub."))
    named = any(kind.__name__.endswith("Attention") for kind in kinds)
    return named and not any(map(has_scores, internals.sublayers(layer)))

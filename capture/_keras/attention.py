"""Gets at an attention layer's scores, for `interception`.

They can be had in two places. The softmax has those that the layer goes on with, so they can be changed and have a
gradient. The layer's attention method can be asked for them, which leaves a fused kernel as it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._keras import Layer, internals, structure
from capture._runtime import backend
from capture._runtime.backend import Tensor


def has_scores(layer: Layer) -> bool:
    return _attention_method(layer) is not None or _is_keras_hubs(layer)


def returns_scores(layer: Layer) -> bool:
    """Whether `beside_output` works for it. keras-hub's own layers can't be asked for their scores."""
    return not _is_keras_hubs(layer) or structure.is_a(layer, "MultiHeadAttention")


def at_softmax(hooks: Hooks, layer: Layer, visit: Callable[[Tensor], Tensor]) -> None:
    """Has the layer go on with `visit(scores)`, in this thread."""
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

    def unfused(method: Original, *args: Nest, **kwargs: Nest) -> Nest:
        return _with_scores(layer, method, inspect.signature(method).bind(*args, **kwargs))

    if backend.current().fuses_softmax and (name := _attention_method(layer)):
        hooks.wrap(layer, name, unfused, this_thread=True)
    for attribute in backend.current().softmaxes():
        hooks.wrap(*attribute, after_op, this_thread=True)
    for part in structure.sublayers(layer):
        if structure.is_a(part, "Softmax"):
            hooks.wrap(part, "call", after_layer, this_thread=True)


def beside_output(hooks: Hooks, layer: Layer, visit: Callable[[Tensor], object]) -> None:
    """Calls `visit` with the scores before dropout, in this thread, and leaves the layer's output as it was."""
    name = _attention_method(layer)
    assert name is not None

    def after_method(method: Original, *args: Nest, **kwargs: Nest) -> Nest:
        result, call = method(*args, **kwargs), inspect.signature(method).bind(*args, **kwargs)
        dropped = name == "_apply_scores" and layer.dropout and call.arguments.get("training") is not False
        scores = None if dropped else _scores_in(result)
        if scores is None:
            call.arguments.update({"training": False} if "training" in call.signature.parameters else {})
            with backend.current().no_gradient():
                scores = _scores_in(internals.idly(lambda: _with_scores(layer, method, call)))
        visit(scores)
        return result

    hooks.wrap(layer, name, after_method, this_thread=True)


def _scores_in(result: Nest) -> Tensor | None:
    return result[1] if isinstance(result, tuple) and len(result) == 2 else None


def _with_scores(layer: Layer, method: Original, call: inspect.BoundArguments) -> Nest:
    """Runs the attention method on the path that makes scores."""
    if "return_attention_scores" in call.signature.parameters:
        call.arguments["return_attention_scores"] = True
    keras = internals.flavor("keras")
    with Hooks() as hooks:
        for stock in (
            (keras.api.layers.MultiHeadAttention, keras.api.layers.GroupQueryAttention) if keras else ()
        ):
            if isinstance(layer, stock):
                hooks.set(layer, "_flash_attention", False)
                if "return_attention_scores" not in inspect.signature(stock._compute_attention).parameters:
                    hooks.set(layer, "_return_attention_scores", True)
        return method(*call.args, **call.kwargs)


def _attention_method(layer: Layer) -> str | None:
    """The method that returns its output and its scores. Other libraries' layers copy these names from Keras's."""
    return next((name for name in ("_compute_attention", "_apply_scores") if hasattr(layer, name)), None)


def _is_keras_hubs(layer: Layer) -> bool:
    """One of its layers that attends itself, and not through a part."""
    kinds = (kind for kind in type(layer).__mro__ if kind.__module__.startswith("keras_hub."))
    named = any(kind.__name__.endswith("Attention") for kind in kinds)
    return named and not any(map(has_scores, structure.sublayers(layer)))

"""Keras 3 on JAX, PyTorch or NumPy, none of whose values `capture` can reach.

Only what belongs to that Keras is refused. TensorFlow imports Keras whatever its back end is, and plain TensorFlow
code and tf-keras work beside it.
"""

from __future__ import annotations

from typing import NoReturn

from capture._core.nests import Nest, named_leaves
from capture._hooks.attributes import Hooks
from capture._keras import internals


def is_foreign(value: Nest) -> bool:
    """Whether it is, or holds, a layer, a layer's method, a variable or a tensor of a Keras on another back end."""
    if (api := internals.on_other_backend()) is None:
        return False
    kinds = api.layers.Layer, api.KerasTensor, api.Variable
    leaves = (getattr(leaf, "__self__", leaf) for _, leaf in named_leaves("", value))
    return any(isinstance(leaf, kinds) or api.ops.is_tensor(leaf) for leaf in leaves)


def refuse_foreign(value: Nest, caller: str) -> None:
    if is_foreign(value):
        _refuse(caller)


def refuse_models(hooks: Hooks) -> None:
    """In a session, a model would otherwise train with no record and no check for NaN."""
    if (api := internals.on_other_backend()) is not None:
        hooks.wrap(api.layers.Layer, "__call__", lambda *_, **__: _refuse("capture.session"))
        # A step that has been compiled calls no layer.
        for method in ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"):
            hooks.wrap(api.Model, method, lambda *_, **__: _refuse("capture.session"))


def _refuse(caller: str) -> NoReturn:
    api = internals.on_other_backend()
    assert api is not None
    raise TypeError(
        f"{caller} can't reach the values of Keras on its {api.backend.backend()!r} back end. Set "
        "KERAS_BACKEND=tensorflow before Keras is imported."
    )

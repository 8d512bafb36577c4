"""Tells `_keras/comparisons.py` which op made a tensor.

A graph knows that. Eager tensors don't, so `Makers` notes it for the few steps that are looked at.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from capture._hooks.attributes import Hooks
from capture._keras.comparisons import COMPARING, MOST_OPS
from capture._runtime.backend import Op
from capture._tf import hooks as tf_hooks
from capture._tf.internals import Tensor

_CROSSENTROPIES = {
    "SoftmaxCrossEntropyWithLogits": "categorical_crossentropy",
    "SparseSoftmaxCrossEntropyWithLogits": "sparse_categorical_crossentropy",
}
_KINDS: dict[str, Any] = {
    "Sub": "difference",
    "SquaredDifference": "difference",
    "Mul": "product",
    **dict.fromkeys(_CROSSENTROPIES, "crossentropy"),
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast"), "same"),
    **dict.fromkeys(("Shape", "Size", "ZerosLike", "OnesLike"), "shape"),
}


class Makers(threading.local):
    def __init__(self) -> None:
        #: By the `id` of each eager output, its op, and the output so that the `id` stays its own.
        self._ops: dict[int, tuple[Op, Tensor]] = {}
        self._hooks = Hooks()

    def follow(self) -> None:
        if tf.executing_eagerly():
            tf_hooks.hook_eager_ops(self._hooks, self._note)

    def stop(self) -> None:
        self._hooks.restore()
        self._ops = {}

    def of(self, tensor: Any) -> Op | None:
        if not tf.is_symbolic_tensor(tensor):
            return self._ops[id(tensor)][0] if id(tensor) in self._ops else None
        op = tensor.op
        return _op(
            op.type, op.inputs, lambda: [(one.filename, one.lineno) for one in op.traceback or ()][::-1]
        )

    def _note(self, name: Any, inputs: Any, _: Any, outputs: Any, *args: object, **kwargs: object) -> None:
        if len(self._ops) < MOST_OPS and tf.executing_eagerly():
            frames = traceback.walk_stack(None) if _KINDS.get(name) in COMPARING else ()
            places = [(frame.f_code.co_filename, line) for frame, line in frames]
            for output in outputs or ():
                self._ops[id(output)] = _op(name, tuple(inputs), lambda: places), output


def _op(name: str, inputs: Sequence[Any], places: Callable[[], Sequence[tuple[str, int]]]) -> Op:
    return Op(_KINDS.get(name, "other"), inputs, places, _CROSSENTROPIES.get(name))

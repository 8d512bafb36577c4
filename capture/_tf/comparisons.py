"""Finds where a loss that is written as plain ops compares a model's output with its targets.

It walks back from the loss to the outputs of layers. A graph knows which op made each tensor. Eager tensors don't, so
`EagerOps` notes that for the few steps that are looked at.
"""

from __future__ import annotations

import itertools
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from capture._core.description import Shape
from capture._hooks.attributes import Hooks
from capture._runtime.backend import Comparison
from capture._tf import hooks as tf_hooks
from capture._tf.internals import Tensor
from capture._tf.keras_values import dense_shape

_MOST_OPS = 2000  # between a model's output and its gradient. More than that is no plain loss
#: With Keras's name for the loss. Any other leaves it open.
_COMPARING = {
    "Sub": None,
    "SquaredDifference": None,
    "Mul": None,
    "SoftmaxCrossEntropyWithLogits": "categorical_crossentropy",
    "SparseSoftmaxCrossEntropyWithLogits": "sparse_categorical_crossentropy",
}
_SAME_VALUES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast")
_ONLY_SHAPES = ("Shape", "Size", "ZerosLike", "OnesLike")


class _Op(NamedTuple):
    type: str
    inputs: Sequence[Any]
    #: Innermost first. They are worked out only for the op that is found.
    places: Callable[[], Sequence[tuple[str, int]]]


class EagerOps(threading.local):
    def __init__(self) -> None:
        #: By the `id` of each output, its op, and the output so that the `id` stays its own.
        self._ops: dict[int, tuple[_Op, Tensor]] = {}
        self._hooks = Hooks()

    def follow(self) -> None:
        if tf.executing_eagerly():
            tf_hooks.hook_eager_ops(self._hooks, self._note)

    def stop(self) -> None:
        self._hooks.restore()
        self._ops = {}

    def maker_of(self, tensor: Any) -> _Op | None:
        if not tf.is_symbolic_tensor(tensor):
            return self._ops[id(tensor)][0] if id(tensor) in self._ops else None
        op = tensor.op
        return _Op(
            op.type, op.inputs, lambda: [(one.filename, one.lineno) for one in op.traceback or ()][::-1]
        )

    def _note(self, kind: Any, inputs: Any, _: Any, outputs: Any, *args: object, **kwargs: object) -> None:
        if len(self._ops) < _MOST_OPS and tf.executing_eagerly():
            frames = traceback.walk_stack(None) if kind in _COMPARING else ()
            places = [(frame.f_code.co_filename, line) for frame, line in frames]
            for output in outputs or ():
                self._ops[id(output)] = _Op(kind, tuple(inputs), lambda: places), output


def comparison_in(loss: Tensor, is_output: Callable[[Tensor], bool], ops: EagerOps) -> Comparison | None:
    """The op that broadcasts, if one does. Else the first that takes an output as it is."""
    makers = _makers(loss, is_output, ops)
    learned: set[int] = set()  # the `id`s of what was computed from an output
    found = []
    for tensor, op in makers:
        if op is None:
            learned.update([id(tensor)] * is_output(tensor))
        elif op.type not in _ONLY_SHAPES and (own := [one for one in op.inputs if id(one) in learned]):
            learned.add(id(tensor))
            others = [one for one in op.inputs if id(one) not in learned]
            if op.type in _COMPARING and others and _shape(others[0]):
                source = own[0]
                while (
                    not is_output(source) and (maker := ops.maker_of(source)) and maker.type in _SAME_VALUES
                ):
                    source = maker.inputs[0]
                plain = is_output(source) and op.type != "Mul"
                crossed = None if _COMPARING[op.type] else _crossed(_shape(own[0]), _shape(others[0]))
                if plain or crossed:
                    name, origin = _COMPARING[op.type], source if plain else None
                    found.append(Comparison(own[0], others[0], origin, name, crossed, op.places()))
    return min(found, key=lambda one: one.broadcast is None, default=None)


def _makers(loss: Tensor, is_output: Callable[[Tensor], bool], ops: EagerOps) -> list[tuple[Any, _Op | None]]:
    """Each tensor that the loss was computed from, after its own inputs. An output's op is not looked at."""
    ordered: list[tuple[Any, _Op | None]] = []
    seen: set[int] = set()
    waiting: list[tuple[Any, _Op | None]] = [(loss, None)]
    while waiting and len(seen) < _MOST_OPS:
        tensor, op = waiting.pop()
        if op is not None:
            ordered.append((tensor, op))
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            if is_output(tensor) or (op := ops.maker_of(tensor)) is None:
                ordered.append((tensor, None))
            else:
                waiting += [(tensor, op), *((one, None) for one in op.inputs)]
    return ordered


def _shape(value: Any) -> Shape:
    """An eager op may have been given an array or a number."""
    return (dense_shape(value) if tf.is_tensor(value) else tuple(getattr(value, "shape", ()))) or ()


def _crossed(a: Shape, b: Shape) -> Shape | None:
    """The result's shape, if the batch axis of one operand meets a new axis of the other, as (N,) does in (N, 1)."""
    low, high = sorted((a, b), key=len)
    if not low or len(low) == len(high) or low[0] == 1 or high[-len(low)] != 1:
        return None
    if high[0] == 1 or (None not in (low[0], high[0]) and low[0] != high[0]):
        return None
    pairs = itertools.zip_longest(high[::-1], low[::-1], fillvalue=1)
    return tuple(y if x == 1 else x for x, y in pairs)[::-1]

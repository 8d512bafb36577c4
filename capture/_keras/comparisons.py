"""Finds where a loss that is written as plain ops compares a model's output with its targets.

It walks back from the loss to the outputs of layers. The back end tells which op made each tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from capture._core.description import Shape
from capture._runtime import backend
from capture._runtime.backend import Comparison, Op, Tensor

MOST_OPS = 2000  # between a model's output and its gradient. More than that is no plain loss
COMPARING = ("difference", "product", "crossentropy")
_MakerOf = Callable[[Tensor], Op | None]


def comparison_in(loss: Tensor, is_output: Callable[[Tensor], bool], maker_of: _MakerOf) -> Comparison | None:
    """The op that broadcasts, if one does. Else the first that takes an output as it is."""
    makers = _makers(backend.current().primal(loss), is_output, maker_of)
    learned: set[int] = set()  # the `id`s of what was computed from an output
    found = []
    for tensor, op in makers:
        if op is None:
            learned.update([id(tensor)] * is_output(tensor))
        elif op.kind != "shape" and (own := [one for one in op.inputs if id(one) in learned]):
            learned.add(id(tensor))
            others = [one for one in op.inputs if id(one) not in learned]
            if op.kind in COMPARING and others and _shape(others[0]):
                source = own[0]
                while not is_output(source) and (maker := maker_of(source)) and maker.kind == "same":
                    source = maker.inputs[0]
                plain = is_output(source) and op.kind != "product"
                crossed = None if op.loss else _crossed(_shape(own[0]), _shape(others[0]))
                if plain or crossed:
                    origin = source if plain else None
                    found.append(Comparison(own[0], others[0], origin, op.loss, crossed, op.places()))
    return min(found, key=lambda one: one.broadcast is None, default=None)


def _makers(
    loss: Tensor, is_output: Callable[[Tensor], bool], maker_of: _MakerOf
) -> list[tuple[Any, Op | None]]:
    """Each tensor that the loss was computed from, after its own inputs. An output's op is not looked at."""
    ordered: list[tuple[Any, Op | None]] = []
    seen: set[int] = set()
    waiting: list[tuple[Any, Op | None]] = [(loss, None)]
    while waiting and len(seen) < MOST_OPS:
        tensor, op = waiting.pop()
        if op is not None:
            ordered.append((tensor, op))
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            if is_output(tensor) or (op := maker_of(tensor)) is None:
                ordered.append((tensor, None))
            else:
                waiting += [(tensor, op), *((one, None) for one in op.inputs)]
    return ordered


def _shape(value: Any) -> Shape:
    """An eager op may have been given an array or a number."""
    framework = backend.current()
    return (
        framework.dense_shape(value) if framework.is_tensor(value) else tuple(getattr(value, "shape", ()))
    ) or ()


def _crossed(a: Shape, b: Shape) -> Shape | None:
    """The result's shape, if the batch axis of one operand meets a new axis of the other, as (N,) does in (N, 1)."""
    low, high = sorted((a, b), key=len)
    if not low or len(low) == len(high) or low[0] == 1 or high[-len(low)] != 1:
        return None
    if high[0] == 1 or (None not in (low[0], high[0]) and low[0] != high[0]):
        return None
    pairs = itertools.zip_longest(high[::-1], low[::-1], fillvalue=1)
    return tuple(y if x == 1 else x for x, y in pairs)[::-1]

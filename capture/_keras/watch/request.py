"""The arguments of one `capture.watch`, checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from capture._core.nests import Nest
from capture._core.options import Selector, selectors
from capture._core.spec import TapSpec, parse_spec
from capture._core.text import nearest
from capture._tf.internals import Tensor

OF_CALLS = ("input", "output", "preactivation", "output_grad")
OF_WEIGHTS = ("weight", "weight_grad", "update", "slot")
OF_LAYERS = (*OF_CALLS, *OF_WEIGHTS, "state", "attention")
#: Those that `grad=True` follows, each with the `what` that stands for its gradient if there is one.
_GRADIENTS = {
    "input": None,
    "preactivation": None,
    "attention": None,
    "output": "output_grad",
    "weight": "weight_grad",
}
#: Each with the start of its taps' names.
OF_STEPS = {"batch": "batch", "id": "batch/id", "logs": "logs"}
WHAT = (*OF_LAYERS, *OF_STEPS)


@dataclass(frozen=True)
class Request:
    layers: tuple[Selector, ...]
    what: frozenset[str]
    prefix: str
    options: TapSpec  # whose name means nothing
    when: bool | Tensor | None
    ids: Callable[[Nest, Nest], Nest] | None = None
    #: It is for whatever models a script fits, so one that lacks a part of it is no error.
    lenient: bool = False


def parse_request(layers: Any, what: Any, prefix: Any, tap_options: Mapping[str, Any]) -> Request:
    kinds = list(what) if isinstance(what, list | tuple | set | frozenset) else [what]
    for kind in kinds or [None]:
        if kind not in WHAT:
            raise ValueError(
                f"`what` has {kind!r}. Did you mean {nearest(str(kind), WHAT, 1)}? The choices are {', '.join(WHAT)}."
            )
    if not isinstance(prefix, str):
        raise TypeError(f"`prefix` must be a string, not {prefix!r}.")
    options = dict(tap_options)
    when = options.pop("when", None)
    if (ids := options.pop("ids", None)) is not None:
        if not callable(ids):
            raise TypeError(
                f'`ids` must be a function of (x, y), not a {type(ids).__name__}. For arrays, use what="id".'
            )
        kinds.append("id")
    spec = parse_spec("watch", options, "capture.watch")
    if spec.grad:
        if not any(kind in _GRADIENTS or kind in _GRADIENTS.values() for kind in kinds):
            raise ValueError(
                f"grad=True has no gradient to record for what={what!r}. It applies to {', '.join(_GRADIENTS)}. "
                'For the gradients of the outputs, add "output_grad" to `what`.'
            )
        kinds += [gradient for kind in kinds if (gradient := _GRADIENTS.get(kind))]
    chosen = selectors("layers", layers, objects=True)
    if not chosen:
        raise ValueError('`layers` is empty. Give at least one selector, such as "*".')
    # "gen" and "gen/" mean the same; "gen_" is kept as it is.
    prefix += "/" if prefix[-1:].isalnum() else ""
    return Request(chosen, frozenset(kinds), prefix, spec, when, ids)

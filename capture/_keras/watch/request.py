"""The arguments of one `capture.watch`, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from capture._core.selectors import Selector, nearest, selectors
from capture._core.spec import TapSpec, parse_spec
from capture._tf.internals import Tensor

OF_CALLS = ("input", "output", "preactivation", "output_grad")
OF_WEIGHTS = ("weight", "weight_grad", "update", "slot")
WHAT = (*OF_CALLS, *OF_WEIGHTS, "state", "attention", "batch")


@dataclass(frozen=True)
class Request:
    layers: tuple[Selector, ...]
    what: frozenset[str]
    prefix: str
    options: TapSpec  # whose name means nothing
    when: bool | Tensor | None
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
    if options.pop("grad", False):
        kinds.append("output_grad")
    chosen = selectors("layers", layers, objects=True)
    if not chosen:
        raise ValueError('`layers` is empty. Give at least one selector, such as "*".')
    # "gen" and "gen/" mean the same; "gen_" is kept as it is.
    prefix += "/" if prefix[-1:].isalnum() else ""
    return Request(chosen, frozenset(kinds), prefix, parse_spec("watch", options, "capture.watch"), when)

"""A tap on a symbolic tensor is a stock identity layer, whose name holds the tap's name and options.

So the model saves, loads and clones with no custom object. `interception` knows such a layer again by its name, and
treats its call as a tap.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from capture._core.nests import Nest, leaves
from capture._core.sampling import log_spaced
from capture._core.spec import TapSpec, parse_spec
from capture._hooks.attributes import Original
from capture._keras import Layer, Model, internals
from capture._runtime import active
from capture._runtime.backend import Tensor
from capture._runtime.expected import ExpectedTaps, Progress

_NAME = re.compile(r"tap\.\d+\.([\w-]+)(?:\.([\w-]+))?", re.ASCII)
_numbers = itertools.count()


@dataclass(frozen=True, kw_only=True)
class TapLayers:
    """A session's part in them."""

    #: Records a tap, given its spec, its value and its `when`.
    record: Callable[[TapSpec, Nest, Any], Nest]
    expected: ExpectedTaps
    _searched: weakref.WeakValueDictionary[int, Model] = field(default_factory=weakref.WeakValueDictionary)

    def expect(self, call: Original, model: Model, /, *args: Nest, **kwargs: Nest) -> Nest:
        """Around a model's call. Keras drops a tap whose result reaches no output, and the session must say so."""
        if id(model) not in self._searched:
            self._searched[id(model)] = model
            for spec, _ in filter(None, map(recognize, _layers_downstream(model))):
                if spec.callback is None:
                    self.expected.expect(spec.name, Progress.IN_MODEL)
        return call(model, *args, **kwargs)


def _layers_downstream(model: Model) -> Iterator[Layer]:
    """Every layer that was applied to a functional model's inputs, whether or not it reaches an output."""
    flavor = internals.flavor_of(model)
    assert flavor is not None
    functional = model._is_graph_network if flavor.is_legacy else isinstance(model, flavor.api.Function)
    waiting = [tensor._keras_history[0] for tensor in (model.inputs if functional else ())]
    seen = set(map(id, waiting))
    while waiting:
        for node in waiting.pop()._outbound_nodes:
            layer = node.layer if flavor.is_legacy else node.operation
            if id(layer) not in seen:
                seen.add(id(layer))
                waiting.append(layer)
                yield layer


def insert(spec: TapSpec, value: Nest, when: bool | Tensor | None) -> Any:
    """`value`, after a layer that taps it. `when` is a bool or a symbolic tensor."""
    tensors = list(leaves(value))
    flavor = internals.flavor_of(next(filter(internals.has_symbolic, [when, *tensors])))
    if flavor is None or not (isinstance(when, bool) or internals.has_symbolic(when)):
        raise TypeError(
            f"The tap {spec.name!r} is on a symbolic Keras tensor, so its `when` must be a Python bool or symbolic "
            "too."
        )
    plain = TapSpec(spec.name)
    options = {
        field.name: getattr(spec, field.name)
        for field in dataclasses.fields(spec)
        if field.compare and getattr(spec, field.name) != getattr(plain, field.name)
    }
    if spec.transform is not None:
        options["transform"] = True
    if when is not True:
        options["when"] = "input" if when is not False else "never"
    encoded = json.dumps(options, separators=(",", ":"), default=lambda every: {"log": every.per_decade})
    name = ".".join(
        ["tap", str(next(_numbers)), _escape(spec.name), *([_escape(encoded)] if options else [])]
    )

    # Neither may cast the value to the global policy's dtype. Only `dtype` survives saving.
    dtype = getattr(tensors[0].dtype, "name", tensors[0].dtype)  # Keras 3's is text
    settings = {"name": name, "autocast": False, "dtype": dtype if "float" in dtype else None}
    layer = (
        flavor.api.layers.Activation("linear", **settings)
        if flavor.is_legacy
        else flavor.api.layers.Identity(**settings)
    )
    object.__setattr__(layer, "_capture_callback", spec.callback)
    object.__setattr__(layer, "_capture_transform", spec.transform)
    if (expected := active.get(ExpectedTaps)) is not None and tensors[0] is value:
        expected.expect(spec.name, Progress.IN_MODEL)
    return layer(value) if isinstance(when, bool) else layer([value, when])[0]


def recognize(layer: Layer) -> tuple[TapSpec, str | None] | None:
    """If the layer is a tap, its spec and its `when`: `None`, `"never"`, or `"input"` for its second input."""
    found = _parse(layer.name) if getattr(layer, "name", "").startswith("tap.") else None
    if found is None:
        return None
    (spec, when, transforms), own = found, vars(layer)
    transform = own.get("_capture_transform", _lost_transform) if transforms else None
    return dataclasses.replace(spec, callback=own.get("_capture_callback"), transform=transform), when


def _lost_transform(value: Tensor) -> NoReturn:
    raise ValueError(
        "A tap's `transform` is not saved or cloned with its model. Build the model in code and load only its "
        "weights, or leave the tap out with exclude=."
    )


@functools.lru_cache(maxsize=4096)
def _parse(layer_name: str) -> tuple[TapSpec, str | None, bool] | None:
    match = _NAME.fullmatch(layer_name)
    if match is None:
        return None
    options = json.loads(
        _unescape(match[2] or "-7b-7d"), object_hook=lambda o: log_spaced(o["log"]) if "log" in o else o
    )
    when, transforms = options.pop("when", None), options.pop("transform", False)
    return parse_spec(_unescape(match[1]), options), when, transforms


def _escape(text: str) -> str:
    """A layer's name becomes a name scope, which allows few characters."""
    return re.sub(rb"\W", lambda byte: b"-%02x" % byte[0][0], text.encode()).decode()


def _unescape(text: str) -> str:
    return re.sub(rb"-([0-9a-f]{2})", lambda code: bytes.fromhex(code[1].decode()), text.encode()).decode()

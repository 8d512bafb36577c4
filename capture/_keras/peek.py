"""`capture.peek`: an interceptor that copies values to the host, during one eager call in one thread."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from capture._core import display
from capture._core.nests import Nest, map_leaves, named_leaves
from capture._core.record import Array, Ragged, Sparse, TapRole
from capture._core.statistics import elements, statistics
from capture._core.text import nearest
from capture._hooks.attributes import Hooks
from capture._keras import Layer, Model, interception, internals, structure
from capture._keras.batch import as_tensors
from capture._keras.interception import Interceptor
from capture._keras.plan import Planned, parse_request
from capture._runtime import active, backend
from capture._runtime.backend import Function

_WHAT = ("input", "output", "preactivation", "attention", "state", "weight")
_FIGURES = ("min", "mean", "max", "zeros", "nans", "infs")

Seen = Array | Ragged | Sparse


class Peeked(Mapping[str, Seen | list[Seen]]):
    """What `capture.peek` saw, by name and in the order of computation."""

    def __init__(self, seen: dict[str, list[Seen]], result: Nest) -> None:
        self._seen = seen
        #: What the target returned.
        self.result = result

    def __getitem__(self, name: str) -> Seen | list[Seen]:
        if name not in self._seen:
            raise KeyError(
                f"Nothing named {name!r} was seen. The nearest names are {nearest(str(name), self._seen)}."
            )
        return self._seen[name][0] if len(self._seen[name]) == 1 else self._seen[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._seen)

    def __len__(self) -> int:
        return len(self._seen)

    def __repr__(self) -> str:
        return f"<capture.peek of {', '.join(self._seen) or 'nothing'}>"

    def _repr_html_(self) -> str:
        rows = [
            [display.code(name + f" [{call}]" * (len(values) > 1)), *_described(value)]
            for name, values in self._seen.items()
            for call, value in enumerate(values)
        ]
        table = display.table(["name", "dtype", "shape", *_FIGURES], rows)
        return display.panel("plain", display.line(display.bold("capture.peek")), table)


def _described(value: Seen) -> list[object]:
    items = elements(value)
    shape = items.shape if isinstance(value, np.ndarray) else f"{type(value).__name__} of {items.shape}"
    if items.dtype == object:
        return ["string", shape, *[""] * len(_FIGURES)]
    found = statistics(items[None])[0]
    figures = (f"{found[key]:,}" if found[key].dtype.kind == "i" else f"{found[key]:.4g}" for key in _FIGURES)
    return [items.dtype.name, shape, *figures]


def peek(
    target: Model | Layer | Function,
    /,
    *args: Nest,
    layers: object = "*",
    what: str | Sequence[str] = "output",
    **kwargs: Nest,
) -> Peeked:
    """Calls a model or a function once, and gives the values inside it. It needs no session and writes no file.

    The call runs eagerly, so it makes no difference whether the target has been traced.

    Args:
        target: A Keras model or layer, a `tf.Module` or a `tf.function`. A method of a model, such as
            `model.generate`, stands for that model.
        *args: The arguments of the call.
        layers: The layers to look at, as for `capture.watch`.
        what: Any of `"input"`, `"output"`, `"preactivation"`, `"attention"`, `"state"` and `"weight"`.
        **kwargs: The keywords of the call.

    Returns:
        A mapping from each name to a NumPy array, or to a list of them for a value that was computed several times. It
        has the target's own taps too. Its `result` is what the call returned.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.ReLU(name="relu"), keras.layers.Rescaling(10)])
        >>> seen = capture.peek(model, np.float32([[-1, 2]]), layers="relu")
        >>> seen["relu/output"].tolist(), seen.result.numpy().tolist()
        ([[0.0, 2.0]], [[0.0, 20.0]])
    """
    request = parse_request(layers, what, "", {})
    if unknown := request.what - set(_WHAT):
        raise ValueError(
            f"peek has no what={min(unknown)!r}, which needs a training step. Choose from {', '.join(_WHAT)}."
        )
    model = structure.model_of(target, "capture.peek")
    if model is None and (not callable(target) or (layers, what) != ("*", "output")):
        structure.require_model(target, "capture.peek with layers= or what=")
    framework, taps = backend.current(), _Taps()
    with Hooks() as hooks:
        framework.run_eagerly(hooks)
        interception.add(hooks, taps)
        if model is not None:
            chosen = _Layers(model, request, hooks, warn=lambda _: None)
            chosen.taps = taps
            chosen.start()
        result = framework.unrecorded(functools.partial(target, *args, **kwargs))
        if model is not None:
            chosen.refresh(final=True)
            for name, variable, _ in chosen.plan.variables.values():
                taps.visit_tap(name, variable)
    return Peeked(dict(taps.seen), result)


class _Taps(Interceptor):
    """Sees the taps that this thread runs."""

    def __init__(self) -> None:
        self.seen: dict[str, list[Seen]] = defaultdict(list)
        self._thread = threading.current_thread()

    def is_active(self) -> bool:
        return self._thread in active.threads()

    def visit_tap(self, name: str, value: Nest, when: Any = None) -> Nest:
        framework = backend.current()
        for own, leaf in () if internals.is_idle() else named_leaves(name, value):
            if framework.is_tensor(leaf):
                framework.when_computed(leaf, when, functools.partial(self._see, own))
        return value

    def _see(self, name: str, value: Seen) -> None:
        self.seen[name].append(value)

    def follow(self, name: str, value: Nest, *, of_tap: bool, grad: bool) -> Nest:
        def followed(own: str, leaf: Nest) -> Nest:
            return backend.current().on_gradient(
                leaf, functools.partial(self.visit_tap, f"{own}/grad"), changes=False
            )

        return map_leaves(name, value, followed) if grad else value


class _Layers(Planned):
    """Sees the layers of a model that this thread calls."""

    taps: _Taps

    def is_active(self) -> bool:
        return self.taps.is_active()

    def visit(self, name: str, value: Nest, role: TapRole) -> Nest:
        self.taps.visit_tap(name, as_tensors(value) if role == "input" else value)
        return value

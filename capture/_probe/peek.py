"""`capture.peek`."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest, map_leaves, named_leaves
from capture._core.record import Array, Ragged, Sparse, TapRole
from capture._core.text import nearest
from capture._hooks.attributes import Hooks, Original
from capture._keras import backends, internals, symbolic
from capture._keras.interception import Depth, intercept, on_first, reach_wrapped_layer
from capture._keras.overrides import wrapped
from capture._keras.types import Layer, Model
from capture._keras.watch.plan import require_model
from capture._keras.watch.request import Request, parse_request
from capture._keras.watch.states import rnn_with_states
from capture._keras.watch.watcher import Watcher
from capture._probe.layers import refuse_graph
from capture._runtime import interventions
from capture._tf import values
from capture._tf.frames import unrecorded
from capture._tf.hooks import run_eagerly
from capture._tf.internals import Function, Tensor, Value

_WHAT = ("input", "output", "preactivation", "attention", "state", "weight")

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
    backends.refuse_foreign(target, "capture.peek")
    model = internals.owner_of(target)
    if model is None and (not callable(target) or (layers, what) != ("*", "output")):
        require_model(target, "capture.peek with layers= or what=")
    refuse_graph(target, "capture.peek")
    collector = _Collector()
    with Hooks() as hooks:
        run_eagerly(hooks)
        interventions.current.append(collector)
        hooks.on_restore(lambda: interventions.current.remove(collector))
        watcher = None if model is None else _Peeker(model, request, collector, hooks)
        result = unrecorded(functools.partial(target, *args, **kwargs))
        if watcher is not None:
            watcher.finish()
    return Peeked(dict(collector.seen), result)


class _Collector:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.seen: dict[str, list[Seen]] = defaultdict(list)

    def before_tap(self, name: str, value: Nest, when: object = None) -> Nest:
        wanted = tf.executing_eagerly() and (when is None or when) and not internals.is_idle()
        for own, leaf in named_leaves(name, value) if wanted else ():
            if values.is_recordable(leaf):
                self.seen[own].append(_on_host(internals.unwrapped(leaf)))
        return value

    def after_tap(self, name: str, value: Nest, grad: bool) -> Nest:
        def follow(own: str, leaf: Nest) -> Nest:
            def identity(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
                return tf.identity(x), functools.partial(self.before_tap, f"{own}/grad")

            differentiable = isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating
            return internals.carry_over(leaf, tf.custom_gradient(identity)(leaf)) if differentiable else leaf

        return map_leaves(name, value, follow) if grad else value


class _Peeker(Watcher):
    def __init__(self, model: Model, request: Request, collector: _Collector, hooks: Hooks) -> None:
        super().__init__(model, request, lambda _: None)
        self._collector, self._hooks = collector, hooks
        self._intercepted: set[int] = set()
        self._intercept_new()

    def tap(self, name: str, value: Nest, role: TapRole, **_: object) -> Nest:
        return self._collector.before_tap(name, value)

    def finish(self) -> None:
        self.refresh(final=True)
        for name, variable, _ in self.plan.variables.values():
            self.tap(name, variable, "weight")

    def _intercept_new(self) -> None:
        for layer in internals.nested_layers(self.model):
            if id(layer) not in self._intercepted:
                self._intercepted.add(id(layer))
                intercept(self._hooks, layer, self._around, Depth.WATCH)
                reach_wrapped_layer(self._hooks, layer)
                if not getattr(layer, "built", True):  # it may make layers as it is built, just before `call`
                    intercept(self._hooks, layer, self._after_build, Depth.INNER)

    def _after_build(self, call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
        if tf.executing_eagerly():
            self.refresh()
            self._intercept_new()
        return call(*args, **kwargs)

    def _around(self, call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
        run, first = on_first(call, args, kwargs)
        if (tap := symbolic.recognize(layer)) is not None:
            output = run(first)
            if tap[1] != "never" and tf.executing_eagerly() and (tap[1] is None or output[1]):
                self._collector.before_tap(tap[0].name, output if tap[1] is None else output[0])
            return output
        with contextlib.ExitStack() as stack:
            if "state" in self.plan.layers.get(id(layer), ("", ()))[1] and (
                flavor := internals.flavor_of(layer)
            ):
                stack.enter_context(wrapped(*flavor.rnn, functools.partial(self._rnn, layer)))
            return self.call(run, layer, first)

    def _rnn(self, layer: Layer, rnn: Original, *args: Nest, **kwargs: Nest) -> Nest:
        result, states = rnn_with_states(rnn, args, kwargs)
        self.tap_states(layer, states)
        return result


def _on_host(value: Value) -> Seen:
    if isinstance(value, tf.RaggedTensor):
        return Ragged(np.array(value.flat_values), tuple(map(np.array, value.nested_row_splits)))
    if isinstance(value, tf.SparseTensor | tf.IndexedSlices):
        _, (rows, indices, dense_shape) = values.take_apart(value)
        return Sparse(np.array(indices), np.array(rows), tuple(np.array(dense_shape).tolist()))
    return np.array(tf.convert_to_tensor(value))

"""`capture.patch`."""

from __future__ import annotations

import contextlib
import fnmatch
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from capture._core.errors import CaptureWarning
from capture._core.nests import Nest, map_leaves
from capture._core.text import nearest
from capture._hooks.attributes import Hooks, Original
from capture._keras import backends, internals, symbolic
from capture._keras.interception import Depth, intercept, reach_wrapped_layer, with_first
from capture._keras.overrides import wrapped
from capture._keras.types import Layer, Model
from capture._keras.watch.attention import at_softmax
from capture._probe.layers import offers, refuse_graph
from capture._runtime import active, interventions
from capture._runtime.notices import Notices
from capture._tf import internals as tf_internals
from capture._tf import values
from capture._tf.hooks import trace_apart
from capture._tf.internals import Function, Tensor

#: A function of the value, or an array, a tensor or a variable to put in its place.
Change = Callable[[Nest], Nest] | Nest

_CHANGEABLE = {
    "input": "input",
    "output": "output",
    "preactivation": "preactivation",
    "attention": "attention",
    "output_grad": "output/grad",
}


@contextlib.contextmanager
def patch(target: Model | Layer | Function, changes: Mapping[str, Change]) -> Iterator[None]:
    """Replaces values inside a model while the `with` block runs, in eager, graph and XLA code alike.

    Gradients flow through a change. To vary it with no retrace, have it read a `tf.Variable`.

    Args:
        target: A Keras model, a `tf.Module` or a `tf.function`.
        changes: For each name, a function of the value, or an array or a variable to use in its place. A name is that
            of a tap, or a layer's path followed by `/output`, `/input`, `/preactivation`, `/attention` or
            `/output/grad`. It may be a glob.

    Returns:
        A context manager. When its block ends, everything is as it was.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.ReLU(name="relu"), keras.layers.Rescaling(10)])
        >>> with capture.patch(model, {"relu/output": lambda h: h * [1, 0]}):
        ...     model.predict(np.ones((1, 2)), verbose=0).tolist()
        [[10.0, 0.0]]
    """
    patching = _Patch(target, changes)
    with Hooks() as hooks:
        patching.install(hooks)
        yield
    patching.check_used()


@dataclass
class _Patch:
    target: Model | Layer | Function
    changes: Mapping[str, Change]

    def __post_init__(self) -> None:
        if not isinstance(self.changes, Mapping) or not all(isinstance(name, str) for name in self.changes):
            raise TypeError(
                '`changes` must be a dict from names to changes, such as {"dense/output": tf.zeros_like}.'
            )
        self.changes, self.names = dict(self.changes), list(self.changes)
        self._used: set[str] = set()
        self._ran = False
        self._parts: set[str] = set()  # the names of the tensors that have come by
        backends.refuse_foreign(self.target, "capture.patch")
        refuse_graph(self.target, "capture.patch")
        owner = internals.owner_of(self.target)
        self.target = self.target if owner is None else owner
        is_function = isinstance(self.target, tf.types.experimental.PolymorphicFunction)
        self._layers = {} if is_function else offers(self.target, "capture.patch")
        self._points = _points(self._layers)
        self._of_taps = [
            name for name in self.names if not any(_reaches(name, point) for point in self._points)
        ]
        for name in self._of_taps:
            of_layer = name.endswith(tuple(f"/{end}" for end in _CHANGEABLE.values())) and not is_function
            if of_layer and not any(_reaches(name, tap) for tap in interventions.tap_names):
                raise self._unmatched(name)

    def install(self, hooks: Hooks) -> None:
        trace_apart(hooks)
        layers = internals.nested_layers(self.target) if self._layers else []
        changed, cells = set(), internals.rnn_cells(layers)
        paths = {id(layer): path for path, (layer, _) in self._layers.items()}
        for path, (layer, whats) in self._layers.items():
            names = self.names
            # As for a watch, a name that takes in a recurrent layer leaves out its cell.
            if id(layer) in cells and (rnn := paths.get(id(cells[id(layer)][1]))):
                names = [name for name in names if not _whats_reached([name], rnn)]
            chosen = _whats_reached(names, path).intersection(whats)
            if chosen:
                changed.add(id(layer))
                point = _LayerPatch(self, path, chosen)
                intercept(hooks, layer, point.outer, Depth.OUTER)
                intercept(hooks, layer, point.inner, Depth.INNER)
        for layer in layers:
            reach_wrapped_layer(hooks, layer)
            if layer is self.target:
                intercept(hooks, layer, self._note_call, Depth.OUTER)
            if internals.is_a(layer, "RNN") and not changed.isdisjoint(
                map(id, internals.nested_layers(layer.cell))
            ):
                intercept(hooks, layer, _unfused, Depth.INNER)
            if symbolic.recognize(layer) is not None:
                intercept(hooks, layer, self._after_tap_layer, Depth.OUTER)
                intercept(hooks, layer, self._in_tap_layer, Depth.INNER)
        interventions.current.insert(0, self)
        hooks.on_restore(lambda: interventions.current.remove(self))
        if (notices := active.get(Notices)) is not None:
            notices.mark_patched(self.names)

    def check_used(self) -> None:
        for name in self.names:
            if name in self._used:
                continue
            if name in self._of_taps or (
                self._ran and not any(_matches(name, point) for point in self._points)
            ):
                raise self._unmatched(name)
            if self._ran:
                _warn(
                    f"The model ran, and never computed {name!r} by calling its layer, so nothing was changed."
                )
        now = offers(self.target, "capture.patch") if self._layers else {}
        for path in now.keys() - self._layers.keys():
            if any(_matches(name, point) for name in self.names for point in _points({path: now[path]})):
                _warn(
                    f"The layer {path!r} was made inside the block, so it was not changed. Build the model first."
                )
                break

    def before_tap(self, name: str, value: Nest, when: object = None) -> Nest:
        """Also for a layer's values. A name that is that of several tensors together gives its change them all."""
        if any(map(internals.is_symbolic, tf.nest.flatten(value))):
            return value
        whole = [pattern for pattern in self.names if _matches(pattern, name)]
        value = self._changed(name, value, whole)
        if whole == self.names or (whole and not tf.nest.is_nested(value)):
            return value

        def change(own: str, leaf: Nest) -> Nest:
            self._parts.add(own)
            return self._changed(own, leaf, [n for n in self.names if n not in whole and _matches(n, own)])

        return map_leaves(name, value, change)

    def after_tap(self, name: str, value: Nest, grad: bool = False) -> Nest:
        def change_gradient(own: str, leaf: Nest) -> Nest:
            patterns = [n for n in self.names if _matches(n, f"{own}/grad") or _matches(n, f"{name}/grad")]
            if not isinstance(leaf, tf.Tensor) or not patterns:
                return leaf
            self._used.update(patterns)

            @tf.custom_gradient  # type: ignore[untyped-decorator]
            def identity(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
                return tf.identity(x), lambda gradient: self._changed(
                    f"{own}/grad", tf.convert_to_tensor(gradient), patterns
                )

            # With no logits to go back to, a crossentropy's gradient has to come through here.
            return internals.carry_mask(leaf, identity(leaf))

        return (
            map_leaves(name, value, change_gradient)
            if any(n.endswith(("grad", "*")) for n in self.names)
            else value
        )

    def _changed(self, name: str, value: Nest, patterns: list[str]) -> Nest:
        for pattern in patterns:
            if value is not None:
                change = self.changes[pattern]
                self._used.add(pattern)
                value = tf.nest.map_structure(
                    lambda v: v if v is None or tf.is_tensor(v) else tf.convert_to_tensor(v), value
                )
                new = change(value) if callable(change) and not values.is_variable(change) else change
                value = _checked(name, value, new)
        return value

    def _note_call(self, call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
        self._ran = self._ran or not any(map(internals.is_symbolic, tf.nest.flatten((args, kwargs))))
        return call(*args, **kwargs)

    def _in_tap_layer(self, call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
        return _on_tapped(layer, call(*args, **kwargs), self.before_tap)

    def _after_tap_layer(self, call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
        return _on_tapped(layer, call(*args, **kwargs), self.after_tap)

    def _unmatched(self, name: str) -> ValueError:
        known = {*self._points, *self._parts, *interventions.tap_names}
        fix = (
            "capture.layers(model) lists the layers"
            if self._layers
            else "to change a layer's value, give its model"
        )
        return ValueError(
            f"{name!r} matches no value of a layer, and no tap that ran. The nearest names are "
            f"{nearest(name, sorted(known))}; {fix}."
        )


@dataclass(frozen=True)
class _LayerPatch:
    patch: _Patch
    path: str
    what: set[str]

    def outer(self, call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
        if "input" in self.what:
            args, kwargs = with_first(args, kwargs, lambda x: self.patch.before_tap(f"{self.path}/input", x))
        output = call(*args, **kwargs)
        return self.patch.after_tap(f"{self.path}/output", output) if "output_grad" in self.what else output

    def inner(self, call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
        def change(what: str) -> Callable[[Nest], Nest]:
            return lambda value: self.patch.before_tap(f"{self.path}/{what}", value)

        with contextlib.ExitStack() as stack:
            if "preactivation" in self.what:
                before = change("preactivation")
                stack.enter_context(wrapped(layer, "activation", lambda f, x, *a, **k: f(before(x), *a, **k)))
            if "attention" in self.what:
                stack.enter_context(at_softmax(layer, change("attention"), first=True))
            output = call(*args, **kwargs)
        return change("output")(output) if "output" in self.what else output


def _points(layers: Mapping[str, tuple[Layer, list[str]]]) -> list[str]:
    return [
        f"{path}/{end}"
        for path, (_, whats) in layers.items()
        for what, end in _CHANGEABLE.items()
        if what in whats
    ]


def _whats_reached(patterns: list[str], path: str) -> set[str]:
    return {
        what for what, end in _CHANGEABLE.items() if any(_reaches(one, f"{path}/{end}") for one in patterns)
    }


def _warn(message: str) -> None:
    warnings.warn(message, CaptureWarning, 5)


def _unfused(call: Original, layer: Layer, args: Nest, kwargs: Nest) -> Nest:
    with internals.unfused(layer):
        return call(*args, **kwargs)


def _on_tapped(layer: Layer, output: Nest, visit: Callable[[str, Nest], Nest]) -> Nest:
    spec, when = symbolic.recognize(layer) or (None, None)
    assert spec is not None
    return [visit(spec.name, output[0]), output[1]] if when == "input" else visit(spec.name, output)


def _matches(pattern: str, name: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _reaches(pattern: str, name: str) -> bool:
    """Whether it matches the name, or one of the tensors of a value of that name, such as `name/0`."""
    if _matches(pattern, name):
        return True
    end = "/grad" if pattern.endswith("/grad") else ""
    if name.endswith("/grad") != bool(end):
        return False
    parts = pattern.removesuffix(end).split("/")
    # Only what follows "input" or "output" is a key: "*/attention" is no part of every value.
    stems = ("/".join(parts[:n]) for n in range(1, len(parts)) if parts[n - 1] in ("input", "output"))
    return any(_matches(stem + end, name) for stem in stems)


def _checked(name: str, old: Nest, new: Nest) -> Nest:
    if tf.nest.is_nested(old):
        try:
            return tf.nest.map_structure(lambda *pair: _checked(name, *pair), old, new, check_types=False)
        except ValueError as error:
            raise ValueError(
                f"{name!r} has several tensors, and its change must give as many. {error}"
            ) from None
    if old is None or new is old:
        return old
    if not (tf.is_tensor(new) or values.is_variable(new)):
        # NumPy's default width is no choice of the user's.
        array, dtype = np.asarray(new), tf.as_dtype(old.dtype)
        if array.dtype == object:
            raise TypeError(f"The change of {name!r} gave {new!r}. It must give a tensor or an array.")
        alike = array.dtype.kind == ("f" if dtype.is_floating else np.dtype(dtype.as_numpy_dtype).kind)
        new = tf.constant(array.astype(dtype.as_numpy_dtype) if alike else array)
    new = tf.convert_to_tensor(new) if values.is_variable(new) else new
    if new.dtype != old.dtype:
        raise TypeError(
            f"{name!r} is {old.dtype.name}, and its change gave {new.dtype.name}. Cast it with tf.cast."
        )
    wrong = f"{name!r} has shape {old.shape}, and its change must keep that. To fill it, use lambda x: x * 0 + number."
    if not old.shape.is_compatible_with(new.shape):
        raise ValueError(f"{wrong} It gave {new.shape}.")
    if isinstance(old, tf.Tensor) and not (old.shape.is_fully_defined() and new.shape.is_fully_defined()):
        # XLA drops an assertion, but refuses to compile a reshape that doesn't fit.
        checks = (
            [] if tf_internals.in_xla() else [tf.debugging.assert_equal(tf.shape(new), tf.shape(old), wrong)]
        )
        with tf.control_dependencies(checks):
            new = tf.reshape(new, tf.shape(old), name="change_must_keep_shape")
        new.set_shape(old.shape)
    return internals.carry_mask(old, new)

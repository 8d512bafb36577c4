"""`capture.tap`."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import tensorflow as tf

from capture import _active
from capture._core.options import disabled
from capture._core.record import Record
from capture._core.sampling import Every
from capture._core.spec import Spec, parse_spec
from capture._keras import internals as keras_internals
from capture._keras import symbolic
from capture._runtime.patches import unconverted
from capture._tf.device import values
from capture._tf.device.layout import Bundle
from capture._tf.device.trace import note_traced_without_session
from capture._tf.tapping import Leaf

_Value = TypeVar("_Value")


@unconverted
def tap(
    name: str,
    value: _Value,
    *,
    when: Any = None,
    every: Every | None = None,
    keep: Literal["values", "stats"] | None = None,
    dims: str | Sequence[str] | None = None,
    grad: bool = False,
    callback: Callable[[Record], object] | None = None,
    examples: int | None = None,
    histogram: bool | None = None,
    allow_nonfinite: bool = False,
) -> _Value:
    """Records `value` under `name` each time that this line runs, and returns it. With no session, adds no op.

    Args:
        name: Any text.
        value: A tensor, a variable or a symbolic Keras tensor, or a dict, list or tuple of them, which are
            recorded as `name/key` and `name/0`.
        when: Record only if this holds: a Python bool, or a scalar bool tensor.
        every: Overrides the session's, as do `keep`, `examples` and `histogram`.
        dims: A name for each axis, for xarray.
        grad: Also record the gradient that flows back into the returned value, as `name/grad`.
        callback: Called on the host with each record, so `breakpoint()` works in it. Under XLA it runs after
            the step.
        allow_nonfinite: NaN and Inf are expected here, as in a mask.
    """
    if _active.recording is None and disabled():
        return value
    options = {"every": every, "keep": keep, "dims": dims, "grad": grad, "callback": callback}
    options |= {"examples": examples, "histogram": histogram, "allow_nonfinite": allow_nonfinite}
    return tap_spec(parse_spec(name, options), value, when)  # type: ignore[no-any-return]


def tap_spec(spec: Spec, value: Any, when: Any = None, *, lenient: bool = False, **leaf_options: Any) -> Any:
    """As `tap`. With `lenient`, for values that the user didn't choose, it passes over what it can't record."""
    named = dict(_named(spec.name, value))
    if any(map(keras_internals.is_symbolic, (when, *named.values()))):
        return value if lenient else _tap_symbolic(spec, value, named, when)
    when = _condition(spec, when)
    specs = {name: _with_role(spec.named(name), leaf) for name, leaf in named.items()}
    if lenient:
        named = {name: leaf for name, leaf in named.items() if values.is_recordable(leaf)}
    else:
        for name, leaf in named.items():
            values.check(specs[name], leaf, alone=leaf is value)

    recording = _active.recording
    if recording is None:
        for name in () if tf.executing_eagerly() else named:
            note_traced_without_session(name)
        return value
    bundle = None
    if spec.callback is not None:
        outline = _replace(spec.name, value, lambda name, _: None, _plain)
        bundle = Bundle(
            spec.name,
            spec.callback,
            lambda found: _replace(spec.name, outline, lambda name, _: found.get(name), _plain),
        )
    leaves = [
        Leaf(specs[name], keras_internals.unwrapped(leaf), optional=lenient, **leaf_options)
        for name, leaf in named.items()
    ]
    results = recording.tapper.tap(leaves, when, bundle)
    changed = {
        leaf.spec.name: new for leaf, new in zip(leaves, results, strict=True) if new is not leaf.value
    }
    return _replace(spec.name, value, changed.get) if changed else value


def _with_role(spec: Spec, value: Any) -> Spec:
    """A variable is known for what it is, whoever taps it."""
    if spec.role != "tap" or not values.is_variable(value):
        return spec
    return dataclasses.replace(spec, role="weight" if value.trainable else "non_trainable")


def _tap_symbolic(spec: Spec, value: Any, named: dict[str, Any], when: Any) -> Any:
    when = when if keras_internals.is_symbolic(when) else _condition(spec, when)
    if spec.callback is not None or any(leaf is value for leaf in named.values()):
        return symbolic.insert(spec, value, when)
    # A layer for each, or using one of them would pull all the others into the model.
    return _replace(
        spec.name, value, lambda name, leaf: leaf if leaf is None else tap_spec(spec.named(name), leaf, when)
    )


def _condition(spec: Spec, when: Any) -> Any:
    """`when` as a Python bool, or as a scalar tensor of the graph being built."""
    if when is None or isinstance(when, bool | np.bool_):
        return when is None or bool(when)
    if isinstance(when, tf.Tensor | np.ndarray) or values.is_variable(when):
        tensor = tf.convert_to_tensor(when)
        if tensor.dtype == tf.bool and tensor.shape.rank in (0, None):
            return bool(tensor) if not tf.is_symbolic_tensor(tensor) else tensor
        what = f"a {tensor.dtype.name} tensor of shape {tensor.shape}"
    else:
        what = repr(when)
    raise TypeError(
        f"`when` of the tap {spec.name!r} is {what}. Give a Python bool or a scalar bool tensor, such as "
        "tf.reduce_any(condition)."
    )


def _children(value: Any) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return None


def _named(name: str, value: Any, seen: set[str] | None = None) -> Iterator[tuple[str, Any]]:
    """Each leaf with its tap name. A `None` inside a dict, list or tuple stands for nothing."""
    children = _children(value)
    seen = set() if seen is None else seen
    if children is None:
        if name in seen:
            raise ValueError(f"Two of the tapped values would both be named {name!r}. Give them other keys.")
        seen.add(name)
        yield name, value
    for key, child in children or ():
        if child is not None:
            yield from _named(f"{name}/{key}", child, seen)


def _same_type(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, MutableMapping | list):
        same = copy.copy(value)  # a subclass may have attributes, and any constructor
        for key, child in children.items():
            same[key] = child
        return same
    if hasattr(value, "_fields"):
        return value._make(children.values())
    return type(value)(children if isinstance(value, Mapping) else children.values())


def _plain(value: Any, children: dict[Any, Any]) -> Any:
    """For a callback, which gets arrays where a subclass may insist on tensors."""
    if isinstance(value, Mapping):
        return OrderedDict(children) if isinstance(value, OrderedDict) else children
    if hasattr(value, "_fields"):
        return value._make(children.values())
    return (tuple if isinstance(value, tuple) else list)(children.values())


def _replace(
    name: str,
    value: Any,
    new: Callable[[str, Any], Any],
    rebuild: Callable[[Any, dict[Any, Any]], Any] = _same_type,
) -> Any:
    """The same structure, with `new(name, leaf)` for each leaf."""
    children = _children(value)
    if children is None:
        return new(name, value)
    return rebuild(value, {key: _replace(f"{name}/{key}", child, new, rebuild) for key, child in children})

"""`capture.tap`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest, map_leaves, named_leaves, plain_container
from capture._core.options import Keep, disabled
from capture._core.record import Record
from capture._core.sampling import Every
from capture._core.spec import MOST_TAPS, CallbackGroup, TapSpec, Transform, parse_spec
from capture._hooks.attributes import unconverted
from capture._keras import backends, symbolic
from capture._keras import internals as keras_internals
from capture._runtime import active, interventions
from capture._tf import values
from capture._tf.internals import Tensor
from capture._tf.tapping import TappedValue, Tapper
from capture._tf.trace import note_left_out

_Value = TypeVar("_Value")


@unconverted
def tap(
    name: str,
    value: _Value,
    *,
    when: bool | Tensor | None = None,
    every: Every | None = None,
    keep: Keep | None = None,
    dims: str | Sequence[str] | None = None,
    grad: bool = False,
    callback: Callable[[Record], object] | None = None,
    examples: int | None = None,
    histogram: bool | None = None,
    allow_nonfinite: bool = False,
    transform: Transform | None = None,
) -> _Value:
    """Records `value` under `name` each time that this line runs, and returns it. With no session, adds no op.

    Args:
        name: Any text.
        value: A tensor, a variable or a symbolic Keras tensor, or a dict, list or tuple of them, which are
            recorded as `name/key` and `name/0`.
        when: Record only if this holds: a Python bool, or a scalar bool tensor.
        every: Record every Nth step. By default, as the session does.
        keep: `"values"`, `"stats"` or `"fingerprint"`. By default, as the session does.
        dims: A name for each axis, for xarray.
        grad: Also record the gradient that flows back into the returned value, as `name/grad`.
        callback: Called on the host with each record, so `breakpoint()` works in it. Under XLA it runs after
            the step.
        examples: Keep only the first N examples. By default, as the session does.
        histogram: With `keep="stats"`, also keep a histogram. By default, as the session does.
        allow_nonfinite: NaN and Inf are expected here, as in a mask.
        transform: Record `transform(value)`, such as a slice or a mean. It runs on the device, and only on
            recorded steps. The returned value is untouched.

    Returns:
        `value`. With `grad=True`, or for a symbolic tensor, go on with the result and not with the argument.

    Example:
        >>> w = tf.Variable(3.0)
        >>> with capture.session("runs/tap"), tf.GradientTape() as tape:
        ...     h = capture.tap("h", 2 * w, grad=True)
        ...     _ = tape.gradient(h * h, w)
        >>> run = capture.open("runs/tap")
        >>> [float(next(run.records(name)).value) for name in ("h", "h/grad")]
        [6.0, 12.0]
    """
    if isinstance(name, str) and len(interventions.tap_names) < MOST_TAPS:
        interventions.tap_names.add(name)
    outside = interventions.current[:]
    if backends.is_foreign(value):
        if outside or active.get(Tapper) is not None:
            backends.refuse_foreign(value, f"The tap {name!r}")
        return value
    for one in outside:
        value = one.before_tap(name, value, when)
    if active.get(Tapper) is not None or not disabled():
        options = {"every": every, "keep": keep, "dims": dims, "grad": grad, "callback": callback}
        options |= {"examples": examples, "histogram": histogram, "allow_nonfinite": allow_nonfinite}
        value = tap_spec(parse_spec(name, options | {"transform": transform}), value, when)
    for one in outside[::-1]:
        value = one.after_tap(name, value, grad)
    return value


def tap_spec(
    spec: TapSpec,
    value: Nest,
    when: bool | Tensor | None = None,
    *,
    lenient: bool = False,
    **leaf_options: Any,
) -> Any:
    """As `tap`. With `lenient`, for values that the user didn't choose, it passes over what it can't record."""
    named = dict(named_leaves(spec.name, value))
    if any(map(keras_internals.is_symbolic, (when, *named.values()))):
        return value if lenient else _tap_symbolic(spec, value, named, when)
    when = _condition(spec, when)
    specs = {name: _with_role(spec.named(name), leaf) for name, leaf in named.items()}
    if lenient:
        named = {name: leaf for name, leaf in named.items() if values.is_recordable(leaf)}
    else:
        for name, leaf in named.items():
            values.check(specs[name], leaf, alone=leaf is value)

    tapper = active.get(Tapper)
    if tapper is None:
        for name in () if tf.executing_eagerly() else named:
            note_left_out(name)
        return value
    callback_group = None
    if spec.callback is not None:
        outline = map_leaves(spec.name, value, lambda name, _: None, plain_container)
        callback_group = CallbackGroup(
            spec.name,
            spec.callback,
            lambda found: map_leaves(spec.name, outline, lambda name, _: found.get(name), plain_container),
        )
    leaves = [
        TappedValue(specs[name], keras_internals.unwrapped(leaf), optional=lenient, **leaf_options)
        for name, leaf in named.items()
    ]
    results = tapper.tap(leaves, when, callback_group)
    changed = {
        leaf.spec.name: keras_internals.carry_over(leaf.value, new)
        for leaf, new in zip(leaves, results, strict=True)
        if new is not leaf.value
    }
    return map_leaves(spec.name, value, changed.get) if changed else value


def _with_role(spec: TapSpec, value: Nest) -> TapSpec:
    """A variable is known for what it is, whoever taps it."""
    if spec.role != "tap" or not values.is_variable(value):
        return spec
    return dataclasses.replace(spec, role="weight" if value.trainable else "non_trainable")


def _tap_symbolic(spec: TapSpec, value: Nest, named: dict[str, Any], when: bool | Tensor | None) -> Any:
    when = when if keras_internals.is_symbolic(when) else _condition(spec, when)
    if spec.callback is not None or any(leaf is value for leaf in named.values()):
        return symbolic.insert(spec, value, when)
    # A layer for each, or using one of them would pull all the others into the model.
    return map_leaves(
        spec.name, value, lambda name, leaf: leaf if leaf is None else tap_spec(spec.named(name), leaf, when)
    )


def _condition(spec: TapSpec, when: bool | Tensor | None) -> Any:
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

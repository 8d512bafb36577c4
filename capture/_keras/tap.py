"""`capture.tap`, and what every tap does with a value: names its leaves, and hands them to the back end.

A tap on a symbolic tensor becomes a layer instead (`tap_layers`). `peek` and `patch` see a tap through `interception`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from capture._core.nests import Nest, map_leaves, named_leaves, plain_container
from capture._core.options import Keep, disabled
from capture._core.record import Record
from capture._core.sampling import Every
from capture._core.spec import MOST_TAPS, CallbackGroup, TapSpec, Transform, parse_spec
from capture._hooks.attributes import unconverted
from capture._keras import interception, internals, tap_layers
from capture._keras.tap_layers import TapLayers
from capture._runtime import active, backend
from capture._runtime.backend import TappedValue, Tensor

_Value = TypeVar("_Value")
#: The names of this process's taps so far, up to a limit, so that `patch` can tell a misspelt one.
tap_names: set[str] = set()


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
    if isinstance(name, str) and len(tap_names) < MOST_TAPS:
        tap_names.add(name)
    in_session = active.get(TapLayers) is not None
    if internals.is_foreign(value):
        if in_session or any(one.is_active() for one in interception.interceptors):
            internals.refuse_foreign(value, f"The tap {name!r}")
        return value

    def record(value: Nest) -> Nest:
        if not in_session and disabled():
            return value
        options = {"every": every, "keep": keep, "dims": dims, "grad": grad, "callback": callback}
        options |= {"examples": examples, "histogram": histogram, "allow_nonfinite": allow_nonfinite}
        return tap_spec(parse_spec(name, options | {"transform": transform}), value, when)

    result: _Value = interception.around_tap(name, value, when, grad, record)
    return result


def tap_spec(spec: TapSpec, value: Nest, when: Any = None, *, lenient: bool = False, **how: Any) -> Nest:
    """As `tap`. With `lenient`, for values that the user didn't choose, it passes over what it can't record.

    `how` has further fields of each `TappedValue`.
    """
    framework, named = backend.current(), dict(named_leaves(spec.name, value))
    if internals.has_symbolic(when) or any(map(internals.has_symbolic, named.values())):
        return value if lenient else _tap_symbolic(spec, value, when)
    group = None
    if spec.callback is not None:
        outline = map_leaves(spec.name, value, lambda name, _: None, plain_container)
        group = CallbackGroup(
            spec.name,
            spec.callback,
            lambda found: map_leaves(spec.name, outline, lambda name, _: found.get(name), plain_container),
        )
    tapped = [
        TappedValue(_with_role(spec.named(name), leaf), framework.variable(leaf), optional=lenient, **how)
        for name, leaf in named.items()
        if not lenient or framework.is_tensor(leaf)
    ]
    results = framework.tap(
        tapped, framework.condition(spec.name, when), group, nested=spec.name not in named
    )
    changed = {one.spec.name: new for one, new in zip(tapped, results, strict=True) if new is not one.value}
    return map_leaves(spec.name, value, lambda name, old: changed.get(name, old)) if changed else value


def _with_role(spec: TapSpec, value: Nest) -> TapSpec:
    """A variable is known for what it is, whoever taps it."""
    if spec.role != "tap" or not backend.current().is_variable(value):
        return spec
    return dataclasses.replace(spec, role="weight" if value.trainable else "non_trainable")


def _tap_symbolic(spec: TapSpec, value: Nest, when: Any) -> Nest:
    internals.require("layers")
    when = when if internals.has_symbolic(when) else backend.current().condition(spec.name, when)
    if spec.callback is not None or spec.name in dict(named_leaves(spec.name, value)):
        return tap_layers.insert(spec, value, when)
    # A layer for each, or using one of them would pull all the others into the model.
    return map_leaves(
        spec.name, value, lambda name, leaf: leaf if leaf is None else tap_spec(spec.named(name), leaf, when)
    )

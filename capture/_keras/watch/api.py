"""`capture.watch`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Unpack

from capture._core.nests import Nest
from capture._core.options import disabled
from capture._core.spec import TapOptions
from capture._keras.types import Layer, Model, Variable
from capture._keras.watch.request import parse_request
from capture._keras.watch.watchers import Watchers
from capture._runtime import active
from capture._tf.internals import Tensor


class WatchOptions(TapOptions, total=False):
    when: bool | Tensor | Variable | None
    ids: Callable[[Nest, Nest], Nest] | None


def watch(
    model: Model | Layer,
    layers: object = "*",
    what: str | Sequence[str] = ("output",),
    prefix: str = "",
    **tap_options: Unpack[WatchOptions],
) -> None:
    """Taps the layers of a Keras model until the session ends, with no edit to the model.

    Args:
        model: A model or a layer of Keras 3 or tf-keras, or a `tf.Module`.
        layers: A glob or compiled regex on a layer's path (the layer names below `model`, joined by `/`), a
            layer, a layer class, a function of a layer, or a list of them.
        what: Any of `"input"`, `"output"`, `"preactivation"`, `"output_grad"`, `"weight"`, `"weight_grad"`,
            `"update"`, `"slot"`, `"state"`, `"attention"`, `"batch"`, `"id"` and `"logs"`.
        prefix: Goes before each tap's name, to tell apart models whose layer names clash.
        **tap_options: `when`, `every`, `keep`, `dims`, `grad`, `callback`, `examples`, `histogram`,
            `allow_nonfinite` and `transform`, as for `capture.tap`. `grad` adds the gradient of each input,
            preactivation, output, weight and attention score in `what`. And `ids`, a function of a dataset's
            `(x, y)` that gives each example's id.

    Returns:
        Nothing. The records are in the session's run, under names such as `<path>/output`.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="head")])
        >>> model.compile("sgd", "mse")
        >>> with capture.session("runs/watch"):
        ...     capture.watch(model, "head", what=("output", "weight_grad"))
        ...     _ = model.fit(np.ones((8, 4)), np.ones((8, 2)), verbose=0)
        >>> sorted(capture.open("runs/watch").taps)
        ['head/bias/grad', 'head/kernel/grad', 'head/output']
    """
    if active.get(Watchers) is not None or not disabled():
        request = parse_request(layers, what, prefix, tap_options)
        _watchers().add(model, request)


def watch_fitted(layers: object = "*", what: str | Sequence[str] = ("output",)) -> None:
    """Watches each model from its first training step on. Those after the first get a prefix."""
    if active.get(Watchers) is not None or not disabled():
        _watchers().add_for_fitted(parse_request(layers, what, "", {}))


def _watchers() -> Watchers:
    if (watchers := active.get(Watchers)) is None:
        raise RuntimeError(
            "capture.watch needs an open session. Call it inside `with capture.session(...):`."
        )
    return watchers

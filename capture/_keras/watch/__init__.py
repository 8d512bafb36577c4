"""`capture.watch`: taps on a Keras model, with no edit to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from capture import _active
from capture._core.options import disabled
from capture._keras.watch.request import parse_request

if TYPE_CHECKING:
    from capture._keras.watch.watchers import Watchers


def watch(
    model: Any,
    layers: Any = "*",
    what: str | Sequence[str] = ("output",),
    prefix: str = "",
    **tap_options: Any,
) -> None:
    """Taps the layers of a Keras model until the session ends.

    Args:
        model: A model or a layer, of Keras 3 or tf-keras.
        layers: A glob or compiled regex on a layer's path (the layer names below `model`, joined by `/`), a
            layer, a layer class, a function of a layer, or a list of them.
        what: Any of `"input"`, `"output"`, `"preactivation"`, `"output_grad"`, `"weight"`, `"weight_grad"`,
            `"update"`, `"state"`, `"attention"` and `"batch"`.
        prefix: Goes before each tap's name, to tell apart models whose layer names clash.
        tap_options: Those of `capture.tap`.
    """
    if _active.recording is not None or not disabled():
        request = parse_request(layers, what, prefix, tap_options)
        _watchers().add(model, request)


def watch_fitted(layers: Any = "*", what: str | Sequence[str] = ("output",), **tap_options: Any) -> None:
    """Watches each model from its first `fit` on. Those after the first get a prefix."""
    if _active.recording is not None or not disabled():
        _watchers().add_for_fitted(parse_request(layers, what, "", tap_options))


def _watchers() -> Watchers:
    if _active.recording is None:
        raise RuntimeError(
            "capture.watch needs an open session. Call it inside `with capture.session(...):`."
        )
    return _active.recording.watchers

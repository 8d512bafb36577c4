"""Finds a step's loss where TensorFlow is told it: it is what a tape differentiates by the variables."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._tf import internals
from capture._tf.internals import Tensor

_UNSCALED, _FOUND = "_capture_unscaled", "_capture_found"


def note_scaled(loss: Tensor, scaled: Tensor) -> Tensor:
    """`scaled` is what a loss scaler made of `loss`."""
    if scaled is not loss and isinstance(scaled, tf.Tensor):
        setattr(scaled, _UNSCALED, loss)
    return scaled


def announce_loss(
    tell: Callable[[Nest, Nest], None],
    original: Original,
    tape: tf.GradientTape,
    target: Nest,
    sources: Nest,
    output_gradients: Nest = None,
    *args: object,
    **kwargs: object,
) -> Nest:
    """Around `GradientTape.gradient`. A pass that is given gradients to begin with is only a part of another."""
    if output_gradients is None:
        with internals.stop_recording():
            tell(target, sources)
    return original(tape, target, sources, output_gradients, *args, **kwargs)


def gradient(
    found: Callable[[Tensor, Callable[[], Tensor]], None],
    original: Original,
    tape: tf.GradientTape,
    target: Nest,
    sources: Nest,
    output_gradients: Nest = None,
    *args: object,
    **kwargs: object,
) -> Nest:
    """Around `GradientTape.gradient`. `found` gets the loss, and what computes its gradient's norm, both unscaled."""
    gradients = original(tape, target, sources, output_gradients, *args, **kwargs)
    targets = [
        one
        for one in tf.nest.flatten(target)
        if isinstance(one, tf.Tensor) and one.dtype.is_floating and not hasattr(one, _FOUND)
    ]
    if (
        targets
        and output_gradients is None
        and any(hasattr(one, "assign") for one in tf.nest.flatten(sources))
    ):
        for one in targets:  # a persistent tape may be asked again, for other variables
            setattr(one, _FOUND, True)

        def norm() -> Tensor:
            given = (one for one in tf.nest.flatten(gradients) if one is not None)
            wide = [
                tf.cast(one.values if isinstance(one, tf.IndexedSlices) else one, tf.float32) for one in given
            ]
            return tf.linalg.global_norm(wide) * tf.math.divide_no_nan(loss, _total(targets))

        with internals.own_ops(), internals.stop_recording():
            loss = _total([getattr(one, _UNSCALED, one) for one in targets])
        with internals.stop_recording():
            found(loss, norm)
    return gradients


def _total(tensors: list[Tensor]) -> Tensor:
    return tf.add_n([tf.reduce_sum(tf.cast(tensor, tf.float32)) for tensor in tensors])

"""Sees the gradient that flows into a tensor, whether or not anything below it trains."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from capture._device import internals
from capture._device.variables import outside_traces
from capture._patches import Patches

_SCALE = "_capture_loss_scale"
_probes: dict[int, Any] = {}


def _probe() -> Any | None:
    """A tensor that every tape watches and differentiates by, and that each gradient tap depends on.

    A tape skips all that lies on no path to its sources, such as a frozen layer. The probe is long enough to be
    passed into nested functions as an input, where a short one would be copied in as a constant.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return None
    key = internals.eager_context_id()
    if key not in _probes:
        with outside_traces(""):
            _probes[key] = tf.constant([0.0] * 129)
    return _probes[key]


def intercept(value: Any, receive: Callable[[Any], list[Any]]) -> Any:
    """`value`, such that `receive` gets its gradient. The gradient goes on once what that returns has run."""
    if isinstance(value, tf.RaggedTensor):
        return value.with_flat_values(
            intercept(value.flat_values, lambda g: receive(value.with_flat_values(g)))
        )
    if isinstance(value, tf.SparseTensor):
        return value.with_values(intercept(value.values, lambda g: receive(value.with_values(g))))

    def identity(tensor: Any, *probe: Any) -> tuple[Any, Callable[..., Any]]:
        def backward(gradient: Any) -> list[Any]:
            return [after(receive(gradient), gradient), *[None] * len(probe)]

        return tf.identity(tensor), backward

    probes = [probe for probe in [_probe()] if probe is not None]
    return carry_over(value, tf.custom_gradient(identity)(value, *probes))


def after(done: list[Any], value: Any) -> Any:
    """`value`, which now can't be used without `done` having run."""
    if not done:
        return value
    with tf.control_dependencies(done):
        return carry_over(value, tf.nest.map_structure(tf.identity, value, expand_composites=True))


def carry_over(old: Any, new: Any) -> Any:
    """Gives `new` all that Keras reads off `old`: its mask, and the logits behind a softmax."""
    if isinstance(old, tf.Tensor):
        if tf.is_symbolic_tensor(old) and old.op.type in ("Softmax", "Sigmoid"):
            new._keras_logits = old.op.inputs[0]
        for name in ("_keras_mask", "_keras_logits"):
            if hasattr(old, name):
                setattr(new, name, getattr(old, name))
    return new


class Tapes:
    """Adds the probe to every tape, and says which backward passes carry a loss scale."""

    def __init__(self, announce_scale: Callable[[Any], None]) -> None:
        self._announce_scale = announce_scale
        self._tapes: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        internals.hook_tapes(patches, self._started)
        patches.wrap(tf.GradientTape, "gradient", self._gradient)

    def scaled(self, loss: Any, scaled_loss: Any, scale: Any) -> None:
        """Notes that an optimizer has scaled a loss."""
        if isinstance(scaled_loss, tf.Tensor) and scaled_loss is not loss:
            setattr(scaled_loss, _SCALE, scale)
            if isinstance(loss, tf.Tensor):
                setattr(loss, _SCALE, None)
        for tape in list(self._tapes):
            if internals.is_recording(tape) and tape._capture_thread == threading.get_ident():
                setattr(tape, _SCALE, scale)

    def _started(self, tape: Any) -> None:
        probe = _probe()
        if probe is not None:
            tape.watch(probe)
        tape._capture_thread = threading.get_ident()
        self._tapes.add(tape)

    def _gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        probe = _probe()
        if probe is None:
            return original(tape, target, sources, *args, **kwargs)
        # A target that was changed after scaling has the scale last applied under its tape.
        scale = getattr(target, _SCALE, getattr(tape, _SCALE, None))
        if scale is not None:
            self._announce_scale(scale)
        gradients, _ = original(tape, target, (sources, probe), *args, **kwargs)
        if scale is not None:
            self._announce_scale(0.0)
        return gradients

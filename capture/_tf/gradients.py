"""Sees the gradient that flows into a tensor, whether or not anything below it trains.

`tapping` puts an identity with a custom gradient on the tensor. A tape would skip that if no source lay below it, so
each also depends on a probe, which every tape is made to watch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._tf import internals
from capture._tf.internals import Tensor, Value
from capture._tf.variables import outside_traces

_PROBE_SIZE = 129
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
            _probes[key] = tf.constant([0.0] * _PROBE_SIZE)
    return _probes[key]


def is_probe(tensor: Tensor) -> bool:
    return any(tensor is probe for probe in _probes.values())


def intercept(value: Value, receive: Callable[[Any], list[Any]]) -> Any:
    """`value`, such that `receive` gets its gradient. The gradient goes on once what that returns has run."""
    if isinstance(value, tf.RaggedTensor):
        return value.with_flat_values(
            intercept(value.flat_values, lambda g: receive(value.with_flat_values(g)))
        )
    if isinstance(value, tf.SparseTensor):
        return value.with_values(intercept(value.values, lambda g: receive(value.with_values(g))))

    def identity(tensor: Tensor, *probe: Any) -> tuple[Any, Callable[..., Any]]:
        def backward(gradient: Value) -> list[Any]:
            done = receive(gradient) if made else []
            # The probe's gradient keeps the write alive where nothing wants the tensor's.
            return [
                after(done, gradient),
                *(after(done, tf.zeros(_PROBE_SIZE)) if done else None for _ in probe),
            ]

        return tf.identity(tensor), backward

    probes = [probe for probe in [_probe()] if probe is not None]
    made = False  # forward mode runs `backward` at once, on made-up gradients
    result = tf.custom_gradient(identity)(value, *probes)
    made = True
    if not tf.executing_eagerly():
        internals.free_gradient_with_graph(result.op)
    return result


def after(done: list[Any], value: Value) -> Any:
    """`value`, which now can't be used without `done` having run."""
    if not done:
        return value
    with tf.control_dependencies(done):
        return tf.nest.map_structure(tf.identity, value, expand_composites=True)


def unscaled(gradient: Value, loss_scale: Tensor | None) -> Any:
    """In at least float32, since small gradients vanish in half precision, which is why they were scaled."""
    if loss_scale is None:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(unscaled(gradient.values, loss_scale), gradient.indices, gradient.dense_shape)
    wide = tf.cast(gradient, tf.float32) if gradient.dtype.size < 4 else gradient
    return wide / tf.cast(loss_scale, wide.dtype)


def watch_probe(tape: tf.GradientTape) -> None:
    if (probe := _probe()) is not None:
        tape.watch(probe)


class _Thread(threading.local):
    in_backward_pass = False


@dataclass(frozen=True)
class Tapes:
    """Takes each backward pass down to the probe, and then ends its loss scale."""

    _end_loss_scale: Callable[[], None]
    _here: _Thread = field(default_factory=_Thread)
    #: In this process, since a trace outlives its session.
    any_loss_scaled: ClassVar[bool] = False

    def gradient(
        self,
        original: Original,
        tape: tf.GradientTape,
        target: Nest,
        sources: Nest,
        *args: object,
        **kwargs: object,
    ) -> Nest:
        probe = _probe()
        if probe is None:
            return original(tape, target, sources, *args, **kwargs)
        inner, self._here.in_backward_pass = self._here.in_backward_pass, True  # `recompute_grad` nests them
        try:
            gradients, _ = original(tape, target, (sources, probe), *args, **kwargs)
        except LookupError as error:
            error.add_note(
                "capture takes the backward pass down to every tap with grad=True and every layer watched for "
                '"output_grad". If one lies before an op that has no gradient, leave it out.'
            )
            raise
        finally:
            self._here.in_backward_pass = inner
        if Tapes.any_loss_scaled and not inner:
            self._end_loss_scale()
        return gradients

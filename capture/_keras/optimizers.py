"""Sees the gradients that a Keras optimizer gets, its loss scale, and the steps that it skips."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._keras import internals
from capture._keras.internals import KerasFlavor
from capture._keras.types import Loss, Optimizer
from capture._keras.watch.thread_state import KerasState
from capture._keras.watch.watchers import Watchers
from capture._runtime.writes import EntryType
from capture._tf import inlining
from capture._tf import internals as tf_internals
from capture._tf.tapping import Tapper


@dataclass(frozen=True)
class Optimizers:
    _state: KerasState
    _watchers: Watchers
    _tapper: Tapper

    def scale_loss(self, scale_loss: Original, optimizer: Optimizer, loss: Loss) -> Any:
        scaled, scale = scale_loss(optimizer, loss), internals.loss_scale(optimizer)
        return scaled if scale is None else self._tapper.follow_scale(scaled, scale)

    def note_loss(self, scale_loss: Original, optimizer: Optimizer, loss: Loss) -> Any:
        """A scaler skips a step for a NaN of the forward pass too, and only the loss tells that from an overflow."""
        if isinstance(loss, tf.Tensor) and hasattr(optimizer, "inner_optimizer"):
            with tf_internals.own_ops():
                total = tf.reduce_sum(tf.cast(loss, tf.float32))
            self._tapper.signal(EntryType.LOSS, total)
        scaled = scale_loss(optimizer, loss)
        if isinstance(scaled, tf.Tensor):
            inlining.note_scaled(scaled, lambda: internals.loss_scale(optimizer))
        return scaled

    def apply(
        self, flavor: KerasFlavor, apply: Original, optimizer: Optimizer, /, *args: Nest, **kwargs: Nest
    ) -> Any:
        """Around the outermost call that hands gradients to an optimizer."""
        if self._state.applying or tf.distribute.in_cross_replica_context() or _inside_loss_scaler(optimizer):
            return apply(optimizer, *args, **kwargs)
        gradients, variables, arguments = internals.split_gradients(flavor, args, kwargs)
        args, kwargs = arguments(gradients)  # the caller's iterator is used up
        pairs = list(
            zip(gradients, internals.optimized(optimizer) if variables is None else variables, strict=False)
        )

        scale = internals.loss_scale(optimizer)
        dynamic = hasattr(optimizer, "inner_optimizer")
        if dynamic:
            object.__setattr__(optimizer.inner_optimizer, "_capture_inner", True)
        self._state.applying = True
        try:
            # tf-keras has taken the scale out already.
            with self._watchers.applying(optimizer, pairs, None if flavor.is_legacy else scale):
                result = apply(optimizer, *args, **kwargs)
        finally:
            self._state.applying = False
            if dynamic:
                vars(optimizer.inner_optimizer).pop("_capture_inner", None)
        if dynamic:
            # At a scale of 1 or less the scale is not to blame, and the NaN is real.
            self._tapper.signal(EntryType.SKIPPED, (internals.loss_scale(optimizer) < scale) & (scale > 1))
        return result


def _inside_loss_scaler(optimizer: Optimizer) -> bool:
    """Under a strategy, a loss scaler calls its inner optimizer from new threads."""
    return "_capture_inner" in vars(optimizer)

"""`what="batch"`: a step's data, the model's prediction, and the loss of each example."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from capture._device import internals as tf_internals
from capture._keras import internals
from capture._watch.watcher import Watcher


class Batch:
    """Follows one watched model through one step, on one replica.

    A Keras step gives the data. In a hand-written one, `x` is what the model is called on, and the rest is what
    a Keras loss is called on afterwards.
    """

    def __init__(self, watcher: Watcher, data: Any | None) -> None:
        # An overridden `train_step` may take data that Keras can't unpack.
        unpackable = data is not None and not (isinstance(data, tuple | list) and len(data) > 3)
        self.watcher, self.from_keras = watcher, unpackable
        self._losses: list[Any] = []
        if self.from_keras:
            x, y, sample_weight = watcher.line.api.utils.unpack_x_y_sample_weight(data)
            self.tap(x=x, y=y, sample_weight=sample_weight)

    def tap(self, **values: Any) -> None:
        for name, value in values.items():
            self.watcher.tap(f"{self.watcher.request.prefix}batch/{name}", value)

    def loss(self, loss: Any, run: Callable[[], tuple[Any, Any]], y_true: Any, sample_weight: Any) -> Any:
        """Around a call of a Keras loss. `run` returns its result and the weighted losses that it reduced."""
        result, weighted = run()
        compiled = internals.compiled_losses(self.watcher.model) if self.from_keras else []
        weights = [weight for its, weight in compiled if its is loss]
        if weighted is None or (compiled and not weights):  # a metric's, for example
            return result
        if not self.from_keras:
            self.tap(y=y_true, sample_weight=sample_weight)
        with tf_internals.stop_recording():
            each = weighted
            if weighted.shape.rank not in (0, 1):
                reduce = tf.reduce_sum if loss.reduction == "sum" else tf.reduce_mean
                each = reduce(weighted, axis=tf.range(1, tf.rank(weighted)))
            weight = compiled[len(self._losses)][1] if compiled else None
            self._losses.append(each if weight is None else each * weight)
            if len(self._losses) >= len(compiled):
                self.tap(loss=_total(self._losses))
                self._losses = []
        return result


def _total(losses: list[Any]) -> Any:
    """Adds the losses of a model's outputs, of which some may have been flattened over tokens."""
    if len(losses) == 1:
        return losses[0]
    vectors = [loss for loss in losses if loss.shape.rank]
    total = sum(loss for loss in losses if not loss.shape.rank)
    examples = tf.reduce_min([tf.size(vector) for vector in vectors] or [0])
    for vector in vectors:
        owners = tf.minimum(
            tf.range(tf.size(vector)) // (tf.size(vector) // tf.maximum(examples, 1)), examples - 1
        )
        total += tf.math.unsorted_segment_mean(vector, owners, examples)
    return total

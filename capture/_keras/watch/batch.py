"""`what="batch"`: a step's data, the model's prediction, and the loss of each example."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, cast

import tensorflow as tf

from capture._core.nests import Nest
from capture._core.record import TapRole
from capture._keras import internals
from capture._keras.types import Loss
from capture._keras.watch import origins
from capture._keras.watch.arguments import as_tensors
from capture._keras.watch.watcher import Watcher
from capture._tf import internals as tf_internals
from capture._tf.internals import Tensor


class Reduced(NamedTuple):
    """What a Keras loss reduces to one number."""

    weighted: Tensor
    weights: Any | None


class Batch:
    """Follows one watched model through one step, on one replica.

    A Keras step gives the data. In a hand-written one, `x` is what the model is called on, and the rest is what
    a Keras loss of the model's output is called on.
    """

    def __init__(self, watcher: Watcher, data: Nest | None) -> None:
        # An overridden `train_step` may take data that Keras can't unpack.
        unpackable = data is not None and not (isinstance(data, tuple | list) and len(data) > 3)
        self.watcher, self.from_keras = watcher, unpackable
        #: Each output's losses so far, and whether Keras sums them.
        self._losses: list[tuple[Any, bool]] = []
        if self.from_keras:
            x, y, sample_weight = unpack(data)
            self.tap(x=x, y=y, sample_weight=sample_weight)

    def tap(self, **values: Any) -> None:
        for name, value in values.items():
            self.watcher.tap(
                f"{self.watcher.request.prefix}batch/{name}", as_tensors(value), cast(TapRole, name)
            )

    def predicted(self, output: Nest) -> None:
        origins.mark(output, self.watcher.model)
        self.tap(y_pred=output)

    def add_loss(self, loss: Loss, reduced: Reduced, y_true: Nest, sample_weight: Nest) -> None:
        compiled = internals.compiled_losses(self.watcher.model) if self.from_keras else []
        if compiled and not any(its is loss for its, _ in compiled):
            return
        if not self.from_keras:
            self.tap(y=y_true, sample_weight=sample_weight)
        with tf_internals.stop_recording():
            each = _each_example(reduced, loss.reduction)
            weight = compiled[len(self._losses)][1] if compiled else None
            self._losses.append((each if weight is None else each * weight, loss.reduction == "sum"))
            if len(self._losses) >= len(compiled):
                self.tap(loss=_total(self._losses))
                self._losses = []


def unpack(data: Nest) -> tuple[Nest, Nest, Nest]:
    """`x`, `y` and `sample_weight`, as Keras reads them from a step's data."""
    x, y, sample_weight, *_ = (*data, None, None) if isinstance(data, tuple | list) else (data, None, None)
    return x, y, sample_weight


def _each_example(reduced: Reduced, reduction: Any) -> Any:
    """Losses whose mean is what an averaging reduction gives, or whose sum is what `"sum"` does."""
    weighted, weights = reduced
    if isinstance(weighted, tf.RaggedTensor):
        elements = weighted.merge_dims(1, -1)
        sums = tf.reduce_sum(elements, 1)
        share = tf.cast(elements.nrows(), sums.dtype) / tf.cast(tf.size(elements), sums.dtype)
        return sums if reduction == "sum" else sums * share
    each = weighted
    if weighted.shape.rank not in (0, 1):
        reduce = tf.reduce_sum if reduction == "sum" else tf.reduce_mean
        each = reduce(weighted, axis=tf.range(1, tf.rank(weighted)))
    if reduction == "mean_with_sample_weight" and weights is not None and weighted.shape.rank != 0:
        each *= tf.math.divide_no_nan(tf.cast(tf.size(weighted), each.dtype), tf.reduce_sum(weights))
    return each


def _total(losses: list[tuple[Any, bool]]) -> Any:
    """Adds the losses of a model's outputs, of which some may have been flattened over tokens, or be one number.

    The result's mean is the total loss. If Keras sums every one of them, its sum is.
    """
    sizes = [tf.size(loss) for loss, _ in losses if loss.shape.rank]
    if len(losses) == 1 or not sizes:
        return functools.reduce(tf.add, [loss for loss, _ in losses])
    # Under tf-keras, XLA doesn't take a `reduce_min` of these for a constant.
    examples, parts = functools.reduce(tf.minimum, sizes), []
    for loss, summed in losses:
        part = loss
        if loss.shape.rank:
            owners = tf.minimum(
                tf.range(tf.size(loss)) // (tf.size(loss) // tf.maximum(examples, 1)), examples - 1
            )
            part = tf.math.unsorted_segment_mean(loss, owners, examples)
        parts.append(part * tf.cast(tf.size(loss), loss.dtype) if summed else part)
    total = functools.reduce(tf.add, parts)
    return total / tf.cast(examples, total.dtype) if all(summed for _, summed in losses) else total

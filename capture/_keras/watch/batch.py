"""`what="batch"`: a step's data, the model's prediction, and the loss of each example."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import tensorflow as tf

from capture._core.record import TapRole
from capture._keras import internals
from capture._keras.internals import KerasFlavor
from capture._keras.watch import origins
from capture._keras.watch.watcher import Watcher
from capture._runtime.patches import Patches
from capture._tf import internals as tf_internals

_UNKNOWN_MODEL = (
    'A loss was left out of what="batch", because several models are watched and it can\'t be traced back to the '
    "output of one. Compute it from that output with TensorFlow ops, in the function that calls the model."
)


class _Reduced(NamedTuple):
    """What a Keras loss reduces to one number."""

    weighted: Any
    weights: Any | None


class Batch:
    """Follows one watched model through one step, on one replica.

    A Keras step gives the data. In a hand-written one, `x` is what the model is called on, and the rest is what
    a Keras loss of the model's output is called on.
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
            self.watcher.tap(f"{self.watcher.request.prefix}batch/{name}", value, cast(TapRole, name))

    def predicted(self, output: Any) -> None:
        origins.mark(output, self.watcher.model)
        self.tap(y_pred=output)

    def add_loss(self, loss: Any, reduced: _Reduced, y_true: Any, sample_weight: Any) -> None:
        compiled = internals.compiled_losses(self.watcher.model) if self.from_keras else []
        if compiled and not any(its is loss for its, _ in compiled):  # a metric's, for example
            return
        if not self.from_keras:
            self.tap(y=y_true, sample_weight=sample_weight)
        with tf_internals.stop_recording():
            each = _each_example(reduced, loss.reduction)
            weight = compiled[len(self._losses)][1] if compiled else None
            self._losses.append(each if weight is None else each * weight)
            if len(self._losses) >= len(compiled):
                self.tap(loss=_total(self._losses))
                self._losses = []


class _Here(threading.local):
    def __init__(self) -> None:
        self.batches: dict[Watcher, Batch] = {}
        self.reduced: list[_Reduced] | None = None  # by the running loss


class Batches:
    """Keeps the batches that each thread is in, and brings them the losses that Keras computes."""

    def __init__(self, patches: Patches, warn: Callable[[str], None]) -> None:
        self._here, self._patches, self._warn = _Here(), patches, warn

    def install(self, line: KerasFlavor, patches: Patches) -> None:
        patches.wrap(*line.loss_reduction, functools.partial(self._reduce_loss, line))
        patches.wrap(line.api.losses.Loss, "__call__", self._loss)

    @contextlib.contextmanager
    def keras_step(self) -> Iterator[None]:
        here = self._here
        outer, here.batches = here.batches, {}
        try:
            yield
        finally:
            here.batches = outer

    def begin(self, watcher: Watcher, data: Any | None) -> Batch:
        batch = self._here.batches[watcher] = Batch(watcher, data)
        return batch

    def of_call(self, watcher: Watcher, x: Any) -> Batch:
        """The batch of a call of the watched model, which is a new one unless a Keras step gave it."""
        batch = self._here.batches.get(watcher)
        if batch is None or not batch.from_keras:
            batch = self.begin(watcher, None)
            batch.tap(x=x)
            if tf.executing_eagerly():
                tf_internals.hook_eager_ops(self._patches, origins.pass_on)
        return batch

    def layer_gave(self, output: Any) -> None:
        """After the call of an outermost layer."""
        if any(not batch.from_keras for batch in self._here.batches.values()):
            origins.mark(output, None)

    def _loss(self, call: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        here = self._here
        # Keras 3 wraps the compiled losses in one more, which is no loss of its own.
        if not here.batches or here.reduced is not None or internals.wraps_losses(loss):
            return call(loss, y_true, y_pred, sample_weight)
        reduced = here.reduced = []
        try:
            result = call(loss, y_true, y_pred, sample_weight)
        finally:
            here.reduced = None
        for batch in self._owners(y_pred, y_true) if reduced else ():
            batch.add_loss(loss, reduced[-1], y_true, sample_weight)
        return result

    def _owners(self, y_pred: Any, y_true: Any) -> list[Batch]:
        """The batches that a loss belongs to: that of a Keras step, and those of the model whose output it judges."""
        batches = self._here.batches.values()
        by_hand = [batch for batch in batches if not batch.from_keras]
        if by_hand and (origin := origins.origin_of(y_pred) or origins.origin_of(y_true)) is not None:
            by_hand = [batch for batch in by_hand if id(batch.watcher.model) == origin.model]
        elif len({id(batch.watcher.model) for batch in by_hand}) > 1:
            self._warn(_UNKNOWN_MODEL)
            by_hand = []
        return [batch for batch in batches if batch.from_keras] + by_hand

    def _reduce_loss(self, line: KerasFlavor, reduce: Any, weighted: Any, *args: Any, **kwargs: Any) -> Any:
        if self._here.reduced is not None:
            weights = None if line.is_legacy else args[0] if args else kwargs.get("sample_weight")
            self._here.reduced.append(_Reduced(weighted, weights))
        return reduce(weighted, *args, **kwargs)


def _each_example(reduced: _Reduced, reduction: Any) -> Any:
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

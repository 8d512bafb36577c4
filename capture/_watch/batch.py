"""`what="batch"`: a step's data, the model's prediction, and the loss of each example."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from capture._keras import internals
from capture._keras.internals import Line
from capture._patches import Patches
from capture._tf import internals as tf_internals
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


class _Here(threading.local):
    def __init__(self) -> None:
        self.batches: dict[Watcher, Batch] = {}
        self.weighted: list[Any] | None = None  # what the running loss has reduced


class Batches:
    """Keeps the batches that each thread is in, and brings them the losses that Keras computes."""

    def __init__(self) -> None:
        self._here = _Here()

    def install(self, line: Line, patches: Patches) -> None:
        patches.wrap(*line.loss_reduction, self._reduce_loss)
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
        return batch

    def _loss(self, call: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        here = self._here

        def run() -> tuple[Any, Any]:
            here.weighted = []
            try:
                return call(loss, y_true, y_pred, sample_weight), (here.weighted or [None])[-1]
            finally:
                here.weighted = None

        # Keras 3 wraps the compiled losses in one more, which is no loss of its own.
        if not here.batches or here.weighted is not None or internals.wraps_losses(loss):
            return call(loss, y_true, y_pred, sample_weight)
        return list(here.batches.values())[-1].loss(loss, run, y_true, sample_weight)

    def _reduce_loss(self, reduce: Any, weighted: Any, *args: Any, **kwargs: Any) -> Any:
        if self._here.weighted is not None:
            self._here.weighted.append(weighted)
        return reduce(weighted, *args, **kwargs)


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

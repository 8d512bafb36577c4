"""Brings each loss that Keras computes to the batch of the watched model that it judges."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._keras import internals
from capture._keras.internals import KerasFlavor
from capture._keras.types import Loss
from capture._keras.watch import origins
from capture._keras.watch.batch import Batch, Reduced
from capture._keras.watch.thread_state import KerasState
from capture._keras.watch.watcher import Watcher
from capture._tf.hooks import hook_eager_ops
from capture._tf.internals import Tensor

_UNKNOWN_MODEL = (
    'A loss was left out of what="batch", because several models are watched and it can\'t be traced back to the '
    "output of one. Compute it from that output with TensorFlow ops, in the function that calls the model."
)
_OWN_CALL = (
    "The loss {} overrides `__call__`, so batch/loss lacks what that method does, and is missing if it doesn't call "
    "Keras's own. Override `call` instead, and return the loss of each example."
)
#: A metric may run the very loss that the model was compiled with. This is no part of a session's state, since a
#: tf-keras metric holds on to the `update_state` that it finds as it is made.
_in_metric = contextvars.ContextVar("in_metric", default=False)


def attribute_of_metric(get: Original, metric: object, name: str) -> Any:
    """Around `Metric.__getattribute__`, the one place that every metric's own `update_state` goes through."""
    found = get(metric, name)
    if name != "update_state":
        return found

    # AutoGraph is let in, so that it goes on into the user's method exactly when it would have.
    def update_state(*args: object, **kwargs: object) -> Any:
        token = _in_metric.set(True)
        try:
            return found(*args, **kwargs)
        finally:
            _in_metric.reset(token)

    return update_state


@dataclass(frozen=True)
class Losses:
    """Keeps the batches that each thread is in, and brings them the losses that Keras computes."""

    _state: KerasState
    _hooks: Hooks
    _warn: Callable[[str], None]

    def begin(self, watcher: Watcher, data: Nest | None) -> Batch:
        batch = self._state.batches[watcher] = Batch(watcher, data)
        return batch

    def of_call(self, watcher: Watcher, x: Nest) -> Batch:
        """The batch of a call of the watched model, which is a new one unless a Keras step gave it."""
        batch = self._state.batches.get(watcher)
        if batch is None or not batch.from_keras:
            batch = self.begin(watcher, None)
            batch.tap(x=x)
            if tf.executing_eagerly():
                hook_eager_ops(self._hooks, origins.pass_on)
        return batch

    def check_compiled(self, watcher: Watcher) -> None:
        """After a Keras step."""
        for loss, _ in internals.compiled_losses(watcher.model):
            if internals.overrides_call(loss):
                self._warn(_OWN_CALL.format(type(loss).__name__))

    def layer_gave(self, output: Nest) -> None:
        """After the call of an outermost layer."""
        if any(not batch.from_keras for batch in self._state.batches.values()):
            origins.mark(output, None)

    def call(self, call: Original, loss: Loss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> Any:
        here = self._state
        # Keras 3 wraps the compiled losses in one more, which is no loss of its own.
        if not here.batches or here.reduced is not None or internals.wraps_losses(loss) or _in_metric.get():
            return call(loss, y_true, y_pred, sample_weight)
        reduced = here.reduced = []
        try:
            result = call(loss, y_true, y_pred, sample_weight)
        finally:
            here.reduced = None
        for batch in self._owners(y_pred, y_true) if reduced else ():
            batch.add_loss(loss, reduced[-1], y_true, sample_weight)
        return result

    def _owners(self, y_pred: Nest, y_true: Nest) -> list[Batch]:
        """The batches that a loss belongs to: that of a Keras step, and those of the model whose output it judges."""
        batches = self._state.batches.values()
        by_hand = [batch for batch in batches if not batch.from_keras]
        if by_hand and (origin := origins.origin_of(y_pred) or origins.origin_of(y_true)) is not None:
            by_hand = [batch for batch in by_hand if id(batch.watcher.model) == origin.model]
        elif len({id(batch.watcher.model) for batch in by_hand}) > 1:
            self._warn(_UNKNOWN_MODEL)
            by_hand = []
        of_steps = [batch for batch in batches if batch.from_keras]
        if self._state.depth:  # a layer's own loss is a regularizer, unless the model was compiled with none
            of_steps = [batch for batch in of_steps if not internals.has_compiled_loss(batch.watcher.model)]
        return of_steps + by_hand

    def reduce(
        self, flavor: KerasFlavor, reduce: Original, weighted: Tensor, *args: object, **kwargs: object
    ) -> Any:
        if self._state.reduced is not None:
            weights = None if flavor.is_legacy else args[0] if args else kwargs.get("sample_weight")
            self._state.reduced.append(Reduced(weighted, weights))
        return reduce(weighted, *args, **kwargs)

"""`what="batch"` and `what="id"`: a step's data, the model's prediction, and each example's loss and row number.

A Keras step gives the data. In a hand-written one, `x` is what the model is called on, and the rest is what a Keras
loss of the model's output is called on. A `Watcher` says when either begins, and gives the function that records.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from capture._core.nests import Nest, leaves, map_leaves, plain_container
from capture._core.record import TapRole
from capture._hooks.attributes import Original
from capture._keras import Loss, Model, interception, internals, structure
from capture._keras.internals import KerasFlavor
from capture._runtime import backend
from capture._runtime.backend import Recorder, Tensor, WeightedLoss

_UNKNOWN_MODEL = (
    'A loss was left out of what="batch", because several models are watched and it can\'t be traced back to the '
    "output of one. Compute it from that output with TensorFlow ops, in the function that calls the model. On the "
    "'jax' back end, watch the batch of only one model."
)

_OWN_CALL = (
    "The loss {} overrides `__call__`, so batch/loss lacks what that method does, and is missing if it doesn't call "
    "Keras's own. Override `call` instead, and return the loss of each example."
)

#: A metric may run the very loss that the model was compiled with. This is no part of a session's state, since a
#: tf-keras metric holds on to the `update_state` that it finds as it is made.
_in_metric = contextvars.ContextVar("in_metric", default=False)
_X, _ID = "capture_x", "capture_id"
#: Records a part of the batch, such as "x".
_Tap = Callable[[TapRole, Nest], None]


@dataclass
class _Batch:
    """Follows one watched model through one step, on one replica."""

    model: Model
    tap: _Tap
    from_keras: bool
    losses: list[WeightedLoss] = field(default_factory=list)  # of its outputs so far

    def add_loss(self, loss: Loss, weighted: WeightedLoss, y_true: Nest, sample_weight: Nest) -> None:
        compiled = compiled_losses(self.model) if self.from_keras else []
        if compiled and not any(its is loss for its, _ in compiled):
            return
        if not self.from_keras:
            self.tap("y", y_true)
            self.tap("sample_weight", sample_weight)
        self.losses.append(weighted._replace(loss_weight=compiled[len(self.losses)][1] if compiled else None))
        if len(self.losses) >= len(compiled):
            losses, self.losses = self.losses, []
            with backend.current().no_gradient():
                self.tap("loss", backend.current().example_losses(losses))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.batches: dict[object, _Batch] = {}  # by the watch
        #: What the running loss has reduced, each with its sample weights.
        self.reduced: list[tuple[Tensor, Tensor | None]] | None = None


class Batches:
    """Keeps the batches that each thread is in, and brings them the losses that Keras computes."""

    def __init__(self, *, recorder: Recorder, warn: Callable[[str], None]) -> None:
        self._recorder, self._warn, self._here = recorder, warn, _Thread()

    @contextlib.contextmanager
    def keras_step(self) -> Iterator[None]:
        outer, self._here.batches = self._here.batches, {}
        try:
            yield
            for batch in filter(lambda batch: batch.from_keras, self._here.batches.values()):
                for loss, _ in compiled_losses(batch.model):
                    if _overrides_call(loss):
                        self._warn(_OWN_CALL.format(type(loss).__name__))
        finally:
            self._here.batches = outer

    def begin(self, watch: object, model: Model, tap: _Tap, data: Nest) -> None:
        """With the data of a Keras step. An overridden `train_step` may take data that Keras can't unpack."""
        if data is not None and not (isinstance(data, tuple | list) and len(data) > 3):
            self._here.batches[watch] = _Batch(model, tap, from_keras=True)
            x, y, sample_weight = unpack(data)
            tap("x", x)
            tap("y", y)
            tap("sample_weight", sample_weight)

    def called(self, watch: object, model: Model, tap: _Tap, x: Nest) -> None:
        """A call of the watched model begins a new batch, unless a Keras step has given one."""
        batch = self._here.batches.get(watch)
        if batch is None or not batch.from_keras:
            self._here.batches[watch] = _Batch(model, tap, from_keras=False)
            tap("x", x)

    def predicted(self, watch: object, output: Nest) -> None:
        batch = self._here.batches[watch]
        if self._any_by_hand():
            self._recorder.set_origin(output, batch.model)
        batch.tap("y_pred", output)

    def layer_gave(self, output: Nest) -> None:
        """After the call of an outermost layer."""
        if self._any_by_hand():
            self._recorder.set_origin(output, None)

    def loss(
        self, call: Original, loss: Loss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None
    ) -> Nest:
        """Around `Loss.__call__`."""
        here = self._here
        if not here.batches or here.reduced is not None or not is_own_loss(loss):
            return call(loss, y_true, y_pred, sample_weight)
        reduced = here.reduced = []
        try:
            result = call(loss, y_true, y_pred, sample_weight)
        finally:
            here.reduced = None
        for batch in self._owners(y_pred, y_true) if reduced else ():
            batch.add_loss(loss, WeightedLoss(*reduced[-1], loss.reduction), y_true, sample_weight)
        return result

    def reduce(
        self, flavor: KerasFlavor, reduce: Original, weighted: Tensor, *args: Nest, **kwargs: Nest
    ) -> Nest:
        """Around `flavor.loss_reduction`."""
        if self._here.reduced is not None:
            weights = None if flavor.is_legacy else args[0] if args else kwargs.get("sample_weight")
            self._here.reduced.append((weighted, weights))
        return reduce(weighted, *args, **kwargs)

    def _any_by_hand(self) -> bool:
        return any(not batch.from_keras for batch in self._here.batches.values())

    def _owners(self, y_pred: Nest, y_true: Nest) -> list[_Batch]:
        """The batches that a loss belongs to: that of a Keras step, and those of the model whose output it judges."""
        batches = self._here.batches.values()
        by_hand = [batch for batch in batches if not batch.from_keras]
        origins = (self._recorder.origin_of(value) for value in (y_pred, y_true) if by_hand)
        if (origin := next((one for one in origins if one is not None), None)) is not None:
            by_hand = [batch for batch in by_hand if id(batch.model) == origin]
        elif len({id(batch.model) for batch in by_hand}) > 1:
            self._warn(_UNKNOWN_MODEL)
            by_hand = []
        of_steps = [batch for batch in batches if batch.from_keras]
        if (
            interception.here.layers
        ):  # a layer's own loss is a regularizer, unless the model was compiled with none
            of_steps = [batch for batch in of_steps if not getattr(batch.model, "loss", None)]
        return of_steps + by_hand


def as_tensors(argument: Nest) -> Nest:
    """An argument of a layer or a loss, with a tensor for each array in it. A list of numbers is one array."""
    framework = backend.current()

    def converted(array: object) -> object:
        with contextlib.suppress(TypeError, ValueError):  # a layer of the user's may take any object
            return framework.as_tensor(array)
        return array

    def of_leaf(_: str, leaf: object) -> object:
        return converted(leaf) if hasattr(leaf, "__array__") and not framework.is_tensor(leaf) else leaf

    if isinstance(argument, list | tuple | int | float):
        numbers = list(leaves(argument))
        if numbers and all(isinstance(leaf, int | float) for leaf in numbers):
            return converted(argument)
    return map_leaves("", argument, of_leaf, plain_container)


def unpack(data: Nest) -> tuple[Nest, Nest, Nest]:
    """`x`, `y` and `sample_weight`, as Keras reads them from a step's data."""
    x, y, sample_weight, *_ = (*data, None, None) if isinstance(data, tuple | list) else (data, None, None)
    return x, y, sample_weight


def compiled_losses(model: Model) -> list[tuple[Loss, float | None]]:
    """Each loss that the model was compiled with, and its weight. Empty until a loss is first computed."""
    if not internals.is_legacy(model):
        compiled = model._compile_loss
        return (
            [] if compiled is None else [(one.loss, one.loss_weights) for one in compiled._flat_losses or ()]
        )
    compiled = model.compiled_loss
    if compiled is None or not compiled._built:
        return []
    return [
        pair for pair in zip(compiled._losses, compiled._loss_weights, strict=True) if pair[0] is not None
    ]


def is_own_loss(loss: Loss) -> bool:
    """Not one that a metric runs, nor the one in which Keras 3 wraps the compiled losses."""
    keras = internals.flavor("keras")
    wraps = keras is not None and isinstance(loss, keras.private("trainers.compile_utils").CompileLoss)
    return not wraps and not _in_metric.get()


def _overrides_call(loss: Loss) -> bool:
    """Whether its class has a `__call__` of the user's, where a loss usually has only `call`."""
    owner = next((base for base in type(loss).__mro__ if "__call__" in vars(base)), None)
    return owner is not None and not structure.is_stock(owner)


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


# Each example's row number goes through Keras's shuffling beside the example, and is taken out again before the step.


def add_ids(
    wanted: Callable[[Model], bool], method: Original, model: Model, *args: Nest, **kwargs: Nest
) -> Nest:
    """Around `fit`, `evaluate` and `predict`."""
    if not wanted(model):
        return method(model, *args, **kwargs)
    call = inspect.signature(method).bind(model, *args, **kwargs)
    given = call.arguments
    if "x" in given:
        given["x"] = _with_ids(given["x"])
    if isinstance(validation := given.get("validation_data"), tuple | list) and validation:
        given["validation_data"] = (_with_ids(validation[0]), *validation[1:])
    return method(*call.args, **call.kwargs)


def build_without_ids(
    build: Original, model: Model, iterator: object = None, data_batch: Nest = None
) -> object:
    return build(model, iterator=iterator, data_batch=split_ids(data_batch)[0])


def split_ids(data: Nest) -> tuple[Nest, Tensor | None]:
    """A step's data as the user gave it, and the ids if it has them."""
    x = data[0] if isinstance(data, tuple | list) and data else data
    if not (isinstance(x, Mapping) and _ID in x):
        return data, None
    if x is not data:
        return (x[_X], *data[1:]), x[_ID]
    return (x[_X],) if isinstance(x[_X], tuple | list) else x[_X], x[_ID]  # as Keras packs an `x` with no `y`


def _with_ids(x: Nest) -> Nest:
    """A dataset or a generator stays as it is."""
    shapes: list[Nest] = [getattr(leaf, "shape", None) for leaf in leaves(x) if leaf is not None]
    if not shapes or any(shape is None or not len(shape) for shape in shapes) or split_ids(x)[1] is not None:
        return x
    return {_X: x, _ID: np.arange(shapes[0][0], dtype=np.int64)}

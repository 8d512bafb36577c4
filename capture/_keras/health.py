"""`what="health"`: what the rules need beyond the statistics of layers and weights.

A health watch is a `Watcher` of statistics (`as_statistics`) that has a `Health`. That records the loss and the
learning rate of every step, and on the steps of the statistics a few rows of the inputs, the targets and the outputs.
`Losses` is the session's, and brings each loss to the model that it belongs to.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet

from capture._core.description import Shape
from capture._core.nests import Nest, leaves
from capture._core.record import TapRole
from capture._core.sampling import Thinning
from capture._core.spec import TapSpec
from capture._hooks.attributes import Hooks, Original
from capture._keras import (
    Layer,
    Loss,
    Model,
    Optimizer,
    batch,
    interception,
    internals,
    optimizers,
)
from capture._keras.comparisons import comparison_in
from capture._keras.description import Describer, shape_of
from capture._keras.plan import Request
from capture._keras.tap import tap_spec
from capture._runtime import backend
from capture._runtime.backend import Recorder, Tensor

_STATISTICS = frozenset({"output", "weight", "weight_grad", "update"})
#: The bounds of one sample. A loss needs whole rows, and inputs need many rows.
_ELEMENTS, _ROWS, _INPUT_COLUMNS = 2048, 128, 64
_EXAMPLES = 256  # of a batch, that are told apart
_FIRST_LAYERS = 8  # whose inputs are sampled
#: Following eager ops slows all of them, so only this many calls of a model are followed.
_EAGER_CALLS = 8


def as_statistics(request: Request) -> Request:
    """The request for the statistics of a health watch, less those that it asks for by name."""
    options = request.options if request.what == {"health"} else TapSpec(request.options.name)
    options = dataclasses.replace(
        options, keep=options.keep or "stats", every=options.every or Thinning(request.prefix)
    )
    return dataclasses.replace(
        request, what=_STATISTICS - request.what, options=options, ids=None, implied=True
    )


class Health:
    def __init__(self, request: Request, describer: Describer, recorder: Recorder) -> None:
        self.describer, self._request, self._recorder = describer, request, recorder
        self._first_layers: set[str] = set()
        #: The `id`s of the variables that each loss trains, and of each optimizer. A GAN has two of both.
        self._trained: list[set[int]] = []
        self._optimizers: list[set[int]] = []
        self._followed = 0

    def model_called(self, x: Nest) -> None:
        framework = backend.current()
        if parts := [leaf for leaf in leaves(x) if shape_of(leaf)]:
            self._sample("health/examples", parts[0], lambda _: framework.projections(parts, _EXAMPLES))

    def model_returned(self) -> None:
        framework = backend.current()
        if self._followed < _EAGER_CALLS and not framework.is_tracing() and framework.is_taping():
            self._followed += 1
            self._recorder.follow_ops()

    def layer_begins(self, path: str, layer: Layer, x: Nest) -> None:
        first = next((leaf for leaf in leaves(x) if hasattr(leaf, "shape")), None)
        known = path in self._first_layers
        if known or (len(self._first_layers) < _FIRST_LAYERS and self.describer.is_first(path, layer, x)):
            first = backend.current().as_tensor(first) if hasattr(first, "__array_interface__") else first
            if (shape := shape_of(first)) and (width := shape[-1] if len(shape) > 1 else 1):
                self._first_layers.add(path)
                self._rows(f"{path}/input/sample", first, width, min(width, _INPUT_COLUMNS))

    def layer_called(self, path: str, args: Nest, output: Nest) -> None:
        """Records a mask where it is made, which tells whether there is any padding."""
        if (mask := internals.mask_of(output)) is not None and internals.mask_of(args) is None:
            self._tap(f"{path}/mask", mask, "mask", keep="stats", every=self._request.options.every)

    def compared(self, name: str | None, targets: Nest, outputs: Nest, weights: Nest = None) -> None:
        """Samples the same rows of what a loss compares, and of the weights and the mask with which it counts them."""
        target, output = shape_of(targets), shape_of(outputs)
        if name is None or not target or not output:
            return
        # Keras drops a last axis of 1 that the other lacks.
        target = target[:-1] if len(target) == len(output) + 1 and target[-1] == 1 else target
        width = output[-1] if len(output) > 1 else 1
        own = target[-1] if len(target) >= max(len(output), 2) else 1
        if (
            width
            and own
            and len({_rows_of_example(target, own), _rows_of_example(output, width)} - {None}) < 2
        ):
            widest = min(max(width, own), _ELEMENTS)
            self._rows(f"{name}/targets", targets, own, min(own, _ELEMENTS), widest)
            self._rows(f"{name}/outputs", outputs, width, min(width, _ELEMENTS), widest)
            for part, given in (("weights", weights), ("mask", internals.mask_of(outputs))):
                if (shape := shape_of(given)) and 0 not in (*shape, *output):
                    take = functools.partial(
                        backend.current().sample_weights, given, width=width, rows=_row_count(widest)
                    )
                    self._sample(f"{name}/{part}", outputs, take)

    def loss(self, value: Nest, variables: AbstractSet[int] | None = None) -> None:
        """`variables` are those that it trains, if it is differentiated."""
        if (shape := shape_of(value)) is not None:
            name = "health/loss" + (_suffix(self._trained, variables) if variables else "")
            self._tap(name, value, "loss", keep="stats" if shape else "values")

    @contextlib.contextmanager
    def applying(self, optimizer: Optimizer, variables: AbstractSet[int]) -> Iterator[None]:
        name = "health/learning_rate" + _suffix(self._optimizers, variables)
        self.describer.trained_at(name, variables)
        with backend.current().no_gradient():
            self._tap(
                name, optimizers.learning_rate(optimizer, applied=False), "learning_rate", keep="values"
            )
        yield
        with backend.current().no_gradient():
            self._tap(name, optimizers.learning_rate(optimizer, applied=True), "learning_rate", keep="values")

    def _rows(self, name: str, value: Tensor, width: int, columns: int, widest: int = 0) -> None:
        rows = _row_count(widest or columns)
        self._sample(name, value, lambda x: backend.current().sample(x, width, rows, columns))

    def _sample(self, name: str, value: Tensor, transform: Callable[[Tensor], Tensor]) -> None:
        """Data may hold NaN on purpose. Where it does harm, a layer's output or the loss shows that."""
        every = self._request.options.every
        self._tap(
            name, value, "sample", keep="values", every=every, transform=transform, allow_nonfinite=True
        )

    def _tap(self, name: str, value: Nest, role: TapRole, **options: object) -> None:
        request = self._request
        spec = TapSpec(request.prefix + name, role=role, watch=(id(self.describer.model),), **options)  # type: ignore[arg-type]
        if value is not None:
            tap_spec(spec, value, request.when, lenient=True)


def _row_count(columns: int) -> int:
    return min(_ELEMENTS // columns, _ROWS)


def _rows_of_example(shape: Shape, width: int) -> int | None:
    extents = shape[1:]
    return None if None in extents else max(math.prod(extent or 0 for extent in extents) // width, 1)


def _suffix(known: list[set[int]], variables: AbstractSet[int]) -> str:
    """Tells apart what trains different variables. Layers may be thawed, so sets that overlap are one."""
    place = next((place for place, own in enumerate(known) if not own.isdisjoint(variables)), len(known))
    known[place : place + 1] = [set(variables).union(*known[place : place + 1])]
    return f"_{place}" if place else ""


class _Thread(threading.local):
    #: The model of the Keras step that it is in, and whether that step trains.
    model: Model | None = None
    trains = False
    in_loss = in_compute_loss = False
    #: A Keras loss has been given a model's output since the latest gradient.
    compared = False
    scaled: tuple[Tensor, Tensor] | None = None  # a loss, and what an optimizer has made of it


class Losses:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._here = recorder, _Thread()
        self.healths: list[Health] = []

    @contextlib.contextmanager
    def keras_step(self, model: Model, mode: str) -> Iterator[None]:
        here = self._here
        outer, here.model, here.trains = (here.model, here.trains), model, mode == "train"
        try:
            with Hooks() as hooks:
                if mode == "eval" and self._of_step():  # it has no gradient by which to know its loss
                    hooks.wrap(model, "compute_loss", self._compute_loss, this_thread=True)
                yield
        finally:
            here.model, here.trains = outer

    def call(
        self, call: Original, loss: Loss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None
    ) -> Nest:
        """Around `Loss.__call__`. A loss inside a layer is a regularizer."""
        here, framework = self._here, backend.current()
        run = functools.partial(call, loss, y_true, y_pred, sample_weight)
        if here.in_loss or interception.here.layers or not batch.is_own_loss(loss):
            return run()
        known = [one for one in self.healths if one.describer.giver_of(y_pred) is not None]
        owners = self._of_step() or known[-1:] or self.healths * (len(self.healths) == 1)
        if (
            not owners
            or not self._recorder.wants_watches()
            or internals.has_symbolic(y_pred)
            or internals.is_idle()
        ):
            return run()
        health, targets = owners[0], batch.as_tensors(y_true)
        place = health.describer.loss(loss, targets, y_pred)
        health.compared(health.describer.sample_of(place), targets, y_pred, batch.as_tensors(sample_weight))
        here.in_loss = here.compared = True
        try:
            result = run()
        finally:
            here.in_loss = False
        output = framework.primal(y_pred)
        found = comparison_in(result, lambda tensor: tensor is output, self._recorder.maker_of)
        health.describer.broadcasts(place, found)
        if not (here.trains or here.in_compute_loss or framework.is_taping()):
            health.loss(result)
        return result

    def scaled(self, loss: Tensor, scaled: Tensor) -> None:
        self._here.scaled = (loss, scaled) if self.healths else None

    def differentiated(self, loss: Nest, sources: Nest) -> None:
        """Before the backward pass."""
        here, framework = self._here, backend.current()
        if here.scaled is not None and loss is here.scaled[1]:
            loss = here.scaled[0]
        variables = {id(framework.variable(source)) for source in leaves(sources)}
        for health in (self._of_step() or self.healths) if self._recorder.wants_watches() else ():
            describer = health.describer
            if own := variables & describer.variables():
                if not here.compared and (
                    found := comparison_in(loss, describer.is_output, self._recorder.maker_of)
                ):
                    name = describer.sample_of(describer.loss_of_ops(found))
                    if found.origin is not None:
                        health.compared(name, batch.as_tensors(found.target), found.output)
                health.loss(loss, own)
        here.compared, here.scaled = False, None
        self._recorder.stop_following_ops()

    def _of_step(self) -> Sequence[Health]:
        return [one for one in self.healths if one.describer.model is self._here.model]

    def _compute_loss(self, compute: Original, /, *args: Nest, **kwargs: Nest) -> Nest:
        self._here.in_compute_loss = True
        try:
            loss = backend.current().as_users(compute)(*args, **kwargs)
        finally:
            self._here.in_compute_loss = False
        for health in self._of_step() if self._recorder.wants_watches() else ():
            health.loss(loss)
        return loss

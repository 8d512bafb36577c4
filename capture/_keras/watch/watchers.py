"""Tells a session's watchers what Keras is doing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._keras import internals
from capture._keras.overrides import wrapped
from capture._keras.types import Layer, Model, Optimizer
from capture._keras.watch.losses import Losses
from capture._keras.watch.request import Request
from capture._keras.watch.states import rnn_with_states
from capture._keras.watch.thread_state import KerasState
from capture._keras.watch.watcher import Watcher
from capture._keras.watch.weights import Weights
from capture._runtime import features
from capture._runtime.expected import ExpectedTaps
from capture._runtime.features import Feature
from capture._runtime.patches import Original
from capture._runtime.sampler import Sampler
from capture._tf.host.retracing import Retraces
from capture._tf.internals import Tensor
from capture._tf.tapping import Tapper

#: What each `what` needs beyond `Feature.WATCH`.
_FEATURES = {
    "weight_grad": Feature.WATCH_OPTIMIZER,
    "update": Feature.WATCH_OPTIMIZER,
    "slot": Feature.WATCH_OPTIMIZER,
    "state": Feature.WATCH_STATE,
    "batch": Feature.WATCH_BATCH,
}


@dataclass(eq=False)
class Watchers:
    _state: KerasState
    _weights: Weights
    _losses: Losses
    _tapper: Tapper
    _retraces: Retraces
    _sampler: Sampler
    _expected: ExpectedTaps
    _warn: Callable[[str], None]

    def __post_init__(self) -> None:
        self.all: list[Watcher] = []
        self._for_fitted: list[Request] = []
        self._fitted: list[Model] = []
        self._expected.reporters.append(self._silences)

    def add(self, model: Model, request: Request) -> None:
        flavor = internals.flavor_of(model)
        if flavor is None or internals.is_symbolic(model):
            raise TypeError(
                f"capture.watch needs a Keras model or layer on the TensorFlow backend, not a {type(model).__name__}. "
                "For anything else use capture.tap or capture.watch_ops."
            )
        watcher = Watcher(flavor, model, request, self._warn)
        taken = {stem: other for other in self.all for stems in other.plan.stems.values() for stem in stems}
        for stem in sorted(set().union(*watcher.plan.stems.values()) & taken.keys()):
            same = taken[stem].model is model
            fix = (
                ". Watch each thing once, or pass a prefix=."
                if same
                else ", in another model. Give one a prefix=."
            )
            if not request.lenient:
                raise ValueError(f"{stem!r} is being watched already{fix}")
            self._warn(f"{stem!r} is being watched already, so {model.name!r} gets no second watch.")
            return
        for feature in (
            Feature.WATCH,
            Feature.TRACED_TAPS,
            *(_FEATURES[what] for what in request.what & _FEATURES.keys()),
        ):
            features.need(feature)
        self.all.append(watcher)
        self._retraces.marks.add(watcher.mark)
        self._retraces.reconsider()

    def add_for_fitted(self, request: Request) -> None:
        self._for_fitted.append(request)

    def fitting(self, model: Model) -> None:
        if self._for_fitted and not any(model is other for other in self._fitted):
            prefix = f"model_{len(self._fitted)}/" if self._fitted else ""
            self._fitted.append(model)
            for request in self._for_fitted:
                self.add(model, dataclasses.replace(request, prefix=prefix, lenient=True))

    @contextlib.contextmanager
    def keras_step(self, model: Model, data: Nest) -> Iterator[Any]:
        """Around one replica's `train_step`, `test_step` or `predict_step`. Gives the data that it is to use."""
        with self._state.keras_step():
            for watcher in self.all:
                if watcher.model is model:
                    watcher.follow_changes(model)
                    self._weights.tap(watcher)
                    if "batch" in watcher.request.what:
                        self._losses.begin(watcher, data)
                        data = self._tapper.written_before(data)
            yield data

    def call(
        self, call: Callable[..., Any], layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Around one call of any layer."""
        run: Callable[[], Any] = functools.partial(call, layer, *args, **kwargs)
        if not self.all or any(map(internals.is_symbolic, tf.nest.flatten((args, kwargs)))):
            return run()
        here, first = self._state, args[0] if args else next(iter(kwargs.values()), None)
        if not here.depth:
            here.weights_in_call = (
                set()
            )  # an eager call of the outermost layer stands for a step where there is none
            for watcher in self.all:
                if watcher.settled:
                    watcher.follow_changes(layer)
        outer_rnn, here.rnn = here.rnn, []
        here.depth += 1
        try:
            for watcher in self.all:
                run = self._wrapped(watcher, run, layer, first)
            output = run()
            if here.depth == 1:
                self._losses.layer_gave(output)
            return output
        finally:
            here.depth -= 1
            here.rnn = outer_rnn

    @contextlib.contextmanager
    def applying(
        self, optimizer: Optimizer, pairs: list[tuple[Any, Any]], loss_scale: Tensor | None
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for watcher in self.all:
                watcher.follow_changes(watcher.model)
                stack.enter_context(watcher.applying(optimizer, pairs, loss_scale))
            yield

    def _wrapped(self, watcher: Watcher, run: Callable[[], Any], layer: Layer, first: Nest) -> Any:
        if layer is not watcher.model and id(layer) not in watcher.plan.paths:
            watcher.refresh()
            if id(layer) not in watcher.plan.paths:
                return run
        self._weights.tap(watcher)
        if id(layer) in watcher.plan.layers or id(layer) in watcher.plan.unfused:
            if "state" in watcher.plan.layers.get(id(layer), ("", ()))[1]:
                self._state.rnn.append((watcher, layer))
            run = functools.partial(watcher.call, run, layer, first)
        return functools.partial(self._call_model, watcher, run, first) if layer is watcher.model else run

    def _call_model(self, watcher: Watcher, run: Callable[[], Any], x: Nest) -> Any:
        batch = self._losses.of_call(watcher, x) if "batch" in watcher.request.what else None
        output = run()
        watcher.refresh(final=True)
        if batch is not None:
            batch.predicted(output)
        return output

    def build(self, maybe_build: Original, layer: Layer, *args: object) -> None:
        was_built = layer.built
        maybe_build(layer, *args)
        for watcher in () if was_built else self.all:
            if not watcher.settled and (layer is watcher.model or id(layer) in watcher.plan.paths):
                watcher.refresh()
                if self._state.depth:
                    self._weights.tap(watcher)

    def rnn(self, rnn: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        wanted = self._state.rnn
        if not wanted:
            return rnn(*args, **kwargs)
        result, states = rnn_with_states(rnn, args, kwargs)
        for watcher, layer in wanted:
            watcher.tap_states(layer, states)
        return result

    def time_distributed(self, call: Original, wrapper: Layer, *args: object, **kwargs: object) -> Any:
        """Keras 3 goes straight to the inner layer's `call`."""

        def around(inner_call: Original, *inner_args: object, **inner_kwargs: object) -> Any:
            return self.call(lambda _, *a, **k: inner_call(*a, **k), wrapper.layer, inner_args, inner_kwargs)

        with wrapped(wrapper.layer, "call", around) if self.all else contextlib.nullcontext():
            return call(wrapper, *args, **kwargs)

    def _silences(self, recorded: set[str]) -> Iterator[str]:
        if self._for_fitted and not self._fitted:
            yield "No model was watched, because none was fitted. Only `Model.fit` is followed."
        starts = {name[:end] for name in recorded for end, c in enumerate(f"{name}/") if c == "/"}
        # The gradient of one of a layer's several outputs counts for the layer.
        starts |= {
            f"{name.rpartition('/output/')[0]}/output/grad" for name in recorded if name.endswith("/grad")
        }
        for watcher in self.all:
            for (selector, what), stems in watcher.plan.stems.items():
                named = any(map(self._expected.knows, stems))  # then each tap speaks for itself
                if not named and not stems & starts and any(map(self._sampler.wants, stems)):
                    needs = _NEEDS.get(what, "the layer to be called")
                    yield (
                        f"capture.watch(layers={selector!r}, what={what!r}) gave no record. It needs {needs} on a "
                        "recorded step, in code that was traced after the call of capture.watch."
                    )


_NEEDS = {
    "weight_grad": "a Keras optimizer to get a gradient for the layer's weights",
    "slot": "a Keras optimizer that has state, such as Adam, to get a gradient for the layer's weights",
    "update": "a Keras optimizer to get a gradient for the layer's weights",
}

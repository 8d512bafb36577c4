"""Tells a session's watchers what Keras is doing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from capture._keras import internals
from capture._keras.internals import KerasFlavor
from capture._keras.overrides import wrapped
from capture._keras.watch.batch import Batches
from capture._keras.watch.request import Request
from capture._keras.watch.states import rnn_with_states
from capture._keras.watch.watcher import Watcher
from capture._keras.watch.weights import Weights
from capture._runtime.patches import Patches

if TYPE_CHECKING:
    from capture._recording import Recording


class _Here(threading.local):
    def __init__(self) -> None:
        self.depth = 0  # of layer calls
        self.rnn: list[tuple[Watcher, Any]] = []  # who wants the states of the innermost layer


class Watchers:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.all: list[Watcher] = []
        self._for_fitted: list[Request] = []
        self._fitted: list[Any] = []
        self._here, self._weights, self._batches = (
            _Here(),
            Weights(recording),
            Batches(recording.patches, recording.problems.warn),
        )
        recording.expected.complaints.append(self._complaints)

    def add(self, model: Any, request: Request) -> None:
        line = internals.line_of(model)
        if line is None or internals.is_symbolic(model):
            raise TypeError(
                f"capture.watch needs a Keras model or layer on the TensorFlow backend, not a {type(model).__name__}. "
                "For anything else use capture.tap or capture.watch_ops."
            )
        watcher = Watcher(line, model, request, self._recording.problems.warn)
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
            self._recording.problems.warn(
                f"{stem!r} is being watched already, so {model.name!r} gets no second watch."
            )
            return
        self.all.append(watcher)
        self._recording.marks.add(watcher.mark)
        self._recording.retraces.reconsider()

    def add_for_fitted(self, request: Request) -> None:
        self._for_fitted.append(request)

    def fitting(self, model: Any) -> None:
        if self._for_fitted and not any(model is other for other in self._fitted):
            prefix = f"model_{len(self._fitted)}/" if self._fitted else ""
            self._fitted.append(model)
            for request in self._for_fitted:
                self.add(model, dataclasses.replace(request, prefix=prefix, lenient=True))

    def install(self, line: KerasFlavor, patches: Patches) -> None:
        internals.hook_builds(line, patches, self._built)
        patches.wrap(*line.rnn, self._rnn)
        self._batches.install(line, patches)
        if not line.is_legacy:
            patches.wrap(line.api.layers.TimeDistributed, "call", self._time_distributed)

    @contextlib.contextmanager
    def keras_step(self, model: Any, data: Any) -> Iterator[Any]:
        """Around one replica's `train_step`, `test_step` or `predict_step`. Gives the data that it is to use."""
        with self._weights.keras_step(), self._batches.keras_step():
            for watcher in self.all:
                if watcher.model is model:
                    watcher.follow_changes(model)
                    self._weights.tap(watcher)
                    if "batch" in watcher.request.what:
                        self._batches.begin(watcher, data)
                        data = self._recording.tapper.written_before(data)
            yield data

    def call(
        self, call: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Around one call of any layer."""
        run: Callable[[], Any] = functools.partial(call, layer, *args, **kwargs)
        if not self.all or any(map(internals.is_symbolic, tf.nest.flatten((args, kwargs)))):
            return run()
        here, first = self._here, args[0] if args else next(iter(kwargs.values()), None)
        if not here.depth:
            self._weights.begin_call()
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
                self._batches.layer_gave(output)
            return output
        finally:
            here.depth -= 1
            here.rnn = outer_rnn

    @contextlib.contextmanager
    def applying(self, pairs: list[tuple[Any, Any]], loss_scale: Any | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for watcher in self.all:
                watcher.follow_changes(watcher.model)
                stack.enter_context(watcher.applying(pairs, loss_scale))
            yield

    def _wrapped(self, watcher: Watcher, run: Callable[[], Any], layer: Any, first: Any) -> Any:
        if layer is not watcher.model and id(layer) not in watcher.plan.paths:
            watcher.refresh()
            if id(layer) not in watcher.plan.paths:
                return run
        self._weights.tap(watcher)
        if id(layer) in watcher.plan.layers or id(layer) in watcher.plan.unfused:
            if "state" in watcher.plan.layers.get(id(layer), ("", ()))[1]:
                self._here.rnn.append((watcher, layer))
            run = functools.partial(watcher.call, run, layer, first)
        return functools.partial(self._call_model, watcher, run, first) if layer is watcher.model else run

    def _call_model(self, watcher: Watcher, run: Callable[[], Any], x: Any) -> Any:
        batch = self._batches.of_call(watcher, x) if "batch" in watcher.request.what else None
        output = run()
        watcher.refresh(final=True)
        if batch is not None:
            batch.predicted(output)
        return output

    def _built(self, layer: Any) -> None:
        for watcher in self.all:
            if not watcher.settled and (layer is watcher.model or id(layer) in watcher.plan.paths):
                watcher.refresh()
                if self._here.depth:
                    self._weights.tap(watcher)

    def _rnn(self, rnn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        wanted = self._here.rnn
        if not wanted:
            return rnn(*args, **kwargs)
        result, states = rnn_with_states(rnn, args, kwargs)
        for watcher, layer in wanted:
            watcher.tap_states(layer, states)
        return result

    def _time_distributed(self, call: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras 3 goes straight to the inner layer's `call`."""

        def around(inner_call: Any, *inner_args: Any, **inner_kwargs: Any) -> Any:
            return self.call(lambda _, *a, **k: inner_call(*a, **k), wrapper.layer, inner_args, inner_kwargs)

        with wrapped(wrapper.layer, "call", around) if self.all else contextlib.nullcontext():
            return call(wrapper, *args, **kwargs)

    def _complaints(self, recorded: set[str]) -> Iterator[str]:
        if self._for_fitted and not self._fitted:
            yield "No model was watched, because none was fitted. Only `Model.fit` is followed."
        starts = {name[:end] for name in recorded for end, c in enumerate(f"{name}/") if c == "/"}
        # The gradient of one of a layer's several outputs counts for the layer.
        starts |= {
            f"{name.rpartition('/output/')[0]}/output/grad" for name in recorded if name.endswith("/grad")
        }
        for watcher in self.all:
            for (selector, what), stems in watcher.plan.stems.items():
                named = any(map(self._recording.expected.knows, stems))  # then each tap speaks for itself
                if not named and not stems & starts and any(map(self._recording.drain.wants, stems)):
                    needs = _NEEDS.get(what, "the layer to be called")
                    yield (
                        f"capture.watch(layers={selector!r}, what={what!r}) gave no record. It needs {needs} on a "
                        "recorded step, in code that was traced after the call of capture.watch."
                    )


_NEEDS = {
    "weight_grad": "a Keras optimizer to get a gradient for the layer's weights",
    "update": "a Keras optimizer to get a gradient for the layer's weights",
}

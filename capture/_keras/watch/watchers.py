"""Tells a session's watchers what Keras is doing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._core.record import TapRole
from capture._hooks import features
from capture._hooks.attributes import Hooks, Original
from capture._hooks.features import Feature
from capture._keras import internals, modules
from capture._keras.interception import Depth, called_directly, intercept, on_first
from capture._keras.types import Layer, Model, Optimizer
from capture._keras.watch.arguments import as_tensors
from capture._keras.watch.batch import unpack
from capture._keras.watch.ids import split_ids
from capture._keras.watch.losses import Losses
from capture._keras.watch.plan import require_model
from capture._keras.watch.request import Request
from capture._keras.watch.states import rnn_with_states
from capture._keras.watch.thread_state import KerasState
from capture._keras.watch.watcher import Watcher
from capture._keras.watch.weights import Weights
from capture._runtime.expected import ExpectedTaps
from capture._runtime.sampler import Sampler
from capture._tf.internals import Purpose, Tensor, default_graph, is_traced_for
from capture._tf.retracing import Retraces
from capture._tf.tapping import Tapper
from capture._tf.trace import note_seen

#: What each `what` needs beyond `Feature.WATCH`.
_FEATURES = {
    "weight_grad": Feature.WATCH_OPTIMIZER,
    "update": Feature.WATCH_OPTIMIZER,
    "slot": Feature.WATCH_OPTIMIZER,
    "state": Feature.WATCH_STATE,
    "batch": Feature.WATCH_BATCH,
    "id": Feature.WATCH_ID,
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
    _hooks: Hooks

    def __post_init__(self) -> None:
        self.all: list[Watcher] = []
        self._for_fitted: list[Request] = []
        self._fitted: list[Model] = []
        self._modules: set[int] = set()  # whose calls come here
        self._expected.reporters.append(self._silences)

    def add(self, model: Model, request: Request) -> None:
        require_model(model, "capture.watch")
        watcher = Watcher(model, request, self._warn)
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
            self._warn(
                f"{stem!r} is being watched already, so {modules.name_of(model)!r} gets no second watch."
            )
            return
        _need_hooks(request)
        self.all.append(watcher)
        self._follow_modules(watcher)
        self._retraces.marks.add(watcher.mark)
        self._retraces.reconsider()

    def add_for_fitted(self, request: Request) -> None:
        self._for_fitted.append(request)
        _need_hooks(request)  # first, so that they run within the steps that the next hooks mark
        features.need(Feature.SCRIPT_LOOPS)

    def fitting(self, model: Model) -> None:
        if self._for_fitted and not any(model is other for other in self._fitted):
            prefix = f"model_{len(self._fitted)}/" if self._fitted else ""
            self._fitted.append(model)
            for request in self._for_fitted:
                self.add(model, dataclasses.replace(request, prefix=prefix, lenient=True))

    def wants_ids(self, model: Model) -> bool:
        """Whether its arrays are to be given row numbers."""
        return any(
            one.model is model and "id" in one.request.what and not one.request.ids for one in self.all
        )

    def keras_step(
        self, model: Model, step: Callable[[Nest], Nest], data: Nest, *, has_logs: bool = True
    ) -> Nest:
        """Runs one replica's `train_step`, `test_step` or `predict_step`."""
        (data, rows), own = split_ids(data), [watcher for watcher in self.all if watcher.model is model]
        with self._state.keras_step():
            for watcher in own:
                request = watcher.request
                watcher.follow_changes(model)
                self._weights.tap(watcher)
                if "id" in request.what and (request.ids or rows is not None):
                    ids = tf.convert_to_tensor(request.ids(*unpack(data)[:2])) if request.ids else rows
                    watcher.tap(f"{request.prefix}batch/id", ids, "id")
                if "batch" in request.what:
                    self._losses.begin(watcher, data)
                    data = self._tapper.written_before(data)
            logs = step(data)
        for watcher in own:
            if "batch" in watcher.request.what:
                self._losses.check_compiled(watcher)
        for watcher in own if isinstance(logs, Mapping) and has_logs else ():
            for key, value in logs.items() if "logs" in watcher.request.what else ():
                role: TapRole = "loss" if key == "loss" or str(key).endswith("_loss") else "log"
                watcher.tap(f"{watcher.request.prefix}logs/{key}", as_tensors(value), role)
        return logs

    def call(
        self, call: Callable[..., Any], layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Around one call of any layer."""
        if not self.all or any(map(internals.is_symbolic, tf.nest.flatten((args, kwargs)))):
            return call(layer, *args, **kwargs)
        if is_traced_for(Purpose.COMPARISON):
            return call(layer, *args, **kwargs)
        here, (run, first) = self._state, on_first(functools.partial(call, layer), args, kwargs)
        if not here.depth:
            here.weights_in_call = set()  # the outermost call stands for a step where there is none
            if not tf.executing_eagerly():  # for `wrap_function`, which doesn't announce the end of its trace
                note_seen(default_graph(), self._retraces.marks)
            for watcher in self.all:
                if watcher.settled:
                    watcher.follow_changes(layer)
        outer_rnn, here.rnn = here.rnn, []
        here.depth += 1
        try:
            for watcher in self.all:
                run = self._wrapped(watcher, run, layer)
            output = run(first)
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

    def _around(self, call: Original, layer: Layer, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        return self.call(lambda _, /, *a, **k: call(*a, **k), layer, args, kwargs)

    def _follow_modules(self, watcher: Watcher) -> None:
        """Keras layers share one `__call__`, and each class of module has its own."""
        for module in filter(modules.is_module, internals.nested_layers(watcher.model)):
            if id(module) not in self._modules:
                self._modules.add(id(module))
                intercept(self._hooks, module, self._around, Depth.WATCH)

    def _wrapped(self, watcher: Watcher, run: Callable[[Nest], Nest], layer: Layer) -> Callable[[Nest], Nest]:
        if layer is not watcher.model and id(layer) not in watcher.plan.paths:
            watcher.refresh()
            if id(layer) not in watcher.plan.paths:
                return run
        self._weights.tap(watcher)
        if id(layer) in watcher.plan.layers or id(layer) in watcher.plan.unfused:
            if "state" in watcher.plan.layers.get(id(layer), ("", ()))[1]:
                self._state.rnn.append((watcher, layer))
            run = functools.partial(watcher.call, run, layer)
        return functools.partial(self._call_model, watcher, run) if layer is watcher.model else run

    def _call_model(self, watcher: Watcher, run: Callable[[Nest], Nest], x: Nest) -> Any:
        batch = self._losses.of_call(watcher, x) if "batch" in watcher.request.what else None
        output = run(x)
        watcher.refresh(final=True)
        if modules.is_module(watcher.model):  # which makes its variables inside its call
            self._follow_modules(watcher)
            self._weights.tap(watcher)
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
        with called_directly(wrapper.layer, self._around) if self.all else contextlib.nullcontext():
            return call(wrapper, *args, **kwargs)

    def _silences(self, recorded: set[str]) -> Iterator[str]:
        if self._for_fitted and not self._fitted:
            yield "No model was watched, because no Keras model was trained."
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


def _need_hooks(request: Request) -> None:
    for feature in (
        Feature.WATCH,
        Feature.TRACED_TAPS,
        *map(_FEATURES.__getitem__, request.what & _FEATURES.keys()),
    ):
        features.need(feature)


_NEEDS = {
    "id": "`fit`, `evaluate` or `predict` to be given arrays, or else ids= for a dataset,",
    "logs": "a step of `fit` or `evaluate` to return a dict",
    "weight_grad": "a Keras optimizer to get a gradient for the layer's weights",
    "slot": "a Keras optimizer that has state, such as Adam, to get a gradient for the layer's weights",
    "update": "a Keras optimizer to get a gradient for the layer's weights",
}

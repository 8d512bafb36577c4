"""`capture.watch`: taps on a model, with no edit to it.

A `Watcher` is one call of `watch`. It records the values that `interception` brings it, and its model's weights and
their updates. `Watchers` is all of a session's, and is what the back end and the other hooks tell of each step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, Unpack

from capture._core.nests import Nest, map_leaves, named_leaves
from capture._core.options import disabled
from capture._core.record import TapRole
from capture._core.spec import TapOptions
from capture._hooks import features
from capture._hooks.attributes import Hooks, Original
from capture._hooks.features import Feature
from capture._keras import Layer, Model, Optimizer, Variable, interception, internals, optimizers, structure
from capture._keras.batch import Batches, as_tensors, split_ids, unpack
from capture._keras.description import Describer
from capture._keras.health import Health, Losses, as_statistics
from capture._keras.interception import NO_POINTS, Interceptor, Points
from capture._keras.lines import Lines
from capture._keras.plan import Planned, Request, parse_request
from capture._keras.tap import tap_spec
from capture._runtime import Runtime, active, backend
from capture._runtime.backend import Recorder, Tensor
from capture._runtime.notices import Notices

#: What each `what` needs beyond `Feature.WATCH`.
_FEATURES = {
    "weight_grad": Feature.WATCH_OPTIMIZER,
    "update": Feature.WATCH_OPTIMIZER,
    "slot": Feature.WATCH_OPTIMIZER,
    "batch": Feature.WATCH_BATCH,
    "id": Feature.WATCH_ID,
    "health": Feature.WATCH_HEALTH,
}
_NEEDS = {
    "id": "`fit`, `evaluate` or `predict` to be given arrays, or else ids= for a dataset,",
    "logs": "a step of `fit` or `evaluate` to return a dict",
    "weight_grad": "a Keras optimizer to get a gradient for the layer's weights",
    "slot": "a Keras optimizer that has state, such as Adam, to get a gradient for the layer's weights",
    "update": "a Keras optimizer to get a gradient for the layer's weights",
}


class WatchOptions(TapOptions, total=False):
    when: bool | Tensor | Variable | None
    ids: Callable[[Nest, Nest], Nest] | None


def watch(
    model: Model | Layer,
    layers: object = "*",
    what: str | Sequence[str] = ("output",),
    prefix: str = "",
    **tap_options: Unpack[WatchOptions],
) -> None:
    """Taps the layers of a Keras model until the session ends, with no edit to the model.

    Args:
        model: A model or a layer of Keras 3 or tf-keras, or a `tf.Module`.
        layers: A glob or compiled regex on a layer's path (the layer names below `model`, joined by `/`), a
            layer, a layer class, a function of a layer, or a list of them.
        what: Any of `"input"`, `"output"`, `"preactivation"`, `"output_grad"`, `"weight"`, `"weight_grad"`,
            `"update"`, `"slot"`, `"state"`, `"attention"`, `"batch"`, `"id"` and `"logs"`. And `"health"`, which is
            all that `capture.check` needs, and is cheap enough for any job.
        prefix: Goes before each tap's name, to tell apart models whose layer names clash.
        **tap_options: `when`, `every`, `keep`, `dims`, `grad`, `callback`, `examples`, `histogram`,
            `allow_nonfinite` and `transform`, as for `capture.tap`. `grad` adds the gradient of each input,
            preactivation, output, weight and attention score in `what`. And `ids`, a function of a dataset's
            `(x, y)` that gives each example's id.

    Returns:
        Nothing. The records are in the session's run, under names such as `<path>/output`.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="head")])
        >>> model.compile("sgd", "mse")
        >>> with capture.session("runs/watch"):
        ...     capture.watch(model, "head", what=("output", "weight_grad"))
        ...     _ = model.fit(np.ones((8, 4)), np.ones((8, 2)), verbose=0)
        >>> sorted(capture.open("runs/watch").taps)
        ['head/bias/grad', 'head/kernel/grad', 'head/output']
    """
    if active.get(Watchers) is not None or not disabled():
        request = parse_request(layers, what, prefix, tap_options)
        _watchers().add(model, request)


def watch_fitted(layers: object = "*", what: str | Sequence[str] = ("output",)) -> None:
    """Watches each model from its first training step on. Those after the first get a prefix."""
    if active.get(Watchers) is not None or not disabled():
        _watchers().add_for_fitted(parse_request(layers, what, "", {}))


def _watchers() -> Watchers:
    if (watchers := active.get(Watchers)) is None:
        raise RuntimeError(
            "capture.watch needs an open session. Call it inside `with capture.session(...):`."
        )
    return watchers


class Watcher(Planned):
    def __init__(
        self,
        model: Model,
        request: Request,
        *,
        hooks: Hooks,
        warn: Callable[[str], None],
        recorder: Recorder,
        batches: Batches,
    ) -> None:
        super().__init__(model, request, hooks, warn)
        #: The first watch of a model tells the describer of the calls. Only a health watch has a `Health`.
        self.describer: Describer | None = None
        self.health: Health | None = None
        self._recorder, self._batches = recorder, batches
        self.needs_real_scores = (
            request.options.grad
        )  # none flows into those that a layer returns beside its output
        #: Stands for it in the traces that have its taps.
        self.mark = object()

    def is_active(self) -> bool:
        return self._recorder.wants_watches()

    def begin(self, layer: Layer, x: Nest) -> Points:
        points = super().begin(layer, x)
        if self.has(layer):
            self.tap_weights()
        if layer is self.model and "batch" in self.request.what:
            self._batches.called(self.mark, self.model, self._tap_batch, x)
        if layer is self.model and self.describer:
            self.describer.model_called(x)
        if layer is self.model and self.health:
            self.health.model_called(as_tensors(x))
        if self.health and id(layer) in self.plan.paths:
            self.health.layer_begins(self.plan.paths[id(layer)][0], layer, x)
        return points

    def called(self, layer: Layer, args: Nest, kwargs: Nest, output: Nest) -> None:
        if id(layer) in self.plan.paths:
            path = self.plan.paths[id(layer)][0]
            if self.describer:
                self.describer.called(path, layer, args, kwargs, output)
            if self.health:
                self.health.layer_called(path, (args, kwargs), output)
        if layer is self.model and self.describer:
            self.describer.model_returned(output)
            self.describe()
        if layer is self.model and self.health:
            self.health.model_returned()

    def describe(self) -> None:
        if self.describer:
            self.describer.store(self.plan)

    def visit(self, name: str, value: Nest, role: TapRole) -> Nest:
        what = self.request.what
        if role == "output":
            return self.tap(name, value, role, grad="output_grad" in what, gradient_only="output" not in what)
        if role in ("state", "cell_state"):
            return self.tap(name, value, role, dims=("example", "time", "unit"))
        tensors = as_tensors(value) if role == "input" else value
        return _with_replaced(value, tensors, self.tap(name, tensors, role, grad=self.request.options.grad))

    def end(self, layer: Layer, output: Nest) -> None:
        if layer is self.model:
            self.refresh(final=True)
            if structure.is_module(layer):  # which makes its variables inside its call
                self.tap_weights()
            if "batch" in self.request.what:
                self._batches.predicted(self.mark, output)

    def tap(
        self,
        name: str,
        value: Nest,
        role: TapRole,
        *,
        grad: bool = False,
        dims: tuple[str, ...] | None = None,
        **how: Any,
    ) -> Any:
        spec, when = self.request.options.named(name), self.request.when
        fitting = dims if dims and not spec.transform and len(dims) == len(value.shape or ()) else None
        watch = id(self.model), id(when), id(spec.callback), id(spec.transform)
        spec = dataclasses.replace(spec, grad=grad, dims=spec.dims or fitting, role=role, watch=watch)
        return tap_spec(spec, value, when, lenient=True, **how)

    def tap_weights(self) -> None:
        """Taps those that this step has not, which is before the step has used them."""

        def tap(names: AbstractSet[str]) -> None:
            for name, variable, trained in self.plan.variables.values():
                if name in names:
                    self.tap(name, variable, "weight" if trained else "non_trainable")

        if "weight" in self.request.what:
            self._recorder.once_a_step(self.plan.weight_names, tap)

    def begin_step(self, data: Nest, rows: Tensor | None) -> Nest:
        """Before a Keras step of its model. Returns the data to go on with."""
        request = self.request
        self.follow_changes(self.model)
        self.tap_weights()
        if "id" in request.what and (request.ids or rows is not None):
            self._tap_batch(
                "id", backend.current().as_tensor(request.ids(*unpack(data)[:2])) if request.ids else rows
            )
        if "batch" not in request.what:
            return data
        self._batches.begin(self.mark, self.model, self._tap_batch, data)
        return self._recorder.written_before(data)

    def tap_logs(self, logs: Mapping[str, Nest]) -> None:
        for key, value in logs.items() if "logs" in self.request.what else ():
            role: TapRole = "loss" if key == "loss" or str(key).endswith("_loss") else "log"
            self.tap(f"{self.request.prefix}logs/{key}", as_tensors(value), role)

    @contextlib.contextmanager
    def applying(
        self, optimizer: Optimizer, pairs: list[tuple[Tensor, Variable]], loss_scale: Tensor | None
    ) -> Iterator[None]:
        """Around an optimizer's step on these gradients and variables."""
        framework, what, known = backend.current(), self.request.what, self.plan.variables
        given = ((gradient, id(framework.variable(variable))) for gradient, variable in pairs)
        ours = [
            (*known[key][:2], gradient) for gradient, key in given if key in known and gradient is not None
        ]
        if self.describer and ours:
            self.describer.applied(
                optimizer, [(gradient, framework.variable(one)) for gradient, one in pairs]
            )
            self.describe()
        with framework.no_gradient():
            for name, _, gradient in ours if "weight_grad" in what else ():
                self.tap(f"{name}/grad", framework.unscaled(gradient, loss_scale), "weight_grad")
            before = [(name, v, framework.as_tensor(v)) for name, v, _ in ours if "update" in what]
        trained = {id(variable) for _, variable, _ in ours}
        with self.health.applying(optimizer, trained) if self.health and ours else contextlib.nullcontext():
            yield
        with framework.no_gradient():
            for name, variable, old in before:
                self.tap(f"{name}/update", variable, "update", transform=lambda new, old=old: new - old)
            slots = (
                optimizers.slots(optimizer, [variable for _, variable, _ in ours]) if "slot" in what else []
            )
            for (name, _, _), own in zip(ours, slots, strict=False):
                for slot, variable in own.items():
                    self.tap(f"{name}/slot/{slot}", variable, "slot")

    def _tap_batch(self, part: TapRole, value: Nest) -> None:
        self.tap(f"{self.request.prefix}batch/{part}", as_tensors(value), part)


class Watchers(Interceptor):
    """As an interceptor, it does what is due once for each outermost call."""

    def __init__(
        self, runtime: Runtime, *, hooks: Hooks, recorder: Recorder, batches: Batches, notices: Notices
    ) -> None:
        self._hooks, self._recorder, self._batches, self._notices = hooks, recorder, batches, notices
        self.lines, self.losses = Lines(), Losses(recorder)
        self._describers: dict[tuple[int, str], Describer] = {}
        self._sampler, self._expected, self._warn = (
            runtime.sampler,
            runtime.expected,
            runtime.diagnostics.warn,
        )
        self.all: list[Watcher] = []
        self._asked: list[tuple[Model, Request]] = []
        self._for_fitted: list[Request] = []
        self._fitted: list[Model] = []
        self._expected.reporters.append(self._silences)

    def add(self, model: Model, request: Request) -> None:
        structure.require_model(model, "capture.watch")
        if any(model is other and request.repeats(earlier) for other, earlier in self._asked):
            return  # as when a notebook's cell is run again
        self._add_parts(model, request)
        self._asked.append((model, request))

    def _add_parts(self, model: Model, request: Request) -> None:
        if others := request.what - {"health"}:
            self._add(model, dataclasses.replace(request, what=others))
        if "health" in request.what:
            if any(one.health and one.model is model for one in self.all):
                return
            # What another watch records of this model is enough for the rules.
            same = (
                one.request for one in self.all if (one.model, one.request.prefix) == (model, request.prefix)
            )
            statistics = as_statistics(request)
            what = statistics.what.difference(*(one.what for one in same))
            _need_hooks(request)
            if watcher := self._add(model, dataclasses.replace(statistics, what=what)):
                watcher.health = Health(
                    statistics, self._describers[id(model), request.prefix], self._recorder
                )
                self.losses.healths.append(watcher.health)

    def _add(self, model: Model, request: Request) -> Watcher | None:
        watcher = Watcher(
            model, request, hooks=self._hooks, warn=self._warn, recorder=self._recorder, batches=self._batches
        )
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
                f"{stem!r} is being watched already, so {structure.name_of(model)!r} gets no second watch."
            )
            return None
        _need_hooks(request)
        if (key := (id(model), request.prefix)) not in self._describers:
            store = functools.partial(self._notices.describe, len(self._describers))
            watcher.describer = Describer(model, request.prefix, lines=self.lines, store=store)
            self._describers[key] = watcher.describer
        if not self.all:
            interception.add(self._hooks, self)
        self.all.append(watcher)
        watcher.start()
        self._recorder.add_watch(watcher.mark)
        return watcher

    def add_for_fitted(self, request: Request) -> None:
        self._for_fitted.append(request)
        _need_hooks(request)  # first, so that they run within the steps that the next hooks mark
        features.need(Feature.SCRIPT_LOOPS)

    def fitting(self, model: Model) -> None:
        """Before a model is trained."""
        if self._for_fitted and not any(model is other for other in self._fitted):
            prefix = f"model_{len(self._fitted)}/" if self._fitted else ""
            self._fitted.append(model)
            for request in self._for_fitted:
                self.add(model, dataclasses.replace(request, prefix=prefix, lenient=True))

    def fit_begins(self, model: Model, step: int, *, keeps_best: bool) -> None:
        self.fitting(model)
        for watcher in self.all:
            if watcher.model is model and watcher.describer:
                watcher.describer.fitting(step, keeps_best=keeps_best)
                watcher.describe()

    def differentiated(self, loss: Nest, sources: Nest) -> None:
        """Before a backward pass."""
        self.losses.differentiated(loss, sources)
        for watcher in self.all:
            watcher.describe()

    def wants_ids(self, model: Model) -> bool:
        """Whether its arrays are to be given row numbers."""
        return any(
            one.model is model and "id" in one.request.what and not one.request.ids for one in self.all
        )

    def is_active(self) -> bool:
        return self._recorder.wants_watches()

    def begin(self, layer: Layer, x: Nest) -> Points:
        if len(interception.here.layers) == 1:
            self._recorder.begin_model_call()
            for watcher in self.all:
                if watcher.settled:
                    watcher.follow_changes(layer)
        return NO_POINTS

    def end(self, layer: Layer, output: Nest) -> None:
        if len(interception.here.layers) == 1:
            self._batches.layer_gave(output)

    def keras_step(self, model: Model, step: Callable[[Nest], Nest], data: Nest, *, mode: str) -> Nest:
        """Runs one replica's `train_step`, `test_step` or `predict_step`, as a function from its data to its logs."""
        (data, rows), own = split_ids(data), [watcher for watcher in self.all if watcher.model is model]
        with self._recorder.keras_step(), self._batches.keras_step(), self.losses.keras_step(model, mode):
            for watcher in own:
                data = watcher.begin_step(data, rows)
                if watcher.describer and mode == "train":
                    watcher.describer.training(getattr(model, "optimizer", None))
            try:
                logs = step(data)
            finally:  # the description may tell why it failed
                for watcher in own:
                    watcher.describe()
        for watcher in own if isinstance(logs, Mapping) and mode != "predict" else ():
            watcher.tap_logs(logs)
        return logs

    @contextlib.contextmanager
    def applying(
        self, optimizer: Optimizer, pairs: list[tuple[Any, Any]], loss_scale: Tensor | None
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for watcher in self.all:
                watcher.follow_changes(watcher.model)
                stack.enter_context(watcher.applying(optimizer, pairs, loss_scale))
            yield

    def build(self, maybe_build: Original, layer: Layer, *args: object) -> None:
        """Around a layer's building, so that its new weights are tapped before its first call has used them."""
        was_built = layer.built
        maybe_build(layer, *args)
        for watcher in () if was_built else self.all:
            if not watcher.settled and watcher.has(layer):
                watcher.refresh()
                if interception.here.layers and self.is_active():
                    watcher.tap_weights()

    def _silences(self, recorded: set[str]) -> Iterator[str]:
        if self._for_fitted and not self._fitted:
            yield "No model was watched, because no Keras model was trained."
        starts = {name[:end] for name in recorded for end, c in enumerate(f"{name}/") if c == "/"}
        # The gradient of one of a layer's several outputs counts for the layer.
        starts |= {
            f"{name.rpartition('/output/')[0]}/output/grad" for name in recorded if name.endswith("/grad")
        }
        for watcher in self.all:
            if watcher.health:  # the verdict says what it lacks
                continue
            for (selector, what), stems in watcher.plan.stems.items():
                named = any(map(self._expected.knows, stems))  # then each tap speaks for itself
                if not named and not stems & starts and any(map(self._sampler.wants, stems)):
                    needs = _NEEDS.get(what, "the layer to be called")
                    yield (
                        f"capture.watch(layers={selector!r}, what={what!r}) gave no record. It needs {needs} on a "
                        "recorded step, in code that was traced after the call of capture.watch."
                    )


def _need_hooks(request: Request) -> None:
    what = request.what | ({"update", "batch"} if "health" in request.what else set())
    internals.require(*what)
    for feature in (
        Feature.WATCH,
        Feature.TRACED_TAPS,
        *(_FEATURES[kind] for kind in _FEATURES if kind in what),
    ):
        features.need(feature)


def _with_replaced(argument: Nest, tensors: Nest, tapped: Nest) -> Any:
    """`argument`, with only those leaves changed that a tap of its `as_tensors` gave new tensors for."""
    if tapped is tensors:
        return argument
    if backend.current().is_tensor(tapped):
        return tapped
    before = dict(named_leaves("", tensors))
    changed = {name: leaf for name, leaf in named_leaves("", tapped) if leaf is not before[name]}
    return map_leaves("", argument, lambda name, old: changed.get(name, old))

"""Which layers and variables of a model a request picks, and the names of their taps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from capture._core.text import nearest
from capture._keras import backends, internals, modules, symbolic
from capture._keras.types import Layer, Model
from capture._keras.watch.attention import has_scores
from capture._keras.watch.request import OF_CALLS, OF_LAYERS, OF_STEPS, OF_WEIGHTS, Request


class Plan:
    """A model may make layers and variables in its first call, and later too, so a plan is made again when it has."""

    def __init__(self, model: Model, request: Request) -> None:
        self._request = request
        self.paths: dict[int, tuple[str, Any]] = {}
        stock = type(model).__module__.partition(".")[0] in internals.FLAVORS
        if not hasattr(model, "train_step") and (stock or not internals.sublayers(model)):  # a lone layer
            self.paths[id(model)] = (modules.name_of(model), model)
        lone = bool(self.paths)
        self._walk(model, f"{modules.name_of(model)}/" if lone else "")
        self._parts = {id(layer): _parts(layer) for layer in internals.nested_layers(model)}
        #: For each layer's `id`, the start of its taps' names and what to tap.
        self.layers: dict[int, tuple[str, set[str]]] = {}
        #: For each variable's `id`, its name, itself, and whether it is one that optimizers train.
        self.variables: dict[int, tuple[str, Any, bool]] = {}
        #: The `id` of each recurrent layer that must run its cell, and not a fused kernel.
        self.unfused: set[int] = set()
        #: For each selector and `what`, the tap names that it may give, or their starts.
        self.stems: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._unmatched: list[str] = []
        self._may_grow = any(
            map(_makes_layers_when_built, [model, *(layer for _, layer in self.paths.values())])
        )
        self._has_all_weights = internals.is_built(model) and all(
            internals.is_built(layer) for _, layer in self.paths.values()
        )

        for selector in request.layers:
            chosen = {
                id(layer): layer for path, layer in self.paths.values() if selector.matches(path, layer)
            }
            # A subclass of a stock layer has parts to watch, and may have scores or states of its own.
            own = (
                set()
                if lone or not selector.matches(modules.name_of(model), model)
                else self._inner_kinds(model)
            )
            self._pick_layer(selector.text, model, own)
            if not chosen and not own & request.what and request.what - set(OF_STEPS):
                self._unmatched.append(selector.text)
            if selector.text == "*" and not lone:  # which takes in the model's own variables
                self._pick_variables(selector.text, model, "")
            self._pick(selector.text, chosen)
        for layer in [model, *(layer for _, layer in self.paths.values())]:
            if internals.is_a(layer, "RNN") and (
                "state" in self.layers.get(id(layer), ("", ()))[1]
                or any(id(part) in self.layers for part in internals.nested_layers(layer.cell))
            ):
                self.unfused.add(id(layer))
        for what in request.what & OF_STEPS.keys():
            self.stems["*", what].add(request.prefix + OF_STEPS[what])

    def offered_by(self, layer: Layer) -> list[str]:
        """Those of the request's `what`s that the layer itself has, in their usual order."""
        own = {id(internals.unwrapped(variable)) for variable in internals.own_variables(layer)}
        trained = [self.variables[key][2] for key in own & self.variables.keys()]
        kinds = self.layers.get(id(layer), ("", set()))[1] | set(
            OF_WEIGHTS[: len(OF_WEIGHTS) if any(trained) else len(trained[:1])]
        )
        return [what for what in OF_LAYERS if what in kinds]

    def is_outdated(self, layer: Layer) -> bool:
        """Whether this is a part of the model whose layers or variables have changed."""
        return id(layer) in self._parts and any(
            _parts(part) != self._parts.get(id(part)) for part in internals.nested_layers(layer)
        )

    def faults(self, *, final: bool) -> Iterator[str]:
        """What the request asks for in vain, unless building the model may yet change that."""
        if self._may_grow and not final:
            return
        for text in self._unmatched:
            paths = [path for path, _ in self.paths.values()]
            yield f"layers={text!r} matches no layer. The nearest paths are {nearest(text, paths)}."
        for what in sorted(self._request.what - {kind for _, kind in self.stems}):
            if len(self._unmatched) < len(self._request.layers) and (
                what not in OF_WEIGHTS or final or self._has_all_weights
            ):
                needs = _NEEDS.get(what, "weights" if what in OF_WEIGHTS else "a call")
                chosen = ", ".join(repr(selector.text) for selector in self._request.layers)
                yield (
                    f"No layer that layers={chosen} picks has {needs}, which what={what!r} "
                    f"needs. Pick other layers, or leave {what!r} out."
                )

    def _walk(self, parent: Layer, path: str) -> None:
        names: Counter[str] = Counter()
        for layer in internals.sublayers(parent):
            unreal = internals.is_a(layer, "InputLayer") or internals.is_metric(layer)
            if not unreal and id(layer) not in self.paths and symbolic.recognize(layer) is None:
                own = path + _unique(modules.name_of(layer), names)
                self.paths[id(layer)] = (own, layer)
                self._walk(layer, f"{own}/")

    def _pick(self, selector: str, chosen: dict[int, Any]) -> None:
        # A cell runs once for each time step, so it is watched only when it is picked without its RNN.
        cells = internals.rnn_cells(chosen.values())
        for layer in chosen.values():
            kinds = set() if id(layer) in cells or not callable(layer) else set(OF_CALLS)
            if not callable(vars(layer).get("activation")) or internals.is_a(layer, "RNN"):
                kinds.discard("preactivation")
            self._pick_layer(selector, layer, kinds)
            # These lie in a layer's parts: an LSTM's weights in its cell, a Bidirectional's states in its LSTMs.
            for part in filter(lambda part: id(part) in self.paths, internals.nested_layers(layer)):
                self._pick_layer(selector, part, self._inner_kinds(part))
                self._pick_variables(selector, part, f"{self.paths[id(part)][0]}/")

    def _inner_kinds(self, layer: Layer) -> set[str]:
        kinds = {
            "state": internals.is_a(layer, "RNN"),
            "attention": has_scores(layer),
        }
        return {kind for kind, has in kinds.items() if has}

    def _pick_layer(self, selector: str, layer: Layer, kinds: set[str]) -> None:
        stem = self._request.prefix + self.paths.get(id(layer), (modules.name_of(layer),))[0]
        for what in kinds & self._request.what:
            self.layers.setdefault(id(layer), (stem, set()))[1].add(what)
            self.stems[selector, what].add(f"{stem}/{what.replace('_', '/')}")

    def _pick_variables(self, selector: str, layer: Layer, path: str) -> None:
        wanted = self._request.what & set(OF_WEIGHTS)
        names: Counter[str] = Counter()
        trained = {id(internals.unwrapped(variable)) for variable in internals.trainable_variables(layer)}
        for variable in map(internals.unwrapped, internals.own_variables(layer) if wanted else ()):
            short = _unique(variable.name.rpartition("/")[2].partition(":")[0], names)
            name, *_ = self.variables.setdefault(
                id(variable), (f"{self._request.prefix}{path}{short}", variable, id(variable) in trained)
            )
            for what in wanted:
                self.stems[selector, what].add(
                    name + {"weight": "", "weight_grad": "/grad", "update": "/update", "slot": "/slot"}[what]
                )


def require_model(model: object, caller: str) -> None:
    backends.refuse_foreign(model, caller)
    if not (internals.is_layer(model) or modules.is_module(model)):
        raise TypeError(
            f"{caller} needs a Keras model or layer, or a tf.Module, not a "
            f"{type(model).__name__}. For anything else use capture.tap or capture.watch_ops."
        )


_NEEDS = {"preactivation": "an activation", "state": "recurrent states", "attention": "attention scores"}


def _unique(name: str, taken: Counter[str]) -> str:
    taken[name] += 1
    return name if taken[name] == 1 else f"{name}_{taken[name] - 1}"


def _parts(layer: Layer) -> list[int]:
    return list(map(id, (*internals.sublayers(layer), *internals.own_variables(layer))))


def _makes_layers_when_built(layer: Layer) -> bool:
    stock = (
        base.__module__.partition(".")[0] in internals.FLAVORS
        for base in type(layer).__mro__
        if "build" in vars(base)
    )
    if modules.is_module(layer):  # which rarely makes others when it is called
        return False
    return not layer.built and (not next(stock) or has_scores(layer))

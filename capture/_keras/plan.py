"""From the arguments of `watch` and `peek` to the layers and variables that they pick, and the names of their taps.

A `Request` is the arguments, checked. A `Plan` is what they pick in a model as it is now. `Planned` is the interceptor
that keeps a plan up to date. `capture.layers` shows the plan that picks everything, which is what `patch` can reach.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from capture._core.nests import Nest
from capture._core.options import Selector, selectors
from capture._core.spec import TapSpec, parse_spec
from capture._core.text import nearest
from capture._hooks.attributes import Hooks
from capture._keras import Layer, Model, Variable, interception, internals, structure, tap_layers
from capture._keras.attention import has_scores
from capture._keras.interception import NO_POINTS, UNFUSED, Interceptor, Points
from capture._runtime import backend
from capture._runtime.backend import Tensor

if TYPE_CHECKING:
    import pandas as pd

OF_CALLS = ("input", "output", "preactivation", "output_grad")

OF_WEIGHTS = ("weight", "weight_grad", "update", "slot")

OF_LAYERS = (*OF_CALLS, *OF_WEIGHTS, "state", "attention")

#: Those that `grad=True` follows, each with the `what` that stands for its gradient if there is one.
_GRADIENTS = {
    "input": None,
    "preactivation": None,
    "attention": None,
    "output": "output_grad",
    "weight": "weight_grad",
}

#: Each with the start of its taps' names.
OF_STEPS = {"batch": "batch", "id": "batch/id", "logs": "logs"}

WHAT = (*OF_LAYERS, *OF_STEPS, "health")
_NEEDS = {"preactivation": "an activation", "state": "recurrent states", "attention": "attention scores"}


@dataclass(frozen=True)
class Request:
    layers: tuple[Selector, ...]
    what: frozenset[str]
    prefix: str
    options: TapSpec  # whose name means nothing
    when: bool | Tensor | None
    ids: Callable[[Nest, Nest], Nest] | None = None
    #: It is for whatever models a script fits, so one that lacks a part of it is no error.
    lenient: bool = False
    #: Its `what` is that which "health" stands for, so the layers need not have all of it.
    implied: bool = False
    #: `layers` as the user gave it, since selectors can't be compared.
    given: object = None

    def repeats(self, other: Request) -> bool:
        """Whether it asks for just the same. `==` would compare a tensor's elements, and no callback."""

        def parts(one: Request) -> tuple[object, ...]:
            own = one.options.callback, one.options.transform, one.ids, id(one.when)
            return one.given, one.what, one.prefix, one.options, own

        return parts(self) == parts(other)


def parse_request(layers: Any, what: Any, prefix: Any, tap_options: Mapping[str, Any]) -> Request:
    kinds = list(what) if isinstance(what, list | tuple | set | frozenset) else [what]
    for kind in kinds or [None]:
        if kind not in WHAT:
            raise ValueError(
                f"`what` has {kind!r}. Did you mean {nearest(str(kind), WHAT, 1)}? The choices are {', '.join(WHAT)}."
            )
    if not isinstance(prefix, str):
        raise TypeError(f"`prefix` must be a string, not {prefix!r}.")
    options = dict(tap_options)
    when = options.pop("when", None)
    if (ids := options.pop("ids", None)) is not None:
        if not callable(ids):
            raise TypeError(
                f'`ids` must be a function of (x, y), not a {type(ids).__name__}. For arrays, use what="id".'
            )
        kinds.append("id")
    spec = parse_spec("watch", options, "capture.watch")
    if set(kinds) == {"health"}:
        for option in ("grad", "transform", "dims", "callback", "examples"):
            if getattr(spec, option):
                raise ValueError(
                    f'what="health" records what the rules need, so it takes no `{option}`. Use that in another watch.'
                )
    if spec.grad:
        if not any(kind in _GRADIENTS or kind in _GRADIENTS.values() for kind in kinds):
            raise ValueError(
                f"grad=True has no gradient to record for what={what!r}. It applies to {', '.join(_GRADIENTS)}. "
                'For the gradients of the outputs, add "output_grad" to `what`.'
            )
        kinds += [gradient for kind in kinds if (gradient := _GRADIENTS.get(kind))]
    chosen = selectors("layers", layers, objects=True)
    if not chosen:
        raise ValueError('`layers` is empty. Give at least one selector, such as "*".')
    # "gen" and "gen/" mean the same; "gen_" is kept as it is.
    prefix += "/" if prefix[-1:].isalnum() else ""
    return Request(chosen, frozenset(kinds), prefix, spec, when, ids, given=layers)


class Plan:
    """A model may make layers and variables in its first call, and later too, so a plan is made again when it has."""

    def __init__(self, model: Model, request: Request) -> None:
        self._request = request
        self.paths: dict[int, tuple[str, Any]] = {}
        stock = structure.is_stock(type(model))
        if not hasattr(model, "train_step") and (stock or not structure.sublayers(model)):  # a lone layer
            self.paths[id(model)] = (structure.name_of(model), model)
        lone = bool(self.paths)
        self._walk(model, f"{structure.name_of(model)}/" if lone else "")
        self._parts = {id(layer): _parts(layer) for layer in structure.nested_layers(model)}
        #: For each layer's `id`, the start of its taps' names and what to tap.
        self.layers: dict[int, tuple[str, set[str]]] = {}
        #: For each variable's `id`, its name, itself, and whether it is one that optimizers train.
        self.variables: dict[int, tuple[str, Any, bool]] = {}
        #: For each selector and `what`, the tap names that it may give, or their starts.
        self.stems: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._unmatched: list[str] = []
        self._may_grow = any(
            map(_makes_layers_when_built, [model, *(layer for _, layer in self.paths.values())])
        )
        self._has_all_weights = structure.is_built(model) and all(
            structure.is_built(layer) for _, layer in self.paths.values()
        )

        for selector in request.layers:
            chosen = {
                id(layer): layer for path, layer in self.paths.values() if selector.matches(path, layer)
            }
            # A subclass of a stock layer has parts to watch, and may have scores or states of its own.
            own = (
                set()
                if lone or not selector.matches(structure.name_of(model), model)
                else self._inner_kinds(model)
            )
            self._pick_layer(selector.text, model, own)
            if not chosen and not own & request.what and request.what - set(OF_STEPS):
                self._unmatched.append(selector.text)
            if selector.text == "*" and not lone:  # which takes in the model's own variables
                self._pick_variables(selector.text, model, "")
            self._pick(selector.text, chosen)
        for layer in [model, *(layer for _, layer in self.paths.values())]:
            if structure.is_a(layer, "RNN") and (
                "state" in self.layers.get(id(layer), ("", ()))[1]
                or any(id(part) in self.layers for part in structure.nested_layers(layer.cell))
            ):
                self.layers.setdefault(id(layer), ("", set()))[1].add(UNFUSED)
        for what in request.what & OF_STEPS.keys():
            self.stems["*", what].add(request.prefix + OF_STEPS[what])
        self.weight_names = frozenset(name for name, *_ in self.variables.values())

    def points(self, layer: Layer) -> Points:
        return Points(*self.layers[id(layer)]) if id(layer) in self.layers else NO_POINTS

    def offered_by(self, layer: Layer) -> list[str]:
        """Those of the request's `what`s that the layer itself has, in their usual order."""
        own = {id(backend.current().variable(variable)) for variable in structure.own_variables(layer)}
        trained = [self.variables[key][2] for key in own & self.variables.keys()]
        kinds = self.layers.get(id(layer), ("", set()))[1] | set(
            OF_WEIGHTS[: len(OF_WEIGHTS) if any(trained) else len(trained[:1])]
        )
        return [what for what in OF_LAYERS if what in kinds]

    def is_outdated(self, layer: Layer) -> bool:
        """Whether this is a part of the model whose layers or variables have changed."""
        return id(layer) in self._parts and any(
            _parts(part) != self._parts.get(id(part)) for part in structure.nested_layers(layer)
        )

    def faults(self, *, final: bool) -> Iterator[str]:
        """What the request asks for in vain, unless building the model may yet change that."""
        if self._may_grow and not final:
            return
        for text in self._unmatched:
            paths = [path for path, _ in self.paths.values()]
            yield f"layers={text!r} matches no layer. The nearest paths are {nearest(text, paths)}."
        for what in () if self._request.implied else sorted(self._request.what - {k for _, k in self.stems}):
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
        for layer in structure.sublayers(parent):
            unreal = structure.is_a(layer, "InputLayer") or not (
                structure.is_layer(layer) or structure.is_module(layer)
            )
            if not unreal and id(layer) not in self.paths and tap_layers.recognize(layer) is None:
                own = path + _unique(structure.name_of(layer), names)
                self.paths[id(layer)] = (own, layer)
                self._walk(layer, f"{own}/")

    def _pick(self, selector: str, chosen: dict[int, Any]) -> None:
        # A cell runs once for each time step, so it is watched only when it is picked without its RNN.
        cells = structure.rnn_cells(chosen.values())
        for layer in chosen.values():
            kinds = set() if id(layer) in cells or not callable(layer) else set(OF_CALLS)
            if not callable(vars(layer).get("activation")) or structure.is_a(layer, "RNN"):
                kinds.discard("preactivation")
            self._pick_layer(selector, layer, kinds)
            # These lie in a layer's parts: an LSTM's weights in its cell, a Bidirectional's states in its LSTMs.
            for part in filter(lambda part: id(part) in self.paths, structure.nested_layers(layer)):
                self._pick_layer(selector, part, self._inner_kinds(part))
                self._pick_variables(selector, part, f"{self.paths[id(part)][0]}/")

    def _inner_kinds(self, layer: Layer) -> set[str]:
        kinds = {
            "state": structure.is_a(layer, "RNN"),
            "attention": has_scores(layer),
        }
        return {kind for kind, has in kinds.items() if has}

    def _pick_layer(self, selector: str, layer: Layer, kinds: set[str]) -> None:
        stem = self._request.prefix + self.paths.get(id(layer), (structure.name_of(layer),))[0]
        for what in kinds & self._request.what:
            self.layers.setdefault(id(layer), (stem, set()))[1].add(what)
            self.stems[selector, what].add(f"{stem}/{what.replace('_', '/')}")

    def _pick_variables(self, selector: str, layer: Layer, path: str) -> None:
        wanted = self._request.what & set(OF_WEIGHTS)
        trained = {
            id(backend.current().variable(variable)) for variable in structure.trainable_variables(layer)
        }
        for short, variable in named_variables(layer) if wanted else ():
            name, *_ = self.variables.setdefault(
                id(variable), (f"{self._request.prefix}{path}{short}", variable, id(variable) in trained)
            )
            for what in wanted:
                self.stems[selector, what].add(
                    name + {"weight": "", "weight_grad": "/grad", "update": "/update", "slot": "/slot"}[what]
                )


def named_variables(layer: Layer) -> Iterator[tuple[str, Variable]]:
    """The layer's own, as `Backend.variable` gives them, each with the end of its tap's name."""
    names: Counter[str] = Counter()
    for variable in map(backend.current().variable, structure.own_variables(layer)):
        yield _unique(variable.name.rpartition("/")[2].partition(":")[0], names), variable


def path_of(layers: Sequence[Layer], model: Model | None) -> str | None:
    """That of the last of these nested layers, as a watch has it: below the model, or else below the outermost."""
    for root in (model, layers[0]) if layers else ():
        paths = {} if root is None else Plan(root, parse_request("*", "output", "", {})).paths
        if id(layers[-1]) in paths:
            return paths[id(layers[-1])][0]
    inner = layers[1:] if layers and hasattr(layers[0], "train_step") else layers
    return "/".join(structure.name_of(layer) for layer in inner) or None


def _unique(name: str, taken: Counter[str]) -> str:
    taken[name] += 1
    return name if taken[name] == 1 else f"{name}_{taken[name] - 1}"


def _parts(layer: Layer) -> list[int]:
    return list(map(id, (*structure.sublayers(layer), *structure.own_variables(layer))))


def _makes_layers_when_built(layer: Layer) -> bool:
    stock = (structure.is_stock(base) for base in type(layer).__mro__ if "build" in vars(base))
    if structure.is_module(layer):  # which rarely makes others when it is called
        return False
    return not layer.built and (not next(stock) or has_scores(layer))


class Planned(Interceptor):
    """Visits what a request picks in a model, and follows the model as it is built and changed."""

    def __init__(self, model: Model, request: Request, hooks: Hooks, warn: Callable[[str], None]) -> None:
        internals.require(*request.what)
        self.model, self.request, self._hooks, self._warn = model, request, hooks, warn
        self.plan = Plan(model, request)
        self._check(final=False)
        #: Whether the model has run, so that it has all its layers and variables.
        self.settled = False
        self._modules: set[int] = set()

    def start(self) -> None:
        interception.add(self._hooks, self)
        self._hook_modules()

    def has(self, layer: Layer) -> bool:
        return layer is self.model or id(layer) in self.plan.paths

    def begin(self, layer: Layer, x: Nest) -> Points:
        if not self.has(layer):
            self.refresh()
        return self.plan.points(layer)

    def refresh(self, *, final: bool = False) -> None:
        """Follows a model that has yet to finish its first call."""
        if not self.settled:
            self.plan = Plan(self.model, self.request)
            self._hook_modules()
            self.settled = final
            if final:
                self._check(final=True)

    def follow_changes(self, layer: Layer) -> None:
        """As when LoRA is turned on or a layer is added. What is new may be built in the next call."""
        if self.settled and self.plan.is_outdated(layer):
            # The request was right for the model as it was, so from now on what it lacks must not end training.
            self.settled, self.request = False, dataclasses.replace(self.request, lenient=True)
        self.refresh()

    def _check(self, *, final: bool) -> None:
        for fault in self.plan.faults(final=final):
            if not self.request.lenient:
                raise ValueError(fault)
            self._warn(f"In the model {structure.name_of(self.model)!r}: {fault} The rest is recorded.")

    def _hook_modules(self) -> None:
        if structure.is_module(self.model):
            parts = filter(structure.is_module, structure.nested_layers(self.model))
            new = {id(part): part for part in parts if id(part) not in self._modules}
            self._modules.update(new)
            interception.hook_modules(self._hooks, new.values())


def layers(model: Model | Layer) -> pd.DataFrame:
    """Lists the layers of a model, and what `capture.watch`, `peek` and `patch` can reach in each.

    Args:
        model: A Keras model or layer, or a `tf.Module`. Layers that it makes in its first call appear after that.

    Returns:
        A table of `path`, `type` and `what`, which is a list.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1), keras.layers.ReLU(name="relu")])
        >>> capture.layers(model).values.tolist()[1]
        ['relu', 'ReLU', ['input', 'output', 'output_grad']]
    """
    import pandas as pd

    rows = [
        (path, type(layer).__name__, whats)
        for path, (layer, whats) in offers(model, "capture.layers").items()
    ]
    return pd.DataFrame(rows, columns=["path", "type", "what"])


def offers(model: Model | Layer, caller: str) -> dict[str, tuple[Layer, list[str]]]:
    """By path, each layer and the `what`s that it has."""
    structure.model_of(model, caller)
    structure.require_model(model, caller)
    plan = Plan(model, parse_request("*", OF_LAYERS, "", {}))
    found = {path: (layer, plan.offered_by(layer)) for path, layer in plan.paths.values()}
    cells = [cell for cell, _ in structure.rnn_cells(structure.nested_layers(model)).values()]
    if cells:  # which "*" leaves out
        of_cells = Plan(model, parse_request(cells, OF_LAYERS, "", {}))
        for path, cell in (plan.paths[id(cell)] for cell in cells if id(cell) in plan.paths):
            found[path] = cell, of_cells.offered_by(cell)
    if (
        id(model) in plan.layers and id(model) not in plan.paths
    ):  # a subclass of a stock layer has scores or states
        found[structure.name_of(model)] = model, sorted(plan.layers[id(model)][1] - {UNFUSED})
    return found

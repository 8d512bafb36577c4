"""Learns what a watched model is as it runs, and has the run store that (`_core/description.py`).

Much of it can't be read off the model: the order in which a subclass calls its layers, which of them get a mask, and
which weights get a gradient. So a `Describer` sees each call of a layer, each loss and each step of an optimizer.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from capture._core.description import (
    LayerDescription,
    LossDescription,
    ModelDescription,
    OptimizerDescription,
    Shape,
    WeightDescription,
)
from capture._core.nests import Nest, leaves
from capture._core.text import name_of
from capture._keras import Layer, Loss, Model, Optimizer, Variable, internals, optimizers, structure
from capture._keras.lines import Lines
from capture._keras.plan import Plan, named_variables
from capture._runtime import backend
from capture._runtime.backend import Comparison, Tensor
from capture._runtime.source import users_line

#: Eager code calls a layer at every step, and only this many of those calls are looked at.
_EAGER_CALLS = 3
_LOSSES = 16  # the first that are described
_INPUT = "/"  # in place of a path, which is never that
_FITS = 64  # the latest that are remembered
_LAYER_SETTINGS = ("rate", "stddev", "momentum", "max_value", "negative_slope")
_OPTIMIZER_SETTINGS = ("momentum", "clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps")
#: Layers that are an activation and nothing else.
_ACTIVATIONS = {
    "ReLU": "relu",
    "Softmax": "softmax",
    "LeakyReLU": "leaky_relu",
    "ELU": "elu",
    "PReLU": "prelu",
}


class Describer:
    """One model's, for all its watches that have one prefix. Any of their plans has all its layers."""

    def __init__(
        self, model: Model, prefix: str, *, lines: Lines, store: Callable[[ModelDescription], None]
    ) -> None:
        self.model, self.prefix, self._lines, self._store = model, prefix, lines, store
        #: By path and in the order of first calls, the fields of `LayerDescription` that a call shows.
        self._calls: dict[str, dict[str, Any]] = {}
        self._eager_calls: dict[str, int] = {}
        #: By the `id` of each output that is still alive, the path of the layer that gave it.
        self._givers: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        #: The layers that have weights, or that come after one that has.
        self._learned: set[str] = set()
        self._losses: dict[int, LossDescription] = {}
        self._places: dict[object, int] = {}
        self._optimizers: dict[object, OptimizerDescription] = {}
        self._has_gradient: dict[int, bool] = {}
        #: The `id`s of the variables that were trainable in the latest training step.
        self._trainable: set[int] | None = None
        #: Those that were as the latest `fit` began, and those thawed since one before it that no step has seen.
        self._trainable_at_fit: set[int] | None = None
        self._stale: set[int] = set()
        self._rates: dict[int, str] = {}
        self._fits: tuple[int, ...] = ()
        self._keeps_best = False
        self._changed, self._stored = True, ModelDescription("")

    def model_called(self, x: Nest) -> None:
        self._give(x, _INPUT)

    def model_returned(self, output: Nest) -> None:
        self._give(output, "")

    def is_first(self, path: str, layer: Layer, x: Nest) -> bool:
        """Whether this layer has weights to train, and gets data that has been through no others."""
        if not structure.trainable_variables(layer) and not structure.is_a(layer, "RNN"):
            return False
        return not self._follows_weights(path, self._inputs(x))

    def called(self, path: str, layer: Layer, args: Nest, kwargs: Mapping[str, Nest], output: Nest) -> None:
        if backend.current().is_tracing() or self._eager_calls.setdefault(path, 0) < _EAGER_CALLS:
            self._eager_calls[path] = self._eager_calls.get(path, 0) + 1
            inputs = self._inputs(args[0] if args else next(iter(kwargs.values()), None))
            weighted = any(map(structure.trainable_variables, structure.nested_layers(layer)))
            if weighted or self._follows_weights(path, inputs):
                self._learned.add(path)
            given = any(
                "mask" in key and any(one is not None for one in leaves(kwargs[key])) for key in kwargs
            )
            self._calls[path] = {
                "shape": next(filter(None, map(shape_of, leaves(output))), ()),
                "inputs": inputs,
                "gets_mask": given or internals.mask_of((args, kwargs)) is not None,
                "takes_mask": _takes_mask(layer),
                "gives_mask": internals.mask_of(output) is not None,
            }
            self._changed = True
        self._give(output, path)

    def giver_of(self, value: Nest) -> str | None:
        """The path of the layer whose output it is, or "" for the model's own."""
        return next(iter(self._inputs(value)), None)

    def is_output(self, tensor: Tensor) -> bool:
        return id(tensor) in self._givers and self._givers[id(tensor)][1] != _INPUT

    def variables(self) -> set[int]:
        return set(map(id, _trainable(self.model)))

    def loss(self, loss: Loss, y_true: Nest, y_pred: Nest) -> int:
        """Before a Keras loss is computed, which may raise. Returns its place among the model's."""
        function = vars(loss).get("fn")  # Keras wraps a function, and its own classes do too
        logits = vars(loss).get("_fn_kwargs", {}).get("from_logits", vars(loss).get("from_logits"))
        stock, ignored = structure.is_stock_loss(loss), vars(loss).get("_fn_kwargs", {}).get("ignore_class")
        if logits is None and stock and function is not None:
            logits = False if "from_logits" in inspect.signature(function).parameters else None
        return self._place(
            LossDescription(
                name_of(function or loss),
                is_stock=stock,
                from_logits=logits if isinstance(logits, bool) else None,
                ignored=int(ignored) if isinstance(ignored, numbers.Integral) else None,
                layer=self.giver_of(y_pred) or None,
                line=self._lines.of(loss, self.model),
                target_shape=shape_of(y_true),
                output_shape=shape_of(y_pred),
            )
        )

    def loss_of_ops(self, found: Comparison) -> int:
        """The same for a loss that no Keras loss had a part in."""
        return self._place(
            LossDescription(
                found.loss or "",
                is_stock=found.loss is not None,
                from_logits=True if found.loss else None,
                layer=self.giver_of(found.origin) or None,
                line=users_line(found.places),
                target_shape=tuple(found.target.shape),
                output_shape=shape_of(found.output),
                broadcast=found.broadcast,
            )
        )

    def broadcasts(self, place: int, found: Comparison | None) -> None:
        """Notes whether the Keras loss at this place does."""
        if found and found.broadcast and place in self._losses and not self._losses[place].broadcast:
            self._losses[place] = dataclasses.replace(
                self._losses[place],
                line=(None if self._losses[place].is_stock else users_line(found.places))
                or self._losses[place].line,
                target_shape=tuple(found.target.shape),
                output_shape=shape_of(found.output),
                broadcast=found.broadcast,
            )
            self._changed = True

    def sample_of(self, place: int) -> str | None:
        return self._losses[place].sample if place in self._losses else None

    def _place(self, loss: LossDescription) -> int:
        """A loss is known by what stays the same from step to step, which the size of a batch doesn't."""
        key = loss.name, loss.from_logits, loss.layer, loss.line, (loss.output_shape or ())[1:][-1:]
        if key not in self._places and len(self._places) < _LOSSES:
            place = self._places[key] = len(self._places)
            self._losses[place] = dataclasses.replace(loss, sample=f"health/compared/{place}")
            self._changed = True
        return self._places.get(key, -1)

    def training(self, optimizer: Optimizer | None) -> None:
        """As a training step runs. Scripts freeze and thaw layers between the steps of different models."""
        trainable = self.variables()
        self._changed |= trainable != self._trainable or bool(self._stale)
        self._trainable, self._stale = trainable, set()
        if optimizer is not None:
            inner = optimizers.inner(optimizer)
            described = OptimizerDescription(
                type(inner).__name__, _numbers(inner, _OPTIMIZER_SETTINGS), self._lines.of(inner, self.model)
            )
            self._set(self._optimizers, described.line or described.type, described)

    def applied(self, optimizer: Optimizer, pairs: Iterable[tuple[Tensor, Variable]]) -> None:
        """An optimizer has been given these of the model's variables, each with its gradient or `None`."""
        self.training(optimizer)
        for gradient, variable in pairs:
            had = self._has_gradient.get(id(variable))
            self._set(
                self._has_gradient, id(variable), bool(had) or not backend.current().is_unconnected(gradient)
            )

    def trained_at(self, rate: str, variables: Iterable[int]) -> None:
        """`rate` names the tap of the learning rate for the variables with these `id`s."""
        for variable in variables:
            self._set(self._rates, variable, rate)

    def fitting(self, step: int, *, keeps_best: bool) -> None:
        """As `fit` begins, at this step."""
        self._fits, self._keeps_best, self._changed = (*self._fits[1 - _FITS :], step), keeps_best, True
        trainable, before = self.variables(), self._trainable_at_fit
        if before is not None and self._trainable is not None:
            self._stale = (self._stale | (trainable - before - self._trainable)) & trainable
        self._trainable_at_fit = trainable

    def store(self, plan: Plan) -> None:
        if not self._changed:
            return
        self._changed = False
        trainable = self.variables() if self._trainable is None else self._trainable
        by_path = dict(plan.paths.values())
        paths = [path for path in dict.fromkeys([*self._calls, *by_path]) if path in by_path]
        described = ModelDescription(
            structure.name_of(self.model),
            self.prefix,
            tuple(self._layer(path, by_path[path], trainable) for path in paths),
            tuple(loss for _, loss in sorted(self._losses.items())),
            tuple(self._optimizers.values()),
            self._fits,
            self._keeps_best,
        )
        if described != self._stored:
            self._stored = described
            self._store(described)

    def _layer(self, path: str, layer: Layer, trainable: set[int]) -> LayerDescription:
        base = next(
            kind for kind in type(layer).__mro__ if structure.is_stock(kind) or kind is object
        ).__name__
        activation = vars(getattr(layer, "cell", layer)).get("activation")
        weights = tuple(
            WeightDescription(
                f"{path}/{name}",
                tuple(variable.shape or ()),
                id(variable) in trainable,
                self._has_gradient.get(id(variable)),
                self._rates.get(id(variable)),
                id(variable) in self._stale,
            )
            for name, variable in named_variables(layer)
        )
        return LayerDescription(
            path,
            type(layer).__name__,
            base,
            trainable=bool(getattr(layer, "trainable", True)),
            activation=_activation_name(activation) if callable(activation) else _ACTIVATIONS.get(base),
            settings=_numbers(layer, _LAYER_SETTINGS),
            weights=weights,
            line=self._lines.of(layer),
            **self._calls.get(path, {}),
        )

    def _follows_weights(self, path: str, inputs: Sequence[str | None]) -> bool:
        """What comes through an op may come from any layer that was called before."""
        if None in inputs or not inputs:
            earlier = [*self._calls, path]
            return not self._learned.isdisjoint(earlier[: earlier.index(path)])
        return not self._learned.isdisjoint(inputs)

    def _inputs(self, x: Nest) -> tuple[str | None, ...]:
        tensors = (backend.current().primal(leaf) for leaf in leaves(x) if hasattr(leaf, "shape"))
        givers = (self._givers.get(id(tensor), (None, None))[1] for tensor in tensors)
        return tuple("" if path == _INPUT else path for path in givers)

    def _give(self, value: Nest, path: str) -> None:
        """A layer that passes on a tensor as it is, as a block does that of its last layer, is not its giver."""
        givers = self._givers
        for leaf in map(backend.current().primal, leaves(value)):
            if (key := id(leaf)) not in givers and hasattr(leaf, "shape") and type(leaf).__weakrefoffset__:
                givers[key] = weakref.ref(leaf, lambda _, key=key: givers.pop(key, None)), path  # type: ignore[misc]

    def _set(self, known: dict[Any, Any], key: object, value: object) -> None:
        self._changed |= known.get(key) != value
        known[key] = value


def shape_of(value: Nest) -> Shape | None:
    return backend.current().dense_shape(value)


def _trainable(layer: Layer) -> list[Variable]:
    """Those that are not frozen, by themselves or with a layer around them."""
    if not getattr(layer, "trainable", True):
        return []
    own = [backend.current().variable(one) for one in structure.trainable_variables(layer) if one.trainable]
    return own + [variable for part in structure.sublayers(layer) for variable in _trainable(part)]


def _takes_mask(layer: Layer) -> bool:
    call = layer.__call__ if structure.is_module(layer) else layer.call
    return any("mask" in name for name in inspect.signature(call).parameters)


def _activation_name(activation: object) -> str:
    name = name_of(activation)
    return _ACTIVATIONS.get(name, name.removesuffix("_v2"))


def _numbers(owner: object, names: Iterable[str]) -> dict[str, float]:
    found = {name: vars(owner).get(name) for name in names}
    return {
        name: float(value)
        for name, value in found.items()
        if isinstance(value, numbers.Real) and math.isfinite(value)
    }

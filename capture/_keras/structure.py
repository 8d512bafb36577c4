"""What a model is made of: its layers and variables, for both lines of Keras and for the framework's own modules."""

from __future__ import annotations

import re
from collections.abc import Iterable

from capture._keras import Layer, Variable, internals
from capture._runtime import backend


def is_layer(thing: object) -> bool:
    """Whether it is a layer of Keras. A tf-keras metric is of that class, and doesn't count."""
    return any(
        isinstance(thing, one.api.layers.Layer) and not isinstance(thing, one.api.metrics.Metric)
        for one in internals.flavors()
    )


def is_module(thing: object) -> bool:
    """Whether it is a module of the framework's own, such as one of Sonnet's. A tf-keras layer doesn't count."""
    return backend.current().is_module(thing) and internals.flavor_of(thing) is None


def is_a(layer: Layer, *kinds: str) -> bool:
    """Whether it is of one of these stock classes, of either Keras."""
    return any(
        isinstance(layer, getattr(one.api.layers, kind)) for one in internals.flavors() for kind in kinds
    )


def is_stock(kind: object) -> bool:
    """Whether a class or a function is Keras's own."""
    return str(getattr(kind, "__module__", "")).partition(".")[0] in internals.FLAVORS


def is_stock_loss(loss: object) -> bool:
    """Keras wraps a function of the user's in a class of its own."""
    function = vars(loss).get("fn")
    return is_stock(type(loss)) and (function is None or is_stock(function))


def is_built(layer: Layer) -> bool:
    """Nothing tells whether a module has made all its variables."""
    return not is_module(layer) and bool(layer.built)


def require_model(model: object, caller: str) -> None:
    internals.refuse_foreign(model, caller)
    internals.require("layers")
    if not (is_layer(model) or is_module(model)):
        kinds, others = "or a tf.Module", "capture.tap or capture.watch_ops"
        if backend.name() == "jax":
            kinds, others = "on the 'jax' back end", "capture.tap"
        raise TypeError(
            f"{caller} needs a Keras model or layer, {kinds}, not a {type(model).__name__}. For anything else use "
            f"{others}."
        )


def model_of(target: object, caller: str) -> Layer | None:
    """The layer or module itself, or that of which it is a method."""
    internals.refuse_foreign(target, caller)
    internals.require("layers")
    owner = None if is_layer(target) else backend.current().owner_of(target, caller)
    return next((one for one in (target, owner) if is_layer(one) or is_module(one)), None)


def name_of(layer: Layer) -> str:
    """A module that doesn't call `super().__init__()` works, and has no name. It gets the one that it would have."""
    return (
        getattr(layer, "name", None) or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(layer).__name__).lower()
    )


def sublayers(layer: Layer) -> list[Layer]:
    """A module's are in the order in which they were assigned."""
    if is_module(layer):
        return [one for one in backend.current().members(layer) if is_layer(one) or is_module(one)]
    return list(layer._flatten_layers(include_self=False, recursive=False))


def nested_layers(layer: Layer) -> list[Layer]:
    """The layer, and those inside it at any depth."""
    if not is_module(layer):
        return list(layer._flatten_layers())
    found = {id(layer): layer}
    waiting = [layer]
    for parent in waiting:
        waiting += [found.setdefault(id(part), part) for part in sublayers(parent) if id(part) not in found]
    return waiting


def rnn_cells(layers: Iterable[Layer]) -> dict[int, tuple[Layer, Layer]]:
    """By its `id`, each layer inside a recurrent one of these, and that one."""
    return {id(cell): (cell, rnn) for rnn in layers if is_a(rnn, "RNN") for cell in nested_layers(rnn)[1:]}


def own_variables(layer: Layer) -> list[Variable]:
    """The weights and seeds of the layer itself, without those of its sublayers and metrics."""
    framework, flavor = backend.current(), internals.flavor_of(layer)
    if flavor is None:
        return [one for one in framework.members(layer) if framework.is_variable(one)]
    if not flavor.is_legacy:
        seeds = [generator.state for generator in layer._seed_generators]
        return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]
    weights = [*layer._trainable_weights, *layer._non_trainable_weights]
    if isinstance(layer, flavor.private("engine.base_layer").BaseRandomLayer):
        random = layer._random_generator
        weights += [random._generator.state] if random._built and random._generator is not None else []
    return [weight for weight in weights if not hasattr(weight, "get_tensors")]  # as a vocabulary has


def trainable_variables(layer: Layer) -> list[Variable]:
    """Those of its own that an optimizer trains, or would if nothing were frozen."""
    if is_module(layer):
        return [variable for variable in own_variables(layer) if variable.trainable]
    if internals.is_legacy(layer):
        # tf-keras files the weights that a frozen layer makes with the non-trainable ones.
        unfrozen = [v for v in layer._non_trainable_weights if getattr(v, "trainable", False)]
        return [*layer._trainable_weights, *unfrozen]
    return list(layer._trainable_variables)

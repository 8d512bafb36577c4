"""`capture.layers`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import tensorflow as tf

from capture._keras import internals, modules
from capture._keras.types import Layer, Model
from capture._keras.watch.plan import Plan, require_model
from capture._keras.watch.request import OF_LAYERS, parse_request

if TYPE_CHECKING:
    import pandas as pd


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
    refuse_graph(model, caller)
    require_model(model, caller)
    plan = Plan(model, parse_request("*", OF_LAYERS, "", {}))
    found = {path: (layer, plan.offered_by(layer)) for path, layer in plan.paths.values()}
    cells = [cell for cell, _ in internals.rnn_cells(internals.nested_layers(model)).values()]
    if cells:  # which "*" leaves out
        of_cells = Plan(model, parse_request(cells, OF_LAYERS, "", {}))
        for path, cell in (plan.paths[id(cell)] for cell in cells if id(cell) in plan.paths):
            found[path] = cell, of_cells.offered_by(cell)
    if (
        id(model) in plan.layers and id(model) not in plan.paths
    ):  # a subclass of a stock layer has scores or states
        found[modules.name_of(model)] = model, sorted(plan.layers[id(model)][1])
    return found


def refuse_graph(target: object, caller: str) -> None:
    loaded = hasattr(target, "tensorflow_version") and hasattr(target, "signatures")
    if isinstance(target, tf.types.experimental.ConcreteFunction) or (
        loaded and not internals.is_layer(target)
    ):
        raise TypeError(
            f"{caller} can't reach inside a concrete function or a loaded SavedModel, which has only ops and no Python "
            "code. Give the model or the tf.function itself, or use capture.tensors and capture.watch_ops."
        )

"""Makes Keras 3's `fit` and `evaluate` run under `MultiWorkerMirroredStrategy`.

Keras fails there by itself, in three places. Under any other strategy each replacement calls the original.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks import features
from capture._hooks.attributes import Hooks, Original
from capture._hooks.features import Feature
from capture._keras import Model, internals


def fix_build(hooks: Hooks) -> None:
    """This much is needed before it is known whether any model is on several workers."""
    if (keras := internals.flavor("keras")) is not None:
        hooks.wrap(keras.trainer, "_maybe_symbolic_build", _building_from_one_replica)


def fix_steps(hooks: Hooks) -> None:
    if (keras := internals.flavor("keras")) is not None:
        hooks.wrap(sys.modules[keras.trainer.__module__], "reduce_per_replica", _averaging_across_replicas)
        hooks.wrap(keras.trainer, "_make_function", _looping_in_python)


def notice(model: Model) -> None:
    """Before the model makes a step function."""
    if spans_workers(model.distribute_strategy):
        features.need(Feature.MULTI_WORKER)


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and bool(
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    )


def _building_from_one_replica(
    build: Original, model: Model, iterator: Any = None, data_batch: Nest = None
) -> object:
    """Keras averages the first batch across workers, which fails on a nest. It needs only the shapes."""
    strategy = model.distribute_strategy
    if iterator is None or not spans_workers(strategy):
        return build(model, iterator=iterator, data_batch=data_batch)
    for *_, batches in iterator:
        data_batch = tf.nest.map_structure(
            lambda value: strategy.experimental_local_results(value)[0], next(batches)
        )
        break
    return build(model, data_batch=data_batch)


def _averaging_across_replicas(
    reduce: Original, values: Nest, strategy: tf.distribute.Strategy, reduction: str
) -> Nest:
    """Keras averages a step's logs along their first axis too, which a scalar doesn't have."""
    if reduction not in ("auto", "mean") or not spans_workers(strategy):
        return reduce(values, strategy, reduction)
    return tf.nest.map_structure(lambda value: strategy.reduce("MEAN", value, axis=None), values)


def _looping_in_python(make: Original, model: Model, step_function: Original) -> object:
    """Collectives fail in Keras's graph loop for `steps_per_execution`. Over a list, it loops in Python."""
    function, steps = make(model, step_function), model.steps_per_execution
    if steps == 1 or not spans_workers(model.distribute_strategy):
        return function

    def several(iterator: Iterator[Nest]) -> Nest:
        if batches := list(itertools.islice(iterator, steps)):
            return function(batches)
        raise StopIteration

    return several

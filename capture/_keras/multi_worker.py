"""Makes Keras 3's `fit` and `evaluate` run under `MultiWorkerMirroredStrategy`.

Keras fails there by itself, in three places. Under any other strategy each replacement calls the original.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def replacements(trainer_module: Any, trainer_class: Any) -> list[tuple[object, str, object]]:
    """What to set while a session is open, as (owner, attribute, value). A missing attribute is left out."""
    mends = [
        (trainer_class, "_maybe_symbolic_build", _building_from_one_replica),
        (trainer_module, "reduce_per_replica", _averaging_across_replicas),
        (trainer_class, "_make_function", _looping_in_python),
    ]
    return [(owner, name, mend(getattr(owner, name))) for owner, name, mend in mends if hasattr(owner, name)]


def spans_workers(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and bool(
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    )


def _building_from_one_replica(original: Callable[..., None]) -> Callable[..., None]:
    """Keras averages the first batch across workers, which fails on a nest. It needs only the shapes."""

    @functools.wraps(original)
    def build(model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        strategy = model.distribute_strategy
        if iterator is None or not spans_workers(strategy):
            return original(model, iterator=iterator, data_batch=data_batch)
        for *_, batches in iterator:
            data_batch = tf.nest.map_structure(
                lambda value: strategy.experimental_local_results(value)[0], next(batches)
            )
            break
        return original(model, data_batch=data_batch)

    return build


def _averaging_across_replicas(original: Callable[..., Any]) -> Callable[..., Any]:
    """Keras averages a step's logs along their first axis too, which a scalar doesn't have."""

    @functools.wraps(original)
    def reduce(values: Any, strategy: Any, reduction: str) -> Any:
        if reduction not in ("auto", "mean") or not spans_workers(strategy):
            return original(values, strategy, reduction)
        return tf.nest.map_structure(lambda value: strategy.reduce("MEAN", value, axis=None), values)

    return reduce


def _looping_in_python(original: Callable[..., Any]) -> Callable[..., Any]:
    """Collectives fail in Keras's graph loop for `steps_per_execution`. Over a list, it loops in Python."""

    @functools.wraps(original)
    def make(model: Any, step_function: Any) -> Any:
        function, steps = original(model, step_function), model.steps_per_execution
        if steps == 1 or not spans_workers(model.distribute_strategy):
            return function

        def several(iterator: Any) -> Any:
            if batches := list(itertools.islice(iterator, steps)):
                return function(batches)
            raise StopIteration

        return several

    return make

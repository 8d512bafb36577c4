"""Runs a step of several replicas on one, a share at a time.

The replicas meet where they hand gradients to an optimizer and where they reduce a value. So the step is run up to
its first such point for every share, and then again from its start with the sum in hand, until it gets to its end.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest
from capture._core.record import Array
from capture._core.replay import Share
from capture._hooks.attributes import Hooks, Original
from capture._keras import internals as keras_internals
from capture._keras.internals import KerasFlavor
from capture._keras.types import Optimizer
from capture._replay.target import Target
from capture._tf import step_state
from capture._tf.frames import unrecorded
from capture._tf.hooks import pretend_replicas


class _Reached(BaseException):
    """A share has come to a meeting point whose total is not yet known. `args` has what it brought."""


def run_in_turn(target: Target, shares: Sequence[Share], begin: Callable[[int], object]) -> Nest:
    """Calls `begin(replica)` each time that it starts on a share."""
    start, totals = target.read(), list[Nest]()
    known: Iterator[Nest] = iter(())
    applying = False

    def meet(brought: Nest) -> Nest:
        for total in known:
            return total
        raise _Reached(brought)

    def apply(
        flavor: KerasFlavor, original: Original, optimizer: Optimizer, *args: Nest, **kwargs: Nest
    ) -> Nest:
        nonlocal applying
        if applying:
            return original(optimizer, *args, **kwargs)
        gradients, _, call = keras_internals.split_gradients(flavor, args, kwargs)
        total, applying = meet(gradients), True
        try:
            args, kwargs = call(total)
            return original(optimizer, *args, **kwargs)
        finally:
            applying = False

    def reduce(
        original: Original, strategy: tf.distribute.Strategy, reduce_op: object, value: Nest, axis: int | None
    ) -> Nest:
        mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"
        count = tf.cast(1 if axis is None else tf.shape(value)[axis], value.dtype)
        total, count = meet([original(strategy, "SUM", value, axis), count])
        return total / count if mean else total

    def run(replica: int) -> Nest:
        nonlocal known
        target.write_all(start)
        known = iter(totals)
        begin(replica)
        return target.run([shares[replica]], eager=True)

    def bring(replica: int) -> list[Nest]:
        try:
            unrecorded(run, replica)
        except _Reached as reached:
            return list(reached.args)
        return []

    with Hooks() as hooks:
        pretend_replicas(hooks, len(shares))
        hooks.wrap(type(tf.distribute.get_strategy()), "reduce", reduce)
        for flavor in keras_internals.flavors():
            for attribute in (*flavor.optimizers, *flavor.scaling_optimizers):
                hooks.wrap(*attribute, functools.partial(apply, flavor))
        while first := bring(0):
            brought = [*first, *(one for replica in range(1, len(shares)) for one in bring(replica))]
            totals.append([_add(parts) for parts in zip(*brought, strict=True)])
        results, ends = zip(*((run(replica), target.read()) for replica in range(len(shares))), strict=True)
    for index, variable in enumerate(target.variables):
        target.write(index, [_combine(variable, start[index][0], [end[index][0] for end in ends])])
    result = results[0]
    if target.model is not None and isinstance(result, dict):  # its metrics now count all shares
        result |= {name: value for name, value in target.model.get_metrics_result().items() if name in result}
    return result


def _add(parts: Sequence[Nest]) -> Nest:
    dense = [tf.convert_to_tensor(part) for part in parts if part is not None]
    return functools.reduce(operator.add, dense) if dense else None


def _combine(variable: tf.Variable, start: Array, ends: list[Array]) -> Array:
    """What a strategy makes of the replicas' writes to a variable. An optimizer's are all the same."""
    how = step_state.aggregation(variable)
    with np.errstate(all="ignore"):
        if (
            how == "sum"
            and not variable.trainable
            and variable.synchronization == tf.VariableSynchronization.ON_READ
        ):
            return np.asarray(start + sum(end - start for end in ends))
        if how == "first" or all(np.array_equal(end, ends[0]) for end in ends):
            return ends[0]
        return np.asarray(np.mean(ends, axis=0), start.dtype)

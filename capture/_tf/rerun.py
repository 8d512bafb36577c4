"""Runs a kept step again on the user's Keras model or `tf.function`: TensorFlow's `Rerun`, for `_replay`.

It makes a function of its own, so the user's traces are never touched. A step of several replicas runs under the
target's strategy if that has as many, and else on one replica, a share at a time.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from capture._core.errors import ReplayError
from capture._core.nests import Nest
from capture._core.record import Array
from capture._hooks.attributes import Hooks, Original
from capture._keras import Layer, Model, Optimizer
from capture._keras import internals as keras_internals
from capture._keras.internals import KerasFlavor
from capture._keras.optimizers import split_gradients
from capture._keras.plan import path_of
from capture._keras.watch import Watchers
from capture._replay.backend import Location, Measured, Origins
from capture._runtime import active, backend
from capture._store.replay import Share
from capture._tf import internals, losses
from capture._tf.frames import unrecorded
from capture._tf.hooks import (
    hook_custom_gradients,
    hook_eager_ops,
    pretend_replicas,
    run_eagerly,
    use_xla_gradients,
)
from capture._tf.internals import ConcreteFunction, Function, Tensor
from capture._tf.keras_retracing import owns
from capture._tf.origins import Follower, in_step
from capture._tf.shares import Arguments, arguments, decode, keyed, select, size
from capture._tf.snapshots import Variable, strategy_of, usage_of, variables_of

#: Ops that read or change state which is no variable, and so is not kept.
_OTHER_STATE = {
    "an iterator": ("IteratorGetNext", "MultiDeviceIteratorGetNext"),
    "a queue": ("QueueDequeue",),
}


class Rerun:
    def __init__(self, target: Any, example: Share, *, compiled: bool, trains: bool) -> None:
        keras_internals.refuse_foreign(target, "A replay")
        internals.require("replay")
        self._model: Model | None = None
        self._compiled, self._trains, self._example = compiled, trains, example
        #: For `measure`, the sums over the replicas of the loss and of the square of the gradient's norm.
        self._totals: list[Variable] = []
        #: Whether the step's tape is in a function that has been traced before, where only an eager run sees it.
        self._measures_eagerly = True
        #: For each layer that `follow` has seen run, the layers down to it.
        self._layers: dict[int, tuple[Layer, ...]] = {}
        if isinstance(target, tf.types.experimental.PolymorphicFunction):
            self._python, self._settings = target.python_function, target
        elif keras_internals.flavor_of(target) is not None and hasattr(target, "train_step"):
            self._model, self._python, self._settings = target, self._keras_step, None
            unrecorded(_build_for_training, target, arguments(example)[0][0])
        else:
            raise TypeError(
                "`target` must be a compiled Keras model, or the tf.function that your loop calls inside "
                f"capture.step(), not a {type(target).__name__}."
            )
        self._function = self._new_function()
        traced = unrecorded(self._trace, example)  # which also builds the optimizer and the metrics
        _refuse_other_state(traced)
        self.variables = variables_of(traced, usage_of(traced.graph.get_operations()).used)
        self._strategy = strategy_of(one.variable for one in self.variables)
        self.replicas: int = self._strategy.num_replicas_in_sync

    def run(self, shares: Sequence[Share], *, eager: bool, recorded: bool) -> Nest:
        if not recorded:
            return unrecorded(self._run, shares, eager)
        self._function = self._new_function()  # the traces so far have no taps
        return self._run(shares, eager)

    def follow(self, shares: Sequence[Share]) -> Origins:
        follower = Follower(shares)
        with Hooks() as hooks:
            hook_eager_ops(hooks, follower.after_op)
            hook_custom_gradients(hooks, follower.custom_gradient)
            hooks.wrap(tf.GradientTape, "gradient", follower.gradient)
            _show_whole_tracebacks(hooks)
            try:
                results = keyed(unrecorded(self._run, shares, True, follower.begin))
                follower.found.in_results = [(key, one) for key, leaf in results for one in follower.of(leaf)]
            except tf.errors.OpError as error:
                follower.found.raised = follower.of_error(error)
        self._layers |= follower.layers
        return follower.found

    def measure(self, shares: Sequence[Share]) -> Measured:
        with Hooks() as hooks:
            hooks.wrap(tf.GradientTape, "gradient", functools.partial(losses.gradient, self._add_up))
            for flavor in keras_internals.flavors():
                for attribute in flavor.loss_scalers:
                    hooks.wrap(
                        *attribute, lambda scale, owner, loss: losses.note_scaled(loss, scale(owner, loss))
                    )
            if not self._totals:
                with self._strategy.scope():
                    how = {"synchronization": tf.VariableSynchronization.ON_READ, "trainable": False}
                    self._totals = [
                        Variable(tf.Variable([0.0, 0.0], aggregation=tf.VariableAggregation.SUM, **how))
                    ]
                self._function = self._new_function()
                unrecorded(self._trace, self._example)
            self._totals[0].write([np.zeros(2, np.float32)])
            unrecorded(self._run, shares, self._measures_eagerly)
        loss, square = np.sum(self._totals[0].read(), axis=0).tolist()
        return Measured(loss, math.sqrt(square))

    def _add_up(self, loss: Tensor, gradient_norm: Callable[[], Tensor]) -> None:
        self._measures_eagerly &= tf.executing_eagerly()
        self._totals[0].variable.assign_add(tf.stack([loss, gradient_norm() ** 2]))

    @contextlib.contextmanager
    def learning_rate(self, value: float) -> Iterator[set[int]]:
        """A variable keeps the value afterwards. A schedule is put back."""
        optimizers: dict[int, Optimizer] = {}
        keys: set[int] = set()

        def note(apply: Original, optimizer: Optimizer, *args: Nest, **kwargs: Nest) -> Nest:
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            optimizers[id(inner)] = inner
            return apply(optimizer, *args, **kwargs)

        state = [variable.read() for variable in self.variables]
        with Hooks() as hooks:
            for flavor in keras_internals.flavors():
                for attribute in (*flavor.optimizers, *flavor.scaling_optimizers):
                    hooks.wrap(*attribute, note)
            unrecorded(self._run, [self._example] * self.replicas, True)
        for variable, values in zip(self.variables, state, strict=True):
            variable.write(values)
        if not optimizers:
            raise ValueError(
                "learning_rate= needs a step that uses a Keras optimizer, and this one uses none."
            )
        with Hooks() as hooks:
            for optimizer in optimizers.values():
                held = keras_internals.learning_rate_of(optimizer)
                if isinstance(variable := backend.current().variable(held), tf.Variable):
                    variable.assign(value)
                    keys.update(Variable(variable).keys)
                else:
                    hooks.set(type(held), "__call__", lambda _, step: tf.constant(value, tf.float32))
                    hooks.set(self, "_measures_eagerly", True)  # a trace has the schedule in it
            yield keys

    def layer_of(self, location: Location, variable: int | None) -> str | None:
        layers = location.layers
        if location.phase == "update":
            layers = next((chain for chain in self._layers.values() if owns(chain[-1], variable)), ())
        return path_of(layers, self._model)

    size, select = staticmethod(size), staticmethod(select)

    def _new_function(self) -> Function:
        if self._settings is None:
            return tf.function(self._python, autograph=False)
        return internals.copy_function(self._settings, self._python)

    def _run(self, shares: Sequence[Share], eager: bool, begin: Callable[[int], object] = int) -> Nest:
        if len(shares) > self.replicas:
            return self._run_in_turn(shares, begin)
        return in_step(functools.partial(self._run_together, shares, eager=eager))

    def _run_together(self, shares: Sequence[Share], *, eager: bool) -> Nest:
        args, kwargs = arguments(shares[0]) if len(shares) == 1 else self._distributed(shares)
        if eager:
            with Hooks() as hooks:
                run_eagerly(hooks)
                if self._compiled:
                    use_xla_gradients(hooks)
                # `tf.map_fn` would otherwise run AutoGraph's copy of the user's code, with other lines.
                return tf.autograph.experimental.do_not_convert(self._python)(*args, **dict(kwargs))
        # With the shapes that the job's trace left unknown, since those decide how ops are fused.
        function = self._trace(shares[0]) if len(shares) == 1 else self._function
        return function(*args, **dict(kwargs))

    def _trace(self, share: Share) -> ConcreteFunction:
        if self._function.input_signature is not None:  # which the job's named specs wouldn't fit
            return self._function.get_concrete_function()
        args, kwargs = decode(share.structure)
        return self._function.get_concrete_function(*args, **dict(kwargs))

    def _distributed(self, shares: Sequence[Share]) -> Arguments:
        def join(*leaves: Nest) -> Nest:
            if not tf.is_tensor(leaves[0]):
                return leaves[0]
            return self._strategy.experimental_distribute_values_from_function(
                lambda context: leaves[context.replica_id_in_sync_group]
            )

        return tf.nest.map_structure(join, *map(arguments, shares))  # type: ignore[no-any-return]

    def _keras_step(self, data: Nest) -> Nest:
        model, watchers = self._model, active.get(Watchers)
        assert model is not None

        def step(data: Nest) -> Nest:
            own = functools.partial(_keras_step, model, "train_step" if self._trains else "test_step")
            return (
                watchers.keras_step(model, own, data, mode="train" if self._trains else "eval")
                if watchers
                else own(data)
            )

        if self._compiled and not tf.executing_eagerly():
            step = tf.function(step, jit_compile=True, autograph=False)
        strategy = model.distribute_strategy
        return strategy.experimental_local_results(strategy.run(step, (data,)))[0]

    def _run_in_turn(self, shares: Sequence[Share], begin: Callable[[int], object]) -> Nest:
        """Calls `begin(replica)` each time that it starts on a share.

        The replicas meet where they hand gradients to an optimizer and where they reduce a value. So the step is run up
        to its first such point for every share, and then again from its start with the sum in hand, until it ends.
        """
        variables = [*self.variables, *self._totals]
        start, totals = [variable.read() for variable in variables], list[Nest]()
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
            gradients, _, call = split_gradients(flavor, args, kwargs)
            total, applying = meet(gradients), True
            try:
                args, kwargs = call(total)
                return original(optimizer, *args, **kwargs)
            finally:
                applying = False

        def reduce(
            original: Original,
            strategy: tf.distribute.Strategy,
            reduce_op: object,
            value: Nest,
            axis: int | None,
        ) -> Nest:
            mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"
            count = tf.cast(1 if axis is None else tf.shape(value)[axis], value.dtype)
            total, count = meet([original(strategy, "SUM", value, axis), count])
            return total / count if mean else total

        def run(replica: int) -> Nest:
            nonlocal known
            for variable, values in zip(variables, start, strict=True):
                variable.write(values)
            known = iter(totals)
            begin(replica)
            return self._run([shares[replica]], True)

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
            results, ends = zip(
                *((run(n), [one.read() for one in variables]) for n in range(len(shares))), strict=True
            )
        for index, variable in enumerate(variables):
            variable.write([_combine(variable, start[index][0], [end[index][0] for end in ends])])
        result = results[0]
        if self._model is not None and isinstance(result, dict):  # its metrics now count all shares
            result |= {
                name: value for name, value in self._model.get_metrics_result().items() if name in result
            }
        return result


class _Reached(BaseException):
    """A share has come to a meeting point whose total is not yet known. `args` has what it brought."""


def _add(parts: Sequence[Nest]) -> Nest:
    dense = [tf.convert_to_tensor(part) for part in parts if part is not None]
    return functools.reduce(operator.add, dense) if dense else None


def _combine(variable: Variable, start: Array, ends: list[Array]) -> Array:
    """What a strategy makes of the replicas' writes to a variable. An optimizer's are all the same."""
    with np.errstate(all="ignore"):
        if variable.aggregation == "sum" and variable.per_replica and not variable.variable.trainable:
            return np.asarray(start + sum(end - start for end in ends))
        if variable.aggregation == "first" or all(np.array_equal(end, ends[0]) for end in ends):
            return ends[0]
        return np.asarray(np.mean(ends, axis=0), start.dtype)


def _build_for_training(model: Model, data: Nest) -> None:
    """What `fit` does before it traces the step."""
    keras_internals.require("layers", "steps", "replay")
    if keras_internals.is_legacy(model):
        model._assert_compile_was_called()
    else:
        model._assert_compile_called("replay")
        model._maybe_symbolic_build(data_batch=data)


def _keras_step(model: Model, name: str, data: Nest) -> Nest:
    """As `fit` calls it. tf-keras runs AutoGraph on it, with the layers frozen as they were at `compile`."""
    flavor, step = keras_internals.flavor_of(model), getattr(model, name)
    if flavor is None or not flavor.is_legacy:
        return step(data)
    with flavor.private("engine.training_utils").RespectCompiledTrainableState(model):
        return (step if tf.executing_eagerly() else internals.with_autograph(step))(data)


def _refuse_other_state(step: ConcreteFunction) -> None:
    """Before anything runs, since a run would use up the user's iterator."""
    ops = internals.op_types(step)
    found = [name for name, starts in _OTHER_STATE.items() if any(op.startswith(starts) for op in ops)]
    if any(op.startswith("LookupTable") for op in ops):
        mutable = tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable
        handles = {id(one.resource_handle) for one in gc.get_objects() if issubclass(type(one), mutable)}
        found += ["a lookup table that can change"] * any(id(one) in handles for one in step.captured_inputs)
    if found:
        raise ReplayError(
            f"The step can't be replayed, because it uses {found[0]}, whose state is no variable and was not kept. "
            "Pass the step what it takes from there as an argument."
        )


def _show_whole_tracebacks(hooks: Hooks) -> None:
    """Keras and TensorFlow otherwise take their own frames out."""
    for switches in (
        tf.debugging,
        *(one.api.config for one in keras_internals.flavors() if not one.is_legacy),
    ):
        if switches.is_traceback_filtering_enabled():
            switches.disable_traceback_filtering()
            hooks.on_restore(switches.enable_traceback_filtering)

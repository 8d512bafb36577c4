"""The model or function whose step is run again, and the variables that it uses."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from capture._core.nests import Nest
from capture._core.record import Array
from capture._core.replay import Share, VariableState
from capture._hooks.attributes import Hooks
from capture._keras import backends
from capture._keras import internals as keras_internals
from capture._keras.types import Model
from capture._keras.watch.watchers import Watchers
from capture._runtime import active
from capture._tf import internals, step_state
from capture._tf.hooks import run_eagerly, use_xla_gradients
from capture._tf.internals import ConcreteFunction, Function

#: The positional arguments of a step, and its keywords with their names.
Arguments = tuple[tuple[Nest, ...], tuple[tuple[str, Nest], ...]]


class Target:
    def __init__(self, given: Model | Function, example: Share, compiled: bool) -> None:
        """Traces the step once, which also builds the optimizer and the metrics."""
        backends.refuse_foreign(given, "A replay")
        self.model: Model | None = None
        #: XLA ran the job's step. A model's own `jit_compile` may depend on this machine's devices.
        self._compiled = compiled
        if isinstance(given, tf.types.experimental.PolymorphicFunction):
            self._python, self._settings = given.python_function, given
        elif keras_internals.flavor_of(given) is not None and hasattr(given, "train_step"):
            self.model, self._python, self._settings = given, self._keras_step, None
            keras_internals.build_for_training(given, arguments_of(example)[0][0])
        else:
            raise TypeError(
                "`target` must be a compiled Keras model, or the tf.function that your loop calls inside "
                f"capture.step(), not a {type(given).__name__}."
            )
        self.forget_traces()
        traced = self._trace(example)
        self.variables = step_state.variables_of(
            traced, step_state.usage_of(traced.graph.get_operations()).used
        )
        self.strategy = step_state.strategy_of(self.variables)

    def forget_traces(self) -> None:
        """Makes the step a new function. The user's own traces are never touched."""
        self._function = tf.function(self._python, autograph=False)
        if self._settings is not None:
            self._function = internals.copy_function(self._settings, self._python)

    def run(self, shares: Sequence[Share], *, eager: bool) -> Nest:
        """Runs one step. There must be one share for each of the target's replicas."""
        args, kwargs = arguments_of(shares[0]) if len(shares) == 1 else self._distributed(shares)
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

    def read(self) -> list[list[Array]]:
        return [[np.array(value) for value in step_state.read(variable)] for variable in self.variables]

    def write(self, index: int, values: Sequence[Array]) -> None:
        variable = self.variables[index]
        copies = step_state.components(variable)
        if len(values) not in (1, len(copies)):
            how = step_state.aggregation(variable)
            values = [
                values[0] if how == "first" else getattr(np, how)(values, axis=0).astype(values[0].dtype)
            ]
        for place, copy in enumerate(copies):
            shared = variable.synchronization != tf.VariableSynchronization.ON_READ
            value = values[place % len(values)]
            is_sum = not shared and len(values) == 1 and step_state.aggregation(variable) == "sum"
            internals.assign(copy.handle, tf.constant(value * 0 if place and is_sum else value, copy.dtype))

    def write_all(self, state: Sequence[Sequence[Array]]) -> None:
        for index, values in enumerate(state):
            self.write(index, values)

    def match(self, state: Sequence[VariableState]) -> None:
        """Puts `variables` in the order of the kept ones."""
        kept = [(one.name, one.values[0].shape, _dtype_name(one.values[0])) for one in state]
        own = [
            (v.name.partition(":")[0], tuple(step_state.read(v)[0].shape), v.dtype.name)
            for v in self.variables
        ]
        # Keras numbers its layers through a whole process, and a name's start depends on who built the layer.
        for part in (lambda name: name, lambda name: name.rpartition("/")[2]):
            order, extra, missing = _pair(kept, own, part)
            if not extra and not missing:
                self.variables = [self.variables[index] for index in order]
                return
        _, extra, missing = _pair(kept, own, lambda name: name)
        said = [
            f"{whose} has the variable {name!r} of shape {shape} and dtype {dtype}"
            for whose, found in (("the run", missing), ("`target`", extra))
            for name, shape, dtype in found[:1]
        ]
        raise ValueError(
            f"`target` doesn't match the run: {', and '.join(said)}, which the other's step lacks. Build and compile "
            "it as the job did, with the same optimizer, metrics and precision."
        )

    def _trace(self, share: Share) -> ConcreteFunction:
        if self._function.input_signature is not None:  # which the job's named specs wouldn't fit
            return self._function.get_concrete_function()
        args, kwargs = step_state.decode(share.structure)
        return self._function.get_concrete_function(*args, **dict(kwargs))

    def _distributed(self, shares: Sequence[Share]) -> Arguments:
        def join(*leaves: Nest) -> Nest:
            if not tf.is_tensor(leaves[0]):
                return leaves[0]
            return self.strategy.experimental_distribute_values_from_function(
                lambda context: leaves[context.replica_id_in_sync_group]
            )

        return tf.nest.map_structure(join, *map(arguments_of, shares))  # type: ignore[no-any-return]

    def _keras_step(self, data: Nest) -> Nest:
        model, watchers = self.model, active.get(Watchers)
        assert model is not None

        def step(data: Nest) -> Nest:
            own = functools.partial(keras_internals.train_step, model)
            return watchers.keras_step(model, own, data) if watchers else own(data)

        if self._compiled and not tf.executing_eagerly():
            step = tf.function(step, jit_compile=True, autograph=False)
        strategy = model.distribute_strategy
        return strategy.experimental_local_results(strategy.run(step, (data,)))[0]


def arguments_of(share: Share) -> Arguments:
    return step_state.filled(step_state.decode(share.structure), share.tensors)  # type: ignore[no-any-return]


Described = tuple[str, tuple[int, ...], str]


def _pair(
    kept: list[Described], own: list[Described], part: Callable[[str], str]
) -> tuple[list[int], list[Described], list[Described]]:
    """The index of each kept variable among the target's, and those of either side that have no partner.

    Variables that look alike are paired in the order of the numbers in their names, and then of their making.
    """

    def key(described: Described) -> Described:
        return re.sub(r"_\d+", "", part(described[0])), *described[1:]

    def by_number(side: list[Described]) -> list[int]:
        words = [re.findall(r"[^_/]+(?:_(\d+))?", part(name)) for name, *_ in side]
        return sorted(range(len(side)), key=lambda index: [int(number or 0) for number in words[index]])

    free = defaultdict(list)
    for index in by_number(own):
        free[key(own[index])].append(index)
    pairs = {index: free[key(kept[index])].pop(0) for index in by_number(kept) if free[key(kept[index])]}
    order = [pairs[index] for index in sorted(pairs)]
    missing = [described for index, described in enumerate(kept) if index not in pairs]
    return order, [own[index] for index in sorted(set(range(len(own))) - set(order))], missing


def _dtype_name(array: Array) -> str:
    return "string" if array.dtype == object else array.dtype.name

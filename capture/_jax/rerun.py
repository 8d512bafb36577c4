"""Runs a kept step again on the user's Keras model: JAX's `Rerun`, for `_replay`.

It traces the model's step itself, so the model's own functions are never touched. A job's step is one program on the
whole batch, however many devices ran it, so the shares of its processes are simply joined.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from capture._core.nests import Nest
from capture._core.record import HIDDEN
from capture._core.spec import TapSpec
from capture._hooks.attributes import Hooks, Original
from capture._jax import retracing, shares, values
from capture._jax.internals import Array, Jaxpr
from capture._jax.keras_steps import watched_step
from capture._jax.losses import Losses
from capture._jax.origins import LAYER_SCOPE, UPDATE_SCOPE, Follower
from capture._jax.payload import Keeping
from capture._jax.readback import Node, Reader, Tokens, fetch
from capture._jax.rewriting import Rewriting
from capture._jax.snapshots import flat, keyed, state_of, variables_of
from capture._jax.tapping import tap_hidden
from capture._keras import Layer, Optimizer, optimizers, structure
from capture._keras import internals as keras_internals
from capture._keras.plan import path_of
from capture._keras.watch import Watchers
from capture._replay.backend import LOSS, Location, Measured, Origins
from capture._runtime import active
from capture._runtime.writes import WriteGroup
from capture._store.replay import Share

#: The square of the norm of the gradients that an optimizer gets.
_GRADIENTS = TapSpec(f"{HIDDEN}gradients", watch=(0,), replay="gradients")


@dataclass
class _Traced:
    """A step whose only taps are those of its loss and its gradients."""

    jaxpr: Jaxpr
    outline: Nest  # of its results

    @functools.cached_property
    def compiled(self) -> tuple[Original, list[Node]]:
        keeping = Keeping.of(sampled=False, on_host=False)
        jaxpr, nodes = Rewriting(is_chosen=lambda _: True, keeping=keeping).of(self.jaxpr)
        return jax.jit(jaxpr_as_fun(jaxpr)), nodes


class Rerun:
    replicas = 1

    def __init__(self, target: Any, example: Share, *, compiled: bool, trains: bool) -> None:
        if (keras := keras_internals.flavor_of(target)) is None or not hasattr(target, "train_step"):
            raise TypeError(
                f"On the 'jax' back end `target` must be a compiled Keras model, not a {type(target).__name__}."
            )
        keras.require("layers", "steps", "replay")
        self._keras, self._model, self._mode = keras, target, "train" if trains else "eval"
        self._step, self._example = target.train_step if trains else target.test_step, example
        target._assert_compile_called("replay")
        with retracing.UNRECORDED(True):
            target._maybe_symbolic_build(data_batch=shares.batch_of([example]))
        self.variables = variables_of(target, self._mode, values.as_tensor)
        self._traces: dict[object, _Traced] = {}
        self._layers: dict[str, Layer] = {}  # by the names of their scopes
        self._optimizers: dict[int, Optimizer] = {}

    def run(self, batch: Sequence[Share], *, eager: bool, recorded: bool) -> Nest:
        data = shares.batch_of(batch)
        if not (recorded or eager):
            return self._run_compiled(data)[0]
        watchers = active.get(Watchers) if recorded else None

        def step(state: Nest, data: Nest) -> Nest:
            return watched_step(self._model, self._mode, self._step, state, data, watchers)

        with retracing.UNRECORDED(not recorded), jax.disable_jit(eager):
            logs, state = jax.jit(step)(self._state(), data)
        self._assign(flat(state))
        return logs

    def follow(self, batch: Sequence[Share]) -> Origins:
        data = shares.batch_of(batch)
        traced, follower = self._trace(data), Follower(self._layers)
        state = [follower.constant(values.as_tensor(one.variable), one.keys[0]) for one in self.variables]
        results = follower.run(traced.jaxpr, [*state, *(follower.batch(*pair) for pair in keyed(data))])
        logs, new_state = results[: -len(state)], results[-len(state) :]
        found, keys = follower.found, (key for key, _ in keyed(traced.outline[0]))
        found.in_results = [(key, one.origin) for key, one in zip(keys, logs, strict=True) if one.origin]
        for variable, old, new in zip(self.variables, state, new_state, strict=True):
            if new.origin and new is not old:
                found.in_variables[variable.keys[0]] = new.origin
        self._assign([one.array for one in new_state])
        return found

    def measure(self, batch: Sequence[Share]) -> Measured:
        totals = self._run_compiled(shares.batch_of(batch))[1]
        return Measured(totals[LOSS], math.sqrt(totals[_GRADIENTS]))

    @contextlib.contextmanager
    def learning_rate(self, value: float) -> Iterator[set[int]]:
        """A variable keeps the value afterwards. A schedule is put back."""
        self._trace(shares.batch_of([self._example]))
        if not self._optimizers:
            raise ValueError(
                "learning_rate= needs a step that uses a Keras optimizer, and this one uses none."
            )
        keys = set()
        with Hooks() as hooks:
            for held in map(keras_internals.learning_rate_of, self._optimizers.values()):
                if values.is_variable(held):
                    held.assign(value)
                    keys.add(id(held))
                else:
                    hooks.set(type(held), "__call__", lambda _, step: jnp.float32(value))
                    hooks.set(self, "_traces", {})  # a trace has the schedule in it
            yield keys

    def layer_of(self, location: Location, variable: int | None) -> str | None:
        layers = location.layers
        if location.phase == "update":
            owners = self._layers.values()
            layers = tuple(one for one in owners if variable in set(map(id, structure.own_variables(one))))
        return path_of(layers, self._model)

    size, select = staticmethod(shares.size), staticmethod(shares.select)

    def _state(self) -> Nest:
        return tuple(list(map(values.as_tensor, part)) for part in state_of(self._model, self._mode))

    def _assign(self, arrays: Sequence[Array]) -> None:
        for one, array in zip(self.variables, arrays, strict=True):
            one.variable.assign(array)

    def _run_compiled(self, data: Nest) -> tuple[Nest, dict[TapSpec, float]]:
        """Its logs, and the sum of what each of its taps got."""
        traced, totals = self._trace(data), {LOSS: 0.0, _GRADIENTS: 0.0}

        def add_up(group: WriteGroup, arrays: Sequence[Array], _: int) -> None:
            for entry in group.entries:
                totals[entry.spec] += float(arrays[entry.values[0]])

        with retracing.UNRECORDED(True):
            function, nodes = traced.compiled
            results, count = function(*jax.tree.leaves((self._state(), data))), len(traced.jaxpr.out_avals)
        Reader(deliver=add_up, lose=lambda *_: None, tokens=Tokens()).read(nodes, map(fetch, results[count:]))
        logs, state = jax.tree.unflatten(jax.tree.structure(traced.outline), results[:count])
        self._assign(flat(state))
        return logs, totals

    def _trace(self, data: Nest) -> _Traced:
        key = jax.tree.structure(data), *map(jax.typeof, jax.tree.leaves(data))
        if key not in self._traces:
            with Hooks() as hooks, retracing.UNRECORDED(True):
                self._hook(hooks)
                trace = jax.make_jaxpr(functools.partial(self._traced_step), return_shape=True)
                self._traces[key] = _Traced(*trace(self._state(), data))
        return self._traces[key]

    def _traced_step(self, state: Nest, data: Nest) -> Nest:
        return self._step(state, data)

    def _hook(self, hooks: Hooks) -> None:
        keras, applying = self._keras, False
        losses = Losses(
            lambda loss, trained: tap_hidden([LOSS], [loss.astype(jnp.float32)]) if trained else None
        )
        losses.hook(hooks)
        losses.hook_keras(hooks, keras)

        def call(original: Original, layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
            self._layers[name := f"{LAYER_SCOPE}{id(layer)}"] = layer
            with jax.named_scope(name):
                return original(layer, *args, **kwargs)

        def apply(
            original: Original, optimizer: Optimizer, state: Nest, grads: Nest, *args: Nest, **kw: Nest
        ) -> Nest:
            nonlocal applying
            self._optimizers[id(optimizers.inner(optimizer))] = optimizers.inner(optimizer)
            if not applying:
                square = sum(jnp.sum(jnp.square(one.astype(jnp.float32))) for one in jax.tree.leaves(grads))
                tap_hidden([_GRADIENTS], [jnp.asarray(square, jnp.float32)])
            outer, applying = applying, True
            try:
                with jax.named_scope(UPDATE_SCOPE):
                    return original(optimizer, state, grads, *args, **kw)
            finally:
                applying = outer

        for name in ("__call__", "stateless_call"):
            hooks.wrap(keras.api.layers.Layer, name, call, this_thread=True)
        for kind, _ in (*keras.optimizers, *keras.scaling_optimizers):
            hooks.wrap(kind, "stateless_apply", apply, this_thread=True)
        for attribute in keras.loss_scalers:
            hooks.wrap(*attribute, lambda scale, owner, loss: losses.note_scaled(loss, scale(owner, loss)))

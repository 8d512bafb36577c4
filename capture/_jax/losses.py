"""Finds a step's loss where JAX is told it: it is what `jax.grad` differentiates by a model's weights.

`jax.grad` sees only arrays. A `StatelessScope` inside it tells which variables those stand for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._jax import internals
from capture._jax.internals import Array
from capture._keras import Variable
from capture._keras.internals import KerasFlavor


@dataclass
class _Pass:
    state: list[tuple[Variable, Array]] = field(default_factory=list)
    #: A loss, and what an optimizer has made of it.
    scaled: tuple[Array, Array] | None = None
    #: One more argument that it differentiates by, which has no part in the loss.
    probe: Array | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.passes: list[_Pass] = []


class Losses:
    def __init__(self, found: Callable[[Array, list[Variable]], None]) -> None:
        """`found` gets each loss with no scale in it, before its backward pass, and the variables that it trains."""
        self._found, self._here = found, _Thread()

    def hook(self, hooks: Hooks) -> None:
        hooks.wrap(*internals.FORWARD_PASS, self._forward)

    def hook_keras(self, hooks: Hooks, keras: KerasFlavor) -> None:
        hooks.wrap(keras.api.StatelessScope, "__init__", self._scope)

    def note_scaled(self, loss: Array, scaled: Array) -> Array:
        for one in self._here.passes[-1:]:
            one.scaled = internals.primal(loss), internals.primal(scaled)
        return scaled

    def differentiated(self, value: Array) -> Array:
        """`value`, such that a gradient flows into it even if it depends on no weight, as an input doesn't.

        Inside a `jit` or a `scan` the probe is out of reach, since JAX may use that trace again in another pass.
        """
        probe = self._here.passes[-1].probe if self._here.passes else None
        is_constant = internals.is_of_current_trace(probe) and not internals.is_of_current_trace(value)
        return _tied(value, probe) if is_constant else value

    def _scope(
        self, initialize: Original, scope: object, state_mapping: Nest = None, *args: object, **kwargs: object
    ) -> None:
        if self._here.passes and state_mapping is not None:
            state_mapping = list(state_mapping)
            for one in self._here.passes:
                one.state += state_mapping
        initialize(scope, state_mapping, *args, **kwargs)

    def _forward(self, vjp: Original, function: Original, *primals: Nest, **options: Nest) -> Nest:
        def with_probe(probe: Array, *args: Nest) -> Nest:
            own.probe = probe
            return function(*args)

        self._here.passes.append(own := _Pass())
        try:
            loss, backward, *more = vjp(with_probe, np.float32(0), *primals, **options)
        finally:
            self._here.passes.pop()
        if isinstance(loss, jax.Array) and not loss.ndim:
            # The others were constants to this pass, as weights are to the gradient of an input.
            trained = {id(one): one for one, value in own.state if internals.is_of_ended_trace(value)}
            is_scaled = own.scaled is not None and internals.primal(loss) is own.scaled[1]
            self._found(own.scaled[0] if own.scaled and is_scaled else loss, list(trained.values()))
        # JAX's own is a tree of its residuals, and some callers return it from a compiled function.
        return loss, jax.tree_util.Partial(_without_probe, backward), *more


def _without_probe(backward: Original, gradient: Nest) -> Nest:
    return backward(gradient)[1:]


def _tie(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return primals[0], jnp.full_like(primals[0], tangents[1])


_tied = jax.custom_jvp(lambda value, probe: value)
_tied.defjvp(_tie)

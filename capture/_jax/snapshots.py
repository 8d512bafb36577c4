"""JAX's part in keeping steps. A Keras step is a pure function, so its state is its first argument.

Hidden taps carry its batch and its sums out. `_replay/keeper.py` decides what to hold and to keep.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from capture._core import record
from capture._core.nests import Nest
from capture._jax import shares
from capture._jax.internals import Array
from capture._jax.tapping import tap_hidden
from capture._keras import Model
from capture._keras import Variable as KerasVariable
from capture._keras.optimizers import inner
from capture._replay.backend import Sums, TracedStep, batch_specs
from capture._replay.keeper import StepKeeper
from capture._runtime.steps import StepSpan

_NOT_KEPT = "Steps of {!r} can't be kept for replay on the 'jax' back end, because {}."


def state_of(model: Model, mode: str) -> list[list[KerasVariable]]:
    """The variables whose values Keras gives to a step of this mode."""
    optimizer = [model.optimizer.variables] if mode == "train" else []
    metrics = [model.metrics_variables] if mode != "predict" else []
    return [model.trainable_variables, model.non_trainable_variables, *optimizer, *metrics]


def flat(state: Sequence[Sequence[Nest]]) -> list[Nest]:
    return [one for part in state for one in part]


class Variable:
    """A Keras variable as replay needs it."""

    per_replica = False

    def __init__(self, variable: KerasVariable, value: Callable[[], Array], *, is_total: bool) -> None:
        self.variable, self.name, self.keys = variable, str(variable.path), [id(variable)]
        self.size: int = math.prod(variable.shape)
        self.trainable: bool = variable.trainable
        self.aggregation: Literal["sum", "mean", "first"] = "sum" if is_total else "first"
        self._value = value

    def read(self) -> list[record.Array]:
        return [np.array(self._value())]

    def hold(self) -> list[Array]:
        """A copy, since the step reuses its argument's memory."""
        return [jnp.copy(self._value())]

    def write(self, values: Sequence[record.Array]) -> None:
        self.variable.assign(jnp.array(values[0]))


def variables_of(model: Model, mode: str, value: Callable[[KerasVariable], Array]) -> list[Variable]:
    *others, totals = state_of(model, mode)
    return [
        Variable(one, lambda one=one: value(one), is_total=part is totals)  # type: ignore[misc]
        for part in (*others, totals)
        for one in part
    ]


class Snapshots:
    """Tells the keeper of each call of a Keras step, and of what other code has assigned since the last."""

    def __init__(self, keeper: StepKeeper, warn: Callable[[str], None]) -> None:
        self.keeper, self._warn = keeper, warn
        #: By the `id` of each variable, its array as the latest call left it or is about to get it.
        self._arrays: dict[int, Array] = {}
        self._state: object = None  # that the latest call returned
        self._keys: list[int] = []
        self._step: TracedStep | None = None

    def before_call(self, model: Model, mode: str, state: Nest, span: StepSpan) -> None:
        arrays = flat(state)
        if state is not self._state:  # Keras has read the variables anew
            self._step = self._describe(model, mode, arrays)
            self._keys = [id(one) for one in flat(state_of(model, mode))]
            pairs = zip(self._keys, arrays, strict=True)
            self.keeper.note_writes([key for key, array in pairs if self._arrays.get(key) is not array])
        self._arrays = dict(zip(self._keys, arrays, strict=True))
        if self._step is not None and span.mode == mode:
            self.keeper.follow(model)
            self.keeper.before_call(self._step, span, None)

    def after_call(self, state: Nest) -> None:
        self._state, self._arrays = state, dict(zip(self._keys, flat(state), strict=True))

    def run_step(self, model: Model, mode: str, step: Callable[[], Nest], state: Nest, data: Nest) -> Nest:
        """Runs or traces one step, with the taps around it."""
        try:
            structure, arrays = shares.encode(data)
        except TypeError as cause:
            self._warn(_NOT_KEPT.format(model.name, cause))
            return step()
        tap_hidden(batch_specs(structure, len(arrays)), arrays or [jnp.zeros(())])
        logs, new_state = step()
        triples = zip(flat(state_of(model, mode)), flat(state), flat(new_state), strict=True)
        written = {id(one): new for one, old, new in triples if new is not old and _is_number(new)}
        results = [(key, leaf) for key, leaf in keyed(logs) if _is_number(leaf)]
        flags = [jnp.where(jnp.isfinite(leaf).all(), 0, np.nan) for _, leaf in results]
        totals = [_total(array) for array in (*written.values(), *flags)] or [jnp.zeros(())]
        sums = Sums(tuple(written), frozenset(), tuple(key for key, _ in results))
        tap_hidden([sums.spec()], [jnp.stack(totals)])
        return logs, new_state

    def close(self) -> None:
        self._arrays, self._state, self._step = {}, None, None

    def _describe(self, model: Model, mode: str, arrays: list[Array]) -> TracedStep | None:
        if not all(one.is_fully_addressable or one.is_fully_replicated for one in arrays):
            self._warn(_NOT_KEPT.format(model.name, "no process holds all of its weights"))
            return None
        variables = variables_of(model, mode, lambda one: self._arrays[id(one)])
        scaler = (
            model.optimizer if mode == "train" and inner(model.optimizer) is not model.optimizer else None
        )
        return TracedStep(
            identity=(mode, tuple(one.keys[0] for one in variables)),
            variables=variables,
            written=set(range(len(variables))),  # each step gives up their memory, so none can be read later
            loss_scales={
                n for n, one in enumerate(variables) if scaler and one.variable is scaler.dynamic_scale
            },
            unreproducible=[],
            compiled=bool(model.jit_compile) and not model.run_eagerly,
        )


def keyed(nest: Nest) -> list[tuple[str, Array]]:
    """Each leaf, with the keys of the dicts around it."""
    return [
        ("/".join(str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey)), leaf)
        for path, leaf in jax.tree.leaves_with_path(nest)
    ]


def _is_number(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)


def _total(array: Array) -> Array:
    total = jnp.sum(array.astype(jnp.float32) if array.dtype.itemsize < 4 else array)
    return (jnp.abs(total) if jnp.iscomplexobj(total) else total).astype(jnp.float32)

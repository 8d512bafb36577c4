"""Follows each NaN and Inf of a step from the op that made it to the loss and the variables.

The step's jaxpr is run one equation at a time. Each array that is not finite carries its `Origin`, which the next op
either passes on or replaces. An equation's scopes tell its layer and its pass, and its traceback the user's line.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from capture._core import record
from capture._jax import internals
from capture._jax.internals import Array, Equation, Jaxpr
from capture._jax.primitives import tap_p
from capture._jax.rewriting import CALLS
from capture._keras import Layer
from capture._replay.backend import LOSS, Location, Origin, Origins
from capture._runtime.source import Place, is_users

#: The names of the scopes that `rerun` traces a step in. That of a layer ends with its `id`.
LAYER_SCOPE, UPDATE_SCOPE = "capture.layer.", "capture.update"
#: The function in which that trace begins. The frames outside it are not the step's.
STEP_FRAME = "_traced_step"


class Value(NamedTuple):
    array: Array
    origin: Origin | None = None
    #: No example has had a part in it.
    of_state: bool = True


class Follower:
    def __init__(self, layers: dict[str, Layer]) -> None:
        self.found = Origins()
        self._layers, self._order = layers, itertools.count()
        #: The library's function that is running, such as `log_softmax`, and the user's line that called it.
        self._library: tuple[str, Place | None] | None = None
        self._for_gradient = False

    def batch(self, key: str, array: Array) -> Value:
        kind = _kind(array)
        origin = (
            Origin(-1, "Input", Location("input"), [np.array(array)], False, kind, key=key) if kind else None
        )
        return Value(array, origin, of_state=False)

    def constant(self, array: Array, variable: int | None = None) -> Value:
        """Its origin gets its op and its place from the first equation that reads it."""
        if not (kind := _kind(array)):
            return Value(array)
        return Value(array, Origin(-1, "", Location("forward"), [], True, kind, kind == "Inf", variable))

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        for_gradient = _only_for_gradient(internals.opened(jaxpr)[0])
        return internals.evaluate(jaxpr, args, functools.partial(self._apply, for_gradient), self.constant)

    def _apply(self, for_gradient: set[int], equation: Equation, inputs: list[Value]) -> Sequence[Value]:
        outer = self._library, self._for_gradient
        self._for_gradient |= id(equation) in for_gradient
        try:
            return self._results(equation, inputs)
        finally:
            self._library, self._for_gradient = outer

    def _results(self, equation: Equation, inputs: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if equation.primitive is tap_p:
            for entry in params["site"].entries:
                origins = self.found.in_losses if entry.spec == LOSS else self.found.in_gradients
                origins += filter(None, [inputs[entry.values[0]].origin])
            return []
        if name == "jit" and not self._library and not is_users((_file_of(params["jaxpr"]), 0)):
            # JAX has cached its trace, with the lines that led to its first call.
            self._library = params["name"].lstrip("_"), self._source(equation)
        if name in (*CALLS, "jit", "remat2"):
            return self.run(params["call_jaxpr" if name in CALLS else "jaxpr"], inputs)
        if name == "cond":
            return self.run(params["branches"][int(inputs[0].array)], inputs[1:])
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs)
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(equation, inputs)
        results = internals.bind(equation, [one.array for one in inputs])
        return [self._result(equation, inputs, array) for array in results]

    def _scan(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        params = equation.params
        first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
        order, carry, rows = -1 if params["reverse"] else 1, inputs[first:last], []
        for index in range(params["length"])[::order]:
            each = [one._replace(array=one.array[index]) for one in inputs[last:]]
            each = [one if one.origin and _kind(one.array) else one._replace(origin=None) for one in each]
            results = self.run(params["jaxpr"], [*inputs[:first], *carry, *each])
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        stacked = (
            Value(
                jnp.stack([one.array for one in column]),
                min((one.origin for one in column if one.origin), key=Origin.blame, default=None),
                all(one.of_state for one in column),
            )
            for column in zip(*rows[::order], strict=True)
        )
        return [*carry, *stacked]

    def _while(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        params = equation.params
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[last:]
        while self.run(params["cond_jaxpr"], [*inputs[:first], *carry])[0].array:
            carry = self.run(params["body_jaxpr"], [*inputs[first:last], *carry])
        return carry

    def _result(self, equation: Equation, inputs: list[Value], array: Array) -> Value:
        of_state = all(one.of_state for one in inputs)
        if not (kind := _kind(array)):
            if not of_state and _is_number(array) and array.ndim and array.size:
                self._note_largest(array)
            return Value(array, None, of_state)
        op, location = (
            self._library[0] if self._library else equation.primitive.name,
            self._location(equation),
        )
        origin = _passed_on(equation.primitive.name, inputs, kind)
        if origin is None or not origin.op:
            arrays = [np.array(one.array) for one in inputs if _is_number(one.array)]
            new = Origin(next(self._order), op, location, arrays, of_state, kind)
            origin = new if origin is None else replace(origin, order=new.order, op=op, location=location)
        elif location.phase == "backward" and origin.location.phase != "backward" and not origin.leak:
            origin = replace(origin, leak=location)
        return Value(array, origin, of_state)

    def _note_largest(self, array: Array) -> None:
        location = self._location(None)
        if location.phase == "forward" and location.layers and not hasattr(location.layers[-1], "train_step"):
            _, largest = self.found.largest.get(key := id(location.layers[-1]), (None, 0.0))
            self.found.largest[key] = location, max(largest, float(np.abs(np.asarray(array)).max()))

    def _location(self, equation: Equation | None) -> Location:
        scopes = internals.scopes()
        phase: Literal["forward", "backward", "update"] = "update" if UPDATE_SCOPE in scopes else "forward"
        if self._for_gradient or "transpose" in scopes:
            phase = "backward"
        layers = tuple(self._layers[name] for name in dict.fromkeys(scopes) if name in self._layers)
        return Location(phase, layers, None if equation is None else self._source(equation))

    def _source(self, equation: Equation) -> Place | None:
        if self._library:
            return self._library[1]
        frames = itertools.takewhile(
            lambda one: STEP_FRAME not in one.function_name, internals.frames_of(equation)
        )
        return next(filter(is_users, ((one.file_name, one.line_num) for one in frames)), None)


def _passed_on(op: str, inputs: list[Value], kind: str) -> Origin | None:
    """The origin of the inputs that explain a bad result, or `None` if the op itself is to blame."""
    if op == "select_n":
        which = np.asarray(inputs[0].array).astype(int)
        inputs = [
            one
            for case, one in enumerate(inputs[1:])
            if one.origin and _is_bad(one.array)[which == case].any()
        ]
    found = [(one.origin, _kind(one.array)) for one in inputs if one.origin]
    if kind == "NaN":
        # An Inf in a mask is harmless until an op makes a NaN of it.
        harmless = all(origin.given for origin, _ in found)
        found = [pair for pair in found if pair[1] == "NaN"] or ([] if harmless else found)
    return min((origin for origin, _ in found), key=Origin.blame, default=None)


def _only_for_gradient(jaxpr: Jaxpr) -> set[int]:
    """The `id`s of the equations that only a backward pass needs. JAX works out a derivative as it runs the op."""
    found, needed = set(), {one for one in jaxpr.outvars if isinstance(one, Var)}
    for equation in reversed(jaxpr.eqns):
        names = [one.name for one in equation.source_info.name_stack.stack]
        if "transpose" in names:
            continue
        if "jvp" in names and not equation.effects and needed.isdisjoint(equation.outvars):
            found.add(id(equation))
        else:
            needed.update(one for one in equation.invars if isinstance(one, Var))
    return found


def _file_of(jaxpr: Jaxpr) -> str:
    return str(jaxpr.jaxpr.debug_info.func_filename or "<frozen>")


def _is_number(array: Array) -> bool:
    return not isinstance(array, jax.Ref) and bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


def _is_bad(array: Array) -> record.Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(~np.isfinite(np.asarray(array)))


def _kind(array: Array) -> str:
    """ "NaN" or "Inf", or nothing if it is finite."""
    if not _is_number(array) or not _is_bad(array).any():
        return ""
    with np.errstate(invalid="ignore"):
        return "NaN" if np.isnan(np.asarray(array)).any() else "Inf"

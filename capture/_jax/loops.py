"""Keeps a loop's taps to one record for each iteration, while JAX differentiates the loop.

JAX splits a loop into a forward part and the rest, by one rule for `jax.grad` and by another for `jax.checkpoint`. It
then moves what doesn't change out of a `scan`, and runs a `while` loop a second time. Neither may happen to a tap.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from capture._hooks.attributes import Hooks, Original
from capture._jax import internals
from capture._jax.internals import Array, Equation, Jaxpr
from capture._jax.primitives import EFFECT, tap_p


def hook(hooks: Hooks) -> None:
    hooks.wrap(*internals.HOISTING, _hoist)
    for rules, primitive, around in (
        (internals.REMAT_SPLITS, jax.lax.scan_p, _split_remat_scan),
        (internals.REMAT_SPLITS, jax.lax.while_p, _split_remat_while),
        (internals.SPLITS, jax.lax.while_p, _split_while),
    ):
        hooks.on_restore(functools.partial(rules.__setitem__, primitive, rules[primitive]))
        rules[primitive] = functools.partial(around, rules[primitive])


def _hoist(hoist: Original, body: Jaxpr, constants: Sequence[Array], residuals: int) -> Any:
    if (tied := _tied(body, body.jaxpr.invars[len(constants) :])) is None:
        return body, constants, [False] * residuals, []
    return hoist(tied, constants, residuals)


def _split_remat_scan(rule: Original, *args: object) -> Any:
    def hoist(split: Original, body: Jaxpr, changes: Sequence[bool], *more: object, **options: object) -> Any:
        changing = [one for one, flag in zip(body.jaxpr.invars, changes, strict=True) if flag]
        if (tied := _tied(body, changing)) is None:
            return internals.with_nothing_hoisted(body, changes)
        return split(tied, changes, *more, **options)

    with Hooks() as hooks:
        hooks.wrap(*internals.REMAT_HOISTING, hoist, this_thread=True)
        return rule(*args)


def _tied(body: Jaxpr, changing: Sequence[object]) -> Jaxpr | None:
    """Each tap gets one more operand, which does change. None if a tap lies deeper, so that nothing may be moved."""
    if EFFECT not in body.effects:
        return body
    equations = body.jaxpr.eqns
    if not changing or any(EFFECT in one.effects and one.primitive is not tap_p for one in equations):
        return None
    tied = [
        one.replace(invars=[*one.invars, changing[0]]) if one.primitive is tap_p else one for one in equations
    ]
    return body.replace(jaxpr=body.jaxpr.replace(eqns=tied))


class _SecondRun(NamedTuple):
    """Stands for the trace to which JAX's rule adds the whole loop, after it has run the forward part.

    With taps in it, JAX would keep that loop though nothing uses it, and then fail to transpose it.
    """

    trace: Any

    def default_process_primitive(self, primitive: object, tracers: Any, params: dict[str, Any]) -> Any:
        is_split = len({one.is_known() for one in tracers}) > 1
        return self.trace.default_process_primitive(
            primitive, tracers, _untapped(params) if is_split else params
        )


def _split_while(rule: Original, trace: object, *tracers: Array, **params: Any) -> Any:
    return rule(_SecondRun(trace), *tracers, **params)


def _split_remat_while(rule: Original, *args: object) -> Any:
    forward, again, *more = rule(*args)
    return forward, again if forward is None else _untapped_equation(again), *more


def _untapped_equation(equation: Equation) -> Equation:
    if EFFECT not in equation.effects:
        return equation
    return equation.replace(params=_untapped(equation.params), effects=equation.effects - {EFFECT})


def _untapped(part: Any) -> Any:
    """An equation's parameters, or one of them. Unlike a rewriting, this keeps custom derivatives."""
    if type(part) is dict:
        return {key: _untapped(one) for key, one in part.items()}
    if type(part) is tuple:
        return tuple(map(_untapped, part))
    if not isinstance(part, core.ClosedJaxpr | core.Jaxpr) or EFFECT not in part.effects:
        return part
    if isinstance(part, core.ClosedJaxpr):
        return part.replace(jaxpr=_untapped(part.jaxpr))
    equations = [_untapped_equation(one) for one in part.eqns if one.primitive is not tap_p]
    return part.replace(eqns=equations, effects=part.effects - {EFFECT})

"""The two primitives that taps leave in a jaxpr. Neither compiles to anything.

`tap` takes values and gives nothing. It has an effect, so JAX keeps it, and runs it only in the forward pass of a
rematerialized function. `on_gradient` is the identity, and its transpose calls a function of ours.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from capture._core.spec import CallbackGroup
from capture._hooks.attributes import Original
from capture._jax import internals
from capture._jax.internals import Array, Equation
from capture._runtime.writes import Entry


class Mark(enum.Enum):
    STEP_END = enum.auto()  # of one of the several steps of a call
    TRAINS = enum.auto()  # a model's weights are differentiated here


@dataclass(frozen=True, eq=False)
class Site:
    """One place that taps. The `values` of its entries are positions among the primitive's operands."""

    entries: tuple[Entry, ...] = ()
    #: The position of its `when`, if that is an array.
    when: int | None = None
    callback_group: CallbackGroup | None = None
    mark: Mark | None = None
    #: The host reads its values as single numbers, such as a loss, so under `vmap` it gets their means.
    averaged: bool = False


class Listener(Protocol):
    def ran(self, site: Site, operands: Sequence[Array]) -> None:
        """Outside any compiled function."""

    def lowered(self, site: Site) -> None:
        """It is being compiled to nothing, since no rewriting has taken it out."""


#: That of the open session.
listeners: list[Listener] = []


@dataclass(frozen=True)
class TapEffect(core.Effect):  # type: ignore[misc]
    pass


EFFECT = TapEffect()
internals.allow_everywhere(TapEffect)
tap_p = core.Primitive("capture_tap")
tap_p.multiple_results = True
on_gradient_p = core.Primitive("capture_on_gradient")


def tap(site: Site, *operands: Array) -> None:
    tap_p.bind(*map(internals.primal, operands), site=site)


def on_gradient(value: Array, visit: Callable[..., Array], *more: Array) -> Array:
    """`value`, such that `visit(gradient, *more)` flows back. What `visit` needs of this trace must be in `more`."""
    return on_gradient_p.bind(value, *more, visit=visit)


def sites_in(equation: Equation) -> Iterator[Site]:
    if equation.primitive is tap_p:
        yield equation.params["site"]
    elif EFFECT in equation.effects:
        for jaxpr in core.jaxprs_in_params(equation.params):
            for inner in jaxpr.eqns:
                yield from sites_in(inner)


def _run(*operands: Array, site: Site) -> list[Array]:
    for listener in listeners:
        listener.ran(site, operands)
    return []


def _lower(_: object, *operands: object, site: Site) -> list[Array]:
    for listener in listeners:
        listener.lowered(site)
    return []


def _batch_tap(operands: Sequence[Array], axes: Sequence[int | None], *, site: Site) -> tuple[Any, Any]:
    """One record, whose first axis is the mapped one."""
    if site.when is not None and axes[site.when] is not None:
        raise TypeError(
            f"`when` of the tap {site.entries[0].spec.name!r} differs along the axis of a jax.vmap, and one record "
            "holds all of that axis. Tap the condition as a value of its own."
        )
    join = jnp.mean if site.averaged else lambda x, axis: jnp.moveaxis(x, axis, 0)
    pairs = zip(operands, axes, strict=True)
    return tap_p.bind(*(x if axis is None else join(x, axis) for x, axis in pairs), site=site), []


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, visit: Original) -> tuple[Any, Any]:
    (value, *more), tangent = primals, tangents[0]
    followed = tangent if isinstance(tangent, ad.Zero) else on_gradient(tangent, visit, *more)
    return on_gradient(value, visit, *more), followed


def _transpose(gradient: Array, _: object, *more: Array, visit: Original) -> list[Array]:
    return [gradient if isinstance(gradient, ad.Zero) else visit(gradient, *more), *[None] * len(more)]


def _batch_on_gradient(operands: Sequence[Array], axes: Sequence[int | None], *, visit: Original) -> Any:
    mapped = visit if axes[0] is None else jax.vmap(visit, tuple(axes), axes[0])
    return on_gradient(operands[0], mapped, *operands[1:]), axes[0]


tap_p.def_impl(_run)
tap_p.def_effectful_abstract_eval(lambda *_, site: ([], {EFFECT}))
mlir.register_lowering(tap_p, _lower)
ad.primitive_jvps[tap_p] = lambda primals, _, site: (tap_p.bind(*primals, site=site), [])
ad.primitive_transposes[tap_p] = lambda _, *operands, site: [None] * len(operands)
batching.primitive_batchers[tap_p] = _batch_tap

on_gradient_p.def_impl(lambda value, *_, visit: value)
on_gradient_p.def_abstract_eval(lambda value, *_, visit: value)
mlir.register_lowering(on_gradient_p, lambda _, value, *more, visit: [value])
ad.primitive_jvps[on_gradient_p] = _differentiate
ad.primitive_transposes[on_gradient_p] = _transpose
batching.primitive_batchers[on_gradient_p] = _batch_on_gradient

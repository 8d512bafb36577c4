"""Rewrites a jaxpr that has taps into one that has none, and returns the chosen taps' values as extra results.

A `scan` stacks its body's results, a branch gives zeros for those of the others, and a `while` loop fills a buffer. All
other equations are bound as they were, so with no tap chosen the program is the bare one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from capture._jax import internals, readback
from capture._jax.internals import Array, Equation, Jaxpr
from capture._jax.payload import Keeping, lay_out
from capture._jax.primitives import EFFECT, Mark, Site, sites_in, tap_p
from capture._jax.readback import Node
from capture._runtime.writes import Entry, EntryType

#: A `while` loop's buffer begins with room for this many iterations, or this many bytes, and grows up to the last.
_FIRST_ROWS, _FIRST_BYTES, _MOST_BYTES = 1024, 16 << 20, 1 << 30
#: Once a program is whole, these only call their `call_jaxpr`.
CALLS = ("closed_call", "call", "custom_jvp_call", "custom_vjp_call")
_UNKNOWN = "they are inside JAX's {}, which can't return more than its own results. Tap what that returns."
#: A `while` loop's condition, its number of iterations, its own carry, and the buffers.
_LoopState = tuple[Array, Array, list[Array], list[Array]]


@dataclass(kw_only=True)
class Rewriting:
    """What all parts of one function's rewriting share."""

    is_chosen: Callable[[Entry], bool]
    keeping: Keeping
    #: The session's `buffer`.
    buffer: int | None = None
    #: The most iterations that each `while` loop is known to have needed room for, by its body.
    iterations: dict[Jaxpr, int] = field(default_factory=dict)
    #: What it finds: the most replicas that any part has, and whether a loop may outgrow its buffer.
    replicas: int = 1
    may_outgrow: bool = False

    def of(self, jaxpr: Jaxpr, repeats: float = 1) -> tuple[Jaxpr, list[Node]]:
        """The closed jaxpr whose results go on with those of the nodes."""
        body = Body(self, repeats)
        return internals.trace(lambda *args: [*body.run(jaxpr, args), *body.close()], jaxpr), body.nodes


class Body:
    """Collects the nodes and results of one jaxpr, or of one tap that runs eagerly."""

    def __init__(self, rewriting: Rewriting, repeats: float = 1) -> None:
        self.nodes: list[Node] = []
        self._rewriting, self._repeats = rewriting, repeats
        self._results: list[Array] = []
        self._pending: list[tuple[Entry, Array | None]] = []

    def run(self, jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array]:
        return internals.evaluate(jaxpr, args, self._apply)

    def close(self) -> list[Array]:
        """Gives up the results, since a tracer that outlives its trace fails `jax_check_tracer_leaks`."""
        self._write()
        results, self._results = self._results, []
        return results

    def tap(self, site: Site, operands: Sequence[Array]) -> None:
        """Taps share a write, unless they have a condition or a callback."""
        if site.mark is Mark.STEP_END:
            self._add([readback.StepEnd()], [])
        chosen = list(filter(self._rewriting.is_chosen, site.entries))
        # A jaxpr has a constant scalar as a plain number.
        operands = [one if isinstance(one, jax.Array) else jnp.asarray(one) for one in operands]
        apart = chosen and (site.when is not None or site.callback_group is not None)
        if apart:
            self._write()
        self._pending += [(entry, operands[entry.values[0]] if entry.values else None) for entry in chosen]
        if apart:
            self._write(site, None if site.when is None else operands[site.when])
        elif any(entry.role is EntryType.LOSS_SCALE for entry in chosen):  # it holds from the next write on
            self._write()

    def _write(self, site: Site | None = None, when: Array | None = None) -> None:
        if self._pending:
            taps, self._pending = self._pending, []
            callback_group = site.callback_group if site else None
            layout, arrays = lay_out(taps, callback_group, self._rewriting.keeping, self._repeats)
            arrays = arrays if when is None else [when, *arrays]
            self._add([readback.Write(size=len(arrays), layout=layout, conditional=when is not None)], arrays)

    def _add(self, nodes: Sequence[Node], results: Sequence[Array]) -> None:
        self._write()
        self.nodes += nodes
        self._results += results

    def _apply(self, equation: Equation, inputs: list[Array]) -> Sequence[Array]:
        name = equation.primitive.name
        if EFFECT not in equation.effects:
            return internals.bind(equation, inputs)
        if equation.primitive is tap_p:
            self.tap(equation.params["site"], inputs)
            return []
        if name in CALLS:
            return self.run(equation.params["call_jaxpr"], inputs)
        rules = {
            "jit": self._jit,
            "remat2": self._remat,
            "scan": self._scan,
            "cond": self._cond,
            "while": self._while,
            "shard_map": self._shard_map,
        }
        return rules.get(name, self._unknown)(equation, inputs)

    def _jit(self, equation: Equation, inputs: list[Array]) -> list[Array]:
        jaxpr, nodes = self._rewriting.of(equation.params["jaxpr"], self._repeats)
        results = internals.bind(equation, inputs, **internals.with_jaxpr(equation.params, jaxpr))
        self._add(nodes, results[len(equation.outvars) :])
        return results[: len(equation.outvars)]

    def _remat(self, equation: Equation, inputs: list[Array]) -> list[Array]:
        jaxpr, nodes = self._rewriting.of(equation.params["jaxpr"], self._repeats)
        results = internals.bind(equation, inputs, jaxpr=jaxpr.jaxpr)
        self._add(nodes, results[len(equation.outvars) :])
        return results[: len(equation.outvars)]

    def _scan(self, equation: Equation, inputs: list[Array]) -> list[Array]:
        length, reverse = equation.params["length"], equation.params["reverse"]
        jaxpr, body = self._rewriting.of(equation.params["jaxpr"], self._repeats * length)
        results = internals.bind(equation, inputs, jaxpr=jaxpr)
        if body:
            extra = results[len(equation.outvars) :]
            self._add([readback.Scan(size=len(extra), body=body, length=length, reverse=reverse)], extra)
        return results[: len(equation.outvars)]

    def _cond(self, equation: Equation, inputs: list[Array]) -> list[Array]:
        count = len(equation.outvars)
        rewritten = [self._rewriting.of(branch, self._repeats) for branch in equation.params["branches"]]
        jaxprs, branches = zip(*rewritten, strict=True)

        def padded(own: Jaxpr, *args: Array) -> list[Array]:
            results = internals.evaluate(own, args, internals.bind)
            extra = (
                results[count:] if one is own else map(internals.zeros_like, one.out_avals[count:])
                for one in jaxprs
            )
            return [*results[:count], *(array for arrays in extra for array in arrays)]

        alike = tuple(internals.trace(functools.partial(padded, one), one) for one in jaxprs)
        results = internals.bind(equation, inputs, branches=alike)
        if any(branches):
            extra = [inputs[0], *results[count:]]
            self._add([readback.Branch(size=len(extra), branches=branches)], extra)
        return results[:count]

    def _while(self, equation: Equation, inputs: list[Array]) -> list[Array]:
        """A condition can return nothing more, so it is computed before the loop and as each iteration ends."""
        params, rewriting = equation.params, self._rewriting
        ends = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        of_condition, of_body, start = inputs[: ends[0]], inputs[ends[0] : ends[1]], inputs[ends[1] :]
        condition, condition_nodes = rewriting.of(params["cond_jaxpr"], math.inf)
        step, step_nodes = rewriting.of(params["body_jaxpr"], math.inf)
        if not (body := [*step_nodes, *condition_nodes]):
            return internals.bind(equation, inputs, cond_jaxpr=condition, body_jaxpr=step)
        avals = [*step.out_avals[len(start) :], *condition.out_avals[1:]]
        rows = self._rows(params["body_jaxpr"], sum(one.size * one.dtype.itemsize for one in avals))

        def iterate(state: _LoopState) -> _LoopState:
            going, count, old, buffers = state
            results = jaxpr_as_fun(step)(*of_body, *old)
            carry = [_if_going(going, *pair) for pair in zip(results, old, strict=False)]
            going, *of_test = jaxpr_as_fun(condition)(*of_condition, *carry)
            extra = [*results[len(carry) :], *of_test]
            filled = [one.at[count].set(row, mode="drop") for one, row in zip(buffers, extra, strict=True)]
            return going, count + 1, carry, filled

        going, *first = jaxpr_as_fun(condition)(*of_condition, *start)
        self._add(condition_nodes, first)
        empty = [jnp.broadcast_to(internals.zeros_like(one), (rows, *one.shape)) for one in avals]
        _, count, end, buffers = jax.lax.while_loop(
            lambda state: jnp.any(state[0]), iterate, (going, jnp.int32(0), start, empty)
        )
        outgrown = functools.partial(rewriting.iterations.__setitem__, params["body_jaxpr"])
        self._add(
            [readback.While(size=1 + len(buffers), body=body, rows=rows, outgrown=outgrown)],
            [count, *buffers],
        )
        return list(end)

    def _rows(self, loop: Jaxpr, row_bytes: int) -> int:
        rewriting, row_bytes = self._rewriting, max(row_bytes, 1)
        if rewriting.buffer is not None:
            return max(rewriting.buffer // row_bytes, 1)
        rewriting.may_outgrow = True
        needed = min(2 * rewriting.iterations.get(loop, 0), _MOST_BYTES // row_bytes)
        return max(needed, min(_FIRST_ROWS, _FIRST_BYTES // row_bytes), 1)

    def _shard_map(self, equation: Equation, inputs: list[Array]) -> list[Array]:
        params, body = equation.params, Body(self._rewriting, self._repeats)
        mesh = params["mesh"]
        axes = tuple(name for name in mesh.axis_names if name in params["newly_manual_axes"])

        def on_device(*args: Array) -> tuple[tuple[Array, ...], list[Array]]:
            return tuple(body.run(params["jaxpr"], args)), [
                one[None] for one in map(jnp.asarray, body.close())
            ]

        results, extra = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=tuple(params["in_specs"]),
            out_specs=(tuple(params["out_specs"]), jax.P(axes)),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )(*inputs)
        if body.nodes:
            replicas = max(math.prod(mesh.shape[name] for name in axes) // jax.process_count(), 1)
            self._rewriting.replicas = max(self._rewriting.replicas, replicas)
            self._add([readback.Shards(size=len(extra), body=body.nodes, replicas=replicas)], extra)
        return list(results)

    def _unknown(self, equation: Equation, inputs: list[Array]) -> list[Array]:
        entries = filter(
            self._rewriting.is_chosen, (one for site in sites_in(equation) for one in site.entries)
        )
        missed = [one.spec.name for one in entries if one.is_record]
        self._add([readback.Missed(missed=missed, cause=_UNKNOWN.format(equation.primitive.name))], [])
        return internals.bind(equation, inputs)


def _if_going(going: Array, new: Array, old: Array) -> Array:
    """Under `vmap` the condition is one for each element, and an element that is done keeps its carry."""
    if not going.ndim:
        return new
    return jnp.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)

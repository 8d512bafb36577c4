"""All that this back end takes from JAX's private modules, and the small functions that are made of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from capture._hooks import upstream

upstream.require(
    {
        "jax": "make_user_context",
        "jax._src.ad_util": "zeros_like_aval",
        "jax._src.api:value_and_grad": "vjp",
        "jax._src.config": "trace_context",
        "jax._src.core": "trace_ctx eval_trace unsafe_get_trace_stack",
        "jax._src.dispatch:apply_primitive": "xla_primitive_callable",
        "jax._src.dispatch:xla_primitive_callable": "_apply_primitive",
        "jax._src.distributed:State": "process_id num_processes",
        "jax._src.effects": "lowerable_effects control_flow_allowed_effects remat_allowed_effects "
        "custom_derivatives_allowed_effects partial_eval_kept_effects",
        "jax._src.interpreters.ad": "JVPTrace JVPTracer LinearizeTrace LinearizeTracer",
        "jax._src.interpreters.partial_eval": "custom_partial_eval_rules partial_eval_jaxpr_custom_rules "
        "move_binders_to_front",
        "jax._src.interpreters.partial_eval:DynamicJaxprTracer": "parent val",
        "jax._src.lax.control_flow.loops:scan": "trace_to_jaxpr",
        "jax._src.lax.control_flow.loops:_scan_linearize": "_scan_known_hoisting",
        "jax._src.lax.control_flow.loops:_scan_partial_eval_custom": "partial_eval_jaxpr_nounits",
        "jax._src.lax.control_flow.loops:_while_partial_eval": "default_process_primitive",
        "jax._src.pjit:_cpp_pjit": "cache_miss _infer_params _run_python_pjit",
        "jax._src.pjit:_infer_params": "parse_arguments tracing_registry get_ctx_mesh _infer_params_cached pjit_params",
        "jax._src.pjit:_pjit_call_impl": "_pjit_call_impl_python",
        "jax._src.pjit:_run_python_pjit": "_pjit_call_impl_python",
        "jax._src.source_info_util": "register_exclusion",
    }
)

from jax._src import (  # noqa: E402
    ad_util,
    api,
    array,
    config,
    core,
    dispatch,
    distributed,
    effects,
    linear_util,
    pjit,
    sharding_impls,
    source_info_util,
    tree_util,
)
from jax._src.interpreters import ad, partial_eval  # noqa: E402
from jax._src.lax.control_flow import loops  # noqa: E402
from jax._src.lib import jax_jit  # noqa: E402

#: An array, or a tracer that stands for one.
Array: TypeAlias = Any
#: Open or closed, as JAX has it in that place.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
_Value = TypeVar("_Value")

#: Python calls this for each call of a compiled function that has an effect. C++ runs all others by itself.
COMPILED_CALL = pjit, "_pjit_call_impl_python"
#: `jax.grad` runs its forward pass through this name, which `jax.vjp` itself doesn't look up.
FORWARD_PASS = api, "vjp"
#: It finds or makes the trace for a call of a compiled function.
TRACING = pjit, "_infer_params"
#: It makes that call, or adds it to the trace around it.
CALL = pjit, "_run_python_pjit"
#: It makes the compiled function by which an op runs eagerly, and caches that by the contexts too.
EAGER_OP = dispatch, "xla_primitive_callable"
#: They move what is the same in each iteration out of a `scan`, under `jax.grad` and under `jax.checkpoint`.
HOISTING, REMAT_HOISTING = (loops, "_scan_known_hoisting"), (partial_eval, "partial_eval_jaxpr_nounits")
#: For those two, each primitive's rule that splits it into its forward part and the rest.
SPLITS, REMAT_SPLITS = partial_eval.custom_partial_eval_rules, partial_eval.partial_eval_jaxpr_custom_rules
#: It traces the body of a loop or a branch, and caches that by the function.
BODY_TRACING = partial_eval, "trace_to_jaxpr"
#: The modules and functions under which JAX caches a trace that it may use again anywhere.
CACHING_FRAMES = {("jax._src.pjit", "cache_miss"), ("jax._src.ad_checkpoint", "fun_remat")}
zeros_like = ad_util.zeros_like_aval

# Or JAX's errors and profiles would give the line of a hook of ours as the one that made an op.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def allow_everywhere(effect: type) -> None:
    """Lets loops, branches, rematerialization and custom gradients hold this effect."""
    for allowed in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.remat_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        allowed.add_type(effect)


def signature_of(
    function: object, settings: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[list[object], list[Array]]:
    """All that `TRACING` chooses a trace by, in objects that mostly stay the very same, and the traced arguments."""
    static = settings.static_argnums, settings.static_argnames
    structure, arrays = jax_jit.parse_arguments(
        args, tuple(kwargs.values()), tuple(kwargs), *static, tree_util.tracing_registry
    )
    types = [(one.aval, one.sharding) if type(one) is array.ArrayImpl else core.typeof(one) for one in arrays]
    mesh = pjit.get_ctx_mesh(settings.use_resource_env)
    return [settings, structure, config.trace_context(), mesh, _cache_mark(function), types], arrays


def _cache_mark(function: object) -> object:
    """It lies among JAX's traces, so it is another once the user has cleared those."""
    entry = pjit._infer_params_cached(function, None, None, (), None)
    entry.pjit_params = entry.pjit_params or object()
    return entry.pjit_params


def processes() -> tuple[int, int]:
    """This one's number, and their count. `jax.process_index` would start JAX before the script has set it up."""
    return distributed.global_state.process_id, distributed.global_state.num_processes or 1


def traces() -> list[object]:
    """The transformations that this thread is in, outermost first."""
    return [
        one for one in core.unsafe_get_trace_stack(core.trace_ctx.trace) if one not in (None, core.eval_trace)
    ]


def is_tracing() -> bool:
    """Under `jax.grad` alone, arrays still have their values."""
    return not all(isinstance(one, ad.JVPTrace | ad.LinearizeTrace) for one in traces())


def is_differentiating() -> bool:
    return any(isinstance(one, ad.JVPTrace | ad.LinearizeTrace) for one in traces())


def is_of_current_trace(value: object) -> bool:
    return isinstance(value, core.Tracer) and value._trace is core.trace_ctx.trace


def is_of_ended_trace(value: object) -> bool:
    return isinstance(value, core.Tracer) and value._trace not in traces()


def primal(value: Array) -> Array:
    """The value with no derivative attached."""
    while isinstance(value, ad.JVPTracer | ad.LinearizeTracer):
        value = value.primal
    return value


def equation_of(value: Array) -> Equation | None:
    """What made a value of a function that is being traced. Its `invars` are tracers."""
    return value.parent if isinstance(value, partial_eval.DynamicJaxprTracer) else None


def is_constant_zero(value: Array | None) -> bool:
    """Whether it is zero whatever the traced function is given. An array that has its value can't tell."""
    if (equation := equation_of(value)) is not None and equation.primitive.name == "broadcast_in_dim":
        value = equation.invars[0]
    atom = value.val if isinstance(value, partial_eval.DynamicJaxprTracer) else None
    return value is None or (isinstance(atom, core.Literal) and not np.any(atom.val))


def frames_of(equation: Equation) -> Sequence[Any]:
    """Innermost first, each with a `file_name`, a `line_num` and a `function_name`."""
    traceback = equation.source_info.traceback
    return traceback.frames if traceback else ()


def trace(function: Callable[..., Sequence[Array]], like: Jaxpr) -> Jaxpr:
    """The closed jaxpr of a function that takes what `like` takes."""
    like = opened(like)[0]
    wrapped = linear_util.wrap_init(function, debug_info=like.debug_info.with_unknown_names())
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, [one.aval for one in like.invars])
    return core.ClosedJaxpr(jaxpr, consts)


def with_nothing_hoisted(body: Jaxpr, changes: Sequence[bool]) -> tuple[Jaxpr, Jaxpr, list[bool], list[Any]]:
    """As a result of `REMAT_HOISTING`: the part before the loop only hands on the constants."""
    stays = [not one for one in changes]
    constants = [one for one, flag in zip(body.jaxpr.invars, stays, strict=True) if flag]
    before = core.Jaxpr((), constants, constants, (), debug_info=body.jaxpr.debug_info.with_unknown_names())
    loop = partial_eval.move_binders_to_front(body, stays)
    return core.ClosedJaxpr(before, ()), loop, [True] * len(body.out_avals), [one.aval for one in constants]


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Array]]:
    """An open jaxpr, and its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def evaluate(
    jaxpr: Jaxpr,
    args: Sequence[_Value],
    apply: Callable[[Equation, list[_Value]], Sequence[_Value]],
    constant: Callable[[Array], _Value] = lambda value: value,
) -> list[_Value]:
    """Its results, with `apply` doing the work of each equation."""
    jaxpr, consts = opened(jaxpr)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, consts), *args], strict=True))
    last_uses = core.last_used(jaxpr)

    def read(atom: Any) -> _Value:
        return constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        with _context_of(equation):
            results = apply(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
        core.clean_up_dead_vars(equation, known, last_uses)
    return list(map(read, jaxpr.outvars))


def bind(equation: Equation, inputs: Sequence[Array], **changed: object) -> list[Array]:
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changed))
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def _context_of(equation: Equation) -> Iterator[None]:
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with (
        source_info_util.user_context(equation.source_info.traceback, name_stack=names),
        equation.ctx.manager,
    ):
        yield


def scopes() -> list[str]:
    """The names of the scopes and transformations around the equation that `evaluate` is applying."""
    return [one.name for one in source_info_util.current_name_stack().stack]


def with_jaxpr(params: dict[str, Any], jaxpr: Jaxpr) -> dict[str, Any]:
    """The parameters of a `jit`, for a jaxpr with more results. The compiler chooses where those live."""
    more = len(jaxpr.out_avals) - len(params["out_shardings"])
    return params | {
        "jaxpr": jaxpr,
        "out_shardings": params["out_shardings"] + (sharding_impls.UNSPECIFIED,) * more,
        "out_layouts": params["out_layouts"] + (None,) * more,
    }


def call_compiled(args: Sequence[Array], params: dict[str, Any]) -> list[Array]:
    return list(pjit._pjit_call_impl(*args, **params))

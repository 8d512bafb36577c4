"""What a watch computes from Keras's values, in JAX's ops: samples, each example's loss, and recurrent states."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._jax import internals
from capture._jax.internals import Array
from capture._jax.sharding import any_sharding
from capture._runtime.backend import PROJECTION_TURNS, SAMPLE_OFFSET, Op, WeightedLoss

_KINDS: dict[str, Any] = {"sub": "difference", "mul": "product"} | dict.fromkeys(
    ("reshape", "squeeze", "convert_element_type", "broadcast_in_dim", "capture_on_gradient"), "same"
)


def unscaled(gradient: Array, loss_scale: Array | None) -> Array:
    if loss_scale is None:
        return gradient
    return gradient.astype(jnp.promote_types(gradient.dtype, jnp.float32)) / loss_scale


@any_sharding
def sample(value: Array, width: int, rows: int, columns: int) -> Array:
    matrix = value.reshape(-1, width)
    matrix = matrix[_sampled_rows(len(matrix), rows)].astype(jnp.float32)
    return matrix if columns == width else matrix[:, jnp.arange(columns) * width // columns]


@any_sharding
def sample_weights(weights: Array, value: Array, width: int, rows: int) -> Array:
    count = value.size // width
    places = _sampled_rows(count, rows) // max(count // weights.size, 1) * max(weights.size // count, 1)
    return weights.reshape(-1, 1)[jnp.minimum(places, weights.size - 1)].astype(jnp.float32)


def _sampled_rows(count: int, rows: int) -> Array:
    places, stride = jnp.arange(min(count, rows)), max(count // rows, 1)
    return places * stride + places * SAMPLE_OFFSET % stride


@any_sharding
def projections(parts: Sequence[Array], examples: int) -> Array:
    size = min(len(parts[0]), examples)
    total = jnp.zeros((size, len(PROJECTION_TURNS)), jnp.float32)
    for number, part in enumerate(parts):
        first = jax.lax.stop_gradient(jnp.asarray(part)[:size]).astype(jnp.float32)
        rows = first.reshape(len(first), math.prod(first.shape[1:]))
        places = jnp.arange(1, rows.shape[1] + 1, dtype=jnp.float32)
        # No product of matrices, which a GPU or TPU rounds to fewer bits.
        sums = [jnp.sum(rows * jnp.sin(places * (turn + number)), 1) for turn in PROJECTION_TURNS]
        total += jnp.pad(jnp.stack(sums, 1), [(0, size - len(rows)), (0, 0)])
    return total


@any_sharding
def example_losses(losses: Sequence[WeightedLoss]) -> Array:
    each = [_each_example(loss) * (1 if loss.loss_weight is None else loss.loss_weight) for loss in losses]
    sizes = [own.size for own in each if own.ndim]
    if len(each) == 1 or not sizes:
        return sum(each[1:], each[0])
    # Some may have been flattened over tokens, or be one number.
    examples, total = min(sizes), jnp.zeros((), each[0].dtype)
    for own, loss in zip(each, losses, strict=True):
        part = own
        if own.ndim and own.size > examples:
            owners = np.minimum(np.arange(own.size) // (own.size // examples), examples - 1)
            part = jax.ops.segment_sum(own, owners, examples) / np.bincount(owners)
        total += part * own.size if loss.reduction == "sum" else part
    return total / examples if all(loss.reduction == "sum" for loss in losses) else total


def _each_example(loss: WeightedLoss) -> Array:
    """Losses whose mean is what an averaging reduction gives, or whose sum is what `"sum"` does."""
    weighted, weights, reduction, _ = loss
    weighted = jax.lax.stop_gradient(jnp.asarray(weighted))
    each = (jnp.sum if reduction == "sum" else jnp.mean)(weighted, tuple(range(1, weighted.ndim)))
    if reduction == "mean_with_sample_weight" and weights is not None and weighted.ndim:
        total = jnp.sum(weights)
        each *= jnp.where(total == 0, 0, weighted.size / total).astype(each.dtype)
    return each


def rnn_with_states(rnn: Original, args: Nest, kwargs: Nest) -> tuple[Nest, list[Array]]:
    """Keras's `scan` carries the states, and is made to stack them too. An unrolled loop shows them one by one."""
    call = inspect.signature(rnn).bind(*args, **kwargs)
    call.apply_defaults()
    given, stacked = call.arguments, list[Array]()
    time_axis = 0 if given["time_major"] else 1

    def scan(original: Original, f: Callable[[Nest, Nest], tuple[Nest, Nest]], **options: Any) -> Nest:
        def step(carry: Nest, x: Nest) -> tuple[Nest, tuple[Nest, Nest]]:
            carry, y = f(carry, x)
            return carry, (y, carry)

        hooks.restore()  # the cell may have loops of its own
        carry, (outputs, states) = original(step, **options)
        stacked.extend(jax.tree.leaves(states))
        return carry, outputs

    if not given["unroll"]:
        with Hooks() as hooks:
            hooks.wrap(jax.lax, "scan", scan, this_thread=True)
            return rnn(*call.args, **call.kwargs), [jnp.swapaxes(one, 0, 1) for one in stacked]

    cell, order, steps = given["step_function"], -1 if given["go_backwards"] else 1, list[list[Array]]()

    def unrolled_step(x: Nest, old: Nest) -> tuple[Nest, Nest]:
        output, new = cell(x, old)
        states = jax.tree.leaves(new)
        if (mask := given["mask"]) is not None:
            now = jnp.take(mask, range(mask.shape[time_axis])[::order][len(steps)], time_axis).reshape(-1, 1)
            states = [jnp.where(now, *pair) for pair in zip(states, jax.tree.leaves(old), strict=False)]
        steps.append(states)
        return output, new

    given["step_function"] = unrolled_step
    result = rnn(*call.args, **call.kwargs)
    return result, [jnp.stack(states, 1) for states in zip(*steps[::order], strict=True)]


def maker_of(value: Array) -> Op | None:
    if (equation := internals.equation_of(value)) is None:
        return None
    kind = _KINDS.get(equation.primitive.name, "other")
    inputs = (
        [_as_written(one) for one in equation.invars]
        if kind in ("difference", "product")
        else equation.invars
    )
    return Op(kind, inputs, lambda: [(one.file_name, one.line_num) for one in internals.frames_of(equation)])


def _as_written(operand: Array) -> Array:
    """JAX gives an op's operands one rank first, by adding leading axes to the one that has fewer."""
    equation = internals.equation_of(operand)
    if equation is None or equation.primitive.name != "broadcast_in_dim":
        return operand
    (source, *_), shape = equation.invars, operand.shape
    return source if shape == (1,) * (len(shape) - source.ndim) + source.shape else operand

"""Statistics and histograms on the device, in the form that `_runtime/blocks.py` finishes.

They have no loop and no branch, at which a GPU's host would wait. A sharded value is reduced shard by shard.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from capture._core.statistics import LOWEST
from capture._jax.internals import Array
from capture._jax.sharding import any_sharding
from capture._runtime.blocks import COUNT_BASE
from capture._runtime.writes import WIDE_SIDE

#: The counts are of 32 bits, which is all that JAX has by default.
MOST_ELEMENTS = 2**32 - 1
_LONGEST = 4096  # elements in one sum


def can_reduce(value: Array) -> bool:
    """Whether float32, or the value's own float type, holds its elements exactly."""
    return bool(value.size) and (jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize < 4)


@jax.jit  # type: ignore[untyped-decorator]
@any_sharding
def summary(value: Array) -> Array:
    """In two passes, which stay accurate for huge and tiny numbers, and for a mean that dwarfs their spread."""
    x = _as_real(value)
    finite = jnp.isfinite(x)
    low, high, share, count, nans, nonzero = _reduce(
        (jnp.minimum, np.inf, jnp.where(finite, x, np.inf)),
        (jnp.maximum, -np.inf, jnp.where(finite, x, -np.inf)),
        (jnp.add, 0, jnp.where(finite, x * (1 / x.size), 0)),  # so that it can't overflow
        *((jnp.add, 0, flags.astype(jnp.uint32)) for flags in (finite, jnp.isnan(x), x != 0)),
    )
    scale = _scale(jnp.maximum(-low, high))
    # Where rounding spoils the sum, the spread is so small that the extremes are near the mean.
    guess = jnp.clip(share * (float(x.size) / jnp.maximum(count, 1).astype(x.dtype)), low, high)
    centre = jnp.where(jnp.isfinite(guess), guess * scale, 0)
    deviations = jnp.where(finite, x * scale - centre, 0)
    offset, squares = _reduce((jnp.add, 0, deviations), (jnp.add, 0, deviations * deviations))
    infs = np.uint32(x.size) - count - nans
    moments = [low, high, centre, offset, squares / 2]
    digits = [nonzero // COUNT_BASE, *divmod(nans, COUNT_BASE), *divmod(infs, COUNT_BASE)]
    half_nonzero = (nonzero % COUNT_BASE).astype(x.dtype) / 2
    return jnp.stack([*moments, half_nonzero, scale, *(digit.astype(x.dtype) for digit in digits)])


@jax.jit  # type: ignore[untyped-decorator]
@any_sharding
def histogram(value: Array) -> Array:
    x = _as_real(value)
    size = jnp.clip(jnp.abs(x), 2.0**LOWEST, 2.0 ** (LOWEST + WIDE_SIDE - 1))
    octave = jnp.frexp(size)[1] - LOWEST
    bins = jnp.where(
        jnp.isfinite(x), WIDE_SIDE + jnp.sign(x).astype(octave.dtype) * octave, 2 * WIDE_SIDE + 1
    )
    return jnp.zeros(2 * WIDE_SIDE + 1, jnp.uint32).at[bins].add(1, mode="drop")


def _as_real(value: Array) -> Array:
    return value if value.dtype == jnp.float64 else value.astype(jnp.float32)


def _reduce(*each: tuple[Callable[[Array, Array], Array], float, Array]) -> Sequence[Array]:
    """Reduces each array by its function and from its start.

    They share their ops, since a GPU starts kernels for each. That takes stages, because XLA may add the elements of
    such an op one after another, and rounding errors grow with the length of a sum.
    """
    functions, starts, arrays = zip(*each, strict=True)

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [function(a, b) for function, a, b in zip(functions, left, right, strict=True)]

    initial = [np.array(start, array.dtype) for start, array in zip(starts, arrays, strict=True)]
    while shape := arrays[0].shape:
        if shape[-1] > _LONGEST:
            padding = [(0, 0)] * (len(shape) - 1) + [(0, -shape[-1] % _LONGEST)]
            padded = (
                jnp.pad(one, padding, constant_values=n) for one, n in zip(arrays, initial, strict=True)
            )
            arrays = tuple(one.reshape(*shape[:-1], -1, _LONGEST) for one in padded)
            continue
        axes = tuple(axis for axis in range(len(shape)) if math.prod(shape[axis:]) <= _LONGEST)
        arrays = tuple(jax.lax.reduce(list(arrays), initial, combine, axes))
    return arrays


def _scale(largest: Array) -> Array:
    """A power of two, so that scaling is exact, which keeps the squares of values up to `largest` in range."""
    highest, scale = int(jnp.finfo(largest.dtype).maxexp), jnp.ones_like(largest)
    for step in (2.0 ** (highest // 2), 2.0 ** (highest // 4)):
        size = largest * scale
        scale = scale * jnp.where(size >= step, 1 / step, jnp.where(size < 1 / step, step, 1))
    return scale

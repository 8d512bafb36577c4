"""Lets our ops work on arrays with explicit sharding, for which JAX refuses any op that would have to move data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax

from capture._jax import internals
from capture._jax.internals import Array

_Arguments = ParamSpec("_Arguments")


def any_sharding(function: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    """For a function with a small result, which every device then holds. The compiler shards the ops inside it."""

    @functools.wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Array:
        leaves, outline = jax.tree.flatten((args, kwargs))
        arrays = {place: one for place, one in enumerate(leaves) if isinstance(one, jax.Array)}
        mesh = next((mesh for mesh in map(_mesh_of, arrays.values()) if mesh.explicit_axes), None)
        if mesh is None:
            return function(*args, **kwargs)

        def inside(arrays: dict[int, Array]) -> Array:
            args, kwargs = outline.unflatten(arrays.get(place, one) for place, one in enumerate(leaves))
            return function(*args, **kwargs)

        enter = jax.set_mesh if isinstance(mesh, jax.sharding.Mesh) else jax.sharding.use_abstract_mesh
        with enter(mesh):
            return jax.sharding.auto_axes(inside, axes=mesh.explicit_axes, out_sharding=jax.P())(arrays)

    return run


@any_sharding
def first_rows(value: Array, count: int) -> Array:
    return value[:count]


def _mesh_of(array: Array) -> Any:
    """An op that runs at once needs the mesh's devices too."""
    mesh = jax.typeof(array).sharding.mesh
    runs_now = mesh.explicit_axes and not isinstance(array, jax.core.Tracer) and not internals.traces()
    return array.sharding.mesh if runs_now else mesh

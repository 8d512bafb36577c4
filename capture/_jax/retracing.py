"""Has JAX trace the user's functions again when what they would tap has changed.

JAX keys its traces and programs by the values of some contexts, to which ours are added. JAX's own functions are
spared, or each session would compile every eager op again and keep the result.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from capture._hooks.attributes import Hooks, Original
from capture._jax import internals

#: For all threads, what stands for the open session and its watches so far.
SESSION: Any = jax.make_user_context(None)
#: What stands for this thread's patches.
_PATCHES: Any = jax.make_user_context(None)
UNRECORDED: Any = jax.make_user_context(False)
#: None of their compiled functions calls one of the user's, but for those of `_HIGHER_ORDER`.
_LIBRARY = tuple(
    f"jax{private}.{name}" for private in ("", "._src") for name in ("numpy", "lax", "nn", "random")
)
_HIGHER_ORDER = (
    "jax._src.lax.control_flow",
    "jax._src.numpy.ufunc_api",
    "jax._src.numpy.lax_numpy._piecewise",
)


def for_session(hooks: Hooks) -> None:
    hooks.share(__name__, _spare_library)
    hooks.on_restore(lambda: SESSION.set_global(None))
    SESSION.set_global(object())


def for_patch(hooks: Hooks, owns_taps: Callable[[], bool]) -> None:
    """A function may be called both by the patch's target and by others, so it gets a trace for each."""
    # JAX keeps a trace and its program as long as the function lives, so it gets one that ends with the patch.
    stand_ins: dict[Original, Original] = {}
    hooks.on_restore(stand_ins.clear)

    def trace(infer: Original, function: Original, *args: object) -> Any:
        if _is_librarys(function):
            return infer(function, *args)
        with _PATCHES((_PATCHES.value, owns_taps())):
            return infer(stand_ins.setdefault(function, functools.partial(function)), *args)

    def call(run: Original, params: object, flat: object, function: Original, *args: object) -> Any:
        """With no executable among its results, C++ leaves the next call to Python too."""
        results = run(params, flat, function, *args)
        return results if _is_librarys(function) else (*results[:5], None, *results[6:])

    hooks.share(__name__, _spare_library)
    enter(hooks, _PATCHES(object()))
    hooks.wrap(*internals.TRACING, trace, this_thread=True)
    hooks.wrap(*internals.CALL, call, this_thread=True)


def enter(hooks: Hooks, context: contextlib.AbstractContextManager[object]) -> None:
    """Until `hooks` is restored."""
    stack = contextlib.ExitStack()
    hooks.on_restore(stack.close)
    stack.enter_context(context)


def _spare_library(hooks: Hooks) -> None:
    def spared(original: Original, /, *args: object, **kwargs: object) -> Any:
        with SESSION(None), _PATCHES(None), UNRECORDED(False):
            return original(*args, **kwargs)

    def around(function: Original, original: Original, *args: object) -> Any:
        return spared(original, *args) if _is_librarys(function) else original(*args)

    hooks.wrap(*internals.EAGER_OP, spared)
    hooks.wrap(*internals.TRACING, lambda original, *args: around(args[0], original, *args))
    hooks.wrap(*internals.CALL, lambda original, *args: around(args[2], original, *args))


def _is_librarys(function: Original) -> bool:
    """JAX also compiles a function of its own for each eager op."""
    if not inspect.isfunction(function):
        return False
    name = f"{function.__module__}.{function.__name__}"
    return "_apply_primitive" in vars(function) or (
        name.startswith(_LIBRARY) and not name.startswith(_HIGHER_ORDER)
    )

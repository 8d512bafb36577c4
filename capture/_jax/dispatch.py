"""Shortens the way from a call of a compiled function with taps to `calls`.

Such a call goes through Python, where JAX works out the type of each argument twice. For a model's few hundred arrays
that takes milliseconds. A step nearly always gets what it got the last time, which a comparison of lists can tell.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, NamedTuple

import jax

from capture._hooks.attributes import Hooks, Original
from capture._jax import internals
from capture._jax.primitives import EFFECT


class _Call(NamedTuple):
    signature: list[object]
    #: JAX's: the trace, and the settings of the `jit`.
    traced: Any


class Dispatch(threading.local):
    def __init__(self) -> None:
        self._latest: weakref.WeakKeyDictionary[Original, _Call] = weakref.WeakKeyDictionary()
        #: The trace of the call that is under way, if its arguments need no check.
        self._known: object = None

    def hook(self, hooks: Hooks) -> None:
        hooks.wrap(*internals.TRACING, self._trace)
        hooks.wrap(*internals.CALL, self._call)

    def _trace(self, infer: Original, function: Original, settings: object, args: Any, kwargs: Any) -> Any:
        if (latest := self._latest.get(function)) is None or internals.traces():
            traced, arrays = infer(function, settings, args, kwargs)
            jaxpr = traced.params["jaxpr"]
            if EFFECT in jaxpr.effects and not jaxpr.jaxpr.is_high and not internals.traces():
                self._latest[function] = _Call([], traced)
            return traced, arrays
        signature, arrays = internals.signature_of(function, settings, args, kwargs)
        if signature == latest.signature:
            traced = self._known = latest.traced
        else:
            traced, _ = infer(function, settings, args, kwargs)
        self._latest[function] = _Call(signature, traced)
        return traced, [*traced.consts, *arrays]

    def _call(self, run: Original, traced: Any, arrays: list[Any], *more: object) -> Any:
        is_known, self._known = traced is self._known, None
        if not is_known or EFFECT not in traced.params["jaxpr"].effects or _is_debugging():
            return run(traced, arrays, *more)
        results, *how = getattr(*internals.COMPILED_CALL)(*arrays, **traced.params)
        nest = jax.tree.unflatten(traced.out_tree, results)
        return nest, results, traced.out_tree, arrays, traced.params["jaxpr"], *how


def _is_debugging() -> bool:
    """These checks of JAX's are finished in the code that `_call` skips."""
    return any(getattr(jax.config, f"jax_debug_{what}") for what in ("nans", "infs", "key_reuse"))

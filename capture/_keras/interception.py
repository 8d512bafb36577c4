"""Runs code around the calls of chosen layers and modules, with or without a session.

A change to a layer's input must come before a watch sees that input, and a change to its output before a watch sees
that. So whoever began first, the code is nested by its `Depth`.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original, unconverted
from capture._keras import internals, modules
from capture._keras.overrides import held
from capture._keras.types import Layer


class Depth(enum.IntEnum):
    OUTER = 0
    WATCH = 1
    INNER = 2


#: Gets what calls the layer, the layer, and the call's arguments and keywords.
Around = Callable[[Original, Layer, tuple[Nest, ...], dict[str, Nest]], Nest]

#: By the layer's `id` and the name of its method.
_arounds: dict[tuple[int, str], list[tuple[Depth, Around]]] = defaultdict(list)
#: The threads and layers whose calls are under way. A class and its base may both be patched.
_running: set[tuple[int, int]] = set()
#: For the threads and layers whose `call` now stands for their `__call__`, what else goes around it.
_direct: dict[tuple[int, int], list[tuple[Depth, Around]]] = {}


def intercept(hooks: Hooks, layer: Layer, around: Around, depth: Depth) -> None:
    """Until `hooks` is restored."""
    if not callable(layer):
        return
    # A session watches a Keras layer in `Layer.__call__`, which lies between its class's `__call__` and its `call`.
    method = "call" if depth is Depth.INNER and not modules.is_module(layer) else "__call__"
    key, entry = (id(layer), method), (depth, around)

    def remove() -> None:
        _arounds[key].remove(entry)
        if not _arounds[key]:
            del _arounds[key]

    _arounds[key].append(entry)
    hooks.on_restore(remove)
    if method == "call":
        holding = held(layer, "call", functools.partial(_call_dispatcher, layer))
        holding.__enter__()
        hooks.on_restore(holding.__exit__)
    else:
        hooks.share(id(type(layer)), functools.partial(_hook_class, type(layer)))


@contextlib.contextmanager
def called_directly(layer: Layer, watch: Around | None = None) -> Iterator[None]:
    """While a wrapper goes straight to the layer's `call`, as Keras 3's `TimeDistributed` does."""
    key = threading.get_ident(), id(layer)
    outer = _direct.get(key)
    _direct[key] = [*(outer or ()), *([(Depth.WATCH, watch)] if watch else ())]
    try:
        with held(layer, "call", functools.partial(_call_dispatcher, layer)):
            yield
    finally:
        if outer is None:
            del _direct[key]
        else:
            _direct[key] = outer


def reach_wrapped_layer(hooks: Hooks, wrapper: Layer) -> None:
    """Has the layer inside a `TimeDistributed` intercepted as any other."""

    def around(call: Original, wrapper: Layer, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        with called_directly(wrapper.layer):
            return call(*args, **kwargs)

    flavor = internals.flavor_of(wrapper)
    if flavor is not None and not flavor.is_legacy and internals.is_a(wrapper, "TimeDistributed"):
        intercept(hooks, wrapper, around, Depth.OUTER)


def with_first(
    args: tuple[Nest, ...], kwargs: dict[str, Nest], change: Callable[[Nest], Nest]
) -> tuple[Nest, Nest]:
    """The arguments and keywords, with the first of them changed."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {name: change(kwargs[name]) for name in list(kwargs)[:1]}


def on_first(
    call: Original, args: tuple[Nest, ...], kwargs: dict[str, Nest]
) -> tuple[Callable[[Nest], Nest], Nest]:
    """A call as a function of only its first argument, and that argument."""

    def run(first: Nest) -> Nest:
        new_args, new_kwargs = with_first(args, kwargs, lambda _: first)
        return call(*new_args, **new_kwargs)

    return run, args[0] if args else next(iter(kwargs.values()), None)


def _call_dispatcher(layer: Layer, call: Original) -> Original:
    return unconverted(
        functools.wraps(call)(lambda *args, **kwargs: _dispatch(call, layer, "call", args, kwargs))
    )


def _hook_class(kind: type, hooks: Hooks) -> None:
    own = vars(kind).get("__call__")

    @unconverted
    @functools.wraps(inspect.getattr_static(kind, "__call__"), updated=())
    def dispatcher(layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
        call = super(kind, layer).__call__ if own is None else own.__get__(layer, type(layer))  # type: ignore[arg-type]
        key = threading.get_ident(), id(layer)
        if key in _running:
            return _converted(call)(*args, **kwargs)
        _running.add(key)
        try:
            return _dispatch(call, layer, "__call__", args, kwargs)
        finally:
            _running.discard(key)

    hooks.set(kind, "__call__", dispatcher)


def _dispatch(
    call: Original, layer: Layer, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]
) -> Nest:
    call = _converted(call)
    arounds = _arounds.get((id(layer), method), [])
    if method == "call" and (more := _direct.get((threading.get_ident(), id(layer)))) is not None:
        arounds = [*arounds, *more, *_arounds.get((id(layer), "__call__"), ())]
    for _, around in sorted(arounds, key=lambda entry: -entry[0]):
        call = functools.partial(_through, around, call, layer)
    return call(*args, **kwargs)


def _through(around: Around, call: Original, layer: Layer, /, *args: Nest, **kwargs: Nest) -> Nest:
    return around(call, layer, args, kwargs)


def _converted(call: Original) -> Original:
    """AutoGraph stops at our code, and would have gone on into this."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(call, autograph.control_status_ctx(), convert_by_default=False)  # type: ignore[no-any-return]

"""Gets inside a recurrent layer, for `interception`: at the calls of its cell, and at its states."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._keras import Layer, internals, structure
from capture._runtime import backend
from capture._runtime.backend import Tensor


def at_states(
    hooks: Hooks, layer: Layer, visit: Callable[[list[Tensor]], None], *, when: Callable[[], bool]
) -> None:
    """Calls `visit` with the states of this thread's loops over time. `when` leaves out those inside the cell."""

    def loop(rnn: Original, *args: Nest, **kwargs: Nest) -> Nest:
        if not when():
            return rnn(*args, **kwargs)
        result, states = backend.current().rnn_with_states(rnn, args, kwargs)
        visit(states)
        return result

    flavor = internals.flavor_of(layer)
    assert flavor is not None
    hooks.wrap(*flavor.rnn, loop, this_thread=True)


def unfuse(hooks: Hooks, layer: Layer) -> None:
    """Makes an LSTM or GRU run its cell, where it would use one fused kernel. Its flag is one for all threads."""
    if structure.is_a(layer, "LSTM", "GRU"):
        hooks.share((__name__, id(layer)), functools.partial(_unfuse, layer))


def _unfuse(layer: Layer, hooks: Hooks) -> None:
    if not internals.is_legacy(layer):
        hooks.set(layer, "use_cudnn", False)
    elif layer._could_use_gpu_kernel:
        hooks.set(layer, "_could_use_gpu_kernel", False)
        if (
            layer.dropout
        ):  # tf-keras's fused path draws a mask for each time step, and its cell one for the sequence
            hooks.wrap(layer, "call", functools.partial(_drop_inputs, layer))
            hooks.wrap(layer.cell, "get_dropout_mask_for_cell", lambda *_, **__: [1] * 4)


def _drop_inputs(layer: Layer, call: Original, inputs: Nest, *args: object, **kwargs: object) -> Nest:
    training = inspect.signature(call).bind(inputs, *args, **kwargs).arguments.get("training")
    sequences, *states = inputs if isinstance(inputs, list | tuple) else [inputs]
    layer.reset_dropout_mask()
    masks = layer.get_dropout_mask_for_cell(
        sequences, training, count=layer.cell.kernel.shape[1] // layer.units
    )
    dropped = sequences if masks is None else sequences * masks[0]
    return call([dropped, *states] if states else dropped, *args, **kwargs)

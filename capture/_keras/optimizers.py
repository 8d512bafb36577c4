"""Sees the gradients that a Keras optimizer gets, its state, its rate, its loss scale, and the steps that it skips."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from capture._core.nests import Nest
from capture._hooks.attributes import Original
from capture._keras import Optimizer, Variable, internals
from capture._keras.internals import KerasFlavor
from capture._runtime import backend
from capture._runtime.backend import Recorder, Tensor

#: Goes around an optimizer's step, given the optimizer, its gradients with their variables, and their loss scale.
Applying = Callable[[Optimizer, list[tuple[Tensor, Variable]], Tensor | None], AbstractContextManager[object]]


class _Thread(threading.local):
    applying = False


class Optimizers:
    """A session's hooks on optimizers."""

    def __init__(
        self, *, recorder: Recorder, applying: Applying, on_scaled: Callable[[Tensor, Tensor], None]
    ) -> None:
        self._on_scaled = on_scaled
        self._recorder, self._applying, self._here = recorder, applying, _Thread()
        #: The `id` of each optimizer whose loss scaler is at work. Under a strategy that calls it from new threads.
        self._inner: set[int] = set()

    def scale_loss(self, scale_loss: Original, optimizer: Optimizer, loss: Tensor) -> Tensor:
        scaled = scale_loss(optimizer, loss)
        scaled = self._recorder.scaled(
            loss, scaled, lambda: loss_scale(optimizer), dynamic=_is_scaler(optimizer)
        )
        self._on_scaled(loss, scaled)
        return scaled

    def apply(
        self, flavor: KerasFlavor, apply: Original, optimizer: Optimizer, /, *args: Nest, **kwargs: Nest
    ) -> Nest:
        """Around the outermost call that hands gradients to an optimizer."""
        if self._here.applying or id(optimizer) in self._inner or not self._recorder.in_replica():
            return apply(optimizer, *args, **kwargs)
        gradients, variables, arguments = split_gradients(flavor, args, kwargs)
        args, kwargs = arguments(gradients)  # the caller's iterator is used up
        own, scale = inner(optimizer), loss_scale(optimizer)
        # Given only gradients, Keras 3 updates the variables that it was built for.
        pairs = list(
            zip(gradients, own._trainable_variables if variables is None else variables, strict=False)
        )
        if own is not optimizer:
            self._inner.add(id(own))
        self._here.applying = True
        try:
            with self._applying(
                optimizer, pairs, None if flavor.is_legacy else scale
            ):  # tf-keras's are unscaled
                result = apply(optimizer, *args, **kwargs)
        finally:
            self._here.applying = False
            self._inner.discard(id(own))
        if own is not optimizer:
            # At a scale of 1 or less the scale is not to blame, and the NaN is real.
            self._recorder.skipped((loss_scale(optimizer) < scale) & (scale > 1))
        return result

    def stateless_apply(
        self,
        flavor: KerasFlavor,
        apply: Original,
        scaler: Optimizer,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Tensor],
    ) -> Nest:
        """Around a loss scaler's, which unlike the others' doesn't go through its `apply`."""
        run = functools.partial(apply, scaler, optimizer_variables, grads, trainable_variables)
        if not scaler.built:  # which Keras refuses
            return run()
        variables = [*inner(scaler)._trainable_variables, *scaler.variables]
        state = list(zip(variables, [*trainable_variables, *optimizer_variables], strict=False))
        with flavor.api.StatelessScope(state) as scope:

            def step(*_: object) -> Nest:
                results = run()
                for update in zip(variables, itertools.chain(*results), strict=True):
                    scope.add_update(update)
                return results

            return self.apply(flavor, step, scaler, grads)


def _is_scaler(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "inner_optimizer")


def inner(optimizer: Optimizer) -> Optimizer:
    return optimizer.inner_optimizer if _is_scaler(optimizer) else optimizer


def loss_scale(optimizer: Optimizer) -> Tensor:
    """The scale that this optimizer puts on a loss now, or `None`."""
    if hasattr(optimizer, "get_scaled_loss"):
        return optimizer.loss_scale
    if _is_scaler(optimizer):
        return backend.current().as_tensor(
            optimizer.dynamic_scale if optimizer.built else float(optimizer.initial_scale)
        )
    return getattr(optimizer, "loss_scale_factor", None)


def learning_rate(optimizer: Optimizer, *, applied: bool) -> Tensor | None:
    """That of a step, if this is the moment to read it: before the optimizer has `applied` the step, or after."""
    actual, legacy = inner(optimizer), internals.flavor("tf_keras")
    if legacy and isinstance(actual, legacy.api.optimizers.legacy.Optimizer):
        return None if applied else actual._decayed_lr("float32")
    # tf-keras works out a schedule's rate as it applies the step. Keras 3 does so for the step that is next.
    late = legacy is not None and isinstance(actual, legacy.api.optimizers.Optimizer)
    if applied != late or _is_several(actual):
        return None
    return backend.current().as_tensor(actual.learning_rate)


def _is_several(optimizer: Optimizer) -> bool:
    """Older releases of Keras have no such optimizer."""
    keras = internals.flavor("keras")
    return issubclass(type(optimizer), getattr(keras.api.optimizers, "MultiOptimizer", ()) if keras else ())


def split_gradients(
    flavor: KerasFlavor, args: Sequence[Nest], kwargs: dict[str, Nest]
) -> tuple[list[Tensor], list[Variable] | None, Callable[[Sequence[Tensor]], tuple[Nest, Nest]]]:
    """The gradients and variables in a call of an optimizer, and what gives its arguments for any gradients."""
    if flavor.is_legacy:
        pairs = list(args[0] if args else kwargs.pop("grads_and_vars"))
        variables = [variable for _, variable in pairs]
        return (
            [g for g, _ in pairs],
            variables,
            lambda new: ((list(zip(new, variables, strict=True)), *args[1:]), kwargs),
        )
    given = dict(zip(("grads", "trainable_variables"), args, strict=False)) | kwargs
    named = None if given.get("trainable_variables") is None else list(given["trainable_variables"])
    return list(given["grads"]), named, lambda new: ((new, named), {})


def slots(optimizer: Optimizer, variables: Sequence[Variable]) -> list[dict[str, Variable]]:
    """For each of these variables, as `Backend.variable` gives them, the optimizer's state for it by name."""
    actual, keras = inner(optimizer), internals.flavor("keras")
    found: list[dict[str, Variable]] = [{} for _ in variables]
    if _is_several(actual):
        for one in actual._inner_optimizers:  # each variable is given to one of them
            found = [own | more for own, more in zip(found, slots(one, variables), strict=True)]
    elif hasattr(actual, "get_slot_names"):  # tf-keras's legacy optimizers
        for own, variable in zip(found, variables, strict=True):
            for name in actual.get_slot_names():
                with contextlib.suppress(KeyError):
                    own[name] = actual.get_slot(variable, name)
    else:
        legacy = keras is None or not isinstance(actual, keras.optimizers[0][0])
        found = _listed_slots(actual, variables, legacy=legacy)
    return found


def _listed_slots(
    optimizer: Optimizer, variables: Sequence[Variable], *, legacy: bool
) -> list[dict[str, Variable]]:
    """Most optimizers have a list for each kind of slot, in the order of the variables that they were built for."""
    unwrapped = backend.current().variable
    weights = [] if legacy else optimizer._trainable_variables
    places = optimizer._index_dict if legacy else {id(unwrapped(v)): place for place, v in enumerate(weights)}
    state = {id(unwrapped(variable)) for variable in optimizer._variables}
    lists = {name: each for name, each in vars(optimizer).items() if isinstance(each, list | dict)}
    del lists["_variables"]
    found: list[dict[str, Variable]] = [{} for _ in variables]
    for own, variable in zip(found, variables, strict=True):
        if (place := places.get(optimizer._var_key(variable) if legacy else id(variable))) is None:
            continue
        path = "" if legacy else weights[place].path
        for attribute, each in lists.items():
            slot = (
                each.get(path)
                if isinstance(each, dict)
                else each[place]
                if len(each) == len(places)
                else None
            )
            if slot is None or id(unwrapped(slot)) not in state:
                continue
            if legacy:  # as in "Adam/m/dense/kernel:0"
                name = slot.name.partition(f"/{variable._shared_name}")[0].rpartition("/")[2]
            elif slot.name == weights[place].name:  # Adafactor's factors, which for a vector are dummies
                if len(variable.shape) < 2:
                    continue
                name = attribute.lstrip("_")
            else:  # as in "dense_kernel_momentum"
                name = slot.name.removeprefix(f"{path.replace('/', '_')}_")
            own[name] = slot
    return found

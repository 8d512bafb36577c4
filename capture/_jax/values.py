"""What can be tapped or put in a value's place, and how a Keras variable is read.

In a compiled step a Keras variable holds nothing. Its value is among the step's arguments, and Keras finds it there
through a `StatelessScope`.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from capture._core import record
from capture._core.description import Shape
from capture._core.nests import Nest
from capture._core.spec import CaptureMode, TapSpec
from capture._jax import internals, primitives, reductions
from capture._jax.internals import Array
from capture._jax.sharding import first_rows
from capture._keras import Variable
from capture._keras import internals as keras_internals

_FROZEN = (
    "{} is a Keras variable that is no part of the step's state, so JAX would compile in the value that it has now. "
    "Give an array, or to vary it, a jax.new_ref."
)


class _Thread(threading.local):
    def __init__(self) -> None:
        #: By their `id`, the values of the variables as the Keras step that it is in began.
        self.state: dict[int, Array] = {}


_here = _Thread()


@contextlib.contextmanager
def in_step(state: Iterable[tuple[Variable, Array]]) -> Iterator[None]:
    outer, _here.state = _here.state, {id(variable): value for variable, value in state}
    try:
        yield
    finally:
        _here.state = outer


def is_variable(value: object) -> bool:
    keras = keras_internals.flavor("keras")
    return keras is not None and isinstance(value, keras.variable)


def is_tensor(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return value.dtype != jax.float0 and not jnp.issubdtype(value.dtype, jax.dtypes.extended)
    return is_variable(value)


def dense_shape(value: Any) -> Shape | None:
    """While Keras only learns a shape, an axis may be a symbol."""
    is_real = is_tensor(value) and not is_variable(value) and not jnp.iscomplexobj(value)
    return tuple(value.shape) if is_real and all(isinstance(extent, int) for extent in value.shape) else None


def as_tensor(value: Any) -> Array:
    """A variable's value is not cast by mixed precision."""
    if is_variable(value):
        found = _in_state(value)
        return found if found is not None else value.value if value._value is None else value._value
    if isinstance(value, jax.Array):
        return value
    return value[...] if isinstance(value, jax.Ref) else jnp.array(value)


def as_array(value: Array) -> record.Array:
    return np.array(internals.primal(as_tensor(value)))


def _in_state(variable: Variable) -> Array | None:
    scope = _keras("backend.common.stateless_scope").get_stateless_scope()
    found = None if scope is None else scope.get_current_value(variable)
    return _here.state.get(id(variable)) if found is None else found


def _varying(what: str, value: Any) -> Array:
    if is_variable(value) and _in_state(value) is None and internals.is_tracing():
        raise TypeError(_FROZEN.format(what))
    return as_tensor(value)


def _keras(module: str) -> Any:
    keras = keras_internals.flavor("keras")
    assert keras is not None
    return keras.private(module)


def check(spec: TapSpec, value: Any, *, alone: bool) -> None:
    """Refuses a value that the user can't have meant. `alone` is false for one of several in a structure."""
    if not (is_tensor(value) or _is_argument(value)):
        fix = "Tap a JAX array or a variable, or a dict, list or tuple of them; jnp.asarray makes one."
        if isinstance(value, jax.Array):
            fix = "For a random key, tap jax.random.key_data(key)."
        elif type(value).__module__.startswith("tensorflow"):
            fix = "To record TensorFlow, set KERAS_BACKEND=tensorflow."
        raise TypeError(
            f"The tap {spec.name!r} can't record a {type(value).__name__} on the 'jax' back end. {fix}"
        )
    if alone and spec.grad and not has_gradient(value):
        raise TypeError(
            f"The tap {spec.name!r} has grad=True, but {as_tensor(value).dtype} has no gradient. Leave grad out."
        )


def _is_argument(value: object) -> bool:
    """With `jit` turned off, as by `jax_debug_nans`, a function gets NumPy's arrays and plain numbers.

    In a trace they would be constants, which is a mistake.
    """
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = value.dtype == bool or jnp.issubdtype(value.dtype, jnp.number)
    else:
        is_numeric = isinstance(value, int | float | complex)
    return bool(is_numeric) and not internals.is_tracing()


def has_gradient(value: Array) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(value.dtype if is_variable(value) else value), jnp.inexact))


def recorded(spec: TapSpec, form: CaptureMode, value: Array) -> Array:
    """What a tap's record is made from. With no `transform`, its examples are cut out later, after any `vmap`."""
    if spec.transform is not None:
        first = first_rows(value, form.examples) if form.examples and value.ndim else value
        try:
            value = spec.transform(jax.lax.stop_gradient(first))
        except Exception as error:
            error.add_note(f"This is in the `transform` of the tap {spec.name!r}.")
            raise
        if not is_tensor(value):
            raise TypeError(
                f"The `transform` of the tap {spec.name!r} returned a {type(value).__name__}. "
                "Return one array, made with JAX's or Keras's ops."
            )
    spec.check_rank(value.ndim)
    spec.check_dims(value.shape)
    _check_size(spec, form, value)
    return value


def _check_size(spec: TapSpec, form: CaptureMode, value: Array) -> None:
    if (shape := dense_shape(value)) and form.examples and spec.transform is None:
        shape = (min(form.examples, shape[0] or 0), *shape[1:])
    size = int(np.prod(np.array(shape or ()), dtype=object))
    if form.keep == "stats" and size > reductions.MOST_ELEMENTS:
        raise ValueError(
            f"The tap {spec.name!r} has {size:,} elements, and statistics are of fewer than 2**32. Tap a slice of it."
        )
    if form.keep != "stats":
        spec.check_size(size * value.dtype.itemsize)


def condition(name: str, when: Any) -> bool | Array:
    if when is None or isinstance(when, bool | np.bool_):
        return when is None or bool(when)
    what = repr(when)
    if is_tensor(when) or isinstance(when, np.ndarray | jax.Ref):
        array = internals.primal(_varying(f"`when` of the tap {name!r}", when))
        if array.dtype == bool and not array.ndim:
            return array if isinstance(array, jax.core.Tracer) else bool(array)
        what = f"a {array.dtype} array of shape {array.shape}"
    raise TypeError(
        f"`when` of the tap {name!r} is {what}. Give a Python bool or a scalar bool array, such as jnp.any(condition)."
    )


def when_computed(value: Array, when: Any, receive: Callable[[record.Array], object]) -> None:
    """Even with `jit` turned off, `vmap` and `checkpoint` give only tracers."""
    when = condition("", when)
    if not internals.is_tracing():
        if when:
            receive(as_array(value))
    elif when is not False:
        jax.debug.callback(lambda x, holds: holds and receive(np.array(x)), as_tensor(value), when)


def carry_over(old: Any, new: Array) -> Array:
    """Gives `new` the mask that Keras has put on `old`."""
    if "keras" in sys.modules and new is not old and (mask := keras_internals.mask_of(old)) is not None:
        _keras("backend.common.masking").set_keras_mask(new, mask)
    return new


def on_gradient(value: Any, visit: Callable[[Array], Array], *, changes: bool) -> Array:
    if not isinstance(value, jax.Array) or not has_gradient(value):
        return value
    return carry_over(value, primitives.on_gradient(value, visit))


def replace(name: str, value: Nest, change: Callable[[Nest], Nest]) -> Nest:
    value = jax.tree.map(as_tensor, value)
    new = change(value)
    try:
        pairs = zip(
            jax.tree.leaves(value), jax.tree.structure(value).flatten_up_to(_like(value, new)), strict=True
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name!r} has several tensors, and its change must give as many. {error}") from None
    return jax.tree.unflatten(jax.tree.structure(value), [_checked(name, old, new) for old, new in pairs])


def _like(value: Nest, new: Nest) -> Nest:
    """A list may stand for a tuple."""
    return type(value)(new) if type(value) in (list, tuple) and type(new) in (list, tuple) else new


def _checked(name: str, old: Array, new: Any) -> Array:
    if is_tensor(new) or isinstance(new, jax.Ref):
        new = _varying(f"The change of {name!r}", new)
    else:
        array = np.asarray(new)
        if array.dtype == object:
            raise TypeError(f"The change of {name!r} gave {new!r}. It must give a tensor or an array.")
        # NumPy's default width is no choice of the user's.
        alike = array.dtype.kind == ("f" if jnp.issubdtype(old.dtype, jnp.floating) else old.dtype.kind)
        new = jnp.asarray(array, old.dtype if alike else None)
    if new.dtype != old.dtype:
        raise TypeError(f"{name!r} is {old.dtype}, and its change gave {new.dtype}. Cast it with astype.")
    if new.shape != old.shape:
        raise ValueError(
            f"{name!r} has shape {old.shape}, and its change must keep that. To fill it, use lambda x: x * 0 + number. "
            f"It gave {new.shape}."
        )
    # A copy takes the mask, since `new` may be an array of the user's.
    return new if new is old or keras_internals.mask_of(old) is None else carry_over(old, jnp.copy(new))

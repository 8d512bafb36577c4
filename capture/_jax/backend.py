"""JAX as a back end: `_runtime/backend.py`'s two protocols, put together from the rest of this package.

`_Recorder.start` and `hook_keras` list all that a session hooks for JAX's sake.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from capture._core.nests import Nest
from capture._core.spec import CallbackGroup
from capture._hooks.attributes import Hooks, Original
from capture._hooks.features import Feature, Features
from capture._jax import internals, keras_values, loops, primitives, retracing, tapping, values
from capture._jax.calls import Calls
from capture._jax.dispatch import Dispatch
from capture._jax.internals import Array
from capture._jax.keras_steps import StepFunctions
from capture._jax.losses import Losses
from capture._jax.primitives import Mark, Site
from capture._jax.rerun import Rerun
from capture._jax.snapshots import Snapshots
from capture._jax.tapping import Tapper
from capture._keras import PHASES, Model, Variable, structure
from capture._keras import internals as keras_internals
from capture._keras.watch import Watchers
from capture._replay.backend import LOSS
from capture._replay.keeper import StepKeeper
from capture._runtime import Runtime, active
from capture._runtime.backend import Backend, Patch, TappedValue
from capture._runtime.checkpoints import Checkpoints
from capture._runtime.steps import Stepper
from capture._runtime.writes import EntryType


class _Recorder:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._calls, self._losses = runtime, Calls(runtime), Losses(self._differentiated)
        self._tapper = Tapper(runtime, self._losses.differentiated)
        self._snapshots: Snapshots | None = None
        self._finds_loops = False

    def start(
        self,
        *,
        hooks: Hooks,
        features: Features,
        stepper: Stepper,
        watchers: Watchers,
        keeper: StepKeeper | None,
        checkpoints: Checkpoints,
    ) -> None:
        self._hooks, self._features, self._watchers = hooks, features, watchers
        self._snapshots = None if keeper is None else Snapshots(keeper, self._runtime.diagnostics.warn)
        self._functions = StepFunctions(
            stepper=stepper, signals=self._runtime.signals, watchers=watchers, snapshots=self._snapshots
        )
        hooks.on_restore(self._functions.restore)
        hooks.wrap(*internals.COMPILED_CALL, self._calls.call)
        hooks.replace(*internals.BODY_TRACING, tapping.apart_when_idle)
        loops.hook(hooks)
        self._losses.hook(hooks)
        hooks.set(primitives, "listeners", [self._calls])
        active.publish(hooks, self._tapper)
        retracing.for_session(hooks)
        Dispatch().hook(hooks)

    def hook_keras(self, name: str) -> None:
        keras, hooks = keras_internals.flavor(name), self._hooks
        assert keras is not None
        for phase in PHASES:
            hooks.wrap(keras.trainer, f"make_{phase}_function", partial(self._functions.make, phase))
        self._losses.hook_keras(hooks, keras)
        self._features.when(
            Feature.SCRIPT_LOOPS, partial(hooks.wrap, keras.api.Model, "stateless_call", self._train)
        )

    def _train(self, call: Original, model: Model, /, *args: Nest, **kwargs: Nest) -> Nest:
        """For `capture run`: a model that is called under `jax.grad` is trained, and that compiled call is a step."""
        if internals.is_differentiating() and not self._tapper.here.in_keras_step and not tapping.is_idle():
            self._watchers.fitting(model)
            self._finds_loops = True
        return call(model, *args, **kwargs)

    def _differentiated(self, loss: Array, trained: list[Variable]) -> None:
        if tapping.is_idle():
            return
        if self._tapper.has_gradient_taps:  # a scaled loss says otherwise as its backward pass begins
            tapping.signal(EntryType.LOSS_SCALE, 0)
        if not trained:
            return
        self._watchers.differentiated(loss, trained)
        if not self._tapper.here.in_keras_step:
            if self._finds_loops:
                primitives.tap(Site(mark=Mark.TRAINS))
        elif self._snapshots is not None:  # the workers' losses are added up
            tapping.tap_hidden([LOSS], [loss.astype(jnp.float32) / jax.process_count()])

    def join(self) -> None:
        """The drain waits for each call's results."""

    def close(self) -> None:
        self._calls.close()
        if self._snapshots is not None:
            self._snapshots.close()

    def finish(self, recorded: set[str]) -> None:
        """No trace from before the session is used in it, so none has missed a tap."""

    def add_watch(self, mark: object) -> None:
        retracing.SESSION.set_global(mark)

    def wants_watches(self) -> bool:
        return not retracing.UNRECORDED.value and not _in_dataset()

    def begin_model_call(self) -> None:
        if not self._tapper.here.in_keras_step:
            self._tapper.here.weights = set()

    def once_a_step(self, names: frozenset[str], tap: Callable[[AbstractSet[str]], None]) -> None:
        self._tapper.once_a_step(names, tap)

    @contextlib.contextmanager
    def keras_step(self) -> Iterator[None]:
        here = self._tapper.here
        outer, here.in_keras_step, here.weights = (here.in_keras_step, here.weights), True, set()
        try:
            yield
        finally:
            here.in_keras_step, here.weights = outer

    def written_before(self, data: Nest) -> Nest:
        """No batch can make a compiled step fail."""
        return data

    def set_origin(self, output: Nest, model: object | None) -> None:
        """A tracer can have no attribute."""

    def origin_of(self, value: Nest) -> int | None:
        return None

    def follow_ops(self) -> None:
        """Only a traced value knows its op."""

    def stop_following_ops(self) -> None: ...

    maker_of = staticmethod(keras_values.maker_of)

    def in_replica(self) -> bool:
        return True

    def scaled(
        self, loss: Array, scaled: Array, scale: Callable[[], Array | None], *, dynamic: bool
    ) -> Array:
        if dynamic:
            tapping.signal(EntryType.LOSS, jnp.sum(internals.primal(loss)))
        if self._tapper.has_gradient_taps and (found := scale()) is not None:

            def announce(gradient: Array, factor: Array) -> Array:
                tapping.signal(EntryType.LOSS_SCALE, factor)
                return gradient

            scaled = primitives.on_gradient(scaled, announce, jnp.asarray(found))
        return self._losses.note_scaled(loss, scaled)

    def skipped(self, overflowed: Array) -> None:
        tapping.signal(EntryType.SKIPPED, overflowed)


def _in_dataset() -> bool:
    """Whether TensorFlow is tracing. Keras's preprocessing layers run in `tf.data` on every back end."""
    is_eager = getattr(sys.modules.get("tensorflow"), "executing_eagerly", None)
    return is_eager is not None and not is_eager() and not internals.is_tracing()


class _Jax:
    end_of_data: type[Exception] = StopIteration
    fuses_softmax = True

    is_tensor = staticmethod(values.is_tensor)
    is_variable = staticmethod(values.is_variable)
    dense_shape = staticmethod(values.dense_shape)
    primal = staticmethod(internals.primal)
    as_tensor = staticmethod(values.as_tensor)
    as_array = staticmethod(values.as_array)
    when_computed = staticmethod(values.when_computed)
    condition = staticmethod(values.condition)
    replace = staticmethod(values.replace)
    on_gradient = staticmethod(values.on_gradient)
    is_unconnected = staticmethod(internals.is_constant_zero)
    unscaled = staticmethod(keras_values.unscaled)
    sample = staticmethod(keras_values.sample)
    sample_weights = staticmethod(keras_values.sample_weights)
    projections = staticmethod(keras_values.projections)
    example_losses = staticmethod(keras_values.example_losses)
    rnn_with_states = staticmethod(keras_values.rnn_with_states)
    is_tracing = staticmethod(internals.is_tracing)
    is_taping = staticmethod(internals.is_differentiating)
    no_gradient = staticmethod(contextlib.nullcontext)
    recorder = staticmethod(_Recorder)
    rerun = staticmethod(Rerun)

    def variable(self, value: Any) -> Any:
        return value

    def tap(
        self, tapped: Sequence[TappedValue], when: bool | Array, group: CallbackGroup | None, *, nested: bool
    ) -> list[Array]:
        if (tapper := active.get(Tapper)) is None:
            return [one.value for one in tapped]
        for one in tapped:
            if not one.optional:
                values.check(one.spec, one.value, alone=not nested)
        return tapper.tap(tapped, when, group)

    def softmaxes(self) -> list[tuple[object, str]]:
        return [(jax.nn, "softmax")]

    def is_module(self, thing: object) -> bool:
        return False

    def members(self, module: Any) -> list[Any]:
        return []

    def is_function(self, target: object) -> bool:
        return isinstance(target, jax.stages.Wrapped)

    def owner_of(self, target: Any, caller: str) -> object:
        owner = getattr(inspect.unwrap(target), "__self__", None) if self.is_function(target) else None
        return next(
            (one for one in (getattr(target, "__self__", None), owner) if structure.is_layer(one)), None
        )

    def as_users(self, function: Original) -> Original:
        return function

    def is_generated(self, file: str) -> bool:
        return False

    def unrecorded(self, function: Callable[[], Nest]) -> Nest:
        with retracing.UNRECORDED(True):
            return function()

    def note_rewrite(self, redo: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """No trace is compared with another."""

    def run_eagerly(self, hooks: Hooks) -> None:
        retracing.enter(hooks, jax.disable_jit())
        hooks.on_restore(jax.effects_barrier)

    def apply_patch(self, hooks: Hooks, patch: Patch) -> None:
        retracing.for_patch(hooks, patch.owns_taps)

    def is_patched(self, patch: Patch) -> bool:
        return patch.thread is threading.current_thread()

    def identity(self) -> tuple[int, int, str | None]:
        return *internals.processes(), None

    def in_strategy(self) -> bool:
        return False

    def hook_disabled(self, hooks: Hooks) -> None:
        """A program relies on nothing that a session does."""


BACKEND: Backend = _Jax()

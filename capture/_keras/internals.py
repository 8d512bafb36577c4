"""The two lines of Keras, Keras 3 and tf-keras: where each keeps what we hook, and the private names that we rely on.

The other modules read those names plainly, having chosen by `KerasFlavor.is_legacy`. Each feature calls `require` as it
is first used, so a Keras that has renamed one is refused before anything is recorded.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

from capture._core.nests import Nest, leaves
from capture._hooks import upstream
from capture._hooks.attributes import Hooks
from capture._runtime import backend

FLAVORS = ("keras", "tf_keras")
Attribute = tuple[Any, str]  # a class or module, and the name of a function in it
_Result = TypeVar("_Result")

#: By line and by what needs them, in the form that `upstream.require` takes. A name that is hooked needs no entry,
#: since `Hooks` refuses one that is missing.
PRIVATE_NAMES: dict[str, dict[str, dict[str, str]]] = {
    "keras": {
        "layers": {
            "keras:layers.Layer": "_flatten_layers _maybe_build _set_mask_metadata _outbound_nodes _trainable "
            "_trainable_variables _non_trainable_variables _seed_generators",
            "keras:Model": "_symbolic_build",
            "keras.src.ops.node:Node": "_keras_history",
            "keras:Variable": "_value _trainable",
            "keras.src.backend": "compute_output_spec rnn",
            "keras.src.backend.common.masking:get_keras_mask": "_keras_mask",
            "keras:activations.softmax": "_keras_logits",
            "keras.src.export": "",
            "keras.src.saving": "",
        },
        "steps": {
            "keras:Model._make_function": "step_function",
            "keras.src.optimizers.base_optimizer:BaseOptimizer": "_trainable_variables",
        },
        "batch": {
            "keras:Model": "_compile_loss",
            "keras.src.trainers.compile_utils:CompileLoss": "_flat_losses loss_weights",
            "keras.src.losses.loss:reduce_values": "sample_weight",
            "keras.src.losses.losses:LossFunctionWrapper": "fn _fn_kwargs",
        },
        "slot": {"keras:optimizers.Optimizer": "_variables"},
        "attention": {
            "keras:layers.MultiHeadAttention": "_compute_attention _flash_attention",
            "keras:layers.GroupQueryAttention": "_compute_attention _flash_attention",
            "keras:layers.Attention": "_apply_scores",
        },
        "replay": {"keras:Model": "_assert_compile_called _maybe_symbolic_build"},
    },
    "keras on tensorflow": {
        "layers": {"keras.src.backend.tensorflow.rnn:rnn": "input_time_zero output_time_zero"},
        "state": {
            "keras.src.backend.tensorflow.rnn:rnn": "step_function initial_states go_backwards mask time_major "
            "return_all_outputs"
        },
    },
    "keras on jax": {
        "layers": {"keras.src.backend.common.stateless_scope": "get_stateless_scope"},
        "steps": {"keras:Model": "_jax_state_synced jax_state_sync"},
        "state": {"keras.src.backend.jax.rnn:rnn": "step_function go_backwards mask time_major unroll scan"},
    },
    "tf_keras": {
        "layers": {
            "tf_keras:layers.Layer": "_flatten_layers _maybe_build _set_mask_metadata _infer_output_signature "
            "_outbound_nodes _trainable _trainable_weights _non_trainable_weights _keras_mask",
            "tf_keras.src.engine.node:Node": "_keras_history",
            "tf_keras:Model": "_is_graph_network",
            "tf_keras.src.engine.keras_tensor": "KerasTensor",
            "tf_keras.src.engine.base_layer:BaseRandomLayer": "_random_generator",
            "tf_keras.src.backend:RandomGenerator": "_built _generator",
            "tf_keras.src.mixed_precision.autocast_variable:AutoCastVariable": "_variable",
            "tf_keras.src.backend:softmax": "_keras_logits",
            "tf_keras.src.backend:rnn": "input_time_zero output_time_zero",
            "tf_keras.src.export": "",
            "tf_keras.src.saving": "",
        },
        "steps": {
            "tf_keras:Model": "_steps_per_execution _cluster_coordinator",
            "tf_keras.src.mixed_precision.loss_scale_optimizer": "LossScaleOptimizer LossScaleOptimizerV3",
        },
        "batch": {
            "tf_keras.src.engine.compile_utils:LossesContainer": "_built _losses _loss_weights",
            "tf_keras.src.utils.losses_utils": "reduce_weighted_loss",
            "tf_keras.src.losses:LossFunctionWrapper": "fn _fn_kwargs",
        },
        "health": {"tf_keras:optimizers.legacy.Optimizer": "_decayed_lr"},
        "slot": {"tf_keras:optimizers.Optimizer": "_variables _index_dict _var_key"},
        "attention": {
            "tf_keras:layers.MultiHeadAttention": "_compute_attention",
            "tf_keras:layers.Attention": "_apply_scores",
        },
        "state": {
            "tf_keras.src.backend:rnn": "step_function initial_states go_backwards mask time_major "
            "return_all_outputs",
            "tf_keras:layers.LSTM": "_could_use_gpu_kernel",
        },
        "replay": {
            "tf_keras:Model": "_assert_compile_was_called",
            "tf_keras.src.engine.training_utils": "RespectCompiledTrainableState",
        },
    },
}


@dataclass(frozen=True)
class KerasFlavor:
    """One of the two lines. Each place is looked up when it is asked for, after its feature has been checked."""

    api: Any  # the public package
    is_legacy: bool  # it is tf-keras

    def require(self, *needs: str) -> None:
        """Checks the private names for these keys of `PRIVATE_NAMES`. A `what` that has none may be among them."""
        line = self.api.__name__
        for need, key in itertools.product(needs, (line, f"{line} on {backend.name()}")):
            upstream.require(PRIVATE_NAMES.get(key, {}).get(need, {}))

    def private(self, module: str) -> Any:
        name = f"{self.api.__name__}.src.{module}"
        upstream.require({name: ""})  # which imports it
        return sys.modules[name]

    @functools.cached_property
    def trainer(self) -> Any:
        """The class that has `fit` and `make_train_function`."""
        return next(base for base in self.api.Model.__mro__ if "make_train_function" in vars(base))

    @functools.cached_property
    def symbolic(self) -> Any:
        """The class of symbolic tensors."""
        return self.private("engine.keras_tensor").KerasTensor if self.is_legacy else self.api.KerasTensor

    @functools.cached_property
    def variable(self) -> Any:
        """The class that wraps a variable of the framework's."""
        if self.is_legacy:
            return self.private("mixed_precision.autocast_variable").AutoCastVariable
        return self.api.Variable

    @property
    def optimizers(self) -> list[Attribute]:
        """Each way in for gradients."""
        if self.is_legacy:
            kinds = self.api.optimizers.Optimizer, self.api.optimizers.legacy.Optimizer
            return [(kind, "apply_gradients") for kind in kinds]
        return [(self.private("optimizers.base_optimizer").BaseOptimizer, "apply")]

    @property
    def scaling_optimizers(self) -> list[Attribute]:
        """The same, of those that may skip a step."""
        if self.is_legacy:
            module = self.private("mixed_precision.loss_scale_optimizer")
            return [
                (kind, "apply_gradients") for kind in (module.LossScaleOptimizer, module.LossScaleOptimizerV3)
            ]
        return [(self.api.optimizers.LossScaleOptimizer, "apply")]

    @property
    def loss_scalers(self) -> list[Attribute]:
        """Each way to scale a loss."""
        if self.is_legacy:
            return [(kind, "get_scaled_loss") for kind, _ in self.scaling_optimizers]
        return [(kind, "scale_loss") for kind, _ in (*self.optimizers, *self.scaling_optimizers)]

    @property
    def loss_reduction(self) -> Attribute:
        """Gets the weighted losses as its first argument."""
        if self.is_legacy:
            return self.private("utils.losses_utils"), "reduce_weighted_loss"
        return self.private("losses.loss"), "reduce_values"

    @property
    def rnn(self) -> Attribute:
        """The loop over time steps."""
        module = self.private("backend")
        return module.rnn if inspect.ismodule(module.rnn) else module, "rnn"

    @property
    def savers(self) -> list[Attribute]:
        """The functions that write Keras's own kinds of checkpoint, whichever call or callback asks for one."""
        files, h5 = self._formats()
        return [(files, "save_model"), (files, "save_weights_only"), (h5, "save_weights_to_hdf5_group")]

    @property
    def loaders(self) -> list[Attribute]:
        files, h5 = self._formats()
        # tf-keras opens a whole model's HDF5 file through a GFile, so its group doesn't know the path.
        by_path = [(self.private("saving.legacy.save"), "load_model")] if self.is_legacy else []
        own = [(files, "load_model"), (files, "load_weights_only"), (h5, "load_weights_from_hdf5_group")]
        return [*own, *by_path]

    def _formats(self) -> tuple[Any, Any]:
        h5 = "saving.legacy.hdf5_format" if self.is_legacy else "legacy.saving.legacy_h5_format"
        return self.private("saving.saving_lib"), self.private(h5)

    @functools.cached_property
    def idle_code(self) -> set[CodeType | None]:
        """From which Keras calls a layer's `_IDLE_METHODS`, or runs the layer in their place."""
        layer = self.api.layers.Layer
        own = (
            [layer._infer_output_signature]
            if self.is_legacy
            else [self.api.Model._symbolic_build, self.private("backend").compute_output_spec]
        )
        return set(map(_code_of, [layer._maybe_build, layer._set_mask_metadata, *own]))

    @functools.cached_property
    def rnn_code(self) -> CodeType | None:
        return _code_of(getattr(*self.rnn))


_flavors: dict[str, KerasFlavor] = {}


def flavor(name: str) -> KerasFlavor | None:
    """A Keras that has been imported, unless it is Keras 3 on a back end that we don't have."""
    if name not in _flavors:
        api: Any = sys.modules.get(name)
        if not hasattr(api, "Model") or api.backend.backend() != backend.name():
            return None
        _flavors[name] = KerasFlavor(api, is_legacy=name == "tf_keras")
    return _flavors[name]


def flavors() -> tuple[KerasFlavor, ...]:
    for name in FLAVORS:
        if name not in _flavors and name in sys.modules:
            flavor(name)
    return tuple(_flavors.values())


def flavor_of(thing: object) -> KerasFlavor | None:
    """The Keras of a layer or a symbolic tensor."""
    for one in flavors():
        if isinstance(thing, (one.api.layers.Layer, one.symbolic)):
            return one
    return None


def is_legacy(layer: object) -> bool:
    return (found := flavor("tf_keras")) is not None and isinstance(layer, found.api.layers.Layer)


def require(*needs: str) -> None:
    for one in flavors():
        one.require(*needs)


def mask_of(value: Nest) -> Any:
    """The first mask that Keras has put on one of these tensors, or `None`."""
    keras, tensors = flavor("keras"), [leaf for leaf in leaves(value) if hasattr(leaf, "shape")]
    # Keras 3 keeps those of tensors that can have no attribute in a table. tf-keras sets the same attribute.
    get = (
        keras.private("backend.common.masking").get_keras_mask
        if keras
        else lambda x: getattr(x, "_keras_mask", None)
    )
    return next((mask for mask in map(get, tensors) if mask is not None), None)


def learning_rate_of(optimizer: Any) -> Any:
    """Its variable or its schedule. Keras's own property gives only a schedule's present value."""
    return optimizer.learning_rate if hasattr(optimizer, "get_slot_names") else optimizer._learning_rate


def has_symbolic(value: Nest) -> bool:
    """Whether it is or holds a tensor of a functional model that is being put together."""
    # This runs for each tap and each call of a layer, so it asks no Keras for its classes.
    if isinstance(value, (list, tuple, dict)):
        return any(map(has_symbolic, value.values() if isinstance(value, dict) else value))
    return type(value).__name__.endswith("KerasTensor")


# Keras 3 on a back end that we don't have. Only what belongs to that Keras is refused: TensorFlow imports Keras
# whatever its back end is, and plain TensorFlow code and tf-keras work beside it.


def is_foreign(value: Nest) -> bool:
    """Whether it is, or holds, a layer, a layer's method, a variable or a tensor of that Keras."""
    if "keras" in _flavors or (api := _foreign_keras()) is None:
        return False
    kinds = api.layers.Layer, api.KerasTensor, api.Variable
    owners = (leaf.__self__ if inspect.ismethod(leaf) else leaf for leaf in leaves(value))
    return any(isinstance(one, kinds) or api.ops.is_tensor(one) for one in owners)


def refuse_foreign(value: Nest, caller: str) -> None:
    if is_foreign(value):
        _refuse(caller)


def refuse_foreign_models(hooks: Hooks) -> None:
    """In a session, a model would otherwise train with no record and no check for NaN."""
    if (api := _foreign_keras()) is not None:
        hooks.wrap(api.layers.Layer, "__call__", lambda *_, **__: _refuse("capture.session"))
        # A step that has been compiled calls no layer.
        for method in ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"):
            hooks.wrap(api.Model, method, lambda *_, **__: _refuse("capture.session"))


def _foreign_keras() -> Any | None:
    api = sys.modules.get("keras")
    return api if flavor("keras") is None and hasattr(api, "Model") else None


def _refuse(caller: str) -> NoReturn:
    raise TypeError(
        f"{caller} can't reach the values of Keras on its {sys.modules['keras'].backend.backend()!r} back end. Set "
        "KERAS_BACKEND to tensorflow or jax before Keras is imported, and before capture is first used."
    )


# Why a layer is running. Keras doesn't say when it runs one for something other than its result, so the stack must.

#: The methods of a layer that, by Keras's contract, run other layers only to build them or for a shape or a mask.
_IDLE_METHODS = ("build", "compute_output_spec", "compute_output_shape", "compute_mask")


def idly(function: Callable[[], _Result]) -> _Result:
    """Calls it as one of Keras's idle passes, of which nothing is recorded."""
    return function()


@functools.lru_cache(maxsize=4096)
def idle_test(module: str, code: CodeType) -> Callable[[FrameType], bool] | None:
    """How to tell from a frame of this code that all under it is idle, if such a frame can tell."""
    for keras in flavors():
        if code is keras.rnn_code:
            return _before_rnn_loop
        saves = module.startswith((f"{keras.api.__name__}.src.export.", f"{keras.api.__name__}.src.saving."))
        if saves or code in keras.idle_code or _is_idle_method(keras.api.layers.Layer, code):
            return lambda _: True
    return (lambda _: True) if code is idly.__code__ else None


def is_idle() -> bool:
    for frame, _ in traceback.walk_stack(None):
        test = idle_test(str(frame.f_globals.get("__name__")), frame.f_code)
        if test is not None and test(frame):
            return True
    return False


def _before_rnn_loop(frame: FrameType) -> bool:
    """Before its loop, `rnn` runs the cell once to learn the shape of its output."""
    return "input_time_zero" in frame.f_locals and "output_time_zero" not in frame.f_locals


def _is_idle_method(kind: Any, code: CodeType) -> bool:
    """Whether the code is one of `_IDLE_METHODS` of this class or of a subclass, which may be the user's."""
    return code.co_name in _IDLE_METHODS and (
        _code_of(vars(kind).get(code.co_name)) is code
        or any(_is_idle_method(subclass, code) for subclass in kind.__subclasses__())
    )


def _code_of(function: Any) -> CodeType | None:
    """That of the function itself, under any decorators and hooks."""
    inner = inspect.unwrap(function)
    return inner.__code__ if inspect.isfunction(inner) else None

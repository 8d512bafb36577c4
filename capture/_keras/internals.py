"""Every use of the private modules and attributes of Keras 3 and tf-keras. `test_internals.py` tests each.

Nothing here imports a Keras that the user has not.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FrameType
from typing import Any

import tensorflow as tf

from capture._core.nests import Nest
from capture._hooks.attributes import Hooks, Original
from capture._keras import modules
from capture._keras.overrides import held, wrapped
from capture._keras.types import Layer, Loss, Model, Optimizer, Variable
from capture._tf.frames import FrameTest, TraceContext
from capture._tf.internals import ConcreteFunction, Value, function_of, with_autograph

FLAVORS = ("keras", "tf_keras")
Attribute = tuple[Any, str]  # a class or module, and the name of a function in it


@dataclass(frozen=True)
class KerasFlavor:
    """Where Keras 3 or tf-keras keeps what `capture` hooks."""

    api: Any  # the public package
    trainer: Any  # the class that has `fit` and `make_train_function`
    symbolic: Any  # the class of symbolic tensors
    optimizers: list[Attribute]  # each way in for gradients
    scaling_optimizers: list[Attribute]  # the same, of those that may skip a step
    loss_scalers: list[Attribute]  # each way to scale a loss
    rnn: Attribute  # the loop over time steps
    loss_reduction: Attribute  # gets the weighted losses as its first argument
    idle: list[Attribute]  # from which Keras calls a layer's `_IDLE_METHODS`, or runs it in their place

    @functools.cached_property
    def idle_code(self) -> set[CodeType | None]:
        return {_code_of(getattr(*attribute)) for attribute in self.idle}

    @functools.cached_property
    def rnn_code(self) -> CodeType | None:
        return _code_of(getattr(*self.rnn))

    @property
    def build(self) -> Attribute:
        """Runs between a layer's building and its first call."""
        return self.api.layers.Layer, "_maybe_build"

    @property
    def is_legacy(self) -> bool:
        return bool(self.api.__name__ == "tf_keras")


def flavor(name: str) -> KerasFlavor | None:
    """A Keras that has been imported, unless it is Keras 3 on another backend."""
    api = sys.modules.get(name)
    if api is None or not hasattr(api, "Model") or api.backend.backend() != "tensorflow":
        return None
    return _flavor(name)


@functools.cache
def _flavor(name: str) -> KerasFlavor:
    def private(path: str) -> Any:
        return importlib.import_module(f"{name}.src.{path}")

    api = sys.modules[name]
    idle = [(api.layers.Layer, method) for method in ("_maybe_build", "_set_mask_metadata")]
    if name == "tf_keras":
        scaling = private("mixed_precision.loss_scale_optimizer")
        scalers = (scaling.LossScaleOptimizer, scaling.LossScaleOptimizerV3)
        optimizers = (api.optimizers.Optimizer, api.optimizers.legacy.Optimizer)
        return KerasFlavor(
            api,
            api.Model,
            private("engine.keras_tensor").KerasTensor,
            [(optimizer, "apply_gradients") for optimizer in optimizers],
            [(scaler, "apply_gradients") for scaler in scalers],
            [(scaler, "get_scaled_loss") for scaler in scalers],
            (private("backend"), "rnn"),
            (private("utils.losses_utils"), "reduce_weighted_loss"),
            [*idle, (api.layers.Layer, "_infer_output_signature")],
        )
    classes = (private("optimizers.base_optimizer").BaseOptimizer, api.optimizers.LossScaleOptimizer)
    backend = private("backend")
    return KerasFlavor(
        api,
        next(base for base in api.Model.__mro__ if "make_train_function" in vars(base)),
        api.KerasTensor,
        [(classes[0], "apply")],
        [(classes[1], "apply")],
        [(optimizer, "scale_loss") for optimizer in classes],
        (backend.rnn if inspect.ismodule(backend.rnn) else backend, "rnn"),
        (private("losses.loss"), "reduce_values"),
        [*idle, (api.Model, "_symbolic_build"), (backend, "compute_output_spec")],
    )


def flavors() -> list[KerasFlavor]:
    return [found for found in map(flavor, FLAVORS) if found is not None]


def flavor_of(thing: Any) -> KerasFlavor | None:
    """The Keras of a layer or a symbolic tensor."""
    return next((one for one in flavors() if isinstance(thing, (one.api.layers.Layer, one.symbolic))), None)


def on_other_backend() -> Any | None:
    """The public package of Keras 3, if it has been imported and doesn't run on TensorFlow."""
    api = sys.modules.get("keras")
    return api if hasattr(api, "Model") and flavor("keras") is None else None


def model_savers(flavor: KerasFlavor) -> list[Attribute]:
    """The functions that write Keras's own kinds of checkpoint, whichever call or callback asks for one."""
    name = flavor.api.__name__
    files = importlib.import_module(f"{name}.src.saving.saving_lib")
    old = "saving.legacy.hdf5_format" if flavor.is_legacy else "legacy.saving.legacy_h5_format"
    h5 = importlib.import_module(f"{name}.src.{old}")
    return [(files, "save_model"), (files, "save_weights_only"), (h5, "save_weights_to_hdf5_group")]


def backup_savers(flavor: KerasFlavor, callbacks: Nest) -> list[Attribute]:
    """The method with which each `BackupAndRestore` among these callbacks saves."""
    kinds = flavor.api.callbacks
    given = callbacks.callbacks if isinstance(callbacks, kinds.CallbackList) else tf.nest.flatten(callbacks)
    name = "_backup" if flavor.is_legacy else "_save_model"
    return [(one, name) for one in given if isinstance(one, kinds.BackupAndRestore)]


# Why a layer is running

#: The methods of a layer that, by Keras's contract, run other layers only to build them or for a shape or a mask.
_IDLE_METHODS = ("build", "compute_output_spec", "compute_output_shape", "compute_mask")


@functools.lru_cache(maxsize=4096)
def frame_test(module: str, code: CodeType) -> FrameTest | None:
    """How to tell, from a frame of this code, that Keras runs a layer for something other than its result."""
    if code is attention_scores.__code__:
        return lambda _: TraceContext.IDLE
    for keras in flavors():
        if code is keras.rnn_code:
            return _rnn_pass
        saves = module.startswith((f"{keras.api.__name__}.src.export.", f"{keras.api.__name__}.src.saving."))
        if saves or code in keras.idle_code or _is_idle_method(keras.api.layers.Layer, code):
            return lambda _: TraceContext.IDLE
    return None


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


def is_idle() -> bool:
    """Whether Keras is running this code for something other than its result.

    `FrameClassifier` can't tell that inside `unrecorded`, where it takes all code for idle.
    """
    tests = (
        (frame_test(function_of(frame)[0], frame.f_code), frame) for frame, _ in traceback.walk_stack(None)
    )
    return any(test is not None and test(frame) is TraceContext.IDLE for test, frame in tests)


def _rnn_pass(frame: FrameType) -> TraceContext:
    """Before its loop, `rnn` runs the cell once to learn the shape of its output."""
    names = frame.f_locals
    return (
        TraceContext.IDLE
        if "input_time_zero" in names and "output_time_zero" not in names
        else TraceContext.REAL
    )


# Tensors, variables and layers


def is_symbolic(value: Nest) -> bool:
    return type(value).__name__.endswith("KerasTensor")


def unwrapped(value: Nest) -> Any:
    """The `tf.Variable` inside a Keras variable, which mixed precision would otherwise cast. Else `value`."""
    if isinstance(value, tf.Tensor):
        return value
    if type(value).__name__ == "AutoCastVariable":
        return value._variable
    return value._value if type(value).__module__.startswith("keras.") and hasattr(value, "_value") else value


def carry_over(old: Value, new: Value) -> Any:
    """Gives `new` all that Keras reads off `old`: its mask, and the logits behind a softmax."""
    if isinstance(old, tf.Tensor):
        if tf.is_symbolic_tensor(old) and old.op.type in ("Softmax", "Sigmoid"):
            new._keras_logits = old.op.inputs[0]
        for name in ("_keras_mask", "_keras_logits"):
            if hasattr(old, name):
                setattr(new, name, getattr(old, name))
    return new


def carry_mask(old: Value, new: Value) -> Value:
    if isinstance(new, tf.Tensor) and hasattr(old, "_keras_mask"):
        new = tf.identity(new)  # it may be a tensor of the user's
        new._keras_mask = old._keras_mask
    return new


def sublayers(layer: Layer) -> list[Any]:
    if modules.is_module(layer):
        return modules.submodules(layer)
    return list(layer._flatten_layers(include_self=False, recursive=False))


def nested_layers(layer: Layer) -> list[Any]:
    """The layer, and those inside it at any depth."""
    if not modules.is_module(layer):
        return list(layer._flatten_layers())
    found = {id(layer): layer}
    waiting = [layer]
    for parent in waiting:
        waiting += [found.setdefault(id(part), part) for part in sublayers(parent) if id(part) not in found]
    return waiting


def own_variables(layer: Layer) -> list[Any]:
    """The weights and seeds of the layer itself, without those of its sublayers and metrics."""
    if modules.is_module(layer):
        return modules.variables(layer)
    if hasattr(layer, "_trainable_weights"):
        generator = getattr(getattr(layer, "_random_generator", None), "_generator", None)
        seeds = [] if generator is None else [generator.state]
        weights = [*layer._trainable_weights, *layer._non_trainable_weights, *seeds]
        return [weight for weight in weights if not hasattr(weight, "get_tensors")]  # as a vocabulary has
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]


def trainable_variables(layer: Layer) -> list[Any]:
    """Those of its own that an optimizer trains, or would if nothing were frozen."""
    if modules.is_module(layer):
        return [variable for variable in modules.variables(layer) if variable.trainable]
    if hasattr(layer, "_trainable_weights"):
        # tf-keras files the weights that a frozen layer makes with the non-trainable ones.
        unfrozen = [v for v in layer._non_trainable_weights if getattr(v, "trainable", False)]
        return [*layer._trainable_weights, *unfrozen]
    return list(layer._trainable_variables)


def freezable_variables(layer: Layer) -> list[Any]:
    """Those that have a `TRAINABLE` flag beside their layer's."""
    return (
        [] if hasattr(layer, "_trainable_weights") or modules.is_module(layer) else trainable_variables(layer)
    )


#: The attribute behind `trainable`, which unlike that can be set for one layer alone.
TRAINABLE = "_trainable"


def is_trainable(owner: Any) -> bool:
    return bool(getattr(owner, TRAINABLE))


def handle_ids(variable: Variable) -> list[int]:
    """The `id` of its handle on each replica."""
    inner = unwrapped(variable)
    copies = getattr(inner, "_values", None) or [inner]
    return [id(copy._handle) for copy in copies if hasattr(copy, "_handle")]


def handles_below(layer: Layer) -> set[int]:
    return {
        handle
        for part in nested_layers(layer)
        for variable in own_variables(part)
        for handle in handle_ids(variable)
    }


def is_a(layer: Layer, kind: str) -> bool:
    """Whether it is of that stock class of either Keras."""
    return any(isinstance(layer, getattr(one.api.layers, kind)) for one in flavors())


def rnn_cells(layers: Iterable[Layer]) -> dict[int, tuple[Layer, Layer]]:
    """By its `id`, each layer inside a recurrent one of these, and that one."""
    return {id(cell): (cell, rnn) for rnn in layers if is_a(rnn, "RNN") for cell in nested_layers(rnn)[1:]}


def is_metric(thing: object) -> bool:
    """A tf-keras metric is a layer."""
    return any(isinstance(thing, one.api.metrics.Metric) for one in flavors())


def is_built(layer: Layer) -> bool:
    """Nothing tells whether a module has made all its variables."""
    return bool(getattr(layer, "built", False))


def owner_of(target: object) -> Layer | None:
    """The layer or module itself, or that of which it is a method."""
    function = getattr(target, "python_function", target)
    weak = getattr(getattr(target, "__wrapped__", None), "__self__", None)  # as a `tf.function` holds it
    owners = (target, getattr(function, "__self__", None), weak, getattr(weak, "target", None))
    return next((one for one in owners if is_layer(one) or modules.is_module(one)), None)


def layers_downstream(model: Model) -> Iterator[Any]:
    """Every layer that was applied to a functional model's inputs, whether or not it reaches an output."""
    functional = "_inputs" in vars(model) or "_nested_inputs" in vars(model)
    waiting = [tensor._keras_history[0] for tensor in (model.inputs if functional else ())]
    seen = set(map(id, waiting))
    while waiting:
        for node in waiting.pop()._outbound_nodes:
            layer = node.operation if hasattr(node, "operation") else node.layer
            if id(layer) not in seen:
                seen.add(id(layer))
                waiting.append(layer)
                yield layer


# Training


def steps_per_call(model: Model) -> tuple[int, bool]:
    """The most steps that the next call of the model's step function runs, and whether Keras may change that."""
    if not hasattr(model, "autotune_steps_per_execution"):
        return int(model.steps_per_execution or 1), False
    steps = 1 if model._steps_per_execution is None else int(model._steps_per_execution.numpy())
    tuned = bool(model.autotune_steps_per_execution)  # by another thread, at any time
    return steps * (1 + tuned), tuned


def parts_of_step_function(model: Model, function: ConcreteFunction) -> tuple[list[Any], list[CellType]]:
    """The `tf.function`s in what `make_train_function` or its kin made, and where Keras 3 holds the step in it."""
    legacy = hasattr(model, "_trainable_weights")
    functions, cells, waiting, seen = [], {}, [function], set()
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tf.types.experimental.PolymorphicFunction):
            functions.append(part)
            waiting.append(part.python_function)
        elif inspect.isfunction(part):
            for name, cell in zip(part.__code__.co_freevars, part.__closure__ or (), strict=True):
                if name == "step_function" and not legacy:
                    cells[id(cell)] = cell
                else:
                    with contextlib.suppress(ValueError):  # the cell is empty
                        waiting.append(cell.cell_contents)
    return functions, list(cells.values())


def has_coordinator(model: Model) -> bool:
    return getattr(model, "_cluster_coordinator", None) is not None


def updates_so_far(model: Model) -> int | None:
    """The count of the model's optimizer, if it has one that is up to date. Reading it waits for the device."""
    count = getattr(getattr(model, "optimizer", None), "iterations", None)
    return None if count is None or has_coordinator(model) else int(count.numpy())


def loss_scale(optimizer: Optimizer) -> Any:
    """The scale that this optimizer puts on a loss now, or `None`."""
    if hasattr(optimizer, "get_scaled_loss"):
        return optimizer.loss_scale
    if hasattr(optimizer, "inner_optimizer"):
        scale = unwrapped(optimizer.dynamic_scale) if optimizer.built else optimizer.initial_scale
        return tf.cast(tf.convert_to_tensor(scale), tf.float32)  # a cast alone may return the variable itself
    return getattr(optimizer, "loss_scale_factor", None)


def has_compiled_loss(model: Model) -> bool:
    return bool(getattr(model, "loss", None))


def compiled_losses(model: Model) -> list[tuple[Any, Any]]:
    """Each loss that the model was compiled with, and its weight or `None`. Empty until a loss is first computed."""
    compiled = getattr(model, "_compile_loss", None)
    if compiled is not None:
        return [(one.loss, one.loss_weights) for one in compiled._flat_losses or ()]
    compiled = getattr(model, "compiled_loss", None)
    if compiled is None or not getattr(compiled, "_built", False):
        return []
    return [
        pair for pair in zip(compiled._losses, compiled._loss_weights, strict=True) if pair[0] is not None
    ]


@contextlib.contextmanager
def unfused(layer: Layer) -> Iterator[None]:
    """Makes an LSTM or GRU run its cell, where it would use one fused kernel that shows no states."""
    with contextlib.ExitStack() as stack:
        if "use_cudnn" in vars(layer):
            stack.enter_context(held(layer, "use_cudnn", lambda _: False))
        if "_could_use_gpu_kernel" in vars(layer):
            fused = stack.enter_context(held(layer, "_could_use_gpu_kernel", lambda _: False))
            if fused and layer.dropout:
                # tf-keras's fused path draws a mask for each time step, and its cell one for the sequence.
                stack.enter_context(wrapped(layer, "call", functools.partial(_drop_inputs, layer)))
                stack.enter_context(
                    wrapped(layer.cell, "get_dropout_mask_for_cell", lambda *_, **__: [1] * 4)
                )
        yield


def _drop_inputs(layer: Layer, call: Original, inputs: Nest, *args: object, **kwargs: object) -> Any:
    training = inspect.signature(call).bind(inputs, *args, **kwargs).arguments.get("training")
    sequences, *states = inputs if isinstance(inputs, list | tuple) else [inputs]
    layer.reset_dropout_mask()
    masks = layer.get_dropout_mask_for_cell(
        sequences, training, count=layer.cell.kernel.shape[1] // layer.units
    )
    dropped = sequences if masks is None else sequences * masks[0]
    return call([dropped, *states] if states else dropped, *args, **kwargs)


def attention_method(layer: Layer) -> str | None:
    """The name of the layer's method that returns its output and its attention scores."""
    return next((name for name in ("_compute_attention", "_apply_scores") if hasattr(layer, name)), None)


def attention_scores(
    layer: Layer, method: Callable[..., Any], arguments: inspect.BoundArguments, result: Any
) -> Any:
    """The scores before dropout, given what the layer's `attention_method` returned for these arguments."""
    scores = result[1] if isinstance(result, tuple) and len(result) == 2 else None
    dropped = (
        method.__name__ == "_apply_scores"
        and layer.dropout
        and arguments.arguments.get("training") is not False
    )
    if scores is not None and not dropped:
        return scores
    # The fused path makes no scores. Running the other beside it leaves the layer's output as it was.
    for name, value in (("training", False), ("return_attention_scores", True)):
        if name in arguments.signature.parameters:
            arguments.arguments[name] = value
    with (
        held(layer, "_flash_attention", lambda _: False),
        held(layer, "_return_attention_scores", lambda _: True),
    ):
        result = method(*arguments.args, **arguments.kwargs)
    return result[1] if isinstance(result, tuple) and len(result) == 2 else None


def optimized(optimizer: Optimizer) -> list[Any]:
    """The variables that a Keras 3 optimizer updates when it is given only gradients."""
    inner: Optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(inner._trainable_variables)


def slots(optimizer: Optimizer, variables: Sequence[Variable]) -> list[dict[str, Variable]]:
    """For each of these unwrapped variables, the optimizer's state for it, by name."""
    inner: Optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    found: list[dict[str, Variable]] = [{} for _ in variables]
    if hasattr(inner, "_inner_optimizers"):  # a MultiOptimizer, which gives each variable to one of them
        for one in inner._inner_optimizers:
            found = [own | more for own, more in zip(found, slots(one, variables), strict=True)]
        return found
    if hasattr(inner, "get_slot_names"):  # tf-keras's legacy optimizers
        for own, variable in zip(found, variables, strict=True):
            for name in inner.get_slot_names():
                with contextlib.suppress(KeyError):
                    own[name] = inner.get_slot(variable, name)
        return found
    # The others have a list for each kind of slot, in the order of the variables that they were built for.
    legacy = hasattr(inner, "_index_dict")
    weights = [] if legacy else getattr(inner, "_trainable_variables", [])
    places = inner._index_dict if legacy else {id(unwrapped(v)): place for place, v in enumerate(weights)}
    state = {id(unwrapped(variable)) for variable in inner._variables}
    lists = {name: each for name, each in vars(inner).items() if isinstance(each, list | dict)}
    del lists["_variables"]
    for own, variable in zip(found, variables, strict=True):
        if (place := places.get(inner._var_key(variable) if legacy else id(variable))) is None:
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


def wraps_losses(loss: Loss) -> bool:
    return hasattr(loss, "_flat_losses")


def overrides_call(loss: Loss) -> bool:
    """Whether its class has a `__call__` of the user's, where a loss usually has only `call`."""
    owner = next((base for base in type(loss).__mro__ if "__call__" in vars(base)), None)
    return owner is not None and owner.__module__.partition(".")[0] not in FLAVORS


def split_gradients(
    flavor: KerasFlavor, args: Sequence[Nest], kwargs: dict[str, Nest]
) -> tuple[list[Value], list[Variable] | None, Callable[[Sequence[Value]], tuple[Nest, Nest]]]:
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


# Replay


def is_layer(thing: object) -> bool:
    return flavor_of(thing) is not None and not is_symbolic(thing) and not is_metric(thing)


def owns(layer: Layer, handle: int | None) -> bool:
    return any(handle in handle_ids(variable) for variable in own_variables(layer))


def is_loss_scale(variable: tf.Variable) -> bool:
    return variable.name.rpartition("/")[2].partition(":")[0] in ("dynamic_scale", "current_loss_scale")


def build_for_training(model: Model, data: Nest) -> None:
    """What `fit` does before it traces the step."""
    model._assert_compile_was_called() if hasattr(model, "_is_compiled") else model._assert_compile_called(
        "replay"
    )
    if hasattr(model, "_maybe_symbolic_build"):
        model._maybe_symbolic_build(data_batch=data)


def train_step(model: Model, data: Nest) -> Nest:
    """As `fit` calls it. tf-keras runs AutoGraph on it, with the layers frozen as they were at `compile`."""
    if not hasattr(model, "_is_compiled"):
        return model.train_step(data)
    with importlib.import_module("tf_keras.src.engine.training_utils").RespectCompiledTrainableState(model):
        return (model.train_step if tf.executing_eagerly() else with_autograph(model.train_step))(data)


def show_whole_tracebacks(hooks: Hooks) -> None:
    """Keras and TensorFlow otherwise take their own frames out."""
    for switches in (tf.debugging, *(one.api.config for one in flavors() if not one.is_legacy)):
        if switches.is_traceback_filtering_enabled():
            switches.disable_traceback_filtering()
            hooks.on_restore(switches.enable_traceback_filtering)

"""What `capture` needs of the framework that computes. `capture._tf` and `capture._jax` implement it.

`Backend` works with no session, since `tap`, `peek` and `patch` do. `Recorder` is a back end's part in one session.

`_keras` decides what to record and under which name, by hooks that are the same on every back end: a layer's call, a
loss's call, an optimizer's `apply` and `fit`. The back end hooks the step functions, whose form is its own, and tells
the session's `Watchers` of each step and of each loss that is differentiated.
It hands what it has recorded to the `Drain`.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from capture._core.description import Shape
    from capture._core.nests import Nest
    from capture._core.record import Array, Ragged, Sparse
    from capture._core.spec import CallbackGroup, TapSpec
    from capture._hooks.attributes import Hooks, Original
    from capture._hooks.features import Features
    from capture._runtime import Runtime
    from capture._store.replay import Share

#: One of the back end's tensors, with or without a value yet.
Tensor: TypeAlias = Any
#: A compiled function, such as a `tf.function`.
Function: TypeAlias = Any
#: These are classes of `steps`, `_keras` and `_replay`, which import this module.
Stepper: TypeAlias = Any
Checkpoints: TypeAlias = Any
StepKeeper: TypeAlias = Any
Rerun: TypeAlias = Any
Watchers: TypeAlias = Any
Patch: TypeAlias = Any

#: By Keras's name for each back end, the module that has its `BACKEND`. Only that imports the framework.
MODULES = {"tensorflow": "capture._tf.backend", "jax": "capture._jax.backend"}
#: So that every back end takes the same samples and tells examples apart by the same sums. With no offset, each
#: sampled row could be the first token of a text or the corner of an image.
SAMPLE_OFFSET, PROJECTION_TURNS = 7919, (1.0, 5**0.5)


@functools.cache
def name() -> str:
    """This process's back end: that of Keras, or with no Keras, of the framework that the program has imported."""
    keras = sys.modules.get("keras")
    chosen = keras.backend.backend() if keras and hasattr(keras, "Model") else os.environ.get("KERAS_BACKEND")
    only_jax = not chosen and "jax" in sys.modules and "tensorflow" not in sys.modules
    return "jax" if chosen == "jax" or only_jax else "tensorflow"


@functools.cache
def current() -> Backend:
    found: Backend = importlib.import_module(MODULES[name()]).BACKEND
    return found


@dataclass(frozen=True)
class TappedValue:
    """One tensor or variable to tap."""

    spec: TapSpec
    value: Tensor
    transform: Callable[[Tensor], Tensor] | None = None
    gradient_only: bool = False
    optional: bool = False  # no cause for complaint if it never gives a record


class WeightedLoss(NamedTuple):
    """What a Keras loss is about to reduce to one number."""

    values: Tensor
    sample_weight: Tensor | None
    reduction: str
    loss_weight: float | None = None


class Op(NamedTuple):
    """What made a tensor, as far as that tells how a loss compares outputs with targets."""

    #: One of the kind "same" keeps the values of its first input, and one of "shape" uses none of them.
    kind: Literal["difference", "product", "crossentropy", "same", "shape", "other"]
    inputs: Sequence[Tensor]
    #: The files and lines that led to it, innermost first. They are worked out only for the op that is found.
    places: Callable[[], Sequence[tuple[str, int]]]
    #: Keras's name for the crossentropy.
    loss: str | None = None


class Comparison(NamedTuple):
    """The op of a loss at which a model's output meets a tensor that was not computed from it."""

    output: Tensor
    target: Tensor
    #: The layer's output, if `output` has its very values.
    origin: Tensor | None
    #: Keras's name for the loss, if the op is a crossentropy of logits.
    loss: str | None
    #: The shape of its result, if it broadcasts the two against each other.
    broadcast: Shape | None
    #: The files and lines that led to it, innermost first.
    places: Sequence[tuple[str, int]]


class Backend(Protocol):
    #: What a step raises when it finds no batch left.
    end_of_data: type[Exception]
    #: Whether Keras's fused attention computes its softmax without any of `softmaxes`.
    fuses_softmax: bool

    # Values

    def is_tensor(self, value: object) -> bool:
        """Whether it is a tensor or a variable that can be recorded."""

    def is_variable(self, value: object) -> bool: ...

    def dense_shape(self, value: object) -> Shape | None:
        """The shape of a plain tensor of real numbers whose rank is known. For anything else, `None`."""

    def variable(self, value: Any) -> Any:
        """For any wrapper of a variable, the one object that stands for it in every step. Else `value`."""

    def primal(self, value: Any) -> Any:
        """For a tensor that is being differentiated, the one object that stands for it afterwards too."""

    def as_tensor(self, value: Any) -> Tensor:
        """A variable's value at this point of the step, or a copy of an array or of numbers."""

    def as_array(self, value: Tensor) -> Array | Ragged | Sparse: ...

    def when_computed(
        self, value: Tensor, when: object, receive: Callable[[Array | Ragged | Sparse], object]
    ) -> None:
        """Under `run_eagerly`, gives `receive` the value if a tap's `when` holds."""

    def tap(
        self, tapped: Sequence[TappedValue], when: bool | Tensor, group: CallbackGroup | None, *, nested: bool
    ) -> list[Tensor]:
        """Checks the values, records them if a session is open, and returns what to go on with in place of each.

        They are `nested` if the user gave them in a dict, list or tuple.
        """

    def condition(self, name: str, when: object) -> bool | Tensor:
        """A tap's `when`, checked, and as a Python bool if its value is known."""

    def replace(self, name: str, value: Nest, change: Callable[[Nest], Nest]) -> Nest:
        """`change(value)`, which is refused unless it has the value's structure, shapes and dtypes."""

    def on_gradient(self, value: Tensor, visit: Callable[[Tensor], Tensor], *, changes: bool) -> Tensor:
        """`value`, such that `visit(gradient)` flows back in place of its gradient."""

    # What Keras computes in another way on each back end

    def is_unconnected(self, gradient: Tensor | None) -> bool:
        """Whether this is what the framework gives as the gradient of a weight that no path leads back to."""

    def unscaled(self, gradient: Tensor, loss_scale: Tensor | None) -> Tensor: ...

    def sample(self, value: Tensor, width: int, rows: int, columns: int) -> Tensor:
        """In float32, some rows and columns from all over the value, taken as rows of this width."""

    def sample_weights(self, weights: Tensor, value: Tensor, width: int, rows: int) -> Tensor:
        """A column with the weight of each row that `sample` takes of the value. `weights` has its first axes."""

    def projections(self, values: Sequence[Tensor], examples: int) -> Tensor:
        """For each of the first examples, two fixed weighted sums of all its elements, which tell it from others."""

    def example_losses(self, losses: Sequence[WeightedLoss]) -> Tensor:
        """The loss of each example over a model's outputs. Its mean is the total, or its sum if Keras sums them all."""

    def rnn_with_states(self, rnn: Original, args: Nest, kwargs: Nest) -> tuple[Nest, list[Tensor]]:
        """What Keras's `rnn(*args, **kwargs)` returns, and each state as `(example, time, ...)`."""

    def softmaxes(self) -> list[tuple[object, str]]:
        """The functions that Keras's softmax comes down to, each as a module and a name."""

    # Models and functions that are not Keras's

    def is_module(self, thing: object) -> bool: ...

    def members(self, module: Any) -> list[Any]:
        """All that a module's attributes hold, in order."""

    def is_function(self, target: object) -> bool: ...

    def owner_of(self, target: object, caller: str) -> object:
        """The object of which it is a method, compiled or not, or `None`. It refuses one that has no Python code."""

    # Tracing

    def is_tracing(self) -> bool:
        """Whether this thread is tracing a function, and not running it."""

    def is_taping(self) -> bool:
        """Whether what this thread computes now may be differentiated."""

    def as_users(self, function: Original) -> Original:
        """A function of the user's, to be called from a hook, such that it is traced as it would be with no hook."""

    def is_generated(self, file: str) -> bool:
        """Whether the framework wrote this file of code, as it does when it converts a function of the user's."""

    def no_gradient(self) -> AbstractContextManager[object]:
        """Around computations of ours that no backward pass is to see."""

    def unrecorded(self, function: Callable[[], Nest]) -> Nest:
        """Calls it such that no tap in it records."""

    def note_rewrite(self, redo: Callable[[], AbstractContextManager[object]]) -> None:
        """Says that we have changed the ops that are being traced. Under `redo`, another trace gets the same ops."""

    def run_eagerly(self, hooks: Hooks) -> None:
        """Has the compiled functions that this thread calls run as Python."""

    def apply_patch(self, hooks: Hooks, patch: Patch) -> None:
        """Has this thread's calls of compiled functions run with the patch, and leaves their own traces unpatched."""

    def is_patched(self, patch: Patch) -> bool:
        """Whether the patch applies to the code that is now running or being traced."""

    # Sessions

    def identity(self) -> tuple[int, int, str | None]:
        """This process's number among the workers, their count, and a name for the job if there is one."""

    def in_strategy(self) -> bool:
        """Whether this thread may be a replica's, which has no step of its own."""

    def recorder(self, runtime: Runtime) -> Recorder: ...

    def rerun(self, target: object, example: Share, *, compiled: bool, trains: bool) -> Rerun:
        """The user's model or function, ready to run kept steps. `_replay/backend.py` has what that needs.

        `compiled` tells whether XLA ran the job's step. A model's own setting may depend on this machine's devices.
        """

    def hook_disabled(self, hooks: Hooks) -> None:
        """What a session does that a program may rely on under `CAPTURE_DISABLE` too."""


class Recorder(Protocol):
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
        """Hooks the framework. There is a `keeper` in a session with `replay=`."""

    def hook_keras(self, name: str) -> None:
        """Hooks the step functions of the Keras of this name, once that has been imported."""

    def join(self) -> None:
        """Waits for the steps that have been scheduled and have yet to run."""

    def close(self) -> None:
        """Frees its memory on the devices, after the last drain."""

    def finish(self, recorded: set[str]) -> None:
        """After a clean end, tells `ExpectedTaps` of the taps that it knows to have been missed."""

    # For watches

    def add_watch(self, mark: object) -> None:
        """Has functions traced again if they lack a new watch, for which `mark` stands."""

    def wants_watches(self) -> bool:
        """Whether the code that is now running or being traced is to get the watches' taps."""

    def begin_model_call(self) -> None:
        """An outermost layer is being called. Outside any step, that call stands for one."""

    def once_a_step(self, names: frozenset[str], tap: Callable[[AbstractSet[str]], None]) -> None:
        """Calls `tap` with those of these names that this replica's step has not tapped yet, if there are any."""

    def keras_step(self) -> AbstractContextManager[object]:
        """Around one replica's `train_step`, `test_step` or `predict_step`."""

    def written_before(self, data: Nest) -> Nest:
        """`data`, which can't be used until the taps so far are written, in case it makes the step fail."""

    def set_origin(self, output: Nest, model: object | None) -> None:
        """Notes the output of a watched model, or with `None`, that of a layer which is not watched."""

    def origin_of(self, value: Nest) -> int | None:
        """The `id` of the latest model whose output it was computed from, or `None` if that can't be told."""

    def follow_ops(self) -> None:
        """Has this thread's eager ops noted from now on, which `maker_of` needs."""

    def stop_following_ops(self) -> None: ...

    def maker_of(self, value: Tensor) -> Op | None:
        """`None` if it is an input, or that can't be told."""

    # For optimizers

    def in_replica(self) -> bool:
        """Whether this is one replica's code, and not code that merges the replicas' gradients."""

    def scaled(
        self, loss: Tensor, scaled: Tensor, scale: Callable[[], Tensor | None], *, dynamic: bool
    ) -> Tensor:
        """Notes that an optimizer has scaled a loss, and returns what to go on with."""

    def skipped(self, overflowed: Tensor) -> None:
        """Notes whether a loss scaler has skipped its step for an overflow."""

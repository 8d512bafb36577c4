"""Goes around each call of a function in a session with `replay=`, and copies the state when that is due."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import tensorflow as tf

from capture._core.errors import CaptureError
from capture._core.nests import Nest
from capture._core.replay import Sums, VariableState
from capture._hooks.attributes import Original
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.drain import Drain
from capture._runtime.stages import replay
from capture._runtime.stages.replay import StepKeeper, Window
from capture._runtime.steps import StepClock, StepSpan
from capture._tf import internals, step_state
from capture._tf.calls import Calls
from capture._tf.frames import FrameClassifier, TraceContext
from capture._tf.internals import ConcreteFunction, Tensor
from capture._tf.replay_taps import HandWrittenStep
from capture._tf.retracing import Retraces
from capture._tf.step_state import Usage
from capture._tf.trace import Trace

#: A variable of up to this many elements that is changed between steps is held with the next batch.
_SMALL = 4096
_OFTEN = 8  # copies in a row, each for one step, of which the user is told
_COSTLY = (
    "replay= is copying all variables before every call of the step, which is slow, because a step has several calls "
    "or other code changes large variables between them. Make each step one call of one tf.function."
)
_NO_BATCH = (
    "Steps of {name!r} can't be kept for replay, because {cause}. Pass it the batch as tensors, and let it reach the "
    "model from outside."
)
_NO_TAPS = (
    "Steps of Keras can't be kept for replay here. Their function was traced earlier in another state, or a parameter "
    "server's workers run it. Call `compile` again inside the session, and use another strategy."
)
_NO_STEP = (
    "replay= had no training step to follow. It needs `fit` or `train_on_batch` without run_eagerly, or a tf.function "
    "that uses variables and is called inside `capture.step()`."
)


@dataclass
class _Step:
    """A concrete function that runs training steps."""

    #: The same for the traces of one function.
    identity: tuple[object, ...]
    variables: list[tf.Variable]
    unreproducible: list[str]
    compiled: bool
    by_hand: HandWrittenStep | None


@dataclass(eq=False)
class ReplayRecorder:
    _keeper: StepKeeper
    _clock: StepClock
    _frames: FrameClassifier
    _calls: Calls
    _retraces: Retraces
    _drain: Drain
    _diagnostics: Diagnostics
    _is_loss_scale: Callable[[tf.Variable], bool]
    #: The model or `tf.function` of the step at fault, or else of the latest.
    target: object = None
    _usages: weakref.WeakKeyDictionary[ConcreteFunction, Usage] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _steps: weakref.WeakKeyDictionary[ConcreteFunction, _Step | None] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _identity: tuple[object, ...] = ()  # of the present window's function
    _changed: set[int] = field(default_factory=set)  # indexes of the variables that other code has written
    _last: int = 0  # the first step of the latest call
    _held: int = 0  # steps in the window, at most
    _brief: int = 0  # windows in a row that other code cut short

    @property
    def fault(self) -> int | None:
        return self._keeper.fault

    @property
    def workers(self) -> int:
        return self._keeper.context.workers

    def call(
        self, run: Original, function: ConcreteFunction, inputs: list[Tensor], captures: list[Tensor]
    ) -> Nest:
        if not tf.executing_eagerly():
            return run(function, inputs, captures)
        span = self._clock.here.steps
        step = self._step(function, span) if span is not None and span.mode == "train" else None
        if step is None or span is None:
            self._note_writes(*self._usage(function).written)
            return run(function, inputs, captures)
        self._prepare(step, span)
        by_hand = step.by_hand
        for replica, (group, places) in enumerate(by_hand.batches if by_hand else ()):
            self._calls.hand(span, replica, group, [inputs[place] for place in places] or [tf.constant(0)])
        try:
            results = run(function, inputs, captures)
        except Exception as error:
            if not isinstance(error, CaptureError | Warning | tf.errors.OutOfRangeError):
                with self._drain.caught_up():
                    self._keeper.keep_raised(range(span.first, span.first + span.planned))
                self._keeper.writer.wait()
            raise
        if by_hand:
            flat = [leaf for leaf in tf.nest.flatten(results, expand_composites=True) if leaf is not None]
            numbers = [flat[place] for place in by_hand.result_places]
            self._calls.hand(
                span, 0, by_hand.sums, [run(by_hand.add_up, numbers, by_hand.add_up.captured_inputs)]
            )
        return results

    def write(self, op: Original, resource: Tensor, *args: object, **kwargs: object) -> object:
        """Around an op that writes a variable."""
        if tf.executing_eagerly():
            self._note_writes(id(resource))
        return op(resource, *args, **kwargs)

    def follow(self, target: object) -> None:
        if self._keeper.fault is None:
            self.target = target

    def keep_latest(self) -> int | None:
        with self._drain.caught_up():
            number = self._keeper.latest()
            if number is None:
                raise RuntimeError(f"There is no step to keep, because {_NO_STEP}")
            self._keeper.keep(number, "asked")
        self._keeper.writer.wait()
        self._diagnostics.raise_pending()
        return number if number in self._keeper.written else None

    def silences(self, recorded: set[str]) -> list[str]:
        return [] if self._keeper.windows else [_NO_STEP]

    def _note_writes(self, *handles: int) -> None:
        if self._keeper.windows:
            indexes = self._keeper.windows[-1].indexes
            self._changed.update(indexes[handle] for handle in handles if handle in indexes)

    def _usage(self, function: ConcreteFunction) -> Usage:
        if function not in self._usages:
            self._usages[function] = step_state.usage_of(function.graph.get_operations())
        return self._usages[function]

    def _step(self, function: ConcreteFunction, span: StepSpan) -> _Step | None:
        if function not in self._steps:
            if self._frames.current() is TraceContext.IDLE:
                return None
            self._steps[function] = self._describe(function, span)
        return self._steps[function]

    def _describe(self, function: ConcreteFunction, span: StepSpan) -> _Step | None:
        usage, name, by_hand = self._usage(function), function.graph.name, None
        taps = (self._retraces.choose(function).trace or Trace()).taps
        used = frozenset().union(*(spec.replay.used for spec in taps if isinstance(spec.replay, Sums)))
        if not used:
            if not usage.used or name == "initialize_variables":
                return None
            if not span.marked:
                self._diagnostics.warn(_NO_TAPS)
                return None
            try:
                used, by_hand = usage.used, HandWrittenStep(function, usage)
            except TypeError as cause:
                self._diagnostics.warn(_NO_BATCH.format(name=name, cause=cause))
                return None
        identity = name, used, frozenset(usage.written)
        return _Step(
            identity, step_state.variables_of(function, used), *step_state.inspect_ops(function), by_hand
        )

    def _prepare(self, step: _Step, span: StepSpan) -> None:
        """Begins a window if this call can't be run from the present one's state."""
        keeper, changed, self._changed = self._keeper, self._changed, set()
        broken = step.identity != self._identity or span.first <= self._last
        broken = broken or any(
            (step.variables[index].shape.num_elements() or 0) > _SMALL for index in changed
        )
        full = not broken and keeper.windows[-1].nbytes >= replay.MOST_BYTES
        listed = any(span.first + offset in keeper.listed for offset in range(span.planned))
        # These are the same on all workers, whose batches may fill their windows at different steps.
        regular = broken or listed or self._held + span.planned > replay.MOST_STEPS
        if regular or full:
            self._brief = self._brief + 1 if broken and self._held <= span.planned and span.marked else 0
            if self._brief == _OFTEN:
                self._diagnostics.warn(_COSTLY)
            self._begin_window(step, irregular=not regular)
            self._held = 0 if regular else self._held
        elif changed:
            keeper.windows[-1].assigned[span.first] = {i: step_state.read(step.variables[i]) for i in changed}
        self._last, self._held = span.first, self._held + span.planned

    def _begin_window(self, step: _Step, *, irregular: bool) -> None:
        keeper, variables = self._keeper, step.variables
        keeper.writer.wait()  # a step that is being written holds its window's copy
        with self._drain.caught_up():
            keeper.judge()
            keeper.make_room()  # first, so that there are never three large copies
            state = [
                VariableState(
                    v.name.partition(":")[0],
                    step_state.aggregation(v),
                    [_copy(t) for t in step_state.read(v)],
                )
                for v in variables
            ]
            indexes = {
                id(copy.handle): n for n, v in enumerate(variables) for copy in step_state.components(v)
            }
            scales = {n for n, variable in enumerate(variables) if self._is_loss_scale(variable)}
            keeper.windows.append(
                Window(state, indexes, scales, step.unreproducible, step.compiled, irregular)
            )
        self._identity = step.identity
        if step.by_hand:
            self.follow(internals.calling_function())


def _copy(tensor: Tensor) -> Tensor:
    return internals.as_array(tensor).copy()

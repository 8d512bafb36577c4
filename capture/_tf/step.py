"""`capture.step`, and the beginning and end of any step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, SupportsIndex, TypeVar

import tensorflow as tf

from capture._core.errors import CaptureError
from capture._core.options import disabled
from capture._core.sampling import as_mode, whole
from capture._hooks.attributes import unconverted
from capture._runtime import active
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.signals import DeferredSignals
from capture._runtime.steps import StepClock, StepSpan
from capture._tf.drain import Drain

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Stepper:
    clock: StepClock
    drain: Drain
    signals: DeferredSignals
    diagnostics: Diagnostics

    def end(self, steps: StepSpan, error: BaseException | None) -> None:
        """Ends what `clock.begin` began: one marked step, or else as many as its replicas report, if any does."""
        if active.get(Stepper) is not self:  # as in a forked child
            return
        count = max(steps.finished.values(), default=0)
        if error is None or isinstance(error, CaptureError):  # ours are raised after the step, which counts
            count = count or steps.planned
        elif steps.began and not isinstance(error, StopIteration | tf.errors.OutOfRangeError):
            count = min(count + 1, steps.planned)  # the step that was cut short may have records
        self.clock.end(steps, 1 if steps.marked else count)
        if error is None:
            if self.drain.prompt:
                with self.signals:
                    self.drain.run()
            self.diagnostics.raise_pending()


@unconverted
def step(number: SupportsIndex | None = None, mode: str = "train") -> _Step:
    """Marks one step of a hand-written loop. Keras's `fit`, `evaluate` and `predict` don't need it.

    Put it around the call of the step function, not inside that. With no session it does nothing.

    Args:
        number: The step's number. By default, one more than the last step of its mode.
        mode: `"train"`, `"eval"`, `"predict"` or `"other"`. Each mode counts its own steps.

    Returns:
        A context manager. As a decorator, `@capture.step()`, it makes each call of a function one step.

    Example:
        >>> train = tf.function(lambda x: capture.tap("x", x))
        >>> with capture.session("runs/step"):
        ...     for number in (10, 20):
        ...         with capture.step(number):
        ...             _ = train(tf.ones(2))
        >>> [record.step for record in capture.open("runs/step").records("x")]
        [10, 20]
    """
    if callable(number):  # the function would silently never run
        raise TypeError(
            "capture.step was given a function. As a decorator it needs brackets: @capture.step()."
        )
    return _Step(number, mode)


class _Step:
    """A class, since this runs on every step and a generator costs several times as much."""

    __slots__ = ("_mode", "_number", "_running")

    def __init__(self, number: SupportsIndex | None, mode: str) -> None:
        self._number, self._mode = number, mode
        self._running: tuple[Stepper, StepSpan] | None = None

    def __enter__(self) -> None:
        stepper, given, number = active.get(Stepper), self._number, None
        if stepper is None and disabled():
            return
        if tf.inside_function():
            raise RuntimeError(
                "capture.step is inside a tf.function, where it would run only once, while tracing. "
                "Put it around the call of that function."
            )
        if given is not None:
            number = whole("number", given.numpy() if hasattr(given, "numpy") else given, least=0)
        mode = as_mode("mode", self._mode)
        if stepper is None:
            return
        if stepper.clock.here.steps is not None or self._running is not None:
            raise RuntimeError(
                "capture.step is inside another step, and steps don't nest. Keep only the outer one."
            )
        self._running = stepper, stepper.clock.begin(mode, number, marked=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._running is not None:
            (stepper, steps), self._running = self._running, None
            stepper.end(steps, error)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def marked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with _Step(self._number, self._mode):
                return function(*args, **kwargs)

        return marked

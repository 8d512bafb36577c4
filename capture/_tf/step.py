"""`capture.step`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import tensorflow as tf

from capture import _active
from capture._core import options as _options
from capture._core.sampling import as_mode, whole
from capture._runtime.patches import unconverted

if TYPE_CHECKING:
    from capture._recording import Recording
    from capture._runtime.steps import Steps

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@unconverted
def step(number: int | None = None, mode: str = "train") -> _Step:
    """Marks one step of a hand-written loop: `with capture.step():` goes around the call of the step function.

    Without `number`, a step follows the last one of its `mode`. With no session this does nothing.
    """
    if callable(number):  # the function would silently never run
        raise TypeError(
            "capture.step was given a function. As a decorator it needs brackets: @capture.step()."
        )
    return _Step(number, mode)


class _Step:
    """A class, since this runs on every step and a generator costs several times as much."""

    __slots__ = ("_mode", "_number", "_running")

    def __init__(self, number: Any, mode: str) -> None:
        self._number, self._mode = number, mode
        self._running: tuple[Recording, Steps] | None = None

    def __enter__(self) -> None:
        recording, number = _active.recording, self._number
        if recording is None and _options.disabled():
            return
        if tf.inside_function():
            raise RuntimeError(
                "capture.step is inside a tf.function, where it would run only once, while tracing. "
                "Put it around the call of that function."
            )
        if number is not None:
            number = whole("number", number.numpy() if hasattr(number, "numpy") else number, least=0)
        mode = as_mode("mode", self._mode)
        if recording is None:
            return
        if recording.clock.here.steps is not None or self._running is not None:
            raise RuntimeError(
                "capture.step is inside another step, and steps don't nest. Keep only the outer one."
            )
        self._running = recording, recording.clock.begin(mode, number, marked=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._running is not None:
            (recording, steps), self._running = self._running, None
            recording.end_steps(steps, error)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """As a decorator, makes each call of `function` one step."""

        @functools.wraps(function)
        def marked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with _Step(self._number, self._mode):
                return function(*args, **kwargs)

        return marked

"""Tells from the call stack why the code around a tap is running.

TensorFlow and Keras also run a layer to build it, to learn a shape, to export it or to recompute it, and say so
nowhere. `tapping` and `calls` ask here, so that only the real runs give records.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

from tensorflow.python.saved_model import save_context

from capture._tf.internals import DATASET_FRAME, function_of, require, traces_dataset_loop

_Result = TypeVar("_Result")


class TraceContext(enum.Enum):
    """Why the code around a tap is running."""

    REAL = enum.auto()
    IDLE = enum.auto()  # to build or export a model, or to learn a shape or a mask
    RECOMPUTED = enum.auto()  # the second forward pass of `recompute_grad`
    DATASET = enum.auto()  # a `tf.data` function, which runs in many threads
    VECTORIZED = enum.auto()  # the body of `vectorized_map`, which is rewritten after tracing


#: Tells the context from a frame that runs a known function.
FrameTest = Callable[[FrameType], TraceContext]
_TESTS: dict[tuple[str, str], FrameTest] = {
    (__name__, "unrecorded"): lambda _: TraceContext.IDLE,
    ("tensorflow.python.ops.custom_gradient", "inner_recompute_grad"): lambda _: TraceContext.RECOMPUTED,
    DATASET_FRAME: lambda frame: TraceContext.REAL if traces_dataset_loop(frame) else TraceContext.DATASET,
    ("tensorflow.python.ops.parallel_for.control_flow_ops", "_pfor_impl"): lambda _: TraceContext.VECTORIZED,
}


def unrecorded(function: Callable[..., _Result], *args: object) -> _Result:
    """Calls `function` such that no tap in it records."""
    return function(*args)


def _idle_if(is_idle: Callable[[FrameType], bool], frame: FrameType) -> TraceContext:
    return TraceContext.IDLE if is_idle(frame) else TraceContext.REAL


class FrameClassifier:
    """Tells the context from the call stack: neither TensorFlow nor Keras says why it runs a layer."""

    def __init__(self, idle_test: Callable[[str, CodeType], Callable[[FrameType], bool] | None]) -> None:
        require("sessions")
        self._idle_test = idle_test
        self._known: dict[int, tuple[CodeType, FrameTest | None]] = {}  # hashing a code object is slow

    def current(self) -> TraceContext:
        found = TraceContext.REAL
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            _, frame_test = self._known.get(id(code)) or self._learn(frame)
            if frame_test is not None:
                seen = frame_test(frame)
                if seen is TraceContext.IDLE:
                    return seen
                found = seen if found is TraceContext.REAL else found
            frame = frame.f_back
        return TraceContext.IDLE if save_context.in_save_context() else found

    def _learn(self, frame: FrameType) -> tuple[CodeType, FrameTest | None]:
        code, place = frame.f_code, function_of(frame)
        test = _TESTS.get(place)
        if test is None and (is_idle := self._idle_test(place[0], code)) is not None:
            test = functools.partial(_idle_if, is_idle)
        known = self._known[id(code)] = code, test
        return known

"""What a program has begun to use, so that TensorFlow and Keras are patched for that and for nothing else."""

from __future__ import annotations

import enum
import threading
from collections import defaultdict
from collections.abc import Callable

from capture._runtime import active


class Feature(enum.Enum):
    ALWAYS = enum.auto()
    # Traces need these, and a trace outlives its session. So each stays in use for the rest of the process.
    TRACED_TAPS = enum.auto()
    GRADIENTS = enum.auto()
    V1_GRAPH = enum.auto()
    # These end with the session.
    MULTI_WORKER = enum.auto()
    WATCH = enum.auto()
    WATCH_OPTIMIZER = enum.auto()
    WATCH_STATE = enum.auto()
    WATCH_BATCH = enum.auto()
    WATCH_ID = enum.auto()
    SCRIPT_LOOPS = enum.auto()


#: The features that each new session starts with.
lasting = {Feature.ALWAYS}


def need(feature: Feature) -> None:
    if feature in (Feature.TRACED_TAPS, Feature.GRADIENTS, Feature.V1_GRAPH):
        lasting.add(feature)
    if (features := active.get(Features)) is not None:
        features.start(feature)


class Features:
    """Holds back each of a session's patches until its feature is needed."""

    def __init__(self) -> None:
        self._started = set(lasting)
        self._waiting: dict[Feature, list[Callable[[], object]]] = defaultdict(list)
        self._lock = threading.RLock()

    def when(self, feature: Feature, install: Callable[[], object]) -> None:
        with self._lock:
            self._waiting[feature].append(install)
            if feature in self._started:
                self.start(feature)

    def start(self, feature: Feature) -> None:
        with self._lock:
            self._started.add(feature)
            for install in self._waiting.pop(feature, ()):
                install()

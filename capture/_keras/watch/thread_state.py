"""What Keras is in the middle of, in each thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from capture._keras.types import Layer
from capture._keras.watch.batch import Batch, Reduced
from capture._keras.watch.watcher import Watcher


class KerasState(threading.local):
    def __init__(self) -> None:
        self.applying = False  # an optimizer's gradients
        self.depth = 0  # of layer calls
        self.rnn: list[tuple[Watcher, Layer]] = []  # who wants the states of the innermost layer
        self.batches: dict[Watcher, Batch] = {}
        self.reduced: list[Reduced] | None = None  # by the running loss
        #: The names of the weights that have been tapped, each with the graph that holds its tap.
        self.weights_in_step: set[tuple[str, object]] | None = None
        self.weights_in_call: set[tuple[str, object]] = set()

    @contextlib.contextmanager
    def keras_step(self) -> Iterator[None]:
        outer = self.batches, self.weights_in_step
        self.batches, self.weights_in_step = {}, set()
        try:
            yield
        finally:
            self.batches, self.weights_in_step = outer

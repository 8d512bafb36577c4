"""The firings of one drain that have the same taps and shapes, which are decoded together."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from capture._record import Array
from capture._tf.device.site import Firing, Site
from capture._tf.device.words import PAGE, WORD

FIRING = np.dtype(
    [(name, "i8") for name in ("mode", "step", "seq", "epoch", "train_step")]
    + [("time", "f8"), ("loss_scale", "f8")]
)


class Pile:
    def __init__(self, firing: Firing) -> None:
        self.firing = firing
        #: Where each entry's tensors begin, and where the last one's end.
        self.starts = [0, *itertools.accumulate(entry.tensors for entry in firing.entries)]
        #: A row of `FIRING` for each. Its entries are records of that step, with call 0 and consecutive seqs.
        self.firings: list[tuple[int, int, int, int, int, float, float]] = []
        #: The firings of which that isn't true, and a flat list of their entries' step, call and seq. The seq
        #: is -1 where the entry is no record.
        self.irregular: list[int] = []
        self.numbers: list[int] = []

    def scalar(self, tensor: int) -> Any:
        """One of the latest firing's tensors, which is a 32-bit scalar."""
        raise NotImplementedError

    def tensors(self) -> list[Array]:
        """Each tensor of all the firings, stacked."""
        raise NotImplementedError


class PagePile(Pile):
    """Firings that lie in drained pages."""

    def __init__(self, site: Site, header: Sequence[int], words: Array) -> None:
        super().__init__(site.firing)
        told = iter(header)
        self._site, self._words = site, words
        extents = [part.read(told) for part in site.parts]
        self._shapes = [shape for _, shape in extents]
        self._offsets, self.pages = site.place([size for size, _ in extents])
        #: Where each firing begins in `words`.
        self.places: list[int] = []

    def scalar(self, tensor: int) -> Any:
        return (
            self._words[self.places[-1] + self._offsets[tensor]].view(self._site.parts[tensor].dtype).item()
        )

    def tensors(self) -> list[Array]:
        places, size = self.places, self.pages * PAGE
        stride = places[1] - places[0] if len(places) > 1 else size
        if places == list(range(places[0], places[-1] + 1, stride)):
            rows = np.ndarray(
                (len(places), size * WORD), np.uint8, self._words, places[0] * WORD, (stride * WORD, 1)
            )
        else:
            rows = np.stack([self._words[place : place + size] for place in places]).view(np.uint8)
        return [
            part.view(rows[:, offset * WORD :], shape)
            for part, shape, offset in zip(self._site.parts, self._shapes, self._offsets, strict=True)
        ]


class TensorPile(Pile):
    """Firings that came as eager tensors."""

    def __init__(self, firing: Firing) -> None:
        super().__init__(firing)
        self.rows: list[Sequence[Any]] = []

    def scalar(self, tensor: int) -> Any:
        return self.rows[-1][tensor].numpy().item()

    def tensors(self) -> list[Array]:
        return [np.stack([_array(tensor) for tensor in column]) for column in zip(*self.rows, strict=True)]


def _array(tensor: Any) -> Array:
    array = np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
    return array.view(array.dtype[0]) if array.dtype.names else array  # quantized types are structured

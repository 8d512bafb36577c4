"""Prepares blocks for Ray's object store, so that their values are copied once.

Ray puts a contiguous array straight into shared memory, but copies a strided one three times. The drain's
blocks are strided views of one buffer, so that buffer travels and the writer gets the same views of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from capture._core.record import Array, Block


@dataclass(frozen=True)
class _View:
    """Unpickles as an array over `buffer`, which pickle sends once however many views name it."""

    buffer: Array
    like: Array

    def __reduce__(self) -> tuple[Any, ...]:
        offset = self.like.ctypes.data - self.buffer.ctypes.data
        return np.ndarray, (self.like.shape, self.like.dtype, self.buffer, offset, self.like.strides)


def serialize_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Something that unpickles as these blocks."""
    values: list[Any] = [block.values for block in blocks]
    sharing: dict[int, list[int]] = defaultdict(list)
    for place, each in enumerate(values):
        if isinstance(each, np.ndarray) and each.size and not each.dtype.hasobject:
            sharing[id(_owner(each))].append(place)
    for places in sharing.values():
        owner = _owner(values[places[0]])
        used = sum(values[place].nbytes for place in places)
        if owner.flags.c_contiguous and owner.nbytes <= 2 * used:
            buffer = owner.reshape(-1).view(np.uint8)
            for place in places:
                values[place] = _View(buffer, values[place])
        else:
            for place in places:
                values[place] = np.ascontiguousarray(values[place])
    return [replace(block, values=each) for block, each in zip(blocks, values, strict=True)]


def _owner(view: Array) -> Array:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view

"""Turns the taps of one write into arrays, and the layout that tells the host what each is.

A value of which only statistics are kept is reduced where it lives: by `reductions` on an accelerator, and by the
host's own pass on a CPU.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from capture._core.spec import CallbackGroup
from capture._jax import reductions
from capture._jax.internals import Array
from capture._jax.sharding import first_rows
from capture._runtime import writes
from capture._runtime.writes import Entry, Part, WriteGroup, WriteLayout


@dataclass
class Keeping:
    """How one call keeps its values."""

    #: It is a step of `values_every`, or may be.
    sampled: bool
    #: The bytes that the host has yet room to reduce. It has none for an accelerator's values.
    room: int

    @classmethod
    def of(cls, *, sampled: bool, on_host: bool) -> Keeping:
        return cls(sampled, writes.MOST_SCANNED_BYTES if on_host else 0)


def lay_out(
    taps: Sequence[tuple[Entry, Array | None]],
    callback_group: CallbackGroup | None,
    keeping: Keeping,
    repeats: float,
) -> tuple[WriteLayout, list[Array]]:
    """The write, which runs up to `repeats` times in its call, and the arrays that must reach the host."""
    parts: list[Part] = []
    arrays: list[Array] = []
    entries: list[Entry] = []
    summaries: dict[int, Array] = {}  # by entry
    scanned: list[int] = []

    def add(like: Array, *, shape_only: bool = False, scanned: bool = False) -> int:
        parts.append(Part(np.dtype(like.dtype), tuple(like.shape), shape_only, False, scanned))
        arrays.extend([] if shape_only else [like])
        return len(parts) - 1

    for entry, value in taps:
        if entry.link is not None:  # the host makes the token
            entry = dataclasses.replace(entry, token=add(np.int64(0), shape_only=True))
        if value is not None:
            form = entry.form
            if form.examples and value.ndim and entry.spec.transform is None:
                value = first_rows(value, form.examples)
            whole = form.keep != "stats" or callback_group is not None or (form.sampled and keeping.sampled)
            size = _nbytes(value) * repeats
            on_device = not whole and reductions.can_reduce(value) and not size <= keeping.room
            place = add(value, shape_only=on_device, scanned=not (whole or on_device))
            entry = dataclasses.replace(entry, values=(place,))
            if on_device:
                summaries[len(entries)] = reductions.summary(value)
                if form.histogram:
                    entry = dataclasses.replace(entry, histogram=add(reductions.histogram(value)))
            elif not whole:
                keeping.room -= int(min(size, keeping.room))
                scanned.append(len(entries))
        entries.append(entry)

    if summaries:  # one copy to the host for them all
        place = add(jnp.stack(list(summaries.values())))
        for row, index in enumerate(summaries):
            entries[index] = dataclasses.replace(entries[index], summary=(place, row))
    for after, index in enumerate(scanned, len(parts)):
        entries[index] = dataclasses.replace(entries[index], scanned=(entries[index].values[0], after))
    return WriteLayout(WriteGroup(tuple(entries), callback_group), tuple(parts)), arrays


def _nbytes(value: Array) -> int:
    return int(value.size * value.dtype.itemsize)

"""Turns the taps of one write into plain tensors, and the `WriteGroup` that tells the host what each is.

It is the same for a queue, a buffer and eager code. Here a tap's `transform` and `examples` are applied, and its value
gives way to its `reductions` if only those are kept.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.sampling import SamplingRule, Schedule
from capture._core.spec import CallbackGroup, CaptureMode, TapSpec
from capture._runtime.writes import Entry, EntryType, GradientLink, Part, ValueKind, WriteGroup
from capture._tf import reductions, values
from capture._tf.internals import Tensor, Value
from capture._tf.shapes import depends_on_data
from capture._tf.trace import Target


@dataclass(frozen=True)
class PendingTap:
    """A tap that has been reached, and has yet to be written."""

    spec: TapSpec
    form: CaptureMode
    role: EntryType
    value: Value = None  # a tensor, or one of `values.COMPOSITES`
    transform: Callable[[Value], Value] | None = None  # applied to `value`, on recorded steps only
    when: Tensor | None = None  # a scalar bool
    link: GradientLink | None = None
    token: Tensor | None = None
    callback_group: CallbackGroup | None = None
    dtype: str | None = None  # of the record, where `value` stands for it in another

    @property
    def rule(self) -> SamplingRule:
        if self.spec.replay is not None:
            return SamplingRule(Schedule.REPLAY, None)
        internal = self.role in (EntryType.LOSS_SCALE, EntryType.LOSS, EntryType.SKIPPED)
        return SamplingRule(Schedule.ANY, None) if internal else self.form.rule(self.spec.every)

    @property
    def is_text(self) -> bool:
        return self.value is not None and self.value.dtype == tf.string


class Payload(NamedTuple):
    """What one write holds."""

    group: WriteGroup
    tensors: list[Tensor]
    parts: tuple[Part, ...]


def lay_out(items: Sequence[PendingTap], target: Target | None = None, *, reduced: bool = False) -> Payload:
    """The items as plain tensors. With `reduced`, which needs a `target`, without their values."""
    tensors: list[Tensor] = []
    tokens: dict[int, int] = {}
    devices: dict[int, str | None] = {}  # by entry, where its value is worked on

    def add(*new: Tensor) -> tuple[int, ...]:
        tensors.extend(new)
        return tuple(range(len(tensors) - len(new), len(tensors)))

    entries = []
    for index, item in enumerate(items):
        entry = Entry(item.spec, item.form, item.role, item.link)
        if item.value is not None:
            devices[index] = None if target is None else target.device_for(values.elements(item.value))
            with tf.device(devices[index]) if target else contextlib.nullcontext():
                value, dtype = _recorded(item, traced=target is not None)
                kind, own = values.take_apart(value)
            entry = dataclasses.replace(entry, kind=kind, dtype=dtype, values=add(*own))
        if item.token is not None:
            if id(item.token) not in tokens:
                (tokens[id(item.token)],) = add(item.token)
            entry = dataclasses.replace(entry, token=tokens[id(item.token)])
        entries.append(entry)

    compiled = target is not None and target.compiled
    dynamic = {index for index, tensor in enumerate(tensors) if compiled and depends_on_data(tensor)}
    shape_only: set[int] = set()
    if reduced and target is not None and items[0].form.keep == "fingerprint":
        elements = {index: tensors[entries[index].values[0]] for index in devices}
        elements = {n: x for n, x in elements.items() if _fingerprints_on_device(entries[n], x, compiled)}
        for chosen, sums in reductions.fingerprint_sums(elements, devices, compiled=compiled):
            (place,) = add(sums)
            for row, index in enumerate(chosen):
                entries[index] = dataclasses.replace(entries[index], fingerprint=(place, row))
                shape_only.update(entries[index].values)
    elif reduced and target is not None:
        elements = {index: tensors[entries[index].values[0]] for index in devices}
        for index, entry in enumerate(entries):
            if entry.kind is ValueKind.SPARSE and entry.dtype != "bool":
                with tf.device(devices[index]):
                    elements[index], repeats = values.sum_repeats(*(tensors[n] for n in entry.values))
                entries[index] = dataclasses.replace(entry, repeats=add(repeats)[0])
        for chosen, matrix in reductions.summarize(elements, devices, target):
            (place,) = add(matrix)
            for row, index in enumerate(chosen):
                entry, histogram = entries[index], None
                if entry.form.histogram:
                    with tf.device(devices[index]):
                        (histogram,) = add(reductions.histogram(elements[index], compiled=target.compiled))
                entries[index] = dataclasses.replace(entry, summary=(place, row), histogram=histogram)
                shape_only.update(entry.values[:2] if entry.kind is ValueKind.SPARSE else entry.values)

    group = WriteGroup(
        tuple(entries), next((item.callback_group for item in items if item.callback_group), None)
    )
    parts = tuple(
        _part_of(tensor, shape_only=index in shape_only, dynamic=index in dynamic)
        for index, tensor in enumerate(tensors)
    )
    return Payload(group, tensors, parts)


def _recorded(item: PendingTap, *, traced: bool) -> tuple[Value, str]:
    """What stands for the item's record, and that record's dtype."""
    value = item.value if item.transform is None else item.transform(item.value)
    if item.spec.transform is None:
        return values.first_examples(value, item.form.examples), item.dtype or item.value.dtype.name
    value = value if item.dtype is None else values.from_common_dtype(value, item.dtype)
    value = values.transformed(item.spec, item.form, value)
    return values.in_common_dtype(value) if traced else value, value.dtype.name


def _fingerprints_on_device(entry: Entry, elements: Tensor, compiled: bool) -> bool:
    """The other values go to the host for it. Only the host can take a loss scale out of a gradient."""
    as_recorded = entry.role is EntryType.VALUE and entry.dtype == elements.dtype.name
    return (
        entry.kind is ValueKind.DENSE
        and as_recorded
        and reductions.can_fingerprint(elements.dtype, compiled=compiled)
    )


def _part_of(tensor: Tensor, *, shape_only: bool, dynamic: bool) -> Part:
    dtype = np.dtype(tensor.dtype.base_dtype.as_numpy_dtype)
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return Part(dtype, shape, shape_only, dynamic)

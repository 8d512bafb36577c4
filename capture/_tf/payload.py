"""Turns the taps of one write into plain tensors, and the `WriteGroup` that tells the host what each is.

It is the same for a queue, a buffer and eager code. Here a tap's `transform` and `examples` are applied, and its value
gives way to its `reductions` if only those are kept. A value that is in the host's memory anyway is handed over whole,
since the host's one pass over it takes a fraction of the time that TensorFlow's ops do.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._core.spec import CallbackGroup, CaptureMode, TapSpec
from capture._runtime import writes
from capture._runtime.writes import Entry, EntryType, GradientLink, Part, ValueKind, WriteGroup
from capture._tf import internals, reductions, values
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
    on_host: bool = False  # the host may compute its statistics

    @property
    def rule(self) -> SamplingRule:
        return writes.rule_of(self.spec, self.form, self.role)

    @property
    def is_text(self) -> bool:
        return self.value is not None and self.value.dtype == tf.string


class Payload(NamedTuple):
    """What one write holds."""

    group: WriteGroup
    tensors: list[Tensor]
    parts: tuple[Part, ...]


def leave_to_host(target: Target, items: Sequence[PendingTap]) -> list[PendingTap]:
    """The items of one write, of which those that the host may reduce are marked.

    Compiled code can't wait for room, and a loop in it could fill any buffer with values. So only the taps in the body
    of the compiled function itself are marked.
    """
    if target.dispatched or (target.compiled and not _runs_once(target)):
        return list(items)
    marked, room, in_memory = [], writes.MOST_SCANNED_BYTES, functools.cache(_is_host)
    for item in items:
        if item.value is not None:
            x = values.elements(item.value)
            size = values.likely_size(None if x.shape.rank is None else x.shape.as_list()) * x.dtype.size
            if size < room and in_memory(target.device_for(x) or target.device):
                item, room = dataclasses.replace(item, on_host=True), room - size
        marked.append(item)
    return marked


def _runs_once(target: Target) -> bool:
    graph = internals.default_graph()
    return (
        target.buffers[0].graph is None and not target.replicated and internals.is_outermost_compiled(graph)
    )


def _is_host(device: str) -> bool:
    """Whether it is a CPU of this process."""
    spec = tf.DeviceSpec.from_string(device)
    return spec.device_type == "CPU" and (spec.job is None or internals.is_local(device))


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
    scanned: dict[int, int] = {}  # by tensor, its entry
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
            if items[index].on_host and not (compiled and _stays_compiled(elements[index])):
                x = elements.pop(index)
                x = tf.cast(x, tf.float32) if compiled else x
                place = entry.values[0] if x is tensors[entry.values[0]] else add(x)[0]
                scanned[place] = index
                shape_only.update(
                    {*(entry.values[:2] if entry.kind is ValueKind.SPARSE else entry.values)} - {place}
                )
        for chosen, matrix in reductions.summarize(elements, devices, target):
            (place,) = add(matrix)
            for row, index in enumerate(chosen):
                entry, histogram = entries[index], None
                if entry.form.histogram:
                    with tf.device(devices[index]):
                        (histogram,) = add(reductions.histogram(elements[index], compiled=target.compiled))
                entries[index] = dataclasses.replace(entry, summary=(place, row), histogram=histogram)
                shape_only.update(entry.values[:2] if entry.kind is ValueKind.SPARSE else entry.values)
        for after, (place, index) in enumerate(sorted(scanned.items()), len(tensors)):
            entries[index] = dataclasses.replace(entries[index], scanned=(place, after))

    group = WriteGroup(
        tuple(entries), next((item.callback_group for item in items if item.callback_group), None)
    )
    parts = tuple(
        _part_of(tensor, shape_only=index in shape_only, dynamic=index in dynamic, scanned=index in scanned)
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


def _stays_compiled(elements: Tensor) -> bool:
    """A buffer's array for the host to reduce has float32, and its room must be known before the step.

    Under a strategy the step may have collectives, and then no dry run can tell an unknown shape.
    """
    unknown = tf.distribute.has_strategy() and not elements.shape.is_fully_defined()
    return not elements.dtype.is_floating or elements.dtype.size > 4 or unknown or depends_on_data(elements)


def _fingerprints_on_device(entry: Entry, elements: Tensor, compiled: bool) -> bool:
    """The other values go to the host for it. Only the host can take a loss scale out of a gradient."""
    as_recorded = entry.role is EntryType.VALUE and entry.dtype == elements.dtype.name
    return (
        entry.kind is ValueKind.DENSE
        and as_recorded
        and reductions.can_fingerprint(elements.dtype, compiled=compiled)
    )


def _part_of(tensor: Tensor, *, shape_only: bool, dynamic: bool, scanned: bool) -> Part:
    dtype = np.dtype(tensor.dtype.base_dtype.as_numpy_dtype)
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return Part(dtype, shape, shape_only, dynamic, scanned)

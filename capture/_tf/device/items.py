"""Taps that have been reached, and the tensors that stand for them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from capture._core.sampling import Gate, Rule
from capture._core.spec import CaptureMode, Spec
from capture._tf.device import histograms, summaries, values
from capture._tf.device.dynamic_shapes import depends_on_data
from capture._tf.device.layout import Anchor, Bundle, Entry, Kind, Part, Role, WriteGroup
from capture._tf.device.target import Target
from capture._tf.internals import Tensor


@dataclass(frozen=True)
class Item:
    """A tap that has been reached, and has yet to be written."""

    spec: Spec
    form: CaptureMode
    role: Role
    value: Any = None  # a tensor, or one of `values.COMPOSITES`
    minus: Tensor | None = None  # subtracted from `value`, on recorded steps only
    when: Tensor | None = None  # a scalar bool
    anchor: Anchor | None = None
    token: Tensor | None = None
    bundle: Bundle | None = None
    dtype: str | None = None  # of the record, where `value` stands for it in another

    @property
    def rule(self) -> Rule:
        internal = self.role in (Role.LOSS_SCALE, Role.SKIPPED)
        return Rule(Gate.ANY, None) if internal else self.form.rule(self.spec.every)

    @property
    def is_text(self) -> bool:
        return self.value is not None and self.value.dtype == tf.string


class Payload(NamedTuple):
    """What one write holds."""

    group: WriteGroup
    tensors: list[Tensor]
    parts: tuple[Part, ...]


def lay_out(items: Sequence[Item], target: Target | None = None, *, reduced: bool = False) -> Payload:
    """The items as plain tensors. With `reduced`, which needs a `target`, statistics stand for their values."""
    tensors: list[Tensor] = []
    tokens: dict[int, int] = {}
    devices: dict[int, str | None] = {}  # by entry, where its value is worked on

    def add(*new: Tensor) -> tuple[int, ...]:
        tensors.extend(new)
        return tuple(range(len(tensors) - len(new), len(tensors)))

    entries = []
    for index, item in enumerate(items):
        entry = Entry(item.spec, item.form, item.role, item.anchor)
        if item.value is not None:
            devices[index] = None if target is None else target.device_for(values.elements(item.value))
            with tf.device(devices[index]) if target else contextlib.nullcontext():
                value = item.value if item.minus is None else item.value - item.minus
                kind, own = values.take_apart(value, item.form.examples)
            entry = dataclasses.replace(
                entry, kind=kind, dtype=item.dtype or item.value.dtype.name, values=add(*own)
            )
        if item.token is not None:
            if id(item.token) not in tokens:
                (tokens[id(item.token)],) = add(item.token)
            entry = dataclasses.replace(entry, token=tokens[id(item.token)])
        entries.append(entry)

    compiled = target is not None and target.compiled
    dynamic = {index for index, tensor in enumerate(tensors) if compiled and depends_on_data(tensor)}
    shape_only: set[int] = set()
    if reduced and target is not None:
        elements = {index: tensors[entries[index].values[0]] for index in devices}
        for index, entry in enumerate(entries):
            if entry.kind is Kind.SPARSE and entry.dtype != "bool":
                with tf.device(devices[index]):
                    elements[index], repeats = values.sum_repeats(*(tensors[n] for n in entry.values))
                entries[index] = dataclasses.replace(entry, repeats=add(repeats)[0])
        for chosen, matrix in summaries.summarize(elements, devices, target):
            (place,) = add(matrix)
            for row, index in enumerate(chosen):
                entry, histogram = entries[index], None
                if entry.form.histogram:
                    with tf.device(devices[index]):
                        (histogram,) = add(histograms.count(elements[index], compiled=target.compiled))
                entries[index] = dataclasses.replace(entry, summary=(place, row), histogram=histogram)
                shape_only.update(entry.values[:2] if entry.kind is Kind.SPARSE else entry.values)

    group = WriteGroup(tuple(entries), next((item.bundle for item in items if item.bundle), None))
    parts = tuple(
        Part.of(tensor, shape_only=index in shape_only, dynamic=index in dynamic)
        for index, tensor in enumerate(tensors)
    )
    return Payload(group, tensors, parts)

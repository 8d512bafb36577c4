"""Taps that have been reached, and the tensors that stand for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from capture._sampling import Gate, Rule
from capture._spec import Form, Spec
from capture._tf.device import reduce, values
from capture._tf.device.site import Anchor, Bundle, Entry, Firing, Role


@dataclass(frozen=True)
class Item:
    """A tap that has been reached, and has yet to be written."""

    spec: Spec
    form: Form
    role: Role
    value: Any = None
    minus: Any = None  # subtracted from `value`, on recorded steps only
    when: Any = None  # a scalar bool tensor
    anchor: Anchor | None = None
    token: Any = None
    bundle: Bundle | None = None

    @property
    def rule(self) -> Rule:
        internal = self.role in (Role.LOSS_SCALE, Role.SKIPPED)
        return Rule(Gate.ANY, None) if internal else self.form.rule(self.spec.every)

    @property
    def is_text(self) -> bool:
        return self.value is not None and self.value.dtype == tf.string


def lay_out(
    items: Sequence[Item], *, reduced: bool = False, compiled: bool = False
) -> tuple[Firing, list[Any]]:
    """The items' entries, and the tensors that those describe."""
    valued = [item for item in items if item.value is not None]
    pieces = [
        values.take_apart(
            item.spec, item.value if item.minus is None else item.value - item.minus, item.form.examples
        )
        for item in valued
    ]
    summaries = iter(reduce.summaries([own[0] for _, own in pieces], compiled) if reduced else ())
    entries, tensors, remaining = [], [], iter(pieces)
    for item in items:
        entry = Entry(item.spec, item.form, item.role, anchor=item.anchor)
        if item.value is not None:
            kind, own = next(remaining)
            if reduced:
                own += [next(summaries), *([reduce.histogram(own[0])] if item.form.histogram else [])]
            own += [] if item.token is None else [item.token]
            described = {"dtype": item.value.dtype.name, "tensors": len(own), "token": item.token is not None}
            entry = dataclasses.replace(entry, kind=kind, reduced=reduced, **described)
            tensors += own
        entries.append(entry)
    return Firing(tuple(entries), next((item.bundle for item in items if item.bundle), None)), tensors

"""Traces the write of a group of taps: to a buffer under XLA, and else to a queue."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from capture._core.sampling import SamplingRule, Schedule
from capture._tf import internals
from capture._tf.device import epilogue, sums, values, write_buffer, write_queue
from capture._tf.device.items import PendingTap
from capture._tf.device.layout import Entry, EntryType
from capture._tf.device.target import Target
from capture._tf.device.trace import Epilogue, Trace, note
from capture._tf.internals import Tensor


def write(target: Target, items: Sequence[PendingTap]) -> list[Tensor]:
    """Writes items that share a rule, a form, a `when` and a bundle. Returns tensors that await the write."""
    first = items[0]
    # A callback needs the real value, so its statistics are left to the host.
    reduced = first.form.reduced and first.callback_group is None and not first.is_text
    if reduced and first.form.sampled:
        variants = {
            SamplingRule(Schedule.STATS, first.spec.every): True,
            SamplingRule(Schedule.SAMPLE, None): False,
        }
    else:
        variants = {first.rule: reduced}

    internals.keep_backward_pass_in_order(internals.default_graph())
    with internals.own_ops():
        items = list(map(_in_common_dtype, items))
    done = []
    for rule, reduce in variants.items():
        with internals.own_ops():
            written, needs = (write_buffer if target.compiled else write_queue).write(
                target, items, rule, reduce
            )
        done.append(written)
        if first.when is None and not target.replicated:
            needs.sure = {(target.queues[0].replica, rule, layout) for layout in needs.layouts}
        note(needs)
    if target.compiled:
        epilogue.defer(Epilogue({target: set(variants)}))
    else:
        sums.note_held(item.value for item in items)

    regular = first.when is None and not any(item.link or item.role is EntryType.GRADIENT for item in items)
    entries = [Entry(item.spec, item.form, item.role) for item in items] if regular else None
    taps = {item.spec: item.form for item in items if item.role in (EntryType.VALUE, EntryType.GRADIENT)}
    reaches = {queue.replica: entries for queue in target.queues}
    note(Trace(taps=taps, reaches=reaches, callbacks=first.callback_group is not None))
    return done


def token(target: Target) -> Tensor:
    """Tells the runs of the graph being built apart, so that a gradient finds its own forward record."""
    with internals.own_ops():
        return (write_buffer if target.compiled else write_queue).token(target)


def prepare_gradient(target: Target, dtype: tf.DType) -> None:
    if target.compiled:
        write_buffer.prepare_gradient(target, dtype)


def _in_common_dtype(item: PendingTap) -> PendingTap:
    if item.value is None or (value := values.in_common_dtype(item.value)) is item.value:
        return item
    return dataclasses.replace(item, value=value, dtype=item.value.dtype.name)

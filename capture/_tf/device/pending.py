"""Collects the taps of a graph, so that they share one gate and one write.

A tap then costs the step about one op, and a step that is not recorded costs one `cond` in all. The taps are
written when their graph's trace ends, or before anything else that writes, which keeps program order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from capture._tf import internals
from capture._tf.device import values, write
from capture._tf.device.items import Item
from capture._tf.device.target import Target

#: A write first joins most of its values, so this bounds the memory that it takes beside the buffer.
LARGEST_GROUP = 8 << 20


@dataclass
class _Waiting:
    largest: int
    items: list[Item] = field(default_factory=list)
    position: Any = None


def add(
    target: Target, items: list[Item], buffer_size: int | None, *, mark: bool = False
) -> tuple[Any, list[Any]]:
    """Has the items written.

    Returns, with `mark`, a position in the buffer that is at or before theirs and after that of any earlier run
    of this graph; and the tensors that must run for the write, if it has been traced already.
    """
    graph = internals.default_graph()
    # A write that finds no room is lost whole, so a small buffer gets small writes.
    largest = (
        LARGEST_GROUP if buffer_size is None or target.calls_python else min(LARGEST_GROUP, buffer_size // 4)
    )
    if internals.will_announce_end(graph):
        _flush_outer()
        waiting = _waiting(graph).setdefault(target, _Waiting(largest))
        waiting.items += items
        if mark and waiting.position is None:
            waiting.position = write.position(target)
        return waiting.position, []

    flush_all()
    if not internals.runs_in_order(graph):
        internals.keep_v1_loops_in_order(graph)
    position = write.position(target) if mark else None
    done = [] if position is None else [position]
    for group in _groups(items, largest):
        with tf.control_dependencies(done):
            done = write.write(target, group)
    return position, done


def flush(graph: Any) -> list[Any]:
    """Writes what is waiting in `graph`, which is the default graph. Returns tensors that await that."""
    return [
        done
        for target, waiting in internals.notes(graph).pop("waiting", {}).items()
        for group in _groups(waiting.items, waiting.largest)
        for done in write.write(target, group)
    ]


def _flush_outer() -> None:
    """Writes what is waiting around the branch or loop being traced, whose own op doesn't exist yet."""
    for graph in reversed(list(internals.enclosing(internals.default_graph()))[1:]):
        if _waiting(graph):
            with graph.as_default():
                flush(graph)


def flush_all() -> None:
    _flush_outer()
    flush(internals.default_graph())


def _waiting(graph: Any) -> dict[Target, _Waiting]:
    return internals.notes(graph).setdefault("waiting", {})  # type: ignore[no-any-return]


def _groups(items: list[Item], largest: int) -> Iterator[list[Item]]:
    def alike(item: Item) -> tuple[Any, ...]:
        return item.rule, item.form.stats, id(item.when), item.bundle, item.is_text and item.bundle is None

    for _, run in itertools.groupby(items, alike):
        group: list[Item] = []
        total = 0
        for item in run:
            size = 0 if item.form.stats and not item.form.sampled else values.known_bytes(item.value)
            if group and total + size > largest and item.bundle is None:
                yield group
                group, total = [], 0
            group.append(item)
            total += size
        yield group

"""The ops that write a group of taps to a buffer."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from capture._sampling import Gate, Rule
from capture._tf import internals
from capture._tf.device import doorbell
from capture._tf.device.items import Item, lay_out
from capture._tf.device.locks import exclusively
from capture._tf.device.site import Entry, Kind, Role, Site, choose_apart
from capture._tf.device.target import Target
from capture._tf.device.trace import Trace, Use, note
from capture._tf.device.variables import BASE, CAPACITY, CURSOR, HEAD, LOST, TICK
from capture._tf.device.words import PAGE, PAGE_BYTES, Encoded, encode, shapes_of


def write(target: Target, items: Sequence[Item]) -> list[Any]:
    """Writes items that share a rule, a form, a `when` and a bundle. Returns tensors that await the write."""
    first = items[0]
    by_python = target.calls_python and (first.bundle is not None or first.is_text)
    # A callback needs the real value, so its statistics are left to the host.
    reduced = first.form.stats and first.bundle is None and not first.is_text
    if reduced and first.form.sampled:
        variants = [(Rule(Gate.STATS, first.spec.every), True), (Rule(Gate.SAMPLE, None), False)]
    else:
        variants = [(first.rule, reduced)]
    unwanted = [Item(item.spec, item.form, Role.UNWANTED) for item in items if item.role is not Role.GRADIENT]

    regular = first.when is None and not any(item.anchor or item.role is Role.GRADIENT for item in items)
    use = Use(lossy=not target.calls_python, compiled=target.compiled, callbacks=first.bundle is not None)
    use.reaches = [Entry(item.spec, item.form, item.role) for item in items] if regular else None
    use.fixed = Counter() if first.when is None else None
    writer = _Writer(target, use)

    def both_ways(reduced: bool) -> None:
        def wanted() -> None:
            (writer.send if by_python else writer.store)(items, reduced)

        if first.when is None:
            wanted()
        else:
            writer.branch(first.when, wanted, (lambda: writer.store(unwanted, False)) if unwanted else None)

    def all_variants() -> list[Any]:
        return [writer.gated(rule, functools.partial(both_ways, reduced)) for rule, reduced in variants]

    inputs = [(item.value, item.minus, item.when, item.token) for item in items]
    with internals.stop_recording(), internals.without_op_callbacks(), _beside_buffer(target):
        done: list[Any] = exclusively(() if target.compiled else target.buffers, inputs, all_variants)
    taps = {item.spec: item.form for item in items if item.role in (Role.VALUE, Role.GRADIENT)}
    note(Trace(dict.fromkeys(target.buffers, use), taps))
    return done


def tick(target: Target) -> None:
    """Ends one step of a call that runs several."""
    with _beside_buffer(target):
        _Writer(target, Use()).advance({TICK: 1})
    note(
        Trace(
            dict.fromkeys(target.buffers, Use(ticks=True, compiled=target.compiled, reaches=None, fixed=None))
        )
    )


def position(target: Target) -> Any:
    """Where the buffer stands now, as the low 32 bits of its head."""
    with _beside_buffer(target):
        writer = _Writer(target, Use())

        def read() -> Any:
            return tf.cast(writer.read_cursor()[HEAD], tf.int32)

        if not target.in_v1_graph:
            return read()
        return tf.cond(tf.raw_ops.VarIsInitializedOp(resource=writer.cursor), read, lambda: 0)


@contextlib.contextmanager
def _beside_buffer(target: Target) -> Iterator[None]:
    with tf.name_scope("capture"), tf.device(None), tf.device(target.device):
        yield


class _Writer:
    def __init__(self, target: Target, use: Use) -> None:
        self._target, self._use = target, use
        self._word = target.buffers[0].word
        self.cursor = target.handle([buffer.cursor for buffer in target.buffers])

    def read_cursor(self) -> Any:
        return _read(self.cursor, tf.int64, [CURSOR])

    def advance(self, by: dict[int, Any]) -> Any:
        steps = [by.get(field, 0) for field in range(CURSOR)]
        return tf.raw_ops.AssignAddVariableOp(
            resource=self.cursor, value=tf.convert_to_tensor(steps, tf.int64)
        )

    def branch(
        self, condition: Any, then: Callable[[], object], otherwise: Callable[[], object] | None
    ) -> Any:
        if not self._target.compiled:
            # Left whole, a `cond` costs one op when it is false. But then it runs on one device, and a GPU
            # needs the host for some of these ops.
            lower = self._target.dispatched or "CPU" not in (self._target.device or "CPU")
            return internals.run_if(condition, then, otherwise or (lambda: None), lower=lower)
        done = internals.run_once_if(condition, then)
        return done if otherwise is None else internals.run_once_if(~condition, otherwise)

    def gated(self, rule: Rule, then: Callable[[], object]) -> Any:
        """Runs `then` on the steps that the host has opened for `rule`."""
        self._rule = rule
        self._use.rules.add(rule)
        gate = self._target.handle([buffer.gate(rule) for buffer in self._target.buffers])

        def check() -> Any:
            plan = _read(gate, tf.bool, [None])
            step = tf.unstack(self.read_cursor())[TICK] % tf.size(plan, tf.int64)
            return self.branch(tf.gather(plan, step), then, None)

        def check_if_set_up() -> Any:  # outside a session nothing initializes a v1 graph's buffer
            return self.branch(tf.raw_ops.VarIsInitializedOp(resource=gate), check, None)

        guarded = self._target.in_v1_graph and not self._target.compiled
        return check_if_set_up() if guarded else check()

    def send(self, items: Sequence[Item], reduced: bool) -> None:
        """Hands the items straight to Python."""
        firing, tensors = lay_out(items, reduced=reduced)
        self._use.fixed = None
        cursor = self.read_cursor()
        self._emptied_by(doorbell.ring(firing, cursor, tensors), cursor)

    def store(self, items: Sequence[Item], reduced: bool) -> None:
        """Appends the items to the buffer."""
        firing, tensors = lay_out(items, reduced=reduced, compiled=self._target.compiled)
        hollow = [hollow for entry in firing.entries for hollow in _hollow(entry)]
        encoded = encode(tensors, hollow, compiled=self._target.compiled)
        site = Site(firing, encoded.parts, choose_apart(encoded.parts, compiled=self._target.compiled))
        self._use.sites.add(site)
        self._use.demand += _demand(site)

        whole = self.read_cursor()
        cursor = tf.unstack(whole)
        blocks = self._in_pages(site, encoded, tf.cast(cursor[TICK], tf.int32))
        lengths = _lengths(blocks)
        if isinstance(lengths, list):
            pages = sum(lengths)
            if self._use.fixed is not None:
                self._use.fixed[self._rule] += pages
        else:
            pages, self._use.fixed = tf.reduce_sum(lengths), None
        row = cursor[HEAD] - cursor[BASE]
        fits = row + pages <= cursor[CAPACITY]
        data = self._target.handle([buffer.pages for buffer in self._target.buffers])

        if self._target.compiled:
            self.branch(fits, lambda: _update_in_place(data, self._word, blocks, row), None)
            self._miss(site, tf.cast(~fits, tf.int64), pages)
            return

        def scatter() -> None:
            rows = tf.range(row, row + pages)
            for indices, block in zip(tf.split(rows, lengths) if site.apart else [rows], blocks, strict=True):
                tf.raw_ops.ResourceScatterUpdate(resource=data, indices=indices, updates=block)
            self.advance({HEAD: pages})

        def overflow() -> None:
            if self._target.calls_python:
                self._emptied_by(doorbell.ring(site, whole, [tf.concat(blocks, 0)]), whole)
            else:
                self._miss(site, tf.constant(1, tf.int64), pages)

        self.branch(fits, scatter, overflow)

    def _in_pages(self, site: Site, encoded: Encoded, tick: Any) -> list[Any]:
        """One write as consecutive blocks of pages: all that is joined, then each part that is apart."""
        small = {index: words for index, words in encoded.words.items() if index not in site.apart}
        pieces = [tf.concat([tf.stack([site.id, tick]), *encoded.header], 0), *small.values()]
        parts = [part for index, part in enumerate(site.parts) if index not in site.apart]
        if any(part.known_bytes % PAGE_BYTES for part in parts if part.tells_size):
            padding = -tf.add_n(list(shapes_of(dict(enumerate(pieces))).values())) % PAGE
        else:
            padding = [
                -(site.header_size + sum(part.known_words for part in parts if not part.tells_size)) % PAGE
            ]
        # XLA takes constant floats that are equal as numbers for the same, and may read subnormal ones as 0.
        word = tf.int32 if self._target.compiled else self._word
        joined = tf.concat([*(_as(word, piece) for piece in pieces), tf.zeros(padding, word)], 0)
        vectors = [joined, *(encoded.words[index] for index in site.apart)]
        return [tf.reshape(_as(self._word, vector), [-1, PAGE]) for vector in vectors]

    def _miss(self, site: Site, missed: Any, pages: Any) -> None:
        """Advances the cursor past a write that was made if `missed` is 0, and counts the loss if it is 1."""
        misses = self._target.handle([buffer.misses for buffer in self._target.buffers])
        tf.raw_ops.ResourceScatterAdd(resource=misses, indices=[site.id], updates=[missed])
        self.advance({HEAD: (1 - missed) * pages, LOST: missed * pages})

    def _emptied_by(self, done: Any, cursor: Any) -> None:
        """The host has drained the buffer and taken one more write, which counts as a page."""
        with tf.control_dependencies([done]):
            self.advance({HEAD: 1, BASE: cursor[HEAD] + 1 - cursor[BASE]})


def _read(handle: Any, dtype: Any, shape: list[int | None]) -> Any:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    value.set_shape(shape)
    return value


def _hollow(entry: Entry) -> list[bool]:
    """For each of an entry's tensors, whether its shape is all that is needed."""
    if not entry.reduced:
        return [False] * entry.tensors
    kept = 1 + entry.form.histogram + entry.token + (entry.kind is Kind.SPARSE)
    return [True] * (entry.tensors - kept) + [False] * kept


def _as(word: Any, vector: Any) -> Any:
    return vector if vector.dtype == word else tf.bitcast(vector, word)


def _lengths(blocks: Sequence[Any]) -> Any:
    """The pages of each block: a list of ints, or a tensor if any is unknown."""
    known = [block.shape[0] for block in blocks]
    return tf.unstack(tf.stack(tf.shape_n(blocks, tf.int64)), axis=1)[0] if None in known else known


def _demand(site: Site) -> Counter[tuple[int, int]]:
    demand = Counter({(0, 0): PAGE_BYTES + 4 * site.header_size})
    for part in site.parts:
        shape = (None, None) if part.shape is None else part.shape
        demand[shape[:1].count(None), shape[1:].count(None)] += part.known_bytes
    return demand


def _update_in_place(handle: Any, word: Any, blocks: Sequence[Any], row: Any) -> None:
    data, row = _read(handle, word, [None, PAGE]), tf.cast(row, tf.int32)
    capacity = tf.shape(data, tf.int32)[0]
    for block in blocks:
        # The slice only ever cuts a write that doesn't run, which XLA would still refuse to compile.
        data = internals.dynamic_update_slice(data, block[:capacity], tf.stack([row, 0]))
        row += tf.shape(block, tf.int32)[0]
    tf.raw_ops.AssignVariableOp(resource=handle, value=data)

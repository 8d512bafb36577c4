"""How the extra results of one call become writes, in the drain's thread.

A rewritten function has a `Node` for each write, loop and branch that has taps, in program order. Each node takes the
next `size` of the extra results.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from capture._core.record import Array
from capture._jax import internals
from capture._runtime.drain import Event, Outcome, Reading
from capture._runtime.writes import Entry, EntryType, GradientLink, WriteGroup, WriteLayout, add_write

_REMEMBERED = 1 << 16  # forward records of one tap, that wait for their gradients


class Result(NamedTuple):
    array: Array
    #: False if another process writes it. This one may still need it, as it does the condition of a branch.
    is_ours: bool

    def row(self, index: int) -> Result:
        return Result(self.array[index, ...], self.is_ours)


def fetch(value: internals.Array) -> Result:
    """The whole of it, or if other processes hold a part, this one's shards joined."""
    if value.is_fully_addressable:
        return Result(np.asarray(value), True)
    own = [shard for shard in value.addressable_shards if shard.replica_id == 0]
    blocks = {
        tuple(part.start or 0 for part in shard.index): np.asarray(shard.data)
        for shard in own or value.addressable_shards
    }
    return Result(_joined(sorted(blocks.items()), 0), bool(own))


def _joined(blocks: list[tuple[tuple[int, ...], Array]], axis: int) -> Array:
    if len(blocks) == 1:
        return blocks[0][1]
    slabs = itertools.groupby(blocks, lambda block: block[0][axis])
    return np.concatenate([_joined(list(slab), axis + 1) for _, slab in slabs], axis)


@dataclass(kw_only=True)
class Reader:
    """Goes through the nodes of one call, for one replica."""

    #: Gets each write, with the number of steps that had ended before it.
    deliver: Callable[[WriteGroup, list[Array], int], object]
    #: Gets the names of records that are gone, and why. No cause means that a loop's buffer was full.
    lose: Callable[[list[str], str | None], object]
    tokens: Tokens
    replica: int = 0
    steps: int = 0
    in_shard: bool = False
    #: This process has its run to itself, so it writes its copy of what others hold too.
    is_alone: bool = True

    @property
    def has_part(self) -> bool:
        return self.in_shard or not self.replica

    def read(self, nodes: Iterable[Node], results: Iterable[Result]) -> None:
        remaining = iter(results)
        for node in nodes:
            node.read(list(itertools.islice(remaining, node.size)), self)


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    size: int = 0

    def read(self, results: list[Result], reader: Reader) -> None:
        raise NotImplementedError

    def names(self) -> list[str]:
        """One for each record that it may give."""
        return []


def names_in(nodes: Iterable[Node]) -> list[str]:
    return [name for node in nodes for name in node.names()]


@dataclass(frozen=True, kw_only=True, eq=False)
class Write(Node):
    layout: WriteLayout
    #: It has one more result, the first, which is its `when`.
    conditional: bool

    def read(self, results: list[Result], reader: Reader) -> None:
        group = self.layout.group
        if not reader.has_part:
            return
        if self.conditional and not results.pop(0).array:
            reader.deliver(group.unwanted, [], reader.steps)
            return
        remaining = iter(results)
        tensors = [next(remaining) if one is None else one for one in self._constants]
        for entry in self._linked:
            assert entry.token is not None
            tensors[entry.token] = Result(reader.tokens.of(entry), True)
        if not reader.is_alone and not all(one.is_ours for one in results):
            group = _without(group, tuple(all(tensors[n].is_ours for n in e.tensors) for e in group.entries))
        reader.deliver(group, self.layout.reduce([one.array for one in tensors]), reader.steps)

    def names(self) -> list[str]:
        return self.layout.group.names

    @functools.cached_property
    def _constants(self) -> list[Result | None]:
        """For each tensor, what stands for it if it is no result."""
        return [
            Result(part.placeholder(part.read_shape(iter(()))), True) if part.shape_only else None
            for part in self.layout.parts
        ]

    @functools.cached_property
    def _linked(self) -> list[Entry]:
        return [entry for entry in self.layout.group.entries if entry.link]


@functools.lru_cache(256)
def _without(group: WriteGroup, ours: tuple[bool, ...]) -> WriteGroup:
    """The group with no records of what other processes write. Every worker needs replay's taps."""
    entries = (
        entry
        if is_ours or not entry.is_record or entry.spec.replay is not None
        else dataclasses.replace(entry, role=EntryType.UNKEPT, link=None)
        for entry, is_ours in zip(group.entries, ours, strict=True)
    )
    return dataclasses.replace(group, entries=tuple(entries))


@dataclass(frozen=True, kw_only=True, eq=False)
class StepEnd(Node):
    def read(self, results: list[Result], reader: Reader) -> None:
        reader.steps += 1


@dataclass(frozen=True, kw_only=True, eq=False)
class Scan(Node):
    """Its results are those of its body, stacked."""

    body: Sequence[Node]
    length: int
    reverse: bool

    def read(self, results: list[Result], reader: Reader) -> None:
        for index in range(self.length)[:: -1 if self.reverse else 1]:
            reader.read(self.body, [one.row(index) for one in results])

    def names(self) -> list[str]:
        return names_in(self.body) * self.length


@dataclass(frozen=True, kw_only=True, eq=False)
class While(Node):
    """Its results are the number of iterations, and then those of its body in as many rows as there was room for."""

    body: Sequence[Node]
    rows: int
    #: Is told a number of iterations that didn't fit.
    outgrown: Callable[[int], None]

    def read(self, results: list[Result], reader: Reader) -> None:
        count = int(results.pop(0).array)
        for index in range(min(count, self.rows)):
            reader.read(self.body, [one.row(index) for one in results])
        if count > self.rows:
            self.outgrown(count)
            if reader.has_part:
                reader.lose(self.names() * (count - self.rows), None)

    def names(self) -> list[str]:
        return names_in(self.body)


@dataclass(frozen=True, kw_only=True, eq=False)
class Branch(Node):
    """Its results are the index of the branch that ran, and then those of each branch."""

    branches: Sequence[Sequence[Node]]

    def read(self, results: list[Result], reader: Reader) -> None:
        index = int(results[0].array)
        before = sum(node.size for nodes in self.branches[:index] for node in nodes)
        reader.read(self.branches[index], results[1 + before :])

    def names(self) -> list[str]:
        return names_in(itertools.chain(*self.branches))


@dataclass(frozen=True, kw_only=True, eq=False)
class Shards(Node):
    """The body of a `shard_map` or a `pmap`. Each device of this process is a replica, and has a row of each result."""

    body: Sequence[Node]
    replicas: int

    def read(self, results: list[Result], reader: Reader) -> None:
        if reader.replica < self.replicas:
            own = [one.row(reader.replica) for one in results]
            dataclasses.replace(reader, in_shard=True).read(self.body, own)

    def names(self) -> list[str]:
        return names_in(self.body)


@dataclass(frozen=True, kw_only=True, eq=False)
class Missed(Node):
    missed: list[str]
    cause: str

    def read(self, results: list[Result], reader: Reader) -> None:
        if reader.has_part:
            reader.lose(self.missed, self.cause)


@dataclass
class _Forwards:
    waiting: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    answered: list[int] = field(default_factory=list)


class Tokens:
    """Pairs one replica's gradients with their forward records. A backward pass meets those in reverse order."""

    def __init__(self) -> None:
        self._counter = itertools.count()
        self._forwards: weakref.WeakKeyDictionary[GradientLink, _Forwards] = weakref.WeakKeyDictionary()

    def of(self, entry: Entry) -> Array:
        assert entry.link is not None
        forwards = self._forwards.get(entry.link) or self._forwards.setdefault(entry.link, _Forwards())
        if entry.role is not EntryType.GRADIENT:
            forwards.waiting.append(token := next(self._counter))
            forwards.answered.clear()
            return np.array(token)
        if not forwards.waiting:  # another backward pass begins
            forwards.waiting.extend(reversed(forwards.answered or [-1]))
            forwards.answered.clear()
        forwards.answered.append(forwards.waiting.pop())
        return np.array(forwards.answered[-1])


@dataclass(eq=False, slots=True, kw_only=True)
class CallResults(Event):
    nodes: Sequence[Node]
    results: Sequence[internals.Array]
    replica: int
    tokens: Tokens
    is_alone: bool

    def read(self, outcome: Outcome, reading: Reading) -> bool:
        def deliver(group: WriteGroup, arrays: list[Array], steps: int) -> None:
            batch = add_write(reading.batches, group, arrays)
            reading.numbering.number(batch, self.moment, steps, None, reading.notes)

        def lose(names: list[str], cause: str | None) -> None:
            if cause is None:
                reading.notes.lost.update(names)
            else:
                reading.lost[cause] += names

        results, self.results = list(map(fetch, self.results)), ()
        Reader(
            deliver=deliver, lose=lose, tokens=self.tokens, replica=self.replica, is_alone=self.is_alone
        ).read(self.nodes, results)
        return True

    def unread(self) -> Iterator[str]:
        for node in self.nodes:
            if isinstance(node, Shards) or not self.replica:
                yield from node.names()

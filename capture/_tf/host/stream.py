"""All that one replica does, in program order: gives each record its step, call and seq."""

from __future__ import annotations

import bisect
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from capture._record import ABSENT, MODES, Array
from capture._runtime.steps import Steps
from capture._sampling import Sampling
from capture._tf.device.site import SITES, Anchor, Entry, Firing, Role, Site
from capture._tf.device.trace import Trace
from capture._tf.device.words import PAGE
from capture._tf.host.buffer import Buffer
from capture._tf.host.piles import PagePile, Pile, TensorPile

_MODES = {mode: index for index, mode in enumerate(MODES)}
_NO_RECORD = (0, 0, -1)
_REMEMBERED = 8192  # forward records per tap that a gradient can still be matched to, outside any step


class Moment(NamedTuple):
    """When something was written."""

    steps: Steps | None
    offset: int  # how many of `steps` had finished before the call
    train_step: int
    time: float


class Written(NamedTuple):
    """A buffer now holds the pages up to `head`."""

    moment: Moment
    buffer: Buffer
    head: int
    base: int
    trace: Trace | None  # keeps the sites of those pages alive


class Spilled(NamedTuple):
    moment: Moment
    pages: Array
    position: int


class Handed(NamedTuple):
    moment: Moment
    firing: Firing
    tensors: Sequence[Any]
    position: int


class Missed(NamedTuple):
    moment: Moment
    site: Site
    times: int


Event = Written | Spilled | Handed | Missed


@dataclass
class Drained:
    piles: dict[Any, Pile] = field(default_factory=dict)
    lost: Counter[str] = field(default_factory=Counter)
    #: The steps that the loss scaler skipped, with their modes.
    skipped: list[tuple[str, int]] = field(default_factory=list)
    #: Taps that were reached with a false `when`.
    unwanted: set[str] = field(default_factory=set)


@dataclass
class _Forwards:
    """The forward records of one anchor."""

    calls: object  # the step that they belong to
    positions: list[int] = field(default_factory=list)
    numbers: list[tuple[int, int]] = field(default_factory=list)


class Stream:
    def __init__(self, wants: Callable[[str], bool]) -> None:
        self.events: list[Event] = []
        #: How often each tap has been reached outside any step.
        self.reached: dict[str, int] = {}
        self._wants = wants
        self._seq = 0
        self._loss_scale = 0.0  # 0: there is none
        self._forwards: weakref.WeakKeyDictionary[Anchor, _Forwards] = weakref.WeakKeyDictionary()

    def drain(self, sampling: Sampling) -> Drained:
        """Fetches, parses and numbers all that has happened since the last drain."""
        events, self.events = self.events, []
        drained = Drained()
        ends = {event.buffer: event for event in events if isinstance(event, Written)}
        fetched = {
            buffer: (buffer.drained, _words(buffer.rows(buffer.drained - last.base, last.head - last.base)))
            for buffer, last in ends.items()
            if last.head > buffer.drained
        }
        for event in events:
            if isinstance(event, Written):
                if event.head > event.buffer.drained:
                    origin, words = fetched[event.buffer]
                    start, stop = event.buffer.drained - origin, event.head - origin
                    self._walk(words, start, stop, origin, event.moment, sampling, drained)
                    event.buffer.drained = event.head
            elif isinstance(event, Spilled):
                self._walk(_words(event.pages), 0, 1, event.position, event.moment, sampling, drained)
            elif isinstance(event, Handed):
                key = (event.firing, *(tuple(tensor.shape) for tensor in event.tensors))
                pile: Any = drained.piles.get(key) or drained.piles.setdefault(key, TensorPile(event.firing))
                pile.rows.append(event.tensors)
                self._number(pile, event.moment, 0, event.position, sampling, drained)
            else:
                self._count_lost(event, sampling, drained)
        return drained

    def _walk(
        self,
        words: Array,
        row: int,
        stop: int,
        origin: int,
        moment: Moment,
        sampling: Sampling,
        drained: Drained,
    ) -> None:
        ints = words.data
        while row < stop:
            place = row * PAGE
            site = SITES[ints[place]]
            header = ints[place + 2 : place + site.header_size]
            key = (site, id(words), header.tobytes())
            pile: Any = drained.piles.get(key) or drained.piles.setdefault(key, PagePile(site, header, words))
            pile.places.append(place)
            self._number(pile, moment, ints[place + 1], origin + row, sampling, drained)
            row += pile.pages

    def _number(
        self, pile: Pile, moment: Moment, tick: int, position: int, sampling: Sampling, drained: Drained
    ) -> None:
        steps = moment.steps
        if steps is None:
            mode, step, epoch, train_step, counts = "other", 0, ABSENT, moment.train_step, self.reached
        else:
            mode, step, epoch = steps.mode, steps.number(moment.offset + tick), steps.epoch
            train_step = step if mode == "train" else steps.train_step
            counts = steps.calls.setdefault((self, step), {})
        pile.firings.append((_MODES[mode], step, self._seq, epoch, train_step, moment.time, self._loss_scale))

        # The usual firing takes no Python for each of its records.
        firsts = pile.firing.firsts
        if (
            steps is not None
            and firsts
            and counts.keys().isdisjoint(firsts)
            and all(map(self._wants, firsts))
        ):
            counts.update(firsts)
            self._seq += len(firsts)
            return

        pile.irregular.append(len(pile.firings) - 1)
        numbers, wants = pile.numbers, self._wants
        for index, entry in enumerate(pile.firing.entries):
            role, name = entry.role, entry.spec.name
            if role is Role.VALUE or role is Role.UNKEPT or (role is Role.UNWANTED and steps is None):
                count = counts.get(name, 0)
                counts[name] = count + 1
                found = (count, 0) if steps is None else (step, count)
                if entry.anchor is not None:
                    self._remember(entry.anchor, counts, position, found)
            elif role is Role.GRADIENT:
                token = pile.scalar(pile.starts[index + 1] - 1) if entry.token else None
                found = self._recall(entry, counts, token, position, None if steps is None else step)

            # In a step the gates have chosen already.
            if (role is Role.VALUE or role is Role.GRADIENT) and wants(name):
                if steps is not None or sampling.allows(entry.form.rule(entry.spec.every), mode, found[0]):
                    numbers += (*found, self._seq)
                    self._seq += 1
                    continue
            elif role is Role.UNWANTED:
                drained.unwanted.add(name)
            elif role is Role.LOSS_SCALE:
                self._loss_scale = pile.scalar(pile.starts[index])
            elif role is Role.SKIPPED and steps is not None and pile.scalar(pile.starts[index]):
                drained.skipped.append((mode, step))
            numbers += _NO_RECORD

    def _remember(self, anchor: Anchor, counts: object, position: int, found: tuple[int, int]) -> None:
        forwards = self._forwards.get(anchor)
        if forwards is None or forwards.calls is not counts:
            forwards = self._forwards[anchor] = _Forwards(counts)
        elif counts is self.reached and len(forwards.positions) >= 2 * _REMEMBERED:
            del forwards.positions[:_REMEMBERED], forwards.numbers[:_REMEMBERED]
        forwards.positions.append(position)
        forwards.numbers.append(found)

    def _recall(
        self, entry: Entry, counts: dict[str, int], token: int | None, position: int, step: int | None
    ) -> tuple[int, int]:
        """The step and call of the forward record that a gradient belongs to."""
        assert entry.anchor is not None
        forwards = self._forwards.get(entry.anchor)
        if forwards is not None and forwards.calls is counts:
            # The token has only the low bits of a position, which is no later than this one.
            earliest = 0 if token is None else position - (position - token) % (1 << 32)
            return forwards.numbers[
                min(bisect.bisect_left(forwards.positions, earliest), len(forwards.numbers) - 1)
            ]
        # The pass was a recomputation, and those run in the reverse order of the forward passes.
        reached = max(counts.get(entry.anchor.name, 0), 1)
        if step is None:
            return reached - 1, 0
        earlier = counts.get(entry.spec.name, 0)
        counts[entry.spec.name] = earlier + 1
        return step, (reached - 1 - earlier) % reached

    def _count_lost(self, event: Missed, sampling: Sampling, drained: Drained) -> None:
        for entry in event.site.firing.entries * event.times:
            name, due = entry.spec.name, True
            if event.moment.steps is None and entry.role in (Role.VALUE, Role.UNKEPT, Role.UNWANTED):
                step = self.reached.get(name, 0)
                self.reached[name] = step + 1
                due = sampling.allows(entry.form.rule(entry.spec.every), "other", step)
            if due and entry.role in (Role.VALUE, Role.GRADIENT) and self._wants(name):
                drained.lost[name] += 1


def _words(pages: Array) -> Array:
    return pages.reshape(-1).view(np.int32)

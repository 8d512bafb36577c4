"""Gives each of one replica's records its step, call, backward pass and seq.

A write carries none of these, so that a traced step needs no counters. The host works them out from the order of the
writes, and from the step that the training thread was in when it made the call.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from capture._core.record import ABSENT, MODES, tap_counter
from capture._core.sampling import SamplingRule, Schedule
from capture._runtime.sampler import GatePlans, Sampler
from capture._runtime.steps import StepId, StepSpan
from capture._runtime.writes import Entry, EntryType, GradientLink, WriteBatch, WriteGroup

_MODES = {mode: index for index, mode in enumerate(MODES)}
_NO_RECORD = (0, 0, 0, -1)
_REMEMBERED = 8192  # forward records per tap that a gradient can still be matched to, outside any step


@dataclass(slots=True)
class WriteTime:
    """When something was written."""

    steps: StepSpan | None
    offset: int  # how many of `steps` had finished before it
    train_step: int
    time: float


class ScalerEvent(NamedTuple):
    """A scaler was given a `loss`, or else it has applied or `skipped` its gradients."""

    step: StepId
    seq: int  # of the replica's next record
    loss: float | None = None
    skipped: bool = False


@dataclass
class WriteNotes:
    """What writes told, apart from their records."""

    #: The records that got a number, by tap; and the writes in which every tap got one.
    numbered: Counter[str] = field(default_factory=Counter)
    whole_writes: Counter[WriteGroup] = field(default_factory=Counter)
    #: Records that found no room.
    lost: Counter[str] = field(default_factory=Counter)
    scaler_events: list[ScalerEvent] = field(default_factory=list)
    #: Taps that were reached with a false `when`.
    unwanted: set[str] = field(default_factory=set)

    def made(self) -> Counter[str]:
        """By tap, all the records that got a number."""
        made = self.numbered.copy()
        for group, writes in self.whole_writes.items():
            made.update(dict.fromkeys(group.firsts, writes))
        return made


@dataclass
class _Forwards:
    """The step and call of one anchor's forward records, and a counter of their gradients, by token."""

    counts: object  # stands for the step that they belong to
    numbers: dict[bytes, tuple[int, int, Iterator[int]]] = field(default_factory=dict)


class Numbering:
    """Outside steps each tap counts its own. `plan_ahead` does that for as long as each call's taps are known
    beforehand, so that calls can be skipped. From then on `number` does it, and every call writes.
    """

    def __init__(self, sampler: Sampler, earlier: Mapping[str, int]) -> None:
        #: Held outside steps until the call's event is added, so that events are in the order of their numbers.
        self.lock = threading.RLock()
        self._sampler, self._earlier = sampler, earlier
        #: How often each tap has been reached outside any step, as `plan_ahead` and as `number` count it.
        self._planned: dict[str, int] = {}
        self._reached: dict[str, int] = {}
        self._seq = 0
        self._loss_scale = 0.0  # 0: there is none
        self._forwards: weakref.WeakKeyDictionary[GradientLink, _Forwards] = weakref.WeakKeyDictionary()

    def plan_ahead(
        self, rules: Iterable[SamplingRule], reaches: list[Entry] | None, names: Collection[str]
    ) -> tuple[GatePlans, dict[str, int] | None]:
        """The plans of a call outside any step, and how often its taps were reached before it, if that is known.

        If any tap may give a record, all write their values, and `number` chooses among them.
        """
        sampling = self._sampler.sampling
        due, before = "other" in sampling.modes, None
        with self.lock:
            if reaches is not None and self._reached.keys().isdisjoint(names):
                due, before = False, {name: self._next(name) for name in names}
                for entry in reaches:
                    step = self._next(entry.spec.name)
                    self._planned[entry.spec.name] = step + 1
                    if not due and entry.role is EntryType.VALUE:
                        due = sampling.allows(entry.form.rule(entry.spec.every), "other", step)
            else:
                self.count_as_read(names)
        return {rule: (due and rule.schedule is not Schedule.STATS,) for rule in rules}, before

    def count_as_read(self, names: Iterable[str]) -> None:
        """From now on only `number` counts these taps."""
        with self.lock:
            for name in names:
                self._reached.setdefault(name, self._next(name))

    def next_steps(self) -> dict[str, int]:
        """For the `tap_counter` of each tap that has been reached outside steps, its next step."""
        return {tap_counter(name): step for name, step in (self._planned | self._reached).items() if step}

    def _next(self, name: str) -> int:
        return self._planned.get(name) or self._earlier.get(tap_counter(name), 0)

    def number(
        self,
        batch: WriteBatch,
        moment: WriteTime,
        tick: int,
        reached: dict[str, int] | None,
        notes: WriteNotes,
    ) -> None:
        """Numbers the latest write of the batch, which came `tick` steps after `moment`."""
        steps, sampling = moment.steps, self._sampler.sampling
        if steps is None:
            mode, step, epoch, train_step = "other", 0, ABSENT, moment.train_step
            counts = self._reached if reached is None else reached
        else:
            mode, step, epoch = steps.mode, steps.number(moment.offset + tick), steps.epoch
            train_step = step if mode == "train" else steps.train_step
            counts = steps.calls.setdefault((self, step), {})
        batch.writes.append((_MODES[mode], step, self._seq, epoch, train_step, moment.time, self._loss_scale))

        # The usual write takes no Python for each of its records.
        firsts, wants = batch.group.firsts, self._sampler.wants
        usual = steps is not None and firsts and not batch.lost
        if usual and counts.keys().isdisjoint(firsts) and all(map(wants, firsts)):
            counts.update(firsts)
            self._seq += len(firsts)
            notes.whole_writes[batch.group] += 1
            return

        batch.irregular.append(len(batch.writes) - 1)
        numbers = batch.numbers
        for index, entry in enumerate(batch.group.entries):
            role, name, lost = entry.role, entry.spec.name, index in batch.lost
            token = b"" if entry.token is None or lost else batch.latest(entry.token).tobytes()
            if steps is not None and entry.spec.once_a_step and name in counts:
                numbers += _NO_RECORD
                continue
            if (
                role is EntryType.VALUE
                or role is EntryType.UNKEPT
                or (role is EntryType.UNWANTED and steps is None)
            ):
                count = counts.get(name, 0)
                counts[name] = count + 1
                found = (count, 0, 0) if steps is None else (step, count, 0)
                if entry.link is not None:
                    self._remember(entry.link, counts, token, found[:2])
            elif role is EntryType.GRADIENT:
                found = self._recall(entry, counts, token, None if steps is None else step)

            if (role is EntryType.VALUE or role is EntryType.GRADIENT) and wants(name):
                # In a step the gates have chosen already.
                if steps is not None or sampling.allows(entry.form.rule(entry.spec.every), mode, found[0]):
                    # A gradient is of no use if the scale in it is unknown.
                    if lost or (role is EntryType.GRADIENT and self._loss_scale < 0):
                        notes.lost[name] += 1
                    else:
                        numbers += (*found, self._seq)
                        self._seq += 1
                        notes.numbered[name] += 1
                        continue
            elif role is EntryType.UNWANTED:
                notes.unwanted.add(name)
            elif role is EntryType.LOSS_SCALE:
                self._loss_scale = -1.0 if lost else batch.latest(entry.values[0]).item()
            elif role in (EntryType.LOSS, EntryType.SKIPPED) and steps is not None and not lost:
                value = batch.latest(entry.values[0]).item()
                told = (value, False) if role is EntryType.LOSS else (None, bool(value))
                notes.scaler_events.append(ScalerEvent((mode, step), self._seq, *told))
            numbers += _NO_RECORD

    def _remember(self, link: GradientLink, counts: object, token: bytes, found: tuple[int, int]) -> None:
        forwards = self._forwards.get(link)
        if forwards is None or forwards.counts is not counts:
            forwards = self._forwards[link] = _Forwards(counts)
        elif counts is self._reached and len(forwards.numbers) >= 2 * _REMEMBERED:
            forwards.numbers = dict(itertools.islice(forwards.numbers.items(), _REMEMBERED, None))
        forwards.numbers[token] = (*found, itertools.count())

    def _recall(
        self, entry: Entry, counts: dict[str, int], token: bytes, step: int | None
    ) -> tuple[int, int, int]:
        """The step and call of the forward record that a gradient belongs to, and the gradients that it had before."""
        assert entry.link is not None
        forwards = self._forwards.get(entry.link)
        if forwards is not None and forwards.counts is counts:
            its_step, call, passes = forwards.numbers.get(token) or next(reversed(forwards.numbers.values()))
            return its_step, call, next(passes)
        # The pass was a recomputation, and those run in the reverse order of the forward passes.
        reached = max(counts.get(entry.link.name, 0), 1)
        if step is None:
            return reached - 1, 0, 0
        earlier = counts.get(entry.spec.name, 0)
        counts[entry.spec.name] = earlier + 1
        return step, (reached - 1 - earlier) % reached, earlier // reached

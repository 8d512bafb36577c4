"""Decides, before each call, which of its writes happen."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable

from capture._core.record import tap_counter
from capture._core.sampling import SamplingRule, Schedule
from capture._runtime.sampler import Sampler
from capture._runtime.steps import StepSpan
from capture._runtime.writes import Entry, EntryType
from capture._tf.readback import Stream

#: For each rule, whether each step of a call is recorded.
GatePlans = dict[SamplingRule, tuple[bool, ...]]


def shut(rules: Iterable[SamplingRule]) -> GatePlans:
    return dict.fromkeys(rules, (False,))


class Gates:
    """Outside steps each tap counts its own. That is done here for as long as each call's taps are known beforehand,
    so that calls can be skipped. From then on the drain does it, and every call writes.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._reached: dict[Stream, dict[str, int]] = defaultdict(dict)
        #: Held outside steps until the call's event is added, so that events are in the order of their numbers.
        self.lock = threading.RLock()

    def in_steps(self, rules: Iterable[SamplingRule], steps: StepSpan, offset: int, length: int) -> GatePlans:
        plans: GatePlans = {}
        for rule in rules:
            if length == 1:
                plans[rule] = (self._sampler.is_open(rule, steps.mode, steps.number(offset)),)
            else:
                numbers = map(steps.number, range(offset, offset + length))
                plans[rule] = tuple(self._sampler.is_open(rule, steps.mode, number) for number in numbers)
        return plans

    def outside_steps(
        self,
        rules: Iterable[SamplingRule],
        stream: Stream,
        reaches: list[Entry] | None,
        names: Collection[str],
    ) -> tuple[GatePlans, dict[str, int] | None]:
        """The plans of a call, and how often its taps were reached before it, if that is known.

        If any tap may give a record, all write their values, and the drain chooses among them.
        """
        sampling = self._sampler.sampling
        due, before = "other" in sampling.modes, None
        with self.lock:
            if reaches is not None and stream.numbering.reached.keys().isdisjoint(names):
                reached, due = self._reached[stream], False
                before = {name: self._next(stream, name) for name in names}
                for entry in reaches:
                    name, step = entry.spec.name, self._next(stream, entry.spec.name)
                    reached[name] = step + 1
                    if not due and entry.role is EntryType.VALUE:
                        due = sampling.allows(entry.form.rule(entry.spec.every), "other", step)
        if before is None:
            self.leave_to_drain(stream, names)
        return {rule: (due and rule.schedule is not Schedule.STATS,) for rule in rules}, before

    def leave_to_drain(self, stream: Stream, names: Iterable[str]) -> None:
        with self.lock:
            for name in names:
                stream.numbering.reached.setdefault(name, self._next(stream, name))

    def next_steps(self) -> dict[str, int]:
        """For the `tap_counter` of each tap that has been reached outside steps, its next step."""
        found: dict[str, int] = {}
        for stream, reached in list(self._reached.items()):
            for name, step in (reached | stream.numbering.reached).items():
                found[name] = max(step, found.get(name, 0))
        return {tap_counter(name): step for name, step in found.items() if step}

    def _next(self, stream: Stream, name: str) -> int:
        return self._reached[stream].get(name) or stream.numbering.first_step(name)

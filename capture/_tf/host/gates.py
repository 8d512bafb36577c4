"""Decides, before each call, which of its writes happen."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable

from capture._core.sampling import Gate, Rule
from capture._runtime.steps import Steps
from capture._tf.device.layout import Entry, Role
from capture._tf.host.drain import Drain
from capture._tf.host.stream import Stream

#: For each rule, whether each step of a call is recorded.
Plans = dict[Rule, tuple[bool, ...]]


def shut(rules: Iterable[Rule]) -> Plans:
    return dict.fromkeys(rules, (False,))


class Gates:
    """Outside steps each tap counts its own. That is done here for as long as each call's taps are known beforehand,
    so that calls can be skipped. From then on the drain does it, and every call writes.
    """

    def __init__(self, drain: Drain) -> None:
        self._drain = drain
        #: Every rule by which something may be recorded.
        self.rules: set[Rule] = set()
        self._reached: dict[Stream, dict[str, int]] = defaultdict(dict)
        #: Held outside steps until the call's event is added, so that events are in the order of their numbers.
        self.lock = threading.RLock()

    def is_open(self, rule: Rule, mode: str, step: int) -> bool:
        allows = self._drain.sampling.allows
        if rule.gate is Gate.ANY:
            return any(allows(other, mode, step) for other in list(self.rules) if other.gate is not Gate.ANY)
        return allows(rule, mode, step)

    def in_steps(self, rules: Iterable[Rule], steps: Steps, offset: int, length: int) -> Plans:
        plans: Plans = {}
        for rule in rules:
            if length == 1:
                plans[rule] = (self.is_open(rule, steps.mode, steps.number(offset)),)
            else:
                numbers = map(steps.number, range(offset, offset + length))
                plans[rule] = tuple(self.is_open(rule, steps.mode, number) for number in numbers)
        return plans

    def outside_steps(
        self, rules: Iterable[Rule], stream: Stream, reaches: list[Entry] | None, names: Collection[str]
    ) -> tuple[Plans, dict[str, int] | None]:
        """The plans of a call, and how often its taps were reached before it, if that is known.

        If any tap may give a record, all write their values, and the drain chooses among them.
        """
        sampling = self._drain.sampling
        due, before = "other" in sampling.modes, None
        with self.lock:
            if reaches is not None and stream.numbering.reached.keys().isdisjoint(names):
                reached, due = self._reached[stream], False
                before = {name: reached.get(name, 0) for name in names}
                for entry in reaches:
                    name, step = entry.spec.name, reached.get(entry.spec.name, 0)
                    reached[name] = step + 1
                    if not due and entry.role is Role.VALUE:
                        due = sampling.allows(entry.form.rule(entry.spec.every), "other", step)
        if before is None:
            self.leave_to_drain(stream, names)
        return {rule: (due and rule.gate is not Gate.STATS,) for rule in rules}, before

    def leave_to_drain(self, stream: Stream, names: Iterable[str]) -> None:
        with self.lock:
            for name in names:
                stream.numbering.reached.setdefault(name, self._reached[stream].get(name, 0))

"""Decides, before each call, which of its writes happen."""

from __future__ import annotations

from capture._runtime.steps import Steps
from capture._sampling import Gate, Rule
from capture._tf.device.site import Role
from capture._tf.device.trace import Use
from capture._tf.host.buffer import Buffer
from capture._tf.host.drain import Drain

#: For each rule, whether each step of a call is recorded.
Plans = dict[Rule, tuple[bool, ...]]


def shut(use: Use) -> Plans:
    return dict.fromkeys(use.rules, (False,))


class Gates:
    def __init__(self, drain: Drain) -> None:
        self._drain = drain
        #: Every rule by which something may be recorded.
        self.rules: set[Rule] = set()

    def is_open(self, rule: Rule, mode: str, step: int) -> bool:
        allows = self._drain.sampling.allows
        if rule.gate is Gate.ANY:
            return any(allows(other, mode, step) for other in list(self.rules) if other.gate is not Gate.ANY)
        return allows(rule, mode, step)

    def in_steps(self, use: Use, steps: Steps, offset: int, length: int) -> Plans:
        plans: Plans = {}
        for rule in use.rules:
            if length == 1:
                plans[rule] = (self.is_open(rule, steps.mode, steps.number(offset)),)
            else:
                numbers = map(steps.number, range(offset, offset + length))
                plans[rule] = tuple(self.is_open(rule, steps.mode, number) for number in numbers)
        return plans

    def outside_steps(self, use: Use, buffer: Buffer) -> Plans:
        """Each tap counts its own steps here, so all write their values, and the drain chooses among them."""
        due = self._may_record(use, buffer)
        return {rule: (due and rule.gate is not Gate.STATS,) for rule in use.rules}

    def could_skip(self, use: Use) -> bool:
        """Whether whole calls outside steps could be skipped, given counts that are up to date."""
        sampling = self._drain.sampling
        sparse = sampling.steps is not None or all((rule.every or sampling.every) != 1 for rule in use.rules)
        return sparse and use.reaches is not None

    def _may_record(self, use: Use, buffer: Buffer) -> bool:
        """Whether a call may give a record. If it surely gives none, its taps are counted as reached."""
        sampling = self._drain.sampling
        if "other" not in sampling.modes:
            return False
        with self._drain.lock:
            stream = self._drain.stream(buffer.worker, buffer.variables.replica)
            if use.reaches is None or stream.events:
                return True
            reached: dict[str, int] = {}
            for entry in use.reaches:
                name, rule = entry.spec.name, entry.form.rule(entry.spec.every)
                step = reached.get(name, stream.reached.get(name, 0))
                if entry.role is Role.VALUE and sampling.allows(rule, "other", step):
                    return True
                reached[name] = step + 1
            stream.reached.update(reached)
            return False

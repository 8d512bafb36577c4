"""Decides which taps and steps a session records.

A traced write has a gate, by which the host tells it whether to record. So sampling changes with no retrace. This
module makes the plans for those gates, and a back end carries them to its device.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from capture._core.options import Options
from capture._core.sampling import SamplingRule, Schedule
from capture._runtime.steps import StepSpan

#: For each rule, whether each step of a call is recorded.
GatePlans = dict[SamplingRule, tuple[bool, ...]]


def shut(rules: Iterable[SamplingRule]) -> GatePlans:
    return dict.fromkeys(rules, (False,))


class Sampler:
    def __init__(self, options: Options) -> None:
        #: `Session.sample` replaces it.
        self.sampling = options.sampling
        #: Whether `include` and `exclude` let a tap of this name be recorded.
        self.wants = functools.cache(options.wants)
        #: Every rule by which something may be recorded.
        self.rules: set[SamplingRule] = set()

    def is_open(self, rule: SamplingRule, mode: str, step: int) -> bool:
        allows = self.sampling.allows
        if rule.schedule is not Schedule.ANY:
            return allows(rule, mode, step)
        return any(
            allows(other, mode, step) for other in list(self.rules) if other.schedule is not Schedule.ANY
        )

    def plans(self, rules: Iterable[SamplingRule], steps: StepSpan, offset: int, length: int) -> GatePlans:
        """For a call that runs `length` of the steps, after the first `offset`."""
        plans: GatePlans = {}
        for rule in rules:
            if length == 1:  # as nearly always, and a generator would cost the step more
                plans[rule] = (self.is_open(rule, steps.mode, steps.number(offset)),)
            else:
                numbers = map(steps.number, range(offset, offset + length))
                plans[rule] = tuple(self.is_open(rule, steps.mode, number) for number in numbers)
        return plans

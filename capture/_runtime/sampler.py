"""Decides which taps and steps a session records."""

from __future__ import annotations

import functools

from capture._core.options import Options
from capture._core.sampling import SamplingRule, Schedule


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

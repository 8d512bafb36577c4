"""The host's side of an open session, which is the same for every back end.

A back end asks `sampler` whether a step is recorded, describes what it wrote in the terms of `writes`, and hands that
to the `drain`. The drain has the writes numbered (`numbering`) and turned into records (`blocks`), and passes those
through the `stages` to the transport.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from capture._core.options import Options
    from capture._runtime.diagnostics import Diagnostics
    from capture._runtime.drain import Drain
    from capture._runtime.expected import ExpectedTaps
    from capture._runtime.sampler import Sampler
    from capture._runtime.signals import DeferredSignals
    from capture._runtime.steps import StepClock


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """The parts of an open session that a back end works with."""

    options: Options
    worker: int
    sampler: Sampler
    clock: StepClock
    drain: Drain
    signals: DeferredSignals
    expected: ExpectedTaps
    diagnostics: Diagnostics

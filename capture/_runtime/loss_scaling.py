"""What loss scalers did in each step, from which follows whether a NaN or Inf in it is only an overflow.

A scaler skips any step whose gradients are not finite, whatever made them so. A lower scale helps only if the loss was
finite, and only what was computed from the scaled loss can have overflowed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from capture._core.record import TapRole

_REMEMBERED = 4096  # steps

#: A mode, and a step's number in it.
_StepId = tuple[str, int]
#: A worker, and a replica of it.
_Replica = tuple[int, int]


class ScalerEvent(NamedTuple):
    """A scaler was given a `loss`, or else it has applied or `skipped` its gradients."""

    step: _StepId
    seq: int  # of the replica's next record
    loss: float | None = None
    skipped: bool = False


@dataclass
class _Step:
    #: For each replica, the `seq` of its first record after a loss was scaled.
    scaled_from: dict[_Replica, int] = field(default_factory=dict)
    finite: bool = True  # all of its losses
    decided: bool = False
    skipped: bool = False


class LossScaling:
    def __init__(self) -> None:
        self._steps: dict[_StepId, _Step] = {}

    def note(self, replica: _Replica, event: ScalerEvent) -> None:
        step = self._steps.setdefault(event.step, _Step())
        if event.loss is None:
            step.decided, step.skipped = True, step.skipped or event.skipped
        else:
            step.scaled_from.setdefault(replica, event.seq)
            step.decided, step.finite = False, step.finite and math.isfinite(event.loss)

    def forget_old_steps(self) -> None:
        for old in list(self._steps)[:-_REMEMBERED] if len(self._steps) > 2 * _REMEMBERED else ():
            del self._steps[old]

    def overflowed(self, step: _StepId) -> bool:
        """Whether it was skipped for gradients that a lower scale may make finite."""
        found = self._steps.get(step)
        return found is not None and found.skipped and found.finite

    def undecided(self, step: _StepId) -> bool:
        """Whether a scaler may yet skip it. An eager script's step counts as ended before its optimizer runs."""
        found = self._steps.get(step)
        return (
            found is not None and found.finite and not found.decided and step == next(reversed(self._steps))
        )

    def may_hold_scale(self, step: _StepId, role: TapRole, replica: _Replica, seq: int) -> bool:
        """Whether a record is a gradient, or a value of the user's that may have been computed from one."""
        found = self._steps.get(step)
        later = found is not None and seq >= found.scaled_from.get(replica, math.inf)
        return role.endswith("_grad") or (role in ("tap", "log") and later)

"""The NaN guard: flags the records that hold a NaN or Inf, and reports the first.

It learns that from their statistics. Those of a value stay with it, so neither the writer nor a reader scans it again.

A loss scaler's overflow is no fault. But a scaler skips any step whose gradients are not finite, whatever made them so.
A lower scale helps only if the loss was finite, and only what was computed from the scaled loss can have overflowed.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from capture._core.errors import NonFiniteError
from capture._core.options import Options
from capture._core.record import MODES, Block, NonFinite, Record, TapRole
from capture._core.statistics import statistics_of_block
from capture._runtime.numbering import ScalerEvent
from capture._runtime.stages import Drained, Stage, StageContext, TapBlock
from capture._runtime.steps import StepId

_REMEMBERED = 4096  # steps

#: A worker, and a replica of it.
_Replica = tuple[int, int]

_COLUMNS = ["mode", "step", "worker", "replica", "seq", "nonfinite"]


@dataclass
class _Step:
    #: For each replica, the `seq` of its first record after a loss was scaled.
    scaled_from: dict[_Replica, int] = field(default_factory=dict)
    finite: bool = True  # all of its losses
    decided: bool = False
    skipped: bool = False


class LossScaling:
    """What loss scalers did in each step."""

    def __init__(self) -> None:
        self._steps: dict[StepId, _Step] = {}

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

    def overflowed(self, step: StepId) -> bool:
        """Whether it was skipped for gradients that a lower scale may make finite."""
        found = self._steps.get(step)
        return found is not None and found.skipped and found.finite

    def undecided(self, step: StepId) -> bool:
        """Whether a scaler may yet skip it. An eager script's step counts as ended before its optimizer runs."""
        found = self._steps.get(step)
        return (
            found is not None and found.finite and not found.decided and step == next(reversed(self._steps))
        )

    def may_hold_scale(self, step: StepId, role: TapRole, replica: _Replica, seq: int) -> bool:
        """Whether a record is a gradient, or a value of the user's that may have been computed from one."""
        found = self._steps.get(step)
        later = found is not None and seq >= found.scaled_from.get(replica, math.inf)
        return role.endswith("_grad") or (role in ("tap", "log") and later)


class NonFiniteGuard(Stage):
    """Holds non-finite records until their step ends, when it is known whether a loss scale explains them."""

    order = 30

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._held: list[TapBlock] = []
        self._scaling = LossScaling()
        self._reported = self._stopped = False
        selectors = context.options.allow_nonfinite
        self._allows = functools.cache(lambda name: any(s.matches(name, None) for s in selectors))

    def withheld(self) -> Counter[str]:
        return Counter(one.block.name for one in self._held for _ in range(len(one.block)))

    def process(self, drained: Drained) -> None:
        self._scaling.forget_old_steps()
        for replica, event in drained.scaler_events:
            self._scaling.note(replica, event)
        drained.overflowed = self._scaling.overflowed
        new, drained.blocks = drained.blocks, []
        for one in map(_with_statistics, new):
            found = one.spec.replay is None and _flag(
                one.block, one.spec.allow_nonfinite or self._allows(one.spec.name)
            )
            (self._held if found else drained.blocks).append(one)
        faults = self._settle(drained) if self._held else []
        self.holding = bool(self._held)
        if faults and not self._reported:
            first, options = min(faults, key=lambda record: (record.time, record.seq)), self.context.options
            self._reported, drained.first_nonfinite = True, (first.mode, first.step)
            error = _describe(first, self.context.path, options)
            self.context.diagnostics.report("nonfinite", error, options.on_nonfinite)

    def stop(self, failed_at: StepId | None) -> None:
        self._stopped = True

    def _settle(self, drained: Drained) -> list[Record]:
        """Passes on the held records whose steps have ended. Returns the first at fault in each block."""
        held, self._held = self._held, []
        faults, scaling, unfinished = [], self._scaling, () if drained.flush else drained.unfinished()
        patient = not drained.flush and not self._stopped
        for one in held:
            keys, running = one.block.keys, np.zeros(len(one.block), bool)
            for row, (mode, number, worker, replica, seq, flag) in enumerate(keys[_COLUMNS].tolist()):
                step = MODES[mode], number
                scaled = flag == NonFinite.FOUND and scaling.may_hold_scale(
                    step, one.spec.role, (worker, replica), seq
                )
                running[row] = step in unfinished or (scaled and patient and scaling.undecided(step))
                if scaled and not running[row] and scaling.overflowed(step):
                    keys["nonfinite"][row] = NonFinite.SKIPPED
            if running.any():
                self._held.append(one.take(np.flatnonzero(running)))
                one = one.take(np.flatnonzero(~running))
            drained.blocks += [one] if len(one.block) else []
            rows = np.flatnonzero(one.block.keys["nonfinite"] == NonFinite.FOUND)
            faults += [one.block.record(row, 0) for row in rows[:1]]
        return faults


def _with_statistics(one: TapBlock) -> TapBlock:
    """If its values could hold a NaN."""
    block = one.block
    if (
        block.values is None
        or one.spec.replay is not None
        or not ("float" in block.dtype or "complex" in block.dtype)
    ):
        return one
    return one._replace(block=replace(block, stats=statistics_of_block(block)))


def _flag(block: Block, allowed: bool) -> bool:
    """Fills in the block's `nonfinite` column, and returns whether any record is flagged as found."""
    if block.stats is None or not np.count_nonzero(bad := block.stats["nans"] + block.stats["infs"]):
        return False
    block.keys["nonfinite"][bad > 0] = NonFinite.ALLOWED if allowed else NonFinite.FOUND
    return not allowed


def _describe(record: Record, path: str, options: Options) -> NonFiniteError:
    assert record.stats is not None
    nans, infs, where = record.stats["nans"], record.stats["infs"], ""
    if isinstance(record.value, np.ndarray) and record.value.ndim:
        with np.errstate(invalid="ignore"):
            bad = ~np.isfinite(record.value)
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1)).tolist()
        where = f", in example rows {rows[:10]}" + (f" and {len(rows) - 10} more" if len(rows) > 10 else "")
    kept = f"The last {options.flight} steps are in {path}" if options.flight else f"It is in {path}"
    return NonFiniteError(
        f"The tap {record.name!r} holds {nans:.0f} NaN and {infs:.0f} Inf at {record.mode} step {record.step}, "
        f"replica {record.replica}, call {record.call}{where}. {kept}: see `first_nonfinite()`. "
        f"{how_to_explain(path, options.replay is not False)} "
        "If the value is on purpose, as in a mask, pass allow_nonfinite=."
    )


def how_to_explain(path: str, kept: bool) -> str:
    if kept:
        return f"To find the op, line and examples at fault, call capture.explain({path!r}, model)."
    return "To find the op, line and examples at fault, open the session with replay=True and call capture.explain."

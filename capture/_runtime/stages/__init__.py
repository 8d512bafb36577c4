"""The stages that drained records pass on their way to the transport.

To add one, put a module in this folder with a subclass of `Stage`. Its `process` may look at the records, change them
or hold them back, and its other methods follow the session's life. Replay's stage is in `_replay/keeper.py`.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections import Counter
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from capture._core.options import Options
from capture._core.record import Array, Block
from capture._core.spec import CallbackGroup, TapSpec
from capture._runtime.diagnostics import Diagnostics, Periodic
from capture._runtime.notices import Notices
from capture._runtime.numbering import ScalerEvent
from capture._runtime.sampler import Sampler
from capture._runtime.steps import StepId


class TapBlock(NamedTuple):
    block: Block
    spec: TapSpec
    callback_group: CallbackGroup | None
    batch: int  # the same for the blocks of one drain that were written together

    def take(self, rows: Array) -> TapBlock:
        return self._replace(block=self.block.take(rows))


@dataclass
class Drained:
    """All that one drain brought from the replicas. A stage may change it."""

    #: The steps that are running, or whose writes are not all drained.
    unfinished: Callable[[], Container[StepId]]
    #: Nothing may be held back for later.
    flush: bool
    blocks: list[TapBlock] = field(default_factory=list)
    #: What loss scalers did, each with its worker and replica.
    scaler_events: list[tuple[tuple[int, int], ScalerEvent]] = field(default_factory=list)
    #: Whether a loss scaler skipped a step only because its gradients overflowed. The NaN guard sets it.
    overflowed: Callable[[StepId], bool] = lambda _: False
    #: The step of the session's first NaN or Inf, if it is among these.
    first_nonfinite: StepId | None = None


@dataclass(frozen=True, kw_only=True)
class StageContext:
    options: Options
    sampler: Sampler
    diagnostics: Diagnostics
    notices: Notices
    path: str
    attempt: int
    worker: int
    workers: int
    #: Counts a loss in `dropped`, and tells the user its cause. Any thread may call it.
    lose: Callable[[Mapping[str, int], str], None]
    #: A block in which the stages have seen all that was written before it, and the drain waits.
    caught_up: Callable[[], AbstractContextManager[None]]


class Stage:
    #: Stages with lower numbers see the records first.
    order: ClassVar[int]
    #: It holds records that the next drain may release, so there should be one soon.
    holding = False
    #: Work of its own that it repeats while the session is open.
    periodic: Periodic | None = None

    def __init__(self, context: StageContext) -> None:
        self.context = context

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return True

    def withheld(self) -> Counter[str]:
        """By tap, the records that it has kept back so far. Any others that it doesn't pass on count as lost."""
        return Counter()

    def start(self) -> None:
        """As the session opens. `stop` is called even if this was cut short."""
        if self.periodic is not None:
            self.periodic.start()

    def process(self, drained: Drained) -> None:
        """In whichever thread drains, with the drain's lock held."""

    def after_drain(self) -> None:
        """In a thread of the user's that has waited for a drain, with no lock held."""

    def stop(self, failed_at: StepId | None) -> None:
        """Before the last drain. `failed_at` is the latest training step, if an error ends the session."""
        if self.periodic is not None:
            self.periodic.stop()

    def closed(self) -> None:
        """Once the store has all that it will get, however the session ended."""

    def finish(self) -> None:
        """Once a session that ended well has stored everything."""


def create_stages(context: StageContext) -> list[Stage]:
    """Those that the session's options call for, in their order."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    kinds = sorted(Stage.__subclasses__(), key=lambda kind: kind.order)
    return [kind(context) for kind in kinds if kind.is_needed(context)]

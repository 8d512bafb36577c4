"""Gives the steps of `fit`, `evaluate` and `predict` their numbers and epochs."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from capture._core.record import ABSENT
from capture._keras import multi_worker
from capture._keras.internals import KerasFlavor, checkpoint_savers
from capture._keras.step_function import StepFunction
from capture._keras.types import Model
from capture._keras.watch.ids import add_ids
from capture._keras.watch.watchers import Watchers
from capture._runtime.notices import Notices
from capture._runtime.patches import Original, Patches
from capture._runtime.steps import StepClock


@dataclass(frozen=True)
class StepFunctions:
    """Wraps each step function that a model makes or uses in the session."""

    _wrap: Callable[[Model, str], StepFunction]
    _all: weakref.WeakSet[StepFunction] = field(default_factory=weakref.WeakSet)

    def make(self, phase: str, make: Original, model: Model, force: bool = False) -> StepFunction:
        current = getattr(model, f"{phase}_function")
        if isinstance(current, StepFunction) and not force:
            return current
        multi_worker.notice(model)
        make(model, force=force)
        function = self._wrap(model, phase)
        self._all.add(function)
        return function

    def restore(self) -> None:
        for function in list(self._all):
            function.restore()


@dataclass(frozen=True)
class Epochs:
    """Follows the epochs of `fit`, with a callback that it adds to the user's."""

    _clock: StepClock
    _watchers: Watchers
    _notices: Notices
    _is_chief: bool
    #: If step numbers are to go on from an earlier attempt's, each mode's first step after those.
    _resumed: Mapping[str, int] | None
    #: Stores all that was recorded. `None` if steps are held back on purpose.
    _flush: Callable[[], None] | None

    def fit(
        self, flavor: KerasFlavor, fit: Original, model: Model, *args: object, **kwargs: object
    ) -> object:
        self._watchers.fitting(model)
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        given, here, outer = call.arguments.get("callbacks"), self._clock.here, self._clock.here.epoch
        ours: Any = flavor.api.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: self._begin(int(epoch), (ours.params or {}).get("steps")),
            on_epoch_end=lambda epoch, _: self._end(epoch),
        )
        with Patches() as patches:
            patches.on_restore(lambda: setattr(here, "epoch", outer))
            for saver in checkpoint_savers(flavor, given):
                patches.wrap(*saver, self._save)
            # It goes first, before any callback can make a checkpoint.
            if isinstance(given, flavor.api.callbacks.CallbackList):
                ours.set_params(getattr(given, "params", None))
                patches.set(given, "callbacks", [ours, *given.callbacks])
            else:
                call.arguments["callbacks"] = [ours, given or []]
            return add_ids(self._watchers.wants_ids, fit, *call.args, **call.kwargs)

    def _save(self, save: Original, /, *args: object, **kwargs: object) -> object:
        """A job that restarts from a checkpoint doesn't repeat the steps before it, so they are stored first."""
        if self._flush is not None:
            self._flush()
        return save(*args, **kwargs)

    def _begin(self, epoch: int, length: int | None) -> None:
        clock = self._clock
        if self._resumed is not None and epoch and clock.here.epoch == clock.train_step == ABSENT:
            first = self._notices.steps_at(epoch)
            if first is None:  # that attempt never got there, or was not recorded
                first = {"train": epoch * length} if length else dict(self._resumed)
            dict.update(clock.next, first)
        clock.here.epoch = epoch

    def _end(self, epoch: int) -> None:
        if self._is_chief:
            self._notices.mark_epoch(epoch + 1, self._clock.next)

"""Gives the steps of `fit`, `evaluate` and `predict` their numbers and epochs."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from capture._core.record import ABSENT, MODES
from capture._hooks.attributes import Hooks, Original
from capture._keras import multi_worker
from capture._keras.internals import KerasFlavor, backup_savers, updates_so_far
from capture._keras.step_function import StepFunction
from capture._keras.types import Model
from capture._keras.watch.ids import add_ids
from capture._keras.watch.watchers import Watchers
from capture._runtime.notices import Notices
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
    """Follows the epochs of `fit`, with a callback that it adds to the user's.

    It notes the step numbers at each point from which Keras can start again: an epoch's end, and a backup.
    """

    _clock: StepClock
    _watchers: Watchers
    _notices: Notices
    _is_chief: bool
    #: The run has earlier attempts, and `start_step` doesn't say where this one begins.
    _resumed: bool

    def fit(
        self, flavor: KerasFlavor, fit: Original, model: Model, *args: object, **kwargs: object
    ) -> object:
        self._watchers.fitting(model)
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        given, here, outer = call.arguments.get("callbacks"), self._clock.here, self._clock.here.epoch
        backups = backup_savers(flavor, given)
        ours: Any = flavor.api.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: self._begin(model if backups else None, int(epoch), ours.params),
            on_epoch_end=lambda epoch, _: self._mark(str(epoch + 1)),
            # Keras deletes the backup then, so a later `fit` is a new one.
            on_train_end=lambda _: self._notices.forget_steps(_backup_name(0)) if backups else None,
        )
        with Hooks() as hooks:
            hooks.on_restore(lambda: setattr(here, "epoch", outer))
            for saver in backups:
                hooks.wrap(*saver, functools.partial(self._back_up, model))
            # It goes first, before any callback can make a checkpoint.
            if isinstance(given, flavor.api.callbacks.CallbackList):
                ours.set_params(getattr(given, "params", None))
                hooks.set(given, "callbacks", [ours, *given.callbacks])
            else:
                call.arguments["callbacks"] = [ours, given or []]
            return add_ids(self._watchers.wants_ids, fit, *call.args, **call.kwargs)

    def _back_up(self, model: Model, save: Original, /, *args: object, **kwargs: object) -> object:
        if updates := updates_so_far(model):
            self._mark(_backup_name(updates))
        return save(*args, **kwargs)

    def _begin(self, backed_up: Model | None, epoch: int, params: dict[str, Any] | None) -> None:
        clock = self._clock
        if clock.here.epoch == ABSENT:
            if self._resumed and clock.train_step == ABSENT:
                self._go_back(backed_up, epoch, (params or {}).get("steps"))
            if backed_up is not None and not epoch and not updates_so_far(backed_up):
                self._mark(_backup_name(0))  # a crash before the first backup starts from here
        clock.here.epoch = epoch

    def _go_back(self, backed_up: Model | None, epoch: int, length: int | None) -> None:
        """Finds the step numbers of the point that Keras has restored, if it has restored any."""
        first = self._notices.steps_at(str(epoch)) if epoch else None
        if backed_up is not None and ((updates := updates_so_far(backed_up)) or not epoch):
            first = self._notices.steps_at(_backup_name(updates or 0)) or first
        if first is None and epoch and length:  # that attempt never got there, or was not recorded
            first = {"train": epoch * length}
        if first is not None:
            self._clock.move_to(first)

    def _mark(self, name: str) -> None:
        if self._is_chief:
            self._notices.mark_steps(name, {mode: self._clock.next[mode] for mode in MODES})


def _backup_name(updates: int) -> str:
    """A backup may be made in the middle of an epoch. It holds the optimizer's count, which tells which one it is."""
    return f"update {updates}"

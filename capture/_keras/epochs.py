"""Gives the steps of `fit` their epochs, and after a restart, the numbers that they had before.

A callback that goes before the user's notes the step numbers at each point from which Keras can start again: an epoch's
end, and a backup. A later attempt looks up the point that Keras has restored.
"""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from capture._core.nests import leaves
from capture._core.record import ABSENT, MODES
from capture._hooks.attributes import Hooks, Original
from capture._keras import Model, internals
from capture._keras.batch import add_ids
from capture._keras.internals import Attribute, KerasFlavor
from capture._keras.watch import Watchers
from capture._runtime import backend
from capture._runtime.notices import Notices
from capture._runtime.steps import StepClock


@dataclass(frozen=True, kw_only=True)
class Epochs:
    clock: StepClock
    watchers: Watchers
    notices: Notices
    is_chief: bool
    #: The run has earlier attempts, and `start_step` doesn't say where this one begins.
    resumed: bool

    def fit(
        self, flavor: KerasFlavor, fit: Original, model: Model, *args: object, **kwargs: object
    ) -> object:
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        given, here, outer = call.arguments.get("callbacks"), self.clock.here, self.clock.here.epoch
        callbacks = list(
            given.callbacks if isinstance(given, flavor.api.callbacks.CallbackList) else leaves(given)
        )
        keeps_best = any(_keeps_best(flavor, one) for one in callbacks)
        self.watchers.fit_begins(model, self.clock.next["train"], keeps_best=keeps_best)
        backups = _backup_savers(flavor, callbacks)
        ours: Any = flavor.api.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: self._begin(model if backups else None, int(epoch), ours.params),
            on_epoch_end=lambda epoch, _: self._mark(str(epoch + 1)),
            # Keras deletes the backup then, so a later `fit` is a new one.
            on_train_end=lambda _: self.notices.forget_steps(_backup_name(0)) if backups else None,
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
                call.arguments["callbacks"] = [ours, *leaves(given or [])]
            return add_ids(self.watchers.wants_ids, fit, *call.args, **call.kwargs)

    def _back_up(self, model: Model, save: Original, /, *args: object, **kwargs: object) -> object:
        if updates := updates_so_far(model):
            self._mark(_backup_name(updates))
        return save(*args, **kwargs)

    def _begin(self, backed_up: Model | None, epoch: int, params: dict[str, Any] | None) -> None:
        clock = self.clock
        if clock.here.epoch == ABSENT:
            if self.resumed and clock.train_step == ABSENT:
                self._go_back(backed_up, epoch, (params or {}).get("steps"))
            if backed_up is not None and not epoch and not updates_so_far(backed_up):
                self._mark(_backup_name(0))  # a crash before the first backup starts from here
        clock.here.epoch = epoch

    def _go_back(self, backed_up: Model | None, epoch: int, length: int | None) -> None:
        """Finds the step numbers of the point that Keras has restored, if it has restored any."""
        first = self.notices.steps_at(str(epoch)) if epoch else None
        if backed_up is not None and ((updates := updates_so_far(backed_up)) or not epoch):
            first = self.notices.steps_at(_backup_name(updates or 0)) or first
        if first is None and epoch and length:  # that attempt never got there, or was not recorded
            first = {"train": epoch * length}
        if first is not None:
            self.clock.move_to(first)

    def _mark(self, name: str) -> None:
        if self.is_chief:
            self.notices.mark_steps(name, {mode: self.clock.next[mode] for mode in MODES})


def _backup_name(updates: int) -> str:
    """A backup may be made in the middle of an epoch. It holds the optimizer's count, which tells which one it is."""
    return f"update {updates}"


def _backup_savers(flavor: KerasFlavor, callbacks: list[Any]) -> list[Attribute]:
    """The method with which each `BackupAndRestore` among these callbacks saves."""
    name = "_backup" if flavor.is_legacy else "_save_model"
    return [(one, name) for one in callbacks if isinstance(one, flavor.api.callbacks.BackupAndRestore)]


def _keeps_best(flavor: KerasFlavor, callback: Any) -> bool:
    """Whether it restores or saves the weights that do best in validation."""
    kinds = flavor.api.callbacks
    keeps = (isinstance(callback, kinds.EarlyStopping) and callback.restore_best_weights) or (
        isinstance(callback, kinds.ModelCheckpoint) and callback.save_best_only
    )
    return bool(keeps and callback.monitor.startswith("val_"))


def updates_so_far(model: Model) -> int | None:
    """The count of the model's optimizer, if it has one that is up to date. Reading it waits for the device."""
    if backend.name() == "jax":  # where `fit` holds the state apart from the model
        model.jax_state_sync()
    count = getattr(getattr(model, "optimizer", None), "iterations", None)
    return (
        None
        if count is None or has_coordinator(model)
        else int(np.asarray(backend.current().as_array(count)))
    )


def has_coordinator(model: Model) -> bool:
    """Whether its steps run on a parameter server's workers, which only tf-keras can do."""
    return internals.is_legacy(model) and model._cluster_coordinator is not None

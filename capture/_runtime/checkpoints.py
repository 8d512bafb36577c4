"""Ties each checkpoint to the step at which it was saved.

A job that restarts from a checkpoint doesn't repeat the steps before it, so those are stored before it is saved. It
does repeat the steps after it, so a later attempt that restores it goes back to that step.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from capture._hooks.attributes import Original
from capture._runtime import backend
from capture._runtime.notices import Notices
from capture._runtime.steps import StepClock


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """`save` and `restore` go around the frameworks' functions that write and read one."""

    clock: StepClock
    notices: Notices
    store_records: Callable[[], None]
    store_notices: Callable[[], None]
    worker: int
    workers: int

    def save(self, save: Original, /, *args: object, **kwargs: object) -> object:
        if backend.current().is_tracing():
            return save(*args, **kwargs)
        name = self._name(*args, *kwargs.values()) if self.worker == 0 else None
        # A kill between overwriting the file and noting its step must not leave the step of the old one.
        if name is not None and self.notices.steps_at(name) is not None:
            self.notices.forget_steps(name)
        self.store_records()
        result = save(*args, **kwargs)
        if name is not None:
            # A v1 `Saver` adds a number to the path, and returns that.
            self.notices.mark_steps(self._name(result) or name, {"train": self.clock.next["train"]})
            self.store_notices()
        return result

    def restore(self, restore: Original, /, *args: object, **kwargs: object) -> object:
        name = self._name(*args, *kwargs.values())
        result = restore(*args, **kwargs)
        if name is not None and (steps := self.notices.steps_at(name)) is not None:
            self.clock.note_restored(steps["train"])
        return result

    def _name(self, *arguments: Any) -> str | None:
        """A hash of the first path or HDF5 group among these, since a URL may hold a secret."""
        for one in arguments:
            path = one.file.filename if type(one).__module__.startswith("h5py.") else one
            if isinstance(path, (str, os.PathLike)):
                # Each of several workers may have a copy in a folder of its own.
                place = os.path.basename(path) if self.workers > 1 else os.path.realpath(path)
                return f"checkpoint {hashlib.sha256(os.fsencode(place)).hexdigest()[:16]}"
        return None

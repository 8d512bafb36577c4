"""`tensorboard=`: the chief turns the stored run into events while it grows, so they cover all workers."""

from __future__ import annotations

from capture._core.errors import CaptureWarning
from capture._runtime.diagnostics import Periodic
from capture._runtime.stages import Stage, StageContext


class TensorBoard(Stage):
    order = 55

    @staticmethod
    def is_needed(context: StageContext) -> bool:
        return context.options.tensorboard is not None and context.worker == 0

    def __init__(self, context: StageContext) -> None:
        from capture._analysis.export.tensorboard import LiveEvents

        super().__init__(context)
        options = context.options
        self._events = LiveEvents(
            context.path, context.attempt, str(options.tensorboard), options.storage_options
        )
        self.periodic = Periodic("capture-tensorboard", options.flush_every, self._write, context.diagnostics)

    def closed(self) -> None:
        self._write(last=True)

    def _write(self, *, last: bool = False) -> None:
        try:
            self._events.write(last=last)
        except OSError as error:
            message = (
                f"TensorBoard's events in {self.context.options.tensorboard} lack some steps: {error} The records "
                "are not affected, and `capture export --format tensorboard` writes them all."
            )
            self.context.diagnostics.report("tensorboard", CaptureWarning(message), "warn")

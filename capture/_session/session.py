"""`capture.session`: what the user holds. It chooses the back end, and has a `Recording` for as long as it is open."""

from __future__ import annotations

import dataclasses
import os
import threading
import warnings
from collections.abc import Collection
from types import TracebackType
from typing import TYPE_CHECKING, ClassVar, TypedDict, Unpack

from capture._core import display
from capture._core.errors import CaptureWarning
from capture._core.options import SessionOptions, disabled, parse
from capture._core.record import ABSENT
from capture._core.sampling import Every
from capture._core.text import without_secrets
from capture._hooks.attributes import Hooks
from capture._runtime import active, backend
from capture._session.recording import Recording
from capture._store.location import in_memory, open_files

if TYPE_CHECKING:
    from capture._analysis.read.run import Run

_opening = threading.Lock()


class _Sampling(TypedDict, total=False):
    every: Every | None
    steps: int | Collection[int] | None
    modes: str | Collection[str] | None
    values_every: Every | None


class Session:
    """One run being recorded. `capture.session` makes it, and `with` opens and closes it.

    In a notebook, `start` and `close` do that, so that it can span cells.
    """

    #: The one that `start` opened, while it is open. The user may no longer have a name for it.
    _started: ClassVar[Session | None] = None

    def __init__(self, path: str | os.PathLike[str] | None = None, **options: Unpack[SessionOptions]) -> None:
        self._path = path
        self._options = parse(options)
        self._recording: Recording | None = None
        self._entered = False
        self._dropped: dict[str, int] = {}
        self._fixes = Hooks()

    @property
    def path(self) -> str | None:
        """The run's folder or URL. Before the session opens, and under `CAPTURE_DISABLE`, it is as given."""
        return None if self._path is None else os.fspath(self._path)

    @property
    def run(self) -> Run:
        """The run, opened for reading. In an open session it has all that has been recorded so far."""
        if not self._entered or disabled():
            raise RuntimeError(
                "This session has no run, because it has not been opened or CAPTURE_DISABLE is set."
            )
        self.flush()
        from capture._analysis.read.run import open

        return open(str(self.path), storage_options=self._options.storage_options)

    @property
    def dropped(self) -> dict[str, int]:
        """How many records of each tap have been lost so far. Empty when none has."""
        return dict(self._dropped) if self._recording is None else self._recording.transport.dropped

    def flush(self) -> None:
        """Returns once all that was recorded can be read, with the steps that `flight` holds."""
        if self._recording is not None:
            self._recording.flush()
            self._recording.diagnostics.raise_pending()

    def keep_step(self) -> int | None:
        """Keeps the latest finished training step for `capture.replay`, and returns its number.

        The session must have been opened with `replay=`. It returns `None` if the step could not be stored, which
        counts in `dropped`, and under `CAPTURE_DISABLE`.
        """
        if self._entered and disabled():
            return None
        if self._recording is None or self._recording.ended or self._recording.replay is None:
            raise RuntimeError(
                "keep_step needs an open session that has been holding the batches. Open it with replay=True."
            )
        kept: int | None = self._recording.replay.keep_latest()
        return kept

    def sample(self, **options: Unpack[_Sampling]) -> None:
        """Changes `every`, `steps`, `modes` or `values_every` from the next call of the step on, with no retrace.

        `None` restores an option's default. Any thread may call this.
        """
        if unknown := options.keys() - _Sampling.__optional_keys__:
            raise TypeError(
                f"`{min(unknown)}` can't change in an open session. Only `every`, `steps`, `modes` and "
                "`values_every` can."
            )
        parsed = parse(options)
        if parsed.values_every is not None and self._options.values_every is None:
            raise ValueError(
                "`values_every` can change only in a session that opened with it, because keeping values is part "
                "of the trace. Open the session with any values_every=."
            )
        changes = {name: getattr(parsed, name) for name in options}
        if (recording := self._recording) is None or recording.ended:
            self._options = dataclasses.replace(self._options, **changes)
            return
        with recording.drain.caught_up():  # what is waiting was recorded under the old options
            recording.sampler.sampling = dataclasses.replace(recording.sampler.sampling, **changes)

    def start(self) -> Session:
        """Opens the session until `close` is called, and returns it. Starting it again while it is open does nothing.

        A session that an earlier `start` left open is closed first, with a warning, so a cell can be run twice.
        """
        if (other := Session._started) is self:
            return self
        if other is not None and not self._entered:
            if not disabled():
                self._refuse_path_of(other)
                warnings.warn(f"The session that recorded to {other.path} is now closed.", CaptureWarning, 2)
            other.close()
        Session._started = self.__enter__()
        return self

    def close(self) -> None:
        """Stores all that is left, and ends the session. Closing twice is fine."""
        self.__exit__(None, None, None)

    def _refuse_path_of(self, other: Session) -> None:
        """Before the other is closed for the sake of one that could not open."""
        if self._path is None or self._options.if_exists != "error":
            return
        if open_files(self._path, self._options.storage_options).path == other.path:
            raise FileExistsError(
                f"A session is already recording to {other.path}, and goes on. To start that run anew, pass "
                'if_exists="overwrite". To keep it, pass another path.'
            )

    def __repr__(self) -> str:
        return f"<capture.Session {without_secrets(self.path or 'with no path yet')}: {self._state()}>"

    def _repr_html_(self) -> str:
        path = display.code(without_secrets(self.path or "with no path yet"))
        parts = [display.line(display.bold("capture.Session "), path, f": {self._state()}")]
        if dropped := self.dropped:
            parts.append(display.table(["tap", "records lost"], list(dropped.items())))
        return display.panel("bad" if dropped else "plain", *parts)

    def _state(self) -> str:
        """It waits for nothing, and raises none of the errors that are pending."""
        if not self._entered:
            return "not started"
        if disabled():
            return "turned off by CAPTURE_DISABLE"
        if (recording := self._recording) is None or recording.ended:
            return "closed"
        step = recording.clock.train_step
        return "recording" if step == ABSENT else f"recording, after training step {step:,}"

    def __enter__(self) -> Session:
        if self._entered:
            raise RuntimeError("A session can be opened only once. Call capture.session again for another.")
        framework = backend.current()
        if framework.is_tracing():
            raise RuntimeError(
                "capture.session is inside a tf.function or jax.jit. Put it around the call of that function."
            )
        self._entered = True
        if disabled():  # a program that needs these must also run when recording is turned off
            framework.hook_disabled(self._fixes)
            return self
        with _opening:
            if (other := active.get(Recording)) is not None:
                raise RuntimeError(
                    f"A session is already recording to {other.transport.path}, and sessions "
                    "don't nest. Close it first, or choose among the taps with include= and exclude=."
                )
            recording = Recording(self._options, framework)
            try:
                if in_memory(self._path):
                    self._memory = open_files(self._path)  # which lasts as long as this holds it
                    self._path = self._memory.path
                recording.open(self._path)
                self._recording, self._path = recording, recording.transport.path
            except BaseException:
                recording.close(clean=False)
                raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._fixes.restore()
        if Session._started is self:
            Session._started = None
        if (recording := self._recording) is None or recording.ended:
            return
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            recording.close(clean=clean)
        finally:  # the recording holds the watched models
            self._dropped, self._recording = recording.transport.dropped, None
        pending = recording.diagnostics.pending
        if clean:
            recording.diagnostics.raise_pending()
        elif error is not None and pending is not None and type(pending) is not kind:
            error.add_note(f"capture also found: {pending}")


def session(path: str | os.PathLike[str] | None = None, **options: Unpack[SessionOptions]) -> Session:
    """Records every tap that runs inside the `with` block.

    A function that has run before is traced again to get its taps. `None` always means an option's default.

    Args:
        path: A folder, an `s3://` or `gs://` URL, or `"memory://"` for no file at all.
            By default, a new folder under `captures/`.
        every: Record every Nth step, or those of `capture.log_spaced`.
        steps: Record only these steps: a range, or a collection of numbers.
        modes: Record only these of `"train"`, `"eval"`, `"predict"` and `"other"`.
        include: Record only the taps whose names match: a glob, a compiled regex or a list of them.
        exclude: Leave out the taps whose names match.
        keep: `"values"`, `"stats"` for only the statistics of each value, or `"fingerprint"` for only a 64-bit
            digest of its bits.
        values_every: With `keep="stats"` or `"fingerprint"`, also keep the values of every Nth step.
        histogram: With `keep="stats"`, also keep histograms.
        examples: Keep only the first N examples of each value, on each replica.
        buffer: Under XLA, the device memory for each replica's records, such as `"256MiB"`.
        start_step: The number of the first training step.
        on_error: `"warn"` or `"raise"` when records are lost.
        on_nonfinite: `"warn"`, `"raise"` or `"ignore"` at the first NaN or Inf.
        allow_nonfinite: The names of taps that hold NaN or Inf on purpose.
        flight: Hold the last N steps in memory, and store them only when something goes wrong.
        replay: `True` keeps the first training step that goes wrong, for `capture.explain`. A list of step
            numbers keeps those too.
        checks: The rules of `capture.check` to apply during training, or `True` for all.
        on_finding: `"warn"` or `"raise"` when one of those finds a fault.
        if_exists: `"error"`, `"resume"` or `"overwrite"` when `path` has a run already.
        flush_every: The seconds within which a finished step can be read.
        stall_timeout: The seconds that training waits for a store that doesn't answer.
        compression: `"zstd"` or `"lz4"`.
        max_size: A size such as `"50GB"`. Past it, the values of the oldest steps give way, and their statistics
            stay.
        durable: Sync each file to the disk, so that what `flush` has returned for survives a power cut.
        tensorboard: A folder in which scalars and histograms appear for TensorBoard while training runs.
        storage_options: Settings and credentials for a bucket.
        via: `"local"` writes from a thread, and `"ray"` through an actor. `"auto"` uses Ray if it is connected.
        worker: This process's number among `workers`. By default both come from Ray Train or `TF_CONFIG`.
        workers: The number of processes that write the run.
        job: Any text that is the same on all workers of one start of a job.

    Returns:
        A `Session`, which `with` opens and closes. In a notebook, call its `start` and later its `close`.

    Example:
        >>> double = tf.function(lambda x: capture.tap("doubled", 2 * x), jit_compile=True)
        >>> with capture.session("runs/session", every=2):
        ...     for x in tf.range(5):
        ...         _ = double(x)
        >>> [int(record.value) for record in capture.open("runs/session").records("doubled")]
        [0, 4, 8]
    """
    return Session(path, **options)

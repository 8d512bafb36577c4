"""`capture.session`."""

from __future__ import annotations

import dataclasses
import os
import threading
from types import TracebackType
from typing import Any

import tensorflow as tf

from capture import _active
from capture._core import options as _options
from capture._keras.hooks import mend_multi_worker_fit
from capture._recording import Recording
from capture._runtime.patches import Patches

_opening = threading.Lock()


class Session:
    """One run being recorded. `capture.session` makes it, and `with` opens and closes it."""

    def __init__(self, path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._path = path
        self._options = _options.parse(options)
        self._recording: Recording | None = None
        self._entered = False
        self._dropped: dict[str, int] = {}
        self._mends = Patches()

    @property
    def path(self) -> str | None:
        """The run's folder or URL. Before the session opens, and under `CAPTURE_DISABLE`, it is as given."""
        return None if self._path is None else os.fspath(self._path)

    @property
    def dropped(self) -> dict[str, int]:
        """How many records of each tap have been lost so far. Empty when none has."""
        return dict(self._dropped) if self._recording is None else self._recording.transport.dropped

    def flush(self) -> None:
        """Returns once all that was recorded can be read, with the steps that `flight` holds."""
        if self._recording is not None:
            self._recording.flush()
            self._recording.problems.raise_pending()

    def sample(self, **options: Any) -> None:
        """Changes `every`, `steps`, `modes` or `values_every` from the next call of the step on, with no retrace.

        `None` restores an option's default. Any thread may call this.
        """
        if unknown := options.keys() - {"every", "steps", "modes", "values_every"}:
            raise TypeError(
                f"`{min(unknown)}` can't change in an open session. Only `every`, `steps`, `modes` and "
                "`values_every` can."
            )
        parsed = _options.parse(options)
        if parsed.values_every is not None and self._options.values_every is None:
            raise ValueError(
                "`values_every` can change only in a session that opened with it, because keeping values is part "
                "of the trace. Open the session with any values_every=."
            )
        changes = {name: getattr(parsed, name) for name in options}
        if self._recording is None or self._recording.forked:
            self._options = dataclasses.replace(self._options, **changes)
            return
        drain = self._recording.drain
        with self._recording.shield, drain.lock:
            drain.run()  # what is waiting was recorded under the old options
            drain.sampling = dataclasses.replace(drain.sampling, **changes)

    def __enter__(self) -> Session:
        if self._entered:
            raise RuntimeError("A session can be opened only once. Call capture.session again for another.")
        if tf.inside_function():
            raise RuntimeError(
                "capture.session is inside a tf.function. Put it around the call of that function."
            )
        self._entered = True
        if _options.disabled():
            mend_multi_worker_fit(self._mends)
            return self
        try:
            with _opening:
                if _active.recording is not None:
                    raise RuntimeError(
                        f"A session is already recording to {_active.recording.transport.path}, and sessions "
                        "don't nest. Close it first, or choose among the taps with include= and exclude=."
                    )
                self._recording = _active.recording = Recording(self._path, self._options)
            self._path = self._recording.transport.path
            self._recording.open()
        except BaseException:
            self._close(clean=False)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._mends.restore()
        if self._recording is None or self._recording.forked:
            return
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        problems = self._recording.problems
        self._close(clean=clean)
        if clean:
            problems.raise_pending()
        elif error is not None and problems.pending is not None and type(problems.pending) is not kind:
            error.add_note(f"capture also found: {problems.pending}")

    def _close(self, *, clean: bool) -> None:
        """Also lets go of the recording, which holds the watched models."""
        if (recording := self._recording) is not None:
            try:
                recording.close(clean=clean)
            finally:
                self._dropped, self._recording = recording.transport.dropped, None


def session(path: str | os.PathLike[str] | None = None, **options: Any) -> Session:
    """Records every tap that runs inside the `with` block into the run at `path`.

    `path` is a folder, or an `s3://` or `gs://` URL; without it a new folder under `captures/` is made.
    `docs/guides/recording.md` describes the options: `every`, `steps`, `modes`, `include`, `exclude`, `keep`,
    `values_every`, `histogram`, `examples`, `via`, `buffer`, `if_exists`, `start_step`, `flush_every`,
    `stall_timeout`, `on_error`, `on_nonfinite`, `allow_nonfinite`, `flight`, `checks`, `on_finding`,
    `compression`, `storage_options`, `worker`, `workers` and `job`.
    """
    return Session(path, **options)

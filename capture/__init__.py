"""Record any tensor inside a compiled, distributed TensorFlow or JAX step, and read it back.

Names load on first use, so reading a run never imports TensorFlow and recording never imports the readers.
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, NoReturn

from capture._core.errors import (
    CaptureError,
    CaptureWarning,
    FindingError,
    NonFiniteError,
    RecordsLostError,
    ReplayError,
    StoreError,
)
from capture._core.record import Ragged, Record, Sparse

if TYPE_CHECKING:
    from capture._analysis.checks import check
    from capture._analysis.checks.rule import Finding
    from capture._analysis.checks.verdict import Findings
    from capture._analysis.diff import Diff, Difference, diff
    from capture._analysis.export import export
    from capture._analysis.page.report import report
    from capture._analysis.read.run import Run, open
    from capture._core.sampling import log_spaced
    from capture._keras.patch import patch
    from capture._keras.peek import peek
    from capture._keras.plan import layers
    from capture._keras.tap import tap
    from capture._keras.watch import watch
    from capture._launch import launch
    from capture._replay.explain import explain
    from capture._replay.rerun import replay
    from capture._replay.what_if import what_if
    from capture._runtime.steps import step
    from capture._session.session import Session, session
    from capture._store.replay import Cause
    from capture._store.sealing import seal
    from capture._tf.op_watch import tensors, watch_ops

_HOMES: dict[str, str] = {
    "Session": "capture._session.session",
    "session": "capture._session.session",
    "step": "capture._runtime.steps",
    "tap": "capture._keras.tap",
    "watch": "capture._keras.watch",
    "watch_ops": "capture._tf.op_watch",
    "tensors": "capture._tf.op_watch",
    "replay": "capture._replay.rerun",
    "explain": "capture._replay.explain",
    "what_if": "capture._replay.what_if",
    "layers": "capture._keras.plan",
    "patch": "capture._keras.patch",
    "peek": "capture._keras.peek",
    "launch": "capture._launch",
    "log_spaced": "capture._core.sampling",
    "Diff": "capture._analysis.diff",
    "Difference": "capture._analysis.diff",
    "Finding": "capture._analysis.checks.rule",
    "Findings": "capture._analysis.checks.verdict",
    "Run": "capture._analysis.read.run",
    "check": "capture._analysis.checks",
    "diff": "capture._analysis.diff",
    "export": "capture._analysis.export",
    "report": "capture._analysis.page.report",
    "open": "capture._analysis.read.run",
    "Cause": "capture._store.replay",
    "seal": "capture._store.sealing",
}

__all__ = [
    "CaptureError",
    "CaptureWarning",
    "Cause",
    "Diff",
    "Difference",
    "Finding",
    "FindingError",
    "Findings",
    "NonFiniteError",
    "Ragged",
    "Record",
    "RecordsLostError",
    "ReplayError",
    "Run",
    "Session",
    "Sparse",
    "StoreError",
    "check",
    "diff",
    "explain",
    "export",
    "launch",
    "layers",
    "log_spaced",
    "open",
    "patch",
    "peek",
    "replay",
    "report",
    "seal",
    "session",
    "step",
    "tap",
    "tensors",
    "watch",
    "watch_ops",
    "what_if",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'capture' has no attribute {name!r}")
    if _HOMES[name].startswith("capture._tf."):
        from capture._runtime import backend

        if backend.name() == "jax":
            return functools.partial(_refuse, name)
    module = importlib.import_module(_HOMES[name])
    globals()[name] = getattr(module, name)
    return globals()[name]


def _refuse(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        f"capture.{name} needs a TensorFlow graph, and this process is on the 'jax' back end. Use capture.tap or "
        "capture.watch."
    )


def __dir__() -> list[str]:
    return list(__all__)

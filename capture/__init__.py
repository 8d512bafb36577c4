"""Record any tensor inside a compiled, distributed TensorFlow step, and read it back.

Names load on first use, so reading a run never imports TensorFlow and recording never imports `analysis`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from capture import _siblings
from capture._errors import CaptureError, CaptureWarning, NonFiniteError, RecordsLostError, StoreError
from capture._record import Ragged, Record, Sparse

if TYPE_CHECKING:
    from analysis import Diff, Difference, Finding, Run, check, diff, export, open, report
    from capture._store.sealing import seal

_HOMES: dict[str, str] = {
    "Diff": "analysis",
    "Difference": "analysis",
    "Finding": "analysis",
    "Run": "analysis",
    "check": "analysis",
    "diff": "analysis",
    "export": "analysis",
    "report": "analysis",
    "open": "analysis",
    "seal": "capture._store.sealing",
}

__all__ = [
    "CaptureError",
    "CaptureWarning",
    "Diff",
    "Difference",
    "Finding",
    "NonFiniteError",
    "Ragged",
    "Record",
    "RecordsLostError",
    "Run",
    "Sparse",
    "StoreError",
    "check",
    "diff",
    "export",
    "open",
    "report",
    "seal",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'capture' has no attribute {name!r}")
    home = _HOMES[name]
    module = importlib.import_module(home) if home.startswith("capture.") else _siblings.load(home)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)

"""Imports the `analysis` and `strategies` packages, whose names users' own files often take."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def load(name: str) -> ModuleType:
    """The package `name` that was installed beside `capture`. A user's file of that name is never run."""
    ours = Path(__file__).resolve().parents[2] / name / "__init__.py"
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None) or repr(sys.modules[name])
    else:
        spec = importlib.util.find_spec(name)
        found = str(ours) if spec is None else spec.origin or ", ".join(spec.submodule_search_locations or ())
    if Path(found).resolve() != ours:
        raise ImportError(
            f"{found} hides the `{name}` package that tf-capture installs and needs for this. "
            f"Rename it, for example to my_{Path(found).name if Path(found).stem == name else name}.",
            name=name,
            path=found,
        )
    return importlib.import_module(name)

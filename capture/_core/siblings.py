"""Imports the `analysis` and `strategies` packages, whose names users' own files often take."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType


def load(name: str) -> ModuleType:
    """The package `name` that was installed beside `capture`. A user's file of that name is never run."""
    if found := _hidden_by(name):
        raise ImportError(
            f"{found} hides the `{name}` package that tf-capture installs and needs for this. "
            f"Rename it, for example to my_{Path(found).name if Path(found).stem == name else name}.",
            name=name,
            path=found,
        )
    return importlib.import_module(name)


@contextlib.contextmanager
def unhidden(name: str) -> Iterator[None]:
    """In the block, `name` is our package even if the user has one. Use it only once their code has ended."""
    if not _hidden_by(name):
        yield
        return
    theirs = _unload(name)
    try:
        spec = importlib.util.spec_from_file_location(name, _ours(name))
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        yield
    finally:
        _unload(name)
        sys.modules.update(theirs)


def _ours(name: str) -> Path:
    return Path(__file__).resolve().parents[2] / name / "__init__.py"


def _hidden_by(name: str) -> str | None:
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None) or repr(sys.modules[name])
    elif spec := importlib.util.find_spec(name):
        found = spec.origin or ", ".join(spec.submodule_search_locations or ())
    else:
        return None
    return None if Path(found).resolve() == _ours(name) else found


def _unload(name: str) -> dict[str, ModuleType]:
    return {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] == name}

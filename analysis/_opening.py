"""Lets every analysis take a run or its path, and names or globs of taps."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from capture._analysis._catalog import did_you_mean
from capture._analysis._filters import listed
from capture._analysis._run import Run, open
from capture._store.protocol import Files
from capture._store.replay import kept_steps

RunLike = Run | str | os.PathLike[str]


def as_run(run: RunLike, storage_options: Mapping[str, Any] | None = None) -> Run:
    return run if isinstance(run, Run) else open(run, storage_options=storage_options)


def kept_steps_of(run: RunLike) -> tuple[Files, dict[int, dict[int, str]], list[int]]:
    """The run's files, all its kept steps, and those of them that no later attempt has replaced."""
    catalog = as_run(run)._catalog
    shown = kept_steps(catalog.files, catalog.shows)
    return (
        catalog.files,
        shown if catalog.only is not None else kept_steps(catalog.files) | shown,
        list(shown),
    )


def matching(names: Sequence[str], patterns: str | Iterable[str] | None) -> list[str]:
    """The names that match any of the patterns, or all for `None`. A name itself is never read as a glob."""
    if patterns is None:
        return list(names)
    chosen: set[str] = set()
    for pattern in listed(patterns):
        found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            hint = did_you_mean(pattern, names) or "`capture ls` lists the taps."
            raise KeyError(f"No tap matches {pattern!r}. {hint}")
        chosen.update(found)
    return [name for name in names if name in chosen]

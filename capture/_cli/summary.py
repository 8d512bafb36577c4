"""The line with which `capture run` ends."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import capture
from capture._cli.printing import complain, counted, printable
from capture._core.text import size_text

if TYPE_CHECKING:
    from capture._session.session import Session


def print_summary(session: Session, storage_options: Mapping[str, Any] | None) -> None:
    """Once the session has closed. Whatever goes wrong here, the script's own result stands."""
    from capture._store.layout import FOLDERS

    try:
        run = capture.open(str(session.path), attempt="all", storage_options=storage_options)
        records = sum(map(len, run.scan(columns=["step"])))
        size = sum(sum(run._catalog.files.sizes(folder).values()) for folder in FOLDERS)
    except OSError as error:
        complain(error, "warning")
        return
    # A store that refused the records may have refused their count too.
    dropped = max(sum(run.dropped.values()), sum(session.dropped.values()))
    losses = f"{counted(dropped, 'record')} dropped" if dropped else "nothing dropped"
    if values := sum(run.dropped_values.values()):
        losses = f"{counted(values, 'value')} and {counted(dropped, 'record')} dropped"
    line = f"capture: {counted(records, 'record')}, {size_text(size)}, {losses}: {printable(run.path)}"
    print(line, file=sys.stderr)

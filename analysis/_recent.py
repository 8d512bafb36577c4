"""Keeps the index rows of the taps that were last read whole, since `run[name].sel(...)` is often in a loop."""

from __future__ import annotations

import threading

from capture._analysis._arrays import Stack, stack
from capture._analysis._catalog import Catalog, Query
from capture._analysis._selection import select
from capture._store.trimmed import Trimmed

#: Of index rows, at about 120 bytes each.
MOST_BYTES = 256 << 20


class RecentArrays:
    """For one catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._trimmed = Trimmed({})
        self._stacks: dict[str, Stack] = {}  # the latest last
        self._lock = threading.Lock()

    def stack(self, name: str) -> Stack:
        self.catalog.require_same_run()
        trimmed = Trimmed.read(self.catalog.files)
        with self._lock:
            if trimmed != self._trimmed:
                self._trimmed, self._stacks = trimmed, {}
            found = self._stacks.pop(name, None) or stack(select(self.catalog, Query([name])), name)
            self._stacks[name] = found
            while sum(one.nbytes for one in self._stacks.values()) > MOST_BYTES:
                del self._stacks[next(iter(self._stacks))]
        return found

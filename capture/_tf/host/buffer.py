"""The host's side of one buffer, for as long as a session is open."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from capture._record import Array
from capture._runtime.steps import Steps
from capture._sampling import Rule
from capture._tf.device.site import SITES, Site
from capture._tf.device.variables import BASE, CAPACITY, CURSOR, HEAD, KEY, LOST, TICK, Variables
from capture._tf.device.words import PAGE_BYTES

#: Drains of this size measured faster than larger ones: they stay in the processor's cache.
DRAIN_PAGES = (4 << 20) // PAGE_BYTES
#: The range of `buffer="auto"`.
LEAST_PAGES, MOST_PAGES = (16 << 20) // PAGE_BYTES, (1 << 30) // PAGE_BYTES

_keys = itertools.count(1)


class Buffer:
    """One buffer.

    Only the thread that holds `busy` runs writes to it or changes its variables. In a v1 Session, the graph
    has a lock of its own.
    """

    def __init__(self, variables: Variables, worker: int, size: int | None, session: Any = None) -> None:
        self.variables, self.worker, self.key = variables, worker, next(_keys)
        self.busy = threading.Lock()
        self.head = self.base = self.capacity = 0
        #: How many pages make it worth emptying.
        self.full = 0
        #: How far it has been drained.
        self.drained = 0
        #: The steps of the call that is running, and how many of them had finished before it.
        self.steps: Steps | None = None
        self.offset = 0
        self._size, self._session = size, session
        self._plans: dict[Rule, tuple[bool, ...]] = {}
        self._sites = 0
        self.rewind()

    def wanted_capacity(self, pages: int) -> int:
        """The capacity that suits calls which write this many pages."""
        if self._size is not None:
            return self._size // PAGE_BYTES
        wanted = min(max(LEAST_PAGES, pages + pages // 2 + DRAIN_PAGES), MOST_PAGES)
        # Each new capacity makes XLA compile again, so it grows in leaps.
        return self.capacity if wanted <= self.capacity else 1 << (wanted - 1).bit_length()

    def rewind(self, capacity: int | None = None) -> None:
        """Starts again from the first row. All that was written must have been drained."""
        if capacity is not None and capacity != self.capacity:
            self.variables.pages.allocate(capacity, self._session)
            self.capacity, self.full = capacity, min(DRAIN_PAGES, capacity // 4)
        self.base = self.head
        self._assign_cursor()

    def count_misses_of(self, sites: int) -> None:
        if sites > self._sites:
            self._sites = max(1024, 4 * sites)
            self.variables.misses.assign(np.zeros(self._sites, np.int64), self._session)

    def set_gates(self, plans: Mapping[Rule, tuple[bool, ...]]) -> None:
        for rule, plan in plans.items():
            if self._plans.get(rule) != plan:
                self.variables.gate(rule).assign(np.array(plan), self._session)
                self._plans[rule] = plan

    def count_on(self, pages: Mapping[Rule, int]) -> bool:
        """Moves the head past a call that wrote these pages under each open gate, if they all had room."""
        head = self.head
        for rule, count in pages.items():
            head += count * self._plans[rule][0]
        if self._session is not None or head - self.base > self.capacity:
            return False
        self.head = head
        return True

    def catch_up(self) -> tuple[int, int, list[tuple[Site, int]]]:
        """Reads the cursor after a call: the steps it finished, the pages it lost, and which sites lost them."""
        cursor = self.variables.cursor.read(self._session).tolist()
        self.head, self.base = cursor[HEAD], cursor[BASE]
        missed = []
        if cursor[LOST]:
            misses = self.variables.misses.read(self._session)
            missed = [(SITES[int(site)], int(misses[site])) for site in np.flatnonzero(misses)]
            self.variables.misses.assign(np.zeros_like(misses), self._session)
        if cursor[LOST] or cursor[TICK]:
            self._assign_cursor()
        return cursor[TICK], cursor[LOST], missed

    def rows(self, start: int, stop: int) -> Array:
        return self.variables.pages.rows(start, stop, self._session)

    def release(self) -> None:
        """Frees the rows and shuts the gates, so that the traces that use it record nothing from now on."""
        for cell in () if self.variables.ruined else (*self.variables.gates.values(), self.variables.pages):
            cell.assign(cell.idle, self._session)

    def _assign_cursor(self) -> None:
        cursor = np.zeros(CURSOR, np.int64)
        cursor[[HEAD, BASE, CAPACITY, KEY]] = self.head, self.base, self.capacity, self.key
        self.variables.cursor.assign(cursor, self._session)

"""The open `capture.patch` and `capture.peek` calls, for the taps and the sessions that must know of them."""

from __future__ import annotations

from typing import Protocol

from capture._core.nests import Nest


class Intervention(Protocol):
    #: The names whose values it changes.
    names: list[str]

    def before_tap(self, name: str, value: Nest, when: object = None) -> Nest:
        """What is to be recorded and used in place of a tap's value."""

    def after_tap(self, name: str, value: Nest, grad: bool) -> Nest:
        """The same for what the tap returns, through which its gradient comes."""


current: list[Intervention] = []
#: The names of this process's taps so far, up to a limit.
tap_names: set[str] = set()

"""The session that is open in this process, for the taps and traces that must find it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from capture._recording import Recording

recording: Recording | None = None

"""No strategy, `OneDeviceStrategy`, and code outside any replica: replica 0, on the current device."""

from __future__ import annotations

from typing import Any

from strategies._placement import Home, Placement


def handles(strategy: Any) -> bool:
    return bool(strategy.num_replicas_in_sync == 1)


def place(strategy: Any, context: Any | None) -> Placement:
    return Placement((Home(0),))

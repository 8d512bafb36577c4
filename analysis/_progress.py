"""Progress bars, which appear only on a terminal, and only once the work has taken a moment."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_DELAY = 1.0  # seconds


def progress(
    label: str,
    unit: str,
    items: Iterable[Any] | None = None,
    *,
    total: int | None = None,
    quiet: bool = False,
) -> Any:
    scaled = unit == "records"
    return tqdm(
        items,
        label,
        total,
        leave=False,
        unit=f" {unit}",
        unit_scale=scaled,
        delay=_DELAY,
        disable=quiet or None,
    )

"""Progress bars, which appear only on a terminal, and only once the work has taken a moment."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_DELAY = 1.0  # seconds


ProgressBar = Any  # a `tqdm`, which is generic only in its stubs


def progress(
    label: str,
    unit: str,
    items: Iterable[Any] | None = None,
    *,
    total: int | None = None,
    quiet: bool = False,
) -> ProgressBar:
    units: dict[str, Any] = {"unit": f" {unit}", "unit_scale": unit == "records"}
    return tqdm(items, label, total, leave=False, delay=_DELAY, disable=quiet or None, **units)

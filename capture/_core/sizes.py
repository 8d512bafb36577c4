"""Numbers of bytes, for people."""

from __future__ import annotations


def size_text(nbytes: float) -> str:
    """Such as `467 MB`, which `max_size` also takes."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"

"""Makes numbers small enough to put in a page."""

from __future__ import annotations

import base64
import gzip
import json
from typing import Any

import numpy as np

from capture._core.record import Array


def rounded(values: Array, digits: int = 5) -> Any:
    """Nested lists with this many significant digits, and `None` for what is not finite."""
    with np.errstate(all="ignore"):
        values = np.asarray(values).astype(np.float64)
        # Powers of ten up to 1e22 are exact, so the results print short. The few beyond print longer.
        power = np.clip(digits - 1 - np.floor(np.log10(np.abs(values))), -300, 300)
        scale = 10.0 ** np.abs(power)
        short = np.where(power > 0, np.round(values * scale) / scale, np.round(values / scale) * scale)
    listed = short.astype(object)
    listed[~np.isfinite(short)] = None
    return listed.tolist()


def packed(document: Any) -> str:
    """What `unpack` in dom.js reads."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 5, mtime=0)).decode()

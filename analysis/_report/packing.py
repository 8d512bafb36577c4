"""Makes numbers small enough to put in a page."""

from __future__ import annotations

import base64
import gzip
import json
from typing import Any

import numpy as np

from capture._core.record import Array

#: What the page's scripts are given: a JSON object.
Document = dict[str, Any]


def rounded(values: Array, digits: int = 5) -> Any:
    """Nested lists with this many significant digits, and `None` for what is not finite.

    Whole numbers stay as they are: they may be ids, counts or steps.
    """
    with np.errstate(all="ignore"):
        values = np.asarray(values).astype(np.float64)
        # Powers of ten up to 1e22 are exact, so the results print short. The few beyond print longer.
        power = np.clip(digits - 1 - np.floor(np.log10(np.abs(values))), -300, 300)
        scale = 10.0 ** np.abs(power)
        short = np.where(power > 0, np.round(values * scale) / scale, np.round(values / scale) * scale)
        whole = (values == np.round(values)) & (np.abs(values) <= 2**53)
    listed = np.where(np.isfinite(short), short, values).astype(object)
    listed[whole] = values[whole].astype(np.int64)
    listed[~np.isfinite(values)] = None
    return listed.tolist()


def as_json(document: object) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False, default=int)


def packed(document: object) -> str:
    """What `unpack` in source.js reads."""
    return base64.b64encode(gzip.compress(as_json(document).encode(), 5, mtime=0)).decode()

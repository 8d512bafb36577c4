"""The page about a run. `report` writes it as one file, and `viewer` serves it.

The scripts in `static/` draw JSON documents, which `summary`, `plots` and `records` make from a `History`. This module
packs such documents, and puts the scripts, plotly.js and any data into one HTML page.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import json
from importlib import resources
from string import Template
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


_SCRIPTS = (
    "dom.js",
    "words.js",
    "address.js",
    "source.js",
    "plots.js",
    "curves.js",
    "findings.js",
    "map.js",
    "overview.js",
    "picture.js",
    "record.js",
    "tap.js",
    "list.js",
    "main.js",
)


def page(title: str, data: Document | None) -> str:
    """With no `data`, the page asks for it from the server that it came from."""
    from plotly.offline import get_plotlyjs

    scripts = [*map(_asset, _SCRIPTS), get_plotlyjs()]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return Template(_asset("page.html")).substitute(
        title=html.escape(f"{title} · capture"),
        style=_asset("page.css"),
        # Only these scripts may run, whatever a tap is called.
        hashes=" ".join(f"'sha256-{digest}'" for digest in digests),
        connect="'self'" if data is None else "'none'",
        data=as_json(data).replace("<", "\\u003c"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text(encoding="utf-8")

"""Puts the scripts, plotly.js and any data into one page."""

from __future__ import annotations

import base64
import hashlib
import html
from importlib import resources
from string import Template

from capture._analysis._report.packing import Document, as_json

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
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

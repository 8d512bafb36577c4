"""Puts the data, the scripts and plotly.js into one file."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from analysis._checks import offline
from analysis._checks.finding import Finding
from analysis._checks.rules import Checks, Rule, choose, ignorer
from analysis._history import History
from analysis._opening import RunLike, as_run
from analysis._replacing import local_path, names_folder, replacing
from analysis._report.contents import LANES, contents
from capture._core.errors import CaptureWarning, StoreError

_SCRIPTS = ("dom.js", "plots.js", "overview.js", "tap.js", "main.js")


def report(
    run: RunLike,
    path: str | os.PathLike[str] = "report.html",
    *,
    checks: Checks = True,
    ignore: str | Iterable[str] = (),
) -> Path:
    """Writes one HTML page about a run, which needs no network and no other file, and returns its path.

    A `path` that ends with a slash is a folder, and gets a `report.html`.
    `checks` and `ignore` are those of `capture.check`. Damaged values are warned of and named in the page.
    """
    rules, path = choose(checks), local_path(path) / ("report.html" if names_folder(path) else "")
    ignored = ignorer(ignore, rules)
    history = History(as_run(run), lanes=LANES, tolerant=True)
    with replacing(path) as temporary:
        history.update()
        findings = offline.in_order(found for found in _findings(rules, history) if not ignored(found))
        data = contents(history, findings, offline.without_taps(rules, history))
        temporary.write_text(_page(data), encoding="utf-8", errors="replace", newline="")
    for problem in sorted(set(history.unreadable.values())):
        warnings.warn(
            f"The report leaves out what it could not read. {problem}", CaptureWarning, stacklevel=2
        )
    return path


def _findings(rules: Iterable[Rule], history: History) -> Iterator[Finding]:
    for rule in rules:
        try:
            yield from offline.apply(rule, history)
        except StoreError as error:
            history.unreadable[f"the check {rule.name}"] = str(error)


def _page(data: dict[str, Any]) -> str:
    from plotly.offline import get_plotlyjs

    scripts = [*map(_asset, _SCRIPTS), get_plotlyjs()]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return Template(_asset("page.html")).substitute(
        title=html.escape(f"{data['title']} · capture"),
        style=_asset("page.css"),
        # Only these scripts may run, whatever a tap is called.
        hashes=" ".join(f"'sha256-{digest}'" for digest in digests),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False, default=int).replace("<", "\\u003c"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

"""`capture.report`, which writes the page as one file."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from capture._analysis._checks.rules import Checks, choose, ignorer
from capture._analysis._filters import OneOf, parse
from capture._analysis._opening import RunLike, as_run
from capture._analysis._replacing import local_path, names_folder, replacing
from capture._analysis._report.embedded import asked_steps, embedded
from capture._analysis._report.page import page
from capture._analysis._report.series import history_of
from capture._analysis._report.summary import findings, summary
from capture._core.errors import CaptureWarning


def report(
    run: RunLike,
    path: str | os.PathLike[str] = "report.html",
    *,
    checks: Checks = True,
    ignore: str | Iterable[str] = (),
    step: int | Iterable[int] | None = None,
) -> Path:
    """Writes one HTML page about a run, which needs no network and no other file.

    The page has the findings, each tap's statistics over steps, and the values of a few steps: the first, a
    middle and the latest one, and those that findings name. To look at any step, use `capture view RUN`.

    Args:
        run: A run, or its path. It may be live, closed or crashed.
        path: The file to write. One that ends with a slash is a folder, and gets a `report.html`.
        checks: The rules to apply, as in `capture.check`.
        ignore: Findings to leave out, as in `capture.check`.
        step: One step, a list or a `range`, whose values the page should hold too, in every mode.

    Returns:
        The path of the file.

    Raises:
        ValueError: If the run has no record at `step`, or those steps hold more than fits in a page.

    Warns:
        CaptureWarning: If stored values are damaged. The page names them, and shows the rest.

    Example:
        >>> capture.report("runs/diverged", "diverged.html", step=[1, 2]).name
        'diverged.html'
    """
    rules, path = choose(checks), local_path(path) / ("report.html" if names_folder(path) else "")
    ignored, wanted = ignorer(ignore, rules), _steps(step)
    history = history_of(as_run(run))
    with replacing(path) as temporary:
        history.update()
        steps = asked_steps(history, wanted) if wanted else defaultdict(dict)
        found = findings(history, rules, ignored)
        data = embedded(history, found, steps)
        data["summary"] = summary(history, rules, found)  # last, since it names the damage that was met
        temporary.write_text(page(data["summary"]["title"], data), "utf-8", errors="replace", newline="")
    for problem in sorted(set(history.unreadable.values())):
        warnings.warn(
            f"The report leaves out what it could not read. {problem}", CaptureWarning, stacklevel=2
        )
    return path


def _steps(step: int | Iterable[int] | None) -> Sequence[int] | range:
    if step is None:
        return ()
    if isinstance(step, range):
        return step
    if not isinstance(wanted := parse("step", step), OneOf):
        raise TypeError(f"`step` takes a whole number, a list of them or a range, not {step!r}.")
    return [int(number) for number in wanted.choices]

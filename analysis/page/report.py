"""`capture.report`, which writes the page as one file.

In place of a server, the file holds every series and map, and the records of a few steps.
"""

from __future__ import annotations

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from capture._analysis.checks import Checks, choose, ignorer
from capture._analysis.export.output import local_path, names_folder, replacing
from capture._analysis.page import Document, packed, page, plots, records
from capture._analysis.page.plots import LANES, distribution, history_of, sampled_steps, series
from capture._analysis.page.records import SeriesKey, extents
from capture._analysis.page.summary import documents, findings, modes_of, summary
from capture._analysis.read.filters import OneOf, parse
from capture._analysis.read.history import POINTS, History
from capture._analysis.read.roles import Role
from capture._analysis.read.run import RunLike, as_run
from capture._analysis.read.selection import Selection
from capture._analysis.read.sweep import progress
from capture._core.errors import CaptureWarning, StoreError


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
        data = embedded(history, documents(history, found), steps)
        data["summary"] = summary(history, found)  # last, since it names the damage that was met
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


# Each of these is for the whole file.
_LANE_POINTS = 300_000
_SAMPLED_ELEMENTS = 1_000_000
_FINDINGS_ELEMENTS = 1_000_000
_ASKED_ELEMENTS = 16_000_000
_ASKED_RECORDS = 20_000

_FEWEST_LANE_POINTS = 32


@dataclass
class Step:
    """The records of one series at one step, and the `rooms` of those whose values go into the file."""

    selection: Selection
    role: Role
    rooms: dict[int, int] = field(default_factory=dict)

    def elements(self, row: int, room: int = 0) -> int:
        """About how many a record adds to the file."""
        if self.selection.table["kind"][row].as_py() == "stats":
            return 0
        return math.prod(extents(records.shape_of(self.selection, row), self.role, room))


Steps = dict[SeriesKey, dict[int, Step]]


def asked_steps(history: History, wanted: Sequence[int] | range) -> Steps:
    """Every record of these steps, whole if there is room. More than a page can hold is refused."""
    advice = "Ask for fewer steps, or use `capture view`, which shows any step."
    if _fewest_records(history, wanted) > _ASKED_RECORDS:
        raise ValueError(
            f"These steps have more than {_ASKED_RECORDS:,} records, the most for a report. {advice}"
        )
    steps: Steps = defaultdict(dict)
    for key, selection in records.selections(history, dict.fromkeys(history.trends, wanted)):
        _add(steps, history, key, selection)
    rows = [
        (step, row) for held in steps.values() for step in held.values() for row in range(len(step.selection))
    ]
    if not isinstance(wanted, range) or not rows:
        for absent in sorted(set(wanted[: _ASKED_RECORDS if rows else 1]).difference(*steps.values())):
            what = "values or statistics" if history.fingerprinted else "record"
            raise ValueError(f"The run has no {what} at step {absent}. `capture ls` lists each tap's steps.")
    sizes = [step.elements(row) for step, row in rows[: _ASKED_RECORDS + 1]]
    if len(rows) > _ASKED_RECORDS or sum(sizes) > _ASKED_ELEMENTS:
        raise ValueError(
            f"These steps have {len(rows):,} records, whose pictures take {sum(sizes):,} elements. A report "
            f"holds at most {_ASKED_RECORDS:,} and {_ASKED_ELEMENTS:,}. {advice}"
        )
    spare = (_ASKED_ELEMENTS - sum(sizes)) // max(sum(map(bool, sizes)), 1)
    for (step, row), size in zip(rows, sizes, strict=True):
        # A window with room has at least a whole picture, which may be more than its share.
        step.rooms[row] = size + spare if step.elements(row, size + spare) <= size + spare else 0
    return steps


def embedded(history: History, findings: Sequence[Document], steps: Steps) -> Document:
    """Adds a few steps of each tap to `steps`, and packs it all. Damage is noted in `history`."""
    _add_findings(steps, history, [finding["opens"] for finding in findings])
    distributions = _add_samples(steps, history)
    lanes = sum(len(found) for found in history.lanes.values() if len(found) > 1)
    lane_points = min(max(_LANE_POINTS // max(lanes, 1), _FEWEST_LANE_POINTS), POINTS)
    taps = []
    for name in progress("Drawing", "taps", history.taps):
        modes = {
            mode: {
                "series": series(history, name, mode, lane_points),
                "distribution": distributions.get((name, mode)),
                "steps": list(_listings(history, name, steps.get((name, mode), {}))),
            }
            for mode in modes_of(history, name)
        }
        taps.append(packed(modes))
    layers = plots.layer_maps(history).values()
    return {"taps": taps, "maps": [packed(plots.cells(history, one)) for one in layers]}


def _fewest_records(history: History, wanted: Sequence[int] | range) -> float:
    """A bound that needs no query, since a range may name every record of the run."""
    if not isinstance(wanted, range) or not wanted:
        return 0
    low, high = sorted((wanted[0], wanted[-1]))
    inside = sum(
        trend["records"][(low <= trend["first_step"]) & (trend["last_step"] <= high)].sum()
        for trend in history.trends.values()
    )
    return float(inside) / abs(wanted.step)


def _add(steps: Steps, history: History, key: SeriesKey, selection: Selection) -> None:
    for number, part in records.by_step(selection).items():
        steps[key].setdefault(number, Step(part, history.taps[key[0]].role))


def _add_findings(steps: Steps, history: History, addresses: Sequence[Document]) -> None:
    wanted = defaultdict(list)
    for address in addresses:
        if address["step"] is not None and (address["tap"], address["mode"]) in history.trends:
            wanted[address["tap"], address["mode"]].append(address["step"])
    for key, selection in records.selections(history, wanted):
        _add(steps, history, key, selection)
    firsts, others = [], []
    for address in addresses:
        if step := steps.get((address["tap"], address["mode"]), {}).get(address["step"]):
            if (row := records.chosen(step.selection, address)) is not None:
                firsts.append((step, row))
            others += [(step, row) for row in range(min(len(step.selection), LANES))]
    _show([*firsts, *others], _FINDINGS_ELEMENTS)


def _add_samples(steps: Steps, history: History) -> dict[SeriesKey, Document | None]:
    """Adds each series' first, middle and latest step, and returns its distribution."""
    sampled = {key: sampled_steps(trend) for key, trend in history.trends.items()}
    distributions, ranked = {}, []
    for key, selection in progress(
        "Sampling", "taps", records.selections(history, sampled), total=len(sampled)
    ):
        name, mode = key
        try:
            distributions[key] = distribution(selection, history.trends[key])
        except StoreError as error:
            history.unreadable[name] = str(error)
        found, role = records.by_step(selection), history.taps[name].role
        numbers = list(found)
        # Attention is what people open the report to look at, so it has first call on the room.
        attention = role is Role.ATTENTION or "attention" in name.lower()
        for age, number in enumerate([numbers[-1], numbers[0], numbers[len(numbers) // 2]]):
            step = steps[key].setdefault(number, Step(found[number], role))
            for row in range(min(len(step.selection), LANES)):
                ranked.append(((row > 0, not attention, age, mode != "train"), step, row))
    ranked.sort(key=lambda entry: entry[0])
    _show([(step, row) for _, step, row in ranked], _SAMPLED_ELEMENTS)
    return distributions


def _show(rows: Sequence[tuple[Step, int]], elements: int) -> None:
    """Marks records to be shown, in order, as far as they fit."""
    for step, row in rows:
        if row not in step.rooms and (size := step.elements(row)) <= elements:
            step.rooms[row] = 0
            elements -= size


def _listings(history: History, name: str, steps: dict[int, Step]) -> Iterator[Document]:
    for number, step in sorted(steps.items()):
        listing = records.listing(step.selection, step.role, step.rooms)
        for record in listing["records"]:
            if "damage" in record:
                history.unreadable[name] = record["damage"]
        yield listing | {"step": number}

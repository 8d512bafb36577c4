"""`capture.report`, which writes the page as one file.

In place of a server, the file holds every series and map, and the records of a few steps. It has the same of the latest
attempts that a restart went back on.
"""

from __future__ import annotations

import html
import itertools
import math
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from capture._analysis.checks import Checks, choose, ignorer
from capture._analysis.export.output import local_path, names_folder, replacing
from capture._analysis.page import Document, packed, page, plots, records
from capture._analysis.page.findings import documents, findings
from capture._analysis.page.plots import LANES, distribution, history_of, sampled_steps, series
from capture._analysis.page.records import SeriesKey, extents
from capture._analysis.page.summary import modes_of, summary
from capture._analysis.read.columns import has_value
from capture._analysis.read.filters import OneOf, parse
from capture._analysis.read.history import POINTS, History
from capture._analysis.read.roles import Role
from capture._analysis.read.run import Run, RunLike, as_run
from capture._analysis.read.selection import Selection
from capture._analysis.read.steps import ATTEMPT_COLUMNS
from capture._analysis.read.sweep import progress
from capture._core.errors import CaptureWarning, StoreError


# Before Python 3.12, only the class of the system's own paths can have a subclass.
class ReportPath(type(Path())):  # type: ignore[misc]
    """The path of a report, which a notebook shows as the page itself."""

    _is_report = False  # a path that is made from it has its class too

    def _repr_html_(self) -> str | None:
        if not (self._is_report and self.is_file()):
            return None
        source = html.escape(self.read_text("utf-8"))
        # The sandbox keeps the page and the notebook out of each other's reach.
        style = "width:100%;height:720px;border:1px solid #8886"
        return f'<iframe sandbox="allow-scripts" title="capture report" style="{style}" srcdoc="{source}"></iframe>'


def report(
    run: RunLike,
    path: str | os.PathLike[str] = "report.html",
    *,
    checks: Checks = True,
    ignore: str | Iterable[str] = (),
    step: int | Iterable[int] | None = None,
) -> Path:
    """Writes one HTML page about a run, which needs no network and no other file.

    The page has the verdict, each tap's statistics over steps, and the values of a few steps: the first, a
    middle and the latest one, and those of findings and spikes. To look at any step, use `capture view RUN`.

    Args:
        run: A run, or its path. It may be live, closed or crashed.
        path: The file to write. One that ends with a slash is a folder, and gets a `report.html`.
        checks: The rules to apply, as in `capture.check`.
        ignore: Findings to leave out, as in `capture.check`.
        step: One step, a list or a `range`, whose values the page should hold too, in every mode.

    Returns:
        The path of the file. As the last line of a notebook's cell, it shows the page.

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
    run, problems = as_run(run), set[str]()

    def data_of(shown: Run, wanted: Sequence[int] | range = ()) -> Document:
        history = history_of(shown)
        history.update()
        steps = asked_steps(history, wanted) if wanted else defaultdict(dict)
        found = findings(history, rules, ignored)
        described = documents(history, found)
        data = embedded(history, described, steps)
        data["summary"] = summary(history, found, described)  # last, since it names the damage that was met
        problems.update(history.unreadable.values())
        return data

    with replacing(path) as temporary:
        data = data_of(run, wanted)
        data["written"] = time.time()
        data["earlier"] = {one._catalog.only: data_of(one) for one in _replaced_attempts(run)}
        temporary.write_text(page(data["summary"]["title"], data), "utf-8", errors="replace", newline="")
    for problem in sorted(problems):
        warnings.warn(
            f"The report leaves out what it could not read. {problem}", CaptureWarning, stacklevel=2
        )
    written = ReportPath(path)
    written._is_report = True
    return written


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
_EARLIER_ATTEMPTS = 2
_LANDMARK_STEPS = 16
#: A peak stands out if it is so many times the median of the points on either side of it.
_PEAK, _NEIGHBOURS = 2, 8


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
        shape = records.shape_of(self.selection, row)
        return math.prod(extents(shape, records.dims_of(self.selection, row, len(shape)), self.role, room))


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
    _add_addresses(steps, history, [*(finding["opens"] for finding in findings), *_landmarks(history)])
    distributions, gone = _add_samples(steps, history), records.given_way(history)
    lanes = sum(len(found) for found in history.lanes.values() if len(found) > 1)
    lane_points = min(max(_LANE_POINTS // max(lanes, 1), _FEWEST_LANE_POINTS), POINTS)
    taps = []
    for name in progress("Drawing", "taps", history.taps):
        modes = {
            mode: {
                "series": series(history, name, mode, lane_points),
                "distribution": distributions.get((name, mode)),
                "gaveWayUntil": gone.get((history.sources[name][0], mode)),
                "steps": list(_listings(history, name, steps.get((name, mode), {}))),
            }
            for mode in modes_of(history, name)
        }
        taps.append(packed(modes))
    maps = []
    for layers in plots.layer_maps(history).values():
        coarse, fine = plots.cells(history, layers, coarse=True), plots.cells(history, layers)
        maps.append([packed(coarse), *[packed(fine)] * (fine["x"] != coarse["x"])])
    return {"taps": taps, "maps": maps}


def _replaced_attempts(run: Run) -> list[Run]:
    """The latest few that have records which the run as it went on doesn't show."""
    catalog = run._catalog
    earlier = range(run.attempts - 1) if not catalog.every_attempt else ()
    replaced = (
        attempt
        for attempt in reversed(earlier)
        if any(
            catalog.attempts.replaced(attempt, table).any()
            for table in catalog.scan(run._query(None, {"attempt": attempt}), ATTEMPT_COLUMNS)
        )
    )
    return [Run(catalog.files, True, attempt) for attempt in itertools.islice(replaced, _EARLIER_ATTEMPTS)]


def _landmarks(history: History) -> list[Document]:
    """The records that a reader is drawn to click on: each series' first NaN or Inf, and a peak that stands out."""
    found = []
    for (name, mode), trend in history.trends.items():
        address, extremes = {"tap": name, "mode": mode}, trend.extremes
        for bad in (trend["faulty_step"], extremes.nonfinite_step):
            if not np.isnan(bad).all():
                found.append((math.inf, address | {"step": int(np.nanmin(bad))}))
                break
        norms = np.nan_to_num(extremes.value("l2_high"))
        peak = int(np.argmax(norms))
        usual = np.median(norms[max(peak - _NEIGHBOURS, 0) : peak + _NEIGHBOURS + 1])
        if norms[peak] / _PEAK > usual:
            place = {"step": extremes.step("l2_high")[peak], "replica": extremes.replica("l2_high")[peak]}
            with np.errstate(all="ignore"):
                found.append((norms[peak] / usual, address | {key: int(one) for key, one in place.items()}))
    found.sort(key=lambda pair: -pair[0])
    # Each distinct step costs a query.
    steps = list(dict.fromkeys(address["step"] for _, address in found))[:_LANDMARK_STEPS]
    return [address for _, address in found if address["step"] in steps]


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


def _add_addresses(steps: Steps, history: History, addresses: Sequence[Document]) -> None:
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
        with_values = [number for number in numbers if has_value(found[number].table).any()] or numbers
        chosen = dict.fromkeys([numbers[-1], with_values[-1], numbers[0], numbers[(len(numbers) - 1) // 2]])
        for age, number in enumerate(chosen):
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

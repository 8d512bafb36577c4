"""What a report's file holds in place of a server: every series and map, and the records of a few steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from capture._analysis._history import POINTS, History
from capture._analysis._progress import progress
from capture._analysis._report import maps, records, windows
from capture._analysis._report.distributions import distribution, sampled_steps
from capture._analysis._report.packing import Document, packed
from capture._analysis._report.records import SeriesKey
from capture._analysis._report.series import LANES, series
from capture._analysis._report.summary import modes_of
from capture._analysis._roles import Role
from capture._analysis._selection import Selection
from capture._core.errors import StoreError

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
        return math.prod(windows.extents(records.shape_of(self.selection, row), self.role, room))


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
    layers = maps.layer_maps(history).values()
    return {"taps": taps, "maps": [packed(maps.cells(history, one)) for one in layers]}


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

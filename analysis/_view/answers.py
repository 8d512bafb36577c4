"""What the server answers to each of the page's questions. source.js asks them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from http import HTTPStatus

import numpy as np

from capture._analysis._columns import numbers, of_text
from capture._analysis._history import History
from capture._analysis._report import maps, records
from capture._analysis._report.distributions import distribution, sampled_steps
from capture._analysis._report.packing import Document
from capture._analysis._report.series import LANES, series
from capture._analysis._trend import Trend
from capture._analysis._view.following import Follower
from capture._core.record import Array
from capture._store.trimmed import Trimmed

#: The most that one zoom or distribution may read.
MOST_RECORDS, MOST_ELEMENTS = 2_000_000, 100_000_000
#: Bytes read for the statistics of a step's other records, which must not hold up the chosen one.
_OTHERS_BYTES = 32 << 20


class RefusedError(Exception):
    """A request that gets no document, with the reason in words for the reader of the page."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Parameters:
    """A request's query. Its text only ever picks among the run's own names, and never makes a path."""

    def __init__(self, query: Mapping[str, str]) -> None:
        self._query = query

    def text(self, name: str) -> str:
        if name not in self._query:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"The request needs `{name}`.")
        return self._query[name]

    def integers(self, name: str) -> list[int]:
        words = self._query[name].split(",") if self._query.get(name) else []
        if not all(word.removeprefix("-").isdecimal() and len(word) <= 18 for word in words):
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"`{name}` takes whole numbers of up to 18 digits.")
        return [int(word) for word in words]

    def integer(self, name: str) -> int | None:
        return next(iter(self.integers(name)), None)


def _summary(follower: Follower, asked: Parameters) -> Document | None:
    """`None` if the page has this version."""
    if (known := asked.integer("version")) is not None:
        follower.refresh()
    snapshot = follower.snapshot
    return None if snapshot.version == known else snapshot.summary


def _map(follower: Follower, asked: Parameters) -> Document:
    history = follower.snapshot.history
    if (layers := maps.layer_maps(history).get(asked.text("title"))) is None:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"The run has no map {asked.text('title')!r}.")
    return maps.cells(history, layers)


def _series(follower: Follower, asked: Parameters) -> Document:
    """From the history, or read anew where that has merged the steps of a zoom, or a replica with others."""
    history = follower.snapshot.history
    key = _series_key(history, asked)
    whole, trend = series(history, *key), history.trends[key]
    replica, zoom = asked.integer("replica"), asked.integers("zoom")
    if zoom:
        trend = trend.part((trend["until"] >= zoom[0]) & (trend["at"] <= zoom[-1]))
    hidden = replica is not None and replica >= LANES - 1 and history.replicas > LANES
    if not len(trend) or not (hidden or (zoom and (trend["until"] > trend["at"]).any())):
        return whole
    _require_small(trend)
    name, backward = history.sources[key[0]]
    where = {
        "mode": key[1],
        "step": slice(int(trend["first_step"].min()), int(trend["last_step"].max())),
        "backward": history.passes_of(backward),
        "replica": replica if hidden else None,
    }
    finer = History(history.run, [name], where, lanes=LANES, extremes=True)
    if not finer.update(quiet=True):
        return whole | {"lanes": [lane for lane in whole["lanes"] if lane["first"] < LANES - 1 or not hidden]}
    found = series(finer, *key)
    if hidden:
        lane = {"first": replica, "last": replica, "points": found["all"]}
        return whole | {"lanes": [lane, *whole["lanes"]]}
    return whole | {"all": found["all"], "lanes": found["lanes"]}


def _distribution(follower: Follower, asked: Parameters) -> Document | None:
    history = follower.snapshot.history
    key = _series_key(history, asked)
    trend = _with_values_as_now(history, key)
    for _, selection in records.selections(history, {key: sampled_steps(trend)}):
        if (size := selection.places.nbytes.sum()) > records.MOST_BYTES:
            raise RefusedError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"A distribution would read {size / 2**20:,.0f} MiB, and the most for one request is "
                f"{records.MOST_BYTES / 2**20:,.0f} MiB. Use run.histogram.",
            )
        return distribution(selection, trend)
    return None


def _step(follower: Follower, asked: Parameters) -> Document:
    """The records of a step, by default the latest, and the recorded steps around it."""
    history = follower.snapshot.history
    key = _series_key(history, asked)
    trend, step = history.trends[key], asked.integer("step")
    step = int(trend["last_step"].max()) if step is None else step
    found: Document = {"step": step, "records": [], "count": 0}
    for _, selection in records.selections(history, {key: [step]}):
        row = records.chosen(selection, {name: asked.integer(name) for name in records.KEYS})
        rooms = {} if row is None else {row: 1}  # the least room is one whole picture
        role = history.taps[key[0]].role
        found |= records.listing(selection, role, rooms, at=asked.integers("at"), budget=_OTHERS_BYTES)
    if not any("window" in record for record in found["records"]):  # the page then points to values
        trend = _with_values_as_now(history, key)
    return found | _neighbours(history, key, trend, step)


def _with_values_as_now(history: History, key: records.SeriesKey) -> Trend:
    """A followed trend still names steps whose values have since given way to `max_size`."""
    trend, catalog = history.trends[key], history.run._catalog
    kept = trend["kept_step"]
    if np.isnan(kept).all() or not any(Trimmed.read(catalog.files).ends.values()):
        return trend
    name, backward = history.sources[key[0]]
    where = {
        "mode": key[1],
        "step": slice(int(np.nanmin(kept)), None),
        "backward": history.passes_of(backward),
    }
    table = catalog.table(history.run._query(name, where), ("step", "kind"))
    steps = np.append(np.sort(numbers(table, "step")[of_text(table, "kind", "stats".__ne__)]), np.nan)
    first = steps[np.searchsorted(steps, trend["first_step"])]
    trend = replace(trend, table=trend.table.copy())
    trend["kept_step"][:] = np.where(first <= trend["last_step"], first, np.nan)
    return trend


def _neighbours(history: History, key: records.SeriesKey, trend: Trend, step: int) -> Document:
    steps, kept = np.append(trend["first_step"], trend["last_step"]), trend["kept_step"]
    around = trend.part((trend["first_step"] <= step) & (step <= trend["last_step"]))
    if len(around) and (low := int(around["first_step"].min())) < (high := int(around["last_step"].max())):
        name, backward = history.sources[key[0]]
        where = {"mode": key[1], "step": slice(low, high), "backward": history.passes_of(backward)}
        table = history.run._catalog.table(history.run._query(name, where), ("step", "kind"))
        inside = numbers(table, "step")
        steps, kept = (
            np.append(steps, inside),
            np.append(kept, inside[of_text(table, "kind", "stats".__ne__)]),
        )
    return {"near": _either_side(steps, step), "nearValues": _either_side(kept, step)}


def _either_side(steps: Array, step: int) -> list[int | None]:
    before, after = steps[steps < step], steps[steps > step]
    return [int(before.max()) if len(before) else None, int(after.min()) if len(after) else None]


def _series_key(history: History, asked: Parameters) -> records.SeriesKey:
    key = asked.text("tap"), asked.text("mode")
    if key not in history.trends:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"The run has no tap {key[0]!r} in the mode {key[1]!r}.")
    return key


def _require_small(trend: Trend) -> None:
    """Judged from the trend, so that a refusal reads nothing."""
    count, elements = trend["records"].sum(), trend["count"][~np.isnan(trend["kept_step"])].sum()
    if count > MOST_RECORDS or elements > MOST_ELEMENTS:
        raise RefusedError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"These steps have {count:,.0f} records and {elements:,.0f} stored elements, and one request "
            f"reads at most {MOST_RECORDS:,} and {MOST_ELEMENTS:,}. Zoom in further.",
        )


ANSWERS: dict[str, Callable[[Follower, Parameters], Document | None]] = {
    "summary": _summary,
    "map": _map,
    "series": _series,
    "distribution": _distribution,
    "step": _step,
}

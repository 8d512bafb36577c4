"""`capture view`: serves the page about one run, read-only, on loopback, to whoever has its token.

A `Follower` keeps the run's history up to date, `ANSWERS` has a function for each question that source.js asks, and the
`Viewer` is the server.
"""

from __future__ import annotations

import copy
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np
from waitress.server import create_server

from capture._analysis.checks import choose, ignorer
from capture._analysis.page import Document, as_json, page, plots, records
from capture._analysis.page.findings import documents, findings
from capture._analysis.page.plots import LANES, distribution, history_of, sampled_steps, series
from capture._analysis.page.summary import summary
from capture._analysis.read.catalog import Query
from capture._analysis.read.columns import has_value, numbers
from capture._analysis.read.filters import Interval
from capture._analysis.read.history import History
from capture._analysis.read.run import Run
from capture._analysis.read.trend import EMPTY, Trend
from capture._core.errors import StoreError
from capture._core.record import Array
from capture._store.size_limit import Trimmed

_LEAST_PAUSE = 0.5  # seconds
#: A refresh is followed by a pause this many times as long, so that it leaves the machine to training.
_PAUSE_RATIO = 4


@dataclass(frozen=True)
class Snapshot:
    """The run at one moment. Nothing changes it, so requests read it with no lock."""

    version: int
    history: History
    summary: Document


class Follower:
    """It reads the run only when it is asked, so a viewer that nobody looks at costs nothing."""

    def __init__(self, run: Run, ignore: Iterable[str] = ()) -> None:
        self._rules = choose(True)
        self._ignore, self._attempts = list(ignore), dict[int, Follower]()
        self._ignored = ignorer(self._ignore, self._rules)
        self._lock, self._due = threading.Lock(), 0.0
        self._earlier, self._written = _earlier_attempts(run), _written(run)
        self.snapshot = self._snapshot(1, history_of(run), quiet=False)

    def of_attempt(self, attempt: int | None) -> Follower:
        """The one for all the records of that attempt, with those that a later one replaced."""
        if attempt is None:
            return self
        run = self.snapshot.history.run
        if not 0 <= attempt < run.attempts:
            raise RefusedError(HTTPStatus.NOT_FOUND, f"The run has no attempt {attempt}.")
        if (found := self._attempts.get(attempt)) is None:
            found = Follower(Run(run._catalog.files, True, attempt), self._ignore)
            self._attempts = {attempt: found}  # each holds a history, so only one is kept
        return found

    def refresh(self, *, now: bool = False) -> None:
        """Takes in what is new. Unless that is needed `now`, not if another thread is doing so or just has.

        An error changes nothing.
        """
        if (not now and time.monotonic() < self._due) or not self._lock.acquire(blocking=now):
            return
        start = time.monotonic()
        try:
            self._refresh()
            # Only after a success, so that a run that can't be read gives its error at every request.
            self._due = time.monotonic() + max(_LEAST_PAUSE, _PAUSE_RATIO * (time.monotonic() - start))
        finally:
            self._lock.release()

    def _refresh(self) -> None:
        old = self.snapshot
        run = copy.copy(old.history.run)
        run.refresh()
        if (written := _written(run)) == self._written:
            return
        earlier = _earlier_attempts(run)
        # A trend can't give records back, so it is made anew when some of its records are no longer shown.
        same = (
            earlier == self._earlier
            and old.history.run._catalog.inventory.missing == run._catalog.inventory.missing
        )
        history = old.history.continued(run) if same else history_of(run)
        self.snapshot, self._earlier = self._snapshot(old.version + 1, history, quiet=True), earlier
        self._written = written

    def _snapshot(self, version: int, history: History, *, quiet: bool) -> Snapshot:
        history.update(quiet=quiet)
        found = findings(history, self._rules, self._ignored)
        described = summary(history, found, documents(history, found))
        return Snapshot(version, history, described | {"version": version})


def _written(run: Run) -> tuple[object, ...]:
    """Changes whenever the page would. A cause is stored after the last record."""
    inventory = run._catalog.inventory
    return inventory.run_id, run._catalog.commits, inventory.statuses, inventory.missing, run.cause


def _earlier_attempts(run: Run) -> tuple[str, int, int]:
    """Changes when the run is overwritten or resumed, and as the latest attempt replaces earlier steps."""
    records = 0
    if run.attempts > 1:
        records = run._catalog.count(Query(filters={"attempt": Interval(0, run.attempts - 2)})).total()
    return run._catalog.inventory.run_id, run.attempts, records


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
    """`None` if the page has this version. One that has none has just been opened, and gets the run as it is now."""
    known = asked.integer("version")
    follower.refresh(now=known is None)
    snapshot = follower.snapshot
    return None if snapshot.version == known else snapshot.summary


def _map(follower: Follower, asked: Parameters) -> Document:
    history = follower.snapshot.history
    if (layers := plots.layer_maps(history).get(asked.text("title"))) is None:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"The run has no map {asked.text('title')!r}.")
    if not (zoom := asked.integers("zoom")):
        return plots.cells(history, layers, coarse=True)
    parts = {label: _within(history.trends[label, layers.mode], zoom) for label in layers.labels}
    if not (inside := [part for part in parts.values() if len(part)]):
        return plots.cells(history, layers, coarse=True)
    if any((part["until"] > part["at"]).any() for part in inside):
        try:
            _require_small(*inside)
        except RefusedError as refusal:
            return plots.cells(history, layers, zoomed=parts) | {"refusal": str(refusal)}
        names = sorted({history.sources[label][0] for label in layers.labels})
        where = {"mode": layers.mode, "step": _steps_of(*inside)}
        finer = History(history.run, names, where, extremes=True, tolerant=True)
        if finer.update(quiet=True):
            parts = {label: finer.trends.get((label, layers.mode), EMPTY) for label in layers.labels}
    return plots.cells(history, layers, zoomed=parts)


def _within(trend: Trend, zoom: Sequence[int]) -> Trend:
    return trend.part((trend["until"] >= zoom[0]) & (trend["at"] <= zoom[-1]))


def _steps_of(*trends: Trend) -> slice:
    first, last = (
        min(one["first_step"].min() for one in trends),
        max(one["last_step"].max() for one in trends),
    )
    return slice(int(first), int(last))


def _series(follower: Follower, asked: Parameters) -> Document:
    """From the history, or read anew where that has merged the steps of a zoom, or a replica with others."""
    history = follower.snapshot.history
    key = _series_key(history, asked)
    whole, trend = series(history, *key), history.trends[key]
    replica, zoom = asked.integer("replica"), asked.integers("zoom")
    if zoom:
        trend = _within(trend, zoom)
    hidden = replica is not None and replica >= LANES - 1 and history.replicas > LANES
    if not len(trend) or not (hidden or (zoom and (trend["until"] > trend["at"]).any())):
        return whole
    _require_small(trend)
    name, backward = history.sources[key[0]]
    where = {
        "mode": key[1],
        "step": _steps_of(trend),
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
        found["gaveWay"] = bool(
            records.given_way(history, history.sources[key[0]][0], mode=key[1], step=step)
        )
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
    steps = np.append(np.sort(numbers(table, "step")[has_value(table)]), np.nan)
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
            np.append(kept, inside[has_value(table)]),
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


def _require_small(*trends: Trend) -> None:
    """Judged from the trend, so that a refusal reads nothing."""
    count = sum(trend["records"].sum() for trend in trends)
    elements = sum(trend["count"][~np.isnan(trend["kept_step"])].sum() for trend in trends)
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

MOST_REQUEST_BYTES = 64 << 10

# A page elsewhere can point its own name at 127.0.0.1, but its requests then carry that name.
# Any port will do, since `ssh -L` may change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.ASCII | re.IGNORECASE)
_HEADERS = (
    ("Allow", "GET, HEAD"),
    ("Cache-Control", "no-store"),
    ("Content-Security-Policy", "frame-ancestors 'none'"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
)


class Viewer:
    """Takes its port and reads the run when it is made, and answers once `serve` is called.

    Args:
        port: 0 takes any free one.
        ignore: findings to leave out, as in `capture.check`.
    """

    def __init__(self, run: Run, *, port: int = 0, ignore: Iterable[str] = ()) -> None:
        # In the path and not in a cookie, which a browser would send to every port of this machine.
        self._token = secrets.token_urlsafe(24)
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise OSError(
                f"Can't listen on port {port}: {os.strerror(error.errno or 0)}. "
                "Choose another, or give none to get a free one."
            ) from None
        try:
            self._follower = Follower(run, ignore)
            self._page = page(self._follower.snapshot.summary["title"], None).encode(errors="replace")
        except BaseException:
            self._socket.close()
            raise
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/{self._token}/"

    def serve(self) -> None:
        """Answers until the process is interrupted."""
        # A page asks several things at once, and waitress would warn of each that has to wait.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        create_server(
            self._respond,
            sockets=[self._socket],
            threads=6,
            max_request_header_size=MOST_REQUEST_BYTES,
            max_request_body_size=MOST_REQUEST_BYTES,
        ).run()

    def _respond(self, request: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        try:
            status, (kind, body) = HTTPStatus.OK, self._answer(request)
        except (RefusedError, StoreError, FileNotFoundError) as error:  # the last, if the run has gone
            status = error.status if isinstance(error, RefusedError) else HTTPStatus.SERVICE_UNAVAILABLE
            kind, body = "text/plain", str(error).encode(errors="replace")
        headers = [("Content-Type", f"{kind}; charset=utf-8"), ("Content-Length", str(len(body))), *_HEADERS]
        start_response(f"{status.value} {status.phrase}", headers)
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    def _answer(self, request: WSGIEnvironment) -> tuple[str, bytes]:
        if not _OWN_HOST.fullmatch(request.get("HTTP_HOST", "")):
            raise RefusedError(HTTPStatus.FORBIDDEN, "This viewer answers only as 127.0.0.1 or localhost.")
        token, _, route = request["PATH_INFO"].removeprefix("/").partition("/")
        if not secrets.compare_digest(token.encode(), self._token.encode()):
            raise RefusedError(
                HTTPStatus.FORBIDDEN,
                "The token in this address is missing or wrong. Open the address that `capture view` printed.",
            )
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            raise RefusedError(HTTPStatus.METHOD_NOT_ALLOWED, "This viewer only reads.")
        if not route:
            return "text/html", self._page
        if route not in ANSWERS:
            raise RefusedError(HTTPStatus.NOT_FOUND, "There is no such page. This viewer serves no files.")
        asked = Parameters(dict(parse_qsl(request.get("QUERY_STRING", ""))))
        follower = self._follower.of_attempt(asked.integer("only"))
        return "application/json", as_json(ANSWERS[route](follower, asked)).encode()

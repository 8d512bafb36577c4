"""Serves one run, read-only, on loopback, to whoever has its token."""

from __future__ import annotations

import logging
import os
import re
import secrets
import socket
from collections.abc import Iterable
from http import HTTPStatus
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

from waitress.server import create_server

from capture._analysis._report.packing import as_json
from capture._analysis._report.page import page
from capture._analysis._run import Run
from capture._analysis._view.answers import ANSWERS, Parameters, RefusedError
from capture._analysis._view.following import Follower
from capture._core.errors import StoreError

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
        return "application/json", as_json(ANSWERS[route](self._follower, asked)).encode()

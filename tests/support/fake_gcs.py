"""A small stand-in for Google Cloud Storage's XML API, on loopback. Its one bucket is `gs://bucket`.

Set the server's `spacing` to the least time between two writes to a name, which at Google is a second. Set `down_until`
to a time on the monotonic clock for an outage, and `token` to the bearer token that requests must have.
"""

import json
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class Bucket(BaseHTTPRequestHandler):
    @property
    def key(self):
        return unquote(urlsplit(self.path).path).removeprefix("/bucket").lstrip("/")

    def parse_request(self):
        """Returns false for a request that has been refused."""
        if not super().parse_request():
            return False
        server = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.command, self.key))
        if time.monotonic() < server.down_until:
            return self.answer(503)
        if (
            server.token
            and self.command != "POST"
            and self.headers["Authorization"] != f"Bearer {server.token}"
        ):
            return self.answer(401)
        return True

    def do_POST(self):
        """As Google's security token service."""
        asked = dict(parse_qsl(self.body.decode()))
        issued = {"access_token": f"exchanged-{asked['subject_token']}", "expires_in": 3600}
        self.answer(200 if "cloud-platform" in asked.get("scope", "") else 400, json.dumps(issued).encode())

    def do_PUT(self):
        with self.server.lock:
            if self.too_soon():
                status = 429
            elif self.headers["x-goog-if-generation-match"] == "0" and self.key in self.server.objects:
                status = 412
            else:
                status, self.server.objects[self.key] = 200, self.body
                self.server.writes[self.key].append(time.monotonic())
        self.answer(status)

    def do_DELETE(self):
        if self.too_soon():
            return self.answer(429)
        self.answer(404 if self.server.objects.pop(self.key, None) is None else 204)

    def too_soon(self):
        return any(
            time.monotonic() < last + self.server.spacing for last in self.server.writes[self.key][-1:]
        )

    def do_GET(self):
        if not self.key:
            return self.answer(200, self.listing(**dict(parse_qsl(urlsplit(self.path).query))))
        if (body := self.server.objects.get(self.key)) is None:
            return self.answer(404)
        if not self.headers["Range"]:
            return self.answer(200, body)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.answer(206, body[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(body)}"})

    do_HEAD = do_GET

    def listing(self, prefix="", delimiter=None, **_):
        files, folders = [], set()
        for key, body in sorted(self.server.objects.copy().items()):
            if key.startswith(prefix) and delimiter and delimiter in key[len(prefix) :]:
                folder = key[: key.index(delimiter, len(prefix)) + 1]
                folders.add(f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>")
            elif key.startswith(prefix):
                facts = f"<Size>{len(body)}</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
                files.append(f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>")
        return f"<ListBucketResult>{''.join([*files, *sorted(folders)])}</ListBucketResult>".encode()

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        facts = {"Content-Length": len(body), "ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        for name, value in {**facts, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def options(endpoint):
    """With this key the client uses the stand-in, and looks for no credentials anywhere."""
    key = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    key |= {"gcs_base_url": endpoint, "disable_oauth": True}
    return {"service_account_key": json.dumps(key), "client_options": {"allow_http": True}}


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    spacing = down_until = 0
    token = None


@contextmanager
def running():
    with Server(("127.0.0.1", 0), Bucket) as server:
        server.objects, server.requests, server.writes = {}, [], defaultdict(list)
        server.lock = threading.Lock()
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        server.options = options(server.endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

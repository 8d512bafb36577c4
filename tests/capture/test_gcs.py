"""`gs://` against a small stand-in for Google's XML API, on loopback.

It shows that such a URL and its options reach the GCS client, and that the store needs only these requests.
It says nothing of Google's authentication, limits or listings in pages.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest
from ray_writers import steps, stored_steps

import capture
from capture._transports import connect
from capture._transports.protocol import Destination

URL = "gs://bucket/runs/a"


class Bucket(BaseHTTPRequestHandler):
    @property
    def key(self):
        return unquote(urlsplit(self.path).path).removeprefix("/bucket").lstrip("/")

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["x-goog-if-generation-match"] == "0" and self.key in self.server.objects:
            return self.answer(412)
        self.server.objects[self.key] = body
        self.answer(200)

    def do_DELETE(self):
        self.answer(404 if self.server.objects.pop(self.key, None) is None else 204)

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


@pytest.fixture
def bucket():
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects = {}
        # With this key the client uses the stand-in, and looks for no credentials anywhere.
        key = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
        key |= {"gcs_base_url": f"http://127.0.0.1:{server.server_port}", "disable_oauth": True}
        server.options = {"service_account_key": json.dumps(key), "client_options": {"allow_http": True}}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("via", ["local", "ray"])
def test_a_run_is_written_read_live_and_resumed(bucket, via, request):
    if via == "ray":
        request.getfixturevalue("ray_connected")
    losses = []
    for attempt in range(2):
        destination = Destination(URL, via=via, if_exists="resume", storage_options=bucket.options)
        transport = connect(destination, lambda *loss: losses.append(loss))
        transport.send(steps(5 * attempt, 5 * attempt + 5, attempt=attempt))
        transport.flush()
        assert stored_steps(URL, storage_options=bucket.options) == list(range(5 * attempt + 5))
        transport.close(clean=True)

    assert stored_steps(URL, storage_options=bucket.options) == list(range(10))
    assert (capture.open(URL, storage_options=bucket.options).complete, losses) == (True, [])
    assert {key.split("/")[2] for key in bucket.objects} == {"zarr.json", "workers", "values", "index"}
    with pytest.raises(FileExistsError):
        connect(Destination(URL, via=via, storage_options=bucket.options), print)

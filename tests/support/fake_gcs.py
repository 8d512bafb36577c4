"""A small stand-in for Google Cloud Storage's XML API, on loopback. Its one bucket is `gs://bucket`."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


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


def options(endpoint):
    """With this key the client uses the stand-in, and looks for no credentials anywhere."""
    key = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    key |= {"gcs_base_url": endpoint, "disable_oauth": True}
    return {"service_account_key": json.dumps(key), "client_options": {"allow_http": True}}


@contextmanager
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects = {}
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        server.options = options(server.endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""An HTTP proxy on loopback that makes chosen requests to a test's own server fail."""

import http.client
import socket
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NO_FAULT = "applied, "


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()
        self.faults, self._ending = [], ""
        self.error = ""  # the body of an answer that is a fault
        self.authorization = None  # of the last request

    def fail(self, *faults, ending=""):
        """The next requests meet these faults in turn. With `ending`, only puts to such a path do.

        A fault is a status, "hang" or "reset", and the server never sees that request. After "applied, " it
        does, and the answer can also be "hang in body" or "close in body".
        """
        self.faults, self._ending = list(faults), ending

    def next_fault(self, method, path):
        chosen = not self._ending or (method == "PUT" and unquote(path).endswith(self._ending))
        return self.faults.pop(0) if chosen and self.faults else NO_FAULT


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.authorization = self.headers["Authorization"]
        applied, _, fault = self.server.next_fault(self.command, self.path).rpartition(", ")
        if applied:
            upstream = http.client.HTTPConnection(self.server.upstream)
            upstream.request(self.command, self.path, sent, dict(self.headers))
            response = upstream.getresponse()
            body = response.read()
            upstream.close()
        if fault.isdigit():
            self.error_message_format = self.server.error
            self.send_error(int(fault))
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault != "hang":
            self.send_response_only(response.status)
            for name, value in {
                "Content-Length": len(body),
                **response.headers,
                "Connection": "close",
            }.items():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault.startswith("hang"):
            self.server.closing.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@contextmanager
def running(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()

"""Loopback HTTP servers that answer as a test tells them to."""

import contextlib
import re
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A host that stalls relents after this long, so a client without a deadline fails its test, and ends.
PATIENCE_S = 20


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections.append(self.client_address)

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(Seen(self.command, self.path, self.headers, body))
        self.server.script(self)

    do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=None):
        lines = {"Content-Length": len(body), **(headers or {})}
        head = "".join(f"{name}: {value}\r\n" for name, value in lines.items() if value is not None)
        self.wfile.write(f"HTTP/1.1 {status} X\r\n{head}\r\n".encode("latin-1") + body)

    def serve(self, data, etag='"one"'):
        """As a good store would."""
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        if self.headers.get("If-Match", etag) != etag:
            return self.reply(412)
        if not (piece := data[start : last + 1]):
            return self.reply(416)
        span = f"bytes {start}-{start + len(piece) - 1}/{len(data)}"
        return self.reply(206, piece, {"Content-Range": span, "ETag": etag})

    def trickle(self, data):
        """Each byte comes well within any socket timeout."""
        for index in range(len(data)):
            self.wfile.write(data[index : index + 1])
            self.server.over.wait(0.05)

    def hang(self):
        self.server.over.wait(PATIENCE_S)

    def hang_up(self):
        self.close_connection = True


class Host(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, script, tls=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.script, self.seen, self.connections, self.over = script, [], [], threading.Event()
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.over.set()
        self.shutdown()
        self.server_close()


def in_turn(*scripts):
    """One for each request. The last one stays."""
    left = list(scripts)
    return lambda request: (left.pop(0) if len(left) > 1 else left[0])(request)


def s3_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>key KEY-ID, signature abc\n</Message></Error>".encode()
    return lambda request: request.reply(status, body)

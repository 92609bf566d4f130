"""A proxy between the nodes and MinIO, behind which updates and data take as long as on slow links.

A small model's update stands for one that is thousands of times its size. Headers, votes and other documents
are as small as they would be there, so they pass at once. So do checkpoints and audits' states.
"""

import http.client
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from neurons.protocol.uploads import PREFIX_BYTES
from neurons.sandbox.localnet.minio import HOST

TURNS = 8  # that a transfer takes on its link, so that several share it


@dataclass
class Lane:
    """One direction of a node's link."""

    update_s: float  # for one update, alone on the link
    data_byte_s: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _free_at: float = 0.0

    def carry(self, path: str, size: int) -> None:
        """Wait for as long as this many bytes of that object take."""
        if path.endswith(".shard"):
            seconds = size * self.data_byte_s
        elif path.endswith(".upload") and size > PREFIX_BYTES:
            seconds = self.update_s
        else:
            return
        for _ in range(TURNS):
            with self._lock:
                done_at = self._free_at = max(self._free_at, time.monotonic()) + seconds / TURNS
            time.sleep(max(done_at - time.monotonic(), 0))


@dataclass(frozen=True)
class Link:
    up: Lane
    down: Lane


class SlowLinks(ThreadingHTTPServer):
    """It runs within a `with` block. `link_of` gives the link of whoever connects from a port, if any."""

    request_queue_size = 256

    def __init__(self, target: str, link_of: Callable[[int], Link | None]) -> None:
        super().__init__((HOST, 0), _Forwarder)
        self.target = target.removeprefix("http://")
        self.link_of = link_of
        self.endpoint = f"http://{HOST}:{self.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: SlowLinks

    def handle(self) -> None:
        self._link = self.server.link_of(self.client_address[1])
        self._minio = http.client.HTTPConnection(self.server.target)
        # If either side drops the connection, the other sees it dropped too.
        with closing(self._minio), suppress(OSError, http.client.HTTPException):
            super().handle()

    def _forward(self) -> None:
        """The headers stay as they are, since the request's signature covers them."""
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self._link:
            self._link.up.carry(self.path, len(sent))
        self._minio.request(self.command, self.path, sent or None, dict(self.headers))
        answer = self._minio.getresponse()
        received = answer.read()
        if self._link:
            self._link.down.carry(self.path, len(received))
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        if answer.chunked:
            self.send_header("Content-Length", str(len(received)))
        self.end_headers()
        self.wfile.write(received)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward

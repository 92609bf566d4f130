"""One HTTP connection to a checked IP, on which every read counts against a deadline and a cap.

A socket's timeout covers one read, so alone it lets a host trickle headers for ever. And the HTTP parser
reads more than it is asked to if a chunk's size is negative. So both limits sit below the parser.
"""

import contextlib
import http.client
import io
import socket
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from urllib3 import HTTPResponse
from urllib3.connection import HTTPConnection
from urllib3.exceptions import ProtocolError, ReadTimeoutError, SSLError

from neurons.storage import StoreError
from neurons.storage.addresses import Url
from neurons.storage.deadline import Deadline, DeadlineExceeded, TransientError

HEADER_BYTES = 64 * 2**10
CHUNK_BYTES = 2**20
CONNECT_S = 4.0  # for an IP, while there is another to try


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """Replace the libraries' errors by our own, because theirs quote what the host sent."""
    try:
        yield
    except StoreError:
        raise
    except (TimeoutError, ReadTimeoutError):
        raise DeadlineExceeded from None
    except ssl.SSLCertVerificationError:
        raise StoreError("its TLS certificate is not valid") from None
    except (ConnectionError, ProtocolError, SSLError, ssl.SSLEOFError):
        raise TransientError("the connection broke") from None
    except Exception:  # noqa: BLE001 (Crafted headers can draw even a RecursionError from the parser.)
        raise StoreError("its answer is not valid TLS or HTTP") from None


class MeteredConnection:
    def __init__(self, url: Url, ips: Sequence[str], tls: ssl.SSLContext, deadline: Deadline) -> None:
        self.origin = url.origin
        self.deadline = deadline
        self.allowance = 0  # the bytes that the host may still send
        self.used_at = time.monotonic()
        self._response: HTTPResponse | None = None
        self.sock = _connect(ips, url.port, deadline)
        try:
            if url.scheme == "https":
                with _own_errors():
                    self.sock.settimeout(deadline.left_s())  # This timeout covers the whole handshake.
                    self.sock = tls.wrap_socket(self.sock, server_hostname=url.host)
        except BaseException:
            self.sock.close()
            raise
        self._http = HTTPConnection(url.host, url.port)
        self._http.sock = self.sock
        self._http.auto_open = 0  # It must never connect by name.
        self._http.response_class = self._metered  # type: ignore[assignment]

    def request(self, method: str, url: Url, headers: Mapping[str, str], deadline: Deadline) -> HTTPResponse:
        self.deadline = deadline
        self.allowance = HEADER_BYTES
        self._http.timeout = deadline.left_s()
        headers = {"Host": url.authority, "Accept-Encoding": "identity", **headers}
        with _own_errors():
            self._http.request(
                method, url.target or "/", headers=headers, preload_content=False, decode_content=False
            )
            self._response = self._http.getresponse()
        return self._response

    def body(self, limit: int) -> bytes:
        """At most `limit` bytes as they were sent. Memory follows what arrives, not what is announced."""
        assert self._response is not None
        self.allowance += 2 * limit  # The framing of chunks takes room too.
        pieces = []
        left = limit
        with _own_errors():
            while left > 0 and (piece := self._response.read(min(left, CHUNK_BYTES))[:left]):
                pieces.append(piece)
                left -= len(piece)
        self.used_at = time.monotonic()
        return b"".join(pieces)

    @property
    def reusable(self) -> bool:
        return self._response is not None and self._response.length_remaining == 0 and self._http.is_connected

    def finish(self) -> None:
        if self._response is not None:
            self._response.close()

    def close(self) -> None:
        self.finish()
        self._http.close()

    def _metered(self, sock: socket.socket, *args: Any, **options: Any) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(sock, *args, **options)
        response.fp = io.BufferedReader(_MeteredStream(response.fp.detach(), self))
        return response


class _MeteredStream(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, connection: MeteredConnection) -> None:
        self.raw = raw
        self.connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        connection = self.connection
        if connection.allowance <= 0:
            raise StoreError("it sent more than was asked for")
        connection.sock.settimeout(connection.deadline.left_s())
        count = self.raw.readinto(memoryview(buffer)[: connection.allowance]) or 0
        connection.allowance -= count
        return count

    def close(self) -> None:
        self.raw.close()
        super().close()


def _connect(ips: Sequence[str], port: int, deadline: Deadline) -> socket.socket:
    # Two IPs of each family are tried in turn, since a machine may have a route for one that leads nowhere.
    preferred = [ip for ip in ips if (":" in ip) == (":" in ips[0])]
    others = [ip for ip in ips if ip not in preferred]
    order = preferred[:1] + others[:1] + preferred[1:2] + others[1:2]
    for ip in order:
        timeout_s = deadline.left_s() if ip == order[-1] else min(deadline.left_s() / 2, CONNECT_S)
        with contextlib.suppress(OSError):
            sock = socket.create_connection((ip, port), timeout_s)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return sock
    deadline.left_s()  # If time ran out, that is the error to report.
    raise StoreError("it takes no connections")

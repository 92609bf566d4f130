"""The one path by which a request reaches a stranger's host: the guard, redirects and reused connections.

No HTTP library does this whole job. urllib3 times each read of a socket, but not a whole transfer. aiohttp
times the whole, but does not pass a literal IP to its resolver, where the guard would be, and would need an
event loop beside our threads. So urllib3 only parses, and `connection.py` enforces the limits beneath it.
"""

import contextlib
import re
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urljoin

from neurons.common import threads
from neurons.storage import StoreError, ssrf
from neurons.storage.addresses import AccessKey, Url
from neurons.storage.connection import MeteredConnection
from neurons.storage.deadline import Deadline, TransientError, is_transient

REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 4
MAX_IDLE = threads.WIDTH
IDLE_S = 30.0  # After longer, a router may have dropped the connection silently.
ERROR_BYTES = 4096


@dataclass(frozen=True)
class HttpAnswer:
    status: int
    headers: Mapping[str, str]
    body: bytes


class HttpClient:
    def __init__(self, *, local: bool, resolve: ssrf.Resolver) -> None:
        self.local = local
        self.resolve = resolve
        self._tls = ssl.create_default_context()
        self._idle: list[MeteredConnection] = []  # the oldest first
        self._lock = threading.Lock()
        self._closed = False

    def request(
        self,
        method: str,
        url: Url,
        key: AccessKey | None,
        deadline: Deadline,
        headers: Mapping[str, str],
        limit: int = ERROR_BYTES,
    ) -> HttpAnswer:
        """Make one attempt. A busy host raises TransientError. The body is cut off at `limit`."""
        for _ in range(MAX_REDIRECTS + 1):
            signature = key.sign(method, url) if key else {}
            with self._connection(url, deadline) as connection:
                response = connection.request(method, url, {**headers, **signature}, deadline)
                body = connection.body(limit if response.status in (200, 206) else ERROR_BYTES)
            answer = HttpAnswer(response.status, response.headers, body)
            if is_transient(answer.status):
                pause = re.fullmatch(r"[0-9]{1,6}", answer.headers.get("Retry-After", ""))
                raise TransientError(f"it answered {answer.status}", int(pause[0]) if pause else 0)
            if answer.status not in REDIRECTS or "Location" not in answer.headers:
                return answer
            url = _redirected(url, answer.headers["Location"])
            key = None  # A key signs only for its own host.
        raise StoreError("it redirects too often")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    @contextlib.contextmanager
    def _connection(self, url: Url, deadline: Deadline) -> Iterator[MeteredConnection]:
        # An open connection passed the guard when it was made, so it needs no look-up.
        if not (connection := self._take_idle(url.origin)):
            ips = deadline.run(lambda: ssrf.allowed_ips(url, local=self.local, resolve=self.resolve))
            connection = MeteredConnection(url, ips, self._tls, deadline)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._keep_idle(connection)

    def _take_idle(self, origin: str) -> MeteredConnection | None:
        with self._lock:
            for connection in [idle for idle in reversed(self._idle) if idle.origin == origin]:
                self._idle.remove(connection)
                if time.monotonic() - connection.used_at < IDLE_S and connection.reusable:
                    return connection
                connection.close()
        return None

    def _keep_idle(self, connection: MeteredConnection) -> None:
        connection.finish()
        with self._lock:
            if self._closed or not connection.reusable:
                connection.close()
                return
            self._idle.append(connection)
            if len(self._idle) > MAX_IDLE:
                self._idle.pop(0).close()


def _redirected(url: Url, location: str) -> Url:
    try:
        return Url.parse(urljoin(str(url), location).partition("#")[0])
    except (StoreError, ValueError):
        raise StoreError("it redirects to something that is not a URL that we can read") from None

"""The one path by which a request reaches a stranger's host: the guard, redirects and reuse."""

import contextlib
import re
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urljoin

from neurons.common import threads
from neurons.storage import StoreError, guard
from neurons.storage.addresses import AccessKey, Url
from neurons.storage.connection import Connection
from neurons.storage.deadline import Deadline, Transient

REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 4
MAX_IDLE = threads.WIDTH
IDLE_S = 30.0  # after longer, a router may have dropped the connection without a word
ERROR_BYTES = 4096

Origin = tuple[str, str]


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes


class Web:
    def __init__(self, *, local: bool, resolve: guard.Resolver) -> None:
        self.local, self.resolve = local, resolve
        self._tls = ssl.create_default_context()
        self._idle: list[tuple[Origin, Connection]] = []  # the oldest first
        self._lock, self._closed = threading.Lock(), False

    def request(
        self,
        method: str,
        url: Url,
        key: AccessKey | None,
        deadline: Deadline,
        headers: Mapping[str, str],
        limit: int = ERROR_BYTES,
    ) -> Answer:
        """One attempt. A busy host raises Transient. The body is cut off at `limit`."""
        for _ in range(MAX_REDIRECTS + 1):
            answer = self._exchange(
                method, url, {**headers, **(key.sign(method, url) if key else {})}, deadline, limit
            )
            if is_transient(answer.status):
                pause = re.fullmatch(r"[0-9]{1,6}", answer.headers.get("Retry-After", ""))
                raise Transient(f"it answered {answer.status}", int(pause[0]) if pause else 0)
            if answer.status not in REDIRECTS or "Location" not in answer.headers:
                return answer
            url, key = _redirected(url, answer.headers["Location"]), None  # a key is for its own host
        raise StoreError("it redirects too often")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop()[1].close()

    def _exchange(
        self, method: str, url: Url, headers: Mapping[str, str], deadline: Deadline, limit: int
    ) -> Answer:
        with self._connection(url, deadline) as connection:
            response = connection.ask(method, url, headers, deadline)
            body = connection.body(limit if response.status in (200, 206) else ERROR_BYTES)
            return Answer(response.status, response.headers, body)

    @contextlib.contextmanager
    def _connection(self, url: Url, deadline: Deadline) -> Iterator[Connection]:
        origin = url.scheme, url.authority
        # One that is open passed the guard when it was made, so it needs no look-up.
        if not (connection := self._take(origin)):
            ips = deadline.run(lambda: guard.allowed_ips(url, local=self.local, resolve=self.resolve))
            connection = Connection(url, ips, self._tls, deadline)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._keep(origin, connection)

    def _take(self, origin: Origin) -> Connection | None:
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == origin:
                    _, connection = self._idle.pop(index)
                    if time.monotonic() - connection.used_at < IDLE_S and connection.reusable:
                        return connection
                    connection.close()
        return None

    def _keep(self, origin: Origin, connection: Connection) -> None:
        connection.finish()
        with self._lock:
            if self._closed or not connection.reusable:
                connection.close()
                return
            self._idle.append((origin, connection))
            if len(self._idle) > MAX_IDLE:
                self._idle.pop(0)[1].close()


def _redirected(url: Url, location: str) -> Url:
    try:
        return Url.parse(urljoin(str(url), location).partition("#")[0])
    except (StoreError, ValueError):
        raise StoreError("it redirects to something that is not a URL that we can read") from None

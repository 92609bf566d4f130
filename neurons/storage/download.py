"""Reading a range of one object. A large range comes in parallel pieces, all from one version of it."""

import contextlib
import math
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from neurons.common.threads import parallel_map
from neurons.storage import StoreError
from neurons.storage.addresses import AccessKey, Url
from neurons.storage.deadline import Deadline, TransientError
from neurons.storage.http_client import HttpAnswer, HttpClient

PIECE_BYTES = 8 * 2**20
WORKERS = 8
# All downloads share these, so that many large ones at once do not use up the process's file descriptors.
SPARE_WORKERS = threading.Semaphore(64)
CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19}|\*)")
STRONG_ETAG = re.compile(r'"[!#-~]{1,200}"')
# Only these words are repeated from an answer's body.
REASONS = {
    b"SignatureDoesNotMatch": "the read secret is wrong",
    b"InvalidAccessKeyId": "the read key is unknown",
    b"RequestTimeTooSkewed": "its clock and ours differ too much",
    b"AuthorizationHeaderMalformed": "the region is wrong",
    b"PermanentRedirect": "the region is wrong",
    b"AccessDenied": "readers may not get the object, or it is absent and they may not list the bucket",
}


class ObjectChanged(StoreError):
    """The object changed between two pieces."""


@dataclass(frozen=True)
class ObjectRange:
    data: bytes
    size: int | None = None  # of the whole object, if the host says
    etag: str | None = None
    final: bool = True  # whether the object is known to end here


@dataclass(frozen=True)
class RangedDownload:
    http: HttpClient
    url: Url
    key: AccessKey | None
    deadline: Deadline

    def read(self, start: int, end: int) -> bytes | None:
        if end == start:  # HTTP has no empty range.
            return None if self._get(start, start + 1) is None else b""
        first = self._get(start, min(end, start + PIECE_BYTES))
        if first and not first.final and end > start + PIECE_BYTES:
            if first.size is not None and first.etag is not None:
                with contextlib.suppress(ObjectChanged):
                    rest = self._rest(first, start + PIECE_BYTES, min(end, first.size))
                    return b"".join([first.data, *rest])
            first = self._get(start, end)  # A single answer comes from a single version.
        return first.data if first else None

    def _rest(self, first: ObjectRange, start: int, end: int) -> list[bytes]:
        shared = replace(self, deadline=Deadline(self.deadline.left_s()))
        faults: list[StoreError] = []

        def read_piece(offset: int, size: int) -> bytes:
            try:
                piece = shared._get(offset, min(offset + size, end), first.etag)
                if piece is None or (piece.size, piece.etag) != (first.size, first.etag):
                    raise ObjectChanged
            except StoreError as error:
                faults.append(error)
                shared.deadline.cancel()  # The other pieces are of no use now.
                return b""
            return piece.data

        with _workers(min(WORKERS, math.ceil((end - start) / PIECE_BYTES))) as workers:
            size = (end - start + workers - 1) // workers
            pieces = parallel_map(partial(read_piece, size=size), range(start, end, size))
        if faults:
            raise faults[0]
        return pieces

    def _get(self, start: int, end: int, etag: str | None = None) -> ObjectRange | None:
        headers = {"Range": f"bytes={start}-{end - 1}"} | ({"If-Match": etag} if etag else {})
        get = partial(self.http.request, "GET", self.url, self.key, self.deadline, headers, end - start)
        return self.deadline.retry(lambda: _parsed(get(), start, end, conditional=etag is not None))


@contextlib.contextmanager
def _workers(wanted: int) -> Iterator[int]:
    """Take as many workers as are free. It never waits, so one slow bucket cannot hold up another."""
    spare = sum(SPARE_WORKERS.acquire(blocking=False) for _ in range(wanted - 1))
    try:
        yield 1 + spare
    finally:
        if spare:
            SPARE_WORKERS.release(spare)


def _parsed(answer: HttpAnswer, start: int, end: int, *, conditional: bool) -> ObjectRange | None:
    if answer.status == 404:
        return None
    if answer.status == 416:
        return ObjectRange(b"")
    if conditional and answer.status in (200, 412):
        raise ObjectChanged
    if answer.status not in (200, 206):
        # A 403 is not absence. If it were, a validator with a wrong read key would think its records gone.
        reason = next((f": {text}" for code, text in REASONS.items() if code in answer.body), "")
        raise StoreError(f"it answered {answer.status}{reason}")
    if answer.headers.get("Content-Encoding", "").lower() not in ("", "identity", "aws-chunked"):
        raise StoreError("it sent a compressed body")
    if answer.status == 206:
        return _ranged(answer, start, end)
    if start and answer.body:
        raise StoreError("it does not serve ranges")
    return ObjectRange(answer.body, final=len(answer.body) < end - start)


def _ranged(answer: HttpAnswer, start: int, end: int) -> ObjectRange:
    if not (match := CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))):
        raise StoreError("it does not say which range it sent")
    size = None if match[3] == "*" else int(match[3])
    stop = min(end, int(match[2]) + 1)
    if int(match[1]) != start or stop <= start or (size is not None and stop != min(end, size)):
        raise StoreError("it sent another range than was asked for")
    if len(answer.body) != stop - start:
        raise TransientError("its answer is not as long as it says")
    etag = STRONG_ETAG.fullmatch(answer.headers.get("ETag", ""))
    return ObjectRange(answer.body, size, etag[0] if etag else None, final=stop < end or stop == size)

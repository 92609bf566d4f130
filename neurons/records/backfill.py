"""Mending the copy on disk from the bucket, a few records at a time."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from loguru import logger

from neurons.common.errors import FormatError
from neurons.protocol.documents import D, Signed, read_signed
from neurons.protocol.own_reads import read_own
from neurons.protocol.paths import RunPaths
from neurons.protocol.records import Record
from neurons.records.local_copy import KINDS, LocalCopy
from neurons.records.verifier import RecordVerifier

AT_A_TIME = 16  # records


@dataclass
class Stretch:
    """Windows that are still to be checked, from the last back to the first."""

    first: int
    last: int
    digest: str | None  # of the last one's record; unknown behind a record that is lost


class Backfill:
    """It follows the links back: through new records first, and then round and round all of them."""

    def __init__(self, copies: LocalCopy, verifier: RecordVerifier) -> None:
        self.copies, self.verifier, self.paths = copies, verifier, RunPaths(verifier.run[:16])
        copies.stale.update(self.paths.folder(name).removesuffix("/") for name in KINDS)
        self.at_a_time = AT_A_TIME
        self._stretches: list[Stretch] = []
        self._newest = -1  # the last window that a stretch has covered

    def step(self) -> None:
        """May raise an Outage, and goes on from there when it is called again."""
        for key in sorted(self.copies.stale):
            if signed := self._fetch(KINDS[key.rpartition("/")[2]], key):
                self.copies.keep(key, signed.data)
            else:
                self.copies.stale.discard(key)
        self._plan()
        for _ in range(self.at_a_time):
            if not self._stretches or not self._check(stretch := self._stretches[-1]):
                return
            if stretch.last < stretch.first:
                self._stretches.pop()

    def _plan(self) -> None:
        link = self.verifier.link
        if link and len(self._stretches) < 2:
            first = self._newest + 1 if self._stretches else self.verifier.first_window
            if first <= link.window:
                self._stretches.append(Stretch(first, link.window, link.digest))
                self._newest = link.window

    def _check(self, stretch: Stretch) -> bool:
        """Take the last window off the stretch. False if the disk refuses its record."""
        key = self.paths.record(stretch.last)
        if not self._fits(signed := self.copies.held(Record, key), stretch):
            if not self._fits(signed := self._fetch(Record, key), stretch):
                signed = None
            if signed and not self.copies.keep(key, signed.data):
                return False
        if signed is None:
            if stretch.digest:
                logger.warning("{} is missing or damaged both in the bucket and in --state-dir", key)
            stretch.last, stretch.digest = stretch.last - 1, None
        elif previous := signed.doc.previous:
            stretch.last, stretch.digest = previous.window, previous.digest
        else:
            stretch.last = -1
        return True

    def _fits(self, signed: Signed[Record] | None, stretch: Stretch) -> bool:
        return (
            signed is not None
            and self.verifier.owns(signed.doc, stretch.last)
            and stretch.digest in (None, signed.digest)
        )

    def _fetch(self, kind: type[D], key: str) -> Signed[D] | None:
        with suppress(FormatError):
            return read_own(self.copies.bucket, key, partial(read_signed, kind), kind.MAX_BYTES)
        return None

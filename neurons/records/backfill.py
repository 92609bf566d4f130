"""Repairing the copy on disk from the bucket, a few records at a time."""

from contextlib import suppress
from dataclasses import dataclass

from loguru import logger

from neurons.common.errors import FormatError
from neurons.protocol.documents import D, Signed
from neurons.protocol.records import Record
from neurons.records.local_copy import DISK, KINDS, LocalCopy
from neurons.records.reader import RecordReader
from neurons.records.verifier import RecordVerifier

AT_A_TIME = 16  # records


@dataclass
class Stretch:
    """Windows that are still to be checked, from the last back to the first."""

    first: int
    last: int
    digest: str | None  # of the last one's record; unknown behind a record that is lost


class Backfill:
    """It follows the links back, through new records first, and then through all of them again and again."""

    def __init__(self, store: LocalCopy, verifier: RecordVerifier) -> None:
        self.store = store
        self.verifier = verifier
        self.bucket = RecordReader(store.bucket, store.address, verifier.run)
        self.disk = RecordReader(store, DISK, verifier.run)
        self.at_a_time = AT_A_TIME
        self._stretches: list[Stretch] = []
        self._newest = -1  # the last window that a stretch has covered
        store.stale.update(self.bucket.paths.root + name for name in KINDS)

    def step(self) -> None:
        """It may raise an Outage, and goes on from there when it is called again."""
        for key in sorted(self.store.stale):
            if signed := self._download(KINDS[key.rpartition("/")[2]]):
                self.store.keep(key, signed.data)
            else:
                self.store.stale.discard(key)
        self._plan()
        for _ in range(self.at_a_time):
            if not self._stretches:
                return
            stretch = self._stretches[-1]
            if not self._check_last(stretch):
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

    def _check_last(self, stretch: Stretch) -> bool:
        """Take the last window off the stretch. Returns False if the disk refuses its record."""
        key = self.disk.paths.record(stretch.last)
        signed = self.disk.peek(Record, stretch.last)
        if not self._fits(signed, stretch):
            signed = self._download(Record, stretch.last)
            if not self._fits(signed, stretch):
                signed = None
            if signed and not self.store.keep(key, signed.data):
                return False
        if signed is None:
            if stretch.digest:
                logger.warning("{} is missing or damaged both in the bucket and in --state-dir", key)
            stretch.last -= 1
            stretch.digest = None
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

    def _download(self, kind: type[D], window: int | None = None) -> Signed[D] | None:
        with suppress(FormatError):
            return self.bucket.document(kind, window)
        return None

"""Bringing a verifier up to date from a validator's snapshot and the records after it."""

from collections.abc import Iterator

from loguru import logger

from neurons.common.errors import FormatError
from neurons.protocol.documents import Signed
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot
from neurons.records.reader import RecordReader, batches, require_digest
from neurons.records.verifier import Mismatch, RecordVerifier


class Recovery:
    """After an Outage, call `advance` again. Nothing that was read is read again, or folded twice."""

    def __init__(self, reader: RecordReader, verifier: RecordVerifier, all_recent: bool) -> None:
        """With `all_recent`, it yields all the records that the snapshot links to, and not only the last."""
        self.reader = reader
        self.verifier = verifier
        self.all_recent = all_recent
        self.unread = 0  # the first window whose record, if there is one, the verifier lacks
        self.resumed_at: int | None = None  # the `next_window` of the snapshot that was used
        self._snapshot: Snapshot | None = None  # held while its records are being read
        self._has_read_snapshot = False
        self._has_begun = False

    def tip(self) -> Tip | None:
        signed = self.reader.intact(Tip)
        return signed.doc if signed else None

    def advance(self, tip: Tip, window: int) -> Iterator[Signed[Record]]:
        """Fold the records before `window`, and yield each. Raises Mismatch or an Outage."""
        if not self._has_begun:
            yield from self._begin(tip)
        for batch in batches(range(self.unread, window)):
            for signed in self.reader.fold(self.verifier, batch):
                self.unread = signed.doc.window + 1
                yield signed
            self.unread = batch[-1] + 1

    def _begin(self, tip: Tip) -> list[Signed[Record]]:
        """Start from the snapshot, or else from the origin, or else from nothing."""
        recent: list[Signed[Record]] = []
        self.verifier.first_window = tip.first_window
        try:
            if not self._has_read_snapshot:
                signed = self.reader.document(Snapshot)
                self._snapshot = signed.doc if signed else None
                self._has_read_snapshot = True
            if self._snapshot:
                recent = self._resume(self._snapshot, tip)
        except (FormatError, Mismatch) as error:
            key = self.reader.paths.snapshot
            logger.warning("Folding every record, since {} is of no use: {!a}", key, str(error))
        self._snapshot = None
        self._has_read_snapshot = True
        if not self.verifier.count and (origin := self.reader.intact(Origin)):
            self.verifier.begin(origin.doc if origin.doc.goes_with(tip) else None)
        self.unread = self.resumed_at or tip.first_window
        self._has_begun = True
        return recent

    def _resume(self, snapshot: Snapshot, tip: Tip) -> list[Signed[Record]]:
        """No record is yielded until all are checked, since a full fold would yield it a second time."""
        after = snapshot.recent[-1].window if snapshot.recent else -1
        if not snapshot.goes_with(tip) or (tip.last and after < tip.last.window < snapshot.next_window):
            raise FormatError("it is that of other records")
        links = snapshot.recent if self.all_recent else snapshot.recent[-1:]
        fetched = self.reader.fetch([link.window for link in links])
        records = [require_digest(link.window, fetched[link.window], link.digest) for link in links]
        if any(signed.doc.window != link.window for signed, link in zip(records, links, strict=True)):
            raise FormatError("it names a record under another window than its own")
        if records:
            self.verifier.resume(records[-1], snapshot)
        self.resumed_at = snapshot.next_window
        return records

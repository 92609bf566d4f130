"""Putting a validator's records back into a bucket that has lost them, from the copy on disk."""

from neurons.common.events import log_event
from neurons.protocol import paths
from neurons.protocol.documents import Signed
from neurons.protocol.records import Link, Record, Tip
from neurons.protocol.snapshots import Origin, SavedStandings, Snapshot
from neurons.records.local_copy import DISK, LocalCopy
from neurons.records.reader import RecordReader, batches
from neurons.records.sources import listing
from neurons.records.verifier import RecordVerifier


class Restore:
    def __init__(self, store: LocalCopy, verifier: RecordVerifier) -> None:
        self.store = store
        self.verifier = verifier
        self.disk = RecordReader(store, DISK, verifier.run)
        self.paths = self.disk.paths
        self._done: set[int] = set()  # windows, so that an outage does not undo the work so far

    def put_back(self) -> Tip | None:
        """Write all but the tip, which is returned. None if the copy has no records. May raise an Outage."""
        windows, _ = listing(self.store.folder / self.paths.folder(paths.RECORDS))
        tables: dict[str, Signed[SavedStandings] | None] = {
            self.paths.origin: self.disk.peek(Origin),
            self.paths.snapshot: self.disk.peek(Snapshot),
        }
        # Files from before the first window may be left from records that were given up.
        documents = [self.disk.peek(Tip), *tables.values()]
        firsts = (signed.doc.first_window for signed in documents if signed and self._is_ours(signed.doc))
        first = next(firsts, windows[0] if windows else 0)
        windows = [window for window in windows if window >= first]
        # The copy's tip is not used, since a kill or a full disk may have left it behind or ahead.
        last = next(filter(None, map(self._record, reversed(windows))), None)
        if last is None:
            return None
        tip = Tip(
            run=self.verifier.run,
            validator=self.verifier.validator,
            first_window=first,
            records=last.doc.number + 1,
            last=Link(window=last.doc.window, digest=last.digest),
        )
        for batch in batches([window for window in windows if window not in self._done]):
            self.store.map(self._upload, batch)
        for key, table in tables.items():
            if table and table.doc.goes_with(tip):
                self.store.bucket.write(key, table.data)
        text = f"The bucket had no tip; restored our records up to window {last.doc.window} from --state-dir"
        log_event("restored", text, "WARNING")
        return tip

    def _is_ours(self, doc: Tip | SavedStandings) -> bool:
        return (doc.run, doc.validator) == (self.verifier.run, self.verifier.validator)

    def _record(self, window: int) -> Signed[Record] | None:
        signed = self.disk.peek(Record, window)
        return signed if signed and self.verifier.owns(signed.doc, window) else None

    def _upload(self, window: int) -> None:
        if signed := self._record(window):
            self.store.bucket.write(self.paths.record(window), signed.data)
        self._done.add(window)

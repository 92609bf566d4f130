"""Putting a validator's records back into a bucket that has lost them, from the copy on disk."""

from neurons.common.events import log_event
from neurons.protocol import paths
from neurons.protocol.documents import Signed
from neurons.protocol.records import Link, Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot, Table
from neurons.records.local_copy import LocalCopy
from neurons.records.sources import listing
from neurons.records.verifier import RecordVerifier

BATCH = 16  # records that are written side by side


class Restore:
    def __init__(self, copies: LocalCopy, verifier: RecordVerifier) -> None:
        self.copies, self.verifier, self.paths = copies, verifier, paths.RunPaths(verifier.run[:16])
        self._done: set[int] = set()  # windows, so that an outage does not undo the work so far

    def __call__(self) -> Tip | None:
        """Write all but the tip, which is returned. None if the copy has no records. May raise an Outage."""
        windows = sorted(listing(self.copies.folder / self.paths.folder(paths.RECORDS))[0])
        tables: dict[str, Signed[Table] | None] = {
            self.paths.origin: self.copies.held(Origin, self.paths.origin),
            self.paths.snapshot: self.copies.held(Snapshot, self.paths.snapshot),
        }
        # Older files may be left from records that were given up.
        witnesses = [self.copies.held(Tip, self.paths.tip), *tables.values()]
        firsts = (w.doc.first_window for w in witnesses if w and self._is_ours(w.doc))
        first = next(firsts, windows[0] if windows else 0)
        windows = [window for window in windows if window >= first]
        # Not the copy's tip, which a kill or a full disk may have left behind the records or ahead of them.
        if (last := next(filter(None, map(self._record, reversed(windows))), None)) is None:
            return None
        tip = Tip(
            run=self.verifier.run,
            validator=self.verifier.validator,
            first_window=first,
            records=last.doc.number + 1,
            last=Link(window=last.doc.window, digest=last.digest),
        )
        wanted = [window for window in windows if window not in self._done]
        for start in range(0, len(wanted), BATCH):
            self.copies.map(self._put_back, wanted[start : start + BATCH])
        for key, table in tables.items():
            if table and table.doc.goes_with(tip):
                self.copies.bucket.write(key, table.data)
        text = f"The bucket had no tip; restored our records up to window {last.doc.window} from --state-dir"
        log_event("restored", text, "WARNING")
        return tip

    def _is_ours(self, doc: Tip | Table) -> bool:
        return (doc.run, doc.validator) == (self.verifier.run, self.verifier.validator)

    def _record(self, window: int) -> Signed[Record] | None:
        signed = self.copies.held(Record, self.paths.record(window))
        return signed if signed and self.verifier.owns(signed.doc, window) else None

    def _put_back(self, window: int) -> None:
        if signed := self._record(window):
            self.copies.bucket.write(self.paths.record(window), signed.data)
        self._done.add(window)
